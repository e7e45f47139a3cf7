"""The CPU, as the runtime sees it."""

from __future__ import annotations

from ...base.device_names import CPU
from ..devices.interface import Device, DeviceBackend, MemoryBlock
from ..native.allocation import allocate


class CpuBackend(DeviceBackend):
    def __init__(self) -> None:
        self._device = CpuDevice()

    def open(self, name: str) -> CpuDevice:
        return self._device


class CpuDevice(Device):
    name = CPU

    def allocate(self, size: int) -> MemoryBlock:
        memory = allocate(size)
        return MemoryBlock(memory.ctypes.data, len(memory), memory)


BACKEND = CpuBackend()
