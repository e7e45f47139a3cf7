"""The constants that a trace makes of real arrays."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from .snapshot import owner_of


class Captures:
    """The copies of captured arrays. Later traces of one function get those of its first."""

    def __init__(self, keep: Callable[[np.ndarray], np.ndarray]) -> None:
        """`keep` gives the same elements, where they take the least memory."""
        self._keep = keep
        self._copies: dict[Hashable, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}
        # Each trace may make arrays of its own, whose copies only its plan needs.
        self._next_sweep = 0

    def copy(self, array: np.ndarray, seen: Counter[Hashable]) -> np.ndarray:
        """`seen` counts a trace's uses of each array: the function may change it between them."""
        owner = owner_of(array)
        view = array.ctypes.data, array.shape, array.strides, array.dtype
        seen[view] += 1
        key = view, seen[view]
        if key not in self._copies or self._copies[key][0]() is not owner:
            if len(self._copies) >= self._next_sweep:
                self._copies = {
                    k: pair for k, pair in self._copies.items() if pair[0]() is not None
                }
                self._next_sweep = 2 * len(self._copies) + 16
            data = np.array(array, array.dtype.newbyteorder("="), order="C", subok=False)
            earlier = self._copies.get((view, seen[view] - 1))
            data = earlier[1] if earlier and _same_bytes(earlier[1], data) else self._keep(data)
            self._copies[key] = weakref.ref(owner), data
        return self._copies[key][1]


def _same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8))
