"""Exchanges device arrays and streams with other libraries, without a copy."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ...jit_kernels.layouts.nvidia import CU_STREAM_LEGACY
from ..devices.interface import DeviceArgument
from ..native.ffi import array_at, capsule_pointer
from .device_array import DeviceArray
from .driver import Handle, driver
from .libraries import LIBRARIES, is_simulated_array

_DLPACK_GPUS = {2, 13}  # CUDA and managed memory
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 4: "V", 5: "c", 6: "b"}

#: The dtype of each `typestr` of `__cuda_array_interface__` seen so far. Compiled code reads it.
DTYPES: dict[str, np.dtype] = {}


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


def on_gpu(item: Any) -> DeviceArgument | None:
    """Returns `item` as a device argument, or None if it is not a device array."""
    if (library := LIBRARIES[type(item)]) is None:
        return None
    if is_simulated_array(item):
        driver().simulator.adopt(item._ary)
        return DeviceArgument(item, item._ary, "cuda:0", None, is_synchronous=True)
    try:
        if getattr(item, "__cuda_array_interface__", None) is not None:
            return _from_interface(item, library.read(item))
        if hasattr(item, "__dlpack_device__") and item.__dlpack_device__()[0] in _DLPACK_GPUS:
            return _from_dlpack(item)
    except (BufferError, ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"expected a device array of numbers, but: {error}") from error
    return None


def _dtype(name: str) -> np.dtype:
    dtype = np.dtype(name)
    if dtype == "V2":  # As PyTorch and ml_dtypes name it.
        import ml_dtypes

        dtype = np.dtype(ml_dtypes.bfloat16)
    elif dtype.kind not in "biufc" or not dtype.isnative:
        raise TypeError(f"its dtype is {dtype}; convert it to a numeric dtype in native byte order")
    return DTYPES.setdefault(name, dtype)


def _from_interface(item: object, interface: dict[str, Any]) -> DeviceArgument:
    (address, read_only), dtype = interface["data"], _dtype(interface["typestr"])
    if interface.get("mask") is not None or len(interface.get("descr") or ()) > 1:
        raise TypeError("it is masked or has fields; pass the plain data, or each field on its own")
    stand_in = array_at(
        address, interface["shape"], dtype, interface.get("strides"), read_only, item
    )
    if isinstance(item, DeviceArray):
        device = item.device
    elif "device" in interface:
        device = f"cuda:{interface['device']}"
    else:
        device = driver().device_of(address)
    return DeviceArgument(item, stand_in, device, interface.get("stream"))


def _from_dlpack(item: Any) -> DeviceArgument:
    """Imports a DLPack array, whose producer orders its work before the legacy stream.

    The capsule is left unconsumed, so it frees the tensor itself.
    """
    capsule = item.__dlpack__(stream=CU_STREAM_LEGACY)
    tensor = _DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    dtype = _dtype(f"{_DLPACK_KINDS[tensor.code]}{tensor.bits // 8}")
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
        CU_STREAM_LEGACY,
    )


def stream_handle(stream: Any) -> int:
    """Returns the handle of a CuPy, PyTorch or Numba stream.

    An object with `__cuda_stream__`, or the handle itself, is accepted too.
    """
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    for name in "ptr", "cuda_stream", "handle", "value":
        stream = getattr(stream, name, stream)
    if type(stream).__name__ == "stream" and driver().simulator:  # The simulator's do nothing.
        return CU_STREAM_LEGACY
    if not hasattr(stream, "__int__") or isinstance(stream, float | np.ndarray):
        raise InputError(f"stream=: expected a CUDA stream or its handle, got {stream!r:.60}")
    return int(stream) or CU_STREAM_LEGACY


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = float) -> np.ndarray:
    """Returns an uninitialised NumPy array in page-locked (pinned) host memory.

    A GPU reads and writes such an array directly, so `tl.copy_ranges` needs no staging buffer for
    it. The memory is freed with the last view of the array.

    Parameters
    ----------
    shape : int or sequence of int
        The shape of the array.
    dtype : data-type, optional
        A boolean or numeric dtype. The default is float64.

    Returns
    -------
    numpy.ndarray
        A C-contiguous array with arbitrary contents.

    Raises
    ------
    InputError
        If `shape` or `dtype` is not valid.
    DeviceError
        If there is neither a GPU nor the simulator.
    OutOfMemoryError
        If the driver cannot pin that much memory.

    Examples
    --------
    >>> batch = tl.pinned_empty((2, 3), np.float32)  # doctest: +SKIP
    >>> batch.shape  # doctest: +SKIP
    (2, 3)
    """
    try:
        model = np.broadcast_to(np.empty((), dtype), shape)
    except (TypeError, ValueError) as error:
        raise InputError(f"pinned_empty: expected a shape and a dtype, but: {error}") from error
    if model.dtype.kind not in "biufc":
        raise InputError(f"pinned_empty: expected a numeric dtype, got {model.dtype}")
    memory = driver().gpu("cuda:0").allocate(model.nbytes, pinned=True)
    return array_at(memory.value, model.shape, model.dtype, owner=memory)


def is_pinned(array: object) -> bool:
    """Returns whether `array` is, or is a view of, an array from `pinned_empty`."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "owner", None), Handle)
