"""Applies a function of one byte, through a table of its 256 results."""

from __future__ import annotations

from llvmlite import ir
from numba import types

from ...compiler.intrinsics import I8, I64, Word, at, call_named, primitive, row
from ...layouts.host import host
from ...layouts.quantized import LOOK_UP, LOOKED_UP_PER_BLOCK

_PERMUTED = 64
_STEP = _PERMUTED if host().permutes_bytes else 8


def look_up(block: int, begin: int, end: int) -> int:
    args = row(LOOK_UP, block, 0)
    table, source, target = args.table, args.source, args.target
    first, last = begin * LOOKED_UP_PER_BLOCK, min(end * LOOKED_UP_PER_BLOCK, args.count)
    rest = last - (last - first) % _STEP
    for index in range(first, rest, _STEP):
        _replace(_STEP, table, source + index, target + index)
    for index in range(rest, last):
        _replace(1, table, source + index, target + index)
    return 0


@primitive(types.void)
def _replace(builder: ir.IRBuilder, count: int, table: Word, source: Word, target: Word) -> None:
    if count == _PERMUTED:
        _permute(builder, table, source, target)
        return
    for offset in map(I64, range(count)):
        entry = builder.zext(builder.load(at(builder, source, I8, offset)), I64)
        builder.store(builder.load(at(builder, table, I8, entry)), at(builder, target, I8, offset))


def _permute(builder: ir.IRBuilder, table: Word, source: Word, target: Word) -> None:
    """Looks up a vector in each half of the table. The highest bit chooses between the two."""
    vector = ir.VectorType(I8, _PERMUTED)
    x = builder.load(at(builder, source, vector), align=1)
    offsets = map(I64, range(0, 256, _PERMUTED))
    parts = [builder.load(at(builder, table, vector, offset), align=1) for offset in offsets]
    low, high = (
        call_named(builder, "llvm.x86.avx512.vpermi2var.qi.512", vector, first, x, second)
        for first, second in (parts[:2], parts[2:])
    )
    found = builder.select(builder.icmp_signed("<", x, vector(None)), high, low)
    builder.store(found, at(builder, target, vector), align=1)
