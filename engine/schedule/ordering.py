"""Orders independent nodes so that fewer bytes are alive at once."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...graph import ops
from ...graph.ir import Graph, Node, Value
from ...graph.ops.user import NumbaCall
from ..native.fingerprint import draws_random_numbers

# The program's own order has the better locality, so a small gain is not worth another.
_LEAST_GAIN = 0.98


def order_for_memory(graph: Graph) -> bool:
    """Reorders nodes to lower peak memory at this call's sizes. Returns whether any moved."""
    memory, nodes = _Memory(graph), []
    for run in _free_runs(graph.nodes):
        nodes += memory.greedy(run)
    if memory.peak(nodes) >= _LEAST_GAIN * memory.peak(graph.nodes):
        return False
    graph.nodes = nodes
    return True


def _free_runs(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yields the runs of nodes within which the order is free.

    Nothing may pass a node whose position in the order can be seen, or that works in place.
    """
    run: list[Node] = []
    known: dict[object, bool] = {}
    for node in nodes:
        op, is_free = node.op, node.op.deterministic or isinstance(node.op, ops.Copy)
        if isinstance(op, NumbaCall):
            for body in (body.function for body in op.cpu if body.function not in known):
                known[body] = draws_random_numbers(body)
            is_free = not any(known[body.function] for body in op.cpu)
        if is_free and not op.has_effects and not _updates(node):
            run.append(node)
        else:
            yield from (run, [node])
            run = []
    yield run


def _updates(node: Node) -> bool:
    """Whether `node` updates in place, so that a reader moved behind it would force a copy."""
    is_fresh = bool(node.inputs) and isinstance(node.inputs[0].op, ops.Expand)
    return isinstance(node.op, ops.Update | ops.Assign | ops.Scatter) and not is_fresh


class _Memory:
    """A model of the arena's live bytes under different orders of a graph's nodes.

    A view counts as its source. Arguments, results and constants are not in the arena.
    """

    def __init__(self, graph: Graph) -> None:
        owners: dict[Value, Value] = {}
        self._bytes: dict[Value, int] = {}
        self._reads: dict[Node, list[Value]] = {}
        self._readers: defaultdict[Value, set[Node]] = defaultdict(set)
        for node in graph.nodes:
            if isinstance(node.op, ops.View):
                owners[node.output] = owners.get(node.inputs[0], node.inputs[0])
            else:
                example = graph.shapes.example
                self._bytes |= {v: example(v.size) * v.dtype.itemsize for v in node.outputs}
            self._reads[node] = list(dict.fromkeys(owners.get(v, v) for v in node.inputs))
            for value in self._reads[node]:
                self._readers[value].add(node)
        for value in graph.results:
            self._bytes.pop(owners.get(value, value), None)
        self._unread = {value: set(readers) for value, readers in self._readers.items()}

    def peak(self, nodes: Sequence[Node]) -> int:
        unread = {value: len(readers) for value, readers in self._readers.items()}
        live = highest = 0
        for node in nodes:
            live += sum(self._bytes.get(value, 0) for value in node.outputs)
            highest = max(highest, live)
            for value in self._reads[node]:
                unread[value] -= 1
            dead = (v for v in (*self._reads[node], *node.outputs) if not unread.get(v))
            live -= sum(self._bytes.get(value, 0) for value in dead)
        return highest

    def greedy(self, nodes: Sequence[Node]) -> list[Node]:
        """Orders `nodes`: next is a ready one that frees memory, or else the latest to be ready.

        That finishes a branch before it starts the next. Runs must come in their order.
        """
        positions = {node: position for position, node in enumerate(nodes)}
        waiting = {n: {v.node for v in n.inputs if v.node in positions} for n in nodes}
        followers: defaultdict[Node | None, list[Node]] = defaultdict(list)
        for node in nodes:
            for producer in waiting[node]:
                followers[producer].append(node)
        ordered: dict[Node, None] = {}
        ready: list[tuple[int, int, int]] = []

        def offer(node: Node) -> None:
            if node in positions and not waiting[node]:
                heapq.heappush(ready, (min(self._growth(node), 1), -len(ordered), positions[node]))

        for node in nodes:
            offer(node)
        while ready:
            node = nodes[heapq.heappop(ready)[-1]]
            if node in ordered:
                continue
            ordered[node] = None
            for value in self._reads[node]:
                self._unread[value].discard(node)
                if len(self._unread[value]) == 1:
                    offer(*self._unread[value])
            for follower in followers[node]:
                waiting[follower].discard(node)
                offer(follower)
        return list(ordered)

    def _growth(self, node: Node) -> int:
        if isinstance(node.op, ops.View):
            return 0
        dying = (value for value in self._reads[node] if len(self._unread[value]) == 1)
        kept = (value for value in node.outputs if value in self._readers)
        return sum(self._bytes.get(v, 0) for v in kept) - sum(self._bytes.get(v, 0) for v in dying)
