"""How to read and allocate the device arrays of CuPy, PyTorch and Numba."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...base.abi import MOST_GPUS
from ...jit_kernels.layouts.nvidia import CU_STREAM_LEGACY
from .device_array import DeviceArray


class ArrayLibrary(NamedTuple):
    """The hooks for one library of device arrays. Compiled code reads the fields by position."""

    #: Gives an array's `__cuda_array_interface__`, with its GPU's ordinal as "device" if known.
    read: Callable[[Any], dict[str, Any]]
    #: `make(like, shape, dtype, ordinal, stream)` gives an empty array, to be written on `stream`.
    make: Callable[[Any, tuple[int, ...], np.dtype, int, int], Any]
    #: Whether Thunkline, and not the caller, owns the streams that the new arrays name.
    owns_streams: bool = False


_GPU_NAMES = [f"cuda:{ordinal}" for ordinal in range(MOST_GPUS)]
_interface = operator.attrgetter("__cuda_array_interface__")


def _read_cupy(array: Any) -> dict[str, Any]:
    return array.__cuda_array_interface__ | {"device": array.device.id}


def _make_cupy(
    like: object, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> Any:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(ordinal):
        return cupy.empty(shape, dtype)


def _read_torch(tensor: Any) -> dict[str, Any]:
    """Returns a tensor's interface with PyTorch's current stream, which PyTorch leaves out."""
    interface, device = tensor.__cuda_array_interface__, tensor.device
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "the tensor is a lazily conjugated or negated view; "
            "pass tensor.resolve_conj().resolve_neg()"
        )
    stream = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    return interface | {"stream": stream or CU_STREAM_LEGACY, "device": device.index}


def _make_torch(
    like: object, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> Any:
    torch = sys.modules["torch"]
    try:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=f"cuda:{ordinal}")
    except torch.cuda.OutOfMemoryError as error:  # CuPy's is a MemoryError already.
        raise MemoryError(str(error)) from error


def _read_numba(array: Any) -> dict[str, Any]:
    """Returns an array's interface with the default stream, which Numba leaves out."""
    interface = array.__cuda_array_interface__
    return interface | {"stream": interface.get("stream") or CU_STREAM_LEGACY}


def _make_numba(
    like: object, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> Any:
    cuda = sys.modules["numba.cuda"]
    if is_simulated_array(like):
        return cuda.to_device(np.empty(shape, dtype))
    with cuda.gpus[ordinal]:
        queue = 0 if stream == CU_STREAM_LEGACY else cuda.external_stream(stream)
        return cuda.device_array(shape, dtype, stream=queue)


def _make_own(
    like: object, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> DeviceArray:
    return DeviceArray(shape, dtype, _GPU_NAMES[ordinal], stream)


def is_simulated_array(item: object) -> bool:
    return type(item).__name__ == "FakeCUDAArray"


OTHER = ArrayLibrary(_interface, _make_own, owns_streams=True)
_BY_PACKAGE = {
    "cupy": ArrayLibrary(_read_cupy, _make_cupy),
    "torch": ArrayLibrary(_read_torch, _make_torch),
    "numba": ArrayLibrary(_read_numba, _make_numba),
}


class _Libraries(dict[type, ArrayLibrary | None]):
    """Maps an argument's type to its library, or to None for NumPy arrays and numbers."""

    def __missing__(self, kind: type) -> ArrayLibrary | None:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        library = next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), OTHER)
        is_on_host = issubclass(kind, np.ndarray | np.generic | int | float | complex)
        return self.setdefault(kind, None if is_on_host else library)


LIBRARIES = _Libraries()
