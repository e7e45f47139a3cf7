"""Sorts with NumPy's vectorised functions, and makes them stable and threaded."""

from __future__ import annotations

import numpy as np

from ...base.abi import WORD
from ..compiler.aliases import Kernel, Pointer, Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, pointer, row, stack_bytes, words
from ..layouts.selection import SORT

_SAMPLES = 127
_SAMPLE_BYTES = _SAMPLES * WORD


@njit
def _start(args: Record, part: int) -> int:
    return 0 if part == 0 else args.items if part == args.parts else words(args.ends)[part - 1]


def split(dtype: str) -> Kernel:
    """Returns the kernel that partitions lists around a sample's median. NaN goes last."""

    def kernel(block: int, begin: int, end: int) -> int:
        args, samples = row(SORT, block, 0), stack_bytes(_SAMPLE_BYTES)
        x = pointer(dtype, args.x)
        for first in range(begin * args.span, end * args.span, args.span):
            start, stop = _start(args, first), _start(args, first + args.span)
            middle = start
            if start < stop:
                for number in range(_SAMPLES):
                    pointer(dtype, samples)[number] = x[start + (stop - start) * number // _SAMPLES]
                call(args.sort, samples, _SAMPLES, 0)
                pivot = pointer(dtype, samples)[_SAMPLES // 2]
                for position in range(start, stop):
                    item = x[position]
                    x[position], x[middle] = x[middle], item
                    middle += item < pivot
            words(args.ends)[first + args.span // 2 - 1] = middle
        return 0

    return kernel


def sort(dtype: str) -> Kernel:
    size = np.dtype(dtype).itemsize

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SORT, block, 0)
        if args.parts > 1:
            for part in range(begin, end):
                start = _start(args, part)
                call(args.sort, args.x + start * size, _start(args, part + 1) - start, 0)
        else:
            for number in range(begin * args.chunk, min(end * args.chunk, args.lists)):
                call(args.sort, args.x + number * args.items * size, args.items, 0)
        return 0

    return kernel


@njit
def rank_all(args: Record, items: Pointer, items_at: int, order_at: int) -> None:
    """Argsorts stably: by NumPy's fastest sort, and then each run of equal items by position."""
    order, count = words(order_at), args.count
    call(args.argsort, items_at, order_at, count, 0)
    for position in range(count // 2 if args.sign < 0 else 0):
        order[position], order[count - 1 - position] = order[count - 1 - position], order[position]
    first, before = 0, items[order[0]]
    for position in range(1, count + 1):
        item = items[order[min(position, count - 1)]]
        if position == count or not (item == before or (item != item and before != before)):
            if position - first > 1:
                call(args.sort_positions, order_at + first * WORD, position - first, 0)
            first = position
        before = item
