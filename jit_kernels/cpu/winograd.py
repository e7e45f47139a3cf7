"""The transforms of Winograd's F(4x4, 3x3) at the points 0, ±1, ±2 and infinity.

Between them, 36 products of matrices do the work of 144. The method is Lavin and Gray's, "Fast
Algorithms for Convolutional Neural Networks". Channels come in whole vectors of float32.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..compiler.compiling import njit
from ..compiler.intrinsics import I32, I64, Word, atomic_store, primitive, row, words
from ..compiler.lanes import SimdValue
from ..layouts.arguments import WINOGRAD_IN, WINOGRAD_OUT, WINOGRAD_SIDE
from .finishing import Registers
from .product import apply_epilogue
from .tiles import VECTOR_BYTES, register_of

_FLOAT = np.dtype(np.float32)
_SIZE, _SIDE, _WIDE = _FLOAT.itemsize, WINOGRAD_SIDE, WINOGRAD_SIDE + 2
# Each result has a rounding error in proportion to its whole input tile. A window that is weaker
# than the tile by this factor is still right to about four digits.
_MOST_CONTRAST = 128
# Each window of a square holds one of these pixels.
_WITNESSES = (1, 1), (1, 3), (3, 1), (3, 3)

_Line = Sequence[SimdValue]


def _forward(d: _Line) -> _Line:
    a, b = d[2].times_plus(-4, d[4]), d[1].times_plus(-4, d[3])
    c, e = d[4] - d[2], d[3] - d[1]
    first = d[0].times_plus(4, d[2].times_plus(-5, d[4]))
    last = d[1].times_plus(4, d[3].times_plus(-5, d[5]))
    return first, a + b, a - b, e.times_plus(2, c), e.times_plus(-2, c), last


def _backward(m: _Line) -> _Line:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + a + c, d.times_plus(2, b), c.times_plus(4, a), d.times_plus(8, b) + m[5]


def _columns_transformed(
    transform: Callable[[_Line], _Line], load: Callable[[int, int], SimdValue]
) -> list[_Line]:
    """Loads a tile, transforms each of its columns, and returns its rows."""
    lines = range(_WIDE)
    columns = [transform([load(i, j) for i in lines]) for j in lines]
    return list(zip(*columns, strict=True))


def _grid(
    builder: ir.IRBuilder, base: Word, down: Word, across: Word
) -> Callable[[int, int], Word]:
    return lambda i, j: builder.add(
        builder.add(base, builder.mul(down, I64(i))), builder.mul(across, I64(j))
    )


@primitive(types.boolean)
def _square_in(
    builder: ir.IRBuilder, spectrum: Word, source: Word, down: Word, step: Word
) -> ir.Value:
    """Transforms all channels of an input tile.

    Returns True if the `_WITNESSES` alone prove that the tile `_is_even`.
    """
    registers = Registers(builder, _FLOAT)
    pixel = _grid(builder, source, down, step)
    target = _grid(builder, spectrum, builder.mul(step, I64(_WIDE)), step)
    witnesses = {place: _Energy(builder) for place in _WITNESSES}
    others = [_Energy(builder) for _ in range(3)]  # several, so that the sums overlap
    with cgutils.for_range_slice(builder, I64(0), step, I64(VECTOR_BYTES)) as (offset, _):

        def load(i: int, j: int) -> SimdValue:
            x = registers.load(pixel(i, j), offset)
            witnesses.get((i, j), others[i % len(others)]).add(x)
            return x

        for i, line in enumerate(_columns_transformed(_forward, load)):
            for j, x in enumerate(_forward(line)):
                registers.store(x, target(i, j), offset)
    total = _total(*witnesses.values(), *others)
    is_even = total < math.inf
    for energy in witnesses.values():
        is_even &= total <= _total(energy) * _MOST_CONTRAST**2
    return builder.extract_element(is_even.value, I32(0))


class _Energy:
    """A running sum of squares."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder
        self._sum = cgutils.alloca_once_value(builder, register_of(_FLOAT)(None))

    def add(self, x: SimdValue) -> None:
        self._builder.store(x.times_plus(x, self.lanes()).value, self._sum)

    def lanes(self) -> SimdValue:
        return SimdValue(self._builder, self._builder.load(self._sum), _FLOAT)


def _total(*energies: _Energy) -> SimdValue:
    """Returns the sum of all lanes of `energies`, in one lane."""
    first, *rest = (energy.lanes() for energy in energies)
    return sum(rest, first).joined(operator.add)


@primitive(types.float32)
def _energy(builder: ir.IRBuilder, source: Word, down: Word, step: Word, side: int) -> ir.Value:
    """Returns the sum of squares of `side` by `side` pixels."""
    registers, pixel = Registers(builder, _FLOAT), _grid(builder, source, down, step)
    lines = [_Energy(builder) for _ in range(side)]
    with cgutils.for_range_slice(builder, I64(0), step, I64(VECTOR_BYTES)) as (offset, _):
        for i, j in np.ndindex(side, side):
            lines[j].add(registers.load(pixel(i, j), offset))
    return builder.extract_element(_total(*lines).value, I32(0))


@njit
def _is_even(source: int, down: int, step: int, rows: int, columns: int) -> bool:
    """Returns whether Winograd's method is accurate for an input tile.

    The tile must be finite, and none of its first `rows` by `columns` windows too weak beside it.
    """
    total = _energy(source, down, step, _WIDE)
    for i in range(rows):
        for j in range(columns):
            if total > _energy(source + i * down + j * step, down, step, 3) * _MOST_CONTRAST**2:
                return False
    return total < math.inf


def transform_in(block: int, begin: int, end: int) -> int:
    args = row(WINOGRAD_IN, block, 0)
    step = args.channels * _SIZE
    down = args.width * step
    for square in range(begin * args.chunk, min(end * args.chunk, args.count)):
        band, left = square // args.across, square % args.across * _SIDE
        top = band % args.down * _SIDE
        rows, columns = min(args.out_height - top, _SIDE), min(args.out_width - left, _SIDE)
        source = args.image + (band // args.down * args.height + top) * down + left * step
        spectrum = args.spectra + square * _WIDE * _WIDE * step
        is_even = _square_in(spectrum, source, down, step)
        if not (is_even or _is_even(source, down, step, rows, columns)):
            atomic_store(args.alarm, 1)
    return 0


@primitive(types.void)
def _square_out(
    builder: ir.IRBuilder,
    spectrum: Word,
    step: Word,
    rows: Word,
    columns: Word,
    width: Word,
    bias_at: Word,
    limits_at: Word,
    residual: Word,
    residual_step: Word,
    out: Word,
) -> None:
    """Transforms and stores `rows` by `columns` pixels of an output tile, in rows of `width`."""
    registers = Registers(builder, _FLOAT)
    source = _grid(builder, spectrum, builder.mul(step, I64(_WIDE)), step)
    lines = _columns_transformed(_backward, lambda i, j: registers.load(source(i, j)))
    bias, limits = registers.load(bias_at), registers.limits(limits_at)
    residuals = _grid(builder, residual, builder.mul(width, residual_step), residual_step)
    outs = _grid(builder, out, builder.mul(width, step), step)
    for i, line in enumerate(lines):
        with builder.if_then(builder.icmp_signed(">", rows, I64(i)), likely=True):
            for j, x in enumerate(_backward(line)):
                with builder.if_then(builder.icmp_signed(">", columns, I64(j)), likely=True):
                    registers.finish(x + bias, limits, residuals(i, j), outs(i, j), I64(0))


def transform_out(block: int, begin: int, end: int) -> int:
    args = row(WINOGRAD_OUT, block, 0)
    if words(args.alarm)[0]:
        return 0
    step, width, residual_step = args.channels * _SIZE, args.width, args.residual_stride
    for square in range(begin * args.chunk, min(end * args.chunk, args.count)):
        band, left = square // args.across, square % args.across * _SIDE
        top = band % args.down * _SIDE
        rows, columns = min(args.height - top, _SIDE), min(width - left, _SIDE)
        corner = (band // args.down * args.height + top) * width + left
        spectrum = args.spectra + square * _WIDE * _WIDE * step
        for offset in range(0, step, VECTOR_BYTES):
            residual = args.residual + (corner * residual_step + offset if residual_step else 0)
            _square_out(
                spectrum + offset, step, rows, columns, width, args.bias + offset, args.limits,
                residual, residual_step, args.out + corner * step + offset,
            )  # fmt: skip
        for pixel in range(corner, corner + rows * width, width):
            apply_epilogue(args, block, pixel, pixel + columns, 0, args.channels)
    return 0
