"""`DeviceArray`, the array type of results on a GPU that no other library allocates."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base import system
from ...base.abi import record
from ...base.messages import describe
from ...errors import OutOfMemoryError
from ...jit_kernels.layouts import nvidia
from ...jit_kernels.layouts.nvidia import CU_STREAM_LEGACY, DriverFunction
from ...jit_kernels.layouts.submission import ALLOCATOR
from ..native.ffi import built_in_function, immortal
from ..native.routines import built_in
from ..tasks.blocks import as_array
from .driver import Handle, driver

_ALLOCATE, _FREE = built_in("cuda.interfaces", "allocate"), built_in("cuda.interfaces", "free")

# Cached, since NumPy formats a dtype's `str` anew each time.
_typestr = functools.cache(operator.attrgetter("str"))
_own_streams: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


class DeviceArray:
    """An array on a GPU, returned when the inputs are not CuPy, PyTorch or Numba arrays.

    Other libraries read it through `__cuda_array_interface__`. The caller may destroy the stream
    that wrote it, so the array names a stream of its own, which waits for that one.
    """

    __slots__ = (
        "__weakref__",
        "_address",
        "_memory",
        "_stream",
        "device",
        "dtype",
        "shape",
        "stream",
    )

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, device: str, stream: int = CU_STREAM_LEGACY
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self._address, self._memory = _allocator(device)(math.prod(shape) * dtype.itemsize)
        if not self._memory:
            if self._address == nvidia.CUDA_ERROR_OUT_OF_MEMORY:
                raise OutOfMemoryError(f"{device} cannot give {self.nbytes:,} bytes")
            raise driver().error(f"allocating on {device}", self._address)
        if stream != CU_STREAM_LEGACY:
            self._stream = _own_streams.get(stream) or _follower(device, stream)
            stream = self._stream.value
        self.stream = stream

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "typestr": _typestr(self.dtype),
            "data": (self._address, False),
            "stream": self.stream,
            "version": 3,
        }

    def copy_to_host(self) -> np.ndarray:
        """Waits for the array's stream, and returns a copy as a NumPy array."""
        gpu, array = driver().gpu(self.device), np.empty(self.shape, self.dtype)
        gpu.call(DriverFunction.cuStreamSynchronize, self.stream)
        if array.size:
            gpu.copy_now(array.ctypes.data, self._address, array.nbytes)
        return array

    def __repr__(self) -> str:
        return f"<DeviceArray {describe(self.dtype, self.shape)} on {self.device}>"


@functools.cache
def _allocator(device: str) -> Callable[[int], tuple[int, object]]:
    gpu = driver().gpu(device)
    table = gpu.driver.table.ctypes.data
    row = as_array(record(ALLOCATOR, driver=table, context=gpu.context, free=_FREE, is_inherited=0))
    system.at_fork(after_in_child=lambda: row.view(ALLOCATOR)["is_inherited"].fill(True))
    # An array may be freed at exit, after this module.
    return immortal(built_in_function(_ALLOCATE, row, gpu))


@functools.lru_cache(64)
def _follower(device: str, stream: int) -> Handle:
    """Returns the stream that results written on the caller's `stream` name as their own."""
    handle = driver().gpu(device).new_stream()
    _own_streams[handle.value] = handle
    return handle
