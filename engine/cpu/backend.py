"""The CPU, as the runtime sees it."""

from __future__ import annotations

from ...base.device_names import CPU
from ..devices.interface import Backend, Device, Memory
from ..native.allocation import allocate


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._device = CpuDevice()

    def open(self, name: str) -> CpuDevice:
        return self._device


class CpuDevice(Device):
    name = CPU

    def allocate(self, size: int) -> Memory:
        memory = allocate(size)
        return Memory(memory.ctypes.data, len(memory), memory)


BACKEND = CpuBackend()
