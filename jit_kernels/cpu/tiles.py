"""The register tile of the matmul microkernels, and copies between strided matrices."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from ..compiler import simd
from ..compiler.aliases import Compiled
from ..compiler.compiling import njit
from ..compiler.intrinsics import I64, LINE_BYTES, Word, at, prefetch, primitive
from ..compiler.lanes import SimdValue, element_type, shuffle, splat
from ..compiler.simd import LANES
from ..layouts.host import host

VECTOR_BYTES = host().vector_bytes
TILE_ROWS = host().tile_rows
# The unrolling of the tile's loop along the inner axis.
_ROUND = 4


def register_of(dtype: np.dtype) -> ir.VectorType:
    return ir.VectorType(element_type(dtype), VECTOR_BYTES // dtype.itemsize)


class Tile(types.Type):
    """The Numba type of a matmul's accumulators: `rows` by `vectors` SIMD registers."""

    def __init__(self, dtype: str, rows: int, vectors: int) -> None:
        self.element, self.rows, self.vectors = np.dtype(dtype), rows, vectors
        self.register = register_of(self.element)
        self.registers = ir.ArrayType(ir.ArrayType(self.register, vectors), rows)
        super().__init__(f"Tile({dtype}, {rows}, {vectors})")

    def pointers(self, builder: ir.IRBuilder, address: Word, down: Word) -> Iterator[Any]:
        """Yields each register's index, and a pointer to its place in the matrix at `address`."""
        for row, vector in np.ndindex(self.rows, self.vectors):
            offset = builder.add(builder.mul(down, I64(row)), I64(vector * VECTOR_BYTES))
            yield [row, vector], at(builder, address, self.register, offset)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, tile.registers)


@primitive(Tile)
def zero_tile(builder: ir.IRBuilder, dtype: str, rows: int, vectors: int) -> ir.Value:
    return Tile(dtype, rows, vectors).registers(None)


@primitive(lambda tile, *_: tile)
def _add_stored(builder: ir.IRBuilder, tile: Tile, address: Word, down: Word) -> ir.Value:
    result, add = tile.value, builder.fadd if tile.type.element.kind == "f" else builder.add
    for index, pointer in tile.type.pointers(builder, address, down):
        total = add(builder.extract_value(result, index), builder.load(pointer, align=1))
        result = builder.insert_value(result, total, index)
    return result


@primitive(types.void)
def _store_tile(builder: ir.IRBuilder, tile: Tile, address: Word, down: Word) -> None:
    for index, pointer in tile.type.pointers(builder, address, down):
        builder.store(builder.extract_value(tile.value, index), pointer, align=1)


@primitive(lambda tile, *_: tile)
def _add_outer(
    builder: ir.IRBuilder,
    tile: Tile,
    steps: int,
    a: Word,
    a_offset: Word,
    a_down: Word,
    last: Word,
    b: Word,
) -> ir.Value:
    """Adds the outer products of dense columns of `a` and dense rows from `b`, `steps` of each.

    Rows of `a` past `last` repeat it.
    """
    kind, result = tile.type, tile.value
    for step in range(steps):
        numbers = range(step * kind.vectors, (step + 1) * kind.vectors)
        factors = [
            builder.load(at(builder, b, kind.register, I64(number * VECTOR_BYTES)), align=1)
            for number in numbers
        ]
        for row in range(kind.rows):
            clamped = builder.select(builder.icmp_signed("<", last, I64(row)), last, I64(row))
            start = builder.add(a, builder.mul(clamped, a_down))
            first = at(builder, start, kind.register.element, a_offset)
            element = builder.load(builder.gep(first, [I64(step)]))
            scale = SimdValue(builder, splat(builder, element, kind.register.count), kind.element)
            for vector, factor in enumerate(factors):
                total = builder.extract_value(result, [row, vector])
                total = scale.times_plus(scale.with_value(factor), scale.with_value(total))
                result = builder.insert_value(result, total.pinned().value, [row, vector])
    return result


@functools.cache
def tile_product(dtype: str, height: int, vectors: int) -> Compiled:
    """Returns a compiled microkernel for `height` rows of `a` and `vectors` registers of `b`.

    It reads `rows` rows of `a`, and writes a whole tile of `c`. On the way it prefetches `pace`
    bytes per step from `ahead`.
    """
    size, row_bytes = np.dtype(dtype).itemsize, vectors * VECTOR_BYTES
    # With integers LLVM reassociates the unrolled sums, and then runs out of registers.
    is_float = np.dtype(dtype).kind == "f"

    @njit
    def product(
        c: int,
        c_down: int,
        a: int,
        a_down: int,
        a_across: int,
        rows: int,
        b: int,
        b_down: int,
        depth: int,
        accumulate: bool,
        ahead: int,
        pace: int,
    ) -> None:
        tile, last = zero_tile(dtype, height, vectors), rows - 1
        # Where one prefetch serves several steps, unrolling saves a fifth of the instructions.
        is_dense = is_float and a_across == size and b_down == row_bytes
        rounded = depth - depth % _ROUND if is_dense and pace * _ROUND <= LINE_BYTES else 0
        for k in range(0, rounded, _ROUND):
            prefetch(ahead + k * pace)
            tile = _add_outer(tile, _ROUND, a, k * size, a_down, last, b + k * row_bytes)
        for k in range(rounded, depth):
            prefetch(ahead + k * pace)
            prefetch(ahead + k * pace + (pace >> 1))
            tile = _add_outer(tile, 1, a, k * a_across, a_down, last, b + k * b_down)
        # The old result is added last, since a large total would round small terms away.
        if accumulate:
            tile = _add_stored(tile, c, c_down)
        _store_tile(tile, c, c_down)

    return product


@primitive(types.void)
def transpose_square(
    builder: ir.IRBuilder, dtype: str, target: Word, target_down: Word, source: Word, down: Word
) -> None:
    """Transposes a square of one register's width."""
    side = register_of(np.dtype(dtype)).count
    square, half = Tile(dtype, side, 1), side // 2
    rows = [builder.load(pointer, align=1) for _, pointer in square.pointers(builder, source, down)]
    zips = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        rows = [shuffle(builder, rows[i], rows[i + half], z) for i in range(half) for z in zips]
    for row, (_, pointer) in zip(rows, square.pointers(builder, target, target_down), strict=True):
        builder.store(row, pointer, align=1)


@functools.cache
def matrix_copy(dtype: str) -> Compiled:
    """Returns a compiled copy of a strided matrix into contiguous rows, padded to `width`."""
    size = np.dtype(dtype).itemsize
    side = VECTOR_BYTES // size

    @njit
    def copy(
        target: int,
        target_down: int,
        width: int,
        source: int,
        down: int,
        across: int,
        rows: int,
        columns: int,
    ) -> None:
        square_rows, square_columns = 0, 0
        if down == size and across != size and across != 0:
            square_rows, square_columns = rows - rows % side, columns - columns % side
            for column in range(0, square_columns, side):
                for row in range(0, square_rows, side):
                    address = target + row * target_down + column * size
                    transpose_square(
                        dtype, address, target_down, source + row * down + column * across, across
                    )
        for row in range(rows):
            for column in range(square_columns if row < square_rows else 0, width, LANES):
                vector = simd.load(
                    dtype, source + row * down + column * across, across, columns - column
                )
                simd.store(vector, target + row * target_down + column * size, size, width - column)

    return copy
