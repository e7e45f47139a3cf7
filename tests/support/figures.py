"""Writes the figures of a benchmark run into the README and docs/performance.md.

A page has `<!-- NAME -->` and `<!-- end -->` around each part that is written. Figures are also
kept in a file, so a run can be taken in parts, as long as the machine and the source stay the same.
"""

import importlib.metadata
import itertools
import json
import os
import platform
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from thunkline.engine.native.keys import engine_key
from thunkline.jit_kernels.layouts.host import host

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
CHART = ROOT / "docs/speed.svg"
PART = re.compile(r"(<!-- (?!end)(.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
PEERS = {
    "numba": "Numba",
    "numpy": "NumPy",
    "scipy": "SciPy",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
}
#: The rows of the README's table and chart: the work, its peer, and a pattern for its tests.
HEADLINES = [
    ("Functions of public repositories", "Plain Python", r"public_programs_speed"),
    ("NPBench's programs", "NumPy", r"npbench_speed\[numpy"),
    ("NPBench's programs", "The best of NumPy, Numba and JAX", r"npbench_beside_the_best"),
    ("Single NumPy calls", "NumPy", r"catalogue_mean"),
    ("Gradients of NPBench's programs", "JAX", r"npbench_gradients_beside_jax"),
    ("Models that were tuned for", "ONNX Runtime", r"(model|network|served)\[1-thread"),
    ("Models that were not", "ONNX Runtime", r"untuned_models\[1-thread"),
]


class Figure(NamedTuple):
    label: str
    value: float
    limit: float
    note: str
    #: The ratio of each workload, where the figure sums up many.
    parts: dict


class Test(NamedTuple):
    """One case of a benchmark. It has no figures if it has not run."""

    module: str
    name: str
    title: str
    figures: list

    @property
    def case(self):
        return self.name.partition("[")[2][:-1]

    @property
    def misses(self):
        return any(not figure.value <= figure.limit for figure in self.figures)


def machine():
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    installed = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    versions = (f"{name} {installed[x]}" for x, name in PEERS.items() if x in installed)
    cpu = f"{named[1] if named else platform.machine()} (`{host().cpu}`)"
    return (
        f"{os.cpu_count()} cores of {cpu}, with vectors of {32 * host().lanes} bits, "
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )


def publish(tests, store):
    """Joins the tests' figures to those that `store` has of this run, and rewrites the pages."""
    run = f"{machine()} {engine_key('')}"
    kept = json.loads(store.read_text()) if store.exists() else {}
    figures = kept.get(run, {}) | {test.name: test.figures for test in tests if test.figures}
    store.parent.mkdir(exist_ok=True)
    store.write_text(json.dumps({run: figures}))
    tests = [x._replace(figures=[Figure(*row) for row in figures.get(x.name, [])]) for x in tests]
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), tests), "utf-8")
    draw(headlines(tests), CHART)


def filled(text, tests):
    def part(match):
        kind, *names = match[2].split()
        return f"{match[1]}\n{WRITERS[kind](tests, *names)}\n\n{match[3]}"

    return PART.sub(part, text)


def _table(head, rows):
    lines = [head, ["---"] * len(head), *([x.replace("|", r"\|") for x in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _gates(tests, *modules):
    rows, last = [], None
    for test in (x for module in modules for x in tests if x.module == module):
        for figure in test.figures or [None]:
            title, last = test.title * (test.title != last), test.title
            if figure is None:
                rows.append([title, test.case, "not run", "", ""])
                continue
            value = f"{figure.value:.3g}"
            value = value if figure.value <= figure.limit else f"**{value} ❌**"
            case = ", ".join(filter(None, [test.case, figure.label]))
            rows.append([title, case, value, f"{figure.limit:.3g}", figure.note])
    return _table(["Work", "Case", "Figure", "Limit", "Note"], rows)


def _summary(tests):
    figures = [figure for test in tests for figure in test.figures]
    met = sum(figure.value <= figure.limit for figure in figures)
    absent = sum(not test.figures for test in tests)
    lines = [
        f"Measured on {machine()}.\n",
        f"**{met} of {len(figures)} figures are within their limits.** "
        + f"{absent} cases did not run. " * bool(absent)
        + "These miss, and have a ❌ below:\n" * (met < len(figures)),
    ]
    for title, missed in itertools.groupby((x for x in tests if x.misses), lambda x: x.title):
        cases = ", ".join(test.case for test in missed if test.case)
        lines.append(f"- {title}" + f" ({cases})" * bool(cases))
    return "\n".join(lines)


def headlines(tests):
    """Each row of `HEADLINES` that has run, with the ratios of its workloads by name."""
    for work, peer, pattern in HEADLINES:
        ratios = {}
        for test in (x for x in tests if x.figures and re.match(pattern, x.name)):
            first = test.figures[0]
            ratios |= first.parts or {test.case.removeprefix("1-thread-"): first.value}
        if ratios:
            yield work, peer, ratios


def _headlines(tests):
    rows = []
    for work, peer, ratios in headlines(tests):
        mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
        cells = f"{min(ratios.values()):.2g}", f"**{mean:.2g}**", f"{ratios[worst]:.2f}"
        rows.append([f"{work} ({len(ratios)})", peer, *cells])
    return _table(["Work", "Peer", "Best", "Geometric mean", "Worst"], rows)


def _parts(tests, name):
    """The workloads of a test, worst first, with a column for each of its cases."""
    cases = {x.case: x.figures[0].parts for x in tests if x.figures and x.name.startswith(name)}
    if not cases:
        return "Not run."
    names = sorted(next(iter(cases.values())), key=lambda x: -max(y[x] for y in cases.values()))
    rows = ([x, *(f"{parts[x]:.2f}" for parts in cases.values())] for x in names)
    return _table(["Workload", *(case or "Ratio" for case in cases)], rows)


def _speed_up(tests, name):
    for figure in (figure for test in tests if test.name == name for figure in test.figures):
        return f"With the decorator it is **{1 / figure.value:.0f} times as fast**: {figure.note}."
    return "Its speed has not been measured."


WRITERS = {
    "gates": _gates,
    "summary": _summary,
    "headlines": _headlines,
    "parts": _parts,
    "speed-up": _speed_up,
}


def draw(rows, path):
    """A dot for each workload, on a logarithmic axis of time beside the peer's."""
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure as Canvas

    rows = list(rows)[::-1]
    axes = Canvas((9, 0.62 * len(rows) + 0.9), layout="constrained").subplots()
    for y, (*_, ratios) in enumerate(rows):
        x = np.array(list(ratios.values()))
        spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(x))
        colours = np.where(x > 1, "#d1495b", "#00798c")
        axes.scatter(x, y + spread, min(18, 3000 / len(x)), colours, alpha=0.6, linewidths=0)
        axes.vlines(statistics.geometric_mean(x), y - 0.38, y + 0.38, "black", linewidth=2)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), [f"{work}\nagainst: {peer}" for work, peer, _ in rows])
    axes.set_xlabel("Time over the peer's. Left of 1 is faster. A bar marks the geometric mean.")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})
