"""Which array a variable is after a loop or a reshape, as a later write shows."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats


def swapped(a, b, n):
    for _ in range(n):
        a, b = b, a
    a[...] = 0


def reshaped_in_a_loop(a, b, n):
    flat = np.zeros(a.size, a.dtype)
    for _ in range(n):
        flat = a.T.reshape(-1)
    a *= -1
    return flat + 0


def made_contiguous(a, b, n):
    return np.ascontiguousarray(a).ravel("K")


@pytest.mark.filterwarnings("ignore:.*it is a view that")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("function", [swapped, made_contiguous, reshaped_in_a_loop])
def test_beside_python(function, order):
    executable = tl.jit(function)
    for n in range(4):
        ours, theirs = ([abs(floats(3, 3, seed=s)).copy(order) for s in (0, 1)] for _ in "ab")
        assert_same([executable(*ours, n), ours], [function(*theirs, n), theirs])
