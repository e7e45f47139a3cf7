"""The direct convolution: padding, the width of panels, and tiling."""

from __future__ import annotations

from collections.abc import Sequence

from ...abi import record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.layout import Layout
from ...graph.ops.sliding import Convolution
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import (
    CONVOLUTION,
    MOST_BLOCK_ROWS,
    MOST_FILTER_VECTORS,
    PAD,
    PAD_AXIS,
    WALK,
)
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter
from ..native.routines import built_in
from ..tasks.axes import Axis, axes_of, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .finishing import Finish, filled
from .products import multiply_adds_per_cycle, packed

# Filters of at most this many bytes stay in the second-level cache, so a block takes them all.
_RESIDENT_BYTES = 256 << 10
# A block's result is then about this large, and still in the first level for its epilogue.
_BLOCK_BYTES = 24 << 10
_LEAST_TILES = 4
# Larger filters come from memory a panel at a time, which the work on this many rows hides.
_STREAMED_ROWS = 96
# Fewer rows are taken where that gives the threads this many blocks to share.
_LEAST_BLOCKS = 8
# Multiply-adds that make a block long beside the cost of claiming it.
_BLOCK_WORK = 1 << 18
# Loading a row of a panel takes as long as multiplying it into this many windows.
_LEAST_ROWS = 4
_PAD_BLOCK_BYTES = 32 << 10
_PAD_BYTES_PER_CYCLE = 16


def padded(emitter: Emitter, image: BufferSlice, widths: Sequence[tuple[Int, Int]]) -> BufferSlice:
    """`image` with zeros around it. Channels that lie apart stay apart, so rows copy whole."""
    if all(pair == (0, 0) for pair in widths):
        return image
    rank, size = len(image.shape), image.dtype.itemsize
    is_planar = image.strides[-1] != size and image.shape[-1] != 1
    order = ops.Transpose((0, rank - 1, *range(1, rank - 1)) if is_planar else (*range(rank),))
    source = image.with_layout(order.layout(image.layout))
    pairs = [[(0, 0), *widths, (0, 0)][axis] for axis in order.order]
    shape = tuple(length + sum(pair) for length, pair in zip(source.shape, pairs, strict=True))
    target = BufferSlice.new(TensorType(image.dtype, shape))
    axes, width = (rank, size) if is_planar else (rank - 1, shape[-1] * size)
    rows = sym.product(shape[: axes - 1])
    chunk = sym.maximum(_PAD_BLOCK_BYTES // sym.maximum(shape[axes - 1] * width, 1), 1)
    arguments = record(
        PAD, source=source, target=target, width=width, rows=rows, chunk=chunk, rank=axes
    )
    for axis in range(axes):
        length, stride, before = source.shape[axis], source.strides[axis], pairs[axis][0]
        arguments += record(PAD_AXIS, size=length, stride=stride, before=before, padded=shape[axis])
    task = Task(
        name="Pad",
        routine=built_in("cpu.convolution", "pad"),
        arguments=arguments,
        reads=[image],
        writes=[target],
        blocks=sym.ceil_divide(rows, chunk),
        work=target.size // _PAD_BYTES_PER_CYCLE,
    )
    emitter.emit(task)
    return target.with_layout(order.inverse.layout(target.layout))


def filter_matrices(weights: BufferSlice, groups: int) -> BufferSlice:
    """Dense weights [F, *window, depth] as a matrix for each group, with a column per filter."""
    share, depth = weights.shape[0] // groups, sym.product(weights.shape[1:])
    rows = Layout.dense((groups, share, depth), weights.layout.offset)
    return weights.with_layout(ops.Transpose((0, 2, 1)).layout(rows))


def direct_task(
    emitter: Emitter,
    op: Convolution,
    source: BufferSlice,
    weights: BufferSlice,
    finish: Finish,
    alarm: tuple[Int, BufferSlice] | None = None,
) -> Task:
    """`source` is padded. With `alarm`, the task waits for that word if the number is not 0."""
    rank = len(source.shape) - 1
    windows = op.motion.windows(weights.shape[1:-1]).layout(source.layout)
    strides = source.with_layout(windows).strides
    positions = axes_of(finish.out.shape[:-1], [strides[:rank]])
    window = axes_of(weights.shape[1:], [strides[rank:]])
    matrices = filter_matrices(weights, op.groups)
    return product_task(emitter, source, positions, window, matrices, finish, alarm)


def product_task(
    emitter: Emitter,
    source: BufferSlice,
    positions: Sequence[Axis],
    window: Sequence[Axis],
    matrices: BufferSlice,
    finish: Finish,
    alarm: tuple[Int, BufferSlice] | None = None,
) -> Task:
    """Multiplies windows by `matrices`. Each next one's window is further along the last axis."""
    (groups, depth, share), dtype = matrices.shape, source.dtype
    most = min(MOST_FILTER_VECTORS, host().registers // 8 + 1)
    vectors = panel_vectors(share, host().vector_bytes // dtype.itemsize, most)
    width, tile = vectors * host().vector_bytes // dtype.itemsize, host().window_rows(vectors)
    rows, panels = (
        sym.product(axis.size for axis in positions),
        groups * sym.ceil_divide(share, width),
    )
    block_rows, block_panels = block_of(rows, panels, depth, width, tile, dtype.itemsize)
    walks = [merged(axes) or [Axis(1, (0,))] for axes in (positions, window)]
    waits, word = alarm or (0, 0)
    words: dict[str, Word] = {
        "image": source,
        "filters": packed(emitter, matrices, width),
        "blank": filled(dtype),
        "alarm": word,
        "waits": waits,
        "multiply": built_in("cpu.convolution", "panel_product", dtype.name, str(vectors)),
        "width": width,
        "rows": rows,
        "depth": depth,
        "groups": groups,
        "group_stride": window[-1].size * window[-1].strides[0],
        "row_rank": len(walks[0]),
        "depth_rank": len(walks[1]),
        "block_rows": block_rows,
        "block_panels": block_panels,
        # Of the filters and the image, the larger is read only once.
        "panels_first": sym.less(rows * window[-1].size, depth * share),
    }
    tail: list[Word] = []
    for size, [stride] in (axis for axes in walks for axis in axes):
        tail += record(WALK, size=size, stride=stride)
    products = sym.maximum(rows, _LEAST_ROWS) * panels * width * depth
    return finish.task(
        built_in("cpu.convolution", "convolve", dtype.name),
        CONVOLUTION,
        words,
        tail,
        blocks=sym.ceil_divide(rows, block_rows) * sym.ceil_divide(panels, block_panels),
        work=products // multiply_adds_per_cycle(dtype.itemsize) + finish.out.count // 4,
    )


def panel_vectors(filters: Int, lanes: int, most: int) -> int:
    """The width that wastes least on the last panel. Narrow panels load more for each product."""
    widths = range(most, 0, -1)
    if not isinstance(filters, int):
        return 2
    penalties = {1: 1.3, 2: 1.05}
    return min(widths, key=lambda n: -(-filters // (n * lanes)) * n * penalties.get(n, 1))


def block_of(
    rows: Int, panels: Int, depth: Int, width: int, tile: int, size: int
) -> tuple[Int, Int]:
    """The rows and panels of a block."""
    row_bytes = sym.maximum(panels, 1) * width * size
    is_resident = sym.at_most(row_bytes * depth, _RESIDENT_BYTES)
    fitting = sym.clamp(_BLOCK_BYTES // row_bytes // tile, _LEAST_TILES, MOST_BLOCK_ROWS // tile)
    streamed = sym.clamp(
        rows * panels // (_LEAST_BLOCKS * tile), _LEAST_TILES, _STREAMED_ROWS // tile
    )
    most_rows = sym.select(is_resident, fitting, streamed) * tile
    parts = sym.maximum(sym.ceil_divide(rows, most_rows), 1)
    block_rows = sym.maximum(sym.ceil_divide(rows, parts * tile), 1) * tile
    panel_work = sym.clamp(rows, _LEAST_ROWS, most_rows) * sym.maximum(depth, 1) * width
    return block_rows, sym.maximum(sym.select(is_resident, panels, _BLOCK_WORK // panel_work), 1)
