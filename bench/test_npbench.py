"""NPBench's NumPy programs under a bare `tl.jit`, at preset S: results, starts and speed."""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from support import WARM_UP, npbench, run_python

pytestmark = pytest.mark.slow

# Those whose time goes into large products or transcendental functions.
COMPUTE_BOUND = "arc_distance", "doitgen", "gemm", "k2mm", "k3mm", "softmax"


@pytest.fixture(scope="module")
def folder(request):
    return request.config.getoption("--npbench") or pytest.skip("it needs NPBENCH=FOLDER")


@pytest.fixture(scope="module")
def reports(folder, tmp_path_factory):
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
        at_most=0,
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
    gate.require(seconds, at_most=limit, note=f"s, for {name}")


@pytest.fixture(scope="module")
def speeds(folder):
    found = {name: npbench.speeds(folder, name, 1) for name in npbench.names_in(folder)}
    for name, times in sorted(found.items(), key=lambda item: item[1]["numpy"] / item[1]["ours_1"]):
        ratios = (f"{times['ours_1'] / times[x]:.3f} of {x}" for x in times.keys() - {"ours_1"})
        print(f"{name:<26}{times['ours_1'] * 1e3:8.2f} ms", *sorted(ratios), sep="  ")
    return found


@pytest.mark.parametrize(("peer", "limit"), [("numpy", 0.11), ("numba", 0.6)])
def test_npbench_speed(gate, speeds, peer, limit):
    ratios = [times["ours_1"] / times[peer] for times in speeds.values() if peer in times]
    note = f"geometric mean of {len(ratios)}"
    gate.require(statistics.geometric_mean(ratios), at_most=limit, note=note)


def test_npbench_slowest(gate, speeds):
    ratio, name = max((times["ours_1"] / times["numpy"], name) for name, times in speeds.items())
    gate.require(ratio, at_most=1.1, note=name)


@pytest.fixture(scope="module")
def beside_the_best(folder, speeds, tmp_path_factory):
    """For each program, our time over the least of NumPy's and its Numba and JAX versions'."""
    found, cache = {}, tmp_path_factory.mktemp("jax")
    for name, times in speeds.items():
        ratios = [times["ours_1"] / times[peer] for peer in times.keys() - {"ours_1"}]
        found[name] = max(*ratios, of_jax := _report(cache, folder, name, "jax") or 0)
        print(f"{name:<26}{found[name]:.2f} of the best, {of_jax:.2f} of JAX")
    return found


def test_npbench_beside_the_best(gate, beside_the_best):
    ratios = beside_the_best.values()
    gate.require(statistics.geometric_mean(ratios), at_most=0.65, note="geometric mean")


def test_npbench_slowest_beside_the_best(gate, beside_the_best):
    slow = sorted((name for name, x in beside_the_best.items() if x > 1.3), key=beside_the_best.get)
    gate.require(max(beside_the_best.values()), at_most=1.3, note=" ".join(slow[::-1]))


@pytest.mark.parametrize("name", COMPUTE_BOUND)
def test_npbench_on_two_threads(gate, folder, name):
    times = npbench.speeds(folder, name, 2)
    gate.require(times["ours_2"] / times["ours_1"], at_most=1 / 1.6, note="of one thread's time")
