"""The CPU, as the runtime sees it."""

from __future__ import annotations

from ...base.device_names import CPU
from ..devices.interface import Device, DeviceBackend, OwnedMemory
from ..native.allocation import allocate


class CpuBackend(DeviceBackend):
    def __init__(self) -> None:
        self._device = CpuDevice()

    def open(self, name: str) -> CpuDevice:
        return self._device


class CpuDevice(Device):
    name = CPU

    def allocate(self, size: int) -> OwnedMemory:
        memory = allocate(size)
        return OwnedMemory(memory.ctypes.data, len(memory), memory)


BACKEND = CpuBackend()
