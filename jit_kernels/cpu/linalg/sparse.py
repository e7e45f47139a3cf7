"""A sparse matrix times a dense one. A kernel returns 1 if an index is out of range."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import uint64

from ...compiler.aliases import Compiled, Kernel, Pointer
from ...compiler.compiling import njit
from ...compiler.intrinsics import clear_bytes, pointer, prefetch, row
from ...layouts.linalg import SPARSE

# Rows of up to this many entries are unrolled, since a loop would cost as much as they do.
_SHORT_ROW = 7
# A matrix with more entries comes from memory, and the hardware does not prefetch far enough.
_CACHED_ENTRIES, _AHEAD = 1 << 19, 256


@njit
def _is_outside(index: int, size: int) -> bool:
    return uint64(index) >= uint64(size)


@njit
def _add_row(out: Pointer, at: int, factor: float, x: Pointer, source: int, width: int) -> None:
    for k in range(width):
        out[at + k] += factor * x[source + k]


def multiply(layout: str, dtype: str, index: str) -> Kernel:
    return _by_rows(dtype, index) if layout == "csr" else _scattered(dtype, index, layout == "coo")


def _terms(count: int) -> Compiled:
    """Returns a compiled function that adds `count` entries' products to a total, unrolled."""
    earlier = _terms(count - 1) if count > 1 else njit(lambda total, d, m, x, f, c: (total, True))

    @njit
    def add(
        total: float, data: Pointer, minor: Pointer, x: Pointer, first: int, columns: int
    ) -> Any:
        total, fits = earlier(total, data, minor, x, first, columns)
        if not fits or _is_outside(minor[first + count - 1], columns):
            return total, False
        return total + data[first + count - 1] * x[minor[first + count - 1]], True

    return add


def _rows_of(length: int, dtype: str, index: str) -> Compiled:
    """Returns a compiled function that multiplies short CSR rows by a vector, from row `i` on.

    Rows have at most `length` entries. It goes on while they have one length, as neighbours mostly
    do, and returns the next row, or -1 for an index out of range.
    """
    zero, add = np.dtype(dtype).type(0), _terms(length)
    shorter = _rows_of(length - 1, dtype, index) if length > 1 else njit(lambda b, i, s, c: -1)
    itemsize, index_size = np.dtype(dtype).itemsize, np.dtype(index).itemsize

    @njit
    def take(block: int, i: int, stop: int, count: int) -> int:
        if count < length:
            return shorter(block, i, stop, count)
        args = row(SPARSE, block, 0)
        values, indices, columns, entries = args.data, args.minor, args.columns, args.entries
        data, x, out = pointer(dtype, values), pointer(dtype, args.x), pointer(dtype, args.out)
        starts, minor = pointer(index, args.major), pointer(index, indices)
        first = np.int64(starts[i])
        stop = min(stop, i + (entries - first) // length)
        while True:
            if entries > _CACHED_ENTRIES:
                prefetch(values + (first + _AHEAD) * itemsize)
                prefetch(indices + (first + _AHEAD) * index_size)
            out[i], fits = add(zero, data, minor, x, first, columns)
            i, first = i + 1, first + length
            if not fits:
                return -1
            if i == stop or starts[i + 1] != first + length:
                return i

    return take


def _by_rows(dtype: str, index: str) -> Kernel:
    zero, short_rows = np.dtype(dtype).type(0), _rows_of(_SHORT_ROW, dtype, index)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SPARSE, block, 0)
        data, x, out = pointer(dtype, args.data), pointer(dtype, args.x), pointer(dtype, args.out)
        starts, minor = pointer(index, args.major), pointer(index, args.minor)
        width, columns, entries = args.width, args.columns, args.entries
        i, stop = args.rows * begin // args.parts, args.rows * end // args.parts
        while i < stop:
            first, last = np.int64(starts[i]), np.int64(starts[i + 1])
            if first < 0 or last > entries:
                return 1
            if width == 1 and 0 < last - first <= _SHORT_ROW:
                i = short_rows(block, i, stop, last - first)
                if i < 0:
                    return 1
                continue
            total = zero
            for k in range(width):
                out[i * width + k] = zero
            for entry in range(first, last):
                if _is_outside(minor[entry], columns):
                    return 1
                if width == 1:
                    total += data[entry] * x[minor[entry]]
                else:
                    _add_row(out, i * width, data[entry], x, minor[entry] * width, width)
            if width == 1:
                out[i] = total
            i += 1
        return 0

    return kernel


def _scattered(dtype: str, index: str, is_coo: bool) -> Kernel:
    itemsize = np.dtype(dtype).itemsize

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SPARSE, block, 0)
        data, x = pointer(dtype, args.data), pointer(dtype, args.x)
        major, minor = pointer(index, args.major), pointer(index, args.minor)
        rows, columns, width = args.rows, args.columns, args.width
        size, count = rows * width * itemsize, args.entries if is_coo else columns
        for part in range(begin, end):
            address = args.partials + (part - 1) * size if part else args.out
            clear_bytes(address, size)
            out = pointer(dtype, address)
            for step in range(count * part // args.parts, count * (part + 1) // args.parts):
                first, last = (step, step + 1) if is_coo else (major[step], major[step + 1])
                j = minor[step] if is_coo else step
                if first < 0 or last > args.entries or _is_outside(j, columns):
                    return 1
                for entry in range(first, last):
                    i = major[entry] if is_coo else minor[entry]
                    if _is_outside(i, rows):
                        return 1
                    if width == 1:
                        out[i] += data[entry] * x[j]
                    else:
                        _add_row(out, i * width, data[entry], x, j * width, width)
        return 0

    return kernel


def add_partials(dtype: str) -> Kernel:
    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SPARSE, block, 0)
        size, out = args.rows * args.width, pointer(dtype, args.out)
        first, last = size * begin // args.parts, size * end // args.parts
        for part in range(args.parts - 1):
            _add_row(
                out, first, 1, pointer(dtype, args.partials), part * size + first, last - first
            )
        return 0

    return kernel
