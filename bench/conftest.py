"""Gates: each times ours beside a peer, in alternating rounds, and fails on the median ratio."""

import statistics
import time
import timeit

import pytest

pytest_plugins = ["support.devices"]

# After a call, the threads of ONNX Runtime spin for about 50 ms, and those of OpenBLAS for 130.
QUIET_SECONDS = 0.2

_FIGURES = pytest.StashKey[list]()


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def duration(value):
    unit, scale = ("s", 1) if value >= 0.1 else ("ms", 1e3) if value >= 1e-3 else ("us", 1e6)
    return f"{value * scale:.3g} {unit}"


class Gate:
    def __init__(self, benchmark, name, figures):
        self._benchmark, self._name, self._figures = benchmark, name, figures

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

    def list(self, ratios, *, at_most):
        """Prints the parts of a gate, worst first."""
        for name in sorted(ratios, key=ratios.get, reverse=True):
            self._figures.append(
                f"  {name:<42}{ratios[name]:8.3f}{'  over' * (ratios[name] > at_most)}"
            )

    def require_all(self, figures, note=""):
        """Each figure is a pair of its value and its limit. All are printed before any fails."""
        for name, (figure, at_most) in figures.items():
            self._record(f"{self._name} {name}", figure, at_most, note)
        assert all(figure <= at_most for figure, at_most in figures.values())

    def limit(self, function, *, microseconds, rounds):
        self._benchmark.pedantic(function, rounds=rounds)
        if not self._benchmark.disabled:
            self.require(self._benchmark.stats.stats.median * 1e6, at_most=microseconds, note="us")

    def require(self, figure, *, at_most, note):
        self._record(self._name, figure, at_most, note)
        assert figure <= at_most

    def _record(self, name, figure, at_most, note):
        verdict = "ok" if figure <= at_most else "MISSED"
        self._figures.append(f"{name:<44}{figure:8.3f}  at most {at_most:<6g}{verdict:<8}{note}")


@pytest.fixture
def gate(benchmark, request):
    figures = request.config.stash.setdefault(_FIGURES, [])
    return Gate(benchmark, request.node.name.removeprefix("test_"), figures)


def pytest_terminal_summary(terminalreporter, config):
    if figures := config.stash.get(_FIGURES, []):
        terminalreporter.section("gates")
        for line in figures:
            terminalreporter.line(line)


def pytest_addoption(parser):
    parser.addoption(
        "--instances", help="a folder of packing instances as CSV: id,lower,upper,size"
    )
    parser.addoption("--npbench", help="a checkout of github.com/spcl/npbench")
    parser.addoption("--programs", help="a folder with the checkouts of support.public_programs")
