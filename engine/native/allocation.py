"""Aligned host memory for arenas and packed constants, and giving memory back."""

from __future__ import annotations

import contextlib
import functools
import re

import numpy as np

from ...base import system
from ...base.abi import ALIGNMENT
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
            block = np.frombuffer(system.map_zeros(size + alignment, huge_pages=True), np.uint8)
        else:
            block = np.empty(size + alignment, np.uint8)
    except (OSError, MemoryError) as error:
        raise OutOfMemoryError(f"the system cannot give {size:,} bytes") from error
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def drop_llvm_pages() -> None:
    """Linking brings in some 30 MB of LLVM's code and compiling 60, of which a run needs none."""
    for start, stop in _llvm_code():
        system.drop_pages(start, stop - start)


@functools.cache
def _llvm_code() -> list[tuple[int, int]]:
    """Returns the ranges of LLVM's code, and of the symbol tables at the start of its file."""
    pattern = rb"(?m)^(\w+)-(\w+) (?:r-xp|r--p 0+) .*/libllvmlite\.so$"
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        found = re.findall(pattern, maps.read())
        return [(int(start, 16), int(stop, 16)) for start, stop in found]
    return []
