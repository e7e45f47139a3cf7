"""`AtomicAddrClean`: one task that zeroes all that a kernel accumulates into, on every run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...graph.symbolic import Int
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Step
from .lowering import Lowering

#: By kind of device: makes the step from its device, each range's address and size, and their sum.
CLEANERS: dict[str, Callable[[str, Sequence[Word], Int], Step]] = {}


def clean(lowering: Lowering, slices: Sequence[BufferSlice], only_if: Int = 1) -> None:
    """The slices are dense, and on one device."""
    if not slices:
        return
    device, ranges = slices[0].device, [word for x in slices for word in (x, x.size)]
    step = CLEANERS[device.partition(":")[0]](device, ranges, only_if * sum(x.size for x in slices))
    step.name, step.category, step.writes = "AtomicAddrClean", "clean", slices
    lowering.emit(step)
