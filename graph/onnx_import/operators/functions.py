"""Operators that are made of others: a model's own functions, and the bodies that ONNX defines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ....errors import ModelError, UnsupportedError
from ..format.protobuf import code_of
from ..format.source import Definition, FunctionBody, SourceGraph
from ..values.containers import Item
from .conversion import Converter, OperatorCall, convert_graph

# Before this, broadcasting followed other rules, and many attributes had other meanings.
_OLDEST_OPSET = 7


def with_functions(
    graph: SourceGraph,
    operators: Mapping[str, Converter],
    location: str,
    refusals: Sequence[str] = (),
) -> dict[str, Converter]:
    """Returns `operators` with a converter added for each function that `graph` calls.

    Raises one `UnsupportedError` that lists every operator without either, and then the `refusals`
    of types.
    """
    nodes = [node for node in graph.all_nodes() if node.operator not in operators]
    missing = Counter(n.operator for n in nodes if n.definition and not _has_body(n.definition))
    problems = list(dict.fromkeys(refusals))
    if missing:
        listed = ", ".join(f"{name} ({count}x)" for name, count in sorted(missing.items()))
        advice = (
            "Export the model without them, or stop short of them with outputs=. Where they take "
            f'and give numbers, supply your own: tl.load(..., ops={{"{min(missing)}": kernel}})'
        )
        if any(_may_be_function(name) for name in missing):
            advice += (
                "\nIf they are the model's own functions, which come last, its file is cut short."
            )
        problems.insert(0, f"{location}: no kernel for these operators: {listed}\n{advice}")
    if problems:
        raise UnsupportedError("\n".join(problems))
    return {**operators, **{node.operator: _call_function for node in nodes}}


def _may_be_function(operator: str) -> bool:
    """Whether the operator's domain is neither ONNX's nor ONNX Runtime's."""
    return "::" in operator and not operator.startswith(("ai.onnx", "com.microsoft"))


def require_modern(graph: SourceGraph, opset: int, location: str) -> None:
    """Refuses an opset below `_OLDEST_OPSET`, unless the model's operators are the same in both."""
    if opset >= _OLDEST_OPSET:
        return
    for name in sorted({node.operator for node in graph.all_nodes() if "::" not in node.operator}):
        schema = _schema(name, _OLDEST_OPSET, "")
        if schema is None or schema.since_version > opset:
            raise UnsupportedError(
                f"{location}: {name}: expected opset {_OLDEST_OPSET} or later, got {opset}; "
                "upgrade the model with onnx.version_converter.convert_version"
            )


def _call_function(call: OperatorCall) -> list[Item | None]:
    node = call.node
    body = node.body or _standard_body(call)
    operators = with_functions(body.graph, call.operators, node.location)
    given = (call.scope[name] for name in node.inputs if name)
    scope = call.scope.new_child(dict(zip(body.graph.inputs, given, strict=True)))
    outputs = convert_graph(call.graph, body.graph, scope, body.opset, operators, call.vocabulary)
    results = iter(outputs)
    return [next(results) if name else None for name in node.outputs]


def _standard_body(call: OperatorCall) -> FunctionBody:
    """Returns ONNX's function body for the node, which may depend on its attributes and types."""
    import onnx

    definition = call.node.definition
    assert definition is not None
    schema, node = _schema_of(definition), onnx.NodeProto()
    node.CopyFrom(definition.proto)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    node.attribute.extend(d for d in defaults if d.name and d.name not in call.node.attributes)
    versions = _body_versions(schema)
    version = max((v for v in versions if v <= definition.version), default=versions[0])
    try:
        if version in schema.function_opset_versions:
            encoded = schema.get_function_with_opset_version(version)
        else:
            encoded = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), list(_encoded_types(call))
            )
    except (
        RuntimeError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise ModelError(f"{call.node.location}: {error}") from error
    if not (function := onnx.FunctionProto.FromString(encoded)).node:
        raise call.unsupported("these inputs and attributes")
    return definition.read_body(function, node, call.node.location)


def _encoded_types(call: OperatorCall) -> Iterator[bytes]:
    from onnx.helper import make_tensor_type_proto

    for value in map(call.optional, range(len(call.node.inputs))):
        if value is None:
            yield b""
        else:
            sizes = [size if isinstance(size, int) else None for size in value.shape]
            yield make_tensor_type_proto(code_of(value.dtype), sizes).SerializeToString()


def _schema(name: str, version: int, domain: str) -> Any:
    from onnx import defs

    try:
        return defs.get_schema(name, version, domain)
    except defs.SchemaError:
        return None


def _schema_of(definition: Definition) -> Any:
    node = definition.proto
    return _schema(
        node.op_type, definition.version, "" if node.domain == "ai.onnx" else node.domain
    )


def _body_versions(schema: Any) -> list[int]:
    """Returns the opsets for which ONNX has a function body of the operator."""
    return sorted(schema.function_opset_versions + schema.context_dependent_function_opset_versions)


def _has_body(definition: Definition) -> bool:
    return bool((schema := _schema_of(definition)) and _body_versions(schema))
