"""Matrix products that would leave most of a register tile idle."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..compiler import simd
from ..compiler.aliases import Compiled, Record, SimdVector
from ..compiler.compiling import njit
from ..compiler.intrinsics import clear_bytes, prefetch, stack_bytes
from ..compiler.simd import LANES
from ..layouts.arguments import PANEL_VECTORS
from .tiles import TILE_ROWS, VECTOR_BYTES, matrix_copy, tile_product

# The count of rows that are read side by side, each a stream for the hardware prefetcher.
_STREAMS = 8
# The count of vectors in a partial sum. One running total would round small terms away. So much of
# a few rows also stays in the cache.
_DOT_STRETCH = 1024
# Up to this depth, each lane computes the dot product of a row of its own.
_MOST_LANE_TERMS = 8
_PANEL_BYTES = PANEL_VECTORS * VECTOR_BYTES
_EDGE_BYTES, _TILE_BYTES = 2 * _STREAMS * _PANEL_BYTES, TILE_ROWS * _PANEL_BYTES


def small_product(dtype: str) -> Compiled:
    """Returns a compiled matmul for results whose rows fit one vector each."""
    size = np.dtype(dtype).itemsize

    @njit
    def product(args: Record, a: int, b: int, out: int) -> None:
        columns, depth = args.channels, args.depth
        a_down, a_across = args.a_row_stride, args.a_depth_stride
        b_down, b_across = args.b_depth_stride, args.b_column_stride
        for i in range(args.rows):
            sums = simd.filled(dtype, 0)
            for k in range(depth):
                scale = simd.broadcast(dtype, a + i * a_down + k * a_across)
                sums = simd.multiply_add(
                    scale, simd.load(dtype, b + k * b_down, b_across, columns), sums
                )
            simd.store(sums, out + i * columns * size, size, columns)

    return product


def streamed_product(dtype: str) -> Compiled:
    """Returns a compiled vector-matrix product, which streams a few contiguous rows at a time."""
    size = np.dtype(dtype).itemsize
    lanes = VECTOR_BYTES // size

    @njit
    def four_rows(x: int, step: int, at: int, down: int) -> SimdVector:
        """Returns the weighted sum of four rows, unrolled here since LLVM's unroller is off."""
        sums = simd.multiply(simd.read(dtype, 1, x), simd.read(dtype, lanes, at))
        terms = simd.read(dtype, lanes, at + down)
        sums = simd.multiply_add(simd.read(dtype, 1, x + step), terms, sums)
        terms = simd.read(dtype, lanes, at + 2 * down)
        sums = simd.multiply_add(simd.read(dtype, 1, x + 2 * step), terms, sums)
        terms = simd.read(dtype, lanes, at + 3 * down)
        return simd.multiply_add(simd.read(dtype, 1, x + 3 * step), terms, sums)

    @njit
    def product(
        out: int, x: int, step: int, matrix: int, down: int, depth: int, count: int
    ) -> None:
        clear_bytes(out, count * size)
        whole, grouped = count - count % lanes, depth - depth % _STREAMS
        for first in range(0, grouped, _STREAMS):
            for at in range(0, whole * size, VECTOR_BYTES):
                scales, rows = x + first * step, matrix + first * down + at
                sums = simd.add(
                    four_rows(scales, step, rows, down),
                    four_rows(scales + 4 * step, step, rows + 4 * down, down),
                )
                simd.write(simd.add(sums, simd.read(dtype, lanes, out + at)), out + at)
        # The last rows, and all of the last columns.
        for left in range(0 if grouped < depth else whole, count, lanes):
            width, at = min(count - left, lanes), left * size
            rest = simd.load(dtype, out + at, size, width)
            for k in range(grouped if left < whole else 0, depth):
                line = simd.load(dtype, matrix + k * down + at, size, width)
                rest = simd.multiply_add(simd.read(dtype, 1, x + k * step), line, rest)
            simd.store(rest, out + at, size, width)

    return product


def few_rows_product(dtype: str) -> Compiled:
    """Returns a compiled matmul of a few rows with an unpacked matrix of contiguous rows."""
    size, half_rows, copy = np.dtype(dtype).itemsize, TILE_ROWS // 2, matrix_copy(dtype)
    whole, half = (tile_product(dtype, n, PANEL_VECTORS) for n in (TILE_ROWS, half_rows))
    width = _PANEL_BYTES // size

    @njit
    def product(args: Record, a: int, b: int, out: int, rows: int, columns: int) -> None:
        a_down, a_across, out_down = args.a_row_stride, args.a_depth_stride, args.channels * size
        copied, edge = stack_bytes(_EDGE_BYTES), stack_bytes(_TILE_BYTES)
        slab = _STREAMS if rows <= TILE_ROWS else 2 * _STREAMS
        for start in range(0, max(args.depth, 1), slab):
            depth = min(slab, args.depth - start)
            for left in range(0, columns, width):
                count, down = min(width, columns - left), args.b_depth_stride
                panel = b + left * size + start * down
                if count < width:
                    copy(copied, _PANEL_BYTES, width, panel, down, size, depth, count)
                    panel, down = copied, _PANEL_BYTES
                for top in range(0, rows, TILE_ROWS):
                    height, target = min(TILE_ROWS, rows - top), out + top * out_down + left * size
                    is_edge = count < width or (height != TILE_ROWS and height != half_rows)
                    c, c_down = (edge, _PANEL_BYTES) if is_edge else (target, out_down)
                    if is_edge and start:
                        copy(edge, c_down, width, target, out_down, size, height, count)
                    for line in range(height):  # They arrive while the tile is summed.
                        prefetch(target + line * out_down)
                        prefetch(target + line * out_down + _PANEL_BYTES - 1)
                    source = a + top * a_down + start * a_across
                    operands = c, c_down, source, a_down, a_across, height, panel, down, depth
                    if height > half_rows:
                        whole(*operands, start > 0, panel + depth * down, 0)
                    else:
                        half(*operands, start > 0, panel + depth * down, 0)
                    if is_edge:
                        copy(target, out_down, count, edge, c_down, size, height, count)

    return product


def dot_products(dtype: str) -> Compiled:
    size = np.dtype(dtype).itemsize
    step = LANES * size

    @njit
    def short(args: Record, a: int, b: int, out: int, rows: int, columns: int) -> None:
        a_down, a_across, out_down = args.a_row_stride, args.a_depth_stride, args.channels * size
        for j in range(columns):
            y = b + j * args.b_column_stride
            for i in range(0, rows, LANES):
                totals = simd.filled(dtype, 0)
                for k in range(args.depth):
                    terms = simd.gather(dtype, a + i * a_down + k * a_across, a_down, rows - i)
                    scale = simd.read(dtype, 1, y + k * args.b_depth_stride)
                    totals = simd.multiply_add(terms, scale, totals)
                simd.store(totals, out + i * out_down + j * size, out_down, rows - i)

    @njit
    def stretch(x: int, y: int, length: int) -> SimdVector:
        # Two sums, so that one addition need not wait for the other.
        even = odd = simd.filled(dtype, 0)
        for k in range(0, length, 2 * step):
            even = simd.multiply_add(
                simd.read(dtype, LANES, x + k), simd.read(dtype, LANES, y + k), even
            )
            u = simd.read(dtype, LANES, x + k + step)
            odd = simd.multiply_add(u, simd.read(dtype, LANES, y + k + step), odd)
        return simd.add(even, odd)

    @njit
    def stretches(x: int, down: int, y: int, length: int) -> Any:
        """Returns four rows' partial dot products. Four streams prefetch better than one."""
        a = b = c = d = simd.filled(dtype, 0)
        for k in range(0, length, step):
            factors = simd.read(dtype, LANES, y + k)
            a = simd.multiply_add(simd.read(dtype, LANES, x + k), factors, a)
            b = simd.multiply_add(simd.read(dtype, LANES, x + down + k), factors, b)
            c = simd.multiply_add(simd.read(dtype, LANES, x + 2 * down + k), factors, c)
            d = simd.multiply_add(simd.read(dtype, LANES, x + 3 * down + k), factors, d)
        return a, b, c, d

    @njit
    def products(args: Record, a: int, b: int, out: int, rows: int, columns: int) -> None:
        if args.depth <= _MOST_LANE_TERMS:
            short(args, a, b, out, rows, columns)
            return
        down, x_step, y_step = args.a_row_stride, args.a_depth_stride, args.b_depth_stride
        for first in range(0, args.depth, _DOT_STRETCH * LANES):
            depth = min(args.depth - first, _DOT_STRETCH * LANES)
            paired = depth - depth % (2 * LANES) if x_step == y_step == size else 0
            for top, j in np.ndindex((rows + 3) // 4, columns):
                x = a + 4 * top * down + first * x_step
                y, count = b + j * args.b_column_stride + first * y_step, min(rows - 4 * top, 4)
                group = stretches(x, down, y, paired * size if count == 4 else 0)
                for i in range(count):
                    sums = group[i] if count == 4 else stretch(x + i * down, y, paired * size)
                    for k in range(paired, depth, LANES):
                        u = simd.gather(dtype, x + i * down + k * x_step, x_step, depth - k)
                        v = simd.gather(dtype, y + k * y_step, y_step, depth - k)
                        sums = simd.blend(depth - k, simd.multiply_add(u, v, sums), sums)
                    total, at = (
                        simd.joined("add", sums),
                        out + ((4 * top + i) * args.channels + j) * size,
                    )
                    simd.write(simd.add(total, simd.read(dtype, 1, at)) if first else total, at)

    return products
