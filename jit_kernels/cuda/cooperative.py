"""Wraps a body as a CUDA kernel, and exchanges and reduces values across a thread block."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numba import cuda

from ...base.abi import WINDOW_ALIGNMENT
from ..compiler.aliases import Compiled, DeviceJit, GpuPrimitives, Record
from ..layouts.gpu import THREADS

_WHOLE_WARP = 0xFFFFFFFF


def kernel_of(body: Compiled) -> Callable[..., None]:
    def kernel(args: Record, rest: tuple[int, ...]) -> None:
        block, blocks = np.int64(cuda.blockIdx.x), np.int64(cuda.gridDim.x)
        body(block, blocks, np.int64(cuda.threadIdx.x), np.int64(cuda.blockDim.x), args, rest)

    return kernel


def with_windows(
    body: Compiled, words: int, relocated_args: Compiled, relocated_rest: Compiled
) -> Callable[..., None]:
    """Returns a kernel for `body` whose parameters also carry inlined tensors.

    A kernel cannot take the address of its own parameters, so each block copies those bytes to
    shared memory.
    """

    def kernel(
        args: Record, rest: tuple[int, ...], windows: tuple[int, ...], data: tuple[int, ...]
    ) -> None:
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


def exchanger(simd: GpuPrimitives, device: DeviceJit) -> Compiled:
    """Returns a device function that swaps values between threads whose numbers differ in `bit`.

    All threads of the block must call it.
    """

    @device
    def exchange(value: float, lane: int, bit: int) -> tuple[float, float]:
        """Returns the values of the pair's lower and higher thread."""
        own = simd.to_bits(value)
        if bit < simd.WARP:
            other = cuda.shfl_xor_sync(_WHOLE_WARP, own, bit)
        else:
            slots = cuda.shared.array(THREADS, np.int64)
            slots[lane] = own
            cuda.syncthreads()
            other = slots[lane ^ bit]
            cuda.syncthreads()
        partner = simd.from_bits(other, value)
        return (partner, value) if lane & bit else (value, partner)

    return exchange


def reducer(simd: GpuPrimitives, device: DeviceJit, function: str) -> Compiled:
    """Returns a device function that all-reduces over `team` threads which lie `gap` apart.

    Both numbers are powers of two.
    """
    combine, exchange = getattr(simd, function), exchanger(simd, device)

    @device
    def across(value: float, lane: int, gap: int, team: int) -> float:
        bit = gap
        while bit < gap * team:
            low, high = exchange(value, lane, bit)
            value, bit = combine(low, high), bit << 1
        return value

    return across
