"""Reads an ONNX file into plain Python objects, so that the protobuf and its bytes can go."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ModelError, UnsupportedError
from ..shapes import describe

# TensorProto.DataType, for the types that NumPy has.
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
}


@dataclass(frozen=True)
class Port:
    """An input or output. A size that may vary is a name or None; an unknown shape is None."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b for a, b in pairs if isinstance(a, int))

    def __str__(self) -> str:
        return str(self.dtype) if self.shape is None else describe(self.dtype, self.shape)


@dataclass(frozen=True)
class SourceNode:
    #: With its domain in front, unless that is the default one.
    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def place(self) -> str:
        return f'{self.operator} "{self.name or next(iter(self.outputs), "")}"'


@dataclass(frozen=True)
class SourceGraph:
    nodes: tuple[SourceNode, ...]
    constants: dict[str, np.ndarray]
    outputs: tuple[str, ...]

    def all_nodes(self) -> Iterator[SourceNode]:
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                if isinstance(attribute, SourceGraph):
                    yield from attribute.all_nodes()


@dataclass(frozen=True)
class SourceModel:
    name: str
    opset: int
    graph: SourceGraph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def dtype_of(code: int, place: str) -> np.dtype:
    if code not in _DTYPES:
        names = dict(map(reversed, _onnx().TensorProto.DataType.items()))  # type: ignore[arg-type]
        raise UnsupportedError(
            f"{place}: tensors of type {names.get(code, code)} are not supported"
        )
    return np.dtype(_DTYPES[code])


def read_model(source: Any) -> SourceModel:
    """`source` is a path, the bytes of a file, or a `ModelProto`."""
    onnx = _onnx()
    is_path = isinstance(source, str | os.PathLike)
    name = os.fsdecode(source) if is_path else "the model"
    if not is_path and not isinstance(source, bytes | bytearray | memoryview | onnx.ModelProto):
        raise ModelError(
            f"load: expected a path, bytes or a ModelProto, got {type(source).__name__}"
        )
    try:
        if is_path:
            proto = onnx.load(name, format="protobuf")
        else:
            proto = (
                source
                if isinstance(source, onnx.ModelProto)
                else onnx.load_from_string(bytes(source))
            )
    except OSError as error:
        raise ModelError(f"{name}: cannot be read: {error.strerror or error}") from error
    except Exception as error:  # protobuf and onnx share no base class for what they refuse
        raise ModelError(f"{name}: expected an ONNX model, but: {error}") from error
    if not proto.graph.output:
        raise ModelError(f"{name}: expected an ONNX model, but it has no graph with outputs")
    graph = _read_graph(proto.graph)
    versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    inputs = (info for info in proto.graph.input if info.name not in graph.constants)
    return SourceModel(
        name,
        max(versions, default=0),
        graph,
        tuple(_read_port(info, is_input=True) for info in inputs),
        tuple(_read_port(info, is_input=False) for info in proto.graph.output),
    )


def _onnx() -> Any:
    try:
        import onnx
    except ImportError:
        raise UnsupportedError("loading a model needs the onnx extra: thunkline[onnx]") from None
    return onnx


def _read_port(info: Any, is_input: bool) -> Port:
    tensor, place = info.type.tensor_type, f'{"input" if is_input else "output"} "{info.name}"'
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"{place}: expected a tensor, got a {kind.removesuffix('_type')}")
    dtype = dtype_of(tensor.elem_type, place) if is_input or tensor.elem_type else None
    sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    return Port(info.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _read_graph(graph: Any) -> SourceGraph:
    if graph.sparse_initializer:
        raise UnsupportedError(f'graph "{graph.name}": sparse initializers are not supported')
    return SourceGraph(
        tuple(map(_read_node, graph.node)),
        {tensor.name: _read_tensor(tensor) for tensor in graph.initializer},
        tuple(info.name for info in graph.output),
    )


def _read_node(node: Any) -> SourceNode:
    operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"
    attributes = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
    return SourceNode(operator, node.name, tuple(node.input), tuple(node.output), attributes)


def _read_attribute(attribute: Any) -> Any:
    if attribute.type == attribute.GRAPH:
        return _read_graph(attribute.g)
    if attribute.type == attribute.TENSOR:
        return _read_tensor(attribute.t)
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    plain = {attribute.INT: attribute.i, attribute.FLOAT: attribute.f}
    return plain.get(attribute.type, [*attribute.ints, *attribute.floats])


def _read_tensor(tensor: Any) -> np.ndarray:
    place = f'tensor "{tensor.name}"'
    dtype = dtype_of(tensor.data_type, place)
    if tensor.data_location == tensor.EXTERNAL:
        raise ModelError(f"{place}: its data is in another file, so load the model by its path")
    try:
        return np.require(_onnx().numpy_helper.to_array(tensor), dtype, ["ALIGNED"])
    except ValueError as error:
        raise ModelError(
            f"{place}: expected data for {describe(dtype, tensor.dims)}: {error}"
        ) from error
