"""NPBench's NumPy programs under a bare `tl.jit`, at preset S, each in its own process."""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from support import npbench, run_python

pytestmark = pytest.mark.slow

# It makes the engine compile its own routines, and no kernel of any of the programs.
WARM_UP = """
    import numpy as np, thunkline as tl
    tl.jit(lambda x, n: tl.repeat(n, lambda y: y[::-1].copy(), x), threads=2)(np.ones(10**6), 2)
"""


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    if not (folder := request.config.getoption("--npbench")):
        pytest.skip("it needs NPBENCH=FOLDER")
    engine, found = tmp_path_factory.mktemp("engine"), {}
    run_python(WARM_UP, THUNKLINE_CACHE_DIR=engine)
    for name in npbench.names_in(folder):
        cache = shutil.copytree(engine, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
        found[name] = _report(cache, folder, name)
        found[name]["cached"] = _report(cache, folder, name, "first").get("first", math.inf)
        print(name, found[name])
    return found


def _report(cache, *arguments):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "support.npbench",
            *map(os.path.abspath, arguments[:1]),
            *arguments[1:],
        ],
        cwd=Path(npbench.__file__).parents[1],
        env=os.environ | {"THUNKLINE_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def named(reports, test):
    return [name for name, report in reports.items() if test(report)]


def test_npbench_agrees(gate, reports):
    wrong = named(reports, lambda report: report["outcome"] == "wrong")
    others = named(reports, lambda report: report["outcome"] != "agrees")
    gate.require(len(wrong), at_most=0, note=f"are wrong {' '.join(wrong)}")
    gate.require(
        len(others),
        at_most=len(reports) - 50,
        note=f"of {len(reports)} do not agree {' '.join(others)}",
    )


def test_npbench_at_other_sizes(gate, reports):
    again = named(reports, lambda report: report.get("recompiles"))
    unexplained = [name for name in again if not reports[name]["guards"]]
    note = f"compile with no guard {' '.join(unexplained)}; {len(again)} compile at all"
    gate.require(len(unexplained), at_most=0, note=note)


@pytest.mark.parametrize(
    ("figure", "pick", "limit"),
    [("first", max, 10), ("first", statistics.median_high, 2), ("cached", max, 1)],
    ids=["worst", "median", "cached"],
)
def test_npbench_first_call(gate, reports, figure, pick, limit):
    ran = named(reports, lambda report: "first" in report)
    seconds, name = pick([(reports[name][figure], name) for name in ran])
    ratios = [reports[name]["warm"] / reports[name]["numpy"] for name in ran]
    note = (
        f"s, for {name}; a warm call takes {statistics.geometric_mean(ratios):.2f} of NumPy's time"
    )
    gate.require(seconds, at_most=limit, note=note)
