"""`OrtValue` and `OrtDevice`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..base.device_names import CPU, device_name
from ..base.dtypes import bits_of, is_storable
from ..descriptors import Port
from ..errors import InputError, UnsupportedError, also
from . import memory
from .errors import also_as, as_runtime_errors
from .memory import Tensor
from .metadata import NodeArg

if TYPE_CHECKING:
    from .allocators import OrtMemoryInfo

# The kinds of device, in the order of ONNX Runtime's numbers for them.
_DEVICE_TYPES = "cpu", "cuda"


class OrtDevice:
    """The CPU, or a GPU. It stands for both of ONNX Runtime's classes of this name."""

    def __init__(self, device_type: int, memory_type: int, device_id: int) -> None:
        self._type, self._id = device_type, device_id

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        """Returns the device of a kind, "cpu" or "cuda", and an ordinal."""
        if (kind := ort_device_name.lower()) not in _DEVICE_TYPES:
            error = UnsupportedError(f'expected the device "cpu" or "cuda", got {kind!r}')
            raise also_as(error, RuntimeError)
        return cls(_DEVICE_TYPES.index(kind), cls.default_memory(), device_id)

    cpu = default_memory = staticmethod(lambda: 0)
    cuda = gpu = staticmethod(lambda: 1)

    def device_type(self) -> int:
        """Returns the kind of device: `OrtDevice.cpu()` or `OrtDevice.cuda()`."""
        return self._type

    def device_id(self) -> int:
        """Returns a GPU's ordinal."""
        return self._id

    def _get_c_device(self) -> Self:
        return self

    @property
    def _kind(self) -> str:
        return _DEVICE_TYPES[self._type]


def named_device(device_type: str, device_id: int) -> str:
    kind = OrtDevice.make(device_type, device_id)._kind
    return CPU if kind == CPU else device_name(f"{kind}:{device_id}", "device_id")


class OrtValue:
    """A dense tensor on the CPU or a GPU, or another value that a run has returned.

    Make one with `ortvalue_from_numpy`, `ortvalue_from_shape_and_type` or `from_dlpack`.

    Examples
    --------
    >>> value = tl.ort.OrtValue.ortvalue_from_numpy(np.ones((2, 3), np.float32))
    >>> value.shape(), value.data_type(), value.device_name()
    ([2, 3], 'tensor(float)', 'cpu')
    """

    def __init__(self, data: Any, port: Port | None = None) -> None:
        self._data: Any = data._data if isinstance(data, OrtValue) else data
        #: The output that gave it. An empty list or dict does not show its type.
        self._port: Port | None = data._port if isinstance(data, OrtValue) else port

    @classmethod
    @as_runtime_errors
    def ortvalue_from_numpy(
        cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Returns an array as a tensor. On the CPU it shares a contiguous array's memory."""
        return cls(memory.moved(_dense(array), named_device(device_type, device_id)))

    @classmethod
    @as_runtime_errors
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> Self:
        """Returns a tensor that reads an array's bits as an ONNX type, which NumPy may lack."""
        array, dtype = _dense(data), memory.element_dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise InputError(f"expected elements as wide as those of {dtype}, got {array.dtype}")
        return cls(array.view(dtype))

    @classmethod
    @as_runtime_errors
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """Returns an empty tensor. `element_type` is a NumPy type, or ONNX's number for one."""
        if memory_info is not None:
            device_type, device_id = memory_info.name, memory_info.device_id
        device = named_device(device_type, device_id)
        return cls(memory.empty(shape, memory.element_dtype(element_type), device))

    @classmethod
    @as_runtime_errors
    def from_dlpack(cls, data: Any, /) -> Self:
        """Returns a tensor that shares the memory of a contiguous DLPack tensor or capsule."""
        return cls(memory.from_dlpack(data))

    @as_runtime_errors
    def numpy(self) -> np.ndarray:
        """Returns the tensor as an array: a view of it on the CPU, and a copy of it on a GPU."""
        return memory.moved(self._tensor, CPU).view()

    @as_runtime_errors
    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Copies `data` into the tensor's memory, so that its bindings see the new elements."""
        if not isinstance(data, np.ndarray | OrtValue):
            error = InputError(f"expected an array or an OrtValue, got {type(data).__name__}")
            raise also_as(error, TypeError)
        memory.copy(self._tensor, data._tensor if isinstance(data, OrtValue) else data)

    @as_runtime_errors
    def data_ptr(self) -> int:
        """Returns the address of the tensor's first element, or 0 if it has none."""
        tensor = self._tensor
        memory.require_whole_bytes(tensor.dtype)
        array = tensor if isinstance(tensor, np.ndarray) else tensor.stand_in
        return array.ctypes.data if array.size else 0

    def device_name(self) -> str:
        """Returns the kind of device that holds the value: "cpu" or "cuda"."""
        return memory.device_of(self._data).partition(":")[0]

    def shape(self) -> list[int]:
        """Returns the tensor's shape."""
        return list(self._tensor.shape)

    def data_type(self) -> str:
        """Returns the value's type as ONNX Runtime spells it, such as "tensor(float)"."""
        port = self._port
        if port is None or self.is_tensor():
            port = Port("", self._tensor.dtype, None)
        return NodeArg.of(port.element if port.containers[:1] == ("optional",) else port).type

    def element_type(self) -> int:
        """Returns ONNX's number for the type of the tensor's elements."""
        from ..graph.onnx_import.format.protobuf import code_of
        from ..graph.onnx_import.format.types import STRING

        dtype = self._tensor.dtype
        return STRING if dtype.hasobject else code_of(dtype)

    def tensor_size_in_bytes(self) -> int:
        """Returns the tensor's bytes as ONNX stores it, with low-bit elements packed."""
        return math.ceil(math.prod(self.shape()) * bits_of(self._tensor.dtype) / 8)

    def has_value(self) -> bool:
        """Whether it holds a value, unlike an absent optional or an output not yet computed."""
        return self._data is not None

    def is_tensor(self) -> bool:
        """Whether it is one dense tensor."""
        return isinstance(self._data, Tensor)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a list of tensors."""
        return isinstance(self._data, list) and self.data_type().startswith("seq(tensor")

    def is_sparse_tensor(self) -> bool:
        """Returns False, since Thunkline has no sparse tensors."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def to_dlpack(self) -> Any:
        """Returns a DLPack capsule of the tensor's memory."""
        return self.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def _get_c_value(self) -> Self:
        return self

    _ortvalue = property(_get_c_value)

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self._data, Tensor):
            came = f"a {type(self._data).__name__}" if self.has_value() else "nothing"
            error = InputError(f"expected an OrtValue of a tensor, got one that holds {came}")
            raise also_as(error, RuntimeError)
        return self._data


class OrtValueVector(list[OrtValue]):
    """A list of `OrtValue`s, with the methods of ONNX Runtime's vector."""

    push_back = list.append

    def reserve(self, size: int) -> None:
        """Does nothing, since a list grows by itself."""


@as_runtime_errors
def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each tensor of `src` into its counterpart in `dst`, between any devices."""
    if len(src) != len(dst):
        raise InputError(f"copy_tensors: expected {len(src)} tensors to copy to, got {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def held_by(value: OrtValue, name: str) -> Any:
    if not isinstance(value, OrtValue):
        came = type(value).__name__
        raise also(InputError, AttributeError)(f'"{name}": expected an OrtValue, got {came}')
    return value._data


def _dense(array: np.ndarray) -> np.ndarray:
    if not (isinstance(array, np.ndarray) and is_storable(array.dtype)):
        came = f"one of {array.dtype}" if isinstance(array, np.ndarray) else type(array).__name__
        raise InputError(f"expected a NumPy array of numbers, got {came}")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
