"""Descriptions of allocators. Programs make them to share an arena, and they change nothing."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from .ignored import ignore


class OrtAllocatorType(IntEnum):
    """Has no effect: each call has one arena."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    """Has no effect: placement decides where a tensor lives."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfo(NamedTuple):
    """`name` is "Cpu" or "Cuda"."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Has no effect: an arena is as large as its plan needs."""

    __slots__ = (
        "arena_extend_strategy",
        "initial_chunk_size_bytes",
        "initial_growth_chunk_size_bytes",
        "max_dead_bytes_per_chunk",
        "max_mem",
        "max_power_of_two_extend_bytes",
    )
    __init__ = ignore
