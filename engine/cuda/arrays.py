"""Other libraries' device arrays and streams, in and out without a copy."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from ...abi import DriverFunction
from ...errors import InputError
from ...graph.shapes import describe
from ..devices.interface import DeviceArgument
from ..native.ffi import array_at, capsule_pointer
from ..tasks.buffers import ordinal_of
from .driver import LEGACY_STREAM, Handle, driver

_DLPACK_GPUS = {2, 13}  # CUDA and managed memory
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _library(item: Any) -> str:
    """Of a subclass too."""
    names = (base.__module__.partition(".")[0] for base in type(item).__mro__)
    return next((name for name in names if name in ("cupy", "torch", "numba")), "")


def _is_simulated(item: Any) -> bool:
    return type(item).__name__ == "FakeCUDAArray"


def on_gpu(item: Any) -> DeviceArgument | None:
    """`item` as a device array, or None if it is not one."""
    if isinstance(item, np.ndarray | np.generic | int | float):
        return None
    if _is_simulated(item):
        driver().simulator.adopt(item._ary)
        return DeviceArgument(item, item._ary, "cuda:0", None, is_synchronous=True)
    try:
        if (interface := getattr(item, "__cuda_array_interface__", None)) is not None:
            return _from_interface(item, interface)
        if hasattr(item, "__dlpack_device__") and item.__dlpack_device__()[0] in _DLPACK_GPUS:
            return _from_dlpack(item)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"expected a device array of numbers, but: {error}") from error
    return None


def _from_interface(item: Any, interface: dict[str, Any]) -> DeviceArgument:
    (address, read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    if dtype.kind not in "biufc" or not dtype.isnative or interface.get("mask") is not None:
        raise TypeError(f"it is masked, or its dtype is {dtype}")
    stand_in = array_at(
        address, interface["shape"], dtype, interface.get("strides"), read_only, item
    )
    stream, library = interface.get("stream"), _library(item)
    if library == "torch":  # It names no stream, and means its current one.
        stream = sys.modules["torch"].cuda.current_stream(item.device).cuda_stream or LEGACY_STREAM
        return DeviceArgument(item, stand_in, f"cuda:{item.device.index}", stream)
    if library == "cupy":
        return DeviceArgument(item, stand_in, f"cuda:{item.device.id}", stream)
    device = item.device if isinstance(item, DeviceArray) else driver().device_of(address)
    # Numba names none for arrays on its default stream.
    return DeviceArgument(
        item, stand_in, device, stream or (LEGACY_STREAM if library == "numba" else None)
    )


def _from_dlpack(item: Any) -> DeviceArgument:
    """The producer orders its work before the legacy stream. An unconsumed capsule frees itself."""
    capsule = item.__dlpack__(stream=LEGACY_STREAM)
    tensor = _DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    dtype = np.dtype(f"{_DLPACK_KINDS[tensor.code]}{tensor.bits // 8}")
    strides = (
        tuple(s * dtype.itemsize for s in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    address, shape = (
        (tensor.data or 0) + tensor.byte_offset,
        tensor.shape[: tensor.ndim] if tensor.ndim else (),
    )
    return DeviceArgument(
        item,
        array_at(address, shape, dtype, strides, owner=capsule),
        f"cuda:{tensor.device_id}",
        LEGACY_STREAM,
    )


def new_like(model: Any, shape: tuple[int, ...], dtype: np.dtype, device: str, stream: int) -> Any:
    """An empty array of the library that made `model`, to be written on `stream`."""
    library, ordinal = _library(model), ordinal_of(device)
    if library == "torch":
        torch = sys.modules["torch"]
        try:
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
        except torch.cuda.OutOfMemoryError as error:  # CuPy's is a MemoryError already.
            raise MemoryError(str(error)) from error
    if library == "cupy":
        with sys.modules["cupy"].cuda.Device(ordinal):
            return sys.modules["cupy"].empty(shape, dtype)
    if library != "numba":
        return DeviceArray(shape, dtype, device, stream)
    cuda = sys.modules["numba.cuda"]
    if _is_simulated(model):
        return cuda.to_device(np.empty(shape, dtype))
    with cuda.gpus[ordinal]:
        return cuda.device_array(
            shape, dtype, stream=0 if stream == LEGACY_STREAM else cuda.external_stream(stream)
        )


def stream_handle(stream: Any) -> int:
    """From a CuPy, PyTorch or Numba stream, one with `__cuda_stream__`, or the handle itself."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    for name in "ptr", "cuda_stream", "handle", "value":
        stream = getattr(stream, name, stream)
    if type(stream).__name__ == "stream" and driver().simulator:  # The simulator's do nothing.
        return LEGACY_STREAM
    if not hasattr(stream, "__int__") or isinstance(stream, float | np.ndarray):
        raise InputError(f"stream=: expected a CUDA stream or its handle, got {stream!r:.60}")
    return int(stream) or LEGACY_STREAM


class DeviceArray:
    """The result of a call whose inputs are of no library that can make one."""

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, device: str, stream: int = LEGACY_STREAM
    ) -> None:
        self.shape, self.dtype, self.device, self.stream = shape, np.dtype(dtype), device, stream
        self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        self._memory: Handle = driver().gpu(device).allocate(self.nbytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._memory.value, False
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": data,
            "stream": self.stream,
            "version": 3,
        }

    def copy_to_host(self) -> np.ndarray:
        """Waits for the array's stream."""
        gpu, array = driver().gpu(self.device), np.empty(self.shape, self.dtype)
        gpu.call(DriverFunction.cuStreamSynchronize, self.stream)
        if self.nbytes:
            gpu.copy_now(array.ctypes.data, self._memory.value, self.nbytes)
        return array

    def __repr__(self) -> str:
        return f"<DeviceArray {describe(self.dtype, self.shape)} on {self.device}>"


def pinned_empty(shape: Any, dtype: Any = float) -> np.ndarray:
    """An array in page-locked host memory, which `copy_ranges` needs no staging for."""
    try:
        model = np.broadcast_to(np.empty((), dtype), shape)
    except (TypeError, ValueError) as error:
        raise InputError(f"pinned_empty: expected a shape and a dtype, but: {error}") from error
    if model.dtype.kind not in "biufc":
        raise InputError(f"pinned_empty: expected a numeric dtype, got {model.dtype}")
    memory = driver().gpu("cuda:0").allocate(model.nbytes, pinned=True)
    return array_at(memory.value, model.shape, model.dtype, owner=memory)


def is_pinned(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "owner", None), Handle)
