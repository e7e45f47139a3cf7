"""Reads an ONNX file into plain Python objects, so that the protobuf and its bytes can go."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ..shapes import describe
from .protobuf import dtype_of, parse_model, read_tensor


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
    inputs: tuple[str, ...]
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


def read_model(source: Any) -> SourceModel:
    """`source` is a path, the bytes of a file, or a `ModelProto`."""
    is_path = isinstance(source, str | os.PathLike)
    name = os.fsdecode(source) if is_path else "the model"
    proto = parse_model(source, name)
    graph = _read_graph(proto.graph, Path(name).parent if is_path else None)
    versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    inputs = (info for info in proto.graph.input if info.name not in graph.constants)
    return SourceModel(
        name,
        max(versions, default=0),
        graph,
        tuple(_read_port(info, is_input=True) for info in inputs),
        tuple(_read_port(info, is_input=False) for info in proto.graph.output),
    )


def _read_port(info: Any, is_input: bool) -> Port:
    tensor, place = info.type.tensor_type, f'{"input" if is_input else "output"} "{info.name}"'
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"{place}: expected a tensor, got a {kind.removesuffix('_type')}")
    dtype = dtype_of(tensor.elem_type, place) if is_input or tensor.elem_type else None
    sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    return Port(info.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _read_graph(graph: Any, folder: Path | None) -> SourceGraph:
    if graph.sparse_initializer:
        raise UnsupportedError(f'graph "{graph.name}": sparse initializers are not supported')
    constants = {tensor.name: read_tensor(tensor, folder) for tensor in graph.initializer}
    return SourceGraph(
        tuple(_read_node(node, folder) for node in graph.node),
        constants,
        tuple(info.name for info in graph.input if info.name not in constants),
        tuple(info.name for info in graph.output),
    )


def _read_node(node: Any, folder: Path | None) -> SourceNode:
    operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"
    attributes = {item.name: _read_attribute(item, folder) for item in node.attribute}
    return SourceNode(operator, node.name, tuple(node.input), tuple(node.output), attributes)


def _read_attribute(attribute: Any, folder: Path | None) -> Any:
    if attribute.type == attribute.GRAPH:
        return _read_graph(attribute.g, folder)
    if attribute.type == attribute.TENSOR:
        return read_tensor(attribute.t, folder)
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    plain = {attribute.INT: attribute.i, attribute.FLOAT: attribute.f}
    return plain.get(attribute.type, [*attribute.ints, *attribute.floats])
