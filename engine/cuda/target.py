"""The compiler's half of the CUDA back end: its kernels, copies and segments."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.symbolic import Int
from ..lowering import portable
from ..targets.interface import Target
from ..targets.kernels import KernelTable
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.commands import Segment
from ..tasks.state import StateLayout
from ..tasks.steps import Step, Synchronize, Task
from . import loops, movement, products, user
from .driver import driver
from .segments import Encoder


class CudaTarget(Target):
    kernels = KernelTable(
        *portable.KERNELS,
        loops.lower_accumulate,
        loops.lower_loop,
        movement.lower_collect,
        movement.lower_gather,
        movement.lower_scatter,
        products.lower_attention,
        products.lower_matmul,
        user.lower_call,
    )

    def copy(
        self, source: BufferSlice, target: BufferSlice, axes: Sequence[StridedAxis], only_if: Int
    ) -> Step:
        return movement.copy(source, target, axes, only_if)

    def clean(self, device: str, ranges: Sequence[Word], size: Int) -> Step:
        return movement.clean(device, ranges, size)

    def encode(self, step: Step, state: StateLayout) -> Task:
        encoder = Encoder(driver().gpu(step.device), state)
        if isinstance(step, Synchronize):
            return encoder.synchronize(step)
        assert isinstance(step, Segment)
        return encoder.segment(step)


TARGET = CudaTarget()
