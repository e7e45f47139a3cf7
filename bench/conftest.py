"""Gates: each times ours beside a peer, in alternating rounds, and fails on the median ratio.

The first paragraph of a test's docstring names its row in docs/performance.md.
"""

import inspect
import statistics
import time
import timeit
from pathlib import Path

import pytest

from support import figures

pytest_plugins = ["support.devices"]

# After a call, the threads of ONNX Runtime spin for about 50 ms, and those of OpenBLAS for 130.
QUIET_SECONDS = 0.2

#: By test, in the order of collection.
_TESTS = pytest.StashKey[dict]()


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def duration(value):
    unit, scale = ("s", 1) if value >= 0.1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value * scale:.3g} {unit}"


class Gate:
    def __init__(self, benchmark, figures):
        self._benchmark, self._figures = benchmark, figures

    def compare(
        self,
        ours,
        peer,
        *,
        at_most,
        calls=1,
        rounds=11,
        threaded=False,
        warm=True,
        per=1,
        less=None,
    ):
        """Each round times `calls` calls of `ours`, `less` as many of that, and as many of `peer`.

        Times are shown for one call, or if a call repeats its work, `per` repetition.
        """
        if self._benchmark.disabled:
            self._benchmark(ours)
            peer()
            return

        def batch(function):
            for _ in range(calls):
                function()

        def prepare(function):
            if threaded:
                time.sleep(QUIET_SECONDS)
            if warm:
                function()

        theirs, excused = [], []

        def time_peer():
            excused.append(seconds(lambda: batch(less)) if less else 0)
            prepare(peer)
            theirs.append(seconds(lambda: batch(peer)))

        self._benchmark.pedantic(
            lambda: batch(ours), setup=lambda: prepare(ours), teardown=time_peer, rounds=rounds
        )
        own = [a - b for a, b in zip(self._benchmark.stats.stats.data, excused, strict=True)]
        ratio = statistics.median(a / b for a, b in zip(own, theirs, strict=True))
        times = (duration(statistics.median(side) / calls / per) for side in (own, theirs))
        self.require(ratio, at_most=at_most, note=" against ".join(times))

    @staticmethod
    def ratio(ours, peer, threaded, rounds=7):
        """The median over rounds of at least 20 ms each, for a gate over many workloads."""
        ours()
        calls = max(round(0.02 / seconds(ours)), 1)

        def timed(function):
            time.sleep(QUIET_SECONDS * threaded)
            function()
            return timeit.timeit(function, number=calls)

        return statistics.median(timed(ours) / timed(peer) for _ in range(rounds))

    def require_all(self, limited, note="", parts=None):
        """`limited` has a figure and its limit for each label. All are kept before any fails."""
        for label, (value, at_most) in limited.items():
            self._figures.append(figures.Figure(label, float(value), at_most, note, parts or {}))
            note, parts = "", None
        assert all(value <= at_most for value, at_most in limited.values())

    def limit(self, function, *, microseconds, rounds):
        self._benchmark.pedantic(function, rounds=rounds)
        if not self._benchmark.disabled:
            self.require(self._benchmark.stats.stats.median * 1e6, at_most=microseconds, note="µs")

    def require(self, value, *, at_most, note="", label=""):
        self.require_all({label: (value, at_most)}, note)

    def require_mean(self, ratios, *, at_most):
        """Limits the geometric mean of the ratios of many workloads, given by name."""
        mean = statistics.geometric_mean(ratios.values())
        self.require_all({"": (mean, at_most)}, f"of {len(ratios)}", ratios)

    def require_each(self, ratios, *, at_most):
        """Limits the worst of the ratios of many workloads, given by name."""
        worst = sorted(ratios, key=ratios.get, reverse=True)
        over = [name for name in worst if ratios[name] > at_most]
        count = f"{len(over)} of {len(ratios)} are over: " * (len(over) > 1)
        names = ", ".join(f"`{name}`" for name in over[:10] or worst[:1])
        self.require(ratios[worst[0]], at_most=at_most, note=count + names)


@pytest.fixture
def gate(benchmark, request):
    return Gate(benchmark, request.config.stash[_TESTS][request.node.nodeid].figures)


def pytest_itemcollected(item):
    if "gate" in item.fixturenames:
        title = " ".join(inspect.getdoc(item.function).partition("\n\n")[0].split())
        module, name = (x.removeprefix("test_") for x in (item.path.stem, item.name))
        test = figures.Test(module, name, title.removesuffix("."), [])
        item.config.stash.setdefault(_TESTS, {})[item.nodeid] = test


def pytest_terminal_summary(terminalreporter, config):
    tests = config.stash.get(_TESTS, {}).values()
    if any(test.figures for test in tests):
        terminalreporter.section("gates")
    for test in tests:
        for label, value, limit, note, parts in test.figures:
            for name in sorted(parts, key=parts.get, reverse=True):
                terminalreporter.line(f"  {parts[name]:8.3f}  {name}")
            verdict, name = "ok" if value <= limit else "MISSED", f"{test.name} {label}"
            terminalreporter.line(f"{name:<44}{value:8.3f}  at most {limit:<6g}{verdict:<8}{note}")
    if store := config.getoption("--publish"):
        figures.publish([test for test in tests if test.module != "gpu"], store)


def pytest_addoption(parser):
    parser.addoption(
        "--publish", type=Path, help="rewrites the manual's figures, and keeps them in this file"
    )
    parser.addoption(
        "--instances", help="a folder of packing instances as CSV: id,lower,upper,size"
    )
    parser.addoption("--npbench", help="a checkout of github.com/spcl/npbench")
    parser.addoption("--programs", help="a folder with the checkouts of support.public_programs")
