"""What a section keeps from one run to the next for its devices, such as events and CUDA graphs."""

from __future__ import annotations

from ...base.abi import WORD, Allocation
from ..plan.plan import Prepare
from .buffers import Buffer, BufferSlice


class StateLayout:
    """The layout of one section's device state, from which each instance makes its own."""

    def __init__(self) -> None:
        self._buffer = Buffer(0, Allocation.STATE.value)
        self.parts: list[tuple[slice, Prepare]] = []
        self._words = 0

    def reserve(self, words: int, prepare: Prepare) -> BufferSlice:
        """Reserves `words` words for `prepare` to fill. Returns their address."""
        first, self._words = self._words, self._words + words
        self.parts.append((slice(first, self._words), prepare))
        return BufferSlice.of_bytes(self._buffer, 0, first * WORD)
