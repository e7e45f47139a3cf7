"""Writes the argument blocks of tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...base.abi import WORD
from ...base.device_names import CPU
from ...graph.symbolic import INT_MAX, INT_MIN, Int, Number, Symbol
from ..native.loader import Code
from ..plan.loading import address_of
from ..plan.plan import Target
from .buffers import Buffer, BufferSlice

Word: TypeAlias = "Int | BufferSlice | Code"


class Address(Symbol):
    """The address of code or of a constant's buffer, known only once a plan is loaded."""

    def __init__(self, target: Target | Buffer, offset: int = 0) -> None:
        super().__init__(INT_MIN, INT_MAX)
        self.target, self.offset = target, offset

    def here(self) -> int:
        target = self.target
        return self.offset + (target.address if isinstance(target, Buffer) else address_of(target))


class ArgumentBlock(NamedTuple):
    """A task's arguments as numbers, followed by the numbers that are inlined."""

    words: list[Number]
    #: The words that hold only an offset so far, each with the buffer that it counts from.
    slots: dict[int, Buffer]


def write_block(arguments: Sequence[Word], start: int = 0) -> ArgumentBlock:
    """Encodes `arguments` as a block that begins at word `start` of the argument table.

    Slots count from the start of the table.
    """
    block = ArgumentBlock([], {})
    inlined: list[Number] = []
    for position, word in enumerate(arguments, start):
        if isinstance(word, Code):
            block.words.append(Address(word))
        elif not isinstance(word, BufferSlice):
            block.words.append(word)
        elif word.buffer.data is not None:
            block.words.append(_constant(word.buffer, word.offset))
        else:
            offset = word.buffer.offset + word.offset
            if word.buffer.numbers is not None:
                offset += (start + len(arguments) + len(inlined)) * WORD
                inlined += word.buffer.numbers
            block.words.append(offset)
            block.slots[position] = word.buffer.outermost
    block.words.extend(inlined)
    return block


def as_array(words: Sequence[Word]) -> np.ndarray:
    """Encodes a block that needs no Bind: its numbers are known and its buffers have memory."""
    block = write_block(words)
    assert not block.slots
    return np.array([x.here() if isinstance(x, Address) else x for x in block.words], np.int64)


def _constant(buffer: Buffer, offset: Int) -> Int:
    if buffer.device != CPU:
        return buffer.address + offset
    return Address(buffer, offset) if isinstance(offset, int) else Address(buffer) + offset
