"""Removes nodes that nothing needs, and nodes that repeat others."""

from __future__ import annotations

from collections.abc import Hashable

from ...abi import MOST_READ_ELEMENTS
from ..builders.rewriting import rewrite
from ..ir import Graph, Node, Value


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


def merge_common_nodes(graph: Graph) -> bool:
    seen: dict[Hashable, Value] = {}

    def merge(graph: Graph, node: Node) -> Value | None:
        if not node.op.deterministic:
            return None
        first = seen.setdefault((node.op, node.device, *map(_identity, node.inputs)), node.output)
        return None if first is node.output else first

    return rewrite(graph, merge)


def _identity(value: Value) -> Hashable:
    if value.data is not None and value.data.size <= MOST_READ_ELEMENTS:
        return value.dtype, value.shape, value.data.tobytes()
    return value
