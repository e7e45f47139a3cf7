"""Calls from Python into compiled code, and into CPython's own C interface."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ...base.dtypes import is_low_bit
from ...errors import InputError
from . import loader, routines

_T = TypeVar("_T")


def native(routine: routines.Routine, arity: int = 3) -> Callable[..., int]:
    """Returns a routine as a function that releases the GIL. A kernel's `arity` is 3."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)
    function: Any = prototype(loader.address_of(routine))
    function.routine = routine  # Its code stays loaded for as long as it lives.
    return function


def with_gil(routine: routines.Routine, arity: int) -> Callable[..., int]:
    """Returns a routine as a function that keeps the GIL."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)(loader.address_of(routine))


def now() -> int:
    """Returns the time in nanoseconds, by the clock that compiled code reads."""
    return time.perf_counter_ns()


def python_api(name: str, result: Any, *parameters: Any) -> Any:
    """Returns a function of CPython's C interface.

    It has a prototype of its own, since the whole process shares those of `ctypes.pythonapi`.
    """
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_pointer = python_api(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
#: Raises the exception whose three parts `PyErr_Fetch` gave.
raise_fetched = python_api("PyErr_Restore", None, *[ctypes.c_int64] * 3)
_new_function = python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Bound(np.ndarray):
    held: object


def immortal(item: _T) -> _T:
    """Returns `item` with an extra reference, so that it outlives the interpreter's exit."""
    python_api("Py_IncRef", None, ctypes.py_object)(item)
    return item


@functools.cache
def _method(routine: routines.Routine) -> _MethodDef:
    method = _MethodDef(routine.name.encode(), loader.address_of(routine), _METH_FASTCALL, None)
    # Python reads the definition when it frees a function, which may be at exit.
    return immortal(method)


def built_in_function(
    routine: routines.Routine, row: np.ndarray, held: object = None
) -> Callable[..., Any]:
    """Returns a routine as a Python built-in whose `self` is `row`. It keeps `held` alive."""
    bound = row.view(_Bound)
    bound.held = held
    return _new_function(ctypes.addressof(_method(routine)), bound, None)


def array_at(
    address: int,
    shape: Sequence[int],
    dtype: DTypeLike,
    strides: Sequence[int] | None = None,
    read_only: bool = False,
    owner: object = None,
) -> np.ndarray:
    """Returns a NumPy array over the memory at `address`, which keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "data": (address, read_only),
        "shape": tuple(shape),
        "strides": strides,
        "typestr": "|u1" if is_low_bit(np.dtype(dtype)) else np.dtype(dtype).str,
        "version": 3,
    }
    # The interface has no name for a dtype such as bfloat16.
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class ForeignFunction:
    """A function of a shared library, which it keeps loaded."""

    def __init__(self, library: str, symbol: str) -> None:
        try:
            self._function = ctypes.CDLL(library)[symbol]
        except (AttributeError, OSError) as error:
            raise InputError(f"host_task: cannot load {symbol} from {library}: {error}") from error
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value
