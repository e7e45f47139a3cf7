"""The tables of one section, which Bind and Run work from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...base import abi
from ...base.abi import WORD, Allocation, record
from ...base.device_names import arena_of
from ...graph.symbolic import Sym, is_data_dependent
from ..native.loader import Code
from ..plan.plan import Handler, PlanSection, Relocation
from ..schedule.nodes import Calc
from ..schedule.scheduler import SectionSchedule
from ..targets.interface import target_of
from ..tasks.assembler import Assembler, FaultWriter
from ..tasks.blocks import Word, write_block
from ..tasks.buffers import Buffer
from ..tasks.flows import CopyFlow
from ..tasks.program import LoweredProgram
from ..tasks.state import StateLayout
from ..tasks.steps import Task
from .spans import Spans


class SectionTables:
    """Builds the tables of one section. Its shape program can take more numbers until `seal`."""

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
        self.tasks = [target_of(step.device).encode(step, self.state) for step in order.steps]
        self.accelerators = sorted({segment.device for segment in order.segments})
        self.arenas: list[int] = [Allocation.ARENA]
        if self.accelerators:
            self.arenas += [Allocation.PINNED, *map(arena_of, self.accelerators)]
        by_start = sorted(order.lifetimes, key=lambda buffer: order.lifetimes[buffer].start)
        self.buffers = {buffer: index for index, buffer in enumerate(by_start)}
        self._handlers: dict[int, Handler] = {}
        self._words: list[int] = []
        self._slots: list[list[Word]] = []

    def seal(self, program: LoweredProgram) -> None:
        """Writes the rows, and makes a variable of each symbol that they read."""
        register, lifetimes = self.register, self.order.lifetimes
        tasks = [self._task_row(number, task) for number, task in enumerate(self.tasks)]
        buffers = [
            record(
                abi.BUFFER,
                allocation=register(buffer.allocation),
                size=register(buffer.size),
                start=lifetimes.get(buffer, range(0)).start,
                end=lifetimes.get(buffer, range(0)).stop,
                within=self.buffers[buffer.within] if buffer.within else -1,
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
        self._tables = {
            "keys": table(keys, abi.KEY),
            "code": table(self._program.code, abi.INSTRUCTION),
            "flows": table(self._flows, abi.COPY_FLOW),
            "flow_tensors": table(self._flow_tensors, abi.FLOW_TENSOR),
            "arenas": table(self.arenas),
            "guards": table([check.message is None for check in self.checks]),
            "buffers": table(buffers, abi.BUFFER),
            "persistent": table(persistent, abi.PERSISTENT),
            "words": table(self._words),
            "slots": table(self._slots, abi.SLOT),
            "tasks": table(tasks, abi.TASK),
        }

    @property
    def constants(self) -> list[Buffer]:
        """The constants in host memory that the section's tasks read."""
        targets = (address.target for address in self._program.addresses.values())
        return [target for target in targets if isinstance(target, Buffer)]

    def section(self, spans: Spans, formulas: FaultWriter) -> PlanSection:
        relocations = []
        for register, address in self._program.addresses.items():
            target, offset = address.target, 0
            if isinstance(target, Buffer):
                target, offset = spans[target]
            self._tables["code"]["a"][register] = address.offset + offset
            relocations.append(Relocation(register, target))
        return PlanSection(
            tables=self._tables,
            flows_at=self._flows_at,
            relocations=relocations,
            kernels=[x.routine if isinstance(x.routine, Code) else None for x in self.tasks],
            handlers=self._handlers,
            faults=[formulas.fault(check) if check.message else None for check in self.checks],
            state=self.state.parts,
            is_data_dependent=is_data_dependent(*self.key),
        )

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
        function = None if isinstance(task.routine, Code) else task.routine
        if function or task.failure:
            self._handlers[number] = Handler(
                task.location, start, len(self._words), task.failure, task.retry, function
            )
        return record(
            abi.TASK,
            kind=task.kind.value,
            function=0,
            arguments=start,
            blocks=register(task.blocks),
            work=register(task.work),
            number=number,
        )


def table(rows: Sequence[object], columns: np.dtype | None = None) -> np.ndarray:
    words = np.array(rows, np.int64).reshape(-1)
    return words if columns is None else words.view(columns)
