"""The manual: its samples, its site, and the docstrings that its reference is made from."""

import importlib.util
import inspect
import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import thunkline as tl
from support import conformance, models, run_python, samples
from thunkline.graph.onnx_import.operators.conversion import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples.SAMPLE.search(page.read_text("utf-8"))], ids=name_of
)
def test_the_samples_of_a_page_run_and_print_what_it_shows(page, tmp_path):
    text = page.read_text("utf-8")
    if "import torch" in text:
        pytest.importorskip("torch")
    remedy = f"in tests/, run `python -m support.samples ../{name_of(page)}`"
    assert samples.with_real_output(text, tmp_path) == text, remedy


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_has_a_title_and_links_that_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert text.startswith("# ")
    links = re.findall(r"\]\((?!https:)([\w./-]+\.(?:md|png|py|svg))[#)]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(
        r"`((?:base|graph|engine|jit_kernels|tests|docs)/[\w./]*)`", page.read_text("utf-8")
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_manual_lists_the_onnx_operators():
    assert OPERATORS.keys() <= conformance.listed().keys(), "run `make conformance UPDATE=1`"


def returned_classes():
    """The classes that users get from calls, and never import."""
    double = tl.jit(lambda x: x * 2)
    x = np.ones(1)
    vad = tl.load(models.silero())
    returned = [double.explain(x), double.profile(x), double.memory(x), vad.inputs[0], tl.like(x)]
    stateful = type(vad.stateful({"state": "stateN"}))
    return [*map(type, returned), next(x for x in stateful.__mro__ if x.__name__ == "Stateful")]


@pytest.fixture(scope="module")
def public():
    """Each public object, method and property, by its name in the reference."""
    names = [*tl.__all__, "atomic_add", "errors", "onnx_backend", "ort"]
    items = {f"thunkline.{name}": getattr(tl, name) for name in names}
    items |= {f"thunkline.{kind.__name__}": kind for kind in returned_classes()}
    for module in tl.ops, tl.ort, tl.onnx_backend:
        items |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, item in vars(tl.errors).items():
        if isinstance(item, type) and issubclass(item, Exception):
            items[f"thunkline.errors.{name}"] = item
    for name, item in list(items.items()):
        if isinstance(item, type):
            kinds = types.FunctionType, property, classmethod, staticmethod
            for member, value in vars(item).items():
                if (member[0] != "_" or member == "__call__") and isinstance(value, kinds):
                    items[f"{name}.{member}"] = value
    return items


def test_every_public_name_has_a_docstring(public):
    # The names of these say all that there is to say.
    plain = "thunkline.Descriptor.", "thunkline.ort.OrtDevice."
    assert [x for x, item in public.items() if not item.__doc__ and not x.startswith(plain)] == []


def test_the_examples_of_public_docstrings_pass(public, tmp_path):
    texts = {inspect.cleandoc(item.__doc__ or ""): name for name, item in public.items()}
    examples = {name: text for text, name in texts.items() if ">>>" in text}
    if not importlib.util.find_spec("torch"):
        examples = {name: text for name, text in examples.items() if "import torch" not in text}
    (tmp_path / "examples.json").write_text(json.dumps(examples))
    shutil.copy(models.silero(), tmp_path)
    # In a process of its own, since `tl.ort.install` replaces a module.
    script = """
        import doctest, json, pathlib, sys
        import numpy as np
        import thunkline as tl

        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        for name, text in json.loads(pathlib.Path("examples.json").read_text()).items():
            test = doctest.DocTestParser().get_doctest(text, {"np": np, "tl": tl}, name, None, 0)
            runner.run(test, out=sys.stderr.write)
        print(runner.tries)
        sys.exit(runner.failures > 0)
    """
    assert int(run_python(script, cwd=tmp_path, timeout=300)) > 0


def test_the_site_builds_with_every_public_name_and_no_remote_asset(public, tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    reference = "".join(page.read_text("utf-8") for page in tmp_path.glob("reference/*.html"))
    anchors = set(re.findall(r' id="([\w.]+)"', reference))
    names = {name for name, item in public.items() if not isinstance(item, types.ModuleType)}
    # NumPy documents its own functions.
    names -= {f"thunkline.ops.{name}" for name in vars(np)}
    assert sorted(names - anchors) == []

    remote = re.compile(r'<(?:img|link|script)\b[^>]*\b(?:href|src)="(?:https?:)?//[^"]*')
    pages = list(tmp_path.rglob("*.html"))
    assert [tag for page in pages for tag in remote.findall(page.read_text("utf-8"))] == []
