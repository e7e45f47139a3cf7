"""Matrix products: register tiles over panels of `b`, and dot products for matrix times vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..compiler import simd
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, prefetch, row, stack_bytes
from ..compiler.simd import LANES
from ..layouts.arguments import DOT_LIMIT, MATMUL, MATMUL_AXIS, PACK, PANEL_VECTORS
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
_AXES = MATMUL.itemsize

Kernel = Callable[[int, int, int], int]


def pack(dtype: str) -> Kernel:
    size = np.dtype(dtype).itemsize
    copy = matrix_copy(dtype)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(PACK, block, 0)
        down, across, width = args.depth_stride, args.column_stride, args.width
        panels = (args.columns + width - 1) // width
        for index in range(begin, end):
            left = index % panels * width
            target = args.out + index * args.depth * width * size
            source = args.matrix + index // panels * args.matrix_stride + left * across
            columns = min(width, args.columns - left)
            copy(target, width * size, width, source, down, across, args.depth, columns)
        return 0

    return kernel


def matmul(dtype: str, function: str) -> Kernel:
    """`function` names what adds the product of two elements to a sum."""
    size = np.dtype(dtype).itemsize
    width = _PANEL_BYTES // size
    by_panels, by_dots = _panel_products(dtype, function), _dot_products(dtype, function)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(MATMUL, block, 0)
        block_columns = args.block_panels * width
        down = (args.rows + args.block_rows - 1) // args.block_rows
        across = (args.columns + block_columns - 1) // block_columns
        is_narrow = args.rows <= DOT_LIMIT or args.columns <= DOT_LIMIT
        dots = (
            is_narrow
            and not args.packed
            and args.a_depth_stride == size
            and args.b_depth_stride == size
        )
        for index in range(begin, end):
            matrix = index // (down * across)
            top, left = index // across % down * args.block_rows, index % across * block_columns
            rows, columns = (
                min(args.block_rows, args.rows - top),
                min(block_columns, args.columns - left),
            )
            a, b, rest = (
                args.a + top * args.a_row_stride,
                args.b + left * args.b_column_stride,
                matrix,
            )
            for position in range(args.batch_rank - 1, -1, -1):
                axis = row(MATMUL_AXIS, block + _AXES, position)
                a += rest % axis.size * axis.a
                b += rest % axis.size * axis.b
                rest //= axis.size
            top += matrix * args.rows
            out = args.out + (top * args.columns + left) * size
            if dots:
                by_dots(args, a, b, out, rows, columns)
            else:
                by_panels(args, a, b, out, rows, columns)
            if args.epilogue:
                call(
                    args.epilogue,
                    block + args.epilogue_offset,
                    top,
                    top + rows,
                    left,
                    left + columns,
                )
        return 0

    return kernel


def _panel_products(dtype: str, function: str) -> Any:
    size = np.dtype(dtype).itemsize
    width, half_rows = _PANEL_BYTES // size, TILE_ROWS // 2
    heights = TILE_ROWS, half_rows, 1
    whole, half, single = (tile_product(dtype, n, PANEL_VECTORS, function) for n in heights)
    copy = matrix_copy(dtype)

    @njit
    def products(args: Any, a: int, b: int, out: int, rows: int, columns: int) -> None:
        copied, edge = stack_bytes(_COPIED_BYTES), stack_bytes(_TILE_BYTES)
        a_down, a_across, out_down = args.a_row_stride, args.a_depth_stride, args.columns * size
        # With one tile of rows, a copy of the panel would be read only once.
        direct = not args.packed and rows <= TILE_ROWS and args.b_column_stride == size
        direct &= columns >= width  # A narrower one is copied in any case.
        most = _PACKED_DEPTH if args.packed else _DIRECT_DEPTH if direct else _COPIED_DEPTH
        slabs = max((args.depth + most - 1) // most, 1)
        slab = (args.depth + slabs - 1) // slabs
        panels, tiles = (columns + width - 1) // width, (rows + TILE_ROWS - 1) // TILE_ROWS
        # The tiles of one piece of a packed matrix share the fetching of the next, as it follows.
        pace = (_PANEL_BYTES + tiles - 1) // tiles if args.packed else 0
        for piece in range(panels * slabs):
            left = (piece % panels if direct else piece // slabs) * width
            start = (piece // panels if direct else piece % slabs) * slab
            depth, count = min(slab, args.depth - start), min(width, columns - left)
            panel_down = args.b_depth_stride
            panel = b + left * args.b_column_stride + start * panel_down
            if not args.packed and (not direct or count < width):
                copy(
                    copied,
                    _PANEL_BYTES,
                    width,
                    panel,
                    panel_down,
                    args.b_column_stride,
                    depth,
                    count,
                )
                panel, panel_down = copied, _PANEL_BYTES
            ahead = panel + depth * panel_down
            for top in range(0, rows, TILE_ROWS):
                height = min(TILE_ROWS, rows - top)
                source, target = (
                    a + top * a_down + start * a_across,
                    out + top * out_down + left * size,
                )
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

    return products


# Vectors that are summed apart before they join the total, which would round small terms away.
_DOT_STRETCH = 1024


def _dot_products(dtype: str, function: str) -> Any:
    size = np.dtype(dtype).itemsize
    step, multiply_add = LANES * size, getattr(simd, function)

    @njit
    def stretch(x: int, y: int, length: int) -> Any:
        # Two sums, so that one addition need not wait for the other.
        even = odd = simd.filled(dtype, 0)
        for k in range(0, length, 2 * step):
            u, v = simd.load(dtype, x + k, size, LANES), simd.load(dtype, y + k, size, LANES)
            even = multiply_add(u, v, even)
            u = simd.load(dtype, x + k + step, size, LANES)
            odd = multiply_add(u, simd.load(dtype, y + k + step, size, LANES), odd)
        return simd.add(even, odd)

    @njit
    def products(args: Any, a: int, b: int, out: int, rows: int, columns: int) -> None:
        depth = args.depth
        paired = depth - depth % (2 * LANES)
        for i in range(rows):
            for j in range(columns):
                x, y = a + i * args.a_row_stride, b + j * args.b_column_stride
                sums = simd.filled(dtype, 0)
                for first in range(0, paired * size, _DOT_STRETCH * step):
                    last = min(first + _DOT_STRETCH * step, paired * size)
                    sums = simd.add(sums, stretch(x + first, y + first, last - first))
                for k in range(paired, depth, LANES):
                    u, v = (
                        simd.load(dtype, x + k * size, size, depth - k),
                        simd.load(dtype, y + k * size, size, depth - k),
                    )
                    sums = multiply_add(u, v, sums)
                total = simd.across("add", sums)
                simd.store(total, out + (i * args.columns + j) * size, size, 1)

    return products
