"""Convolution: chooses among the sliding kernel, Winograd's method and the direct matmul."""

from __future__ import annotations

from ...graph.ops.sliding import Convolution, Pooling
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter, lowers
from ..targets.kernels import REAL, Format
from ..tasks.buffers import BufferSlice
from . import winograd
from .finishing import Finish
from .sliding import emit_slide
from .window_products import direct_task, filter_matrices, padded

# With this few channels, a group would fill a panel's lanes badly, or load too much for each
# product.
_NARROW_GROUPS = 1, 2, 4, 8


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
    lanes = host().vector_bytes // out.dtype.itemsize
    is_narrow = isinstance(depth, int) and depth in _NARROW_GROUPS and depth <= lanes
    if (
        is_narrow
        and op.groups > 1
        and filters == op.groups * depth
        and len(window) <= Pooling.MOST_AXES
    ):
        assert isinstance(depth, int)
        matrix = filter_matrices(weights, 1)
        emit_slide(emitter, "multiply_add", image, tuple(window), op.motion, finish, matrix, depth)
    elif winograd.suits(op, image, weights, out):
        winograd.emit(emitter, op, image, weights, finish)
    else:
        source = padded(emitter, image, op.motion.widths)
        emitter.emit(direct_task(emitter, op, source, weights, finish))
    return out
