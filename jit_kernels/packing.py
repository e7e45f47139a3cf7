"""Packs buffers with known lifetimes into one arena. It knows nothing of graphs."""

from __future__ import annotations

from ..abi import BUFFER, WORD
from .compiling import njit
from .memory import row, words


@njit
def pack_offsets(buffers: int, sizes_at: int, count: int, offsets_at: int, scratch: int) -> int:
    """Gives each buffer, largest first, the lowest offset that is free throughout its life.

    Offsets are sums of sizes, and so share their alignment.
    `scratch` has room for `2 * count` words. Empty buffers are left alone. Returns the
    size of the arena.
    """
    sizes, offsets = words(sizes_at), words(offsets_at)
    by_size, by_offset = words(scratch), words(scratch + count * WORD)

    used = 0
    for buffer in range(count):
        if sizes[buffer] > 0:
            place = used
            while place > 0 and sizes[by_size[place - 1]] < sizes[buffer]:
                by_size[place] = by_size[place - 1]
                place -= 1
            by_size[place] = buffer
            used += 1

    total = 0
    for placed in range(used):
        buffer = by_size[placed]
        life, size = row(BUFFER, buffers, buffer), sizes[buffer]
        offset = 0
        for position in range(placed):
            other = by_offset[position]
            if offsets[other] >= offset + size:
                break
            other_life = row(BUFFER, buffers, other)
            end = offsets[other] + sizes[other]
            if other_life.start < life.end and life.start < other_life.end and end > offset:
                offset = end
        offsets[buffer] = offset
        if offset + size > total:
            total = offset + size
        place = placed
        while place > 0 and offsets[by_offset[place - 1]] > offset:
            by_offset[place] = by_offset[place - 1]
            place -= 1
        by_offset[place] = buffer
    return total
