"""Pooling, and convolution that is depthwise or of narrow groups, which share a kernel."""

from __future__ import annotations

import math

from ...base.abi import record
from ...graph import symbolic as sym
from ...graph.ops.sliding import Motion, Pooling
from ...graph.shapes import with_rank
from ...graph.symbolic import Shape
from ...jit_kernels.layouts.arguments import SLIDE, SLIDE_AXIS
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..targets.kernels import REAL
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from .finishing import Finish, filled
from .packing import packed

# A wider window's row is a loop. Unrolled, it would outgrow the decoder's cache.
_MOST_UNROLLED = 24
# Each row of a block after the first finds most of its window in the first-level cache.
_MOST_BLOCK_ROWS = 8
# A block's result is about this large, and still near for its epilogue.
_BLOCK_BYTES = 32 << 10


@lowers(Pooling, dtypes=REAL)
def lower_pool(
    emitter: Emitter, op: Pooling, image: BufferSlice, *others: BufferSlice
) -> BufferSlice:
    out = emitter.new_result()
    finish = Finish(out, filled(out.dtype), op=op, others=others)
    emit_slide(emitter, op.function, image, op.sizes, op.motion, finish)
    return out


def with_dense_channels(emitter: Emitter, image: BufferSlice) -> BufferSlice:
    if image.strides[-1] == image.dtype.itemsize or image.shape[-1] == 1:
        return image
    return emitter.copy(image, "into format NHWC")


def emit_slide(
    emitter: Emitter,
    function: str,
    image: BufferSlice,
    window: Shape,
    motion: Motion,
    finish: Finish,
    matrix: BufferSlice | None = None,
    group: int = 1,
) -> None:
    """Emits the sliding-window kernel of a pool or a depthwise convolution.

    `matrix` has the weights of each channel in a column, for its `group` of channels.
    """
    image, out, dtype = with_dense_channels(emitter, image), finish.out, image.dtype
    single = record(
        SLIDE_AXIS, size=1, stride=0, window=1, step=1, dilation=1, before=0, positions=1
    )
    tail = single * (Pooling.MOST_AXES - len(window))
    for axis, size in enumerate(window):
        tail += record(
            SLIDE_AXIS,
            size=image.shape[axis + 1],
            stride=image.strides[axis + 1],
            window=size,
            step=motion.steps[axis],
            dilation=motion.dilations[axis],
            before=motion.widths[axis][0],
            positions=out.shape[axis + 1],
        )
    planes, rows, across = with_rank(out.shape[1:-1], Pooling.MOST_AXES)

    lanes, strip = host().vector_bytes // dtype.itemsize, host().tile_rows
    parts = sym.maximum(sym.ceil_divide(rows, _MOST_BLOCK_ROWS), 1)
    block_rows = sym.maximum(sym.ceil_divide(rows, parts), 1)
    strip_bytes = block_rows * sym.maximum(out.shape[-1], 1) * strip * dtype.itemsize
    block_columns = sym.maximum(_BLOCK_BYTES // strip_bytes, 1) * strip
    words: dict[str, Word] = {
        "image": image,
        "filters": packed(emitter, matrix, lanes) if matrix else 0,
        "padding": filled(dtype, -math.inf) if function == "maximum" else filled(dtype),
        "batch_stride": image.strides[0],
        "block_rows": block_rows,
        "block_columns": block_columns,
    }
    # A pool's time goes to its arithmetic, so it is not worth a kernel for each window.
    is_unrolled = matrix and isinstance(window[-1], int) and window[-1] * group <= _MOST_UNROLLED
    unrolling = (window[-1], motion.steps[-1], motion.dilations[-1]) if is_unrolled else ()
    blocks = sym.ceil_divide(rows, block_rows) * sym.ceil_divide(across, block_columns)
    task = finish.task(
        built_in("cpu.sliding", "slide", dtype.name, function, group, *unrolling),
        SLIDE,
        words,
        tail,
        blocks=out.shape[0] * planes * blocks,
        work=out.count * (sym.product(window) * group + 4) // lanes,
    )
    emitter.emit(task)
