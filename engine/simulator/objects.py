"""The handles and the memory that the simulator gives out."""

from __future__ import annotations

import bisect
import ctypes
import itertools
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ...base.abi import GPU_ALIGNMENT
from ...jit_kernels.layouts import nvidia
from ..native.allocation import allocate

_MOST_BYTES = 1 << 32

_T = TypeVar("_T")


class DriverFailure(Exception):  # noqa: N818
    def __init__(self, status: int, problem: str = "") -> None:
        super().__init__(problem)
        self.status = status


def require(condition: object, problem: str, status: int = nvidia.CUDA_ERROR_INVALID_VALUE) -> None:
    if not condition:
        raise DriverFailure(status, problem)


def put(
    pointer: int, value: int, type_: type[ctypes.c_int64 | ctypes.c_int] = ctypes.c_int64
) -> None:
    type_.from_address(pointer).value = value


def read(pointer: int, dtype: DTypeLike, count: int = 1) -> np.ndarray:
    return np.frombuffer(ctypes.string_at(pointer, count * np.dtype(dtype).itemsize), dtype)


class Handles:
    """Maps handles to objects.

    As in the driver, the last freed handle of a kind is reused first.
    """

    def __init__(self) -> None:
        self._objects: dict[int, object] = {}
        self._freed: dict[type, list[int]] = {}
        self._numbers = itertools.count(1000)

    def add(self, item: object) -> int:
        freed = self._freed.get(type(item))
        self._objects[handle := freed.pop() if freed else next(self._numbers)] = item
        return handle

    def get(self, handle: int, kind: type[_T]) -> _T:
        if not isinstance(item := self._objects.get(handle), kind):
            problem = f"no {kind.__name__.lower()} has the handle {handle}"
            raise DriverFailure(nvidia.CUDA_ERROR_INVALID_HANDLE, problem)
        return item

    def destroy(self, handle: int, kind: type) -> None:
        self.get(handle, kind)
        del self._objects[handle]
        self._freed.setdefault(kind, []).append(handle)

    def count(self, kind: type) -> int:
        return sum(isinstance(item, kind) for item in self._objects.values())


@dataclass(frozen=True, eq=False)
class MemoryBlock:
    start: int
    end: int
    #: The GPU's ordinal, or None for pinned host memory.
    device: int | None
    owner: np.ndarray | None


class AddressSpace:
    def __init__(self) -> None:
        self._blocks: list[MemoryBlock] = []

    def allocate(self, size: int, device: int | None) -> int:
        require(size > 0, "no bytes are asked for")
        require(size <= _MOST_BYTES, "", nvidia.CUDA_ERROR_OUT_OF_MEMORY)
        memory = allocate(size + GPU_ALIGNMENT)
        memory = memory[-memory.ctypes.data % GPU_ALIGNMENT :][:size]
        memory.fill(0xFF)
        self._insert(MemoryBlock(memory.ctypes.data, memory.ctypes.data + size, device, memory))
        return memory.ctypes.data

    def free(self, address: int) -> None:
        self._blocks = [block for block in self._blocks if block.start != address]

    def adopt(self, array: np.ndarray) -> None:
        low, high = np.lib.array_utils.byte_bounds(array)
        if not self.find(low, high - low):
            self._insert(MemoryBlock(low, high, 0, None))

    def find(self, address: int, size: int) -> MemoryBlock | None:
        position = bisect.bisect(self._blocks, address, key=lambda block: block.start)
        inside = position and address + size <= self._blocks[position - 1].end
        return self._blocks[position - 1] if inside else None

    def ranges_for(self, device: int) -> list[tuple[int, int]]:
        """Returns the start and end of each allocation that a kernel on `device` may touch."""
        return [(x.start, x.end) for x in self._blocks if x.device in (None, device)]

    def block(
        self, address: int, size: int, status: int = nvidia.CUDA_ERROR_INVALID_VALUE
    ) -> MemoryBlock:
        if (block := self.find(address, size)) is None:
            raise DriverFailure(status, f"{size} bytes at {address:#x} are in no allocation")
        return block

    def _insert(self, new: MemoryBlock) -> None:
        """Adds an allocation.

        Any that it overlaps was adopted from NumPy, which has since freed it.
        """
        blocks = [b for b in self._blocks if b.end <= new.start or new.end <= b.start]
        bisect.insort(blocks, new, key=lambda block: block.start)
        self._blocks = blocks
