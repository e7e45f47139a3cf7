"""What a frame holds on one GPU: its streams, and the words in which kernels report a fault."""

from __future__ import annotations

import numpy as np

from ... import abi
from ...abi import WORD, DriverFunction
from ...errors import InputError
from ..devices.interface import Accelerator, DeviceState
from ..native.ffi import array_at, native, now
from ..native.routines import built_in
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Segment, Task
from .driver import Gpu

_TIMED_SEGMENT = built_in("cuda.submission", "timed_segment")
_CAPTURE_STREAMS = "capture", "upload", "download"

# The locations of the nodes that can meet a bad index. A kernel reports one's number, from 1.
_locations: dict[str, int] = {}


def record_at(address: int) -> np.ndarray:
    return array_at(address, (abi.GPU.itemsize,), np.uint8).view(abi.GPU)


def fault_words(device: str, location: str) -> tuple[BufferSlice, int]:
    """Where a kernel reports a bad index, and the number by which it names `location`."""
    offset = (abi.GPU.names or ()).index("fault") * WORD
    return BufferSlice.of_device_state(device, offset), _locations.setdefault(
        location, len(_locations) + 1
    )


def take_fault(state: np.ndarray) -> InputError | None:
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
        self._memory = gpu.allocate(abi.GPU.itemsize, pinned=True)
        self.address = self._memory.value
        self._record = record = record_at(self.address)
        self._streams = {name: gpu.new_stream() for name in ("stream", *_CAPTURE_STREAMS)}
        self.own_stream = self._streams["stream"].value
        record.view(np.int64)[:] = 0
        record["driver"], record["context"] = gpu.driver.table.ctypes.data, gpu.context
        for name, stream in self._streams.items():
            record[name] = stream.value

    def use_stream(self, stream: int) -> None:
        self._record["stream"] = stream

    def synchronize(self) -> None:
        self._gpu.call(DriverFunction.cuStreamSynchronize, self._record["stream"].item())

    def drain(self) -> None:
        self._gpu.release(DriverFunction.cuStreamSynchronize, self._record["stream"].item())
        self._record["fault"] = 0

    def take_fault(self) -> InputError | None:
        return take_fault(self._record)

    def run_timed(self, task: Task, block: np.ndarray) -> list[tuple[int, int]]:
        """Events in a CUDA graph cannot be timed, so the commands go to the streams themselves."""
        assert isinstance(task.origin, Segment)
        gpu, issue = self._gpu, native(_TIMED_SEGMENT, 2)
        events = [gpu.new_event(timed=True) for _ in range(2 * len(task.origin.commands))]
        handles = np.array([event.value for event in events], np.int64)
        self.synchronize()
        with gpu.current():
            origin, status = now(), issue(block.ctypes.data, handles.ctypes.data)
        for name in _CAPTURE_STREAMS:
            gpu.call(DriverFunction.cuStreamSynchronize, self._streams[name].value)
        if status:
            raise gpu.driver.error(task.location, status)
        times = [origin + gpu.nanoseconds_between(events[0], event) for event in events]
        return list(zip(times[::2], times[1::2], strict=True))
