"""Stores the accumulators of a convolution or a pool, with residual add and clamping."""

from __future__ import annotations

import contextlib

import numpy as np
from llvmlite import ir
from numba import types

from ..compiler.intrinsics import I32, I64, Word, at, call_named, primitive
from ..compiler.lanes import SimdValue, overload_name, splat
from .tiles import VECTOR_BYTES, Tile, register_of


class Registers:
    """Loads and stores whole registers, or with a `count`, that many of their first lanes."""

    def __init__(self, builder: ir.IRBuilder, dtype: np.dtype, count: Word | None = None) -> None:
        self._builder, self._dtype, self._type = builder, dtype, register_of(dtype)
        self._mask = None
        if count is not None:
            lanes = ir.VectorType(I32, self._type.count)(list(range(self._type.count)))
            limit = splat(builder, builder.trunc(count, I32), self._type.count)
            self._mask = builder.icmp_signed("<", lanes, limit)

    def hold(self, value: ir.Value) -> SimdValue:
        return SimdValue(self._builder, value, self._dtype)

    def broadcast(self, address: Word, offset: Word | None = None) -> SimdValue:
        element = self._builder.load(at(self._builder, address, self._type.element, offset))
        return self.hold(splat(self._builder, element, self._type.count))

    def load(self, address: Word, offset: Word | None = None) -> SimdValue:
        pointer = at(self._builder, address, self._type, offset)
        if self._mask is None:
            return self.hold(self._builder.load(pointer, align=1))
        return self.hold(
            self._masked("load", self._type, pointer, I32(1), self._mask, self._type(None))
        )

    def store(self, x: SimdValue, address: Word, offset: Word | None = None) -> None:
        pointer = at(self._builder, address, self._type, offset)
        if self._mask is None:
            self._builder.store(x.value, pointer, align=1)
        else:
            self._masked("store", ir.VoidType(), x.value, pointer, I32(1), self._mask)

    def limits(self, address: Word) -> tuple[SimdValue, SimdValue]:
        return self.broadcast(address), self.broadcast(address, I64(self._dtype.itemsize))

    def finish(
        self,
        total: SimdValue,
        limits: tuple[SimdValue, SimdValue],
        residual: Word,
        out: Word,
        offset: Word,
    ) -> None:
        """Adds the residual to `total`, clamps it to `limits` and stores it. A NaN stays NaN."""
        total += self.load(residual, offset)
        self.store(total.at_least(limits[0]).at_most(limits[1]), out, offset)

    def _masked(self, move: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        name = f"llvm.masked.{move}.{overload_name(self._type)}.p0"
        return call_named(self._builder, name, result, *arguments)


@primitive(lambda tile, *_: tile)
def repeat_row(builder: ir.IRBuilder, tile: Tile, address: Word) -> ir.Value:
    """Returns a tile of the type of `tile`, with the row at `address` in each of its rows."""
    registers, result = Registers(builder, tile.type.element), tile.value
    for vector in range(tile.type.vectors):
        value = registers.load(address, I64(vector * VECTOR_BYTES)).value
        for line in range(tile.type.rows):
            result = builder.insert_value(result, value, [line, vector])
    return result


@primitive(types.void)
def finish_tile(
    builder: ir.IRBuilder,
    tile: Tile,
    is_partial: int,
    height: Word,
    columns: Word,
    limits_at: Word,
    residual: Word,
    residual_down: Word,
    out: Word,
    down: Word,
) -> None:
    """Stores `height` rows of a tile by `Registers.finish`; if `is_partial`, `columns` of each."""
    kind = tile.type
    counts = (builder.sub(columns, I64(n * kind.register.count)) for n in range(kind.vectors))
    movers = [Registers(builder, kind.element, count if is_partial else None) for count in counts]
    limits = movers[0].limits(limits_at)
    with contextlib.ExitStack() as conditions:
        for line in range(kind.rows):
            conditions.enter_context(builder.if_then(builder.icmp_signed(">", height, I64(line))))
            for vector, registers in enumerate(movers):
                total = registers.hold(builder.extract_value(tile.value, [line, vector]))
                registers.finish(total, limits, residual, out, I64(vector * VECTOR_BYTES))
            residual, out = builder.add(residual, residual_down), builder.add(out, down)
