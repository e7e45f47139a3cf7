"""Packs matrices into panels, and runs the matmuls that are too narrow or small for panels."""

from __future__ import annotations

import numpy as np

from ..compiler.aliases import Kernel
from ..compiler.intrinsics import row
from ..layouts.arguments import MATMUL, PACK, Method
from .narrow_products import dot_products, few_rows_product, small_product, streamed_product
from .product import apply_epilogue, batch_offsets
from .tiles import matrix_copy

# The contiguous rows that are packed at a time, across all panels.
_PACKING_ROWS = 16
_AXES = MATMUL.itemsize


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


def matmul(dtype: str, shape: str) -> Kernel:
    """Returns the kernel for each `Method` that needs no panels.

    With `shape` as "vector" the result is a vector. That leaves out the register tiles, and halves
    the time to compile.
    """
    size, by_dots = np.dtype(dtype).itemsize, dot_products(dtype)
    by_tiles = by_dots if shape == "vector" else few_rows_product(dtype)
    by_rows, by_streams = small_product(dtype), streamed_product(dtype)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(MATMUL, block, 0)
        out_down, method = args.channels * size, args.method
        if method == Method.SMALL.value:
            first, last = begin * args.block_matrices, min(end * args.block_matrices, args.matrices)
            for matrix in range(first, last):
                a, b = batch_offsets(block + _AXES, args.batch_rank, matrix)
                by_rows(args, args.a + a, args.b + b, args.out + matrix * args.rows * out_down)
            apply_epilogue(args, block, first * args.rows, last * args.rows, 0, args.channels)
            return 0
        down = (args.rows + args.block_rows - 1) // args.block_rows
        across = (args.channels + args.block_columns - 1) // args.block_columns
        for index in range(begin, end):
            matrix = index // (down * across)
            top, left = (
                index // across % down * args.block_rows,
                index % across * args.block_columns,
            )
            rows = min(args.block_rows, args.rows - top)
            columns = min(args.block_columns, args.channels - left)
            a, b = batch_offsets(block + _AXES, args.batch_rank, matrix)
            a, b = a + args.a + top * args.a_row_stride, b + args.b + left * args.b_column_stride
            top += matrix * args.rows
            out = args.out + top * out_down + left * size
            if method == Method.DOTS.value:
                by_dots(args, a, b, out, rows, columns)
            elif method == Method.COLUMN.value:
                by_streams(out, b, args.b_depth_stride, a, args.a_depth_stride, args.depth, rows)
            elif method == Method.ROW.value:
                by_streams(out, a, args.a_depth_stride, b, args.b_depth_stride, args.depth, columns)
            else:
                by_tiles(args, a, b, out, rows, columns)
            apply_epilogue(args, block, top, top + rows, left, left + columns)
        return 0

    return kernel
