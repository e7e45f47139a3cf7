"""Holds a function under `tl.jit` to what it does in plain Python."""

import copy

import numpy as np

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


def agrees(function, *calls, variants=None, tolerance=None, **options):
    """Each call is a tuple of arguments. If `variants` is given, there must be just so many."""
    executable = tl.jit(function, **{"strict": True, "debug": True} | options)
    for arguments in calls:
        ours, theirs = (list(map(laid_out_alike, arguments)) for _ in range(2))
        expected = function(*theirs)
        assert_same(executable(*ours), expected, tolerance)
        assert_same(ours, theirs, tolerance)
    assert variants in (None, len(executable._plans.loaded))
    return executable
