"""The types of a model's inputs and outputs, and its tensors of strings."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ....base.dtypes import STRINGS
from ....descriptors import Port
from ....errors import ModelError, UnsupportedError
from .limits import MOST_RANK, require_at_most
from .protobuf import code_of, dtype_of

if TYPE_CHECKING:
    from onnx import TensorProto, TypeProto, ValueInfoProto

#: The code of strings in `TensorProto.DataType`.
STRING = 8
#: By container: its field in a `TypeProto`, and the field of that for what it holds.
_FIELDS = {
    "optional": ("optional_type", "elem_type"),
    "seq": ("sequence_type", "elem_type"),
    "map": ("map_type", "value_type"),
}
_CONTAINERS = {outer: container for container, (outer, _) in _FIELDS.items()}
_OF_INPUTS = (), ("seq",), ("optional",), ("optional", "seq"), ("map",)
_OF_OUTPUTS = *_OF_INPUTS, ("seq", "map")


def read_port(info: ValueInfoProto, is_input: bool) -> Port:
    location = f'{"input" if is_input else "output"} "{info.name}"'
    if not isinstance(info.name, str):
        raise ModelError(f"{location}: expected a name in UTF-8")
    proto, containers, key = info.type, [], None
    while container := _CONTAINERS.get(kind := proto.WhichOneof("value")):
        outer, inner = _FIELDS[container]
        key = _dtype(proto.map_type.key_type, location) if container == "map" else key
        proto = getattr(getattr(proto, outer), inner)
        containers.append(container)
    if kind not in ("tensor_type", None):
        raise UnsupportedError(f"{location}: expected a tensor, got a {kind.removesuffix('_type')}")
    code, shape = proto.tensor_type.elem_type, read_shape(proto)
    require_at_most(location, len(shape or ()) * is_input, MOST_RANK, "axes")
    dtype = _dtype(code, location) if is_input or code else None
    port = Port(info.name, dtype, shape, tuple(containers), key)
    has_usual_keys = key is None or key in (np.int64, object)
    if port.containers not in (_OF_INPUTS if is_input else _OF_OUTPUTS) or not has_usual_keys:
        raise UnsupportedError(f"{location}: values of type {port.type} are not supported")
    return port


def read_shape(proto: TypeProto) -> tuple[int | str | None, ...] | None:
    tensor = proto.tensor_type
    sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    return tuple(sizes) if tensor.HasField("shape") else None


def write_port(proto: TypeProto, port: Port) -> None:
    """Fills a `TypeProto` with the type of `port`."""
    for container in port.containers:
        if container == "map":
            proto.map_type.key_type = _code(port.key)
        outer, inner = _FIELDS[container]
        proto = getattr(getattr(proto, outer), inner)
    tensor = proto.tensor_type
    tensor.elem_type = _code(port.dtype)
    if port.shape is not None:
        tensor.shape.SetInParent()
        for size in port.shape:
            tensor.shape.dim.add(**{"dim_value" if isinstance(size, int) else "dim_param": size})


def read_strings(tensor: TensorProto) -> np.ndarray:
    location, shape = f'tensor "{tensor.name}"', tuple(tensor.dims)
    require_at_most(location, len(shape), MOST_RANK, "axes")
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        return np.array([text.decode() for text in tensor.string_data], object).reshape(shape)
    except ValueError as error:
        raise ModelError(f"{location}: expected strings of shape {shape}, but: {error}") from error


def _dtype(code: int, location: str) -> np.dtype:
    return STRINGS if code == STRING else dtype_of(code, location)


def _code(dtype: np.dtype | None) -> int:
    if dtype is None:
        return 0
    return STRING if dtype == STRINGS else code_of(dtype)
