"""Merges elementwise ops and reductions into single loops, and loops into their producers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...device_names import CPU
from .. import ops
from ..builders.rewriting import rewrite
from ..ir import Graph, Node, Value
from ..ops.fused import TakesEpilogue
from ..ops.quantized import QuantizedProduct
from ..shapes import with_rank
from ..symbolic import Int, Shape

# Numba, which compiles a GPU's loops, takes more than linear time. The CPU's are merged later.
_MOST_NODES = 48
# A GPU's launch has room for 512 words, of which inlined tensors and a product may take a third.
_MOST_WORDS = 320

#: The size of each reduced axis. Axes count from the back, as broadcasting aligns them.
_Extents = dict[int, Int]


@dataclass(eq=False)
class _Group:
    """Nodes of which only the first, the root, has a result that is used outside."""

    shape: Shape
    nodes: list[Node] = field(default_factory=list)
    extents: _Extents = field(default_factory=dict)

    def admits(self, node: Node, per_row: _Extents) -> bool:
        """`per_row` is the reduction, if any, that `node` follows without growing back."""
        if len(self.nodes) >= _MOST_NODES or node.device != self.nodes[0].device:
            return False
        if not fits_a_launch([*self.nodes, node]):
            return False
        extents = _extents(node) or per_row
        if extents and not self._can_reduce(extents):
            return False
        if node.output.size == 1 and not extents:
            return True  # It is computed once, before the loops.
        domain = {axis: self.shape[axis] for axis in range(-len(self.shape), 0)} | self.extents
        shape = with_rank(node.output.shape, len(self.shape))
        # What is broadcast along an axis would be computed again at each step along it.
        return all(shape[a] != 1 or size == 1 or a in extents for a, size in domain.items())

    def _can_reduce(self, extents: _Extents) -> bool:
        if self.extents:
            return extents == self.extents
        written = {axis: self.shape[axis] for axis in extents}
        if all(size == 1 for size in written.values()):
            return True
        # With a single row there would be one block, and so one thread for the elementwise part.
        kept = (self.shape[axis] for axis in range(-len(self.shape), 0) if axis not in extents)
        return written == extents and any(size != 1 for size in kept)


def fits_a_launch(nodes: Sequence[Node], results: int = 1) -> bool:
    """Whether a GPU can be given the address and the strides of each array of one loop."""
    if nodes[0].device == CPU:
        return True
    operands = {x for node in nodes for x in node.inputs} - {node.output for node in nodes}
    rank = max(value.rank for node in nodes for value in (*node.inputs, node.output))
    return (len(operands) + results + 2) * (rank + 1) <= _MOST_WORDS


def fuse_loops(graph: Graph) -> bool:
    """Grows groups backwards: a node joins the group that holds all of its readers.

    So no work is repeated, and no path can leave a group and come back.
    """
    per_row = _row_results(graph)
    readers: defaultdict[Value, set[_Group | None]] = defaultdict(set)
    for value in graph.results:
        readers[value].add(None)
    roots: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        group = None
        if _is_loop(node):
            group, *others = readers[node.output]
            if group is None or others or not group.admits(node, per_row.get(node.output, {})):
                group = roots[node] = _Group(node.output.shape)
            group.nodes.append(node)
            group.extents = group.extents or _extents(node)
        for value in node.inputs:
            readers[value].add(group)

    def fuse(graph: Graph, node: Node) -> Value | None:
        if node not in roots:
            return None
        op, operands = ops.Fused.of(graph, roots[node].nodes[::-1])
        return graph.add(op, *operands)

    return rewrite(graph, fuse)


def fuse_epilogues(graph: Graph) -> bool:
    uses = graph.use_counts()

    def fuse(graph: Graph, node: Node) -> Value | None:
        op, result = node.op, node.output
        if not isinstance(op, ops.Fused) or any(map(_extents, op.body.nodes)):
            return None
        for position, value in enumerate(node.inputs):
            source = value.op
            if not isinstance(source, TakesEpilogue) or source.epilogue or uses[value] != 1:
                continue
            # Other kernels of the CPU write their sums where the result will be.
            converts = node.device != CPU or isinstance(source, QuantizedProduct)
            if (value.dtype == result.dtype or converts) and _covers(value, result):
                others = (other for other in node.inputs if other is not value)
                whole = replace(source, epilogue=op, position=position)
                assert value.node is not None
                with graph.at(value.node.location):
                    return graph.add(whole, *value.operands, *others)
        return None

    return rewrite(graph, fuse)


def _covers(value: Value, result: Value) -> bool:
    """Whether the kernel that makes `value` can write it where `result` will be."""
    # A product's symbolic count of columns may turn out to be 1 and broadcast, which strides cover.
    if isinstance(value.op, ops.MatMul) and not isinstance(value.shape[-1], int):
        return value.shape[:-1] == result.shape[:-1]
    return value.shape == result.shape


def _is_loop(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise | ops.Cast | ops.Reduce | ops.Composite) and all(
        value.dtype.kind != "c" for value in (*node.inputs, node.output)
    )


def _extents(node: Node) -> _Extents:
    if not isinstance(node.op, ops.Reduce | ops.Composite):
        return {}
    [x] = node.inputs
    return {axis - x.rank: x.shape[axis] for axis in node.op.axes}


def _row_results(graph: Graph) -> dict[Value, _Extents]:
    """The results of reductions, and what is computed from them while their axes are still 1."""
    found: dict[Value, _Extents] = {}
    for node in filter(_is_loop, graph.nodes):
        inherited = (found[value] for value in node.inputs if value in found)
        extents = _extents(node) or next(inherited, {})
        if extents and all(node.output.shape[axis] == 1 for axis in extents):
            found[node.output] = extents
    return found
