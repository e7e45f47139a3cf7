"""`tl.copy_ranges` where the source or the target is on a GPU."""

from __future__ import annotations

import ctypes

import numpy as np

from ...base.abi import WORD, record
from ...jit_kernels.layouts.gpu import RANGES
from ...jit_kernels.layouts.nvidia import CU_STREAM_LEGACY, DriverFunction
from ..devices import registry
from ..devices.interface import DeviceArgument, Lane, LanePool, RangeEnd
from ..devices.ranges import copy_ranges
from ..native.ffi import array_at
from ..native.loader import address_of
from ..tasks.blocks import as_array
from . import arrays, images
from .driver import Gpu, Handle, driver
from .state import GpuState

RANGES_IMAGE = images.built_in("memcpy", "ranges", RANGES)
# The most staging memory that stays allocated for each GPU between copies.
_MOST_IDLE_BYTES = 64 << 20
# Tiles are short, so a larger grid than usual evens out its last wave.
_BLOCKS_PER_SLOT = 8


class _Tables:
    """A lane's room for a table of ranges, in pinned memory and on the GPU."""

    size = 0

    def reserve(self, gpu: Gpu, size: int) -> None:
        if size > self.size:
            size = 1 << (size - 1).bit_length()
            self.pinned, self.uploaded = gpu.allocate(size, pinned=True), gpu.allocate(size)
            self.size = size


class RangeCopier:
    """Copies byte ranges to, from or between GPUs.

    A kernel reaches pinned memory directly. Pageable memory and other GPUs are staged through it.
    """

    def __init__(self) -> None:
        self._lanes: dict[str, LanePool] = {}
        #: The largest block of pinned memory that no copy is using, with its size.
        self._staging: dict[Gpu, tuple[int, Handle]] = {}

    def copy(
        self, target: RangeEnd, source: RangeEnd, table: np.ndarray, tiles: int, stream: int | None
    ) -> None:
        ends = [end.argument for end in (target, source) if end.argument]
        is_local = len(ends) == 2 and ends[0].device == ends[1].device
        other = source if target.argument else target
        if is_local or (len(ends) == 1 and arrays.is_pinned(other.array)):
            wait = not is_local or any(end.is_synchronous for end in ends)
            self._launch(ends, target.array, source.array, table, tiles, stream, wait)
            return
        total, offsets = int(table[2].sum()), np.cumsum(table[2]) - table[2]
        gpu = driver().gpu(ends[0].device)
        size, staging = self._staging.pop(gpu, (0, None))
        if staging is None or size < total:
            size = 1 << (total - 1).bit_length()
            staging = gpu.allocate(size, pinned=True)
        between = array_at(staging.value, (total,), np.uint8)
        for end, to, from_, part in (
            (source.argument, between, source.array, np.stack([offsets, *table[1:]])),
            (target.argument, target.array, between, np.stack([table[0], offsets, *table[2:]])),
        ):
            if end:
                own = stream if end is ends[0] else None
                self._launch([end], to, from_, part, tiles, own, wait=True)
            else:
                copy_ranges(to, from_, *part[:3])
        if size <= _MOST_IDLE_BYTES:
            self._staging[gpu] = size, staging

    def _launch(
        self,
        ends: list[DeviceArgument],
        target: np.ndarray,
        source: np.ndarray,
        table: np.ndarray,
        tiles: int,
        chosen: int | None,
        wait: bool,
    ) -> None:
        device, gpu = registry.accelerator(ends[0].device), driver().gpu(ends[0].device)
        streams = [end.stream for end in ends]
        stream = chosen or streams[0] or CU_STREAM_LEGACY
        lanes = self._lanes.get(gpu.name) or self._lanes.setdefault(gpu.name, device.new_lanes())
        function = address_of(images.GpuKernel(RANGES_IMAGE, gpu))
        grid, block = (min(tiles, _BLOCKS_PER_SLOT * gpu.most_blocks), 1, 1), (gpu.threads, 1, 1)
        with lanes.taken(stream, lambda: Lane(device.new_state(), _Tables())) as (
            state,
            tables,
            *_,
        ):
            assert isinstance(state, GpuState)
            tables.reserve(gpu, table.nbytes)
            ends_of_upload = tables.uploaded.value, tables.pinned.value
            ctypes.memmove(tables.pinned.value, table.ctypes.data, table.nbytes)
            words = record(
                RANGES,
                target=target.ctypes.data,
                source=source.ctypes.data,
                table=tables.uploaded.value,
                count=table.shape[1],
                tiles=tiles,
            )
            values = as_array([*words, 0])
            pointers = values.ctypes.data + WORD * np.arange(len(values))
            launch = function, *grid, *block, 0, stream, pointers.ctypes.data, 0
            state.order(streams, inwards=True)
            state.record["uses_host"] = True
            try:
                with gpu.current():
                    submit = gpu.driver.submit
                    submit(DriverFunction.cuMemcpyAsync, *ends_of_upload, table.nbytes, stream)
                    submit(DriverFunction.cuLaunchKernel, *launch)
            except BaseException:
                state.drain()
                raise
            state.order(streams if chosen is None else (), inwards=False)
            state.hold(ends)
            if wait:
                state.wait_for_calls()
