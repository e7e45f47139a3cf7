"""Turns what lies between two quantised layers into a table, if it is a function of one byte.

An activation there is rounded after each of its steps, which takes some dozens of operations. The
table is made by those same operations, so no result changes.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ....base.device_names import CPU
from ... import ops
from ...builders.fusions import fused
from ...builders.rewriting import rewrite
from ...ir import Graph, Node, Value, constant
from ...ops.quantized import LookUp
from .operands import rounding_of

# A change of scale takes fewer nodes, and costs less fused than as a table's own pass.
_LEAST_NODES = 9


def tabulate(graph: Graph) -> bool:
    """Replaces long elementwise chains from bytes to bytes by lookups in a table.

    Constant folding computes the tables later.
    """
    kept = _kept_bytes(graph)
    sources = _sources(graph, kept)
    order = {node: position for position, node in enumerate(graph.nodes)}
    chains = {
        value: sorted(_nodes_between(sources[value], value), key=order.__getitem__)
        for value in kept
        if value in sources and rounding_of(value)
    }

    def rule(graph: Graph, node: Node) -> Value | None:
        if len(chain := chains.get(node.output, [])) < _LEAST_NODES:
            return None
        x = next(value for value in chain[0].inputs if value.data is None)
        return graph.add(LookUp(), x, _table(graph, x, chain))

    return rewrite(graph, rule)


def _sources(graph: Graph, kept: Collection[Value] = ()) -> dict[Value, Value]:
    """Maps each value to the earliest bytes that it is a function of, or the latest `kept`."""
    found: dict[Value, Value] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.Elementwise | ops.Cast) or node.device != CPU:
            continue
        varying = [x for x in node.inputs if x.data is None or x.size != 1]
        sources = {x if x in kept else found.get(x, x) for x in varying}
        if len(sources) != 1:
            continue
        [source] = sources
        if _is_bytes(source) and source.data is None and source.shape == node.output.shape:
            found[node.output] = source
    return found


def _kept_bytes(graph: Graph) -> set[Value]:
    """Returns the byte values that are stored anyway, since no table covers all their readers."""
    sources, needed = _sources(graph), set(graph.results)
    for node in reversed(graph.nodes):
        is_function = len(node.outputs) == 1 and node.output in sources
        if not is_function or (node.output in needed and not _is_bytes(node.output)):
            needed.update(node.inputs)
    return set(filter(_is_bytes, needed))


def _is_bytes(value: Value) -> bool:
    return value.dtype in (np.int8, np.uint8)


def _nodes_between(source: Value, result: Value) -> set[Node]:
    found, waiting = set[Node](), [result]
    while waiting:
        value = waiting.pop()
        if value is not source and value.node and value.node not in found:
            found.add(value.node)
            waiting += value.operands
    return found


def _table(graph: Graph, x: Value, chain: list[Node]) -> Value:
    """Adds a fused loop that computes `chain` for all 256 values of `x`."""
    copies = {x: constant(np.arange(256, dtype=np.uint8).view(x.dtype))}
    nodes = []
    for node in chain:
        inputs = (
            copies[v] if v.data is None else constant(v.data.reshape(())) for v in node.inputs
        )
        nodes.append(graph.add_node(node.op, *inputs))
        copies[node.output] = nodes[-1].output
    op, operands = fused(graph, nodes)
    return graph.add(op, *operands)
