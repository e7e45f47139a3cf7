"""The kernels that are made of views and copy thunks, and so run on any device."""

from __future__ import annotations

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders import build
from ...graph.layout import Layout
from ...graph.ops.derivatives import Empty
from ...graph.ops.sliding import Interleave
from ..targets.kernels import Format
from ..tasks.buffers import BufferSlice
from .emitter import Emitter, lowers


@lowers(ops.Copy)
def lower_copy(emitter: Emitter, op: ops.Copy, x: BufferSlice) -> BufferSlice:
    return emitter.copy(x, op.name)


@lowers(Empty)
def lower_empty(emitter: Emitter, op: Empty) -> BufferSlice:
    out = emitter.new_result()
    # Probes look at every element. For the plan's checker, one written byte begins a buffer's life.
    size = out.size if emitter.context.probes else sym.minimum(out.size, 1)
    emitter.clean([BufferSlice.of_bytes(out.buffer, size)])
    return out


@lowers(ops.Update)
def lower_update(emitter: Emitter, op: ops.Update, *operands: BufferSlice) -> BufferSlice:
    whole, part = emitter.writable(operands, [0])
    emitter.copy(part, "Update", whole.with_layout(op.region.layout(whole.layout)))
    return whole


@lowers(ops.Bitcast)
def lower_bitcast(emitter: Emitter, op: ops.Bitcast, x: BufferSlice) -> BufferSlice:
    if op.dtype.itemsize <= x.dtype.itemsize:
        return x.as_parts(op.dtype)
    if not (x.buffer.is_scratch and x.fills_buffer):
        x = emitter.copy(x, "a wider dtype takes dense, aligned memory")
    return BufferSlice(x.buffer, op.dtype, Layout.dense(emitter.types[0].shape))


@lowers(Interleave, formats=[Format.DENSE])
def lower_interleave(emitter: Emitter, op: Interleave, x: BufferSlice) -> BufferSlice:
    channels = emitter.types[0].shape[-1]
    (batch, *positions, _), rank = x.shape, len(op.steps)
    shape = batch, *positions, op.groups, *op.steps, channels // op.groups
    split = Layout.dense(shape, x.layout.offset)
    pairs = (axis for position in range(1, rank + 1) for axis in (position, position + rank + 1))
    boxes = ops.Transpose((0, *pairs, rank + 1, 2 * rank + 2)).layout(split)
    result = emitter.copy(x.with_layout(boxes), "Interleave")
    whole = Layout.dense(
        (batch, *map(sym.product, zip(positions, op.steps, strict=True)), channels)
    )
    ranges = {axis + 1: (op.starts[axis], 1, op.space[axis]) for axis in range(rank)}
    return result.with_layout(build.region(whole.shape, ranges).layout(whole))


KERNELS = lower_bitcast, lower_copy, lower_empty, lower_interleave, lower_update
