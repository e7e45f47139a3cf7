"""The copy thunk."""

from __future__ import annotations

from ...graph import symbolic as sym
from ...graph.symbolic import Int, Shape
from ..targets.interface import target_of
from ..tasks.axes import Axis, axes_of, lengthened, merged
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Step


def copy_thunk(
    source: BufferSlice,
    target: BufferSlice,
    reason: str,
    *,
    only_if: Int = 1,
    strides: tuple[Shape, Shape] | None = None,
) -> Step:
    """Copies `source`, broadcast, over `target` on one device. `strides` override those of both."""
    width = target.dtype.itemsize
    strides = strides or (source.broadcast_to(target.shape).strides, target.strides)
    axes = lengthened(merged(axes_of(target.shape, strides))) or [Axis(1, (width, width))]
    step = target_of(target.device).copy(source, target, axes, only_if)
    step.name, step.reason, step.device = f"copy ({reason})", reason, target.device
    step.reads, step.writes = [source], [target]
    return step


def lies_within_buffer(end: BufferSlice) -> Int:
    """Whether every byte of one end of a copy is inside its buffer."""
    if end.fills_buffer or end.buffer.data is not None:
        return 1
    low, high = end.extent
    inside = sym.every(sym.at_most(0, low), sym.at_most(high, end.buffer.size))
    return sym.either(sym.equal(end.count, 0), inside)
