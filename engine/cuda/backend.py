"""The runtime half of the CUDA back end: devices, memory and device arrays."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...base.device_names import ordinal_of
from ...jit_kernels.layouts.nvidia import CU_STREAM_LEGACY, DriverFunction
from ..devices.interface import (
    Accelerator,
    AcceleratorBackend,
    DeviceArgument,
    OwnedMemory,
    RangeEnd,
)
from ..native.allocation import round_up
from . import arrays
from .driver import Gpu, driver, is_installed
from .entry import GpuEntry
from .lanes import GpuLanes
from .libraries import LIBRARIES, OTHER
from .ranges import RangeCopier
from .state import GpuState, record_at

# The driver is slow to allocate, so a size that creeps up should not ask it each time.
_GRANULE = 64 << 10


class CudaBackend(AcceleratorBackend):
    default_stream = CU_STREAM_LEGACY

    def __init__(self) -> None:
        self._devices: dict[str, CudaDevice] = {}
        self._ranges = RangeCopier()

    def is_installed(self) -> bool:
        return is_installed()

    def open(self, name: str) -> CudaDevice:
        known = self._devices.get(name)
        return known or self._devices.setdefault(name, CudaDevice(driver().gpu(name)))

    def argument(self, item: object) -> DeviceArgument | None:
        return arrays.on_gpu(item)

    def stream_handle(self, stream: object) -> int:
        return arrays.stream_handle(stream)

    def copy_ranges(
        self, target: RangeEnd, source: RangeEnd, table: np.ndarray, tiles: int, stream: int | None
    ) -> None:
        self._ranges.copy(target, source, table, tiles, stream)

    def new_entry(self, runtime: np.ndarray) -> GpuEntry:
        return GpuEntry(runtime)


class CudaDevice(Accelerator):
    def __init__(self, gpu: Gpu) -> None:
        self.name, self._gpu = gpu.name, gpu

    def allocate(self, size: int) -> OwnedMemory:
        return self._allocate(round_up(size, _GRANULE))

    def allocate_pinned(self, size: int) -> OwnedMemory:
        return self._allocate(round_up(size, _GRANULE), pinned=True)

    def upload(self, address: int, size: int) -> OwnedMemory:
        memory = self._allocate(size)
        if size:
            self._gpu.copy_now(memory.address, address, size)
        return memory

    def download(self, address: int, size: int, state_address: int) -> np.ndarray:
        stream, copy = record_at(state_address)["stream"].item(), np.empty(size, np.uint8)
        self._gpu.call(DriverFunction.cuStreamSynchronize, stream)
        self._gpu.copy_now(copy.ctypes.data, address, size)
        return copy

    def new_array(
        self, like: object, shape: tuple[int, ...], dtype: np.dtype, stream: int
    ) -> DeviceArgument:
        library = LIBRARIES[type(like)] or OTHER
        argument = arrays.on_gpu(library.make(like, shape, dtype, ordinal_of(self.name), stream))
        assert argument is not None
        return replace(argument, owns_stream=library.owns_streams)

    def new_state(self) -> GpuState:
        return GpuState(self, self._gpu)

    def new_lanes(self) -> GpuLanes:
        return GpuLanes(self._gpu)

    def _allocate(self, size: int, *, pinned: bool = False) -> OwnedMemory:
        handle = self._gpu.allocate(size, pinned=pinned)
        return OwnedMemory(handle.value, size, handle)


BACKEND = CudaBackend()
