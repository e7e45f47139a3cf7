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
    """Programs that are refused, or differ from NumPy."""
    others = named(reports, lambda report: report["outcome"] != "agrees")
    gate.require(len(others), at_most=0, note=f"of {len(reports)} {' '.join(others)}")


def test_npbench_at_other_sizes(gate, reports):
    """Programs that compile again at preset M with no guard to explain it."""
    again = named(reports, lambda report: report.get("recompiles"))
    unexplained = [name for name in again if not reports[name]["guards"]]
    note = f"{len(again)} compile at all {' '.join(unexplained)}"
    gate.require(len(unexplained), at_most=0, note=note)


@pytest.mark.parametrize(
    ("figure", "pick", "limit"),
    [("first", max, 10), ("first", statistics.median_high, 2), ("cached", max, 1)],
    ids=["worst", "median", "cached"],
)
def test_npbench_first_call(gate, reports, figure, pick, limit):
    """A first call, in seconds. Only the engine's code is cached, or in the last case all."""
    ran = named(reports, lambda report: "first" in report)
    seconds, name = pick([(reports[name][figure], name) for name in ran])
    gate.require(seconds, at_most=limit, note=f"`{name}`")


@pytest.fixture(scope="module")
def speeds(folder):
    return {name: npbench.speeds(folder, name, 1) for name in npbench.names_in(folder)}


def beside(peer, speeds):
    return {name: x["ours_1"] / x[peer] for name, x in speeds.items() if peer in x}


@pytest.mark.parametrize(
    ("peer", "limit"), [("numpy", 0.11), ("numba", 0.6)], ids=["numpy", "numba"]
)
def test_npbench_speed(gate, speeds, peer, limit):
    """Beside NumPy, and NPBench's nopython Numba versions: geometric mean."""
    gate.require_mean(beside(peer, speeds), at_most=limit)


def test_npbench_slowest(gate, speeds):
    """The slowest program beside NumPy."""
    gate.require_each(beside("numpy", speeds), at_most=1.1)


@pytest.fixture(scope="module")
def beside_the_best(folder, speeds, tmp_path_factory):
    """For each program, our time over the least of NumPy's and its Numba and JAX versions'."""
    found, cache = {}, tmp_path_factory.mktemp("jax")
    for name, times in speeds.items():
        ratios = [times["ours_1"] / times[peer] for peer in times.keys() - {"ours_1"}]
        found[name] = max(*ratios, _report(cache, folder, name, "jax") or 0)
    return found


def test_npbench_beside_the_best(gate, beside_the_best):
    """Beside the best of NumPy, Numba and JAX for each program: geometric mean."""
    gate.require_mean(beside_the_best, at_most=0.65)


def test_npbench_slowest_beside_the_best(gate, beside_the_best):
    """The slowest program beside the best of NumPy, Numba and JAX."""
    gate.require_each(beside_the_best, at_most=1.3)


@pytest.mark.parametrize("name", COMPUTE_BOUND)
def test_npbench_on_two_threads(gate, folder, name):
    """A compute-bound program on two threads, beside one."""
    times = npbench.speeds(folder, name, 2)
    gate.require(times["ours_2"] / times["ours_1"], at_most=1 / 1.6)
