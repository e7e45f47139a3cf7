"""The copy thunk."""

from __future__ import annotations

from ..graph import symbolic as sym
from ..graph.symbolic import Int, Shape
from ..jit_kernels.arguments import COPY, COPY_AXIS
from .axes import Axis, axes_of, lengthened, merged
from .routines import built_in
from .tasks import Slice, Task, record

_BLOCK_BYTES = 64 << 10
# One core copies this many bytes in the time that a cycle of the cost model stands for.
_BYTES_PER_CYCLE = 16


def copy_thunk(
    source: Slice,
    target: Slice,
    reason: str,
    *,
    only_if: Int = 1,
    strides: tuple[Shape, Shape] | None = None,
) -> Task:
    """Copies `source`, broadcast, over `target`. `strides` in bytes override those of both."""
    width, count = target.dtype.itemsize, target.count
    strides = strides or (source.broadcast_to(target.shape).strides, target.strides)
    axes = lengthened(merged(axes_of(target.shape, strides)))
    axes = [Axis(1, (width, width))] * (2 - len(axes)) + axes
    chunk = max(_BLOCK_BYTES // width, 1)
    arguments = record(
        COPY, source=source, target=target, width=width, count=count, chunk=chunk, rank=len(axes)
    )
    for size, (source_stride, target_stride) in axes:
        arguments += record(COPY_AXIS, size=size, source=source_stride, target=target_stride)
    return Task(
        f"copy ({reason})",
        built_in("memcpy", "copy"),
        arguments,
        reads=[source],
        writes=[target],
        blocks=only_if * sym.ceil_divide(count, chunk),
        work=count * width // _BYTES_PER_CYCLE,
    )


def lies_within_buffer(end: Slice) -> Int:
    """Whether every byte of one end of a copy is inside its buffer."""
    if end.fills_buffer or end.buffer.data is not None:
        return 1
    low = high = end.offset
    for size, stride in zip(end.shape, end.strides, strict=True):
        low += sym.minimum(stride, 0) * (size - 1)
        high += sym.maximum(stride, 0) * (size - 1)
    inside = sym.every(sym.at_most(0, low), sym.at_most(high + end.dtype.itemsize, end.buffer.size))
    return sym.either(sym.equal(end.count, 0), inside)
