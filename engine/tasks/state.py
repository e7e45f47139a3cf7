"""What a section keeps from one run to the next for its devices, such as events and CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...abi import WORD, Allocation
from .buffers import Buffer, BufferSlice

#: Fills some words of a new state. What it returns is kept alive for as long as that state.
Prepare = Callable[[np.ndarray], object]


class StateLayout:
    """A plan has one for each section, and each instance of the plan makes a state from it."""

    def __init__(self) -> None:
        self._buffer = Buffer(0, Allocation.STATE.value)
        self._parts: list[tuple[slice, Prepare]] = []
        self._words = 0

    def reserve(self, words: int, prepare: Prepare) -> BufferSlice:
        """Returns their address, as a word of an argument block."""
        first, self._words = self._words, self._words + words
        self._parts.append((slice(first, self._words), prepare))
        return BufferSlice.of_bytes(self._buffer, 0, first * WORD)

    def new_state(self) -> tuple[np.ndarray, list[object]]:
        """The words, and what they refer to."""
        words = np.zeros(self._words, np.int64)
        return words, [prepare(words[part]) for part, prepare in self._parts]
