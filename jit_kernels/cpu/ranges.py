"""Many byte ranges at once: checking them, and copying them on the host."""

from __future__ import annotations

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ...base.abi import WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import clear_bytes, move_bytes, row, stack_bytes, words
from ..layouts.arguments import RANGES, TILE_BYTES, RangeFault

_DIGIT_BITS = 11
_COUNT_BYTES = WORD << _DIGIT_BITS
_ONES = np.uint64(2**64 - 1)


@njit
def _sorted_by(keys_at: int, order_at: int, spare_at: int, count: int) -> int:
    """Radix-sorts the indices at `order_at` by key, and returns the address of the result.

    It sorts only on the bits in which the keys differ.
    """
    keys, counts, differing = words(keys_at), words(stack_bytes(_COUNT_BYTES)), 0
    for position in range(count):
        differing |= keys[words(order_at)[position]] ^ keys[words(order_at)[0]]
    if not differing:
        return order_at
    low, high = trailing_zeros(differing), 64 - leading_zeros(differing)
    # All digits have one width: with a short last digit, each increment of a count would wait for
    # the one before.
    passes = (high - low + _DIGIT_BITS - 1) // _DIGIT_BITS
    bits = (high - low + passes - 1) // passes
    mask = (1 << bits) - 1
    for number in range(passes):
        order, spare, shift = words(order_at), words(spare_at), low + number * bits
        for digit in range(mask + 1):
            counts[digit] = 0
        for position in range(count):
            counts[keys[order[position]] >> shift & mask] += 1
        start = 0
        for digit in range(mask + 1):
            start, counts[digit] = start + counts[digit], start
        for position in range(count):
            digit = keys[order[position]] >> shift & mask
            spare[counts[digit]] = order[position]
            counts[digit] += 1
        order_at, spare_at = spare_at, order_at
    return order_at


@njit
def _are_apart(args: Record, unit: int) -> bool:
    """Returns True if a bitmap proves that no target ranges overlap, which saves sorting them.

    The bitmap has a bit for each `1 << unit` bytes, and is used only if it fits the scratch memory.
    """
    targets, sizes, taken = words(args.targets), words(args.sizes), words(args.scratch)
    length, count, clashes = (args.target_size >> unit >> 6) + 1, args.count, 0
    if length > 2 * count:
        return False
    clear_bytes(args.scratch, length * WORD)
    for index in range(count):
        first, left = targets[index] >> unit, sizes[index] >> unit
        while left:
            run = min(left, 64 - (first & 63))
            bits = np.int64(_ONES >> np.uint64(64 - run)) << (first & 63)
            clashes |= taken[first >> 6] & bits
            taken[first >> 6] |= bits
            first, left = first + run, left - run
        if clashes:
            return False
    return True


def check(block: int, begin: int, end: int) -> int:
    """Validates the ranges, and numbers their tiles.

    Returns a `RangeFault`, and leaves the indices of the offending ranges in the block.
    """
    args = row(RANGES, block, 0)
    targets, sources, sizes = words(args.targets), words(args.sources), words(args.sizes)
    first_tiles, count = words(args.first_tiles), args.count
    target_size, source_size, tiles, bits = args.target_size, args.source_size, 0, 1 << 62
    for index in range(count):
        size, target = sizes[index], targets[index]
        # One of them is negative if the range is outside.
        in_target = size | target | (target_size - size) | (target_size - size - target)
        in_source = sources[index] | (source_size - size) | (source_size - size - sources[index])
        if in_target | in_source < 0:
            args.culprit = index
            return RangeFault.TARGET.value if in_target < 0 else RangeFault.SOURCE.value
        first_tiles[index] = tiles
        tiles, bits = tiles + (size + TILE_BYTES - 1) // TILE_BYTES, bits | size | target
    args.tiles = tiles
    if not args.shares_memory and _are_apart(args, trailing_zeros(bits)):
        return RangeFault.NONE.value

    filled = 0
    for index in range(count):
        words(args.scratch)[filled] = index
        filled += sizes[index] != 0
    order = words(_sorted_by(args.targets, args.scratch, args.scratch + args.count * WORD, filled))
    for position in range(1, filled):
        args.culprit, args.other = order[position - 1], order[position]
        if targets[args.culprit] + sizes[args.culprit] > targets[args.other]:
            return RangeFault.OVERLAP.value
    shift = args.source - args.target
    if not (args.shares_memory and filled):
        return RangeFault.NONE.value
    for index in range(args.count):
        # The last destination that starts before this source ends.
        low, high, start = 0, filled, sources[index] + shift
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (middle + 1, high)
                if targets[order[middle]] < start + sizes[index]
                else (low, middle)
            )
        if low and sizes[index] and targets[order[low - 1]] + sizes[order[low - 1]] > start:
            args.culprit, args.other = index, order[low - 1]
            return RangeFault.READS_WRITTEN.value
    return RangeFault.NONE.value


def copy(block: int, begin: int, end: int) -> int:
    args = row(RANGES, block, 0)
    targets, sources, sizes = words(args.targets), words(args.sources), words(args.sizes)
    target, source, count = args.target, args.source, args.count
    for index in range(count):
        move_bytes(target + targets[index], source + sources[index], sizes[index])
    return 0
