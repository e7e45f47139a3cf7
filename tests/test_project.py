"""The package as it ships, and the manual."""

import re
import shutil
import sys
import types
from pathlib import Path

import pytest

import thunkline as tl
from support import conformance, figures, models, run_python
from thunkline import example
from thunkline.graph.onnx_import.operators.conversion import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_no_root_module_has_a_standard_modules_name():
    assert not {path.stem for path in ROOT.glob("*.py")} & sys.stdlib_module_names


def test_the_example_agrees_with_numpy(capsys, monkeypatch):
    monkeypatch.setattr(example.timeit, "repeat", lambda *args, **kwargs: [0.0])
    assert example.main() == 0
    assert "kernel smooth" in capsys.readouterr().out


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_of_a_page_run(page, tmp_path):
    if "import torch" in page.read_text("utf-8"):
        pytest.importorskip("torch")
    shutil.copy(models.silero(), tmp_path)
    assert run_python("\n".join([*samples(page), "print('ran')"]), cwd=tmp_path).endswith("ran")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_a_title_and_links_that_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert text.startswith("# ")
    links = re.findall(r"\]\((?!https:)([\w./]+\.(?:md|png|py))[#)]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(
        r"`((?:base|graph|engine|jit_kernels|tests|docs)/[\w./]*)`", page.read_text("utf-8")
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_manual_lists_the_onnx_operators():
    assert OPERATORS.keys() <= conformance.listed().keys(), "run `make conformance UPDATE=1`"


def test_every_public_name_has_a_docstring():
    names = [*tl.__all__, "atomic_add", "onnx_backend", "ort"]
    items = {name: getattr(tl, name) for name in names}
    for module in tl.ops, tl.ort, tl.onnx_backend, tl.errors:
        listed = getattr(module, "__all__", None) or [
            name
            for name, item in vars(module).items()
            if getattr(item, "__module__", "") == module.__name__
        ]
        items |= {f"{module.__name__}.{n}": getattr(module, n) for n in listed if n[0] != "_"}
    for name, item in list(items.items()):
        if isinstance(item, type):
            members = vars(item).items()
            kinds = types.FunctionType, property
            items |= {f"{name}.{n}": m for n, m in members if n[0] != "_" and isinstance(m, kinds)}
    assert [name for name, item in items.items() if not item.__doc__] == []


def test_the_tables_of_figures_cover_every_benchmark():
    parts = [x[2].split() for x in figures.PART.finditer(figures.PAGES[1].read_text("utf-8"))]
    shown = [name for kind, *names in parts if kind == "gates" for name in names]
    modules = [path.stem.removeprefix("test_") for path in ROOT.glob("bench/test_*.py")]
    assert sorted([*shown, "gpu"]) == sorted(modules)


def test_a_page_marks_the_gates_that_miss_and_those_that_have_not_run():
    tests = [
        figures.Test(
            "loops", f"sum[{case}]", "A sum", [figures.Figure("", x, 1, "", {}) for x in values]
        )
        for case, values in [("short", [0.5]), ("long", [1.25]), ("huge", [])]
    ]
    page = "Kept\n<!-- summary -->\nstale<!-- end -->\n<!-- gates loops -->\n<!-- end -->"
    text = figures.filled(page, tests)
    assert text.startswith("Kept\n") and "stale" not in text
    assert "1 of 2 figures" in text and "- A sum (long)" in text
    assert "| A sum | short | 0.5 | 1 |" in text and "| long | **1.25 ❌** |" in text
    assert "| huge | not run |" in text
    assert figures.filled(text, tests) == text
