"""The table by which a stateful model's graph and its `StateBuffers` describe the state.

Each tensor of the state lies in a buffer, which may have room along one axis. A table of int64 has
a row for each. A call takes the table as its last input, and gives the next as its last output.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ..base.messages import CheckWithNumbersError

#: The axis of a tensor that is all of its buffer.
WHOLE = -1
#: Ends the name of an input in which a call may overwrite the state, and not just write behind it.
OVERWRITTEN = " (overwritten)"


class StateColumn(IntEnum):
    """The columns of the state's table."""

    #: Whether the call that made the table has also given a new buffer, as an output.
    IS_REPLACED = 0
    #: The axis along which the buffer has room, and where the tensor begins on it.
    AXIS = 1
    START = 2
    #: The first of the tensor's sizes. A row is as long as the highest rank needs.
    SHAPE = 3


class Usage(NamedTuple):
    """What a model's first call does with a tensor of its state."""

    #: The axes that it lengthens.
    growing: list[int]
    is_read: bool = True


class NoRoomError(CheckWithNumbersError):
    """A state's buffer is too short, so nothing has run. The engine grows it and tries again."""

    @property
    def needs(self) -> list[tuple[int, ...]]:
        """The row, the axis and the new end of each tensor that the call appends to."""
        return [self.numbers[first : first + 3] for first in range(0, len(self.numbers), 3)]
