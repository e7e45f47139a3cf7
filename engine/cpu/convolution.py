"""Convolution: chooses among the depthwise kernel, Winograd's method and the direct product."""

from __future__ import annotations

from typing import Any

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders import build
from ...graph.layout import Layout
from ...graph.ops.sliding import Convolution, Interleave, Pool
from ..devices.registry import ANY_DEVICE, REAL, Format, kernel_for
from ..lowering.lowering import Lowering
from ..tasks.steps import Slice
from . import winograd
from .finishing import Finish
from .sliding import emit_slide
from .window_products import direct_task, filter_matrices, padded


@kernel_for(Convolution, device="cpu", dtypes=REAL, formats=[Format.STRIDED, Format.DENSE])
def lower_convolution(
    lowering: Lowering, node: Any, image: Slice, weights: Slice, bias: Slice, *others: Slice
) -> Slice:
    op, out, residual = node.op, Slice.new(node.output.type), None
    if op.has_residual:
        residual, others = others[0], others[1:]
        # Each of its elements is read just before the result's takes its place.
        if all(x.buffer is not residual.buffer for x in (image, weights, bias, *others)):
            out = lowering.reusing([residual], node.output)
    finish = Finish(out, bias, residual, op.limits, op, others)

    filters, *window, depth = weights.shape
    if depth == 1 and filters == op.groups > 1 and len(window) <= Pool.MOST_AXES:
        matrix = filter_matrices(weights, 1)
        emit_slide(lowering, "multiply_add", image, tuple(window), op.motion, finish, matrix)
    elif winograd.suits(op, image, weights, out):
        winograd.emit(lowering, op, image, weights, finish)
    else:
        source = padded(lowering, image, op.motion.widths)
        lowering.emit(direct_task(lowering, op, source, weights, finish))
    return out


@kernel_for(Interleave, device=ANY_DEVICE, formats=[Format.DENSE])
def lower_interleave(lowering: Lowering, node: Any, x: Slice) -> Slice:
    op, channels = node.op, node.output.shape[-1]
    (batch, *places, _), rank = x.shape, len(op.steps)
    shape = batch, *places, op.groups, *op.steps, channels // op.groups
    split = Layout.dense(shape, x.layout.offset)
    pairs = (axis for place in range(1, rank + 1) for axis in (place, place + rank + 1))
    boxes = ops.Transpose((0, *pairs, rank + 1, 2 * rank + 2)).layout(split)
    result = lowering.copy(x.with_layout(boxes), "Interleave")
    whole = Layout.dense((batch, *map(sym.product, zip(places, op.steps, strict=True)), channels))
    ranges = {axis + 1: (op.starts[axis], 1, op.space[axis]) for axis in range(rank)}
    return result.with_layout(build.region(whole.shape, ranges).layout(whole))
