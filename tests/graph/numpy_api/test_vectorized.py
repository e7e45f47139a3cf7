"""Functions of `@vectorize`, beside themselves."""

import math

import numba
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, task_names

FLOATS = np.array([0, -0.0, 0.3, -0.7, 1, 2.5, -3, 40, np.inf, -np.inf, np.nan])
INTEGERS = np.array([0, 1, 2, 3, -1, -7, 100, 127, -128])


@numba.njit
def square(x):
    return x * x


def branching(x, y):
    if x > 0 and y < 3:
        return math.exp(-square(x)) / y + x**3
    if math.isnan(x):
        return max(x, y)
    return abs(math.tanh(x)) + min(y, 2) + math.sqrt(x)


FUSING = {
    "branches": (branching, "f4", "i4"),
    "libm": (lambda x, y: math.erf(x) + math.atan2(x, y) * math.cos(y), "f8", "f8"),
    "libm in float32": (lambda x, y: math.erf(x) + math.hypot(x, y), "f4", "f4"),
    "nan": (lambda x, y: (x != y) + 2 * (not x < y) + 4 * (x >= y), "f8", "f8"),
    "extremes": (lambda x, y: max(x, y) - min(y, x), "f4", "f4"),
    "booleans": (lambda x, y: x and y > 1, "?", "i8"),
    "unsigned": (lambda x, y: (x >> 1) + y if x > 100 else x / 2, "u1", "u8"),
    "integers": (lambda x, y: (x * 3 - y) ^ (x << 2) if x <= y else -x, "i1", "i2"),
    "an unused operand": (lambda x, y: x + 1, "f8", "f8"),
    "a constant": (lambda x, y: 1.5, "f8", "f8"),
}


def operands(*dtypes):
    x, y = ((FLOATS if dtype[0] == "f" else INTEGERS).astype(dtype) for dtype in dtypes)
    return x[:, None], y


@pytest.mark.parametrize("name", FUSING)
def test_it_fuses_with_its_neighbours(name):
    function, *dtypes = FUSING[name]
    ufunc, arrays = numba.vectorize(function), operands(*dtypes)
    executable = check(
        lambda x, y: ufunc(x, y) * 2, *arrays, tolerance=1e-6 if "f4" in dtypes else None
    )
    assert f"ufunc {function.__name__}" not in task_names(executable, *arrays)


def collatz(x, y):
    steps = 0
    while x > 1:
        x, steps = (3 * x + 1 if x % 2 else x // 2), steps + 1
    return steps + y


TABLE = np.arange(256.0) ** 2


@pytest.mark.parametrize("function", [collatz, lambda x, y: TABLE[x & 255] + math.gamma(y + 200.0)])
def test_what_is_not_elementwise_keeps_its_loop(function):
    ufunc, arrays = numba.vectorize(function), operands("i8", "i8")
    executable = check(lambda x, y: ufunc(x, y), *arrays)
    assert task_names(executable, *arrays) == [f"ufunc {function.__name__}"]


def test_the_loop_is_the_one_that_numpy_would_choose():
    ufunc = numba.vectorize(["i4(i4)", "f4(f4)", "f4(f8)"])(lambda x: x / 2)
    for dtype in "i2", "f4", "f8":
        check(lambda x: ufunc(x), INTEGERS.astype(dtype))


def test_what_it_raises_reaches_the_caller():
    @numba.vectorize
    def positive(x):
        if x < 0:
            raise ValueError("negative")
        return x

    executable = tl.jit(lambda x: positive(np.tanh(x) * 0 + x) + 1)
    for _ in range(3):  # The first call has to return to Python before the loop, for workers.
        with pytest.raises(ValueError, match="negative"):
            executable(np.arange(-1.0, 10**5))
        assert_same(executable(np.ones(3)), np.full(3, 2.0))
