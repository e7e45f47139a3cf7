"""A sparse matrix times a dense one. A kernel returns 1 if an index is out of range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import uint64

from ...compiler.compiling import njit
from ...compiler.intrinsics import clear_bytes, pointer, row
from ...layouts.linalg import SPARSE

_Kernel = Callable[[int, int, int], int]


@njit
def _is_outside(index: int, size: int) -> bool:
    return uint64(index) >= uint64(size)


@njit
def _add_row(out: Any, at: int, factor: float, x: Any, source: int, width: int) -> None:
    for k in range(width):
        out[at + k] += factor * x[source + k]


def multiply(layout: str, dtype: str, index: str) -> _Kernel:
    return _by_rows(dtype, index) if layout == "csr" else _scattered(dtype, index, layout == "coo")


def _by_rows(dtype: str, index: str) -> _Kernel:
    zero = np.dtype(dtype).type(0)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SPARSE, block, 0)
        data, x, out = pointer(dtype, args.data), pointer(dtype, args.x), pointer(dtype, args.out)
        starts, minor = pointer(index, args.major), pointer(index, args.minor)
        width, columns, entries = args.width, args.columns, args.entries
        for i in range(args.rows * begin // args.parts, args.rows * end // args.parts):
            first, last = starts[i], starts[i + 1]
            if first < 0 or last > entries:
                return 1
            if width == 1:
                total = zero
                for entry in range(first, last):
                    if _is_outside(minor[entry], columns):
                        return 1
                    total += data[entry] * x[minor[entry]]
                out[i] = total
                continue
            for k in range(width):
                out[i * width + k] = zero
            for entry in range(first, last):
                if _is_outside(minor[entry], columns):
                    return 1
                _add_row(out, i * width, data[entry], x, minor[entry] * width, width)
        return 0

    return kernel


def _scattered(dtype: str, index: str, is_coo: bool) -> _Kernel:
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


def add_partials(dtype: str) -> _Kernel:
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
