"""Aligned host memory for arenas and packed constants."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import numpy as np

from ...abi import ALIGNMENT
from ...errors import OutOfMemoryError

_HUGE_PAGE = 2 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(size: int) -> np.ndarray:
    """At least `size` bytes. Large blocks ask for huge pages, which spare the TLB."""
    is_large = size >= _HUGE_PAGE // 2
    alignment = _HUGE_PAGE if is_large else ALIGNMENT
    size = round_up(size, alignment)
    try:
        if is_large:
            mapping = mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(mapping, np.uint8)
        else:
            block = np.empty(size + alignment, np.uint8)
    except (OSError, MemoryError) as error:
        raise OutOfMemoryError(f"the system cannot give {size:,} bytes") from error
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def return_free_memory() -> None:
    """glibc keeps what is freed, such as all that compiling needed, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
