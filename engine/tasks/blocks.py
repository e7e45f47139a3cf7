"""The one writer of argument blocks, and of the rows of other tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...abi import WORD
from ...graph.symbolic import Int, Number
from ..native.loader import Code, address_of
from .buffers import Buffer, BufferSlice

Word: TypeAlias = "Int | BufferSlice | Code"


class Block(NamedTuple):
    """A task's arguments as numbers, followed by the numbers that are inlined."""

    words: list[Number]
    #: The words that hold only an offset so far, each with the buffer that it counts from.
    slots: dict[int, Buffer]


def write_block(arguments: Sequence[Word], start: int = 0) -> Block:
    """For a block that begins at word `start` of its table. Slots count from the table's start."""
    block = Block([], {})
    inlined: list[Number] = []
    for position, word in enumerate(arguments, start):
        if isinstance(word, Code):
            block.words.append(address_of(word))
        elif not isinstance(word, BufferSlice):
            block.words.append(word)
        elif word.buffer.data is not None:
            block.words.append(word.buffer.address + word.offset)
        else:
            offset = word.buffer.offset + word.offset
            if word.buffer.numbers is not None:
                offset += (start + len(arguments) + len(inlined)) * WORD
                inlined += word.buffer.numbers
            block.words.append(offset)
            block.slots[position] = word.buffer.outermost
    block.words.extend(inlined)
    return block


def record(columns: np.dtype, /, **values: Any) -> list[Word]:
    """`values`, which name every column, in the order of `columns`."""
    names = columns.names or ()
    assert values.keys() == set(names), values.keys() ^ set(names)
    return [values[name] for name in names]


def as_array(words: Sequence[Word]) -> np.ndarray:
    """A block that no bind will complete: its numbers are known, and its buffers have memory."""
    block = write_block(words)
    assert not block.slots
    return np.array(block.words, np.int64)
