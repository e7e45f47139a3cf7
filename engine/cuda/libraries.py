"""What is particular to each library of device arrays."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...base.abi import MOST_GPUS
from ...jit_kernels.layouts.nvidia import CU_STREAM_LEGACY
from .device_array import DeviceArray


class Library(NamedTuple):
    """Compiled code reads its items by position."""

    #: Gives an array's `__cuda_array_interface__`, with its GPU's ordinal as "device" if known.
    read: Callable[[Any], dict[str, Any]]
    #: `make(like, shape, dtype, ordinal, stream)` gives an empty array, to be written on `stream`.
    make: Callable[[Any, tuple[int, ...], np.dtype, int, int], Any]
    #: Whether the engine makes the streams of those arrays.
    owns_streams: bool = False


_GPU_NAMES = [f"cuda:{ordinal}" for ordinal in range(MOST_GPUS)]
_interface = operator.attrgetter("__cuda_array_interface__")


def _read_cupy(array: Any) -> dict[str, Any]:
    return array.__cuda_array_interface__ | {"device": array.device.id}


def _make_cupy(
    like: Any, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> Any:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(ordinal):
        return cupy.empty(shape, dtype)


def _read_torch(tensor: Any) -> dict[str, Any]:
    """It names no stream, and means its current one."""
    interface, device = tensor.__cuda_array_interface__, tensor.device
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("its sign is not in its memory; call resolve_conj().resolve_neg()")
    stream = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    return interface | {"stream": stream or CU_STREAM_LEGACY, "device": device.index}


def _make_torch(
    like: Any, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> Any:
    torch = sys.modules["torch"]
    try:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=f"cuda:{ordinal}")
    except torch.cuda.OutOfMemoryError as error:  # CuPy's is a MemoryError already.
        raise MemoryError(str(error)) from error


def _read_numba(array: Any) -> dict[str, Any]:
    """It names no stream for arrays on its default one."""
    interface = array.__cuda_array_interface__
    return interface | {"stream": interface.get("stream") or CU_STREAM_LEGACY}


def _make_numba(
    like: Any, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int
) -> Any:
    cuda = sys.modules["numba.cuda"]
    if is_simulated_array(like):
        return cuda.to_device(np.empty(shape, dtype))
    with cuda.gpus[ordinal]:
        queue = 0 if stream == CU_STREAM_LEGACY else cuda.external_stream(stream)
        return cuda.device_array(shape, dtype, stream=queue)


def _make_own(like: Any, shape: tuple[int, ...], dtype: np.dtype, ordinal: int, stream: int) -> Any:
    return DeviceArray(shape, dtype, _GPU_NAMES[ordinal], stream)


def is_simulated_array(item: Any) -> bool:
    return type(item).__name__ == "FakeCUDAArray"


OTHER = Library(_interface, _make_own, owns_streams=True)
_BY_PACKAGE = {
    "cupy": Library(_read_cupy, _make_cupy),
    "torch": Library(_read_torch, _make_torch),
    "numba": Library(_read_numba, _make_numba),
}


class _Libraries(dict[type, Library | None]):
    """By an argument's type. None for NumPy's arrays and for numbers."""

    def __missing__(self, kind: type) -> Library | None:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        library = next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), OTHER)
        is_on_host = issubclass(kind, np.ndarray | np.generic | int | float | complex)
        return self.setdefault(kind, None if is_on_host else library)


LIBRARIES = _Libraries()
