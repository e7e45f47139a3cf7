"""The matmul microkernels for quantised weights, and the quantisation of their activations."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from numba import types

from ....base.abi import WORD
from ...compiler import simd
from ...compiler.aliases import Compiled, Record
from ...compiler.compiling import njit
from ...compiler.intrinsics import I64, Word, at, primitive, row, stack_bytes
from ...compiler.simd import LANES
from ...layouts.arguments import MOST_FILTER_VECTORS, PANEL_CALL, PRODUCT
from ...layouts.quantized import ROUND_BLOCKS, tile_rows
from ..finishing import Registers
from ..product import list_runs
from ..tiles import VECTOR_BYTES
from . import sums
from .panels import FLOAT32, Panel, Row, moved

# How far ahead a panel is prefetched when there is only one tile of rows.
_LEAD_BYTES = 4 << 10
# With more rows of floats than this, the weights are dequantised once into a shared slab.
_MOST_WIDENING_ROWS = 3
_SLAB_DEPTH = 256
_SLAB_BYTES = _SLAB_DEPTH * MOST_FILTER_VECTORS * VECTOR_BYTES


def panel_sums(
    name: str, bits: int, block: int, pairs_fit: bool, activations: str, vectors: int
) -> Callable[[int], int]:
    """Returns the `multiply` function of `PRODUCT`, for a `WeightFormat` and activation dtype."""
    row_bytes, most_rows = vectors * VECTOR_BYTES, tile_rows(vectors, name, activations)

    def panel_at(builder: ir.IRBuilder, height: int, *places: Word) -> Panel:
        # The fewer the rows, the fewer tiles share the prefetching.
        address, ahead, pace = places
        return Panel(
            builder, name, bits, block, vectors, address, ahead, pace, 4 if height < 4 else 2
        )

    def in_integers(rows: sums.Rows, panel: Panel, offsets: Word, runs: Word, size: Word) -> None:
        if block:
            sums.sum_rounded(rows, panel, pairs_fit, rows.builder.udiv(size, I64(block + 8)))
        elif name == "depthwise":
            sums.sum_channels(rows, panel, offsets, runs)
        else:
            sums.sum_bytes(rows, panel, pairs_fit, offsets, runs, rows.builder.udiv(size, I64(4)))

    if activations == "float32":
        return _in_floats(panel_at, block or 2, vectors, most_rows)
    tiles = _tiles(most_rows, panel_at, in_integers)

    def kernel(call_at: int) -> int:
        panel = row(PANEL_CALL, call_at, 0)
        args = row(PRODUCT, panel.product, 0)
        list_runs(panel, 0, args.runs)
        ahead = panel.panel + (_LEAD_BYTES if panel.rows <= most_rows else args.depth * row_bytes)
        sizes = panel.offsets, args.runs, args.run_bytes
        tiles(panel, panel.shift, panel.panel, args.depth, ahead, row_bytes, *sizes)
        return 0

    return kernel


def _in_floats(
    panel_at: Callable[..., Panel], unit: int, vectors: int, most_rows: int
) -> Callable[[int], int]:
    """Returns the `multiply` for float32 rows, which dequantises `unit` weights at a time."""
    row_bytes, few = vectors * VECTOR_BYTES, min(_MOST_WIDENING_ROWS, most_rows)
    at_once = _tiles(few, panel_at, lambda rows, panel, n, *_: sums.sum_widening(rows, panel, n))
    by_slab = _tiles(most_rows, panel_at, lambda rows, x, n, on, _: sums.sum_floats(rows, x, n, on))

    @primitive(types.void)
    def widen(builder: ir.IRBuilder, slab: Word, panel: Word, first: Word, last: Word) -> None:
        def take(number: Word, more: int, weights: Row) -> None:
            for vector, x in enumerate(weights, more * vectors):
                place = moved(builder, slab, number, row_bytes), I64(vector * VECTOR_BYTES)
                Registers(builder, FLOAT32).store(x, *place)

        ahead = builder.add(panel, I64(_LEAD_BYTES))
        panel_at(builder, 1, panel, ahead, I64(row_bytes)).widen(first, last, take)

    def kernel(call_at: int) -> int:
        args, slab = row(PANEL_CALL, call_at, 0), stack_bytes(_SLAB_BYTES)
        product = row(PRODUCT, args.product, 0)
        units = product.run_bytes // (4 * unit)
        if args.rows <= few:
            ahead = args.panel + _LEAD_BYTES
            at_once(args, args.shift, args.panel, 0, ahead, row_bytes, units, 0, 0)
            return 0
        slabs = (units * unit + _SLAB_DEPTH - 1) // _SLAB_DEPTH
        step, words = (units + slabs - 1) // slabs, product.depth * row_bytes // units
        for first in range(0, units, step):
            last = min(first + step, units)
            widen(slab, args.panel, first, last)
            depth, shift = (last - first) * unit, args.shift + first * unit * 4
            ahead = args.panel + last * words
            by_slab(args, shift, slab, depth, ahead, words // unit + 1, depth, first, 0)
        return 0

    return kernel


def _tiles(most_rows: int, panel_at: Callable[..., Panel], emit: Callable[..., None]) -> Compiled:
    """Returns a compiled function that multiplies all rows by a panel, a tile at a time.

    `emit(rows, panel, a, b, c)` writes the tile's code for each height.
    """

    @primitive(types.void)
    def tile(
        builder: ir.IRBuilder,
        height: Word,
        starts: Word,
        shift: Word,
        out: Word,
        down: Word,
        panel: Word,
        ahead: Word,
        pace: Word,
        a: Word,
        b: Word,
        c: Word,
    ) -> None:
        for lines in range(1, most_rows + 1):
            with builder.if_then(builder.icmp_signed("==", height, I64(lines))):
                table = (at(builder, starts, I64, I64(line * WORD)) for line in range(lines))
                firsts = [builder.add(builder.load(entry), shift) for entry in table]
                rows = sums.Rows(builder, firsts, out, down)
                emit(rows, panel_at(builder, lines, panel, ahead, pace), a, b, c)

    @njit
    def tiles(
        args: Record,
        shift: int,
        panel: int,
        depth: int,
        ahead: int,
        pace: int,
        a: int,
        b: int,
        c: int,
    ) -> None:
        # The tiles share the rows evenly, since a short tile is bound by the latency of its sums.
        # They also share the prefetching of `pace` bytes from `ahead` for each of `depth` rows of
        # the panel.
        count = (args.rows + most_rows - 1) // most_rows
        least, taller, pace = args.rows // count, args.rows % count, (pace + count - 1) // count
        starts, out, down = args.starts, args.sums, args.sums_stride
        for number in range(count):
            height = least + (number < taller)
            tile(height, starts, shift, out, down, panel, ahead, pace, a, b, c)
            starts, out, ahead = starts + height * WORD, out + height * down, ahead + depth * pace

    return tiles


def round_blocks(block: int, begin: int, end: int) -> int:
    """Quantises blocks of float32 to int8, each followed by its scale and its negated sum."""
    args = row(ROUND_BLOCKS, block, 0)
    length, zero, most = args.length, simd.filled("float32", 0), simd.filled("float32", 127)
    for index in range(begin * args.chunk, min(end * args.chunk, args.count)):
        source, target = args.source + index * length * 4, args.target + index * (length + 8)
        # The magnitudes of floats are in the order of their bits, with NaN last.
        peaks = simd.filled("int32", 0)
        for k in range(0, length, LANES):
            bits = simd.read("int32", LANES, source + k * 4)
            peaks = simd.maximum(peaks, simd.bitwise_and(bits, simd.filled("int32", 0x7FFFFFFF)))
        simd.write(simd.joined("maximum", peaks), target + length)
        peak = simd.broadcast("float32", target + length)
        factor, total = simd.divide(most, peak), simd.filled("int32", 0)
        for k in range(0, length, LANES):
            steps = simd.rint(simd.multiply(simd.read("float32", LANES, source + k * 4), factor))
            # A level is out of range if the block is not finite, which its scale records, or if the
            # block is too small to have a scale.
            levels = simd.cast(
                "int32", simd.where(simd.less_equal(simd.absolute(steps), most), steps, zero)
            )
            simd.write(simd.cast("int8", levels), target + k)
            total = simd.subtract(total, levels)
        simd.store(simd.divide(peak, most), target + length, 4, 1)
        simd.write(simd.joined("add", total), target + length + 4)
    return 0
