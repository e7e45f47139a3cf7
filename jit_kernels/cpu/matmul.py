"""Matrix products: register tiles over panels of `b`, unless they are narrow or small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..compiler.compiling import njit
from ..compiler.intrinsics import call, prefetch, row, stack_bytes
from ..layouts.arguments import DIRECT_ROWS, DOT_LIMIT, MATMUL, MATMUL_AXIS, PACK, PANEL_VECTORS
from .narrow_products import dot_products, small_product, streamed_product
from .tiles import TILE_ROWS, VECTOR_BYTES, matrix_copy, tile_product

_PANEL_BYTES = PANEL_VECTORS * VECTOR_BYTES
_TILE_BYTES = TILE_ROWS * _PANEL_BYTES
# The rows of `b` to take at a time. Packed: they and the next stay in the second-level cache.
_PACKED_DEPTH = 768
# Copied to the stack.
_COPIED_DEPTH = 384
_COPIED_BYTES = _COPIED_DEPTH * _PANEL_BYTES
# Read where they lie: each is a stream for the hardware to prefetch.
_DIRECT_DEPTH = 8
# Dense rows are packed so many at a time, across all panels.
_PACKING_ROWS = 16
_AXES = MATMUL.itemsize

Kernel = Callable[[int, int, int], int]


def pack(dtype: str) -> Kernel:
    size = np.dtype(dtype).itemsize
    copy = matrix_copy(dtype)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(PACK, block, 0)
        down, across, width = args.depth_stride, args.column_stride, args.width
        panels = (args.columns + width - 1) // width
        band = _PACKING_ROWS if across == size else max(args.depth, 1)
        for top in range(0, args.depth, band):
            rows = min(band, args.depth - top)
            for index in range(begin, end):
                left = index % panels * width
                target = args.out + (index * args.depth + top) * width * size
                source = args.matrix + index // panels * args.matrix_stride + left * across
                columns = min(width, args.columns - left)
                copy(target, width * size, width, source + top * down, down, across, rows, columns)
        return 0

    return kernel


@njit
def _operands(block: int, matrix: int) -> tuple[int, int]:
    """How far into `a` and `b` one product of the batch starts."""
    a = b = 0
    for position in range(row(MATMUL, block, 0).batch_rank - 1, -1, -1):
        axis = row(MATMUL_AXIS, block + _AXES, position)
        matrix, index = divmod(matrix, axis.size) if position else (0, matrix)
        a, b = a + index * axis.a, b + index * axis.b
    return a, b


@njit
def _finish(block: int, top: int, rows: int, left: int, columns: int) -> None:
    args = row(MATMUL, block, 0)
    if args.epilogue:
        call(args.epilogue, block + args.epilogue_offset, top, top + rows, left, left + columns)


def matmul(dtype: str, shape: str) -> Kernel:
    """If `shape` is "vector", the result is one. Without tiles, it compiles in half the time."""
    size = np.dtype(dtype).itemsize
    width, by_dots = _PANEL_BYTES // size, dot_products(dtype)
    by_panels = by_dots if shape == "vector" else _panel_products(dtype)
    by_rows, by_streams = small_product(dtype), streamed_product(dtype)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(MATMUL, block, 0)
        out_down, is_packed = args.columns * size, args.packed != 0
        if args.block_matrices:
            first, last = begin * args.block_matrices, min(end * args.block_matrices, args.matrices)
            for matrix in range(first, last):
                a, b = _operands(block, matrix)
                by_rows(args, args.a + a, args.b + b, args.out + matrix * args.rows * out_down)
            _finish(block, first * args.rows, (last - first) * args.rows, 0, args.columns)
            return 0
        block_columns = args.block_panels * width
        down = (args.rows + args.block_rows - 1) // args.block_rows
        across = (args.columns + block_columns - 1) // block_columns
        a_down, a_across = args.a_row_stride, args.a_depth_stride
        b_down, b_across = args.b_depth_stride, args.b_column_stride
        # A panel with so few columns would leave most lanes idle.
        is_narrow = (
            min(args.rows, args.columns) <= DOT_LIMIT or 4 * args.columns <= width <= args.depth
        )
        is_dots = is_narrow and not is_packed and a_across == size and b_down == size
        by_column = args.columns == 1 and a_down == size and args.rows > 1
        by_row = args.rows == 1 and b_across == size and args.columns > 1 and not is_packed
        for index in range(begin, end):
            matrix = index // (down * across)
            top, left = index // across % down * args.block_rows, index % across * block_columns
            if args.symmetric and left < top:
                continue
            rows = min(args.block_rows, args.rows - top)
            columns = min(block_columns, args.columns - left)
            a, b = _operands(block, matrix)
            a += (args.dense_a if args.copied else args.a) + top * a_down
            b += (args.panels if is_packed else args.b) + left * b_across
            first = matrix * args.rows
            out = args.out + (first + top) * out_down + left * size
            if is_dots:
                by_dots(args, a, b, out, rows, columns)
            elif by_column:
                by_streams(out, b, b_down, a, a_across, args.depth, rows)
            elif by_row:
                by_streams(out, a, a_across, b, b_down, args.depth, columns)
            else:
                by_panels(args, a, b, out, rows, columns)
            if args.symmetric and left > top:
                _finish(block, first + left, columns, top, rows)
            _finish(block, first + top, rows, left, columns)
        return 0

    return kernel


def _panel_products(dtype: str) -> Any:
    size = np.dtype(dtype).itemsize
    width, half_rows = _PANEL_BYTES // size, TILE_ROWS // 2
    heights = TILE_ROWS, half_rows, 1
    whole, half, single = (tile_product(dtype, n, PANEL_VECTORS) for n in heights)
    copy = matrix_copy(dtype)

    @njit
    def products(args: Any, a: int, b: int, out: int, rows: int, columns: int) -> None:
        a_down, a_across, out_down = args.a_row_stride, args.a_depth_stride, args.columns * size
        b_down, b_across, is_packed = args.b_depth_stride, args.b_column_stride, args.packed != 0
        copied, edge = stack_bytes(_COPIED_BYTES), stack_bytes(_TILE_BYTES)
        # With few rows, a copy of the panel would be read too seldom.
        direct = not is_packed and rows <= DIRECT_ROWS and b_across == size
        direct &= columns >= width  # A narrower one is copied in any case.
        streams = _DIRECT_DEPTH if rows <= TILE_ROWS else 2 * _DIRECT_DEPTH
        most = _PACKED_DEPTH if is_packed else streams if direct else _COPIED_DEPTH
        slabs = max((args.depth + most - 1) // most, 1)
        slab = (args.depth + slabs - 1) // slabs
        panels, tiles = (columns + width - 1) // width, (rows + TILE_ROWS - 1) // TILE_ROWS
        # The tiles of one piece of a packed matrix share the fetching of the next, as it follows.
        pace = (_PANEL_BYTES + tiles - 1) // tiles if is_packed else 0
        for piece in range(panels * slabs):
            left = (piece % panels if direct else piece // slabs) * width
            start = (piece // panels if direct else piece % slabs) * slab
            depth, count = min(slab, args.depth - start), min(width, columns - left)
            panel, panel_down = b + left * b_across + start * b_down, b_down
            if not is_packed and (not direct or count < width):
                copy(copied, _PANEL_BYTES, width, panel, b_down, b_across, depth, count)
                panel, panel_down = copied, _PANEL_BYTES
            ahead = panel + depth * panel_down
            for top in range(0, rows, TILE_ROWS):
                height = min(TILE_ROWS, rows - top)
                source = a + top * a_down + start * a_across
                target = out + top * out_down + left * size
                is_edge = count < width or (
                    height != TILE_ROWS and height != half_rows and height != 1
                )
                c, c_down = (edge, _PANEL_BYTES) if is_edge else (target, out_down)
                if is_edge and start:
                    copy(edge, c_down, width, target, out_down, size, height, count)
                for line in range(height):  # They arrive while the tile is summed.
                    prefetch(target + line * out_down)
                    prefetch(target + line * out_down + _PANEL_BYTES - 1)
                operands = c, c_down, source, a_down, a_across, height, panel, panel_down, depth
                if height > half_rows:
                    whole(*operands, start > 0, ahead, pace)
                elif height > 1:
                    half(*operands, start > 0, ahead, pace)
                else:
                    single(*operands, start > 0, ahead, pace)
                if is_edge:
                    copy(target, out_down, count, edge, c_down, size, height, count)
                ahead += depth * pace
        position = (out - args.out) // size
        beyond = position % args.columns - position // args.columns % args.rows
        if args.symmetric and beyond > 0:
            mirror = out + beyond * (out_down - size)
            copy(mirror, out_down, rows, out, size, out_down, columns, rows)

    return products
