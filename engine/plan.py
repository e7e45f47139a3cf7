"""A compiled variant: the tables that Bind and Run work from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import abi
from ..abi import WORD, Allocation, Form
from ..graph import symbolic as sym
from ..graph.shapes import Check, Evaluator, Shapes
from ..graph.symbolic import SIZE_LIMIT, Sym, Symbol
from ..graph.tracing.tree import Branch, Static, Tree
from . import routines
from .assembler import Assembler
from .cuda.segments import Submissions
from .lowering import Target
from .routines import Routine
from .scheduler import Schedule
from .streams import Parcel
from .tasks import Slice, Task, arena_of, record

ENTER = routines.built_in("entry", "enter")
BIND = routines.built_in("binding", "bind")
REPLAY = routines.built_in("replay", "replay")
RUNTIME_ROUTINES = ENTER, BIND, REPLAY


class Tables:
    """Keeps arrays alive for compiled code, which knows only their addresses."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def of(self, rows: Sequence[Any]) -> int:
        return self.keep(np.array(rows, np.int64))


class Plan:
    """Immutable once made, and shared by all frames."""

    def __init__(
        self, family: object, shapes: Shapes, schedule: Schedule, result: Tree, target: Target
    ) -> None:
        self.family, self.schedule, self.result = family, schedule, result
        self.parameters = [*schedule.inputs, *schedule.outputs]
        self.reads = shapes.reads
        self.key: list[Sym] = []
        self.checks: list[Check] = []
        positions = self._lay_out_key()
        self.checks += shapes.checks.values()

        self._program = program = Assembler(self.key)
        for number, check in enumerate(self.checks):
            program.check(check.condition, number)
        #: The symbols that sizing the copy flows gives values to, with their registers.
        self.sized: dict[Sym, int] = {}
        flows = [row for segment in schedule.segments for row in self._flow_rows(segment.parcel)]
        flows_at = len(program.code)

        self.submissions = Submissions(schedule.steps)
        self.tasks, devices = self.submissions.tasks, self.submissions.devices
        words = (word for task in self.tasks for word in (task.routine, *task.arguments))
        routines.load([*(word for word in words if isinstance(word, Routine)), *RUNTIME_ROUTINES])
        self.stream_device = target.stream_device or next(iter(devices), None)
        self.devices = sorted({*devices, *filter(None, [self.stream_device])})
        self.arenas = [
            Allocation.ARENA,
            *[Allocation.PINNED] * bool(devices),
            *map(arena_of, devices),
        ]
        #: Whether the GPU's work uses memory that the host may touch in the next call.
        self.needs_host_memory = len(devices) > 1 or any(
            buffer.allocation == Allocation.PINNED for buffer in schedule.lifetimes
        )
        self._constants = target.constants
        self.buffers = {buffer: index for index, buffer in enumerate(schedule.lifetimes)}
        self._tables = tables = Tables()
        self._words: list[int] = []
        self._slots: list[Any] = []
        self.blocks: list[range] = []
        tasks = [self._task_row(number, task) for number, task in enumerate(self.tasks)]
        buffers = [
            record(
                abi.BUFFER,
                allocation=program.register(buffer.allocation),
                size=program.register(buffer.size),
                start=schedule.lifetimes.get(buffer, range(0)).start,
                end=schedule.lifetimes.get(buffer, range(0)).stop,
            )
            for buffer in self.buffers
        ]
        self.output_registers = [
            list(map(program.register, p.type.shape)) for p in schedule.outputs
        ]
        parameters = [self._parameter_row(*pair) for pair in enumerate(positions)]
        first_read = len(self.key) - len(self.reads)
        reads = [
            record(abi.HOST_READ, argument=read.argument, index=read.index, key=position)
            for position, read in enumerate(self.reads, first_read)
        ]
        row = record(
            abi.PLAN,
            family=id(family),
            form=_form(result),
            input_count=len(schedule.inputs),
            output_count=len(schedule.outputs),
            parameters=tables.of(parameters),
            key_size=len(self.key),
            reads=tables.of(reads),
            read_count=len(reads),
            code=tables.of(program.code),
            code_size=len(program.code),
            flows=tables.of(flows),
            flow_count=len(flows),
            flows_at=flows_at,
            arenas=tables.of(self.arenas),
            arena_count=len(self.arenas),
            guards=tables.of([check.explain is None for check in self.checks]),
            buffers=tables.of(buffers),
            buffer_count=len(buffers),
            words=tables.of(self._words),
            word_count=len(self._words),
            slots=tables.of(self._slots),
            slot_count=len(self._slots),
            tasks=tables.of(tasks),
            task_count=len(tasks),
        )
        self.row = np.array([tuple(row)], abi.PLAN)

    def evaluator(self, key: np.ndarray, registers: np.ndarray) -> Evaluator:
        """Gives numbers their values under a bind key, for messages and reports."""
        pairs = zip(self.key, key.tolist(), key.view(np.float64).tolist(), strict=True)
        values = {symbol: real if symbol.is_float else integer for symbol, integer, real in pairs}
        values |= {symbol: int(registers[register]) for symbol, register in self.sized.items()}
        return lambda number: sym.evaluate(number, values)

    def _lay_out_key(self) -> list[int]:
        """Lists the key's symbols. Returns where each parameter's begin."""
        positions = []
        for parameter in self.parameters:
            positions.append(len(self.key))
            self.key += [parameter.staged, *parameter.strides]
            for size in parameter.type.shape if parameter in self.schedule.inputs else ():
                self.key.append(size if isinstance(size, Sym) else self._fixed_size(size))
        self.key += [read.symbol for read in self.reads]
        return positions

    def _fixed_size(self, size: int) -> Symbol:
        """Any other size fails a guard, and Python then says what the model expects."""
        symbol = Symbol(0, SIZE_LIMIT)
        condition = sym.equal(symbol, size)
        assert isinstance(condition, Sym)
        self.checks.append(Check(condition, None))
        return symbol

    def _flow_rows(self, parcel: Parcel) -> list[Any]:
        totals, rows = self._reserve(parcel.shared_bytes, parcel.total_bytes), []
        for budget, uploads in parcel.flows:
            for upload in uploads:
                row = record(
                    abi.FLOW_ENTRY,
                    size=self._program.register(upload.target.size),
                    alignment=max(upload.target.dtype.itemsize, WORD),
                    resident=upload.resident,
                    budget=budget if upload is uploads[0] else -1,
                    result=self._reserve(upload.flow, upload.offset),
                    parcel=totals,
                )
                rows.append(row)
        return rows

    def _reserve(self, *symbols: Sym) -> int:
        first = self._program.reserve(*symbols)
        self.sized |= {symbol: first + position for position, symbol in enumerate(symbols)}
        return first

    def _parameter_row(self, index: int, key: int) -> list[Any]:
        parameter = self.parameters[index]
        dtype, shape = parameter.type.dtype, parameter.type.shape
        return record(
            abi.PARAMETER,
            number_type=id(parameter.number_type) if parameter.number_type else 0,
            dtype=id(dtype),
            kind=ord(dtype.kind),
            itemsize=dtype.itemsize,
            rank=len(shape),
            written=parameter.written,
            key=key,
            sizes=self._tables.of([self._program.register(size) for size in shape]),
            alias=-1 if parameter.alias is None else parameter.alias,
        )

    def _task_row(self, number: int, task: Task) -> list[Any]:
        """Appends the task's block to the argument table: its arguments, then inlined numbers."""
        start, register = len(self._words), self._program.register
        inlined: list[sym.Number] = []
        for word in task.arguments:
            if isinstance(word, Routine):
                value: sym.Int = routines.address_of(word)
            elif not isinstance(word, Slice):
                value = word
            elif word.buffer.data is not None:
                value = word.buffer.address + word.offset
            else:
                value = word.buffer.offset + word.offset
                index = self.buffers.setdefault(
                    word.buffer.parcel or word.buffer, len(self.buffers)
                )
                if word.buffer.numbers is not None:
                    value += (start + len(task.arguments) + len(inlined)) * WORD
                    inlined += word.buffer.numbers
                self._slots.append(record(abi.SLOT, word=len(self._words), buffer=index))
            self._words.append(register(value))
        self._words += map(register, inlined)
        self.blocks.append(range(start, len(self._words)))
        return record(
            abi.TASK,
            function=routines.address_of(task.routine),
            arguments=start,
            blocks=register(task.blocks),
            work=register(task.work),
            number=number,
        )


def _form(result: Tree) -> Form:
    if result is None:
        return Form.ARRAY
    if result == Static(None):
        return Form.NONE
    is_tuple = isinstance(result, Branch) and result.kind is tuple
    return Form.TUPLE if is_tuple and all(c is None for c in result.children) else Form.NESTED  # type: ignore[union-attr]
