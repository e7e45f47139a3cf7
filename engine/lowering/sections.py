"""Ends sections, and moves what outlives one out of its arena."""

from __future__ import annotations

from collections.abc import Collection

from ...base.abi import Allocation
from ...graph.shapes import Check
from ...graph.symbolic import Sym
from ..tasks.buffers import BufferSlice
from ..tasks.program import LoweredProgram, LoweredSection
from .liveness import BufferLiveness
from .transfers import Transfers


class Sections:
    """Opens the sections of one graph, which begins in the program's last section."""

    def __init__(
        self, program: LoweredProgram, liveness: BufferLiveness, transfers: Transfers
    ) -> None:
        self._program, self._liveness, self._transfers = program, liveness, transfers
        self._first = program.sections[-1]
        #: The section from which on each data-dependent symbol has its value.
        self._defined: dict[Sym | None, LoweredSection] = {}

    def open(self, section: LoweredSection, symbols: Collection[Sym] = ()) -> None:
        """Ends the present section. In the new one, `symbols` have their values."""
        liveness = self._liveness
        for value in list(filter(liveness.is_read_later, liveness.recent)):
            liveness.assign(value, self.persist(liveness.slice_of(value)))
        liveness.recent.clear()
        self._transfers.end_section()
        self._program.sections.append(section)
        self.define(symbols)

    def define(self, symbols: Collection[Sym]) -> None:
        self._defined |= dict.fromkeys(symbols, self._program.sections[-1])

    def persist(self, source: BufferSlice) -> BufferSlice:
        """Returns `source` in memory that outlives the present section."""
        source = self._transfers.out_of_batch(source)
        buffer = source.buffer
        is_in_arena = buffer.is_scratch or buffer.allocation == Allocation.PINNED
        if is_in_arena and buffer.memory_space is None:
            self._program.keep(buffer)
        return source

    def distribute(self, checks: Collection[Check]) -> None:
        """Gives each check to the first section that can make it."""
        for check in checks:
            self._defined.get(check.condition.latest, self._first).checks.append(check)
