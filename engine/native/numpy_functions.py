"""Addresses of the C functions that NumPy has for each dtype. They need no GIL."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
from numpy._core.multiarray import _ARRAY_API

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


@functools.cache
def functions_of(dtype: np.dtype) -> ArrayFunctions:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(_ARRAY_API, None)
    find = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(table[_GET_FUNCTIONS])
    return ArrayFunctions.from_address(find(dtype))
