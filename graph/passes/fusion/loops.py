"""The fusion pass: grows a group from each value that must be stored, and makes each a loop."""

from __future__ import annotations

from collections import defaultdict

from ....base.device_names import CPU
from ... import ops
from ...builders.elements import is_affine, is_stack
from ...builders.fusions import Root, fused
from ...builders.rewriting import behind_views
from ...ir import Graph, Node, Value
from .costs import Costs, is_computed, is_real
from .groups import FusionGroup, is_join
from .siblings import FusedLoop, merge_siblings


def fuse_loops(graph: Graph) -> bool:
    groups = _Grower(graph).grow()
    positions = {node: position for position, node in enumerate(graph.nodes)}
    needed, steps = set(graph.results), list[Node | FusedLoop]()
    for node in reversed(graph.nodes):
        if node.op.has_effects or not needed.isdisjoint(node.outputs):
            steps.append(step := (node in groups and FusedLoop.of(groups[node])) or node)
            needed.update(step.inputs)
    merged = merge_siblings(graph, steps[::-1])
    graph.nodes = [x if isinstance(x, Node) else _as_node(graph, x, positions) for x in merged]
    return bool(groups)


def _as_node(graph: Graph, loop: FusedLoop, positions: dict[Node, int]) -> Node:
    nodes = sorted(loop.nodes, key=positions.__getitem__)
    roots = sorted(loop.roots, key=lambda root: positions[root.node])
    op, operands = fused(graph, nodes, roots, loop.rules)
    outputs, last = tuple(root.node.output for root in roots), nodes[-1]
    node = Node(op, tuple(operands), last.location, outputs, last.device)
    for value in outputs:
        value.node = node
    return node


def _joins_joins(node: Node) -> bool:
    """Whether `node` concatenates views of concatenations, as a roll along two axes does."""
    sources = (behind_views(x).node for x in node.inputs if isinstance(x.op, ops.View))
    is_nested = sum(x is not None and is_join(x) for x in sources) == len(node.inputs)
    return is_nested and is_join(node) and node.device == CPU and is_real(node.output)


class _Grower:
    """Grows groups, readers first. A node joins all the groups that read it, or none."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._costs = graph, Costs(graph)
        self._stored = set(graph.results)
        self._readers: defaultdict[Value, dict[FusionGroup, None]] = defaultdict(dict)

    def grow(self) -> dict[Node, FusionGroup]:
        """Returns the groups by their roots."""
        groups = {}
        for position, node in reversed(list(enumerate(self._graph.nodes))):
            if len(node.outputs) == 1 and self._is_absorbed(node):
                continue
            if root := self._as_root(node):
                groups[node] = group = FusionGroup(self._graph, self._costs, root, position)
                if root.is_in_place:
                    self._stored.add(node.inputs[0])
                    self._note_reads(group, node)
                else:
                    self._join(group, node)
            else:
                self._stored.update(node.inputs)
        return groups

    def _is_absorbed(self, node: Node) -> bool:
        """Fuses `node` into its readers if it can. Returns whether it then needs no storing."""
        value, groups = node.output, list(self._readers[node.output])
        if isinstance(node.op, ops.View):
            admitting = [group for group in groups if is_affine(node) and group.admits(node)]
            for group in admitting:
                self._join(group, node)
            return len(admitting) == len(groups) and value not in self._stored
        can_join = is_computed(node) or is_join(node) or isinstance(node.op, ops.Gather)
        if value in self._stored or node.op.has_effects or not can_join:
            return False
        if not all(group.admits(node) for group in groups):
            return False
        times = sum(group.repeats(value) for group in groups)
        is_free = is_join(node) or isinstance(node.op, ops.Iota) or not groups
        if not (is_free or self._costs.pays_to_repeat(node, times, len(groups))):
            return False
        for group in groups:
            self._join(group, node)
        return True

    def _join(self, group: FusionGroup, node: Node) -> None:
        group.take(node)
        self._note_reads(group, node)

    def _note_reads(self, group: FusionGroup, node: Node) -> None:
        for value in filter(group.demands.__contains__, node.inputs):
            self._readers[value][group] = None

    def _as_root(self, node: Node) -> Root | None:
        costs, op = self._costs, node.op
        if isinstance(op, ops.Expand):
            # An assignment broadcasts its value. A loop does that too, if it changes nothing.
            is_same = costs.example(node.inputs[0].size) == costs.example(node.output.size)
            if not is_same or self._readers[node.output]:
                return None
        elif isinstance(op, ops.Gather | ops.Scatter):
            if node.device != CPU or op.has_effects or not is_real(node.output):
                return None
        elif is_stack(node) and node.device == CPU and is_real(node.output):
            return Root(node, len(node.inputs))
        elif isinstance(op, ops.Concat):
            return Root(node) if _joins_joins(node) else None
        elif not (is_computed(node) or isinstance(op, ops.Update)):
            return None
        stored, root = node.inputs[-1] if isinstance(op, ops.Update) else node.output, Root(node)
        if costs[stored].is_ragged and node.device == CPU:
            return Root(node, costs.fix_short_size(root.shape[-1]))
        return root
