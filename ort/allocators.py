"""Descriptions of allocators. Programs make them to share an arena, and they change nothing."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from .ignored import ignore


class OrtAllocatorType(IntEnum):
    """A kind of allocator. It has no effect, since each call has one arena."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    """A kind of memory. It has no effect, since the compiler decides where a tensor lives."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfo(NamedTuple):
    """The device of an allocator. `name` is "Cpu" or "Cuda"."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """The settings of an arena. They have no effect, since an arena is as large as a call needs."""

    __slots__ = (
        "arena_extend_strategy",
        "initial_chunk_size_bytes",
        "initial_growth_chunk_size_bytes",
        "max_dead_bytes_per_chunk",
        "max_mem",
        "max_power_of_two_extend_bytes",
    )
    __init__ = ignore
