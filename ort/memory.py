"""Dense tensors on the host or a GPU: a NumPy array, or a `DeviceTensor`."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..base.device_names import CPU, ordinal_of
from ..base.dtypes import bits_of, is_storable
from ..base.messages import describe
from ..descriptors import Descriptor
from ..engine.devices import registry
from ..engine.devices.interface import DeviceArgument
from ..engine.native.ffi import array_at, capsule_pointer
from ..errors import InputError, OutOfMemoryError, UnsupportedError

if TYPE_CHECKING:
    from ..engine.models.executable import ModelExecutable

# DLPack's number for the type of device.
_DL_CUDA = 2


class DeviceTensor:
    """Memory on a GPU, which is read and written on the default stream."""

    def __init__(self, stand_in: np.ndarray, device: str) -> None:
        #: An array with the tensor's address and layout, which keeps it alive. Never read it.
        self.stand_in = stand_in
        self.device, self.shape, self.dtype = device, stand_in.shape, stand_in.dtype
        self.nbytes = stand_in.nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.stand_in.ctypes.data if self.nbytes else 0, False),
            "stream": registry.accelerator_backend(self.device).default_stream,
            "version": 3,
            "device": ordinal_of(self.device),
        }

    def __dlpack__(self, **unused: object) -> Any:
        """Returns the stand-in's DLPack capsule, with the GPU written in as its device."""
        capsule = self.stand_in.__dlpack__()
        _device_in(capsule)[:] = list(self.__dlpack_device__())
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, ordinal_of(self.device)

    def __getitem__(self, part: Any) -> Descriptor:
        """Describes a slice. A call cuts `out=` to the part filled, and a binding checks it."""
        return Descriptor(self.stand_in[part].shape, self.dtype)


Tensor: TypeAlias = np.ndarray | DeviceTensor


class _Capsule:
    """A DLPack capsule, as an object that exports it."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **unused: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, ...]:
        return tuple(_device_in(self._capsule))


def _device_in(capsule: object) -> ctypes.Array[ctypes.c_int32]:
    """Returns a writable view of a capsule's device type and ordinal, which follow its address."""
    tensor = capsule_pointer(capsule, b"dltensor")
    return (ctypes.c_int32 * 2).from_address(tensor + ctypes.sizeof(ctypes.c_void_p))


def is_shared_with(executable: ModelExecutable) -> bool:
    """Whether a model's calls use the caller's memory. Strings and containers are copied."""
    return executable._frontend.is_numeric


def device_of(item: object) -> str:
    return item.device if type(item) is DeviceTensor else CPU


def element_dtype(element_type: Any) -> np.dtype:
    """Returns the dtype for a NumPy type, or for one of ONNX's numbers for element types."""
    if isinstance(element_type, int):
        from ..graph.onnx_import.format.protobuf import dtype_of

        element_type = dtype_of(element_type, "element_type")
    try:
        dtype = np.dtype(element_type)
    except TypeError as error:
        raise InputError(f"element_type: expected a NumPy type, got {element_type!r}") from error
    if not is_storable(dtype):
        raise InputError(f"element_type: expected a type of numbers, got {dtype}")
    require_whole_bytes(dtype)
    return dtype


def require_whole_bytes(dtype: np.dtype) -> None:
    if bits_of(dtype) < 8:
        raise UnsupportedError(
            f"the memory of {dtype} cannot be shared: ONNX Runtime packs it, and Thunkline does not"
        )


def at_address(address: int, shape: Sequence[int], dtype: np.dtype, device: str) -> Tensor:
    """Returns a dense tensor over the memory at `address`, which the caller keeps alive."""
    sizes = _sizes(shape)
    if not address and 0 not in sizes:
        raise InputError(f"expected the memory of {describe(dtype, sizes)}, got a null address")
    array = array_at(address, sizes, dtype)
    return array if device == CPU else DeviceTensor(array, device)


def empty(shape: Sequence[int], dtype: np.dtype, device: str) -> Tensor:
    sizes = _sizes(shape)
    if device != CPU:
        stream = registry.accelerator_backend(device).default_stream
        return _dense(registry.accelerator(device).new_array(None, sizes, dtype, stream))
    try:
        return np.empty(sizes, dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"{describe(dtype, sizes)}: {error}") from error


def adopted(item: Any) -> Any:
    """Returns a run's result, as a `DeviceTensor` if it is an array on a GPU."""
    argument = registry.device_argument(item)
    return _dense(argument) if argument else item


def from_dlpack(item: Any) -> Tensor:
    """Returns a tensor that shares the memory of a DLPack exporter or capsule."""
    is_bare = not hasattr(item, "__dlpack__")
    exporter = _Capsule(item) if is_bare else item
    try:
        if exporter.__dlpack_device__()[0] == _DL_CUDA:
            stream = registry.accelerator_backend("cuda").default_stream
            return adopted(_Capsule(exporter.__dlpack__(stream=stream)))
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"expected a DLPack tensor, but: {error}") from error
    _require_dense(array)
    # NumPy takes a bare capsule as read-only, since it cannot say.
    return array_at(array.ctypes.data, array.shape, array.dtype, owner=array) if is_bare else array


def copy(target: Tensor, source: Tensor) -> None:
    """Copies between tensors of one dtype and size on any devices. Their shapes may differ."""
    from ..engine.devices.ranges import copy_ranges

    if (target.dtype, target.nbytes) != (source.dtype, source.nbytes):
        expected, came = (describe(tensor.dtype, tensor.shape) for tensor in (target, source))
        raise InputError(f"expected the dtype and the size of {expected}, got {came}")
    if isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
        if not target.flags.writeable:
            raise InputError("expected a writable tensor to copy to, got a read-only one")
        target[...] = source.reshape(target.shape)
    elif target.nbytes and target is not source:
        dense = np.asarray(source, order="C") if isinstance(source, np.ndarray) else source
        copy_ranges(target, dense, [0], [0], [target.nbytes])


def copied(tensor: Tensor, device: str) -> Tensor:
    copy(target := empty(tensor.shape, tensor.dtype, device), tensor)
    return target


def moved(item: Any, device: str) -> Any:
    """Returns `item` on `device`, copied if need be. Only tensors of numbers leave the host."""
    is_movable = isinstance(item, Tensor) and is_storable(item.dtype)
    return copied(item, device) if is_movable and device_of(item) != device else item


def require_like(name: str, result: Any, target: Tensor) -> None:
    if (result.dtype, result.shape) != (target.dtype, target.shape):
        expected, came = (describe(tensor.dtype, tensor.shape) for tensor in (result, target))
        raise InputError(f'output "{name}": expected it to be bound to {expected}, got {came}')


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
        raise InputError(f"shape: expected sizes of at least 0, got {shape!r}")
    return tuple(map(operator.index, shape))


def _dense(argument: DeviceArgument) -> DeviceTensor:
    _require_dense(argument.stand_in)
    return DeviceTensor(argument.stand_in, argument.device)


def _require_dense(array: np.ndarray) -> None:
    if not array.flags.c_contiguous:
        raise InputError(f"expected a contiguous tensor, got strides of {array.strides} bytes")
