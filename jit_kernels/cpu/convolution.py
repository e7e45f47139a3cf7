"""Convolution as a product whose left matrix is never made: its rows are read from the image.

An element's address is the start of its window plus its offset within any window. Both come from
small tables, so one kernel serves every rank, step, dilation and layout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...abi import WORD
from ..compiler import simd
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    I64,
    LINE_BYTES,
    Typed,
    Word,
    at,
    call,
    clear_bytes,
    move_bytes,
    prefetch,
    primitive,
    row,
    stack_bytes,
    words,
)
from ..compiler.simd import LANES
from ..layouts.arguments import (
    CONVOLUTION,
    MOST_BLOCK_ROWS,
    MOST_FILTER_VECTORS,
    PAD,
    PAD_AXIS,
    PANEL_PRODUCT,
    WALK,
)
from ..layouts.host import host
from .finishing import Registers, apply_epilogue, finish_tile, repeat_row
from .matmul import Kernel
from .tiles import VECTOR_BYTES, Tile, zero_tile

# The rows of a panel to take at a time: they and the next stay in the second-level cache.
_SLAB_DEPTH = 512
_OFFSET_BYTES, _START_BYTES = _SLAB_DEPTH * WORD, MOST_BLOCK_ROWS * WORD
_BIAS_BYTES = MOST_FILTER_VECTORS * VECTOR_BYTES
_WALKS, _WALK_BYTES, _PRODUCT_BYTES = CONVOLUTION.itemsize, WALK.itemsize, PANEL_PRODUCT.itemsize
_PAD_AXES = PAD.itemsize


def convolve(dtype: str) -> Kernel:
    size = np.dtype(dtype).itemsize

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(CONVOLUTION, block, 0)
        if args.waits and not words(args.alarm)[0]:
            return 0
        product_at, bias = stack_bytes(_PRODUCT_BYTES), stack_bytes(_BIAS_BYTES)
        product = row(PANEL_PRODUCT, product_at, 0)
        product.starts, product.offsets = stack_bytes(_START_BYTES), stack_bytes(_OFFSET_BYTES)
        window = block + _WALKS + args.row_rank * _WALK_BYTES
        width, share, stride = args.width, args.channels // args.groups, args.channels * size
        per_group = (share + width - 1) // width
        panels = per_group * args.groups
        down = (args.rows + args.block_rows - 1) // args.block_rows
        across = (panels + args.block_panels - 1) // args.block_panels
        slabs = max((args.depth + _SLAB_DEPTH - 1) // _SLAB_DEPTH, 1)
        slab, tabled = (args.depth + slabs - 1) // slabs, -1
        product.out_stride = stride
        for index in range(begin, end):
            top, first = block_corner(args, index, down, across)
            product.rows = min(args.block_rows, args.rows - top)
            count_off(product.starts, block + _WALKS, args.row_rank, top, product.rows)
            left = right = first // per_group * share + first % per_group * width
            for panel in range(first, min(first + args.block_panels, panels)):
                product.shift = args.image + panel // per_group * args.group_stride
                product.columns = min(width, share - panel % per_group * width)
                product.out = args.out + top * stride + right * size
                for lane in range(0, width, LANES):
                    count = max(product.columns - lane, 0)
                    part = simd.load(dtype, args.bias + (right + lane) * size, size, count)
                    simd.store(part, bias + lane * size, size, width - lane)
                product.bias, product.residual_stride = bias, args.residual_stride
                product.residual = args.residual + top * args.residual_stride
                product.residual += right * size if args.residual_stride else 0
                for number in range(slabs):
                    start = number * slab
                    product.depth = min(slab, args.depth - start)
                    if start != tabled:
                        count_off(product.offsets, window, args.depth_rank, start, product.depth)
                        tabled = start
                    product.panel = args.filters + (panel * args.depth + start) * width * size
                    product.limits = args.limits + (0 if number == slabs - 1 else 2 * size)
                    call(args.multiply, product_at)
                    # Later slabs add to what is there.
                    product.bias = args.blank
                    product.residual, product.residual_stride = product.out, stride
                right += product.columns
            apply_epilogue(args, block, top, top + product.rows, left, right)
        return 0

    return kernel


@njit
def block_corner(args: Any, index: int, down: int, across: int) -> tuple[int, int]:
    """The first row and the first panel of one of `down` by `across` blocks."""
    if args.panels_first:
        return index % down * args.block_rows, index // down * args.block_panels
    return index // across * args.block_rows, index % across * args.block_panels


@njit
def count_off(table: int, walks: int, rank: int, first: int, count: int) -> None:
    """Lists the offsets of `count` consecutive positions of a nest of `WALK`s."""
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


def panel_product(dtype: str, vectors_text: str) -> Callable[[int], int]:
    """The `multiply` of `CONVOLUTION`, for panels of so many vectors."""
    vectors = int(vectors_text)
    most_rows, row_bytes = host().window_rows(vectors), vectors * VECTOR_BYTES
    width, sum_windows = row_bytes // np.dtype(dtype).itemsize, _window_sums(vectors, most_rows)

    def multiply(product_at: int) -> int:
        args = row(PANEL_PRODUCT, product_at, 0)
        tiles = (args.rows + most_rows - 1) // most_rows
        # The tiles share the rows evenly, since a short one waits for its own sums. They also
        # share the fetching of the next slab, which follows this one.
        least, taller = args.rows // tiles, args.rows % tiles
        ahead, pace = args.panel + args.depth * row_bytes, (row_bytes + tiles - 1) // tiles
        starts, residual, out = args.starts, args.residual, args.out
        for number in range(tiles):
            height = least + (number < taller)
            if args.residual_stride:
                for line in range(height):
                    _prefetch_run(row_bytes, residual + line * args.residual_stride)
            tile = repeat_row(zero_tile(dtype, most_rows, vectors), args.bias)
            tile = sum_windows(tile, height, args, starts, ahead, pace)
            limits, down, out_down = args.limits, args.residual_stride, args.out_stride
            if args.columns == width:
                finish_tile(tile, 0, height, width, limits, residual, down, out, out_down)
            else:
                finish_tile(tile, 1, height, args.columns, limits, residual, down, out, out_down)
            starts += height * WORD
            residual += height * down
            out += height * out_down
            ahead += args.depth * pace
        return 0

    return multiply


@njit
def _prefetch_run(size: int, address: int) -> None:
    for offset in range(0, size, LINE_BYTES):
        prefetch(address + offset)


def _window_sums(vectors: int, height: int) -> Any:
    """Adds the product of up to `height` windows and a slab to a tile, by a loop of that height."""
    if not height:
        return njit(lambda tile, rows, args, starts, ahead, pace: tile)
    shorter, row_bytes = _window_sums(vectors, height - 1), vectors * VECTOR_BYTES

    @njit
    def add(tile: Any, rows: int, args: Any, starts: int, ahead: int, pace: int) -> Any:
        if rows < height:
            return shorter(tile, rows, args, starts, ahead, pace)
        windows = _addresses(height, starts, args.shift)
        offsets, panel = words(args.offsets), args.panel
        for k in range(args.depth):
            # Only one: the tallest loop has no general register left for a second.
            prefetch(ahead + k * pace)
            tile = _add_outer(tile, windows, offsets[k], panel + k * row_bytes)
        return tile

    return add


@primitive(lambda count, *_: types.UniTuple(types.int64, count))
def _addresses(builder: ir.IRBuilder, count: int, table: Word, shift: Word) -> ir.Value:
    entries = (builder.load(at(builder, table, I64, I64(index * WORD))) for index in range(count))
    return cgutils.pack_array(builder, [builder.add(entry, shift) for entry in entries])


@primitive(lambda tile, *_: tile)
def _add_outer(
    builder: ir.IRBuilder, tile: Tile, windows: Typed, offset: Word, factors_at: Word
) -> ir.Value:
    """Adds the outer product of an element of each window and a row of a panel."""
    registers, result = Registers(builder, tile.type.element), tile.value
    factors = [registers.load(factors_at, I64(n * VECTOR_BYTES)) for n in range(tile.type.vectors)]
    for line, window in enumerate(cgutils.unpack_tuple(builder, windows.value)):
        element = registers.broadcast(window, offset)
        for vector, factor in enumerate(factors):
            total = registers.hold(builder.extract_value(result, [line, vector]))
            total = element.times_plus(factor, total)
            result = builder.insert_value(result, total.value, [line, vector])
    return result


def pad(block: int, begin: int, end: int) -> int:
    args = row(PAD, block, 0)
    last, width = row(PAD_AXIS, block + _PAD_AXES, args.rank - 1), args.width
    for line in range(begin * args.chunk, min(end * args.chunk, args.rows)):
        source, target = args.source, args.target + line * last.padded * width
        rest, count = line, last.size
        for position in range(args.rank - 2, -1, -1):
            axis = row(PAD_AXIS, block + _PAD_AXES, position)
            index, rest = rest % axis.padded - axis.before, rest // axis.padded
            source += index * axis.stride
            count = count if 0 <= index < axis.size else 0
        clear_bytes(target, last.before * width)
        target += last.before * width
        if last.stride == width:
            move_bytes(target, source, count * width)
        else:
            for column in range(count):
                move_bytes(target + column * width, source + column * last.stride, width)
        clear_bytes(target + count * width, (last.padded - last.before - count) * width)
    return 0
