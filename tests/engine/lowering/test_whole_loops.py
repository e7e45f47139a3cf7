"""Loops that become one kernel, and loops that update their arguments in place."""

import signal
import threading

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, task_names


def sweep(a):
    for i in range(a.shape[0]):
        for j in range(1, a.shape[1]):
            a[i, j] = (a[i, j] + a[i, j - 1]) / 9


def triangle(a):
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            a[i, :k] += 0.01 * a[i, k] * a[0, :k]


def search(a):
    found = 0
    for row in a:
        j = 0
        while j < len(row):
            if row[j] > 1:
                break
            j += 1
        found += j if j % 2 else -1
    return found


def products(a):
    for i in range(1, a.shape[0]):
        a[i] = np.tanh(a[i, :1] * (a[:i, 0] @ a[:i]) + np.sort(a[i - 1]))


def overlapping(a):
    for i in range(a.shape[0]):
        a[i, 1:] = a[i, :-1] * 0.5 + a[i, 1:]
        a[i] = a[i, ::-1]


def stencil(a):
    for _ in range(a.shape[0] % 3 + 2):
        a[1:-1] = (a[:-2] + a[2:] + np.roll(a, 1, 1)[1:-1]) / 3


@pytest.mark.parametrize("function", [sweep, triangle, search, products, overlapping, stencil])
def test_a_loop_of_small_trips_is_one_task(function, forbid_compiling):
    executable = tl.jit(function, debug=True)
    for shape in (7, 9), (0, 3), (1, 1), (20, 41):
        check(function, floats(*shape, dtype=np.float64), executable=executable, tolerance=1e-11)
        forbid_compiling()
    profile = executable.profile(floats(7, 9, dtype=np.float64))
    assert "whole loop" in str(profile)
    assert len(profile.records) < 7


def test_an_inner_loop_may_be_longer_than_the_stretch_between_polls():
    check(sweep, floats(2, 10_000, dtype=np.float64))


def test_large_trips_are_tasks_of_the_same_variant(forbid_compiling):
    executable = check(stencil, floats(5, 5))
    forbid_compiling()
    check(stencil, large := floats(900, 900), executable=executable)
    assert "whole loop" not in str(executable.profile(large))


def test_a_loop_over_large_arrays_updates_its_arguments_in_place():
    def smooth(a, b, steps):
        for _ in range(steps):
            b[1:-1] = (a[:-2] + a[2:]) / 2
            a[1:-1] = (b[:-2] + b[2:]) / 2

    arguments = floats(10**6), floats(10**6, seed=1), 3
    assert "copy" not in str(check(smooth, *arguments).profile(*arguments))


def test_an_index_out_of_range_is_reported_with_its_value():
    @tl.jit
    def chase(links, steps):
        at = 0
        for _ in range(steps):
            at = links[at, 0]
        return at

    links = np.array([[1], [2], [7]])
    assert "whole loop" in task_names(chase, links, 2)
    with pytest.raises(tl.ThunklineError, match="index 7 is out of range"):
        chase(links, 5)
    assert chase(links, 2) == 2


@pytest.mark.parametrize("is_counted", [True, False])
def test_ctrl_c_ends_it(ctrl_c, is_counted):
    def counted(x, steps):
        for _ in range(steps):
            x = np.cos(x)
        return x

    def open_ended(x, steps):
        while steps > 0:
            x, steps = np.cos(x), steps - 1
        return x

    executable = tl.jit(counted if is_counted else open_ended)
    assert "whole loop" in task_names(executable, np.zeros(1), 1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        executable(np.zeros(1), 2**60)
    assert_same(executable(np.zeros(1), 1), np.ones(1))
