"""Finds the keys that an attention mask hides, so that kernels can skip them, and applies it."""

from __future__ import annotations

import functools

import numpy as np

from ...compiler import simd
from ...compiler.aliases import Compiled, Record, SimdVector
from ...compiler.compiling import njit
from ...compiler.simd import LANES

# A bias below -2**_HIDING_BITS hides its key: beside a visible key, its weight is exactly 0.
_HIDING_BITS = 100


@functools.cache
def biased_scores(dtype: str) -> Compiled:
    @njit
    def scores(
        args: Record, products: SimdVector, scale: SimdVector, bias: SimdVector
    ) -> SimdVector:
        total, root = (
            simd.multiply_add(products, scale, bias),
            simd.filled(dtype, 1 << _HIDING_BITS // 2),
        )
        if args.mask_replaces:
            return simd.where(
                simd.less(bias, simd.negative(simd.multiply(root, root))), bias, total
            )
        return total

    return scores


@functools.cache
def visible_keys(dtype: str) -> Compiled:
    """Returns a compiled function that finds the range of keys which some queries can see.

    The range is all keys if the mask is strided, or hides every key from one of the queries.
    """
    size = np.dtype(dtype).itemsize

    @njit
    def hides(mask: int, across: int, count: int) -> bool:
        root = simd.filled(dtype, 1 << _HIDING_BITS // 2)
        limit = simd.negative(simd.multiply(root, root))
        biases = simd.blend(count, simd.load(dtype, mask, across, count), limit)
        return simd.word(simd.joined("logical_and", simd.less_equal(biases, limit))) != 0

    @njit
    def visible(mask: int, down: int, across: int, queries: int, keys: int) -> tuple[int, int]:
        first, last = keys, 0
        if across != size:
            return 0, keys
        for query in range(queries if down else 1):
            line, start, stop = mask + query * down, 0, keys
            while start < keys and hides(line + start * size, across, keys - start):
                start += LANES
            if start >= keys:
                return 0, keys
            while stop > max(last, start + LANES) and hides(
                line + (stop - LANES) * size, across, LANES
            ):
                stop -= LANES
            # The end is exact, since the rows behind it may be unused room that holds anything.
            while stop > last and hides(line + (stop - 1) * size, across, 1):
                stop -= 1
            first, last = min(first, start), max(last, stop)
        return first, last

    return visible
