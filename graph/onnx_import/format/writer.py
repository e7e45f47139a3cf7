"""Writes a model that has been read as ONNX again, for a pickle. It reads back the same."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from .packing import pack
from .protobuf import code_of, model_class
from .source import FunctionBody, SourceGraph, SourceModel, SourceNode
from .types import STRING, write_port

if TYPE_CHECKING:
    from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

# The first version of the format in which a function can have overloads.
_IR_VERSION = 10
# A tensor this large stays outside the protobuf, which holds at most 2 GiB.
_LEAST_EXTERNAL_BYTES = 1024


def as_load_arguments(model: SourceModel) -> dict[str, Any]:
    """Returns the keyword arguments for which `tl.load` gives `model` again."""
    writer = _ModelWriter()
    proto = writer.proto
    versions = {"": model.opset}
    writer.graph(proto.graph, model.graph, versions, "")
    for infos, ports in (proto.graph.input, model.inputs), (proto.graph.output, model.outputs):
        for info, port in zip(infos, ports, strict=True):
            write_port(info.type, port)
    for port in model.initializers:
        write_port(proto.graph.input.add(name=port.name).type, port)
    _write_versions(proto, versions)
    return {"model": proto.SerializeToString(), "name": model.name, "external_data": writer.files}


class _ModelWriter:
    """Writes a `ModelProto`, and its large tensors as external `files`.

    In its methods, `versions` collects the opsets that nodes need, and `within` is the start of
    each node's location.
    """

    def __init__(self) -> None:
        self.proto = model_class()(ir_version=_IR_VERSION)
        self.files: dict[str, np.ndarray] = {}
        self._inlines = False

    def graph(
        self, proto: GraphProto, graph: SourceGraph, versions: dict[str, int], within: str
    ) -> None:
        for name, data in graph.constants.items():
            self._tensor(proto.initializer.add(name=name), data)
        for infos, names in (proto.input, graph.inputs), (proto.output, graph.outputs):
            for name in names:
                infos.add(name=name)
        for node in graph.nodes:
            self._node(proto.node.add(), node, versions, within)

    def _node(
        self, proto: NodeProto, node: SourceNode, versions: dict[str, int], within: str
    ) -> None:
        proto.domain, _, proto.op_type = node.operator.rpartition("::")
        proto.name = re.sub(r'^.*? "|"$', "", node.location.removeprefix(within), flags=re.DOTALL)
        if node.body:
            self._call(proto, node, node.body)
            return
        proto.input[:], proto.output[:] = node.inputs, node.outputs
        typed, inlined = {}, self._inlines
        if node.definition:
            # ONNX makes its body later, from attributes of the exact type that hold their data.
            versions[proto.domain], self._inlines = node.definition.version, True
            typed = {item.name: item for item in node.definition.proto.attribute}
        for name, value in node.attributes.items():
            if name in typed and not isinstance(value, SourceGraph | np.ndarray):
                proto.attribute.append(typed[name])
            else:
                self._attribute(proto.attribute.add(name=name), value, versions, within)
        self._inlines = inlined

    def _call(self, proto: NodeProto, node: SourceNode, body: FunctionBody) -> None:
        """Writes a function call.

        Its body has the call's attributes in place, so it is an overload.
        """
        proto.overload = str(len(self.proto.functions))
        proto.input[:], proto.output[:] = filter(None, node.inputs), filter(None, node.outputs)
        function = self.proto.functions.add(
            domain=proto.domain, name=proto.op_type, overload=proto.overload
        )
        function.input[:], function.output[:] = body.graph.inputs, body.graph.outputs
        versions = {"": body.opset}
        for inner in body.graph.nodes:
            self._node(function.node.add(), inner, versions, f"{node.location}, ")
        _write_versions(function, versions)

    def _attribute(
        self, proto: AttributeProto, value: Any, versions: dict[str, int], within: str
    ) -> None:
        match value:
            case SourceGraph():
                proto.type = proto.GRAPH
                self.graph(proto.g, value, versions, within)
            case np.ndarray():
                proto.type = proto.TENSOR
                self._tensor(proto.t, value)
            case str():
                proto.type, proto.s = proto.STRING, value.encode()
            case int():
                proto.type, proto.i = proto.INT, value
            case float():
                proto.type, proto.f = proto.FLOAT, value
            case [str(), *_]:
                proto.type, proto.strings[:] = proto.STRINGS, map(str.encode, value)
            case [*_, float()]:
                proto.type, proto.floats[:] = proto.FLOATS, value
            case _:
                proto.type, proto.ints[:] = proto.INTS, value

    def _tensor(self, proto: TensorProto, data: np.ndarray) -> None:
        proto.dims[:] = data.shape
        if data.dtype == object:
            proto.data_type, proto.string_data[:] = STRING, map(str.encode, data.flat)
            return
        proto.data_type = code_of(data.dtype)
        if self._inlines or data.nbytes < _LEAST_EXTERNAL_BYTES:
            proto.raw_data = pack(data).tobytes()
            return
        file = str(len(self.files))
        self.files[file] = pack(data)
        proto.data_location = proto.EXTERNAL
        proto.external_data.add(key="location", value=file)


def _write_versions(proto: ModelProto | FunctionProto, versions: dict[str, int]) -> None:
    for domain, version in versions.items():
        proto.opset_import.add(domain=domain, version=version)
