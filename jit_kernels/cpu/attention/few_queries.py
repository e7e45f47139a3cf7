"""Attention for a few queries, as in decoding.

The keys lie along the lanes of the scores. All queries that share a batch of keys and values take
it in turn, so that it comes from memory once. Rows are dense, and whole vectors long.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ....abi import columns
from ...compiler import simd
from ...compiler.compiling import njit
from ...compiler.intrinsics import (
    I64,
    LINE_BYTES,
    Typed,
    Word,
    clear_bytes,
    field,
    prefetch,
    primitive,
    row,
    stack_bytes,
)
from ...compiler.lanes import Lanes, shuffle
from ...compiler.simd import LANES
from ...layouts.arguments import ATTENTION, MOST_BLOCK_QUERIES
from .masks import visible_keys
from .operands import matrices_of, sharing_heads

# These keys and values stay in the first-level cache.
_KEYS = 64
# The addresses of a query's rows, the keys that it sees, and room for two floats.
_QUERY = columns("query", "mask", "out", "first", "last", "peak", "total")
_QUERIES_BYTES, _WEIGHTS_BYTES = MOST_BLOCK_QUERIES * _QUERY.itemsize, _KEYS * 8


def attention(dtype: str) -> Callable[[int, int, int], int]:
    size, visible, attend = np.dtype(dtype).itemsize, visible_keys(dtype), _attend(dtype)

    def kernel(block: int, begin: int, end: int) -> int:
        args, table = row(ATTENTION, block, 0), stack_bytes(_QUERIES_BYTES)
        sharing, out_bytes = sharing_heads(block), args.value_depth * size
        rows = sharing * args.query_count
        per_keys = (rows + MOST_BLOCK_QUERIES - 1) // MOST_BLOCK_QUERIES
        for index in range(begin, end):
            top, head = index % per_keys * MOST_BLOCK_QUERIES, index // per_keys * sharing
            count, first, last = min(MOST_BLOCK_QUERIES, rows - top), args.key_count, 0
            keys = values = 0
            for number in range(count):
                own, (more, query) = (
                    row(_QUERY, table, number),
                    divmod(top + number, args.query_count),
                )
                keys, values, own.query, own.mask, own.out = matrices_of(block, head + more, query)
                own.first, own.last = visible(own.mask, 0, args.mask_across, 1, args.key_count)
                first, last = min(first, own.first), max(last, own.last)
                simd.write(simd.start(dtype, "maximum", 1), field(own, "peak"))
                own.total = 0
                clear_bytes(own.out, out_bytes)
            for key in range(first, last, _KEYS):
                # The queries share the fetching of the next batch.
                ahead, stop = key + _KEYS, min(key + 2 * _KEYS, last)
                share = (_KEYS + count - 1) // count
                for number in range(count):
                    own = row(_QUERY, table, number)
                    start, batch = (
                        max(key, own.first),
                        min(key + _KEYS, own.last) - max(key, own.first),
                    )
                    if batch > 0:
                        fetched = ahead + number * share
                        attend(
                            args,
                            own,
                            keys,
                            values,
                            start,
                            batch,
                            fetched,
                            min(fetched + share, stop),
                        )
            for number in range(count):
                own = row(_QUERY, table, number)
                total = simd.read(dtype, 1, field(own, "total"))
                is_sound = simd.word(simd.less(simd.start(dtype, "add", 1), total))
                for at in range(own.out, own.out + out_bytes, LANES * size):
                    simd.write(simd.divide(simd.read(dtype, LANES, at), total), at)
                if args.zeroes_nan and not is_sound:
                    clear_bytes(own.out, out_bytes)
        return 0

    return kernel


def _attend(dtype: str) -> Any:
    size = np.dtype(dtype).itemsize
    step = LANES * size

    @njit
    def attend(
        args: Any, own: Any, keys: int, values: int, first: int, count: int, ahead: int, stop: int
    ) -> None:
        """Adds `count` keys to a query's sums, and fetches those from `ahead` to `stop`."""
        weights, lowest, zero = (
            stack_bytes(_WEIGHTS_BYTES),
            simd.neutral(dtype, "maximum"),
            simd.filled(dtype, 0),
        )
        earlier = peak = simd.broadcast(dtype, field(own, "peak"))
        key_bytes, value_bytes, down = args.depth * size, args.value_depth * size, args.values_down
        share, fetched = (stop - ahead) * LANES // count + 1, ahead
        for key in range(0, count, LANES):
            for line in range(fetched, min(fetched + share, stop)):
                _fetch(keys + line * args.keys_across, key_bytes)
            fetched += share
            at, left = first + key, count - key
            dots = _dots(
                dtype, own.query, keys + at * args.keys_across, args.keys_across, left, key_bytes
            )
            bias = simd.load(dtype, own.mask + at * args.mask_across, args.mask_across, left)
            scores = simd.blend(
                left, simd.multiply_add(dots, simd.broadcast(dtype, args.scale), bias), lowest
            )
            simd.write(scores, weights + key * size)
            peak = simd.at_least(peak, scores)
        peak = simd.across("at_least", peak)
        simd.store(peak, field(own, "peak"), size, 1)
        # A query whose keys are all masked so far may still meet one that is not.
        peak, total = simd.where(simd.equal(peak, lowest), zero, peak), zero
        for at in range(weights, weights + count * size, step):
            weight = simd.exp_of_nonpositive(simd.subtract(simd.read(dtype, LANES, at), peak))
            simd.write(weight, at)
            total = simd.add(total, weight)
        decay = simd.exp_of_nonpositive(simd.subtract(earlier, peak))
        total = simd.multiply_add(
            simd.read(dtype, 1, field(own, "total")), decay, simd.across("add", total)
        )
        simd.store(total, field(own, "total"), size, 1)

        values, wide = values + first * down, value_bytes - value_bytes % (4 * step)
        for at in range(0, wide, 4 * step):
            _add_values(
                dtype,
                4,
                decay,
                own.out + at,
                weights,
                values + at,
                down,
                count,
                (ahead - first) * down,
                stop - ahead,
            )
        for at in range(wide, value_bytes, step):
            _add_values(
                dtype,
                1,
                decay,
                own.out + at,
                weights,
                values + at,
                down,
                count,
                (ahead - first) * down,
                stop - ahead,
            )

    return attend


@njit
def _fetch(address: int, size: int) -> None:
    for offset in range(0, size, LINE_BYTES):
        prefetch(address + offset)


def _read(builder: ir.IRBuilder, dtype: str, lanes: int, address: Word, offset: Word) -> Lanes:
    vector = simd.read.direct(builder, dtype, lanes, builder.add(address, offset))
    return Lanes(builder, simd.widened.direct(builder, vector, LANES).value, np.dtype(dtype))


@primitive(lambda dtype, *_: simd.Vector(dtype))
def _dots(
    builder: ir.IRBuilder, dtype: str, query: Word, keys: Word, down: Word, count: Word, size: Word
) -> ir.Value:
    """The products of a query with a key for each lane. Lanes past `count` repeat the last."""
    zero, starts = Lanes.constant(builder, 0, np.dtype(dtype), LANES), [keys]
    for lane in range(1, LANES):
        is_there = builder.icmp_signed(">", count, I64(lane))
        starts.append(builder.add(starts[-1], builder.select(is_there, down, I64(0))))
    slots = [cgutils.alloca_once_value(builder, zero.value) for _ in starts]
    step = I64(LANES * zero.dtype.itemsize)
    with cgutils.for_range_slice(builder, I64(0), size, step) as (offset, _):
        part = _read(builder, dtype, LANES, query, offset)
        for start, slot in zip(starts, slots, strict=True):
            total = zero.with_value(builder.load(slot))
            builder.store(
                part.times_plus(_read(builder, dtype, LANES, start, offset), total).value, slot
            )
    # Each round adds neighbouring lanes, and so puts the sums of two vectors in one.
    sums = [builder.load(slot) for slot in slots]
    while len(sums) > 1:
        sums = [
            builder.fadd(*(shuffle(builder, a, b, [*range(odd, 2 * LANES, 2)]) for odd in (0, 1)))
            for a, b in zip(sums[::2], sums[1::2], strict=True)
        ]
    return sums[0]


@primitive(types.void)
def _add_values(
    builder: ir.IRBuilder,
    dtype: str,
    vectors: int,
    decay: Typed,
    out: Word,
    weights: Word,
    values: Word,
    down: Word,
    count: Word,
    lead: Word,
    fetched: Word,
) -> None:
    """Adds weighted rows to the decayed sums. The first `fetched` fetch what is `lead` bytes on."""
    zero, size = Lanes.constant(builder, 0, np.dtype(dtype), LANES), np.dtype(dtype).itemsize
    offsets = [I64(vector * LANES * size) for vector in range(vectors)]
    slots = [cgutils.alloca_once_value(builder, zero.value) for _ in offsets]
    with cgutils.for_range(builder, count) as loop:
        weight = _read(builder, dtype, 1, weights, builder.mul(loop.index, I64(size)))
        line = builder.add(values, builder.mul(loop.index, down))
        with builder.if_then(builder.icmp_signed("<", loop.index, fetched)):
            for offset in range(0, vectors * LANES * size, LINE_BYTES):
                prefetch.direct(builder, builder.add(builder.add(line, lead), I64(offset)))
        for offset, slot in zip(offsets, slots, strict=True):
            total = zero.with_value(builder.load(slot))
            builder.store(
                weight.times_plus(_read(builder, dtype, LANES, line, offset), total).value, slot
            )
    for offset, slot in zip(offsets, slots, strict=True):
        earlier = _read(builder, dtype, LANES, out, offset)
        total = earlier.times_plus(
            zero.with_value(decay.value), zero.with_value(builder.load(slot))
        )
        simd.write.direct(builder, Typed(decay.type, total.value), builder.add(out, offset))
