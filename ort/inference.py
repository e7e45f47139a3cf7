"""The types and shapes of outputs that a model does not declare."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import onnx

from ..base.dtypes import STRING_CODE, STRINGS
from ..descriptors import Port, parts_of
from ..engine.models.frontend import ModelFrontend
from ..errors import ThunklineError
from .metadata import UNKNOWN_TYPE, NodeArg


def inferred_outputs(frontend: ModelFrontend) -> list[NodeArg]:
    """Returns the outputs' types and shapes by ONNX's inference, or failing that by the graph."""
    outputs = list(map(_described, inferred_infos(frontend)))
    if any(output.type == UNKNOWN_TYPE for output in outputs):
        # The guessed sizes may not suit the model, and a run will say what else is wrong.
        with contextlib.suppress(ThunklineError):
            pairs = zip(outputs, _from_graph(frontend), strict=True)
            outputs = [own if output.type == UNKNOWN_TYPE else output for output, own in pairs]
    return outputs


def inferred_infos(frontend: ModelFrontend) -> list[onnx.ValueInfoProto]:
    """Returns the outputs as ONNX's own shape inference describes them."""
    model = onnx.load_from_string(frontend._parsed.load_arguments()["model"])
    for info, port in zip(model.graph.output, frontend.outputs, strict=True):
        if port.dtype is None and port.shape is None and not port.containers:
            info.ClearField("type")
    # Thunkline keeps no version for these, and ONNX takes the definition that is in force at one.
    imported = {entry.domain for entry in model.opset_import}
    for domain in {node.domain for node in model.graph.node} - imported:
        model.opset_import.add(domain=domain, version=_version_of(domain, model))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    # ONNX makes up a name for each size that it cannot tell. Only the model's own are kept.
    names = {size for port in (*frontend.inputs, *frontend.outputs) for size in port.shape or ()}
    for info in model.graph.output:
        for size in _sizes(info):
            if size.dim_param not in names:
                size.ClearField("dim_param")
    return list(model.graph.output)


def _version_of(domain: str, model: onnx.ModelProto) -> int:
    if domain != onnx.defs.ONNX_ML_DOMAIN:
        return 1
    # Version 5 adds TreeEnsemble, and withdraws the two operators that it replaces.
    return 5 if any(node.op_type == "TreeEnsemble" for node in model.graph.node) else 4


def _sizes(info: onnx.ValueInfoProto) -> Any:
    """Returns the dimensions of a tensor, or of an optional one."""
    is_optional = info.type.HasField("optional_type")
    return (info.type.optional_type.elem_type if is_optional else info.type).tensor_type.shape.dim


def _described(info: onnx.ValueInfoProto) -> NodeArg:
    shape = [x.dim_value if x.HasField("dim_value") else x.dim_param or None for x in _sizes(info)]
    return NodeArg(info.name, _spelled(info.type), shape)


def _spelled(kind: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return onnx.TensorProto.DataType.Name(code).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def _from_graph(frontend: ModelFrontend) -> list[NodeArg]:
    graph = frontend._model.graph(frontend.guesses())
    inputs = parts_of(frontend.inputs, is_input=True)
    names = {
        size: name
        for source, port in zip(graph.inputs, inputs, strict=True)
        for size, name in zip(source.value.shape, port.shape or (), strict=True)
    }
    # Past a guard, the graph holds only for inputs like the guesses.
    is_general = all(check.message for check in graph.shapes.checks.values())

    values = iter(graph.outputs)

    def completed(port: Port) -> Port:
        *_, value = (next(values) for _ in port.parts(is_input=False))
        if port.containers:
            return port
        if port.shape is None and is_general:
            sizes = (size if isinstance(size, int) else names.get(size) for size in value.shape)
            port = replace(port, shape=tuple(sizes))
        return replace(port, dtype=STRINGS if value.dtype == STRING_CODE else value.dtype)

    return [NodeArg.of(completed(port)) for port in frontend.outputs]
