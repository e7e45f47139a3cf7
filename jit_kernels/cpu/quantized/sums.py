"""The register tiles of a matmul with quantised weights: one for each kind of activations."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ....base.abi import WORD
from ...compiler.dots import BIAS, add_dots, short_product, unbiased
from ...compiler.intrinsics import I8, I64, Word, at
from ...compiler.lanes import SimdValue
from ..finishing import Registers
from ..tiles import VECTOR_BYTES, register_of
from .panels import FLOAT32, INT32, Panel, Row, counting, moved

# The count of a block's levels that one loop iteration unrolls.
_UNROLLED = 32


@dataclass(frozen=True)
class Rows:
    """Where a tile's rows start, and where their sums go."""

    builder: ir.IRBuilder
    starts: list[Word]
    sums: Word
    sums_stride: Word

    def elements(self, dtype: np.dtype, offset: Word, skip: int = 0) -> Callable[[int], SimdValue]:
        """Returns a function that broadcasts a given row's element at `offset + skip`."""
        builder, registers = self.builder, Registers(self.builder, dtype)
        return lambda line: registers.broadcast(builder.add(self.starts[line], offset), I64(skip))

    def sum_at(self, line: int, vector: int) -> tuple[Word, Word]:
        return moved(self.builder, self.sums, self.sums_stride, line), I64(vector * VECTOR_BYTES)


class _Totals:
    """A tile's accumulators, which start at zero and which LLVM keeps in registers."""

    def __init__(self, rows: Rows, vectors: int, dtype: np.dtype) -> None:
        self._rows, self._registers = rows, Registers(rows.builder, dtype)
        self.indices = list(itertools.product(range(len(rows.starts)), range(vectors)))
        zero = register_of(dtype)(None)
        self._slots = {i: cgutils.alloca_once_value(rows.builder, zero) for i in self.indices}

    def __getitem__(self, index: tuple[int, int]) -> SimdValue:
        return self._registers.hold(self._rows.builder.load(self._slots[index]))

    def __setitem__(self, index: tuple[int, int], total: SimdValue) -> None:
        self._rows.builder.store(total.value, self._slots[index])

    def add_outer(
        self,
        column: Callable[[int], SimdValue],
        row: Row,
        add: Callable[[SimdValue, SimdValue, SimdValue], SimdValue] = lambda total, a, b: (
            a.times_plus(b, total)
        ),
    ) -> None:
        for line in range(len(self._rows.starts)):
            element = column(line)
            for vector, weights in enumerate(row):
                self[line, vector] = add(self[line, vector], element, weights).pinned()

    def store(self, adding: Word | None = None) -> None:
        builder = self._rows.builder
        if adding is not None:
            with builder.if_then(builder.icmp_signed("!=", adding, I64(0))):
                for index in self.indices:
                    self[index] += self._registers.load(*self._rows.sum_at(*index))
        for index in self.indices:
            self._registers.store(self[index], *self._rows.sum_at(*index))


def sum_bytes(
    rows: Rows, panel: Panel, pairs_fit: bool, offsets: Word, runs: Word, length: Word
) -> None:
    """Emits a tile of uint8 rows times int8 weights.

    Each row has `runs` runs of `length` words, at `offsets`.
    """
    builder, totals = rows.builder, _Totals(rows, panel.vectors, INT32)
    # The sums of a row of zeros, which are what `BIAS` adds to every row.
    excess = _Totals(replace(rows, starts=rows.starts[: bool(BIAS)]), panel.vectors, INT32)

    def add(total: SimdValue, a: SimdValue, weights: SimdValue) -> SimdValue:
        return add_dots(total, a, weights, pairs_fit)

    with counting(builder, I64(0), runs) as run:
        offset = _entry(builder, offsets, run)
        with counting(builder, I64(0), length) as word:
            column = rows.elements(INT32, moved(builder, offset, word, 4))
            row = panel.words(builder.add(builder.mul(run, length), word))
            totals.add_outer(lambda line: unbiased(column(line)), row, add)
            excess.add_outer(lambda _: unbiased(row[0].like(0)), row, add)
    for line, vector in totals.indices if BIAS else ():
        totals[line, vector] -= excess[0, vector]
    totals.store()


def sum_channels(rows: Rows, panel: Panel, offsets: Word, taps: Word) -> None:
    """Emits a depthwise tile: each channel of the uint8 pixels at `offsets` by its own weights."""
    builder, totals = rows.builder, _Totals(rows, panel.vectors, INT32)
    with counting(builder, I64(0), taps) as tap:
        offset, weights = _entry(builder, offsets, tap), panel.words(tap, fetches=False)
        for line, vector in totals.indices:
            pixel, count = builder.add(rows.starts[line], offset), weights[vector].count
            place = at(builder, pixel, ir.VectorType(I8, count), I64(vector * count))
            levels = SimdValue(builder, builder.load(place, align=1), np.dtype(np.uint8))
            totals[line, vector] += short_product(levels.converted("zext", INT32), weights[vector])
    totals.store()


def sum_rounded(rows: Rows, panel: Panel, pairs_fit: bool, blocks: Word) -> None:
    """Emits a tile of int8 blocks times quantised blocks. Each is summed exactly, then scaled."""
    builder, size, floats = rows.builder, panel.block, Registers(rows.builder, FLOAT32)
    _Totals(rows, panel.vectors, FLOAT32).store()
    unrolled = min(size, _UNROLLED)
    words, is_biased = unrolled * panel.bits // 32, BIAS and panel.bits == 8
    with counting(builder, I64(0), blocks) as block:
        start, top = builder.mul(block, I64(size + 8)), panel.first_row(block)
        totals = _Totals(rows, panel.vectors, INT32)
        negated_sums = rows.elements(INT32, start, size + 4)
        zeros = [zero - BIAS if is_biased else zero for zero in panel.zeros(block)]
        totals.add_outer(negated_sums, zeros, lambda _, a, z: short_product(z, a))
        with counting(builder, I64(0), I64(size // unrolled)) as part:
            offset, first = moved(builder, start, part, unrolled), moved(builder, top, part, words)
            fours = (x for n in range(words) for x in panel.fours(panel.words(first, 1 + n)))
            for number, levels in enumerate(fours):
                totals.add_outer(
                    rows.elements(INT32, offset, 4 * number),
                    list(map(unbiased, levels)) if is_biased else levels,
                    lambda total, a, weights: add_dots(total, weights, a, pairs_fit),
                )
        scales, steps = panel.scales(block), rows.elements(FLOAT32, start, size)
        for line in range(len(rows.starts)):
            step = steps(line)
            for vector, scale in enumerate(scales):
                place = rows.sum_at(line, vector)
                whole = totals[line, vector].converted("sitofp", FLOAT32)
                floats.store(whole.times_plus(step * scale, floats.load(*place)), *place)


def sum_widening(rows: Rows, panel: Panel, units: Word) -> None:
    """Emits a tile of a few float rows, times weights that are dequantised in registers."""
    builder, totals = rows.builder, _Totals(rows, panel.vectors, FLOAT32)

    def take(number: Word, more: int, weights: Row) -> None:
        totals.add_outer(rows.elements(FLOAT32, builder.mul(number, I64(4)), 4 * more), weights)

    panel.widen(I64(0), units, take)
    totals.store()


def sum_floats(rows: Rows, slab: Panel, depth: Word, adding: Word) -> None:
    """Emits a tile of float rows, times a slab of weights that are already dequantised."""
    builder, totals = rows.builder, _Totals(rows, slab.vectors, FLOAT32)
    with counting(builder, I64(0), depth) as k:
        weights = [word.converted("bitcast", FLOAT32) for word in slab.words(k)]
        totals.add_outer(rows.elements(FLOAT32, builder.mul(k, I64(4))), weights)
    totals.store(adding)


def _entry(builder: ir.IRBuilder, table: Word, index: Word) -> Word:
    return builder.load(at(builder, table, I64, builder.mul(index, I64(WORD))))
