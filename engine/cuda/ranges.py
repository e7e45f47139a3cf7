"""`copy_ranges`: many byte ranges in one submission, between any two devices."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import numpy as np

from ...abi import WORD, DriverFunction
from ...errors import InputError
from ...jit_kernels.layouts.arguments import GPU_RANGES, RANGES, RangeFault
from ..native import routines
from ..native.ffi import native
from ..native.loader import address_of
from ..tasks.blocks import record
from . import arrays, images
from .arrays import OnGpu
from .driver import LEGACY_STREAM, Gpu, Handle, driver
from .flights import Flights

_CHECK, _COPY = routines.built_in("cpu.ranges", "check"), routines.built_in("cpu.ranges", "copy")
_IMAGE = images.built_in("memcpy", "ranges", GPU_RANGES)
_COLUMNS = {name: position for position, name in enumerate(RANGES.names or ())}
# Per size of staging or table memory.
_MOST_IDLE_BYTES = 64 << 20
# Tiles are short, so a larger grid than usual evens out its last wave.
_BLOCKS_PER_SLOT = 8
_FAULTS: dict[int, str] = {
    RangeFault.TARGET: "range {culprit} does not lie within the {target_size} bytes of dst",
    RangeFault.SOURCE: "range {culprit} does not lie within the {source_size} bytes of src",
    RangeFault.OVERLAP: "ranges {culprit} and {other} overlap in dst",
    RangeFault.READS_WRITTEN: "range {culprit} reads bytes that range {other} writes",
}


def copy_ranges(
    dst: Any, src: Any, dst_offsets: Any, src_offsets: Any, sizes: Any, *, stream: Any = None
) -> None:
    """Copies `sizes[i]` bytes from `src_offsets[i]` of `src` to `dst_offsets[i]` of `dst`.

    Both arrays are contiguous, on the host or on a GPU. A range out of bounds, or one that is
    written twice or both read and written, is an error before any byte moves. The call returns
    once host memory is safe to read or reuse; a copy within one GPU may still be running.
    """
    (target, on_target), (source, on_source) = _end("dst", dst), _end("src", src)
    if not target.flags.writeable:
        raise InputError("copy_ranges: expected a writable dst, got a read-only one")
    table = _table(dst_offsets, src_offsets, sizes)
    block = _checked(target, source, table)
    total, tiles = block[_COLUMNS["total"]], block[_COLUMNS["tiles"]]
    if on_target is None and on_source is None:
        _kernel(_COPY)(ctypes.addressof(block), 0, 1)
    elif total:
        chosen = None if stream is None else arrays.stream_handle(stream)
        _gpu_copies().copy(target, on_target, source, on_source, table[:4], total, tiles, chosen)


_kernel = functools.cache(native)


def _end(name: str, item: Any) -> tuple[np.ndarray, OnGpu | None]:
    found = arrays.on_gpu(item)
    array = found.stand_in if found else item
    if not isinstance(array, np.ndarray) and hasattr(item, "__dlpack__"):
        array = np.from_dlpack(item)
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous or array.dtype.hasobject:
        came = "one that is not" if isinstance(array, np.ndarray) else type(item).__name__
        raise InputError(
            f"copy_ranges: expected a contiguous array of plain data as {name}, got {came}"
        )
    return array, found


def _table(*columns: Any) -> np.ndarray:
    """The three columns, then room for the first tiles and for sorting."""
    given = list(map(np.asarray, columns))
    if any(
        c.ndim != 1 or len(c) != len(given[0]) or (c.dtype.kind not in "iu" and c.size)
        for c in given
    ):
        came = ", ".join(f"{column.dtype}{list(column.shape)}" for column in given)
        raise InputError(f"copy_ranges: expected three lists of integers of one length, got {came}")
    table = np.empty((6, len(given[0])), np.int64)
    table[0], table[1], table[2] = given
    return table


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _checked(target: np.ndarray, source: np.ndarray, table: np.ndarray) -> Any:
    first, row = _address(table), table.shape[1] * WORD
    rows = ("targets", "sources", "sizes", "first_tiles", "scratch")
    words: list[Any] = record(
        RANGES,
        target=_address(target),
        source=_address(source),
        target_size=target.nbytes,
        source_size=source.nbytes,
        shares_memory=np.may_share_memory(target, source),
        count=table.shape[1],
        **{name: first + number * row for number, name in enumerate(rows)},
        **dict.fromkeys(("tiles", "total", "culprit", "other"), 0),
    )
    block = (ctypes.c_int64 * len(words))(*words)
    if fault := _kernel(_CHECK)(ctypes.addressof(block), 0, 1):
        values = dict(zip(_COLUMNS, block, strict=True))
        at, size = table[:2, values["culprit"]], table[2, values["culprit"]]
        raise InputError(
            f"copy_ranges: {_FAULTS[fault].format(**values)}: {size} bytes from {at[1]} to {at[0]}"
        )
    return block


class _GpuCopies:
    """A kernel reaches pinned memory directly. Other host memory and other GPUs go through it."""

    def __init__(self) -> None:
        self._flights = Flights()
        self._idle: dict[tuple[Gpu, bool, int], list[Handle]] = {}
        self._lock = threading.Lock()

    def copy(
        self,
        target: np.ndarray,
        on_target: OnGpu | None,
        source: np.ndarray,
        on_source: OnGpu | None,
        table: np.ndarray,
        total: int,
        tiles: int,
        stream: int | None,
    ) -> None:
        self._flights.land()
        ends = [end for end in (on_target, on_source) if end]
        is_local = len(ends) == 2 and ends[0].device == ends[1].device
        if is_local or (len(ends) == 1 and arrays.is_pinned(source if on_target else target)):
            wait = not is_local or any(arrays.is_simulators(end.source) for end in ends)
            self._launch(ends, _address(target), _address(source), table, tiles, stream, wait)
            return
        staging, give_back = self._borrow(driver().gpu(ends[0].device), True, total)
        packed = np.cumsum(table[2]) - table[2]
        there, back = np.stack([packed, *table[1:]]), np.stack([table[0], packed, *table[2:]])
        between = arrays.array_at(staging.value, (total,), np.uint8)
        for end, to, from_, part in (
            (on_source, between, source, there),
            (on_target, target, between, back),
        ):
            if end:
                own = stream if end is ends[0] else None
                self._launch([end], _address(to), _address(from_), part, tiles, own, wait=True)
            else:
                copy_ranges(to, from_, *part[:3])
        give_back()

    def _borrow(self, gpu: Gpu, pinned: bool, size: int) -> tuple[Handle, Any]:
        """Memory of the next power of two. Only a few small blocks are kept."""
        size = 1 << (size - 1).bit_length()
        with self._lock:
            idle = self._idle.setdefault((gpu, pinned, size), [])
            memory = idle.pop() if idle else gpu.allocate(size, pinned=pinned)
        return (
            memory,
            lambda: idle.append(memory) if size * (len(idle) + 1) <= _MOST_IDLE_BYTES else None,
        )

    def _launch(
        self,
        ends: list[OnGpu],
        target: int,
        source: int,
        table: np.ndarray,
        tiles: int,
        chosen: int | None,
        wait: bool,
    ) -> None:
        gpu, streams = driver().gpu(ends[0].device), [end.stream for end in ends]
        stream = chosen or streams[0] or LEGACY_STREAM
        (pinned, return_pinned), (uploaded, return_uploaded) = (
            self._borrow(gpu, p, table.nbytes) for p in (True, False)
        )
        ctypes.memmove(pinned.value, _address(table), table.nbytes)
        words = record(
            GPU_RANGES,
            target=target,
            source=source,
            table=uploaded.value,
            count=table.shape[1],
            tiles=tiles,
        )
        values = np.array([*words, 0], np.int64)
        pointers = _address(values) + WORD * np.arange(len(values))
        grid, function = (
            min(tiles, _BLOCKS_PER_SLOT * gpu.most_blocks),
            address_of(images.Function(_IMAGE, gpu)),
        )
        self._flights.order(gpu, streams, [stream])
        with gpu.current():
            gpu.driver.submit(
                DriverFunction.cuMemcpyAsync, uploaded.value, pinned.value, table.nbytes, stream
            )
            gpu.driver.submit(
                DriverFunction.cuLaunchKernel,
                function,
                grid,
                1,
                1,
                gpu.threads,
                1,
                1,
                0,
                stream,
                _address(pointers),
                0,
            )
        if chosen is None:
            self._flights.order(gpu, [stream], streams)

        def landed() -> None:
            return_pinned()
            return_uploaded()

        self._flights.add(gpu, stream, ends, landed)
        if wait:
            gpu.call(DriverFunction.cuStreamSynchronize, stream)
            self._flights.land()


_gpu_copies = functools.cache(_GpuCopies)
