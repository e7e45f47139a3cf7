"""A compiled variant as data. It holds no address, so another process can load it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...base.messages import describe
from ..native.loader import Code
from .failures import Failure, Fault, Formulas

#: What has an address: code, the bytes of constants, or whatever a function finds.
Target: TypeAlias = Code | np.ndarray | Callable[[], int]
#: Fills some words of a new state. What it returns is kept alive for as long as that state.
Prepare: TypeAlias = Callable[[np.ndarray], object]


class PlanParameter(NamedTuple):
    """An input or an output of a plan. `abi.PARAMETER` explains the fields that the two share."""

    name: str
    label: str
    device: str
    dtype: np.dtype
    #: Each size as a register of the plan's formulas, or None if it depends on data.
    shape: tuple[int | None, ...]
    number_type: type | None
    written: bool
    order: int
    key: int
    sizes: list[int]
    final_sizes: list[int]
    alias: int | None

    def shape_at(self, registers: np.ndarray) -> list[int | None]:
        return [None if size is None else registers.item(size) for size in self.shape]

    def describe(self, registers: np.ndarray) -> str:
        return describe(self.dtype, self.shape_at(registers))


class Relocation(NamedTuple):
    """A constant in `register`, to which loading adds the address of `target`."""

    register: int
    target: Target


class Handler(NamedTuple):
    """What Python must know of a task that may fail, or that it runs."""

    location: str
    #: The task's argument block, as words of the argument table.
    start: int
    stop: int
    failure: Failure | None
    #: Runs a failed task again, if that may help. Takes a status and the block; gives a status.
    retry: Callable[[int, np.ndarray], int] | None
    #: The function of a Python task, which takes a copy of the block.
    function: Callable[[list[int]], None] | None


class PlanSection(NamedTuple):
    """The tasks of a plan whose sizes are all known when the first of them starts."""

    #: The tables of `abi.SECTION`, by the names of its columns.
    tables: Mapping[str, np.ndarray]
    flows_at: int
    relocations: Sequence[Relocation]
    #: Each task's kernel, or None if Python runs it.
    kernels: Sequence[Code | None]
    handlers: Mapping[int, Handler]
    #: Each check's error, whose fields are registers of the plan's formulas. A guard has None.
    faults: Sequence[Fault | None]
    #: The words that the section keeps between runs for its devices, each with what fills them.
    state: Sequence[tuple[slice, Prepare]]
    #: Whether it can be bound only once tasks have run.
    is_data_dependent: bool


class Plan(NamedTuple):
    """A compiled variant: its parameters, its sections and the memory that they need."""

    inputs: Sequence[PlanParameter]
    outputs: Sequence[PlanParameter]
    sections: Sequence[PlanSection]
    #: Rows of `abi.HOST_READ`.
    reads: np.ndarray
    variable_count: int
    #: The variable that holds the number of threads.
    threads: int
    #: The shape program for the sizes and messages that Python computes from the variables.
    formulas: Formulas
    #: By allocation: the memory space of each persistent buffer, as the number of its arena.
    persistent: Mapping[int, int]
    #: The register with the bytes of each persistent buffer that gets its memory by swaps alone.
    swapped: Mapping[int, int]
    #: The first word and the number of arrays of each summary.
    summaries: Sequence[tuple[int, int]]
    #: The bytes of constants, by device.
    weights: Mapping[str, int]
    #: The plan's GPUs, and the one that the caller's stream belongs to.
    devices: Sequence[str]
    stream_device: str | None
    #: Objects of this process that its tasks reach by address. A plan with any cannot be stored.
    owners: Sequence[object]

    @property
    def parameters(self) -> list[PlanParameter]:
        return [*self.inputs, *self.outputs]

    @property
    def is_data_dependent(self) -> bool:
        """Whether the size of an output is known only in the last section."""
        return any(None in output.shape for output in self.outputs)
