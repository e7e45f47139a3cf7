"""Checks the invariants that every pass must keep."""

from __future__ import annotations

from ...errors import InputError
from ..ir import Graph, Node, Value
from ..shapes import TensorType
from ..symbolic import Int, Number


def verify(graph: Graph) -> str | None:
    """Returns the first fault in `graph`, or None. Sizes are those of the call being compiled."""
    defined = {source.value for source in graph.inputs}

    def is_defined(value: Value) -> bool:
        return value in defined or value.data is not None

    for node in graph.nodes:
        if not all(map(is_defined, node.inputs)):
            return f"{node.location} reads a value before it is made"
        if any(value.node is not node or value in defined for value in node.outputs):
            return f"{node.location} does not own its results"
        if fault := _type_fault(graph, node):
            return f"{node.location}: {fault}"
        defined.update(node.outputs)
    if not all(map(is_defined, graph.results)):
        return "a result of the graph is never made"
    for position, value in graph.updates.items():
        source = graph.inputs[position]
        if _describe(graph, value.type) != _describe(graph, source.value.type):
            return f'the update of "{source.name}" changes its type'
    return None


def _type_fault(graph: Graph, node: Node) -> str | None:
    def require(condition: Int, message: str, *numbers: Number) -> None:
        if condition == 0 or (graph.shapes.examples_fit and not graph.shapes.example(condition)):
            raise InputError(message.format(*map(graph.shapes.example, numbers)))

    try:
        types = node.op.infer(require, *node.inputs)
    except InputError as error:
        return str(error)
    inferred = [_describe(graph, t) for t in ([types] if isinstance(types, TensorType) else types)]
    recorded = [_describe(graph, value.type) for value in node.outputs]
    return None if inferred == recorded else f"its rule gives {inferred}, but it holds {recorded}"


def _describe(graph: Graph, type_: TensorType) -> str:
    return type_.describe(graph.shapes.example if graph.shapes.examples_fit else lambda size: None)
