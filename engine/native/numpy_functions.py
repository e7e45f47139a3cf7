"""Addresses of NumPy's and SciPy's C functions. Those that compute need no GIL."""

from __future__ import annotations

import ctypes
import importlib

import numpy as np
from numpy._core.multiarray import _ARRAY_API

from ...base.abi import WORD
from .ffi import capsule_pointer, python_api

# The index of `PyDataType_GetArrFuncs` in NumPy 2's table of C functions.
_GET_FUNCTIONS = 365


class _ArrayFunctions(ctypes.Structure):
    """NumPy's C struct `PyArray_ArrFuncs`."""

    _fields_ = (
        ("before_argmax", ctypes.c_int64 * 26),
        ("argmax", ctypes.c_int64),
        ("before_sorts", ctypes.c_int64 * 6),
        ("sort", ctypes.c_int64),
        ("other_sorts", ctypes.c_int64 * 2),
        ("argsort", ctypes.c_int64),
        ("before_argmin", ctypes.c_int64 * 9),
        ("argmin", ctypes.c_int64),
    )


class _UfuncObject(ctypes.Structure):
    """The start of `PyUFuncObject`, in NumPy's C interface."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.POINTER(ctypes.c_int64)),
    )


def numpy_function(index: int) -> int:
    """Returns the address of an entry in NumPy's table of C functions."""
    return ctypes.c_int64.from_address(capsule_pointer(_ARRAY_API, None) + index * WORD).value


def array_function(dtype: np.dtype, name: str) -> int:
    """Returns the address of a dtype's "sort", "argsort", "argmin" or "argmax"."""
    find = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(numpy_function(_GET_FUNCTIONS))
    return getattr(_ArrayFunctions.from_address(find(dtype)), name)


def loop_function(ufunc: np.ufunc, number: int) -> int:
    """Returns the address of one of a ufunc's inner loops."""
    return _UfuncObject.from_address(id(ufunc)).functions[number]


def loop_data(ufunc: np.ufunc, number: int) -> int:
    """Returns the last argument that one of a ufunc's inner loops takes."""
    data = _UfuncObject.from_address(id(ufunc)).data
    return data[number] if data else 0


def random_function(name: str) -> int:
    """Returns the address of a distribution that NumPy exports for extensions."""
    library = ctypes.CDLL(importlib.import_module("numpy.random._generator").__file__)
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def lapack_routine(name: str) -> int:
    """Returns the address of a routine in SciPy's LAPACK. Only code that uses SciPy needs one."""
    capsule = importlib.import_module("scipy.linalg.cython_lapack").__pyx_capi__[name]
    name_of = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
    return capsule_pointer(capsule, name_of(capsule))
