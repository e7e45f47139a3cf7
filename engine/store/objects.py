"""Python objects in the cache: pickles that name nothing but the engine and NumPy.

A user's class or function could mean something else in another process, so what holds one is not
stored. Only this very engine reads an entry, since its source is part of the key.
"""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from ...base.libraries import package_of
from ...errors import ThunklineError, also
from ..native import cache
from ..native.allocation import allocate
from ..native.keys import engine_key
from . import weights

_PACKAGES = {package_of(__name__), "builtins", "collections", "functools", "ml_dtypes", "numpy"}
_UFUNC_MODULES = "numpy._core.umath", "numpy.linalg._umath_linalg", "numpy.fft._pocketfft_umath"


class Pickler(pickle.Pickler):
    """A pickler that refuses the classes and functions of users, and names cached weights."""

    def reducer_override(self, item: object) -> Any:
        if type(item) is np.ndarray and not item.dtype.hasobject:
            return _reduced_array(item)
        if type(item) is np.ufunc:
            return _ufunc, (_module_of(item), item.__name__)
        if isinstance(item, type) and _is_combined(item):
            return also, item.__bases__
        is_named = isinstance(item, type | FunctionType | BuiltinFunctionType)
        if is_named and package_of(item.__module__) not in _PACKAGES:
            raise pickle.PicklingError(f"{item!r} is not the engine's")
        return NotImplemented


def dumps(item: object, pickler: Callable[..., Pickler] = Pickler) -> bytes | None:
    """Returns the pickle of `item`, or None if it holds something that only this process has."""
    try:
        pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
    except (AttributeError, RecursionError, TypeError, ValueError, pickle.PicklingError):
        return None
    return file.getvalue()


def write(content: str, item: object, named: Mapping[Any, object] | None = None) -> None:
    """Stores `item` under the key `content`, if it can be pickled.

    Of the objects in `named`, only the keys are stored. `read` looks those up in its own `named`.
    """
    keys = {id(value): key for key, value in (named or {}).items()}

    class Naming(Pickler):
        def persistent_id(self, item: object) -> object:
            return keys.get(id(item))

    if body := dumps(item, Naming if keys else Pickler):
        cache.write(engine_key(content), body)


def read(content: str, named: Any = None) -> Any:
    """Returns the object stored under `content`, or None if it or one of its weights is missing."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> object:
            return named[key]

    try:
        return (body := cache.read(engine_key(content))) and Unpickler(io.BytesIO(body)).load()
    except FileNotFoundError:
        return None


def _is_combined(kind: type) -> bool:
    """Whether `errors.also` has made the class, so that a pickle cannot name it."""
    bases = kind.__bases__
    return len(bases) == 2 and issubclass(bases[0], ThunklineError) and also(*bases) is kind


def _reduced_array(array: np.ndarray) -> tuple[Any, ...]:
    """Pickles an array with its strides. For one in the cache, only the entry's key is written."""
    entry, span = weights.entry_of(array), weights.span_of([array])
    start = entry.address if entry else span.ctypes.data
    offset = array.ctypes.data - start if array.size else 0
    source = entry.key if entry else span.tobytes()
    return _array, (source, array.shape, array.dtype, offset, array.strides)


def _array(
    source: str | bytes,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> np.ndarray:
    if isinstance(source, bytes):
        memory = allocate(len(source))
        memory[: len(source)] = np.frombuffer(source, np.uint8)
    elif (found := weights.reopen(source)) is not None:
        memory = found
    else:
        raise FileNotFoundError(source)
    return np.ndarray(shape, dtype, memory, offset, strides)


def _module_of(ufunc: np.ufunc) -> str:
    for name in _UFUNC_MODULES:
        if getattr(sys.modules.get(name), ufunc.__name__, None) is ufunc:
            return name
    raise pickle.PicklingError(f"{ufunc!r} is not NumPy's")


def _ufunc(module: str, name: str) -> np.ufunc:
    return getattr(importlib.import_module(module), name)
