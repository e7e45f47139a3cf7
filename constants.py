"""The arrays of `tl.constant`, which cannot change and so may be folded into a graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

#: Gives the same elements as an array, stored where they take the least memory.
Keep: TypeAlias = Callable[[np.ndarray], np.ndarray]

_owners: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def owner_of(array: np.ndarray) -> np.ndarray:
    """The last array in the chain of an array's bases."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def dense_copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="C", subok=False)


def new_constant(array: np.ndarray, keep: Keep) -> np.ndarray:
    """A copy in read-only memory, which not even `setflags` can make writable."""
    copy = keep(dense_copy(array))
    if copy.flags.writeable:
        copy = np.ndarray(copy.shape, copy.dtype, copy.tobytes())
    _owners[id(owner_of(copy))] = owner_of(copy)
    return copy


def is_constant(item: object) -> bool:
    """Whether it is an array of `new_constant`, or a view of one."""
    return type(item) is np.ndarray and id(owner_of(item)) in _owners
