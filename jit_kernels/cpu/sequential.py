"""Kernels that combine each element with what came before it."""

from __future__ import annotations

import numpy as np

from ..compiler import simd
from ..compiler.aliases import Kernel
from ..compiler.compiling import njit
from ..compiler.intrinsics import atomic_add, row, words
from ..compiler.simd import LANES
from ..layouts.sequential import ACCUMULATE, ACCUMULATE_PARTS, DRAW


def accumulate(dtype: str, function: str) -> Kernel:
    size, combine = np.dtype(dtype).itemsize, getattr(simd, function)

    @njit
    def along(x: int, out: int, step: int, length: int, exclusive: int) -> None:
        total = simd.read(dtype, 1, x)
        simd.write(simd.start(dtype, function, 1) if exclusive else total, out)
        for k in range(1, length):
            before, total = total, combine(total, simd.read(dtype, 1, x + k * step))
            simd.write(before if exclusive else total, out + k * step)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(ACCUMULATE, block, 0)
        length, inner, exclusive = args.length, args.inner, args.exclusive
        across, step = (inner + LANES - 1) // LANES, (-inner if args.reverse else inner) * size
        for strip in range(begin * args.chunk, min(end * args.chunk, args.outer * across)):
            column, first = strip % across * LANES, length - 1 if args.reverse else 0
            offset = ((strip // across * length + first) * inner + column) * size
            x, out, count = args.x + offset, args.out + offset, inner - column
            if inner == 1:
                along(x, out, step, length, exclusive)
                continue
            total = simd.load(dtype, x, size, count)
            simd.store(simd.neutral(dtype, function) if exclusive else total, out, size, count)
            for k in range(1, length):
                before, total = total, combine(total, simd.load(dtype, x + k * step, size, count))
                simd.store(before if exclusive else total, out + k * step, size, count)
        return 0

    return kernel


def accumulate_parts(dtype: str, function: str) -> Kernel:
    """Returns the kernel of a parallel scan of one long list, for an associative `function`.

    It runs twice: first for each part's total, and then for the results.
    """
    size, combine = np.dtype(dtype).itemsize, getattr(simd, function)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(ACCUMULATE_PARTS, block, 0)
        x, out, chunk = args.x, args.out, args.chunk
        for part in range(begin, end):
            start, stop = part * chunk * size, min((part + 1) * chunk, args.length) * size
            if not args.has_totals:
                totals = simd.neutral(dtype, function)
                for at in range(start, stop, LANES * size):
                    totals = combine(totals, simd.read(dtype, LANES, x + at))
                simd.write(simd.joined(function, totals), args.totals + part * size)
                continue
            total = simd.start(dtype, function, 1)
            for earlier in range(part):
                total = combine(total, simd.read(dtype, 1, args.totals + earlier * size))
            for at in range(start, stop, size):
                total = combine(total, simd.read(dtype, 1, x + at))
                simd.write(total, out + at)
        return 0

    return kernel


def draw(block: int, begin: int, end: int) -> int:
    """Reserves `count` positions of a counter atomically, and writes the first to `out`."""
    args = row(DRAW, block, 0)
    words(args.out)[0] = atomic_add(args.position, args.count)
    return 0
