"""Reads a panel of narrow weights, in the formats of `graph/passes/quantized/formats.py`.

A row of a panel has one word of each column, so that columns lie along the lanes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ...compiler import narrow
from ...compiler.intrinsics import I64, LINE_BYTES, Word, prefetch
from ...compiler.lanes import SimdValue, shuffle, splat
from ..finishing import Registers
from ..tiles import VECTOR_BYTES

INT32, FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
# The float32 that is this plus a small integer has that integer in its lowest bits.
_BIAS_BITS = 0x4B000000

Row = list[SimdValue]


@contextlib.contextmanager
def counting(builder: ir.IRBuilder, start: Word, stop: Word) -> Iterator[Word]:
    with cgutils.for_range(builder, stop, start) as loop:
        yield loop.index


def moved(builder: ir.IRBuilder, address: Word, index: Word, stride: int) -> Word:
    return builder.add(address, builder.mul(index, I64(stride)))


@dataclass(frozen=True)
class Panel:
    """Emits the loads of one panel of quantised weights.

    Each row that it reads also prefetches `pace` more bytes from `ahead`, in `lines` steps.
    """

    builder: ir.IRBuilder
    name: str
    bits: int
    block: int
    vectors: int
    address: Word
    ahead: Word
    pace: Word
    lines: int

    def words(self, row: Word, skip: int = 0, fetches: bool = True) -> Row:
        builder, row_bytes = self.builder, self.vectors * VECTOR_BYTES
        lines = min(self.lines, -(-row_bytes // LINE_BYTES)) if fetches else 0
        for line in range(lines):
            first = builder.add(self.ahead, builder.mul(builder.add(row, I64(skip)), self.pace))
            part = builder.udiv(builder.mul(self.pace, I64(line)), I64(lines))
            prefetch.direct(builder, builder.add(first, part))
        start, registers = moved(builder, self.address, row, row_bytes), Registers(builder, INT32)
        offsets = range(skip * row_bytes, (skip + 1) * row_bytes, VECTOR_BYTES)
        return [registers.load(start, I64(offset)) for offset in offsets]

    @property
    def block_words(self) -> int:
        """The count of words that hold the quantised levels of one block."""
        return self.block * self.bits // 32

    def first_row(self, block: Word) -> Word:
        """Returns the index of the row that holds a block's scales.

        The block's levels follow it.
        """
        zeros = self.builder.add(self.builder.udiv(block, I64(4)), I64(1))
        return moved(self.builder, zeros, block, 1 + self.block_words)

    def scales(self, block: Word) -> Row:
        return [x.converted("bitcast", FLOAT32) for x in self.words(self.first_row(block))]

    def zeros(self, block: Word) -> Row:
        builder = self.builder
        row = builder.mul(builder.udiv(block, I64(4)), I64(1 + 4 * (1 + self.block_words)))
        words = self.words(row, fetches=False)
        count = builder.trunc(builder.mul(builder.urem(block, I64(4)), I64(8)), ir.IntType(32))
        shift = words[0].with_value(splat(builder, count, words[0].count))
        return [(word >> shift) & 0xFF for word in words]

    def fours(self, words: Row) -> Iterator[Row]:
        """Yields the levels packed in `words`, four at a time, as bytes."""
        mask = ((1 << self.bits) - 1) * 0x01010101
        for shift in range(0, 8, self.bits):
            yield words if self.bits == 8 else [(word >> shift) & mask for word in words]

    def widen(self, first: Word, last: Word, take: Callable[[Word, int, Row], None]) -> None:
        """Dequantises blocks `first` to `last`, or words if the format has no blocks.

        It calls `take(number, more, row)` for each row of floats, whose index from the first is
        `number + more`.
        """
        builder, per_word = self.builder, 32 // self.bits
        with counting(builder, first, last) as unit:
            number = builder.mul(builder.sub(unit, first), I64(self.block or per_word))
            if not self.block:
                pairs = list(map(self._halves, self.words(unit)))
                for half in 0, 1:
                    take(number, half, [pair[half] for pair in pairs])
                return
            scales, top = self.scales(unit), self.first_row(unit)
            zeros = [_biased(zero) for zero in self.zeros(unit)]
            with counting(builder, I64(0), I64(self.block_words)) as index:
                words = self.words(builder.add(top, index), 1)
                for k in range(per_word):
                    shift, mask = k % 4 * 8 + k // 4 * self.bits, (1 << self.bits) - 1
                    columns = zip(words, zeros, scales, strict=True)
                    row = [(_biased((w >> shift) & mask) - z) * s for w, z, s in columns]
                    take(moved(builder, number, index, per_word), k, row)

    def _halves(self, word: SimdValue) -> list[SimdValue]:
        if self.name == "bfloat16":
            return [x.converted("bitcast", FLOAT32) for x in (word << 16, word & -0x10000)]
        both = self.builder.bitcast(word.value, ir.VectorType(ir.IntType(16), 2 * word.count))
        orders = ([*range(half, 2 * word.count, 2)] for half in (0, 1))
        halves = (shuffle(self.builder, both, both, order) for order in orders)
        return [
            narrow.from_bits(SimdValue(self.builder, x, np.dtype(np.uint16)), narrow.HALF)
            for x in halves
        ]


def _biased(level: SimdValue) -> SimdValue:
    return (level | _BIAS_BITS).converted("bitcast", FLOAT32)
