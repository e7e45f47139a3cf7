"""Sorts, searches and scans at sizes that vectors and threads divide."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats

SIZES = 0, 1, 129, 300_001


def with_ties(size, dtype):
    x = np.round(floats(size) * 30).astype(dtype)
    if x.dtype.kind == "f":
        x[size // 2 :: 7] = np.nan
    return x


FUNCTIONS = {
    "sort": lambda x: np.sort(x),
    "stable argsort": lambda x: np.argsort(x, stable=True),
    "search": lambda x: [np.searchsorted(np.sort(x[::3]), x, side) for side in ("left", "right")],
    "search for keys in order": lambda x: [
        np.searchsorted(np.sort(x[::3]), np.sort(x), side) for side in ("left", "right")
    ],
    "isin": lambda x: np.isin(x, x[:40:3]),
    "scans": lambda x: (np.cumsum(x), np.maximum.accumulate(x)),
    "a loop's reduction": lambda x: np.fmax.reduce(x, initial=-1),
}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_beside_numpy(name, dtype):
    executable = tl.jit(FUNCTIONS[name], threads=3, debug=True)
    for size in SIZES:
        check(FUNCTIONS[name], with_ties(size, dtype), executable=executable)


@pytest.mark.parametrize("x", [np.zeros(10**5), np.full(10**5, np.nan), -np.arange(1e5)])
def test_a_partition_may_leave_a_thread_nothing(x):
    assert_same(tl.jit(lambda x: np.sort(x), threads=4)(x), np.sort(x))


def test_extremes_along_each_axis_find_the_first_and_nan():
    x = with_ties(1500 * 40, "float64").reshape(40, 1500)
    check(lambda x: (x.argmax(), x.argmin(0), x[:20].argmax(0), x.argmax(1)), x, threads=2)


def test_windows_shorter_and_longer_than_their_number():
    def function(x, taps):
        return [np.convolve(x, taps, mode) for mode in ("full", "same", "valid")]

    executable = tl.jit(function, debug=True)
    for sizes in (3000, 4), (200, 199), (4, 3000), (1, 1), (500, 80):
        check(function, *(np.round(floats(n) * 3) for n in sizes), executable=executable)


@pytest.mark.parametrize("dtype", ["int8", "float64", "complex128"])
def test_copies_that_fill_or_have_short_rows(dtype):
    def function(x):
        return np.full((x.size, 3), x[1, 1]), x.T.copy(), x[:, ::2].copy(), np.tile(x[:, :1], 3)

    executable = tl.jit(function, threads=2, debug=True)
    for shape in (2, 2), (3, 30_001), (30_001, 3), (70, 131):
        check(function, (floats(*shape) * 9).astype(dtype), executable=executable)
