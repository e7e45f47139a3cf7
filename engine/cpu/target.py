"""The CPU, as the compiler sees it."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.symbolic import Int
from ..lowering import inlining, portable
from ..targets.interface import Target
from ..targets.kernels import KernelTable
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.state import StateLayout
from ..tasks.steps import Step, Task
from . import (
    attention,
    convolution,
    host_tasks,
    loops,
    movement,
    products,
    quantized,
    recurrent,
    selection,
    sequential,
    sliding,
    trees,
    ufuncs,
    user,
)


class CpuTarget(Target):
    kernels = KernelTable(
        *portable.KERNELS,
        attention.lower_attention,
        convolution.lower_convolution,
        host_tasks.lower_foreign,
        host_tasks.lower_python,
        loops.lower_loop,
        movement.lower_gather,
        movement.lower_scatter,
        inlining.lower_tiles,
        products.lower_matmul,
        products.lower_sparse,
        quantized.lower_product,
        quantized.lower_rounding,
        quantized.lower_look_up,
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
        sequential.lower_access,
        sequential.lower_close,
        sequential.lower_draw,
        sequential.lower_open,
        sequential.lower_sample,
        sliding.lower_pool,
        trees.lower_trees,
        ufuncs.lower_accumulate,
        ufuncs.lower_lapack,
        ufuncs.lower_ufunc,
        user.lower_call,
        user.lower_collect,
    )

    def copy(
        self, source: BufferSlice, target: BufferSlice, axes: Sequence[StridedAxis], only_if: Int
    ) -> Step:
        return movement.copy(source, target, axes, only_if)

    def clean(self, device: str, ranges: Sequence[Word], size: Int) -> Step:
        return movement.clean(ranges, size)

    def encode(self, step: Step, state: StateLayout) -> Task:
        """Returns `step` itself: the replay loop runs on the CPU, so its steps are tasks."""
        assert isinstance(step, Task)
        return step


TARGET = CpuTarget()
