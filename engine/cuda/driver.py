"""The table of driver functions, real or simulated, and the GPUs behind it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...base import system
from ...base.abi import MOST_GPUS
from ...base.device_names import ordinal_of
from ...errors import DeviceError, OutOfMemoryError, ThunklineError
from ...jit_kernels.layouts import nvidia
from ...jit_kernels.layouts.gpu import THREADS
from ...jit_kernels.layouts.nvidia import DriverFunction
from ...jit_kernels.layouts.submission import BLAS_ERRORS
from ..native.loader import COMPILE_LOCK

# Statuses worth a retry: memory is short, another process has the device, or the system is not
# ready.
_TRANSIENT = {
    nvidia.CUDA_ERROR_OUT_OF_MEMORY,
    nvidia.CUDA_ERROR_DEVICE_UNAVAILABLE,
    nvidia.CUDA_ERROR_SYSTEM_NOT_READY,
}
_RETRY_SECONDS = 0.001, 0.004, 0.016, 0.064
_OUT_OF_MEMORY = nvidia.CUDA_ERROR_OUT_OF_MEMORY, BLAS_ERRORS + nvidia.CUBLAS_STATUS_ALLOC_FAILED

_ADVICE = "set NUMBA_ENABLE_CUDASIM=1 to use the simulator"


def retried(status: int, submit: Callable[[], int]) -> int:
    """Calls `submit` again, a few times, while `status` is transient. Returns the last status."""
    for seconds in _RETRY_SECONDS:
        if status in _TRANSIENT:
            time.sleep(seconds)
            status = submit()
    return status


class CudaDriver:
    """The CUDA driver, real or simulated, as a table of `DriverFunction` addresses."""

    def __init__(self, addresses: Sequence[int], simulator: Any = None) -> None:
        self.table, self.simulator = np.array(addresses, np.int64), simulator
        self._functions = [ctypes.CFUNCTYPE(ctypes.c_int)(address) for address in addresses]
        self._gpus: dict[str, Gpu] = {}
        self._process = os.getpid()
        self.call(DriverFunction.cuInit, 0)
        self.count = min(self.get(DriverFunction.cuDeviceGetCount), MOST_GPUS)

    def attempt(self, function: DriverFunction, *arguments: int) -> int:
        """Calls a driver function and returns its status, without raising."""
        return self._functions[function](*map(ctypes.c_void_p, arguments))

    def call(self, function: DriverFunction, *arguments: int) -> None:
        if status := self.attempt(function, *arguments):
            raise self.error(function.name, status)

    def submit(self, function: DriverFunction, *arguments: int) -> None:
        """Calls a driver function that enqueues work, and retries transient failures."""
        attempt = functools.partial(self.attempt, function, *arguments)
        if status := retried(attempt(), attempt):
            raise self.error(function.name, status)

    def get(self, function: DriverFunction, *arguments: int) -> int:
        """Calls a driver function whose first parameter points to its result, and returns that."""
        result = ctypes.c_int64()
        self.call(function, ctypes.addressof(result), *arguments)
        return result.value

    def error(self, location: str, status: int) -> ThunklineError:
        """Returns the exception for a status of the driver or of cuBLASLt."""
        name = ctypes.c_char_p()
        self.attempt(DriverFunction.cuGetErrorName, status, ctypes.addressof(name))
        message = f"{location}: {(name.value or b'CUDA error').decode()} ({status})"
        if status > BLAS_ERRORS:
            message = f"{location}: cuBLASLt failed with status {status - BLAS_ERRORS}"
        if self.simulator and self.simulator.last_problem:
            message += f": {self.simulator.last_problem}"
        if status in nvidia.STICKY:
            message += "; this or earlier work broke the CUDA context, so restart the process"
        return (OutOfMemoryError if status in _OUT_OF_MEMORY else DeviceError)(message)

    def gpu(self, device: str) -> Gpu:
        if device not in self._gpus:
            if ordinal_of(device) >= self.count:
                raise DeviceError(
                    f'device "{device}": expected an ordinal below {self.count}, '
                    "the number of GPUs that this process can use"
                )
            with COMPILE_LOCK:
                self._gpus[device] = self._gpus.get(device) or Gpu(self, device)
        return self._gpus[device]

    def device_of(self, address: int) -> str:
        """Returns the name of the GPU that owns `address`.

        An empty array's null counts as cuda:0.
        """
        if not address:
            return "cuda:0"
        attribute = nvidia.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with self.gpu("cuda:0").current():
            return f"cuda:{self.get(DriverFunction.cuPointerGetAttribute, attribute, address)}"

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, which must leave its parent's resources alone."""
        return os.getpid() != self._process


class Gpu:
    """A device's primary context, which Numba, CuPy and PyTorch use too."""

    def __init__(self, driver: CudaDriver, name: str) -> None:
        self.driver, self.name = driver, name
        handle = driver.get(DriverFunction.cuDeviceGet, ordinal_of(name))
        major, minor, processors, self.most_shared_bytes = (
            driver.get(DriverFunction.cuDeviceGetAttribute, attribute, handle)
            for attribute in (
                nvidia.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                nvidia.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                nvidia.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                nvidia.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.capability = major, minor
        self.context = driver.get(DriverFunction.cuDevicePrimaryCtxRetain, handle)
        #: The block size and grid limit of built-in kernels. Both are small in the simulator, where
        #: each CUDA thread is a Python thread.
        self.threads = 4 if driver.simulator else THREADS
        self.most_blocks = processors * (2 if driver.simulator else 16)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call(DriverFunction.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            popped = ctypes.c_int64()
            self.driver.attempt(DriverFunction.cuCtxPopCurrent, ctypes.addressof(popped))

    def call(self, function: DriverFunction, *arguments: int) -> None:
        with self.current():
            self.driver.call(function, *arguments)

    def allocate(self, size: int, *, pinned: bool = False) -> Handle:
        try:
            if pinned:
                return Handle(
                    self,
                    DriverFunction.cuMemFreeHost,
                    DriverFunction.cuMemHostAlloc,
                    max(size, 1),
                    nvidia.CU_MEMHOSTALLOC_PORTABLE | nvidia.CU_MEMHOSTALLOC_DEVICEMAP,
                )
            return Handle(self, DriverFunction.cuMemFree, DriverFunction.cuMemAlloc, max(size, 1))
        except OutOfMemoryError as error:
            where = "pinned memory" if pinned else self.name
            raise OutOfMemoryError(f"{where} cannot give {size:,} bytes") from error

    def new_stream(self) -> Handle:
        return Handle(
            self,
            DriverFunction.cuStreamDestroy,
            DriverFunction.cuStreamCreate,
            nvidia.CU_STREAM_NON_BLOCKING,
        )

    def new_event(self, *, timed: bool = False) -> Handle:
        return Handle(
            self,
            DriverFunction.cuEventDestroy,
            DriverFunction.cuEventCreate,
            0 if timed else nvidia.CU_EVENT_DISABLE_TIMING,
        )

    def nanoseconds_between(self, first: Handle, second: Handle) -> int:
        milliseconds = ctypes.c_float()
        self.call(
            DriverFunction.cuEventElapsedTime,
            ctypes.addressof(milliseconds),
            first.value,
            second.value,
        )
        return round(milliseconds.value * 1e6)

    def copy_now(self, target: int, source: int, size: int) -> None:
        # From pageable memory the copy may return before its bytes have arrived.
        with self.current():
            self.driver.call(DriverFunction.cuMemcpy, target, source, size)
            self.driver.call(DriverFunction.cuStreamSynchronize, nvidia.CU_STREAM_LEGACY)

    def release(self, function: DriverFunction, value: int) -> None:
        """Destroys or drains a handle with `function`, and ignores errors.

        This runs in finalizers, and the next call reports a lost context.
        """
        if value and not self.driver.is_inherited:
            with contextlib.suppress(ThunklineError):
                self.call(function, value)


class Handle:
    """Owns one allocation, stream or event, and frees it when collected.

    In a garbage cycle `__del__` runs after every `weakref.finalize`, so those may still wait for
    work that uses the handle.
    """

    value = 0

    def __init__(
        self, gpu: Gpu, destroy: DriverFunction, create: DriverFunction, *arguments: int
    ) -> None:
        self._gpu, self._destroy = gpu, destroy
        with gpu.current():
            self.value = gpu.driver.get(create, *arguments)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self._gpu.release(self._destroy, self.value)


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def driver() -> CudaDriver:
    """Returns the process's one driver, loading it on first use."""
    with COMPILE_LOCK:
        return _driver()


@functools.cache
def _driver() -> CudaDriver:
    if is_simulated():
        from ..simulator.driver import SimulatedDriver

        simulator = SimulatedDriver()
        return CudaDriver(simulator.addresses, simulator)
    library = _library()
    try:
        return CudaDriver([_look_up(library, function.name) for function in DriverFunction])
    except (AttributeError, DeviceError) as error:
        raise _unusable(error) from error


def is_installed() -> bool:
    try:
        return is_simulated() or bool(_library())
    except DeviceError:
        return False


def _library() -> ctypes.CDLL:
    if importlib.util.find_spec("numba_cuda") is None:
        raise DeviceError(f"CUDA needs the cuda extra: install thunkline[cuda], or {_ADVICE}")
    try:
        return ctypes.CDLL(system.CUDA_DRIVER)
    except OSError as error:
        raise _unusable(error) from error


def _unusable(error: Exception) -> DeviceError:
    return DeviceError(f"CUDA needs a GPU and NVIDIA's driver ({error}); or {_ADVICE}")


def _look_up(library: ctypes.CDLL, name: str) -> int:
    address, outcome = ctypes.c_void_p(), ctypes.c_int()
    flags = ctypes.c_uint64(0)
    library.cuGetProcAddress_v2(
        name.encode(), ctypes.byref(address), nvidia.API_VERSION, flags, ctypes.byref(outcome)
    )
    if not address.value:  # A missing function comes back as success.
        raise DeviceError(f"the driver lacks {name}; update it")
    return address.value
