"""Tells kinds of NumPy arrays apart: those of `tl.constant`, and subclasses that act as plain."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

#: Gives the same elements as an array, stored where they take the least memory.
Keep: TypeAlias = Callable[[np.ndarray], np.ndarray]

_owners: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def owner_of(array: np.ndarray) -> np.ndarray:
    """Returns the last array in the chain of an array's bases."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def dense_copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="C", subok=False)


def new_constant(array: np.ndarray, keep: Keep) -> np.ndarray:
    """Returns a copy in read-only memory, which not even `setflags` can make writable."""
    copy = keep(dense_copy(array))
    if copy.flags.writeable:
        copy = np.ndarray(copy.shape, copy.dtype, copy.tobytes())
    _owners[id(owner_of(copy))] = owner_of(copy)
    return copy


def is_constant(item: object) -> bool:
    """Whether `item` is an array of `tl.constant`, or a view of one."""
    return type(item) is np.ndarray and id(owner_of(item)) in _owners


# A subclass may define these and still compute as a plain array does.
_HARMLESS = {"__new__", "__init__", "__array_finalize__", "__reduce__", "__setstate__"} | {
    *("__doc__", "__module__", "__repr__", "__str__", "__array_priority__")
}


def acts_as_array(array: np.ndarray) -> bool:
    """Whether an array's class leaves the arithmetic and the indexing of `ndarray` as they are."""
    own = (base for base in type(array).__mro__ if base not in (np.ndarray, np.memmap, object))
    return not any(hasattr(np.ndarray, n) and n not in _HARMLESS for b in own for n in vars(b))
