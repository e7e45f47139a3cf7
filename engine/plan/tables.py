"""The tables of one section, which Bind and Run work from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import abi
from ...abi import WORD, Allocation
from ...graph.ir import CPU
from ...graph.symbolic import Sym
from ...graph.weights import keep_resident
from ..devices import registry
from ..native import loader
from ..native.loader import Code
from ..native.routines import Routine
from ..schedule.nodes import Calc
from ..schedule.scheduler import SectionSchedule
from ..tasks.blocks import Word, as_array, record, write_block
from ..tasks.buffers import BufferSlice, arena_of
from ..tasks.flows import CopyFlow
from ..tasks.program import Program
from ..tasks.state import StateLayout
from ..tasks.steps import Task
from .assembler import Assembler


class Tables:
    """Keeps arrays alive for compiled code, which knows only their addresses."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def of(self, rows: Sequence[Any]) -> int:
        return self.keep(np.array(rows, np.int64))


class SectionTables:
    """More numbers may be added to its shape program until it is sealed."""

    def __init__(self, order: SectionSchedule) -> None:
        self.order, self.checks = order, order.section.checks
        self._program = program = Assembler()
        self.register, self.key = program.register, program.key
        for number, check in enumerate(self.checks):
            program.check(check.condition, number)
        #: The symbols that sizing the copy flows gives values to, with their registers.
        self.sized: dict[Sym, int] = {}
        self._flows: list[list[Word]] = []
        self._flow_tensors: list[list[Word]] = []
        totals: dict[CopyFlow, int] = {}
        for batch in (segment.batch for segment in order.segments):
            first = self._reserve(batch.shared_bytes, batch.total_bytes)
            totals |= dict.fromkeys(batch.flows, first)
        for node in order.split.of_type(Calc):
            self._add_sizing_rows(node.flow, totals[node.flow])
        self._flows_at = len(program.code)
        self.state = StateLayout()
        self.tasks = [registry.device(step.device).encode(step, self.state) for step in order.steps]
        self.accelerators = sorted({segment.device for segment in order.segments})
        self.arenas: list[int] = [Allocation.ARENA]
        if self.accelerators:
            self.arenas += [Allocation.PINNED, *map(arena_of, self.accelerators)]
        by_start = sorted(order.lifetimes, key=lambda buffer: order.lifetimes[buffer].start)
        self.buffers = {buffer: index for index, buffer in enumerate(by_start)}
        #: Each task's words of the argument table.
        self.blocks: list[range] = []
        self._words: list[int] = []
        self._slots: list[list[Word]] = []
        self._tables = Tables()

    @property
    def codes(self) -> list[Code]:
        words = (word for task in self.tasks for word in (task.routine, *task.arguments))
        return [word for word in words if isinstance(word, Code)]

    def seal(self, program: Program) -> None:
        tables, register, lifetimes = self._tables, self.register, self.order.lifetimes
        tasks = [self._task_row(number, task) for number, task in enumerate(self.tasks)]
        buffers = [
            record(
                abi.BUFFER,
                allocation=register(buffer.allocation),
                size=register(buffer.size),
                start=lifetimes.get(buffer, range(0)).start,
                end=lifetimes.get(buffer, range(0)).stop,
            )
            for buffer in self.buffers
        ]
        persistent = [
            record(abi.PERSISTENT, allocation=allocation, size=register(size))
            for allocation, size in self.order.section.persistent.items()
        ]
        keys = [
            record(abi.KEY, variable=program.variable(symbol), register=number)
            for symbol, number in self.key.items()
        ]
        row = record(
            abi.SECTION,
            keys=tables.of(keys),
            key_count=len(keys),
            code=tables.of(self._program.code),
            code_size=len(self._program.code),
            flows=tables.of(self._flows),
            flow_count=len(self._flows),
            flow_tensors=tables.of(self._flow_tensors),
            flows_at=self._flows_at,
            arenas=tables.of(self.arenas),
            arena_count=len(self.arenas),
            guards=tables.of([check.explain is None for check in self.checks]),
            buffers=tables.of(buffers),
            buffer_count=len(buffers),
            persistent=tables.of(persistent),
            persistent_count=len(persistent),
            words=tables.of(self._words),
            word_count=len(self._words),
            slots=tables.of(self._slots),
            slot_count=len(self._slots),
            tasks=tables.of(tasks),
            task_count=len(tasks),
        )
        self.row = as_array(row).view(abi.SECTION)

    def _add_sizing_rows(self, flow: CopyFlow, batch: int) -> None:
        self._flows.append(
            record(
                abi.COPY_FLOW,
                count=len(flow.tensors),
                budget=flow.budget,
                by_value=flow.by_value,
                window=self._reserve(flow.window_offset, flow.window_bytes),
                batch=batch,
            )
        )
        self._flow_tensors += (
            record(
                abi.FLOW_TENSOR,
                size=self.register(tensor.upload.target.size),
                alignment=max(tensor.upload.target.dtype.itemsize, WORD),
                resident=tensor.upload.resident,
                result=self._reserve(tensor.kind, tensor.offset),
            )
            for tensor in flow.tensors
        )

    def _reserve(self, *symbols: Sym) -> int:
        first = self._program.reserve(*symbols)
        self.sized |= {symbol: first + position for position, symbol in enumerate(symbols)}
        return first

    def _task_row(self, number: int, task: Task) -> list[Word]:
        """Appends the task's block to the argument table."""
        start, register = len(self._words), self.register
        block = write_block(task.arguments, start)
        self._words += map(register, block.words)
        for word, buffer in block.slots.items():
            index = self.buffers.setdefault(buffer, len(self.buffers))
            self._slots.append(record(abi.SLOT, word=word, buffer=index))
        for x in task.arguments:
            if isinstance(x, BufferSlice) and x.buffer.data is not None and x.device == CPU:
                keep_resident(x.buffer.data)
        self.blocks.append(range(start, len(self._words)))
        return record(
            abi.TASK,
            kind=task.kind.value,
            function=loader.address_of(task.routine) if isinstance(task.routine, Routine) else 0,
            arguments=start,
            blocks=register(task.blocks),
            work=register(task.work),
            number=number,
        )
