"""Bodies of the CUDA kernels for matrix products and attention.

A block of `side` by `side` threads sums a tile, through slabs in shared memory. Each thread has
every `side`-th row and column of it in registers.
"""

from __future__ import annotations

import math

import numpy as np

from ..compiler.aliases import Compiled, DeviceJit, GpuPrimitives, LocalArray, Record
from ..compiler.narrow import held_as
from ..layouts.gpu import ATTENTION_MATRICES, MICRO_TILE
from .cooperative import reducer
from .memcpy import Body

# How much of the inner axis a slab holds.
_MOST_SLAB = 16
# The words of each batch axis.
_MATMUL_AXIS, _ATTENTION_AXIS = 3, 1 + len(ATTENTION_MATRICES)


def _slab_depth(side: int) -> int:
    return min(_MOST_SLAB, side * MICRO_TILE)


def _filler(simd: GpuPrimitives, device: DeviceJit, dtype: str, side: int, micro: int) -> Compiled:
    width, slab_depth, size = side * micro, _slab_depth(side), np.dtype(dtype).itemsize

    @device
    def fill(
        slab: LocalArray, lane: int, address: int, count: int, stride: int, depth: int, step: int
    ) -> None:
        """Fills a slab in shared memory by coalesced loads, with zeros past `count` and `depth`."""
        for item in range(lane, slab_depth * width, side * side):
            k, column = item // width, item % width
            if step == size:
                k, column = item % slab_depth, item // slab_depth
            value = simd.cast(dtype, 0)
            if column < count and k < depth:
                value = simd.load(dtype, address + column * stride + k * step)
            slab[k, column] = value

    return fill


def _accumulator(
    simd: GpuPrimitives, device: DeviceJit, side: int, down: int, across: int
) -> Compiled:
    slab_depth = _slab_depth(side)

    @device
    def accumulate(
        sums: LocalArray, left: LocalArray, first: int, right: LocalArray, y: int, x: int
    ) -> None:
        """Adds the product of two slabs to `sums`, reading `left` from its row `first`.

        It ends with a barrier, so the slabs may be filled again afterwards.
        """
        simd.cuda.syncthreads()
        for k in range(slab_depth):
            for i in range(down):
                for j in range(across):
                    u, v = left[first + k, y + i * side], right[k, x + j * side]
                    sums[i, j] = simd.multiply_add(u, v, sums[i, j])
        simd.cuda.syncthreads()

    return accumulate


def _tile_product(
    simd: GpuPrimitives, device: DeviceJit, dtype: str, side: int, down: int
) -> Compiled:
    fill_left = _filler(simd, device, dtype, side, down)
    fill_right = _filler(simd, device, dtype, side, MICRO_TILE)
    accumulate = _accumulator(simd, device, side, down, MICRO_TILE)
    element, slab_depth = held_as(np.dtype(dtype)).type, _slab_depth(side)
    # The odd width spreads a column over the banks.
    left_shape, right_shape = (slab_depth, side * down + 1), (slab_depth, side * MICRO_TILE + 1)

    @device
    def multiply(
        sums: LocalArray, lane: int, depth: int, a: tuple[int, ...], b: tuple[int, ...]
    ) -> None:
        """Computes one tile of `a @ b` into `sums`.

        An operand is its tile's address, its count of rows or columns, their stride, and its stride
        along the inner axis.
        """
        left = simd.cuda.shared.array(left_shape, element)
        right = simd.cuda.shared.array(right_shape, element)
        for i in range(down):
            for j in range(MICRO_TILE):
                sums[i, j] = simd.cast(dtype, 0)
        for start in range(0, depth, slab_depth):
            fill_left(left, lane, a[0] + start * a[3], a[1], a[2], depth - start, a[3])
            fill_right(right, lane, b[0] + start * b[3], b[1], b[2], depth - start, b[3])
            accumulate(sums, left, 0, right, lane // side, lane % side)

    return multiply


def _locator(device: DeviceJit, words: int) -> Compiled:
    @device
    def offset_of(axes: tuple[int, ...], matrix: int, operand: int) -> int:
        offset = 0
        for axis in range(len(axes) - words, -1, -words):
            offset += matrix % axes[axis] * axes[axis + 1 + operand]
            matrix //= axes[axis]
        return offset

    return offset_of


def matmul(simd: GpuPrimitives, device: DeviceJit, dtype: str, side: int, finish: Compiled) -> Body:
    """Returns the body of the tiled matmul.

    `finish(args, total, row, column)` stores one element. Rows are numbered through all matrices of
    the batch.
    """
    multiply = _tile_product(simd, device, dtype, side, MICRO_TILE)
    offset_of, element = _locator(device, _MATMUL_AXIS), held_as(np.dtype(dtype)).type
    tile, shape = side * MICRO_TILE, (MICRO_TILE, MICRO_TILE)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, axes: tuple[int, ...]
    ) -> None:
        sums = simd.cuda.local.array(shape, element)
        down, across = (args.rows + tile - 1) // tile, (args.columns + tile - 1) // tile
        for index in range(block, args.matrices * down * across, blocks):
            matrix = index // (down * across)
            top, left = index // across % down * tile, index % across * tile
            a = args.a + offset_of(axes, matrix, 0) + top * args.a_down
            b = args.b + offset_of(axes, matrix, 1) + left * args.b_across
            rows = a, args.rows - top, args.a_down, args.a_across
            columns = b, args.columns - left, args.b_across, args.b_down
            multiply(sums, lane, args.depth, rows, columns)
            for i in range(MICRO_TILE):
                for j in range(MICRO_TILE):
                    row, column = top + lane // side + i * side, left + lane % side + j * side
                    if row < args.rows and column < args.columns:
                        finish(args, sums[i, j], matrix * args.rows + row, column)

    return body


def attention(
    simd: GpuPrimitives,
    device: DeviceJit,
    dtype: str,
    stored: str,
    side: int,
    down: int,
    across: int,
) -> Body:
    """Returns the body of fused attention, with an online softmax over tiles of keys.

    Each thread holds `down` queries and `across` columns of the result.
    """
    multiply = _tile_product(simd, device, dtype, side, down)
    offset_of = _locator(device, _ATTENTION_AXIS)
    fill = _filler(simd, device, dtype, side, across)
    accumulate = _accumulator(simd, device, side, down, across)
    highest, total_of = reducer(simd, device, "maximum"), reducer(simd, device, "add")
    element, slab_depth = np.dtype(dtype).type, _slab_depth(side)
    height, width, key_tile = side * down, side * across, side * MICRO_TILE
    weights_shape, slab_shape = (key_tile, height + 1), (slab_depth, width + 1)
    scores_shape, sums_shape = (down, MICRO_TILE), (down, across)

    @device
    def peak_of(args: Record, scores: LocalArray, i: int, mask: int, row: int, first: int) -> float:
        """Scales and masks a row's scores, and returns their maximum.

        Their keys are every `side`-th from `first`.
        """
        peak = simd.cast(dtype, -math.inf)
        for j in range(MICRO_TILE):
            key, score = first + j * side, simd.cast(dtype, -math.inf)
            if row < args.query_count and key < args.key_count:
                term = simd.load(dtype, mask + row * args.mask_down + key * args.mask_across)
                score = simd.add(simd.multiply(scores[i, j], simd.load(dtype, args.scale)), term)
            scores[i, j], peak = score, simd.maximum(peak, score)
        return peak

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, axes: tuple[int, ...]
    ) -> None:
        weights = simd.cuda.shared.array(weights_shape, element)
        slab = simd.cuda.shared.array(slab_shape, element)
        scores = simd.cuda.local.array(scores_shape, element)
        sums = simd.cuda.local.array(sums_shape, element)
        peaks, totals = simd.cuda.local.array(down, element), simd.cuda.local.array(down, element)
        zero, lowest = simd.cast(dtype, 0), simd.cast(dtype, -math.inf)
        y, x = lane // side, lane % side
        bands = (args.query_count + height - 1) // height
        strips = (args.value_depth + width - 1) // width
        for index in range(block, args.heads * bands * strips, blocks):
            head = index // (bands * strips)
            top, left = index // strips % bands * height, index % strips * width
            queries = args.queries + offset_of(axes, head, 0) + top * args.queries_down
            keys, mask = args.keys + offset_of(axes, head, 1), args.mask + offset_of(axes, head, 3)
            values = args.values + offset_of(axes, head, 2) + left * args.values_across
            rows = queries, args.query_count - top, args.queries_down, args.queries_across
            for i in range(down):
                peaks[i], totals[i] = lowest, zero
                for j in range(across):
                    sums[i, j] = zero

            for first in range(0, args.key_count, key_tile):
                rest = args.key_count - first
                columns = keys + first * args.keys_across, rest, args.keys_across, args.keys_down
                multiply(scores, lane, args.depth, rows, columns)
                for i in range(down):
                    peak = peak_of(args, scores, i, mask, top + y + i * side, first + x)
                    peak = simd.maximum(peaks[i], highest(peak, lane, 1, side))
                    shift = zero if peak == lowest else peak
                    factor = simd.exp(peaks[i] - shift)
                    peaks[i], totals[i] = peak, totals[i] * factor
                    for j in range(across):
                        sums[i, j] *= factor
                    for j in range(MICRO_TILE):
                        weight = simd.exp(scores[i, j] - shift)
                        weights[x + j * side, y + i * side] = weight
                        totals[i] += weight
                count, step = args.value_depth - left, args.values_down
                for start in range(0, rest if rest < key_tile else key_tile, slab_depth):
                    address = values + (first + start) * step
                    fill(slab, lane, address, count, args.values_across, rest - start, step)
                    accumulate(sums, weights, start, slab, y, x)

            out = args.out + offset_of(axes, head, 4)
            for i in range(down):
                row, total = top + y + i * side, total_of(totals[i], lane, 1, side)
                for j in range(across):
                    column = left + x + j * side
                    if row < args.query_count and column < args.value_depth:
                        mean = simd.divide(sums[i, j], total) if args.key_count else zero
                        address = out + row * args.out_down + column * args.out_across
                        simd.store(stored, mean, address)

    return body
