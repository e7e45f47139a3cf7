"""Convolution: chooses among the depthwise kernel, Winograd's method and the direct product."""

from __future__ import annotations

from ...graph.ops.sliding import Convolution, Pooling
from ..lowering.emitter import Emitter, lowers
from ..targets.kernels import REAL, Format
from ..tasks.buffers import BufferSlice
from . import winograd
from .finishing import Finish
from .sliding import emit_slide
from .window_products import direct_task, filter_matrices, padded


@lowers(Convolution, dtypes=REAL, formats=[Format.STRIDED, Format.DENSE])
def lower_convolution(
    emitter: Emitter,
    op: Convolution,
    image: BufferSlice,
    weights: BufferSlice,
    bias: BufferSlice,
    *others: BufferSlice,
) -> BufferSlice:
    out, residual = emitter.new_result(), None
    if op.has_residual:
        residual, others = others[0], others[1:]
        # Each of its elements is read just before the result overwrites it.
        if all(x.buffer is not residual.buffer for x in (image, weights, bias, *others)):
            out = emitter.result_over([residual])
    finish = Finish(out, bias, residual, op.limits, op, others)

    filters, *window, depth = weights.shape
    if depth == 1 and filters == op.groups > 1 and len(window) <= Pooling.MOST_AXES:
        matrix = filter_matrices(weights, 1)
        emit_slide(emitter, "multiply_add", image, tuple(window), op.motion, finish, matrix)
    elif winograd.suits(op, image, weights, out):
        winograd.emit(emitter, op, image, weights, finish)
    else:
        source = padded(emitter, image, op.motion.widths)
        emitter.emit(direct_task(emitter, op, source, weights, finish))
    return out
