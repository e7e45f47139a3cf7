"""The package as it ships, and its published figures."""

import sys
from pathlib import Path

from support import figures
from thunkline import example

ROOT = Path(__file__).parents[1]


def test_no_root_module_has_a_standard_modules_name():
    assert not {path.stem for path in ROOT.glob("*.py")} & sys.stdlib_module_names


def test_the_example_agrees_with_numpy(capsys, monkeypatch):
    monkeypatch.setattr(example.timeit, "repeat", lambda *args, **kwargs: [0.0])
    assert example.main() == 0
    assert "kernel smooth" in capsys.readouterr().out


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
