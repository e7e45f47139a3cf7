"""The clock of `time.perf_counter`, for compiled code."""

from __future__ import annotations

from numba import types

from ...base.system import CLOCK
from .compiling import njit
from .intrinsics import c_function, stack_bytes, words

_SECOND = 1_000_000_000
_clock_gettime = c_function("clock_gettime", 2, types.int32)
_read_counter = c_function("QueryPerformanceCounter", 1, types.int32)
_read_frequency = c_function("QueryPerformanceFrequency", 1, types.int32)


@njit
def _from_clock() -> int:
    timespec = stack_bytes(16)
    _clock_gettime(CLOCK, timespec)
    return words(timespec)[0] * _SECOND + words(timespec)[1]


@njit
def _from_counter() -> int:
    answers = stack_bytes(16)
    _read_counter(answers)
    _read_frequency(answers + 8)
    ticks, frequency = words(answers)[0], words(answers)[1]
    return ticks // frequency * _SECOND + ticks % frequency * _SECOND // frequency


nanoseconds = _from_counter if CLOCK is None else _from_clock
