"""Pools and convolutions of narrow groups: a vector of channels for a strip of pixels.

The strip's windows overlap, so a row of them is unrolled, and each pixel is loaded once for all.
"""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import ir

from ..compiler import functions, simd
from ..compiler.aliases import Compiled, Kernel
from ..compiler.compiling import njit
from ..compiler.intrinsics import I64, Word, primitive, row, stack_bytes
from ..compiler.lanes import SimdValue, shuffle
from ..layouts.arguments import SLIDE, SLIDE_AXIS
from .finishing import Registers, finish_tile, repeat_row
from .product import apply_epilogue
from .tiles import TILE_ROWS, VECTOR_BYTES, Tile, zero_tile

_AXES = SLIDE.itemsize


def slide(dtype: str, function: str, group: int = 1, *unrolling: int) -> Kernel:
    """Returns a sliding-window kernel, whose `function` is "multiply_add", "add" or "maximum".

    Each channel reads the `group` of channels that it is in, by shuffles within a vector.
    `unrolling` fixes the window, the step and the dilation along a row. Without it, one kernel
    takes any, a tap at a time.
    """
    size = np.dtype(dtype).itemsize
    width = VECTOR_BYTES // size
    variant = functools.partial(_strips, dtype, function, group, unrolling)
    inner, edge, partial = variant(0, 0), variant(1, 0), variant(1, 1)

    def kernel(block: int, begin: int, end: int) -> int:
        args, start = row(SLIDE, block, 0), stack_bytes(VECTOR_BYTES)
        rows, columns = row(SLIDE_AXIS, block + _AXES, 1), row(SLIDE_AXIS, block + _AXES, 2)
        down = (rows.positions + args.block_rows - 1) // args.block_rows
        across = (columns.positions + args.block_columns - 1) // args.block_columns
        reach = (TILE_ROWS - 1) * columns.step + (columns.window - 1) * columns.dilation
        for index in range(begin, end):
            plane = index // (down * across)
            top, left = (
                index // across % down * args.block_rows,
                index % across * args.block_columns,
            )
            bottom = min(top + args.block_rows, rows.positions)
            right = min(left + args.block_columns, columns.positions)
            for column in range(left, right, TILE_ROWS):
                first = column * columns.step - columns.before
                for channel in range(0, args.channels, width):
                    count = min(width, args.channels - channel)
                    bias = args.bias + channel * size if args.filters else args.padding
                    simd.store(simd.load(dtype, bias, size, count), start, size, width)
                    where = block, start, plane, top, bottom, column, channel
                    if count < width:
                        partial(*where)
                    elif first < 0 or first + reach >= columns.size:
                        edge(*where)
                    else:
                        inner(*where)
            for line in range(plane * rows.positions + top, plane * rows.positions + bottom):
                pixel = line * columns.positions
                apply_epilogue(args, block, pixel + left, pixel + right, 0, args.channels)
        return 0

    return kernel


def _strips(
    dtype: str, function: str, group: int, unrolling: tuple[int, ...], at_edge: int, is_partial: int
) -> Compiled:
    """Returns a compiled function that computes one vertical strip of the result.

    It goes down the image, so that the rows which windows share stay in L1.
    """
    size, is_unrolled = np.dtype(dtype).itemsize, bool(unrolling)
    (taps, step, dilation), tap_bytes = unrolling or (1, 1, 1), group * VECTOR_BYTES

    @njit
    def strips(
        block: int, start: int, plane: int, top: int, bottom: int, column: int, channel: int
    ) -> None:
        args, planes = row(SLIDE, block, 0), row(SLIDE_AXIS, block + _AXES, 0)
        rows, columns = row(SLIDE_AXIS, block + _AXES, 1), row(SLIDE_AXIS, block + _AXES, 2)
        image = args.image + plane // planes.positions * args.batch_stride + channel * size
        front = plane % planes.positions * planes.step - planes.before
        first = column * columns.step - columns.before
        window, pitch = (taps, 1) if is_unrolled else (columns.window, columns.step)
        filters = args.filters + channel * size * planes.window * rows.window * window * group
        height, count = columns.positions - column, min(args.channels - channel, VECTOR_BYTES)
        down, residual_down = args.channels * size, args.residual_stride
        residual = args.residual + (channel * size if residual_down else 0)
        length, stride, padding = columns.size, columns.stride, args.padding
        for line in range(top, bottom):
            tile = repeat_row(zero_tile(dtype, TILE_ROWS, 1), start)
            for i in range(planes.window):
                z = front + i * planes.dilation
                for j in range(rows.window if 0 <= z < planes.size else 0):
                    y = line * rows.step - rows.before + j * rows.dilation
                    if not 0 <= y < rows.size:
                        continue
                    source = image + z * planes.stride + y * rows.stride
                    for k in range(0, window, taps):
                        factors = filters + ((i * rows.window + j) * window + k) * tap_bytes
                        left = first + k * columns.dilation
                        tile = _add_taps(
                            tile, function, group, taps, step, dilation, at_edge, is_partial,
                            count, factors, source, stride, left, pitch, length, padding,
                        )  # fmt: skip
            pixel = (plane * rows.positions + line) * columns.positions + column
            finish_tile(
                tile, is_partial, height, count, args.limits,
                residual + pixel * residual_down, residual_down,
                args.out + pixel * down + channel * size, down,
            )  # fmt: skip

    return strips


@primitive(lambda tile, *_: tile)
def _add_taps(
    builder: ir.IRBuilder,
    tile: Tile,
    function: str,
    group: int,
    taps: int,
    step: int,
    dilation: int,
    at_edge: int,
    is_partial: int,
    count: Word,
    factors: Word,
    source: Word,
    stride: Word,
    first: Word,
    pitch: Word,
    length: Word,
    padding: Word,
) -> ir.Value:
    """Accumulates `taps` pixels of one row into each window. Windows are `step * pitch` apart."""
    whole = Registers(builder, tile.type.element)
    some = Registers(builder, tile.type.element, count) if is_partial else whole

    @functools.cache
    def pixel(distance: int) -> SimdValue:
        column = builder.add(first, builder.mul(pitch, I64(distance)))
        address = builder.add(source, builder.mul(column, stride))
        if at_edge:
            address = builder.select(builder.icmp_unsigned("<", column, length), address, padding)
        return some.load(address)

    @functools.cache
    def member(distance: int, k: int) -> SimdValue:
        """Returns a pixel with channel `k` of each group broadcast to that group's lanes."""
        x = pixel(distance)
        order = [lane - lane % group + k for lane in range(x.count)]
        return x.with_value(shuffle(builder, x.value, x.value, order))

    combine, result = functions.ARITHMETIC[function], tile.value
    for k, tap in np.ndindex(group, taps):
        place = I64((tap * group + k) * VECTOR_BYTES)
        factor = [whole.load(factors, place)] if function == "multiply_add" else []
        for line in range(tile.type.rows):
            total = whole.hold(builder.extract_value(result, [line, 0]))
            total = combine(member(line * step + tap * dilation, k), *factor, total)
            result = builder.insert_value(result, total.value, [line, 0])
    return result
