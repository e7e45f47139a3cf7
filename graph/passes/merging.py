"""Joins elementwise loops that share values into loops with several results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...device_names import CPU
from .. import ops
from .. import symbolic as sym
from ..ir import Graph, Node, Value
from .fusion import fits_a_launch

# Beyond this, the values that are alive at once no longer fit the first-level cache.
_MOST_NODES = 512
# Numba, which compiles a GPU's loops, takes more than linear time.
_MOST_NODES_ON_GPU = 96


@dataclass(eq=False)
class _Group:
    """Loops that wait to be run as one, until something else needs a result."""

    nodes: list[Node] = field(default_factory=list)
    #: Their results, and the operands that they read in full.
    values: set[Value] = field(default_factory=set)
    size: int = 0


def merge_loops(graph: Graph) -> bool:
    uses, nodes, graph.nodes = graph.use_counts(), graph.nodes, []
    positions = {node: position for position, node in enumerate(nodes)}
    waiting: list[_Group] = []

    def release(groups: Sequence[_Group]) -> None:
        for group in groups:
            waiting.remove(group)
            graph.nodes.append(_merged(graph, sorted(group.nodes, key=positions.__getitem__), uses))

    def producers(node: Node) -> list[_Group]:
        return [g for g in waiting if any(x in g.values and x.node in g.nodes for x in node.inputs)]

    for node in nodes:
        if not is_elementwise_loop(node):
            # To wait for longer would keep operands alive, or from being updated in place.
            release(producers(node) if is_free(node) else waiting.copy())
            graph.nodes.append(node)
            continue
        assert isinstance(node.op, ops.Fused)
        whole = {x for x in node.inputs if _is_alike(graph, x, node.output)}
        group = _Group([node], {node.output, *whole}, len(node.op.body.nodes))
        for other in [g for g in waiting if not g.values.isdisjoint(whole)]:
            most = _MOST_NODES if node.device == CPU else _MOST_NODES_ON_GPU
            fits = group.size + other.size <= most and other.nodes[0].device == node.device
            fits = fits and fits_a_launch(both := other.nodes + group.nodes, len(both))
            if fits and _is_alike(graph, other.nodes[0].output, node.output):
                waiting.remove(other)
                group = _Group(both, other.values | group.values, other.size + group.size)
        release(producers(node))
        waiting.append(group)
    release(waiting.copy())
    return len(graph.nodes) < len(nodes)


def is_elementwise_loop(node: Node) -> bool:
    return isinstance(node.op, ops.Fused) and node.op.is_elementwise


def is_free(node: Node) -> bool:
    """Whether it takes no step."""
    return isinstance(node.op, ops.View | ops.Scalars | ops.Bitcast)


def _is_alike(graph: Graph, a: Value, b: Value) -> bool:
    """Whether they have one shape, at least in this call and not just by being 1 or made up."""
    example = graph.shapes.example
    return a.rank == b.rank and all(
        m == n or (not sym.is_data_dependent(m, n) and example(m) == example(n) > 1)
        for m, n in zip(a.shape, b.shape, strict=True)
    )


def _merged(graph: Graph, nodes: Sequence[Node], uses: Counter[Value]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    body, operands, parts = Graph(graph.shapes), [], list[str]()
    inner: dict[Value, Value] = {}
    for node in nodes:
        assert isinstance(node.op, ops.Fused)
        for value in node.inputs:
            if value not in inner:
                inner[value] = body.add_input("", value.dtype, value.shape)
                operands.append(value)
        inner[node.output] = _inline(body, node.op.body, [inner[x] for x in node.inputs])
        parts += node.op.parts
    inside = Counter(value for node in nodes for value in node.inputs)
    results = [node.output for node in nodes if uses[node.output] > inside[node.output]]
    body.outputs = [inner[value] for value in results]
    last = nodes[-1]
    for value in results:
        for size, other in zip(value.shape, results[-1].shape, strict=True):
            graph.shapes.guard(sym.equal(size, other))
    op = ops.Fused(body, tuple(parts), tuple(value.type for value in results))
    merged = Node(op, tuple(operands), last.location, tuple(results), last.device)
    for value in results:
        value.node = merged
    return merged


def _inline(body: Graph, part: Graph, operands: Sequence[Value]) -> Value:
    """Copies the nodes as they are, since their sizes have been checked."""
    copies = {given.value: x for given, x in zip(part.inputs, operands, strict=True)}
    for node in part.nodes:
        body.nodes.append(copy := Node(node.op, tuple(map(copies.__getitem__, node.inputs)), ""))
        copies[node.output] = Value(node.output.dtype, node.output.shape, copy)
        copy.outputs = (copies[node.output],)
    return copies[part.outputs[0]]
