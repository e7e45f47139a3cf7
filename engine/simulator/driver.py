"""The simulated CUDA driver, as a table of C callbacks."""

from __future__ import annotations

import ctypes
import inspect
import os
import threading
from collections.abc import Callable

import numpy as np

from ...jit_kernels.layouts import nvidia
from ...jit_kernels.layouts.nvidia import BlasFunction, DriverFunction
from ..native import forks
from .blas import SimulatedBlas
from .gpus import DEVICE_COUNT, LoadedKernel, SimulatedGpus, SimulatedKernel
from .graphs import Graphs
from .objects import DriverFailure, put, require
from .streams import Event, SimulatedStream, StreamPoint

# The attributes of an H100, but with one multiprocessor.
_ATTRIBUTES = {
    nvidia.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: 1,
    nvidia.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
    nvidia.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 0,
    nvidia.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: 227 << 10,
}
_NAMES = {code: name.encode() for name, code in vars(nvidia).items() if "_ERROR_" in name}
_NOT_INITIALIZED = 3
_HARMLESS = {"cuGetErrorName", "cuCtxPushCurrent", "cuCtxPopCurrent"}


class SimulatedDriver(SimulatedGpus):
    """The simulated driver. Each method named in `DriverFunction` is that driver function."""

    def __init__(self) -> None:
        super().__init__()
        #: The statuses for the next calls of a function to return.
        self.injected: dict[str, list[int]] = {}
        self.sticky, self.last_problem = 0, ""
        self._kernels: list[SimulatedKernel] = []
        self._lock, self._process = forks.new_lock(), os.getpid()
        self.graphs, self.blas = Graphs(self), SimulatedBlas(self)
        self._callbacks: list[object] = []
        self.addresses = [self._address(function.name) for function in DriverFunction]
        self.blas_addresses = [self._address(function.name) for function in BlasFunction]

    def function_named(self, name: str) -> Callable[..., int | None]:
        return next(getattr(x, name) for x in (self, self.graphs, self.blas) if hasattr(x, name))

    def image_of(self, kernel: SimulatedKernel) -> bytes:
        with self._lock:
            self._kernels.append(kernel)
            return str(len(self._kernels) - 1).encode()

    def adopt(self, array: np.ndarray) -> None:
        """Registers a device array of Numba's simulator as memory of the first GPU."""
        with self._lock:
            self.memory.adopt(array)

    def hold(self, stream: int) -> StreamPoint:
        """Blocks a stream of the first GPU until the caller marks the returned point as passed."""
        self.streams.wait(self._stream_on(0, stream), mark := StreamPoint())
        return mark

    def _address(self, name: str) -> int:
        method = self.function_named(name)

        def guarded(*arguments: int) -> int:
            # A finalizer may run on a kernel's thread, while the launching thread holds the lock.
            if hasattr(threading.current_thread(), "blockIdx"):
                return 0
            with self._lock:
                self.calls[name] += 1
                try:
                    # A thread that a fork left behind may have been half-way through a call.
                    is_ours = name in _HARMLESS or os.getpid() == self._process
                    require(is_ours, "CUDA cannot be used across a fork", _NOT_INITIALIZED)
                    injected = self.injected.get(name) or [0]
                    if name not in _HARMLESS and (status := self.sticky or injected.pop(0)):
                        raise DriverFailure(status, self.last_problem if self.sticky else "")
                    return method(*arguments) or 0
                except DriverFailure as failure:
                    self.last_problem = str(failure)
                    self.sticky = failure.status if failure.status in nvidia.STICKY else 0
                    return failure.status
                except BaseException as error:  # ctypes would print it, and return anything.
                    self.sticky = nvidia.CUDA_ERROR_LAUNCH_FAILED
                    self.last_problem = f"{type(error).__name__}: {error}"
                    return self.sticky

        parameters = [ctypes.c_int64] * len(inspect.signature(method).parameters)
        self._callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(guarded))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0

    def _uncaptured(self, handle: int) -> SimulatedStream:
        stream, status = self.stream(handle), nvidia.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        require(stream.captured is None, "the stream is being captured", status)
        return stream

    def _own_event(self, handle: int) -> Event:
        event, status = self.handles.get(handle, Event), nvidia.CUDA_ERROR_INVALID_HANDLE
        require(event.device == self.device, "the event is of another context", status)
        return event

    def cuInit(self, flags: int) -> None:
        pass

    def cuGetErrorName(self, status: int, result: int) -> None:
        ctypes.c_char_p.from_address(result).value = _NAMES.get(status)

    def cuDeviceGetCount(self, result: int) -> None:
        put(result, DEVICE_COUNT, ctypes.c_int)

    def cuDeviceGet(self, result: int, ordinal: int) -> None:
        put(result, ordinal, ctypes.c_int)

    def cuDeviceGetAttribute(self, result: int, attribute: int, device: int) -> None:
        put(result, _ATTRIBUTES[attribute], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, result: int, device: int) -> None:
        put(result, device + 1)

    def cuCtxPushCurrent(self, context: int) -> None:
        self._contexts.append(context)

    def cuCtxPopCurrent(self, result: int) -> None:
        put(result, self._contexts.pop())

    def cuPointerGetAttribute(self, result: int, attribute: int, address: int) -> None:
        put(result, self.memory.block(address, 0).device or 0, ctypes.c_int)

    def cuMemAlloc(self, result: int, size: int) -> None:
        put(result, self.memory.allocate(size, self.device))

    def cuMemHostAlloc(self, result: int, size: int, flags: int) -> None:
        put(result, self.memory.allocate(size, None))

    def cuMemFree(self, address: int) -> None:
        """Frees at once, so queued work that uses the memory fails. The real driver may wait."""
        self.memory.free(address)

    cuMemFreeHost = cuMemFree

    def cuMemcpy(self, target: int, source: int, size: int) -> None:
        is_known = self.memory.find(target, size) or self.memory.find(source, size)
        require(is_known, "neither end of the copy is in an allocation")
        self.cuStreamSynchronize(nvidia.CU_STREAM_LEGACY)
        ctypes.memmove(target, source, size)

    def cuMemcpyAsync(self, target: int, source: int, size: int, stream: int) -> None:
        self.streams.add(self.stream(stream), self.copy(target, source, size))

    def cuModuleLoadData(self, result: int, image: int) -> None:
        kernel = self._kernels[int(ctypes.string_at(image))]
        put(result, self.handles.add(LoadedKernel(self.device, kernel)))

    def cuModuleGetFunction(self, result: int, module: int, name: int) -> None:
        put(result, module)

    def cuFuncGetAttribute(self, result: int, attribute: int, function: int) -> None:
        found = self.handles.get(function, LoadedKernel)
        values = {
            nvidia.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: found.most_threads,
            nvidia.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: found.static_shared_bytes,
        }
        require(attribute in values, "an unknown attribute")
        put(result, values[attribute], ctypes.c_int)

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        found = self.handles.get(function, LoadedKernel)
        limit = _ATTRIBUTES[nvidia.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN]
        is_known = attribute == nvidia.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        fits = value + found.static_shared_bytes <= limit
        require(is_known and fits, f"attribute {attribute} cannot be {value}")
        found.most_shared_bytes = value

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
        grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        self.streams.add(
            self.stream(stream), self.kernel(function, grid, block, shared, parameters)
        )

    def cuStreamCreate(self, result: int, flags: int) -> None:
        put(result, self.handles.add(SimulatedStream(self.device)))

    def cuStreamDestroy(self, stream: int) -> None:
        self.handles.destroy(stream, SimulatedStream)

    def cuStreamGetId(self, stream: int, result: int) -> None:
        put(result, self.stream(stream).id)

    def cuStreamSynchronize(self, stream: int) -> None:
        queue = self._uncaptured(stream)
        self.streams.run_until(lambda: not queue.work)

    def cuEventCreate(self, result: int, flags: int) -> None:
        put(result, self.handles.add(Event(self.device)))

    def cuEventDestroy(self, event: int) -> None:
        self.handles.destroy(event, Event)

    def cuEventRecord(self, event: int, stream: int) -> None:
        self._own_event(event).mark = self.streams.record(self._uncaptured(stream))

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self.streams.wait(self._uncaptured(stream), self.handles.get(event, Event).mark)

    def cuEventQuery(self, event: int) -> int:
        return 0 if self._own_event(event).mark.passed else nvidia.CUDA_ERROR_NOT_READY

    def cuEventSynchronize(self, event: int) -> None:
        mark = self._own_event(event).mark
        self.streams.run_until(lambda: mark.passed)

    def cuEventElapsedTime(self, result: int, first: int, second: int) -> int:
        start, end = (self._own_event(event).mark for event in (first, second))
        ctypes.c_float.from_address(result).value = (end.time - start.time) * 1e3
        return 0 if start.passed and end.passed else nvidia.CUDA_ERROR_NOT_READY
