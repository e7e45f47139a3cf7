"""The matmul microkernels for unquantised weights, which the driver in `product.py` calls."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...base.abi import WORD
from ..compiler import simd
from ..compiler.aliases import Compiled, Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    I64,
    LINE_BYTES,
    Typed,
    Word,
    at,
    clear_bytes,
    prefetch,
    primitive,
    row,
    stack_bytes,
    words,
)
from ..compiler.simd import LANES
from ..layouts.arguments import PANEL_CALL, PRODUCT, ROUND
from ..layouts.host import host
from .finishing import Registers, finish_tile, repeat_row
from .product import list_runs
from .tiles import VECTOR_BYTES, Tile, matrix_copy, zero_tile

# The depth of a slab of a packed panel: this slab and the next stay in L2.
_PACKED_DEPTH = 512
# The depth of a slab of an unpacked matrix, which is copied to the stack.
_COPIED_DEPTH = 256


def panel_sums(dtype: str, vectors: int) -> Callable[[int], int]:
    """Returns the `multiply` function of `PRODUCT`, for panels that are `vectors` wide.

    It works through the panel's depth a slab at a time.
    """
    size, row_bytes, copy = np.dtype(dtype).itemsize, vectors * VECTOR_BYTES, matrix_copy(dtype)
    width, copied_bytes, sum_slab = (
        row_bytes // size,
        _COPIED_DEPTH * row_bytes,
        _slab_sums(dtype, vectors),
    )

    def kernel(call_at: int) -> int:
        panel, bias, copied = (
            row(PANEL_CALL, call_at, 0),
            stack_bytes(row_bytes),
            stack_bytes(copied_bytes),
        )
        args, columns, stride = row(PRODUCT, panel.product, 0), panel.columns, panel.sums_stride
        for lane in range(0, width, LANES):
            count = max(columns - lane, 0) if args.bias else 0
            part = simd.load(dtype, args.bias + (panel.left + lane) * size, size, count)
            simd.store(part, bias + lane * size, size, width - lane)
        down = args.residual_stride
        residual = args.residual + (panel.line * down + panel.left * size if down else 0)
        slab = _PACKED_DEPTH if args.packed else _COPIED_DEPTH
        if args.depth > slab:
            slabs = (args.depth + slab - 1) // slab
            slab = (args.depth + slabs * ROUND - 1) // (slabs * ROUND) * ROUND
        for start in range(0, max(args.depth, 1), slab):
            depth, weights = min(slab, args.depth - start), panel.panel + start * args.weight_down
            if not args.packed:
                copy(
                    copied,
                    row_bytes,
                    width,
                    weights,
                    args.weight_down,
                    args.weight_across,
                    depth,
                    columns,
                )
                weights = copied
            # Along a single axis, all slabs share one table.
            first = start if args.run_rank > 1 else 0
            list_runs(panel, first, min(slab, args.depth - first))
            shift = panel.shift + (start - first) * args.run_bytes
            limits = args.limits + (0 if start + depth == args.depth else 2 * size)
            sum_slab(panel, shift, weights, depth, bias, residual, down, limits)
            clear_bytes(bias, row_bytes)  # Later slabs add to what is there.
            residual, down = panel.sums, stride
        if panel.mirrors:
            mirror = panel.sums + (panel.left - panel.top) * (stride - size)
            copy(mirror, stride, panel.rows, panel.sums, size, stride, columns, panel.rows)
        return 0

    return kernel


def _slab_sums(dtype: str, vectors: int) -> Compiled:
    most_rows, row_bytes = host().window_rows(vectors), vectors * VECTOR_BYTES
    sum_tile = _tile_sums(dtype, vectors, most_rows)

    @njit
    def sum_slab(
        panel: Record,
        shift: int,
        weights: int,
        depth: int,
        bias: int,
        residual: int,
        down: int,
        limits: int,
    ) -> None:
        args, tiles = row(PRODUCT, panel.product, 0), (panel.rows + most_rows - 1) // most_rows
        # The tiles share the rows evenly, since a short tile is bound by the latency of its sums.
        # They also share the prefetching of the next slab, which follows this one in memory.
        least, taller = divmod(panel.rows, tiles)
        ahead, pace = weights + depth * row_bytes, (row_bytes + tiles - 1) // tiles * args.packed
        rounded = depth - depth % ROUND if args.has_rounds and pace * ROUND <= 2 * LINE_BYTES else 0
        starts, out, out_down = panel.starts, panel.sums, panel.sums_stride
        for number in range(tiles):
            height = least + (number < taller)
            for line in range(height):  # They arrive while the tile is summed.
                _prefetch_run(row_bytes, residual + line * down if down else out + line * out_down)
            operands = starts, shift, panel.offsets, weights, rounded, depth, ahead, pace
            sum_tile(height, panel.columns, bias, operands, (limits, residual, down, out, out_down))
            starts += height * WORD
            residual += height * down
            out += height * out_down
            ahead += depth * pace

    return sum_slab


@njit
def _prefetch_run(size: int, address: int) -> None:
    for offset in range(0, size, LINE_BYTES):
        prefetch(address + offset)


def _tile_sums(dtype: str, vectors: int, height: int) -> Compiled:
    """Returns a compiled microkernel that multiplies up to `height` rows by a slab.

    Each height has a loop of its own.
    """
    if not height:
        return njit(lambda rows, columns, bias, operands, finish: None)
    shorter, row_bytes = _tile_sums(dtype, vectors, height - 1), vectors * VECTOR_BYTES
    width = row_bytes // np.dtype(dtype).itemsize
    # Unrolling by `ROUND` saves a fifth of the instructions. It needs little prefetching per tile,
    # and so many tiles, which are then tall. With integers LLVM reassociates the unrolled sums, and
    # runs out of registers.
    has_rounds = height >= host().window_rows(vectors) - 1 and np.dtype(dtype).kind == "f"

    @njit
    def add(
        rows: int, columns: int, bias: int, operands: tuple[int, ...], finish: tuple[int, ...]
    ) -> None:
        if rows < height:
            shorter(rows, columns, bias, operands, finish)
            return
        tile, (limits, residual, down, out, out_down) = (
            repeat_row(zero_tile(dtype, height, vectors), bias),
            finish,
        )
        starts, shift, offsets, panel, rounded, depth, ahead, pace = operands
        windows, rounded = _addresses(height, starts, shift), rounded if has_rounds else 0
        for k in range(0, rounded, ROUND):
            prefetch(ahead + k * pace)
            prefetch(ahead + k * pace + LINE_BYTES)
            tile = _add_outer(tile, ROUND, windows, words(offsets)[k], panel + k * row_bytes)
        for k in range(rounded, depth):
            prefetch(ahead + k * pace)
            prefetch(ahead + k * pace + 2 * LINE_BYTES)
            tile = _add_outer(tile, 1, windows, words(offsets)[k], panel + k * row_bytes)
        if columns == width:
            finish_tile(tile, 0, height, width, limits, residual, down, out, out_down)
        else:
            finish_tile(tile, 1, height, columns, limits, residual, down, out, out_down)

    return add


@primitive(lambda count, *_: types.UniTuple(types.int64, count))
def _addresses(builder: ir.IRBuilder, count: int, table: Word, shift: Word) -> ir.Value:
    entries = (builder.load(at(builder, table, I64, I64(index * WORD))) for index in range(count))
    return cgutils.pack_array(builder, [builder.add(entry, shift) for entry in entries])


@primitive(lambda tile, *_: tile)
def _add_outer(
    builder: ir.IRBuilder, tile: Tile, steps: int, windows: Typed, offset: Word, panel: Word
) -> ir.Value:
    """Adds the outer products of `steps` dense elements of each window and rows of a panel."""
    kind, result = tile.type, tile.value
    registers = Registers(builder, kind.element)
    for step in range(steps):
        numbers = range(step * kind.vectors, (step + 1) * kind.vectors)
        factors = [registers.load(panel, I64(n * VECTOR_BYTES)) for n in numbers]
        for line, window in enumerate(cgutils.unpack_tuple(builder, windows.value)):
            element = registers.broadcast(
                builder.add(window, offset), I64(step * kind.element.itemsize)
            )
            for vector, factor in enumerate(factors):
                total = registers.hold(builder.extract_value(result, [line, vector]))
                total = element.times_plus(factor, total)
                result = builder.insert_value(result, total.pinned().value, [line, vector])
    return result
