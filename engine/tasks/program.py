"""A variant's steps in sections, with the variables and buffers that last from one to the next.

A section ends wherever the run decides a size or what comes next. Its arena is dead by then, so a
buffer that outlives it is *persistent*: it has memory of its own, which a control task can swap.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...base import abi
from ...base.abi import WORD, Allocation, Move, Summary, record
from ...graph.layout import Layout
from ...graph.shapes import Check
from ...graph.symbolic import Int, Sym
from ..native.routines import built_in
from .buffers import Buffer, BufferSlice
from .steps import Step, Task


@dataclass(eq=False)
class LoweredSection:
    """Steps whose sizes are all known when the first starts, and the control moves after them."""

    title: str = ""
    steps: list[Step] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    #: The bytes that the section needs of each persistent buffer that it is the first to write.
    persistent: dict[int, Int] = field(default_factory=dict)
    #: The rows of its control task: a `Move`, its target and its source.
    moves: list[tuple[Move, int, Int | BufferSlice | LoweredSection]] = field(default_factory=list)


class LoweredProgram:
    """The sections of one variant, with its variables and persistent buffers."""

    def __init__(self, parameter_count: int = 0) -> None:
        self.sections = [LoweredSection()]
        self.variables: dict[Sym, int] = {}
        #: By allocation: the memory space of each persistent buffer, as the number of its arena.
        self.persistent: dict[int, int] = {}
        #: The bytes of each persistent buffer that gets its memory by swaps alone.
        self.swapped: dict[int, Int] = {}
        #: The first word and the number of arrays of each summary.
        self.summaries: list[tuple[int, int]] = []
        self.summary_words = 0
        self._first_persistent = Allocation.ARGUMENTS.value + parameter_count

    @property
    def allocation_count(self) -> int:
        return self._first_persistent + len(self.persistent)

    def variable(self, symbol: Sym) -> int:
        return self.variables.setdefault(symbol, len(self.variables))

    def new_persistent(self, memory_space: int) -> int:
        self.persistent[allocation := self.allocation_count] = memory_space
        return allocation

    def keep(self, buffer: Buffer) -> None:
        """Moves a buffer that the present section has written out of its arena."""
        assert isinstance(buffer.allocation, int)
        buffer.memory_space, buffer.allocation = (
            buffer.allocation,
            self.new_persistent(buffer.allocation),
        )
        self.sections[-1].persistent[buffer.allocation] = buffer.size

    def new_summary(self, count: int) -> BufferSlice:
        """Reserves a summary of `count` arrays.

        Its address is fixed, so a call that fails can find what is still to be released.
        """
        layout = Layout.dense((len(Summary), count), self.summary_words)
        self.summaries.append((self.summary_words, count))
        self.summary_words += len(Summary) * count
        buffer = Buffer(self.summary_words * WORD, Allocation.SUMMARIES.value)
        return BufferSlice(buffer, np.dtype(np.int64), layout)

    def move(
        self, move: Move, target: Sym | int = 0, source: Int | BufferSlice | LoweredSection = 0
    ) -> None:
        """Adds a row to the present section's control task."""
        number = self.variable(target) if isinstance(target, Sym) else target
        self.sections[-1].moves.append((move, number, source))

    def control_task(self, section: LoweredSection) -> Task:
        instance = BufferSlice.of_bytes(Buffer(0, Allocation.INSTANCE.value), 0)
        words = record(abi.CONTROL, instance=instance, count=len(section.moves))
        reads, parts = [], []
        for move, target, source in section.moves:
            kind, itemsize, part = 0, 0, move.name.lower().replace("_", " ")
            if isinstance(source, BufferSlice):
                kind, itemsize = ord(source.dtype.kind), source.dtype.itemsize
                reads.append(source)
            elif isinstance(source, LoweredSection):
                source = self.sections.index(source)
                part = f"{'go' if move is Move.JUMP else 'else go'} to section {source}"
            parts.append(part)
            words += record(
                abi.MOVE,
                move=move.value,
                target=target,
                source=source,
                kind=kind,
                itemsize=itemsize,
            )
        return Task(
            name=f"control ({', '.join(dict.fromkeys(parts))})",
            category="control",
            routine=built_in("runtime.control", "control"),
            arguments=words,
            reads=reads,
            blocks=1,
            work=len(words),
        )
