"""The monotonic clock, for compiled code."""

from __future__ import annotations

import time

from numba import types

from .compiling import njit
from .intrinsics import c_function, stack_bytes, words

_MONOTONIC = time.CLOCK_MONOTONIC
_clock_gettime = c_function("clock_gettime", 2, types.int32)


@njit
def nanoseconds() -> int:
    timespec = stack_bytes(16)
    _clock_gettime(_MONOTONIC, timespec)
    return words(timespec)[0] * 1_000_000_000 + words(timespec)[1]
