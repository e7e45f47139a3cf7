"""Loops whose trips the threads share, and sweeps that are tiled in time."""

import signal
import threading

import numba
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, defined, floats, task_names
from support.loop_fuzzing import everything_pays

X = floats(300, 200, dtype=np.float64)


def program(body):
    lines = body.replace("» ", "\n        ").replace("« ", "\n    ")
    return defined(f"def program(x, y, n):\n    {lines}", np=np, numba=numba)["program"]


def threads_of(executable, *arguments):
    records = executable.profile(*arguments).records
    return max((x.blocks for x in records if x.op in ("whole loop", TILED)), default=1)


TILED = "sweeps in time tiles"
INDEPENDENT = {
    "rows": "for i in range(len(x)):» y[i] = np.sort(x[i]) * 2",
    "prange": "for i in numba.prange(len(x)):» y[i] += np.cumsum(x[i])",
    "backwards": "for j in range(x.shape[1] - 1, n - 4, -1):» y[:, j] = np.cumsum(x[:, j])",
    "nested": "for i in range(len(x)):» for j in range(1, x.shape[1]): y[i, j] += y[i, j - 1] / 2",
    "rows of any length": "for i in range(len(x)):» y[i, 0] = np.sort(x[i, : i + 1])[0]",
    "a last value": "for i in range(len(x)):» top = np.sort(x[i])[-1]» y[i] = top« return top",
    "a comprehension": "return np.array([np.sort(row)[n] for row in x])",
    "appended rows": "out = []« for row in x:» out.append(np.sort(row))« return np.array(out)",
    "inside a serial loop": (
        "for t in range(n):» y[0] += y[-1]» for i in range(len(x)): y[i] = np.sort(y[i] + x[i])"
    ),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_trips_take_the_threads_and_give_the_same(name):
    function = program(INDEPENDENT[name])
    executable = check(function, X, X * 2, 3, threads=3, debug=True, tolerance=1e-12)
    assert threads_of(executable, X, X * 2, 3) == 3
    assert "on threads" in str(executable.explain(X, X * 2, 3))
    check(function, X[:2, :9], X[:2, :9] * 2, 3, executable=executable, tolerance=1e-12)


DEPENDENT = {
    "for i in range(1, len(x)):» y[i] = np.sort(y[i - 1] + x[i])": "elements that another writes",
    "for i in range(len(x)):» y[i // 2] += np.sort(x[i])": "elements that another writes",
    "for i in range(len(x)):» y[i] = np.sort(y.sum(0))": "needs an array from the one before",
    "s = 0.0« for i in range(len(x)):» s += x[i].sum()» y[i] = s": "needs a number",
    "for i in range(len(x)):» if x[i, 0] > 9: break» y[i] = np.sort(x[i])": "may end early",
    "r = np.random« r.seed(0)« for i in range(len(x)):» y[i] = r.random()": "must keep its order",
}


@pytest.mark.parametrize("body", DEPENDENT)
def test_explain_says_why_a_loop_is_serial(body):
    function = program(body.replace("r.seed(0)« ", ""))
    assert DEPENDENT[body] in str(tl.jit(function, strict=True).explain(X, X * 2, 3))
    if "seed" not in body:
        executable = check(function, X, X * 2, 3, threads=3, tolerance=1e-9)
        assert threads_of(executable, X, X * 2, 3) == 1


def test_indices_that_wrap_around_keep_their_order():
    function = program("for i in range(n, len(x)):» y[i] = np.sort(y[i] * 2 + x[i])")
    executable = check(function, X, X * 2, 0, threads=3)
    check(function, X, X * 2, -300, executable=executable)
    assert [threads_of(executable, X, X * 2, n) for n in (0, -300)] == [3, 1]


def test_the_error_is_that_of_the_earliest_trip():
    function = program("for i in range(len(x)):» y[i] = np.sort(x[i])[int(y[i, 0])]")
    executable, y = tl.jit(function, threads=3, strict=True), np.zeros_like(X)
    y[40:, 0] = np.arange(1040, 1300)
    for _ in range(20):
        with pytest.raises(tl.ThunklineError, match="index 1040 "):
            executable(X, y.copy(), 0)
    check(function, X, y * 0, 0, executable=executable)
    ours, theirs = y.copy(), y.copy()
    for call, given in (tl.jit(function, threads=3), ours), (function, theirs):
        with pytest.raises(IndexError):
            call(X, given, 0)
    assert_same(ours, theirs)


def spinning(counts):
    for i in range(len(counts)):
        x = 0.0
        while x < counts[i, 0]:
            x += 1
        counts[i, 1] = np.sort(counts[i])[int(counts[i, 2])] + x


@pytest.mark.parametrize("endless", [0, 999])
def test_ctrl_c_ends_a_trip_on_any_thread(ctrl_c, endless):
    executable, counts = tl.jit(spinning, threads=2, strict=True), np.zeros((1000, 50))
    assert threads_of(executable, counts) == 2
    counts[endless, 0] = np.inf
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        executable(counts)
    check(spinning, np.ones((1000, 50)), executable=executable)


def test_an_error_ends_the_later_trips_that_python_would_not_have_begun():
    counts = np.zeros((1000, 50))
    counts[0, 0], counts[0, 2], counts[1:, 0] = 1e7, 77, np.inf
    with pytest.raises(tl.ThunklineError, match="index 77 "):
        tl.jit(spinning, threads=2, strict=True)(counts)


MEAN = "({0}[2:, 1:-1] + {0}[:-2, 1:-1] + {0}[1:-1, 2:] + {0}[1:-1, :-2]) / 4"
SWEEPS = {
    "in turns": f"y[1:-1, 1:-1] = {MEAN.format('x')}» x[1:-1, 1:-1] = {MEAN.format('y')}",
    "in place": f"x[1:-1, 1:-1] = {MEAN.format('x')}",
    "swapped": f"y[1:-1, 1:-1] = {MEAN.format('x')}» x, y = y, x",
    "edges": f"x[1:-1, 1:-1] = {MEAN.format('x')}» x[0] = x[1]» x[:, -1] = x[:, -2]» x[-1] = 1",
    "a rolled edge": "x[0] = np.roll(x[0], 1)» x[1:] = x[:-1] / 2 + y[1:]",
    "with a factor": "x[3:] += np.sqrt(n * 1e-4) * np.roll(x[:-3] - y[3:], 1, 1)",
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", SWEEPS)
def test_sweeps_in_time_tiles_give_the_very_same(name, threads):
    function = program(f"for _ in range(n):» {SWEEPS[name]}")
    with everything_pays():
        executable = check(function, X, X * 2, 20, threads=threads, debug=True, tolerance=0)
        assert threads_of(executable, X.copy(), X * 2, 20) == threads
        assert TILED in task_names(executable, X, X * 2, 20)
        for rows, trips in (300, 7), (300, 1), (300, 0), (77, 9), (4, 3):
            check(function, X[:rows], X[:rows] * 2, trips, executable=executable, tolerance=0)


@pytest.mark.parametrize("line", ["x[:] = np.roll(x, 1, 0) / 2", "x -= x.mean(0)", "x[1:] += x[0]"])
def test_sweeps_that_reach_far_are_not_tiled(line):
    with everything_pays():
        executable = check(program(f"for _ in range(n):» {line}"), X, X * 2, 9, tolerance=1e-9)
        assert TILED not in task_names(executable, X, X * 2, 9)


def test_a_short_loop_over_large_arrays_is_tiled_rather_than_unrolled():
    function = program(f"for _ in range(6):» {SWEEPS['swapped']}")
    x = floats(900, 900, dtype=np.float64)
    assert TILED in task_names(check(function, x, x * 2, 0, tolerance=0), x, x * 2, 0)


def test_a_loop_that_shrinks_its_arrays_and_may_break_is_not_unrolled():
    def escape(c):
        z, places, counts = np.zeros_like(c), np.arange(c.size), np.zeros(c.size)
        for i in range(40):
            if not len(z):
                break
            np.multiply(z, z, z)
            np.add(z, c, z)
            left = abs(z) > 2
            counts[places[left]] = i
            np.logical_not(left, left)
            z, places, c = z[left], places[left], c[left]
        return counts

    c = np.linspace(-2, 1, 50) + 0.5j
    assert len(task_names(check(escape, c), c)) < 200
