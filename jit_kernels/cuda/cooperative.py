"""All that names `cuda`: the kernel around a body, and what a block's threads do together.

It is one module because the simulator lends its `cuda` only to the module of the running kernel.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from ...abi import WINDOW_ALIGNMENT
from ..layouts.arguments import GPU_MICRO_TILE, GPU_MOST_THREADS
from .memcpy import Body

# How much of the inner axis a block holds in shared memory.
_SLAB = 16


def kernel_of(body: Any) -> Any:
    def kernel(args: Any, rest: Any) -> None:
        block, blocks = np.int64(cuda.blockIdx.x), np.int64(cuda.gridDim.x)
        body(block, blocks, np.int64(cuda.threadIdx.x), np.int64(cuda.blockDim.x), args, rest)

    return kernel


def with_windows(body: Any, words: int, relocated_args: Any, relocated_rest: Any) -> Any:
    """A kernel cannot take the address of its own parameters, so each block copies the bytes."""

    def kernel(args: Any, rest: Any, windows: Any, data: Any) -> None:
        copy = cuda.shared.array(words, np.int64, alignment=WINDOW_ALIGNMENT)
        if cuda.threadIdx.x == 0:
            for word in range(words):
                copy[word] = data[word]
        cuda.syncthreads()
        block, blocks = np.int64(cuda.blockIdx.x), np.int64(cuda.gridDim.x)
        lane, lanes = np.int64(cuda.threadIdx.x), np.int64(cuda.blockDim.x)
        head, tail = relocated_args(args, windows, copy), relocated_rest(rest, windows, copy)
        body(block, blocks, lane, lanes, head, tail)

    return kernel


def reducer(simd: Any, device: Any, function: str) -> Any:
    """Combines a value from each thread of a block, whose size is a power of two. All get it."""
    combine = getattr(simd, function)

    @device
    def across(value: Any, lane: int, lanes: int) -> Any:
        slots = cuda.shared.array(GPU_MOST_THREADS, np.int64)
        while lanes > 1:
            if lanes >> 1 <= lane < lanes:
                slots[lane] = simd.to_bits(value)
            cuda.syncthreads()
            lanes >>= 1
            if lane < lanes:
                value = combine(value, simd.from_bits(slots[lane + lanes], value))
        if lane == 0:
            slots[0] = simd.to_bits(value)
        cuda.syncthreads()
        value = simd.from_bits(slots[0], value)
        cuda.syncthreads()
        return value

    return across


def matmul(simd: Any, device: Any, dtype: str, side: int) -> Body:
    """A block of `side` by `side` threads sums a tile, through slabs in shared memory."""
    element, size = np.dtype(dtype).type, np.dtype(dtype).itemsize
    tile = side * GPU_MICRO_TILE
    # The odd width spreads a column over the banks.
    slab_shape, sums_shape = (_SLAB, tile + 1), (GPU_MICRO_TILE, GPU_MICRO_TILE)

    def body(block: int, blocks: int, lane: int, lanes: int, args: Any, axes: Any) -> None:
        left_slab = cuda.shared.array(slab_shape, element)
        right_slab = cuda.shared.array(slab_shape, element)
        sums = cuda.local.array(sums_shape, element)
        zero, y, x = simd.cast(dtype, 0), lane // side, lane % side
        down, across = (args.rows + tile - 1) // tile, (args.columns + tile - 1) // tile
        for index in range(block, args.matrices * down * across, blocks):
            matrix, top, left = (
                index // (down * across),
                index // across % down * tile,
                index % across * tile,
            )
            a, b, rest = args.a, args.b, matrix
            for axis in range(len(axes) - 3, -1, -3):
                a += rest % axes[axis] * axes[axis + 1]
                b += rest % axes[axis] * axes[axis + 2]
                rest //= axes[axis]
            for i in range(GPU_MICRO_TILE):
                for j in range(GPU_MICRO_TILE):
                    sums[i, j] = zero

            for start in range(0, args.depth, _SLAB):
                for item in range(lane, _SLAB * tile, side * side):
                    k, row = item % _SLAB, item // _SLAB
                    inside = top + row < args.rows and start + k < args.depth
                    address = a + (top + row) * args.a_down + (start + k) * args.a_across
                    left_slab[k, row] = simd.load(dtype, address) if inside else zero
                    k, column = item // tile, item % tile
                    inside = left + column < args.columns and start + k < args.depth
                    address = b + (start + k) * args.b_down + (left + column) * args.b_across
                    right_slab[k, column] = simd.load(dtype, address) if inside else zero
                cuda.syncthreads()
                for k in range(_SLAB):
                    for i in range(GPU_MICRO_TILE):
                        for j in range(GPU_MICRO_TILE):
                            u, v = left_slab[k, y + i * side], right_slab[k, x + j * side]
                            sums[i, j] = simd.multiply_add(u, v, sums[i, j])
                cuda.syncthreads()

            for i in range(GPU_MICRO_TILE):
                for j in range(GPU_MICRO_TILE):
                    row, column = top + y + i * side, left + x + j * side
                    if row < args.rows and column < args.columns:
                        position = (matrix * args.rows + row) * args.columns + column
                        simd.store(sums[i, j], args.out + position * size)

    return body
