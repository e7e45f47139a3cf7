"""`copy_ranges` where an end is on a GPU."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from ...abi import WORD, DriverFunction
from ...jit_kernels.layouts.arguments import GPU_RANGES
from ..devices import registry
from ..devices.interface import DeviceArgument, RangeEnd
from ..devices.pending import PendingWork
from ..devices.ranges import copy_ranges
from ..native.ffi import array_at
from ..native.loader import address_of
from ..tasks.blocks import as_array, record
from . import arrays, images
from .driver import LEGACY_STREAM, Gpu, Handle, driver

_IMAGE = images.built_in("memcpy", "ranges", GPU_RANGES)
# Per size of staging or table memory.
_MOST_IDLE_BYTES = 64 << 20
# Tiles are short, so a larger grid than usual evens out its last wave.
_BLOCKS_PER_SLOT = 8


class RangeCopier:
    """A kernel reaches pinned memory directly. Other host memory and other GPUs go through it."""

    def __init__(self) -> None:
        self._pending = PendingWork()
        self._idle: dict[tuple[Gpu, bool, int], list[Handle]] = {}
        self._lock = threading.Lock()

    def copy(
        self, target: RangeEnd, source: RangeEnd, table: np.ndarray, tiles: int, stream: int | None
    ) -> None:
        self._pending.retire()
        ends = [end.argument for end in (target, source) if end.argument]
        is_local = len(ends) == 2 and ends[0].device == ends[1].device
        other = source if target.argument else target
        if is_local or (len(ends) == 1 and arrays.is_pinned(other.array)):
            wait = not is_local or any(end.is_synchronous for end in ends)
            self._launch(ends, target.array, source.array, table, tiles, stream, wait)
            return
        total, offsets = int(table[2].sum()), np.cumsum(table[2]) - table[2]
        staging, give_back = self._borrow(driver().gpu(ends[0].device), True, total)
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
        give_back()

    def _borrow(self, gpu: Gpu, pinned: bool, size: int) -> tuple[Handle, Callable[[], None]]:
        """Memory of the next power of two, and what gives it back. A few small blocks are kept."""
        size = 1 << (size - 1).bit_length()
        with self._lock:
            idle = self._idle.setdefault((gpu, pinned, size), [])
            memory = idle.pop() if idle else gpu.allocate(size, pinned=pinned)

        def give_back() -> None:
            if size * (len(idle) + 1) <= _MOST_IDLE_BYTES:
                idle.append(memory)

        return memory, give_back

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
        stream = chosen or streams[0] or LEGACY_STREAM
        pinned, give_back_pinned = self._borrow(gpu, True, table.nbytes)
        uploaded, give_back_uploaded = self._borrow(gpu, False, table.nbytes)
        ctypes.memmove(pinned.value, table.ctypes.data, table.nbytes)
        words = record(
            GPU_RANGES,
            target=target.ctypes.data,
            source=source.ctypes.data,
            table=uploaded.value,
            count=table.shape[1],
            tiles=tiles,
        )
        values = as_array([*words, 0])
        pointers = values.ctypes.data + WORD * np.arange(len(values))
        function = address_of(images.Function(_IMAGE, gpu))
        grid, block = (min(tiles, _BLOCKS_PER_SLOT * gpu.most_blocks), 1, 1), (gpu.threads, 1, 1)
        launch = function, *grid, *block, 0, stream, pointers.ctypes.data, 0
        self._pending.order(device, streams, [stream])
        with gpu.current():
            gpu.driver.submit(
                DriverFunction.cuMemcpyAsync, uploaded.value, pinned.value, table.nbytes, stream
            )
            gpu.driver.submit(DriverFunction.cuLaunchKernel, *launch)
        if chosen is None:
            self._pending.order(device, [stream], streams)

        def on_done() -> None:
            give_back_pinned()
            give_back_uploaded()

        self._pending.add(device, stream, ends, on_done)
        if wait:
            gpu.call(DriverFunction.cuStreamSynchronize, stream)
            self._pending.retire()
