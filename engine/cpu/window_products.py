"""The direct convolution: its padding, and the windows of its product."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.abi import record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.layout import Layout
from ...graph.ops.sliding import Convolution
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import PAD, PAD_AXIS
from ..lowering.emitter import Emitter
from ..native.routines import built_in
from ..tasks.axes import StridedAxis, axes_of
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .finishing import Finish
from .packing import packed
from .panel_products import Product, plain_panels

_PAD_BLOCK_BYTES = 32 << 10
_PAD_BYTES_PER_CYCLE = 16


def padded(emitter: Emitter, image: BufferSlice, widths: Sequence[tuple[Int, Int]]) -> BufferSlice:
    """Returns `image` zero-padded by `widths`. Planar channels stay planar, so rows copy whole."""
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
        routine=built_in("cpu.padding", "pad"),
        arguments=arguments,
        reads=[image],
        writes=[target],
        blocks=sym.ceil_divide(rows, chunk),
        work=target.size // _PAD_BYTES_PER_CYCLE,
    )
    emitter.emit(task)
    return target.with_layout(order.inverse.layout(target.layout))


def filter_matrices(weights: BufferSlice, groups: int) -> BufferSlice:
    """Views dense weights [F, *window, depth] as a matrix per group, a column per filter."""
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
    """Returns the task of a direct convolution of the padded `source`.

    `alarm` is a condition and a word: where the condition holds, the task runs only if Winograd's
    transform has set that word.
    """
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
    positions: Sequence[StridedAxis],
    window: Sequence[StridedAxis],
    matrices: BufferSlice,
    finish: Finish,
    alarm: tuple[Int, BufferSlice] | None = None,
) -> Task:
    """Returns a task that multiplies windows of `source` by `matrices`, one for each group.

    Each group's window lies further along the last axis.
    """
    (groups, depth, share), (waits, word) = matrices.shape, alarm or (0, 0)
    assert isinstance(groups, int)
    panels, channels = plain_panels(matrices, share), window[-1]
    product = Product(
        source,
        positions,
        window,
        packed(emitter, matrices, panels.width),
        depth,
        panels,
        finish,
        groups,
        group_stride=channels.size * channels.strides[0],
        row_bytes=groups * channels.size * panels.size,
        words={"alarm": word, "waits": waits},
    )
    return product.task()
