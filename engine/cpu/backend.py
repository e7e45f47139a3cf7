"""The CPU, as the engine sees it."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.ir import CPU
from ...graph.symbolic import Int
from ..devices.interface import Backend, Device, Memory
from ..devices.kernels import KernelTable
from ..lowering import portable
from ..native.allocation import allocate
from ..tasks.axes import Axis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.state import StateLayout
from ..tasks.steps import Step, Task
from . import (
    convolution,
    host_tasks,
    loops,
    movement,
    products,
    recurrent,
    selection,
    sequential,
    sliding,
    ufuncs,
    user,
)


class CpuBackend(Backend):
    kind = CPU
    kernels = KernelTable(
        *portable.KERNELS,
        convolution.lower_convolution,
        host_tasks.lower_foreign,
        host_tasks.lower_python,
        loops.lower_loop,
        movement.lower_gather,
        movement.lower_iota,
        movement.lower_scatter,
        products.lower_attention,
        products.lower_matmul,
        recurrent.lower_recurrence,
        selection.lower_extreme,
        selection.lower_nonzero,
        selection.lower_rank,
        selection.lower_runs,
        selection.lower_search,
        selection.lower_sort,
        selection.lower_suppress,
        sequential.lower_assert,
        sequential.lower_accumulate,
        sequential.lower_draw,
        sliding.lower_pool,
        ufuncs.lower_accumulate,
        ufuncs.lower_ufunc,
        user.lower_call,
        user.lower_collect,
    )

    def __init__(self) -> None:
        self._device = CpuDevice()

    def open(self, name: str) -> CpuDevice:
        return self._device


class CpuDevice(Device):
    name = CPU

    def copy(
        self, source: BufferSlice, target: BufferSlice, axes: Sequence[Axis], only_if: Int
    ) -> Step:
        return movement.copy(source, target, axes, only_if)

    def clean(self, ranges: Sequence[Word], size: Int) -> Step:
        return movement.clean(ranges, size)

    def encode(self, step: Step, state: StateLayout) -> Task:
        """The replay loop runs on the CPU, so its steps are tasks already."""
        assert isinstance(step, Task)
        return step

    def allocate(self, size: int) -> Memory:
        memory = allocate(size)
        return Memory(memory.ctypes.data, len(memory), memory)
