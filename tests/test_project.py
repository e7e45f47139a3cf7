"""The package as it ships, and the manual."""

import ast
import re
import sys
import types
from pathlib import Path

import pytest

import thunkline as tl
from support import conformance, models, run_python
from thunkline import example
from thunkline.graph.onnx_import.operators.conversion import OPERATORS

ROOT = Path(__file__).parents[1]
FOLDERS = "engine", "graph", "jit_kernels"
SOURCES = [*ROOT.glob("*.py"), *(path for name in FOLDERS for path in (ROOT / name).rglob("*.py"))]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_no_root_module_has_a_standard_modules_name():
    assert not {path.stem for path in ROOT.glob("*.py")} & sys.stdlib_module_names


@pytest.mark.parametrize("folder", ["graph", "jit_kernels"])
def test_the_lower_folders_import_only_errors_and_abi(folder):
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for statement in ast.walk(ast.parse(path.read_text())):
            if isinstance(statement, ast.ImportFrom) and statement.level >= depth:
                assert statement.module in ("abi", "errors"), path


def test_the_example_agrees_with_numpy(capsys, monkeypatch):
    monkeypatch.setattr(example.timeit, "repeat", lambda *args, **kwargs: [0.0])
    assert example.main() == 0
    assert "kernel smooth" in capsys.readouterr().out


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_of_a_page_run(page, tmp_path):
    (tmp_path / "silero_vad.onnx").symlink_to(models.silero())
    assert run_python("\n".join([*samples(page), "print('ran')"]), cwd=tmp_path).endswith("ran")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_a_title_and_links_that_lead_somewhere(page):
    text = page.read_text()
    assert text.startswith("# ")
    links = re.findall(r"\]\((?!https:)([\w./]+\.(?:md|png|py))[#)]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_manual_lists_the_onnx_operators():
    assert OPERATORS.keys() <= conformance.listed().keys(), "run `make conformance`"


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
