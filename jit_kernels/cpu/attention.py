"""Attention, a block of queries at a time.

The queries lie along the lanes, so the scores are held transposed. The softmax then needs no sums
across lanes, and keys and values are read where they are, at any strides. Keys come in batches,
and a running peak and total rescale what is already summed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..compiler import simd
from ..compiler.compiling import njit
from ..compiler.intrinsics import row, stack_bytes
from ..compiler.simd import LANES
from ..layouts.arguments import ATTENTION, ATTENTION_AXIS, QUERY_VECTORS
from .tiles import TILE_ROWS, VECTOR_BYTES, matrix_copy, tile_product

# Every scratch matrix has rows of this many bytes, one element per query.
_ROW = QUERY_VECTORS * VECTOR_BYTES
# Both are multiples of the tile's rows. The scores of one batch of keys fit the first-level cache.
_KEYS, _DEPTH = 128, 256
_SCORES_BYTES, _DEPTH_BYTES = _KEYS * _ROW, _DEPTH * _ROW
_AXES = ATTENTION.itemsize


def attention(dtype: str) -> Callable[[int, int, int], int]:
    size = np.dtype(dtype).itemsize
    width, step = _ROW // size, LANES * size
    product, copy = tile_product(dtype, TILE_ROWS, QUERY_VECTORS), matrix_copy(dtype)
    weigh = _weights(dtype)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(ATTENTION, block, 0)
        scores, masks = stack_bytes(_SCORES_BYTES), stack_bytes(_SCORES_BYTES)
        held, sums = stack_bytes(_DEPTH_BYTES), stack_bytes(_DEPTH_BYTES)
        peaks, totals = stack_bytes(_ROW), stack_bytes(_ROW)
        per_matrix = (args.query_count + width - 1) // width
        for index in range(begin, end):
            first, rest = index % per_matrix * width, index // per_matrix
            count = min(width, args.query_count - first)
            queries, keys, values = args.queries + first * args.queries_down, args.keys, args.values
            mask, out = args.mask + first * args.mask_down, args.out + first * args.out_down
            for position in range(args.batch_rank - 1, -1, -1):
                axis = row(ATTENTION_AXIS, block + _AXES, position)
                rest, at = rest // axis.size, rest % axis.size
                queries, keys, values = (
                    queries + at * axis.queries,
                    keys + at * axis.keys,
                    values + at * axis.values,
                )
                mask, out = mask + at * axis.mask, out + at * axis.out

            for feature in range(0, args.value_depth, _DEPTH):
                features = min(_DEPTH, args.value_depth - feature)
                for key in range(0, max(args.key_count, 1), _KEYS):
                    batch = min(_KEYS, args.key_count - key)
                    for start in range(0, max(args.depth, 1), _DEPTH):
                        depth = min(_DEPTH, args.depth - start)
                        if key == 0 or args.depth > _DEPTH:
                            source = queries + start * args.queries_across
                            copy(
                                held,
                                _ROW,
                                width,
                                source,
                                args.queries_across,
                                args.queries_down,
                                depth,
                                count,
                            )
                        down, across = args.keys_across, args.keys_down
                        for top in range(0, batch, TILE_ROWS):
                            source = keys + (key + top) * down + start * across
                            product(
                                scores + top * _ROW,
                                _ROW,
                                source,
                                down,
                                across,
                                batch - top,
                                held,
                                _ROW,
                                depth,
                                start > 0,
                                held,
                                0,
                            )
                    # A mask that all queries share is read where it lies.
                    biases, per_key = mask + key * args.mask_across, args.mask_across
                    if args.mask_down:
                        copy(masks, _ROW, width, biases, per_key, args.mask_down, batch, count)
                        biases, per_key = masks, _ROW
                    for lane in range(0, count * size, step):
                        weigh(
                            args,
                            scores + lane,
                            biases + (lane if args.mask_down else 0),
                            per_key,
                            batch,
                            peaks + lane,
                            totals + lane,
                            sums + lane,
                            features if key else 0,
                        )
                    down, across = args.values_across, args.values_down
                    for top in range(0, features, TILE_ROWS):
                        source = values + (feature + top) * down + key * across
                        product(
                            sums + top * _ROW,
                            _ROW,
                            source,
                            down,
                            across,
                            features - top,
                            scores,
                            _ROW,
                            batch,
                            key > 0,
                            held,
                            0,
                        )
                if args.key_count:
                    for lane in range(0, count * size, step):
                        scale = simd.divide(
                            simd.filled(dtype, 1), simd.load(dtype, totals + lane, size, LANES)
                        )
                        for address in range(sums + lane, sums + features * _ROW, _ROW):
                            simd.store(
                                simd.multiply(simd.load(dtype, address, size, LANES), scale),
                                address,
                                size,
                                LANES,
                            )
                copy(
                    out + feature * size, args.out_down, features, sums, size, _ROW, count, features
                )
        return 0

    return kernel


def _weights(dtype: str) -> Any:
    size = np.dtype(dtype).itemsize

    @njit
    def weigh(
        args: Any,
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
        earlier = simd.load(dtype, peaks, size, LANES) if summed else lowest
        peak = earlier
        per_query = size if args.mask_down else 0
        for key in range(keys):
            address = scores + key * _ROW
            bias = simd.load(dtype, masks + key * per_key, per_query, LANES)
            score = simd.multiply_add(simd.load(dtype, address, size, LANES), scale, bias)
            simd.store(score, address, size, LANES)
            peak = simd.at_least(peak, score)
        simd.store(peak, peaks, size, LANES)
        # A query whose keys are all masked so far may still meet one that is not.
        peak = simd.where(simd.equal(peak, lowest), zero, peak)
        total = zero
        for address in range(scores, scores + keys * _ROW, _ROW):
            weight = simd.exp_of_nonpositive(
                simd.subtract(simd.load(dtype, address, size, LANES), peak)
            )
            simd.store(weight, address, size, LANES)
            total = simd.add(total, weight)
        if summed:
            decay = simd.exp_of_nonpositive(simd.subtract(earlier, peak))
            total = simd.multiply_add(simd.load(dtype, totals, size, LANES), decay, total)
            for address in range(sums, sums + summed * _ROW, _ROW):
                simd.store(
                    simd.multiply(simd.load(dtype, address, size, LANES), decay),
                    address,
                    size,
                    LANES,
                )
        simd.store(total, totals, size, LANES)

    return weigh
