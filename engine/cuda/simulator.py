"""A strict simulated driver, which runs kernels on Numba's CUDA simulator.

It defers all work until something waits for it, poisons new memory, and checks bounds, alignment
and which device touches what. So a missing wait gives a wrong answer, as it might on a GPU.
"""

from __future__ import annotations

import bisect
import ctypes
import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...abi import DriverFunction
from ..native.allocation import allocate
from .driver import LEGACY_STREAM, NOT_READY, STICKY
from .simulated_streams import Capture, DriverFailure, Mark, Queue, Streams, Work

_DEVICES = 2
_MOST_BYTES = 1 << 32
_ATTRIBUTES = {16: 1, 75: 9, 76: 0}
_NAMES = {
    1: b"CUDA_ERROR_INVALID_VALUE",
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    46: b"CUDA_ERROR_DEVICE_UNAVAILABLE",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    400: b"CUDA_ERROR_INVALID_HANDLE",
    700: b"CUDA_ERROR_ILLEGAL_ADDRESS",
    702: b"CUDA_ERROR_LAUNCH_TIMEOUT",
    716: b"CUDA_ERROR_MISALIGNED_ADDRESS",
    719: b"CUDA_ERROR_LAUNCH_FAILED",
}
_HARMLESS = {"cuGetErrorName", "cuCtxPushCurrent", "cuCtxPopCurrent"}

#: Decodes a launch's parameter pointers, grid, block and shared bytes into something to run.
SimulatedKernel = Callable[[int, tuple[int, ...], tuple[int, ...], int], Callable[[], None]]


@dataclass(frozen=True)
class _Block:
    start: int
    end: int
    #: None for pinned memory.
    device: int | None
    owner: Any


def _put(pointer: int, value: int) -> None:
    ctypes.c_int64.from_address(pointer).value = value


class SimulatedDriver:
    """Each method named as in `DriverFunction` is that function of the driver."""

    def __init__(self) -> None:
        self.streams = Streams()
        #: By function, and also "H2D", "D2H" and "D2D" for the transfers that have run.
        self.calls: Counter[str] = Counter()
        #: The statuses for the next calls of a function to return.
        self.injected: dict[str, list[int]] = {}
        self.sticky, self.last_problem = 0, ""
        self._blocks: list[_Block] = []
        self._objects: dict[int, Any] = {}
        self._handles = itertools.count(1000)
        self._legacy = [Queue(device) for device in range(_DEVICES)]
        self._threads = threading.local()
        self._lock = threading.RLock()
        self._callbacks = [self._callback(function.name) for function in DriverFunction]
        self.addresses = [ctypes.cast(c, ctypes.c_void_p).value or 0 for c in self._callbacks]

    def image_of(self, kernel: SimulatedKernel) -> bytes:
        return str(self._handle(kernel)).encode()

    def adopt(self, array: np.ndarray) -> None:
        """Takes the memory of one of the Numba simulator's device arrays as the first GPU's."""
        low, high = np.lib.array_utils.byte_bounds(array)
        with self._lock:
            self._blocks = [
                b for b in self._blocks if b.owner is not None or b.end <= low or high <= b.start
            ]
            bisect.insort(self._blocks, _Block(low, high, 0, None), key=lambda block: block.start)

    def hold(self, stream: int) -> Mark:
        """Stops a stream of the first GPU until the mark is set as passed."""
        queue = self._legacy[0] if stream == LEGACY_STREAM else self._objects[stream]
        self.streams.add(queue, Work("wait", awaits=(mark := Mark())))
        return mark

    def check(self, address: int, size: int, alignment: int = 0) -> None:
        """Raises unless the running kernel may touch these bytes."""
        if self._block(address, size, 700).device not in (None, self.streams.device):
            raise DriverFailure(
                700, f"a kernel on GPU {self.streams.device} touches another's memory"
            )
        if address % (alignment or size):
            raise DriverFailure(716, f"{size} bytes at {address:#x}")

    def _callback(self, name: str) -> Any:
        method = getattr(self, name)

        def guarded(*arguments: int) -> int:
            # A finalizer may run on a kernel's thread, while the launching thread holds the lock.
            if hasattr(threading.current_thread(), "blockIdx"):
                return 0
            with self._lock:
                self.calls[name] += 1
                try:
                    injected = self.injected.get(name) or [0]
                    if name not in _HARMLESS and (status := self.sticky or injected.pop(0)):
                        raise DriverFailure(status, self.last_problem * bool(self.sticky))
                    return method(*arguments) or 0
                except DriverFailure as failure:
                    self.last_problem = str(failure)
                    self.sticky = failure.status if failure.status in STICKY else 0
                    return failure.status
                except BaseException as error:  # ctypes would print it, and return anything.
                    self.sticky, self.last_problem = 719, f"{type(error).__name__}: {error}"
                    return self.sticky

        parameters = [ctypes.c_int64] * len(inspect.signature(method).parameters)
        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(guarded)

    def _handle(self, item: Any) -> int:
        self._objects[handle := next(self._handles)] = item
        return handle

    def _object(self, handle: int) -> Any:
        if handle not in self._objects:
            raise DriverFailure(400, f"nothing has the handle {handle}")
        return self._objects[handle]

    def _destroy(self, handle: int) -> None:
        self._object(handle)
        del self._objects[handle]

    @property
    def _contexts(self) -> list[int]:
        return vars(self._threads).setdefault("contexts", [])

    @property
    def _device(self) -> int:
        if not self._contexts:
            raise DriverFailure(201, "no context is current")
        return self._contexts[-1] - 1

    def _queue(self, stream: int) -> Queue:
        queue = self._legacy[self._device] if stream in (0, LEGACY_STREAM) else self._object(stream)
        if queue.device != self._device:
            raise DriverFailure(400, "the stream is of another context")
        return queue

    def _find(self, address: int, size: int) -> _Block | None:
        position = bisect.bisect(self._blocks, address, key=lambda block: block.start)
        inside = position and address + size <= self._blocks[position - 1].end
        return self._blocks[position - 1] if inside else None

    def _block(self, address: int, size: int, status: int = 1) -> _Block:
        if (block := self._find(address, size)) is None:
            raise DriverFailure(status, f"{size} bytes at {address:#x} are in no allocation")
        return block

    def _allocate(self, result: int, size: int, device: int | None) -> None:
        if not 0 < size <= _MOST_BYTES:
            raise DriverFailure(2 if size else 1)
        memory = allocate(size)[:size]
        memory.fill(0xFF)
        start = memory.ctypes.data
        self._blocks = [b for b in self._blocks if b.end <= start or start + size <= b.start]
        bisect.insort(
            self._blocks, _Block(start, start + size, device, memory), key=lambda b: b.start
        )
        _put(result, start)

    def cuInit(self, flags: int) -> None:
        pass

    def cuGetErrorName(self, status: int, result: int) -> None:
        ctypes.c_char_p.from_address(result).value = _NAMES.get(status)

    def cuDeviceGetCount(self, result: int) -> None:
        _put(result, _DEVICES)

    def cuDeviceGet(self, result: int, ordinal: int) -> None:
        _put(result, ordinal)

    def cuDeviceGetAttribute(self, result: int, attribute: int, device: int) -> None:
        _put(result, _ATTRIBUTES[attribute])

    def cuDevicePrimaryCtxRetain(self, result: int, device: int) -> None:
        _put(result, device + 1)

    def cuCtxPushCurrent(self, context: int) -> None:
        self._contexts.append(context)

    def cuCtxPopCurrent(self, result: int) -> None:
        _put(result, self._contexts.pop())

    def cuPointerGetAttribute(self, result: int, attribute: int, address: int) -> None:
        _put(result, self._block(address, 0).device or 0)

    def cuMemAlloc(self, result: int, size: int) -> None:
        self._allocate(result, size, self._device)

    def cuMemHostAlloc(self, result: int, size: int, flags: int) -> None:
        self._allocate(result, size, None)

    def cuMemFree(self, address: int) -> None:
        """It does not wait, as the real one may, so work that is still queued then fails."""
        self._blocks = [block for block in self._blocks if block.start != address]

    cuMemFreeHost = cuMemFree

    def cuMemcpy(self, target: int, source: int, size: int) -> None:
        if not (self._find(target, size) or self._find(source, size)):
            raise DriverFailure(1, "neither end of the copy is in an allocation")
        self.cuStreamSynchronize(LEGACY_STREAM)
        ctypes.memmove(target, source, size)

    def cuMemcpyAsync(self, target: int, source: int, size: int, stream: int) -> None:
        """Pageable memory is refused, since a real copy from it may block."""
        ends = ["H" if self._block(end, size).device is None else "D" for end in (source, target)]

        def run() -> None:
            for end in source, target:
                self._block(end, size, 700)
            self.calls["2".join(ends)] += 1
            ctypes.memmove(target, source, size)

        self.streams.add(self._queue(stream), Work("copy", run))

    def cuModuleLoadData(self, result: int, image: int) -> None:
        _put(result, self._handle((self._device, self._object(int(ctypes.string_at(image))))))

    def cuModuleGetFunction(self, result: int, module: int, name: int) -> None:
        _put(result, module)

    def cuLaunchKernel(
        self,
        function: int,
        grid_x: int,
        grid_y: int,
        grid_z: int,
        block_x: int,
        block_y: int,
        block_z: int,
        shared: int,
        stream: int,
        parameters: int,
        extra: int,
    ) -> None:
        device, kernel = self._object(function)
        grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        if device != self._device or min(*grid, *block) < 1 or block_x * block_y * block_z > 1024:
            raise DriverFailure(1, f"cannot launch grid {grid} of block {block} here")
        self.streams.add(
            self._queue(stream), Work("kernel", kernel(parameters, grid, block, shared))
        )

    def cuStreamCreate(self, result: int, flags: int) -> None:
        _put(result, self._handle(Queue(self._device)))

    def cuStreamSynchronize(self, stream: int) -> None:
        queue = self._queue(stream)
        self.streams.run_until(lambda: not queue.work)

    def cuEventCreate(self, result: int, flags: int) -> None:
        _put(result, self._handle([self._device, Mark(passed=True)]))

    def cuEventRecord(self, event: int, stream: int) -> None:
        queue, state = self._queue(stream), self._object(event)
        if state[0] != queue.device:
            raise DriverFailure(400, "the event is of another context")
        state[1] = Mark(capture=queue.capture)
        self.streams.add(queue, Work("record", passes=state[1]))

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        queue, mark = self._queue(stream), self._object(event)[1]
        if mark.capture and not queue.capture:
            queue.capture, mark.capture.branches[queue] = mark.capture, []
        if mark.capture is not queue.capture:
            raise DriverFailure(905, "a captured stream waits for work outside its capture")
        self.streams.add(queue, Work("wait", awaits=mark))

    def cuEventQuery(self, event: int) -> int:
        return 0 if self._object(event)[1].passed else NOT_READY

    def cuEventSynchronize(self, event: int) -> None:
        mark = self._object(event)[1]
        self.streams.run_until(lambda: mark.passed)

    def cuEventElapsedTime(self, result: int, first: int, second: int) -> int:
        start, end = (self._object(event)[1] for event in (first, second))
        ctypes.c_float.from_address(result).value = (end.time - start.time) * 1e3
        return 0 if start.passed and end.passed else NOT_READY

    def cuStreamBeginCapture(self, stream: int, mode: int) -> None:
        queue = self._queue(stream)
        if queue in self._legacy or queue.capture:
            raise DriverFailure(900, "this stream cannot be captured")
        queue.capture = Capture({queue: []})

    def cuStreamEndCapture(self, stream: int, result: int) -> None:
        if (capture := self._queue(stream).capture) is None:
            raise DriverFailure(401, "the stream is not being captured")
        for queue in capture.branches:
            queue.capture = None
        if not capture.is_joined():
            raise DriverFailure(904, "a captured stream was not joined")
        _put(result, self._handle(capture))

    def cuGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> None:
        _put(result, self._handle(self._object(graph)))

    def cuGraphExecUpdate(self, executable: int, graph: int, info: int) -> int:
        if self._object(executable).topology != self._object(graph).topology:
            return 910
        self._objects[executable] = self._objects[graph]
        return 0

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        self.streams.launch(self._object(executable), self._queue(stream))

    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = _destroy
