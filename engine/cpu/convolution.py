"""Convolution: chooses among the depthwise kernel, Winograd's method and the direct product."""

from __future__ import annotations

from typing import Any

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders import build
from ...graph.layout import Layout
from ...graph.ops.sliding import Convolution, Interleave, Pooling
from ..devices.registry import ANY_DEVICE, REAL, Format, kernel_for
from ..lowering.lowering import Lowering
from ..tasks.buffers import BufferSlice
from . import winograd
from .finishing import Finish
from .sliding import emit_slide
from .window_products import direct_task, filter_matrices, padded


@kernel_for(Convolution, device="cpu", dtypes=REAL, formats=[Format.STRIDED, Format.DENSE])
def lower_convolution(
    lowering: Lowering,
    node: Any,
    image: BufferSlice,
    weights: BufferSlice,
    bias: BufferSlice,
    *others: BufferSlice,
) -> BufferSlice:
    op, out, residual = node.op, BufferSlice.new(node.output.type), None
    if op.has_residual:
        residual, others = others[0], others[1:]
        # Each of its elements is read just before the result overwrites it.
        if all(x.buffer is not residual.buffer for x in (image, weights, bias, *others)):
            out = lowering.reusing([residual], node.output)
    finish = Finish(out, bias, residual, op.limits, op, others)

    filters, *window, depth = weights.shape
    if depth == 1 and filters == op.groups > 1 and len(window) <= Pooling.MOST_AXES:
        matrix = filter_matrices(weights, 1)
        emit_slide(lowering, "multiply_add", image, tuple(window), op.motion, finish, matrix)
    elif winograd.suits(op, image, weights, out):
        winograd.emit(lowering, op, image, weights, finish)
    else:
        source = padded(lowering, image, op.motion.widths)
        lowering.emit(direct_task(lowering, op, source, weights, finish))
    return out


@kernel_for(Interleave, device=ANY_DEVICE, formats=[Format.DENSE])
def lower_interleave(lowering: Lowering, node: Any, x: BufferSlice) -> BufferSlice:
    op, channels = node.op, node.output.shape[-1]
    (batch, *positions, _), rank = x.shape, len(op.steps)
    shape = batch, *positions, op.groups, *op.steps, channels // op.groups
    split = Layout.dense(shape, x.layout.offset)
    pairs = (axis for position in range(1, rank + 1) for axis in (position, position + rank + 1))
    boxes = ops.Transpose((0, *pairs, rank + 1, 2 * rank + 2)).layout(split)
    result = lowering.copy(x.with_layout(boxes), "Interleave")
    whole = Layout.dense(
        (batch, *map(sym.product, zip(positions, op.steps, strict=True)), channels)
    )
    ranges = {axis + 1: (op.starts[axis], 1, op.space[axis]) for axis in range(rank)}
    return result.with_layout(build.region(whole.shape, ranges).layout(whole))
