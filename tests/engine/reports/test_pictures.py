"""The web page of `explain`, and graphs as DOT."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import thunkline as tl
from support import floats
from support.graphs import make_model, node
from thunkline.engine.cli.command import main
from thunkline.errors import InputError

X = floats(4, 4)
NASTY = '"><script>alert(1)</script>\\"]; a -> b [label=<&amp;>\n{0}'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


def nasty_model():
    nodes = [node("MatMul", "x x", "t"), node("MatMul", "t x", "y")]
    model = make_model(nodes, {"x": X}, "y")
    model.graph.node[0].name = model.graph.node[1].output[0] = model.graph.output[0].name = NASTY
    return model


def test_the_page_draws_each_buffer_at_its_offset_and_for_its_life():
    report = tl.jit(lambda x: (y := x @ x) @ x @ y).explain(X)
    page = Page(report.html())
    back, *boxes = (
        [float(rect[name]) for name in ("x", "y", "width", "height")]
        for rect in page.all("rect")[:3]
    )
    column = back[2] / 3
    assert [(round((x - back[0]) / column), round(w / column)) for x, _, w, _ in boxes] == [
        (0, 3),
        (1, 2),
    ]
    assert sorted((y, h) for _, y, _, h in boxes) == [(0, back[3] / 2), (back[3] / 2, back[3] / 2)]
    tasks = {row["id"] for row in page.all("tr") if "id" in row}
    assert {link["href"][1:] for link in page.all("a")} == tasks


def test_the_page_has_a_lane_for_each_stream_and_lists_the_copies():
    text = Page(
        tl.jit(lambda x: np.exp(x[x > 0]) @ x[0], device="cuda").explain(floats(1, 1)).html()
    ).text
    for words in (
        "cuda:0 upload",
        "cuda:0 download",
        "Arena on pinned",
        "cpu to cuda:0",
        "section 1",
    ):
        assert words in text


def test_names_stay_text_on_the_page_and_in_a_notebook():
    report = tl.load(nasty_model()).explain(X)
    [frame] = Page(report._repr_html_()).all("iframe")
    assert (frame["srcdoc"], "sandbox" in frame) == (report.html(), True)
    page = Page(report.html())
    assert page.text.count(NASTY) >= 3
    assert not page.all("script")
    assert not any("src" in attributes for _, attributes in page.elements)


def without_strings(dot):
    return re.sub(r'"(?:[^"\\\n]|\\.)*"', "", dot)


def test_names_stay_text_in_dot():
    plain = make_model([node("MatMul", "x x", "t"), node("MatMul", "t x", "y")], {"x": X}, "y")
    drawn = tl.load(nasty_model()).dot(X)
    assert "<script>" in drawn
    assert without_strings(drawn) == without_strings(tl.load(plain).dot(X))


def test_the_graph_can_be_drawn_after_any_pass():
    executable = tl.jit(lambda x: tl.repeat(2, np.sin, np.exp(x * 1)) + 1)
    assert '"multiply' in executable.dot(X, after="import")
    assert '"multiply' not in executable.dot(X, after="simplify_arithmetic")
    assert "subgraph cluster" in executable.dot(X)
    with pytest.raises(InputError, match=r"expected one of import, .*fuse_loops"):
        executable.dot(X, after="nothing")


def test_the_command_writes_both(tmp_path, capsys):
    (model := tmp_path / "m.onnx").write_bytes(nasty_model().SerializeToString())
    files = ["--html", str(tmp_path / "page.html"), "--dot", str(tmp_path / "graph.dot")]
    assert main(["explain", str(model), "-s", "4x4", *files, "--after", "place"]) == 0
    assert "working" in capsys.readouterr().out
    assert len(Page((tmp_path / "page.html").read_text()).all("svg")) == 2
    assert (tmp_path / "graph.dot").read_text().startswith("digraph")
    assert main(["explain", str(model), "-s", "4x4", "--html", str(tmp_path)]) == 1
