"""Turns a rule about one node into a pass, and helps such rules to match."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container

import numpy as np

from ...base.dtypes import is_narrow_float
from .. import ops
from ..ir import Graph, Node, Value
from ..symbolic import Shape, Sym, in_dependency_order, product
from . import build

#: Returns a value to stand for the node's result, having added any nodes that it needs, or None.
Rule = Callable[[Graph, Node], Value | None]


def rewrite(graph: Graph, rule: Rule) -> bool:
    """Offers each node that has one result to `rule`, in order.

    Returns whether any was replaced.
    """
    nodes, graph.nodes = graph.nodes, []
    replaced: dict[Value, Value] = {}
    for node in nodes:
        node.inputs = tuple(replaced.get(value, value) for value in node.inputs)
        graph.location, graph.device = node.location, node.device
        result = rule(graph, node) if len(node.outputs) == 1 else None
        if result is None:
            graph.nodes.append(node)
        else:
            replaced[node.output] = result
    graph.device = None
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]
    graph.updates = {key: replaced.get(value, value) for key, value in graph.updates.items()}
    return bool(replaced)


def remove_dead_nodes(graph: Graph) -> bool:
    needed = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if node.op.has_effects or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    changed = len(kept) < len(graph.nodes)
    graph.nodes = kept[::-1]
    return changed


def node_pass(rule: Rule) -> Callable[[Graph], bool]:
    @functools.wraps(rule)
    def run(graph: Graph) -> bool:
        return rewrite(graph, rule)

    return run


def numbers_in(graph: Graph, skipped: Container[Node] = ()) -> set[Sym]:
    """Returns every symbolic number in a graph's ops, shapes and checks, with all its parts."""
    found: set[Sym] = set()
    pending: list[object] = [graph]
    while pending:
        match item := pending.pop():
            case Sym():
                found.update(in_dependency_order(item, found))
            case Graph():
                pending += [*item.shapes.checks, *(x for x in item.nodes if x not in skipped)]
            case Node():
                pending += [item.op, *(value.shape for value in item.outputs)]
            case tuple() | list() | frozenset():
                pending += item
            case _ if dataclasses.is_dataclass(item) and not isinstance(item, Value | type):
                pending += (getattr(item, field.name) for field in dataclasses.fields(item))
    return found


def behind_views(value: Value) -> Value:
    """Returns the value that `value` is a view of, or else `value` itself."""
    while isinstance(value.op, ops.View):
        [value] = value.operands
    return value


def is_widened(value: Value) -> bool:
    """Whether `value` is a 16-bit float tensor cast to float32, which is exact."""
    is_cast = isinstance(value.op, ops.Cast) and value.dtype == np.float32
    return is_cast and is_narrow_float(value.operands[0].dtype)


def in_dtype(graph: Graph, value: Value, dtype: np.dtype) -> Value:
    """Returns `value` as `dtype`, by a cast beneath its views or by undoing an earlier cast."""
    if isinstance(value.op, ops.View):
        return graph.add(value.op, in_dtype(graph, value.operands[0], dtype))
    if isinstance(value.op, ops.Cast) and value.operands[0].dtype == dtype:
        return value.operands[0]
    return build.cast(graph, value, dtype)


def operands_of(value: Value, function: str) -> tuple[Value, ...]:
    """Returns the operands of `value` if the elementwise `function` made it, and otherwise ()."""
    op = value.op
    return value.operands if isinstance(op, ops.Elementwise) and op.function == function else ()


def pairs_of(value: Value, function: str) -> list[tuple[Value, Value]]:
    """Returns the operand pairs that make `value` by `function`, both ways if it commutes."""
    if not (operands := operands_of(value, function)):
        return []
    a, b = operands
    return [(a, b), (b, a)] if function in ("add", "multiply") else [(a, b)]


def scalar_of(value: Value) -> float | None:
    return None if value.data is None or value.data.size != 1 else value.data.item()


def is_near(value: Value, number: float) -> bool:
    """Whether `value` is the float constant `number`, but for rounding."""
    found = scalar_of(value)
    return found is not None and bool(abs(found / number - 1) <= np.finfo(value.dtype).eps)


def dropped_axes(source: Shape, result: Shape) -> list[int]:
    """Returns the axes of size 1 whose removal turns `source` into `result`, or else []."""
    rest, dropped = list(result), []
    for axis, size in enumerate(source):
        if rest and rest[0] == size:
            rest.pop(0)
        elif size == 1:
            dropped.append(axis)
        else:
            return []
    return [] if rest else dropped


def joined_axes(source: Shape, result: Shape) -> list[range]:
    """Returns the axes of `source` that a reshape joins into each of `result`, or else []."""
    groups, start = [], 0
    for size in result:
        ends = range(start + 1, len(source) + 1)
        if not (stop := next((end for end in ends if product(source[start:end]) == size), 0)):
            return []
        groups.append(range(start, stop))
        start = stop
    return groups if start == len(source) else []
