"""Holds a function under `tl.jit` to what it does in plain Python."""

import collections
import copy

import numpy as np
import pytest

import thunkline as tl

from . import assert_same


def laid_out_alike(item):
    """A deep copy, in which an array keeps its strides."""
    if type(item) is not np.ndarray or item.base is None or not item.size:
        return copy.deepcopy(item)
    memory = np.empty(2 * item.base.nbytes + item.nbytes, np.uint8)
    made = np.ndarray(item.shape, item.dtype, memory, item.base.nbytes, item.strides)
    made[...] = item
    return made


def assert_same_types(actual, expected, tolerance=None):
    """Like `assert_same`, and each part has the very type. Objects are held to their attributes."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same_types(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, tuple | list | collections.deque):
        for pair in zip(actual, expected, strict=True):
            assert_same_types(*pair, tolerance)
    elif hasattr(expected, "__dict__") and not (
        callable(expected) or hasattr(expected, "__array__")
    ):
        assert_same_types(vars(actual), vars(expected), tolerance)
    else:
        assert_same(actual, expected, tolerance)


def behaves(function, *calls, tolerance=None, **options):
    """Each call gives or raises what it does in Python, and leaves its arguments the same."""
    executable = tl.jit(function, **options)
    for arguments in calls:
        ours, theirs = (list(map(laid_out_alike, arguments)) for _ in range(2))
        try:
            expected = function(*theirs)
        except Exception as error:
            with pytest.raises(type(error)):
                executable(*ours)
        else:
            assert_same_types(executable(*ours), expected, tolerance)
        assert_same_types(ours, theirs, tolerance)
    return executable


def agrees(function, *calls, variants=None, tolerance=None, **options):
    """Each call is a tuple of arguments. If `variants` is given, there must be just so many."""
    executable = tl.jit(function, **{"strict": True, "debug": True} | options)
    for arguments in calls:
        ours, theirs = (list(map(laid_out_alike, arguments)) for _ in range(2))
        expected = function(*theirs)
        assert_same_types(executable(*ours), expected, tolerance)
        assert_same(ours, theirs, tolerance)
    assert variants in (None, len(executable._plans.loaded))
    return executable
