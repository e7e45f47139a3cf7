"""Reads an ONNX file into plain Python objects, so that the protobuf and its bytes can go."""

from __future__ import annotations

import difflib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ....base.selection import Selection
from ....descriptors import Port
from ....errors import InputError, ModelError, UnsupportedError
from .blocks import blocked_nodes, possible_block_sizes
from .limits import require_bounded
from .protobuf import Files, parse_model, read_sparse_tensor, read_tensor
from .source import Definition, FunctionBody, SourceGraph, SourceModel, SourceNode
from .types import read_port, read_shape, read_strings
from .vocabulary import vocabulary_of

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        TensorProto,
        ValueInfoProto,
    )

# Before this version of the format, every initializer had to be listed as an input.
_FIRST_WITH_DEFAULTS = 4
# From this version, a model must name its opsets.
_FIRST_WITH_OPSETS = 3


def read_model(files: Files, converted: Iterable[str], selection: Selection) -> SourceModel:
    """Parses and checks a model. `converted` names the operators that have a converter."""
    proto = parse_model(files.contents, name := files.name)
    require_bounded(proto, name)
    functions = {(_operator(f.domain, f.name), f.overload): _copy(f) for f in proto.functions}
    versions = _versions(proto)
    _require_opsets(proto, versions, name)
    reader = Reader(files, frozenset(converted), functions, versions)
    graph = reader.graph(proto.graph)
    required = (info for info in proto.graph.input if info.name not in graph.constants)
    inputs = [reader.port(info, is_input=True) for info in required]
    defaults = _defaults(proto, graph)
    inputs += map(defaults.pop, selection.overridden)
    if selection.outputs is None:
        outputs = [reader.port(info, is_input=False) for info in proto.graph.output]
    else:
        outputs = _chosen_outputs(reader, proto.graph, graph, selection.outputs)
    whole, metadata = graph, _metadata(proto)
    if any(selection):
        graph = graph.cut(selection.overridden, [port.name for port in outputs], defaults)
    vocabulary = vocabulary_of(graph, inputs)
    block_sizes: tuple[int, ...] = ()
    if blocked_nodes(graph):
        block_sizes = possible_block_sizes(whole, inputs, metadata["custom_metadata_map"], name)

    def with_vocabulary(port: Port) -> Port:
        may_have = port.dtype is None or port.has_strings
        return replace(port, vocabulary=vocabulary) if may_have else port

    return SourceModel(
        name,
        versions.get("", 0),
        graph,
        tuple(map(with_vocabulary, inputs)),
        tuple(map(with_vocabulary, outputs)),
        metadata,
        tuple(defaults.values()),
        vocabulary,
        tuple(reader.refusals),
        block_sizes,
    )


def _require_opsets(proto: ModelProto, versions: Mapping[str, int], name: str) -> None:
    """Refuses a model that names no opset.

    The opsets follow the graph, so a file that is cut short just before them still parses.
    """
    is_standard = any(not _domain(node.domain) for node in proto.graph.node)
    if proto.ir_version >= _FIRST_WITH_OPSETS and (
        not versions or (is_standard and "" not in versions)
    ):
        raise ModelError(
            f"{name}: expected an ONNX model, but it names no opset for its operators. It is "
            "cut short, or was written without opset_import; fetch or export it again"
        )


def _defaults(proto: ModelProto, graph: SourceGraph) -> dict[str, Port]:
    listed = proto.graph.input if proto.ir_version >= _FIRST_WITH_DEFAULTS else ()
    return {
        info.name: Port(info.name, graph.constants[info.name].dtype, read_shape(info.type))
        for info in listed
        if info.name in graph.constants and isinstance(info.name, str)
    }


def _chosen_outputs(
    reader: Reader, proto: GraphProto, graph: SourceGraph, names: Sequence[str]
) -> list[Port]:
    made = (name for node in graph.nodes for name in node.outputs)
    known = [name for name in (*made, *graph.inputs, *graph.constants) if name]
    if unknown := set(names).difference(known):
        near = difflib.get_close_matches(name := min(unknown), list(map(str, known)))
        hint = f"; the nearest are {near}" if near else ""
        raise InputError(f"outputs=: the model has no tensor named {name!r}{hint}")
    declared = {info.name: info for info in (*proto.value_info, *proto.input, *proto.output)}
    return [
        reader.port(declared[name], is_input=False) if name in declared else Port(name, None, None)
        for name in names
    ]


def _metadata(proto: ModelProto) -> dict[str, Any]:
    return {
        "producer_name": proto.producer_name,
        "graph_name": proto.graph.name,
        "graph_description": proto.graph.doc_string,
        "domain": proto.domain,
        "description": proto.doc_string,
        "version": proto.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
    }


@dataclass(frozen=True)
class Reader:
    """Reads the nodes of the model, or those of one call of a function."""

    files: Files
    converted: Container[str]
    #: The model's functions, by operator and overload.
    functions: Mapping[tuple[str, str], FunctionProto]
    versions: Mapping[str, int]
    #: In a function: the call's attributes, the inputs that it leaves out, and its location.
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    within: str = ""
    callers: tuple[tuple[str, str], ...] = ()
    #: Reading goes on past a type that is refused, so that one error can list all that is lacking.
    refusals: list[str] = field(default_factory=list)

    def port(self, info: ValueInfoProto, is_input: bool) -> Port:
        try:
            return read_port(info, is_input)
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return Port(info.name, None, None)

    def graph(self, graph: GraphProto) -> SourceGraph:
        constants = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            constants[sparse.values.name] = read_sparse_tensor(sparse, self.files)
        return SourceGraph(
            _in_order(list(map(self._node, graph.node))),
            constants,
            tuple(info.name for info in graph.input if info.name not in constants),
            tuple(info.name for info in graph.output),
        )

    def body(self, function: FunctionProto, call: NodeProto, location: str) -> FunctionBody:
        """Reads `function` as the node `call` runs it.

        `call` refers to no attribute of another function.
        """
        key = _operator(function.domain, function.name), function.overload
        if key in self.callers:
            raise ModelError(f"{location}: the function calls itself")
        if any(call.input[len(function.input) :]) or any(call.output[len(function.output) :]):
            counts = f"{len(function.input)} inputs and {len(function.output)} outputs"
            raise ModelError(f"{location}: expected at most {counts}")
        inputs, outputs = (
            tuple(formal for formal, actual in zip(*names, strict=False) if actual)
            for names in ((function.input, call.input), (function.output, call.output))
        )
        inner = replace(
            self,
            versions={**self.versions, **_versions(function)},
            arguments={item.name: item for item in (*function.attribute_proto, *call.attribute)},
            absent=frozenset(function.input).difference(inputs),
            within=f"{location}, ",
            callers=(*self.callers, key),
        )
        nodes = tuple(map(inner._node, function.node))
        return FunctionBody(SourceGraph(nodes, {}, inputs, outputs), inner.versions.get("", 0))

    def _node(self, node: NodeProto) -> SourceNode:
        node = self._resolved(node) if self.callers else node
        operator = _operator(node.domain, node.op_type)
        location = f'{self.within}{operator} "{node.name or next(iter(node.output), "")}"'
        attributes = {item.name: self._attribute(item) for item in node.attribute}
        read = SourceNode(operator, tuple(node.input), tuple(node.output), attributes, location)
        if operator in self.converted:
            return read
        if function := self.functions.get((operator, node.overload)):
            return replace(read, body=self.body(function, node, location))
        version = self.versions.get(_domain(node.domain), 0)
        return replace(read, definition=Definition(_copy(node), version, self.body))

    def _resolved(self, node: NodeProto) -> NodeProto:
        """Returns `node` with the call's attributes in place of references, less absent inputs."""
        result = _copy(node)
        result.input[:] = ["" if name in self.absent else name for name in node.input]
        del result.attribute[:]
        for item in node.attribute:
            if given := self.arguments.get(item.ref_attr_name) if item.ref_attr_name else item:
                result.attribute.append(given)
                result.attribute[-1].name = item.name
        return result

    def _tensor(self, tensor: TensorProto) -> np.ndarray:
        try:
            is_text = tensor.data_type == tensor.STRING
            return read_strings(tensor) if is_text else read_tensor(tensor, self.files)
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return np.empty(0)

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case attribute.GRAPH:
                return self.graph(attribute.g)
            case attribute.TENSOR:
                return self._tensor(attribute.t)
            case attribute.SPARSE_TENSOR:
                return read_sparse_tensor(attribute.sparse_tensor, self.files)
            case attribute.STRING:
                return attribute.s.decode(errors="replace")
            case attribute.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        plain = {attribute.INT: attribute.i, attribute.FLOAT: attribute.f}
        return plain.get(attribute.type, [*attribute.ints, *attribute.floats])


def _in_order(nodes: list[SourceNode]) -> tuple[SourceNode, ...]:
    """Sorts nodes topologically, keeping their order where it is valid.

    Some exporters append nodes that earlier ones read.
    """
    makers = {name: i for i in reversed(range(len(nodes))) for name in nodes[i].outputs}
    ordered, seen = [], set()
    for first in range(len(nodes)):
        stack = [] if first in seen else [first]
        while stack:
            seen.add(current := stack[-1])
            needed = (makers.get(name, current) for name in nodes[current].reads())
            if (maker := next((i for i in needed if i not in seen), None)) is None:
                ordered.append(nodes[stack.pop()])
            else:
                stack.append(maker)
    return tuple(ordered)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _operator(domain: str, name: str) -> str:
    return f"{domain}::{name}" if _domain(domain) else name


def _versions(proto: ModelProto | FunctionProto) -> dict[str, int]:
    """Returns the opset of each domain. Of several for one domain, the latest holds."""
    return dict(sorted((_domain(entry.domain), entry.version) for entry in proto.opset_import))


def _copy(message: Any) -> Any:
    """Returns a copy of a message, which unlike the original does not keep its parent alive."""
    result = type(message)()
    result.CopyFrom(message)
    return result
