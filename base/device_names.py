"""Devices are named "cpu" and "cuda:N". Each has an arena."""

from __future__ import annotations

import re

from ..errors import InputError
from .abi import Allocation

CPU = "cpu"


def device_name(device: object, location: str) -> str:
    """Returns a user's name for a device as "cpu" or "cuda:N". Errors begin with `location`."""
    if device == CPU:
        return CPU
    if not isinstance(device, str) or not (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        raise InputError(f'{location}: expected "cpu", "cuda" or "cuda:N", got {device!r}')
    return f"cuda:{int(match[1] or 0)}"


def ordinal_of(device: str) -> int:
    return int(device.partition(":")[2])


def arena_of(device: str) -> int:
    return Allocation.ARENA.value if device == CPU else Allocation.GPU_ARENAS + ordinal_of(device)


def arena_name(allocation: int) -> str:
    names: dict[int, str] = {Allocation.ARENA: CPU, Allocation.PINNED: "pinned"}
    return names.get(allocation, f"cuda:{allocation - Allocation.GPU_ARENAS}")
