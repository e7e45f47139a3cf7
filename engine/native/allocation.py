"""Aligned host memory for arenas and packed constants."""

from __future__ import annotations

import numpy as np

from ...base import system
from ...base.abi import ALIGNMENT
from ...errors import OutOfMemoryError

_HUGE_PAGE = 2 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(size: int) -> np.ndarray:
    """Returns at least `size` aligned bytes. Large blocks get huge pages, to spare the TLB."""
    is_large = size >= _HUGE_PAGE // 2
    alignment = _HUGE_PAGE if is_large else ALIGNMENT
    size = round_up(size, alignment)
    try:
        if is_large:
            block = np.frombuffer(system.map_zeros(size + alignment, huge_pages=True), np.uint8)
        else:
            block = np.empty(size + alignment, np.uint8)
    except (OSError, MemoryError) as error:
        raise OutOfMemoryError(f"the system cannot give {size:,} bytes") from error
    start = -block.ctypes.data % alignment
    return block[start : start + size]
