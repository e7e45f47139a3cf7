"""Unrolls by two the loops that swap arrays, as in `a, b = b, a`, so each stays in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .. import symbolic as sym
from ..builders import build
from ..builders.control import settled
from ..builders.rewriting import numbers_in, remove_dead_nodes
from ..contents import known_contents
from ..ir import Graph, Node, Value
from ..ops.control import Cond, Loop, first_version
from ..shapes import Shapes
from .dependences import makes_all_trips

# Smaller arrays are copied in less time than a longer kernel takes to compile.
_LEAST_ELEMENTS = 1024


def pair_swapping_trips(graph: Graph) -> bool:
    nodes, graph.nodes, lasts = graph.nodes, [], dict[Value, Value]()
    for node in nodes:
        node.inputs = tuple(lasts.get(value, value) for value in node.inputs)
        graph.location = node.location
        if isinstance(node.op, Loop) and _swaps(graph, node, node.op):
            lasts |= zip(node.outputs, _in_pairs(graph, node, node.op), strict=True)
        else:
            graph.nodes.append(node)
    graph.substitute(lasts)
    return bool(lasts)


def inline_settled_branches(graph: Graph) -> bool:
    """Inlines the branches whose conditions are known at compile time.

    Such a branch picks which array is which after a known count of swaps.
    """
    nodes, graph.nodes, results = graph.nodes, [], dict[Value, Value]()
    for node in nodes:
        node.inputs = tuple(results.get(value, value) for value in node.inputs)
        if body := _taken_side(graph, node):
            results |= zip(node.outputs, _inline(graph, body, node.inputs[1:]), strict=True)
        else:
            graph.nodes.append(node)
    graph.substitute(results)
    return bool(results)


def _taken_side(graph: Graph, node: Node) -> Graph | None:
    if not isinstance(op := node.op, Cond) or op.sizes or op.has_effects:
        return None
    if (flag := settled(graph, node.inputs[0])) is None:
        return None
    body = op.bodies[not flag]
    return body if all(x.op.deterministic for x in body.nodes) else None


def _swaps(graph: Graph, node: Node, op: Loop) -> bool:
    [body], count = op.bodies, len(op.types)
    state = [given.value for given in body.inputs[:count]]
    origins = dict(zip(state, map(first_version, body.outputs[1:]), strict=True))
    swapped = [x for x, other in origins.items() if other is not x and origins.get(other) is x]
    if not any(graph.shapes.example(x.size) >= _LEAST_ELEMENTS for x in swapped):
        return False
    remove_dead_nodes(body)
    is_plain = all(x.op.deterministic for x in body.nodes) and op.index not in numbers_in(body)
    return is_plain and makes_all_trips(node) and known_contents(graph, node.inputs[0]) is not None


def _in_pairs(graph: Graph, node: Node, op: Loop) -> Sequence[Value]:
    [body], (most, start, *operands) = op.bodies, node.inputs
    known, captured = known_contents(graph, most), operands[len(op.types) :]
    assert known is not None
    trips, pair = sym.maximum(known.item(), 0), Graph(Shapes(graph.shapes), location=body.location)
    given = [pair.add_input("", x.value.dtype, x.value.shape) for x in body.inputs]
    _, *halfway = _inline(pair, body, given)
    pair.outputs = _inline(pair, body, [*halfway, *given[len(op.types) :]])
    paired = replace(op, bodies=(pair,), index=graph.shapes.new_index(sym.INT_MAX))
    state = graph.add_node(paired, build.scalars(graph, [trips // 2]), start, *operands).outputs
    if trips % 2 == 1:
        return _inline(graph, body, [*state, *captured])[1:]
    if trips % 2 == 0:
        return state
    return graph.add_node(op, build.scalars(graph, [trips % 2]), start, *state, *captured).outputs


def _inline(graph: Graph, body: Graph, operands: Sequence[Value]) -> list[Value]:
    """Copies the nodes and size checks of `body` into `graph`. Returns the copied outputs."""
    copies = {given.value: x for given, x in zip(body.inputs, operands, strict=True)}
    graph.shapes.checks |= body.shapes.checks
    for node in body.nodes:
        inputs = tuple(copies.get(x, x) for x in node.inputs)
        graph.nodes.append(copy := Node(node.op, inputs, node.location))
        copy.outputs = tuple(Value(x.dtype, x.shape, copy) for x in node.outputs)
        copies |= zip(node.outputs, copy.outputs, strict=True)
    return [copies.get(x, x) for x in body.outputs]
