"""Attention for a few queries, as in decoding.

The keys lie along the lanes of the scores. All queries that share a batch of keys and values take
it in turn, so that it comes from memory once. Rows are dense, and whole vectors long.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ....base.abi import columns
from ...compiler import simd
from ...compiler.aliases import Compiled, Kernel, Record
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
from ...compiler.lanes import SimdValue, shuffle
from ...compiler.narrow import held_as
from ...compiler.simd import LANES
from ...layouts.arguments import ATTENTION, MOST_BLOCK_QUERIES
from .masks import biased_scores, visible_keys
from .operands import matrices_of, sharing_heads

# The keys in a batch: few enough that they and their values stay in L1.
_KEYS = 64
# The addresses of a query's rows, the keys that it sees, and room for two floats.
_QUERY = columns("query", "mask", "out", "first", "last", "peak", "total")
_QUERIES_BYTES, _WEIGHTS_BYTES = MOST_BLOCK_QUERIES * _QUERY.itemsize, _KEYS * 8


def attention(dtype: str, stored: str) -> Kernel:
    """Returns the attention kernel for few queries, for keys and values of dtype `stored`."""
    size, visible, attend = np.dtype(dtype).itemsize, visible_keys(dtype), _attend(dtype, stored)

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
                # The queries share the prefetching of the next batch.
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


def _attend(dtype: str, stored: str) -> Compiled:
    size, stored_size = np.dtype(dtype).itemsize, np.dtype(stored).itemsize
    biased = biased_scores(dtype)
    step = LANES * size

    @njit
    def attend(
        args: Record,
        own: Record,
        keys: int,
        values: int,
        first: int,
        count: int,
        ahead: int,
        stop: int,
    ) -> None:
        """Adds `count` keys to one query's result, and prefetches keys `ahead` to `stop`."""
        weights, lowest, zero = (
            stack_bytes(_WEIGHTS_BYTES),
            simd.neutral(dtype, "maximum"),
            simd.filled(dtype, 0),
        )
        earlier = peak = simd.broadcast(dtype, field(own, "peak"))
        depth, features, down = args.depth, args.value_depth, args.values_down
        share, fetched = (stop - ahead) * LANES // count + 1, ahead
        for key in range(0, count, LANES):
            for line in range(fetched, min(fetched + share, stop)):
                _fetch(keys + line * args.keys_across, depth * stored_size)
            fetched += share
            at, left = first + key, count - key
            start = keys + at * args.keys_across
            dots = _dots(dtype, stored, own.query, start, args.keys_across, left, depth)
            bias = simd.load(dtype, own.mask + at * args.mask_across, args.mask_across, left)
            scores = simd.blend(
                left, biased(args, dots, simd.broadcast(dtype, args.scale), bias), lowest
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

        values, wide = values + first * down, features - features % (4 * LANES)
        lead, more = (ahead - first) * down, stop - ahead
        for at in range(0, wide, 4 * LANES):
            out, source = own.out + at * size, values + at * stored_size
            _add_values(dtype, stored, 4, decay, out, weights, source, down, count, lead, more)
        for at in range(wide, features, LANES):
            out, source = own.out + at * size, values + at * stored_size
            _add_values(dtype, stored, 1, decay, out, weights, source, down, count, lead, more)

    return attend


@njit
def _fetch(address: int, size: int) -> None:
    for offset in range(0, size, LINE_BYTES):
        prefetch(address + offset)


def _read(builder: ir.IRBuilder, dtype: str, lanes: int, array: Word, index: Word) -> SimdValue:
    address = builder.add(array, builder.mul(index, I64(np.dtype(dtype).itemsize)))
    vector = simd.widened.direct(builder, simd.read.direct(builder, dtype, lanes, address), LANES)
    return SimdValue(builder, vector.value, held_as(np.dtype(dtype)))


@primitive(lambda dtype, *_: simd.Vector(dtype))
def _dots(
    builder: ir.IRBuilder,
    dtype: str,
    stored: str,
    query: Word,
    keys: Word,
    down: Word,
    count: Word,
    depth: Word,
) -> ir.Value:
    """Returns a query's dot product with one key in each lane. Lanes past `count` repeat a key."""
    zero, starts = SimdValue.constant(builder, 0, np.dtype(dtype), LANES), [keys]
    for lane in range(1, LANES):
        is_there = builder.icmp_signed(">", count, I64(lane))
        starts.append(builder.add(starts[-1], builder.select(is_there, down, I64(0))))
    slots = [cgutils.alloca_once_value(builder, zero.value) for _ in starts]
    with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (index, _):
        part = _read(builder, dtype, LANES, query, index)
        for start, slot in zip(starts, slots, strict=True):
            total = zero.with_value(builder.load(slot))
            builder.store(
                part.times_plus(_read(builder, stored, LANES, start, index), total).value, slot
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
    stored: str,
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
    """Scales the result at `out` by `decay`, and adds `count` weighted rows of values.

    The first `fetched` rows each prefetch what lies `lead` bytes further on.
    """
    zero, size = SimdValue.constant(builder, 0, np.dtype(dtype), LANES), np.dtype(dtype).itemsize
    indices = range(0, vectors * LANES, LANES)
    slots = [cgutils.alloca_once_value(builder, zero.value) for _ in indices]
    with cgutils.for_range(builder, count) as loop:
        weight = _read(builder, dtype, 1, weights, loop.index)
        line = builder.add(values, builder.mul(loop.index, down))
        with builder.if_then(builder.icmp_signed("<", loop.index, fetched)):
            for offset in range(0, indices.stop * np.dtype(stored).itemsize, LINE_BYTES):
                prefetch.direct(builder, builder.add(builder.add(line, lead), I64(offset)))
        for index, slot in zip(indices, slots, strict=True):
            part = _read(builder, stored, LANES, line, I64(index))
            builder.store(weight.times_plus(part, zero.with_value(builder.load(slot))).value, slot)
    for index, slot in zip(indices, slots, strict=True):
        earlier = _read(builder, dtype, LANES, out, I64(index))
        total = earlier.times_plus(
            zero.with_value(decay.value), zero.with_value(builder.load(slot))
        )
        target = builder.add(out, I64(index * size))
        simd.write.direct(builder, Typed(decay.type, total.value), target)
