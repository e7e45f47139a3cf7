"""Dead loop state elimination and common subexpression elimination."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import replace
from typing import TypeVar

from ...base.abi import MOST_READ_ELEMENTS
from ..builders.rewriting import remove_dead_nodes, rewrite
from ..ir import Graph, Node, Value
from ..ops.control import Loop

_T = TypeVar("_T")


def remove_dead_state(graph: Graph) -> bool:
    """Drops the state of a loop that neither a later trip nor a later node reads."""
    changed, used = False, {*graph.results, *(x for node in graph.nodes for x in node.inputs)}
    for node in graph.nodes:
        if not isinstance(op := node.op, Loop) or op.sizes:
            continue
        [body] = op.bodies
        remove_dead_nodes(body)
        read = {*body.results, *(x for inner in body.nodes for x in inner.inputs)}
        pairs = enumerate(zip(node.outputs, body.inputs, strict=False))
        if not (dead := {n for n, (last, x) in pairs if last not in used and x.value not in read}):
            continue
        body.inputs, body.outputs = _without(body.inputs, dead), _without(body.outputs, dead, 1)
        kept = _without(range(len(node.inputs)), dead, 2)
        hosted = frozenset(new for new, old in enumerate(kept) if old in op.hosted)
        node.op = replace(op, types=tuple(_without(op.types, dead)), hosted=hosted)
        node.inputs = tuple(node.inputs[n] for n in kept)
        node.outputs, changed = tuple(_without(node.outputs, dead)), True
    return changed


def _without(items: Iterable[_T], positions: Container[int], first: int = 0) -> list[_T]:
    """Returns `items` without those at `positions`, which count from the item at `first`."""
    return [item for position, item in enumerate(items, -first) if position not in positions]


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
