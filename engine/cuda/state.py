"""What a frame holds on one GPU: its streams, and the words in which kernels report a fault."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np

from ...base.abi import WORD, Stream
from ...errors import InputError
from ...jit_kernels.layouts.nvidia import DriverFunction
from ...jit_kernels.layouts.submission import BAD_INDEX, GPU, LANE, MOST_RUNNING
from ..devices.interface import Accelerator, DeviceState
from ..native import loader
from ..native.ffi import array_at, native, now, with_gil
from ..native.routines import built_in
from ..tasks.buffers import BufferSlice
from .driver import Gpu

_TIMED_SEGMENT = built_in("cuda.submission", "timed_segment")
_STREAMS = [stream.name.lower() for stream in Stream]

# The locations of the nodes that can meet a bad index. A kernel reports one's number, from 1.
_locations: dict[str, int] = {}


@functools.cache
def lane_functions() -> SimpleNamespace:
    """Loads the compiled functions of `jit_kernels/cuda/lanes.py`, to be called with the GIL."""
    arities = {"take": 2, "order": 4, "hold": 2, "retire": 2}
    routines = {name: built_in("cuda.lanes", name) for name in arities}
    loader.load(routines.values())
    return SimpleNamespace(**{name: with_gil(routines[name], n) for name, n in arities.items()})


def record_at(address: int) -> np.ndarray:
    return array_at(address, (GPU.itemsize,), np.uint8).view(GPU)


def fault_words(device: str, location: str) -> tuple[BufferSlice, int]:
    """Returns the words in which a kernel reports a bad index, and its number for `location`."""
    words = BufferSlice.of_device_state(device, (GPU.names or ()).index("fault") * WORD)
    return words, _locations.setdefault(location, len(_locations) + 1)


def take_fault(state: np.ndarray) -> InputError | None:
    """Returns and clears the out-of-range index that a kernel has reported, if any."""
    row = state[0]
    if not (number := row["fault"]):
        return None
    row["fault"] = 0
    index, limit = row["fault_index"], row["fault_limit"]
    return InputError(
        f"{list(_locations)[number - 1]}: index {index} is out of range for an axis of size {limit}"
    )


class GpuState(DeviceState):
    def __init__(self, device: Accelerator, gpu: Gpu) -> None:
        self.device, self._gpu = device, gpu
        self._memory = gpu.allocate(GPU.itemsize, pinned=True)
        self.address = self._memory.value
        self.record = record = record_at(self.address)
        self._handles = {name: gpu.new_stream() for name in ("stream", *_STREAMS)}
        self._handles["link"] = gpu.new_event()
        record.view(np.int64)[:] = 0
        record["driver"], record["context"] = gpu.driver.table.ctypes.data, gpu.context
        for name, handle in self._handles.items():
            record[name] = handle.value
        #: The `LANE` record, which is all zeros until `open_lane`.
        self.lane = np.zeros(1, LANE)

    def open_lane(self) -> None:
        self._events = [self._gpu.new_event() for _ in range(MOST_RUNNING)]
        self._event_table = np.array([event.value for event in self._events], np.int64)
        self._held: list[object] = [None] * MOST_RUNNING
        self.lane["gpu"], self.lane["held"] = self.address, id(self._held)
        self.lane["events"] = self._event_table.ctypes.data

    def order(self, streams: Iterable[int | None], *, inwards: bool) -> None:
        table = np.array([stream or 0 for stream in streams], np.int64)
        self._call("order", self.address, table.ctypes.data, len(table), inwards)

    def hold(self, held: object) -> None:
        self._call("hold", self.lane.ctypes.data, id(held))

    def wait_for_calls(self) -> None:
        if self.lane["retired"] < self.lane["started"]:
            self._call("retire", self.lane.ctypes.data, 0)

    def forget_arenas(self) -> None:
        self.record["epoch"] += 1

    def error(self, status: int) -> Exception:
        fault = take_fault(self.record) if status == BAD_INDEX else None
        return fault or self._gpu.driver.error(f"waiting for {self._gpu.name}", status)

    def synchronize(self) -> None:
        self._gpu.call(DriverFunction.cuStreamSynchronize, self.record["stream"].item())

    def drain(self) -> None:
        self._gpu.release(DriverFunction.cuStreamSynchronize, self.record["stream"].item())
        self.record["fault"] = 0

    def run_timed(self, count: int, location: str, block: np.ndarray) -> list[tuple[int, int]]:
        """Runs a segment, and returns the start and end of each command in nanoseconds.

        Events in a CUDA graph cannot be timed, so the commands go straight to the streams.
        """
        gpu, issue = self._gpu, native(_TIMED_SEGMENT, 2)
        events = [gpu.new_event(timed=True) for _ in range(2 * count)]
        handles = np.array([event.value for event in events], np.int64)
        self.synchronize()
        with gpu.current():
            origin, status = now(), issue(block.ctypes.data, handles.ctypes.data)
        for name in _STREAMS:
            gpu.call(DriverFunction.cuStreamSynchronize, self._handles[name].value)
        if status:
            raise gpu.driver.error(location, status)
        times = [origin + gpu.nanoseconds_between(events[0], event) for event in events]
        return list(zip(times[::2], times[1::2], strict=True))

    def _call(self, name: str, *arguments: int) -> None:
        """Calls one of `lane_functions`, and raises if it fails.

        A failure first drains the stream, since nothing keeps the running work's memory alive.
        """
        function = getattr(lane_functions(), name)
        with self._gpu.current():
            status = function(*arguments)
        if status:
            if self.lane["is_taken"]:
                self.drain()
            raise self.error(status)
