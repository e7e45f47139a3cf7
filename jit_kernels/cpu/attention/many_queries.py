"""Attention, a block of queries at a time.

The queries lie along the lanes, so the scores are held transposed. The softmax then needs no sums
across lanes, and keys and values are read where they are, at any strides.
"""

from __future__ import annotations

import numpy as np

from ...compiler import simd
from ...compiler.aliases import Compiled, Kernel, Record
from ...compiler.compiling import njit
from ...compiler.intrinsics import row, stack_bytes
from ...compiler.simd import LANES
from ...layouts.arguments import ATTENTION, QUERY_VECTORS
from ..tiles import TILE_ROWS, VECTOR_BYTES, matrix_copy, tile_product
from .masks import biased_scores, visible_keys
from .operands import matrices_of

# Every scratch matrix has rows of this many bytes, one element per query.
_ROW = QUERY_VECTORS * VECTOR_BYTES
# Both are multiples of the tile's rows. The scores of one batch of keys fit the first-level cache.
_KEYS, _DEPTH = 128, 256
_SCORES_BYTES, _DEPTH_BYTES = _KEYS * _ROW, _DEPTH * _ROW


def attention(dtype: str, stored: str) -> Kernel:
    """Returns the attention kernel for many queries, for keys and values of dtype `stored`.

    If that is narrower than `dtype`, they are widened a batch at a time.
    """
    size = np.dtype(dtype).itemsize
    width, step, copy = _ROW // size, LANES * size, matrix_copy(dtype)
    multiply, visible = _products(dtype), visible_keys(dtype)
    weigh, normalise = _weights(dtype), _normalisation(dtype)
    readable = _as_they_are if stored == dtype else _widening(dtype, stored)
    wide_bytes = size if stored == dtype else _KEYS * _DEPTH * size

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(ATTENTION, block, 0)
        scores, masks = stack_bytes(_SCORES_BYTES), stack_bytes(_SCORES_BYTES)
        held, sums = stack_bytes(_DEPTH_BYTES), stack_bytes(_DEPTH_BYTES)
        peaks, totals, wide = stack_bytes(_ROW), stack_bytes(_ROW), stack_bytes(wide_bytes)
        per_matrix = (args.query_count + width - 1) // width
        for index in range(begin, end):
            top = index % per_matrix * width
            count = min(width, args.query_count - top)
            keys, values, queries, mask, out = matrices_of(block, index // per_matrix, top)
            first, last = visible(mask, args.mask_down, args.mask_across, count, args.key_count)
            for feature in range(0, args.value_depth, _DEPTH):
                features = min(_DEPTH, args.value_depth - feature)
                for key in range(first, max(last, 1), _KEYS):
                    batch, is_later = min(_KEYS, last - key), key > first
                    for start in range(0, max(args.depth, 1), _DEPTH):
                        depth = min(_DEPTH, args.depth - start)
                        if not is_later or args.depth > _DEPTH:
                            down, across = args.queries_across, args.queries_down
                            copy(
                                held,
                                _ROW,
                                width,
                                queries + start * down,
                                down,
                                across,
                                depth,
                                count,
                            )
                        down, across = args.keys_across, args.keys_down
                        source = keys + key * down + start * across
                        source, down, across = readable(wide, source, down, across, batch, depth)
                        multiply(scores, source, down, across, batch, held, depth, start > 0)
                    # A mask that all queries share is read where it lies.
                    biases, per_key = mask + key * args.mask_across, args.mask_across
                    if args.mask_down:
                        copy(masks, _ROW, width, biases, per_key, args.mask_down, batch, count)
                        biases, per_key = masks, _ROW
                    for lane in range(0, count * size, step):
                        own = biases + (lane if args.mask_down else 0)
                        running = peaks + lane, totals + lane, sums + lane
                        weigh(
                            args, scores + lane, own, per_key, batch, *running, features * is_later
                        )
                    down, across = args.values_across, args.values_down
                    source = values + feature * down + key * across
                    source, across, down = readable(wide, source, across, down, batch, features)
                    multiply(sums, source, down, across, features, scores, batch, is_later)
                for lane in range(0, count * size if args.key_count else 0, step):
                    normalise(sums + lane, features, totals + lane, args.zeroes_nan)
                copy(
                    out + feature * size, args.out_down, features, sums, size, _ROW, count, features
                )
        return 0

    return kernel


@njit
def _as_they_are(
    wide: int, matrix: int, down: int, across: int, rows: int, columns: int
) -> tuple[int, int, int]:
    return matrix, down, across


def _widening(dtype: str, stored: str) -> Compiled:
    size = np.dtype(dtype).itemsize

    @njit
    def widen(
        wide: int, matrix: int, down: int, across: int, rows: int, columns: int
    ) -> tuple[int, int, int]:
        """Copies a matrix to `wide`. Returns that address, and the copy's strides."""
        pitch = (columns + LANES - 1) // LANES * LANES * size
        for line in range(rows):
            for column in range(0, columns, LANES):
                source = matrix + line * down + column * across
                part = simd.gather(stored, source, across, columns - column)
                simd.write(simd.cast(dtype, part), wide + line * pitch + column * size)
        return wide, pitch, size

    return widen


def _products(dtype: str) -> Compiled:
    product = tile_product(dtype, TILE_ROWS, QUERY_VECTORS)

    @njit
    def multiply(
        out: int, a: int, down: int, across: int, rows: int, b: int, depth: int, adds: bool
    ) -> None:
        """Multiplies the strided matrix `a` by the scratch matrix `b`."""
        for top in range(0, rows, TILE_ROWS):
            tile, source = out + top * _ROW, a + top * down
            product(tile, _ROW, source, down, across, rows - top, b, _ROW, depth, adds, b, 0)

    return multiply


def _normalisation(dtype: str) -> Compiled:
    @njit
    def normalise(sums: int, count: int, totals: int, zeroes_nan: int) -> None:
        total, zero = simd.read(dtype, LANES, totals), simd.filled(dtype, 0)
        scale, is_sound = simd.divide(simd.filled(dtype, 1), total), simd.less(zero, total)
        for address in range(sums, sums + count * _ROW, _ROW):
            mean = simd.multiply(simd.read(dtype, LANES, address), scale)
            simd.write(simd.where(is_sound, mean, zero) if zeroes_nan else mean, address)

    return normalise


def _weights(dtype: str) -> Compiled:
    size, biased = np.dtype(dtype).itemsize, biased_scores(dtype)

    @njit
    def weigh(
        args: Record,
        scores: int,
        masks: int,
        per_key: int,
        keys: int,
        peaks: int,
        totals: int,
        sums: int,
        summed: int,
    ) -> None:
        """Turns one vector of queries' scores into weights, and rescales `summed` earlier sums."""
        scale, zero = simd.broadcast(dtype, args.scale), simd.filled(dtype, 0)
        lowest = simd.neutral(dtype, "maximum")
        earlier = simd.read(dtype, LANES, peaks) if summed else lowest
        peak = earlier
        per_query = size if args.mask_down else 0
        for key in range(keys):
            address = scores + key * _ROW
            bias = simd.load(dtype, masks + key * per_key, per_query, LANES)
            score = biased(args, simd.read(dtype, LANES, address), scale, bias)
            simd.write(score, address)
            peak = simd.at_least(peak, score)
        simd.write(peak, peaks)
        # A query whose keys are all masked so far may still meet one that is not.
        peak = simd.where(simd.equal(peak, lowest), zero, peak)
        total = zero
        for address in range(scores, scores + keys * _ROW, _ROW):
            weight = simd.exp_of_nonpositive(simd.subtract(simd.read(dtype, LANES, address), peak))
            simd.write(weight, address)
            total = simd.add(total, weight)
        if summed:
            decay = simd.exp_of_nonpositive(simd.subtract(earlier, peak))
            total = simd.multiply_add(simd.read(dtype, LANES, totals), decay, total)
            for address in range(sums, sums + summed * _ROW, _ROW):
                simd.write(simd.multiply(simd.read(dtype, LANES, address), decay), address)
        simd.write(total, totals)

    return weigh
