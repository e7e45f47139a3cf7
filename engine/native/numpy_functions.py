"""Addresses of NumPy's C functions. Those that it has for each dtype need no GIL."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
from numpy._core.multiarray import _ARRAY_API

from ...abi import WORD
from .ffi import capsule_pointer

# Of `PyDataType_GetArrFuncs` in NumPy 2's table of C functions.
_GET_FUNCTIONS = 365


class ArrayFunctions(ctypes.Structure):
    """`PyArray_ArrFuncs`. Of each three sorts, the first is the default."""

    _fields_ = (
        ("before_argmax", ctypes.c_int64 * 26),
        ("argmax", ctypes.c_int64),
        ("before_sorts", ctypes.c_int64 * 6),
        ("sorts", ctypes.c_int64 * 3),
        ("argsorts", ctypes.c_int64 * 3),
        ("before_argmin", ctypes.c_int64 * 7),
        ("argmin", ctypes.c_int64),
    )


def numpy_function(index: int) -> int:
    """The address of an entry in NumPy's table of C functions."""
    return ctypes.c_int64.from_address(capsule_pointer(_ARRAY_API, None) + index * WORD).value


@functools.cache
def functions_of(dtype: np.dtype) -> ArrayFunctions:
    find = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(numpy_function(_GET_FUNCTIONS))
    return ArrayFunctions.from_address(find(dtype))
