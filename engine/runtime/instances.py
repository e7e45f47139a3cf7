"""What one frame keeps for one plan: variables, persistent buffers, binds and tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from ... import abi
from ...abi import WORD, Allocation, Summary
from ...graph import symbolic as sym
from ...graph.shapes import Evaluator
from ...jit_kernels.layouts.planner import scratch_words
from ..devices.interface import Memory
from ..native.ffi import native
from ..plan.plan import Plan, evaluator
from ..plan.tables import SectionTables, Tables
from ..schedule.checker import Locate
from ..tasks.blocks import as_array, record
from ..tasks.program import COLLECT
from ..tasks.steps import Task

#: How many binds a frame keeps for each section.
BIND_CAPACITY = 32


class SectionState:
    def __init__(self, section: SectionTables, row: np.void) -> None:
        self.section, self._row, counts = section, row, section.row[0]
        self._tables = tables = Tables()
        self._offsets_from = counts["code_size"]
        words = abi.BIND.itemsize // WORD + counts["code_size"] + counts["buffer_count"]
        self._binds = np.zeros((BIND_CAPACITY, words + len(section.arenas)), np.int64)
        self._table = np.zeros(counts["word_count"], np.int64)
        self._tasks = np.zeros(counts["task_count"], abi.TASK)
        row["section"], row["generation"] = section.row.ctypes.data, -1
        row["binds"] = row["bind"] = self._binds.ctypes.data
        row["bind_size"], row["bind_capacity"] = self._binds.strides[0], BIND_CAPACITY
        row["table"], row["tasks"] = self._table.ctypes.data, self._tasks.ctypes.data
        row["patches"] = tables.keep(np.zeros(counts["slot_count"], abi.PATCH))
        state, self._resources = section.state.new_state()
        row["state"] = tables.keep(state)
        count = counts["buffer_count"]
        horizon = max((life.stop for life in section.order.lifetimes.values()), default=0)
        planner = record(
            abi.PLANNER_JOB,
            buffers=counts["buffers"],
            count=count,
            horizon=horizon,
            sizes=tables.keep(np.zeros(count, np.int64)),
            offsets=0,
            scratch=tables.keep(np.zeros(scratch_words(count, horizon), np.int64)),
        )
        row["planner"] = tables.of(planner)

    @property
    def is_bound(self) -> bool:
        return bool(self._bind[0])

    @property
    def registers(self) -> np.ndarray:
        """Of the bind in use. Its offsets and arena sizes follow them."""
        return self._bind[abi.BIND.itemsize // WORD :]

    @property
    def arena_sizes(self) -> dict[int, int]:
        """By allocation."""
        arenas = self.section.arenas
        return dict(zip(arenas, self._bind[-len(arenas) :].tolist(), strict=True))

    @property
    def persistent_sizes(self) -> dict[int, int]:
        register, registers = self.section.register, self.registers
        persistent = self.section.order.section.persistent
        return {
            allocation: registers.item(register(size)) for allocation, size in persistent.items()
        }

    def locator(self, evaluate: Evaluator) -> Locate:
        offsets = self.registers[self._offsets_from :].tolist()
        return lambda buffer: (evaluate(buffer.allocation), offsets[self.section.buffers[buffer]])

    def task_at(self, position: int) -> tuple[Task, np.ndarray]:
        """One of the tasks that the bind runs, and its block."""
        number = self._tasks[position]["number"]
        words = self.section.blocks[number]
        return self.section.tasks[number], self._table[words.start : words.stop]

    @property
    def _bind(self) -> np.ndarray:
        return self._binds[(self._row["bind"] - self._row["binds"]) // self._row["bind_size"]]


class Instance:
    def __init__(self, plan: Plan) -> None:
        self.plan, program = plan, plan.program
        self.variables = np.zeros(len(program.variables), np.int64)
        self._bases, self._capacities = np.zeros((2, program.allocation_count), np.int64)
        self._summaries = np.zeros(program.summary_words, np.int64)
        self._arguments = np.zeros(len(plan.parameters), abi.ARGUMENT)
        self._states = np.zeros(len(plan.sections), abi.SECTION_STATE)
        self.sections = list(map(SectionState, plan.sections, self._states))
        # By address, since persistent buffers swap their memory.
        self._memory: dict[int, Memory] = {}
        self.array = np.zeros(1, abi.INSTANCE)
        row = self.array[0]
        row["plan"], row["arguments"] = plan.row.ctypes.data, self._arguments.ctypes.data
        row["variables"], row["sections"] = self.variables.ctypes.data, self._states.ctypes.data
        row["bases"], row["capacities"] = self._bases.ctypes.data, self._capacities.ctypes.data
        self._bases[Allocation.INSTANCE] = self.array.ctypes.data
        self._bases[Allocation.SUMMARIES] = self._summaries.ctypes.data

    def evaluator(
        self, state: SectionState | None = None, data_dependent: bool = True
    ) -> Evaluator:
        """For the sizes of the last call, as a section's bind saw them.

        Without `data_dependent`, the numbers that depend on data are unknown.
        """
        pairs = zip(self.plan.program.variables, self.variables.tolist(), strict=True)
        words = {
            symbol: word
            for symbol, word in pairs
            if data_dependent or not sym.is_data_dependent(symbol)
        }
        if state:
            known = state.section.key | (state.section.sized if state.is_bound else {})
            words |= {symbol: state.registers.item(number) for symbol, number in known.items()}
        return evaluator(words)

    def assume_small_sizes(self) -> None:
        """Gives small values to data-dependent numbers, so that any section can be bound early."""
        for symbol, number in self.plan.program.variables.items():
            if sym.is_data_dependent(symbol):
                self.variables[number] = 0 if symbol.is_float else min(symbol.high, 2)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        state = self.sections[-1 if self.plan.is_data_dependent else 0]
        register, registers = state.section.register, state.registers
        shapes = (output.type.shape for output in self.plan.schedule.outputs)
        return [tuple([registers.item(register(size)) for size in shape]) for shape in shapes]

    def set_output(self, index: int, address: int) -> None:
        self._bases[Allocation.ARGUMENTS + len(self.plan.schedule.inputs) + index] = address

    def persistent_bytes(self, state: SectionState) -> Counter[int]:
        """By memory space: what the persistent buffers will hold once they suit a section."""
        needed, total = state.persistent_sizes, Counter[int]()
        for allocation, memory_space in self.plan.program.persistent.items():
            total[memory_space] += max(self._capacities.item(allocation), needed.get(allocation, 0))
        return total

    def drop_persistent(self) -> None:
        persistent = list(self.plan.program.persistent)
        self._bases[persistent] = self._capacities[persistent] = 0
        self._memory.clear()

    def grow_persistent(
        self, state: SectionState, allocate: Callable[[int, int, int], Memory]
    ) -> None:
        """`allocate` takes a memory space, the bytes needed and those held so far."""
        for allocation, needed in state.persistent_sizes.items():
            if needed > (held := self._capacities.item(allocation)):
                self._capacities[allocation] = 0
                self._memory.pop(self._bases.item(allocation), None)
                self._bases[allocation] = 0
                memory = allocate(self.plan.program.persistent[allocation], needed, held)
                self._memory[memory.address] = memory
                self._bases[allocation], self._capacities[allocation] = memory.address, memory.size

    def release_uncollected(self) -> None:
        """Frees the arrays that kernels have allocated for a call that will not collect them."""
        for first, count in self.plan.program.summaries:
            summary = self._summaries[first : first + len(Summary) * count]
            block = as_array([summary.ctypes.data, count, *[0] * count])
            native(COLLECT)(block.ctypes.data, 0, 1)
