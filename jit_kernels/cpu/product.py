"""The one driver of matmuls, convolutions and quantised matmuls.

It walks blocks of rows and panels of weights. A function for the weights' format sums each panel.
The left matrix is never made: an element's address is the start of its row plus its offset in any
row. Both come from small tables, so every rank, step, dilation and layout takes the same path.
"""

from __future__ import annotations

from ...base.abi import WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, row, stack_bytes, words
from ..layouts.arguments import (
    MATMUL_AXIS,
    MOST_BLOCK_ROWS,
    MOST_FILTER_VECTORS,
    MOST_RUNS,
    PANEL_CALL,
    PRODUCT,
    WALK,
)
from .tiles import VECTOR_BYTES

_WALKS, _WALK_BYTES, _CALL_BYTES = PRODUCT.itemsize, WALK.itemsize, PANEL_CALL.itemsize
_START_BYTES, _OFFSET_BYTES = MOST_BLOCK_ROWS * WORD, MOST_RUNS * WORD
_SUMS_BYTES = MOST_BLOCK_ROWS * MOST_FILTER_VECTORS * VECTOR_BYTES
# Several panels' sums are buffered for one call of the epilogue, as long as they fit L1.
_WAITING_BYTES = min(24 << 10, _SUMS_BYTES)


def multiply(block: int, begin: int, end: int) -> int:
    args = row(PRODUCT, block, 0)
    if args.waits and not words(args.alarm)[0]:
        return 0
    call_at, waiting = stack_bytes(_CALL_BYTES), stack_bytes(_SUMS_BYTES)
    panel = row(PANEL_CALL, call_at, 0)
    panel.starts, panel.offsets = stack_bytes(_START_BYTES), stack_bytes(_OFFSET_BYTES)
    panel.product, panel.tabled = block, -1
    batch = block + _WALKS + (args.row_rank + args.run_rank) * _WALK_BYTES
    width, share, size = args.width, args.channels // args.groups, args.size
    per_group = (share + width - 1) // width
    panels, together = per_group * args.groups, args.block_panels
    if args.sums_wait:
        together = max(min(_WAITING_BYTES // (args.block_rows * width * size), together), 1)
    panel.sums_stride = stride = (together * width if args.sums_wait else args.channels) * size
    down = (args.rows + args.block_rows - 1) // args.block_rows
    across = (panels + args.block_panels - 1) // args.block_panels
    for index in range(begin, end):
        matrix, number = divmod(index, down * across)
        if args.panels_first:
            first, top = divmod(number, down)
        else:
            top, first = divmod(number, across)
        top, first = top * args.block_rows, first * args.block_panels
        group, part = divmod(first, per_group)
        left = right = group * share + part * width
        if args.symmetric and left < top:
            continue
        panel.rows = min(args.block_rows, args.rows - top)
        panel.mirrors = args.symmetric and left > top
        count_off(panel.starts, block + _WALKS, args.row_rank, top, panel.rows)
        image, weights = batch_offsets(batch, args.batch_rank, matrix)
        image += args.dense_image if args.copied else args.image
        weights += args.panels if args.packed else args.weights
        panel.top, base = top, matrix * args.rows
        panel.line, last = base + top, min(first + args.block_panels, panels)
        for number in range(first, last):
            panel.shift = image + group * args.group_stride + number * args.panel_stride
            panel.panel = weights + number * args.panel_pitch
            panel.left, panel.columns = right, min(width, share - part * width)
            origin = waiting - panel.line * stride - left * size if args.sums_wait else args.out
            panel.sums = origin + panel.line * stride + right * size
            call(args.multiply, call_at)
            right += panel.columns
            group, part = (group + 1, 0) if part + 1 == per_group else (group, part + 1)
            if number + 1 == last or (args.sums_wait and (right - left + width) * size > stride):
                if panel.mirrors:
                    apply_epilogue(args, block, base + left, base + right, top, top + panel.rows)
                corners = panel.line, panel.line + panel.rows, left, right
                if args.sums_wait:
                    call(args.epilogue, block + args.epilogue_offset, *corners, origin, stride)
                else:
                    apply_epilogue(args, block, *corners)
                left = right
    return 0


@njit
def apply_epilogue(args: Record, block: int, top: int, bottom: int, left: int, right: int) -> None:
    """Applies the op's epilogue, if it has one, to some rows and columns of its result."""
    if args.flat and right - left == args.channels:
        bottom, right = top + 1, (bottom - top) * args.channels
    if args.epilogue:
        call(args.epilogue, block + args.epilogue_offset, top, bottom, left, right)


@njit
def batch_offsets(axes: int, rank: int, matrix: int) -> tuple[int, int]:
    """Returns both operands' byte offsets for one matrix of a batch, given its `MATMUL_AXIS`."""
    a = b = 0
    for position in range(rank - 1, -1, -1):
        axis = row(MATMUL_AXIS, axes, position)
        matrix, index = divmod(matrix, axis.size) if position else (0, matrix)
        a, b = a + index * axis.a, b + index * axis.b
    return a, b


@njit
def list_runs(panel: Record, first: int, count: int) -> None:
    """Fills a `PANEL_CALL`'s `offsets` with a row's runs from `first`, unless they are there."""
    args = row(PRODUCT, panel.product, 0)
    if panel.tabled != first:
        walks = panel.product + _WALKS + args.row_rank * _WALK_BYTES
        count_off(panel.offsets, walks, args.run_rank, first, count)
        panel.tabled = first


@njit
def count_off(table: int, walks: int, rank: int, first: int, count: int) -> None:
    """Writes to `table` the offsets of `count` consecutive positions in a nest of `WALK` axes."""
    last, done = row(WALK, walks, rank - 1), 0
    stride, line, column = last.stride, first // last.size, first % last.size
    while done < count:
        offset, rest = column * stride, line
        for axis in range(rank - 2, -1, -1):
            walk = row(WALK, walks, axis)
            offset += rest % walk.size * walk.stride
            rest //= walk.size
        run = min(last.size - column, count - done)
        for position in range(run):
            words(table)[done + position] = offset + position * stride
        done, line, column = done + run, line + 1, 0
