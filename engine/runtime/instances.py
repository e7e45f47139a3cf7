"""What one frame keeps for one plan: variables, persistent buffers, binds and tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from ...base import abi
from ...base.abi import WORD, Allocation, Summary, record
from ...jit_kernels.layouts.planner import scratch_words
from ..devices.interface import OwnedMemory
from ..native.ffi import native
from ..plan.loading import COLLECT, LoadedPlan, Tables
from ..plan.plan import PlanSection

#: How many binds a frame keeps for each section.
BIND_CAPACITY = 32


class SectionState:
    """What one frame keeps for one section: its cached binds, argument table and task list."""

    def __init__(self, section: PlanSection, loaded: np.ndarray, row: np.void) -> None:
        self.section, self._row, counts = section, row, loaded[0]
        self._tables = tables = Tables()
        self._offsets_from = counts["code_size"]
        words = abi.BIND.itemsize // WORD + counts["code_size"] + counts["buffer_count"]
        self._binds = np.zeros((BIND_CAPACITY, words + counts["arena_count"]), np.int64)
        self._table = np.zeros(counts["word_count"], np.int64)
        self._tasks = np.zeros(counts["task_count"], abi.TASK)
        row["section"], row["generation"] = loaded.ctypes.data, -1
        row["binds"] = row["bind"] = self._binds.ctypes.data
        row["bind_size"], row["bind_capacity"] = self._binds.strides[0], BIND_CAPACITY
        row["table"], row["tasks"] = self._table.ctypes.data, self._tasks.ctypes.data
        row["patches"] = tables.keep(np.zeros(counts["slot_count"], abi.PATCH))
        state = np.zeros(max((part.stop for part, _ in section.state), default=0), np.int64)
        self._resources = [prepare(state[part]) for part, prepare in section.state]
        row["state"] = tables.keep(state)
        count = counts["buffer_count"]
        horizon = int(section.tables["buffers"]["end"].max(initial=0))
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
        """The registers of the bind in use, followed by its offsets and arena sizes."""
        return self._bind[abi.BIND.itemsize // WORD :]

    @property
    def arena_sizes(self) -> dict[int, int]:
        """The bytes of each arena in the bind in use, by allocation."""
        arenas = self.section.tables["arenas"].tolist()
        return dict(zip(arenas, self._bind[-len(arenas) :].tolist(), strict=True))

    @property
    def persistent_sizes(self) -> dict[int, int]:
        rows = self.section.tables["persistent"].tolist()
        return {allocation: self.registers.item(size) for allocation, size in rows}

    @property
    def offsets(self) -> list[int]:
        """The offset of each buffer in the bind in use."""
        return self.registers[self._offsets_from :].tolist()

    def task_at(self, position: int) -> tuple[int, np.ndarray]:
        """Returns the number and argument block of a bound task that has a handler."""
        handler = self.section.handlers[number := self._tasks["number"].item(position)]
        return number, self._table[handler.start : handler.stop]

    @property
    def _bind(self) -> np.ndarray:
        return self._binds[(self._row["bind"] - self._row["binds"]) // self._row["bind_size"]]


class PlanInstance:
    """What one frame keeps for one plan: its variables, persistent buffers and sections."""

    def __init__(self, loaded: LoadedPlan, threads: int) -> None:
        self.loaded, self.plan = loaded, (plan := loaded.plan)
        self.variables = np.zeros(plan.variable_count, np.int64)
        self.variables[plan.threads] = threads
        allocations = Allocation.ARGUMENTS + len(plan.parameters) + len(plan.persistent)
        self._bases, self._capacities = np.zeros((2, allocations), np.int64)
        arrays = sum(count for _, count in plan.summaries)
        self._summaries = np.zeros(len(Summary) * arrays, np.int64)
        self._arguments = np.zeros(len(plan.parameters), abi.ARGUMENT)
        self._states = np.zeros(len(plan.sections), abi.SECTION_STATE)
        self.sections = list(map(SectionState, plan.sections, loaded.sections, self._states))
        # The memory of the persistent buffers by address, since they swap it.
        self._memory: dict[int, OwnedMemory] = {}
        self.array = np.zeros(1, abi.INSTANCE)
        row = self.array[0]
        row["plan"], row["arguments"] = loaded.row.ctypes.data, self._arguments.ctypes.data
        row["variables"], row["sections"] = self.variables.ctypes.data, self._states.ctypes.data
        row["bases"], row["capacities"] = self._bases.ctypes.data, self._capacities.ctypes.data
        self._bases[Allocation.INSTANCE] = self.array.ctypes.data
        self._bases[Allocation.SUMMARIES] = self._summaries.ctypes.data

    def evaluate_formulas(self) -> np.ndarray:
        """Returns the registers of the plan's formulas, for the sizes of the last call."""
        return self.plan.formulas.evaluate(self.variables)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        outputs, is_late = self.plan.outputs, self.loaded.is_data_dependent
        size_in = self.sections[-1 if is_late else 0].registers.item
        return [tuple(map(size_in, x.final_sizes if is_late else x.sizes)) for x in outputs]

    def set_output(self, index: int, address: int) -> None:
        self._bases[Allocation.ARGUMENTS + len(self.plan.inputs) + index] = address

    def persistent_bytes(self, state: SectionState) -> Counter[int]:
        """Returns the bytes of persistent buffers by memory space, once they suit a section."""
        needed, total = state.persistent_sizes, Counter[int]()
        for allocation, memory_space in self.plan.persistent.items():
            total[memory_space] += max(self._capacities.item(allocation), needed.get(allocation, 0))
        return total

    def drop_persistent(self) -> None:
        persistent = list(self.plan.persistent)
        self._bases[persistent] = self._capacities[persistent] = 0
        self._memory.clear()

    def grow_persistent(
        self, state: SectionState, allocate: Callable[[int, int, int], OwnedMemory]
    ) -> None:
        """Grows the persistent buffers that are too small for a section.

        `allocate` takes a memory space, the bytes needed and those held so far.
        """
        for allocation, needed in state.persistent_sizes.items():
            if needed > (held := self._capacities.item(allocation)):
                old = self._bases.item(allocation)
                self._bases[allocation] = self._capacities[allocation] = 0
                self._memory.pop(old, None)
                memory = allocate(self.plan.persistent[allocation], needed, held)
                self._memory[memory.address] = memory
                self._bases[allocation], self._capacities[allocation] = memory.address, memory.size

    def release_uncollected(self) -> None:
        """Frees the arrays that kernels have allocated for a call that will not collect them."""
        for first, count in self.plan.summaries:
            summary = self._summaries[first : first + len(Summary) * count]
            block = np.array([summary.ctypes.data, count, *[0] * count], np.int64)
            native(COLLECT)(block.ctypes.data, 0, 1)
