"""Sibling fusion: merges loops that share a value into loops with several results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....base.device_names import CPU
from ... import ops
from ... import symbolic as sym
from ...builders.elements import Rules
from ...builders.fusions import Root
from ...builders.rewriting import behind_views
from ...ir import Graph, Node, Value
from ...ops.control import Assert
from ...ops.fused import TakesEpilogue
from ...symbolic import Int, Shape
from .groups import FusionGroup


@dataclass(eq=False)
class FusedLoop:
    """A fused loop made of one or more groups that have stopped growing."""

    groups: list[FusionGroup]
    nodes: dict[Node, None]
    roots: list[Root]
    inputs: list[Value]
    rules: Rules
    #: The arrays behind its operands and results, and how many terms and reads its groups have.
    arrays: set[Value]
    terms: int
    reads: int
    #: The views and assertions of its results, which wait for it.
    followers: list[Node] = field(default_factory=list)

    @staticmethod
    def of(group: FusionGroup) -> FusedLoop | None:
        """Returns the loop of `group`, or None if its root moves the elements as fast alone."""
        root, nodes, made = group.root, dict[Node, None](), set[Value]()
        for node in reversed(group.nodes):
            # A view of a stored array is only other strides, so it stays outside.
            if node is root.node or not isinstance(node.op, ops.View) or node.inputs[0] in made:
                nodes[node] = None
                made.add(node.output)
        op, inputs = root.node.op, root.node.inputs
        if len(nodes) == 1 and isinstance(op, ops.Expand | ops.Update | ops.Gather | ops.Scatter):
            is_dense = isinstance(op, ops.Scatter) and inputs[-1].shape == root.shape
            if not isinstance(op, ops.Scatter) or (is_dense and not op.function):
                return None
        read = dict.fromkeys(x for node in nodes for x in _operands(node) if x not in made)
        arrays = {*map(behind_views, read), root.node.output}
        return FusedLoop(
            [group], nodes, [root], list(read), group.rules, arrays, group.terms, group.reads
        )

    @property
    def outputs(self) -> list[Value]:
        return [root.node.output for root in self.roots]

    @property
    def viewed(self) -> list[Value]:
        return [value for node in self.followers for value in node.outputs]

    @property
    def sizes(self) -> Shape:
        """The sizes of the loop's results, and then of its reductions."""
        first = self.groups[0]
        return (*first.root.shape, *(axis.size for over in first.passes for axis in over))


def _operands(node: Node) -> Sequence[Value]:
    is_of_positions = isinstance(node.op, ops.Gather) and isinstance(node.inputs[0].op, ops.Iota)
    return node.inputs[is_of_positions:]


def merge_siblings(graph: Graph, steps: Sequence[Node | FusedLoop]) -> list[Node | FusedLoop]:
    """Returns `steps` with sibling loops merged. A loop waits until another node must run."""
    uses = Counter([*graph.results, *(x for step in steps for x in set(step.inputs))])
    merger = _Merger(graph, uses)
    for step in steps:
        merger.add(step)
    merger.release(merger.waiting.copy())
    return merger.ordered


class _Merger:
    def __init__(self, graph: Graph, uses: Counter[Value]) -> None:
        self._shapes, self._uses = graph.shapes, uses
        self.ordered: list[Node | FusedLoop] = []
        self.waiting: list[FusedLoop] = []
        #: The waiting loop that each value comes from, itself or through views.
        self._makers: dict[Value, FusedLoop] = {}
        #: How many of the readers of each value are in the loop that makes it.
        self._inner_uses: Counter[Value] = Counter()

    def add(self, step: Node | FusedLoop) -> None:
        makers = list(dict.fromkeys(self._makers[x] for x in step.inputs if x in self._makers))
        if isinstance(step, FusedLoop) and self._may_merge(step):
            self._merge(step, makers)
        elif isinstance(step, FusedLoop) or not self._can_wait(step):
            # To wait for longer would keep operands alive, or from being updated in place.
            self.release(self.waiting.copy())
            self.ordered.append(step)
        elif makers:
            makers[0].followers.append(step)
            self._makers |= dict.fromkeys(step.outputs, makers[0])
        else:
            self.ordered.append(step)

    def release(self, loops: Sequence[FusedLoop]) -> None:
        for loop in loops:
            self.waiting.remove(loop)
            for value in (*loop.outputs, *loop.viewed):
                del self._makers[value]
            loop.roots = [
                root
                for root, value in zip(loop.roots, loop.outputs, strict=True)
                if self._uses[value] > self._inner_uses[value]
            ]
            self.ordered += [loop, *loop.followers]

    def _merge(self, new: FusedLoop, makers: Sequence[FusedLoop]) -> None:
        whole = {behind_views(x) for x in new.inputs if self._is_whole(x, new)}
        loop, given = new, list(new.inputs)
        for other in self.waiting.copy():
            if whole.isdisjoint(other.arrays) or not self._fits(other, loop):
                continue
            if other not in makers or self._reads_in_step(new, given, other):
                self.waiting.remove(other)
                self._inner_uses.update(set(given).intersection(other.outputs))
                loop = self._joined(other, loop)
        self.release([other for other in makers if other in self.waiting])
        self.waiting.append(loop)
        self._makers |= dict.fromkeys((*loop.outputs, *loop.viewed), loop)

    def _can_wait(self, node: Node) -> bool:
        """Whether the waiting loops may be delayed past `node`.

        Past an assertion, errors keep their order only if a single loop is waiting.
        """
        if isinstance(node.op, Assert):
            return self.waiting == [self._makers.get(node.inputs[0])]
        return isinstance(node.op, ops.View | ops.Scalars | ops.Bitcast)

    def _may_merge(self, loop: FusedLoop) -> bool:
        [group] = loop.groups
        if group.root.is_in_place or group.is_nested or len(group.passes) > 1:
            return False
        if group.passes:
            return group.device == CPU and group.parallel == group.axes
        # Unmerged, the loop can be a matmul's epilogue.
        return not any(isinstance(x.op, TakesEpilogue) and self._uses[x] == 1 for x in loop.inputs)

    def _is_whole(self, value: Value, loop: FusedLoop) -> bool:
        """Whether the loop reads as many elements of `value` as it has trips, or as results."""
        sizes = loop.sizes, loop.groups[0].root.shape
        counts = (self._shapes.example(sym.product(shape)) for shape in sizes)
        count = self._shapes.example(value.size)
        return count == next(counts) or (value in self._makers and count == next(counts))

    def _fits(self, a: FusedLoop, b: FusedLoop) -> bool:
        first, second = a.groups[0], b.groups[0]
        kinds = [
            (x.device, x.is_along, x.root.unrolled, len(x.root.shape)) for x in (first, second)
        ]
        if kinds[0] != kinds[1] or len(a.sizes) != len(b.sizes):
            return False
        fits = first.fits(a.terms + b.terms, a.reads + b.reads, len(a.roots) + len(b.roots))
        return fits and all(map(self._are_alike, a.sizes, b.sizes))

    def _are_alike(self, m: Int, n: Int) -> bool:
        """Whether two sizes are provably equal, or equal and above 1 in this call."""
        example = self._shapes.example
        return m == n or (not sym.is_data_dependent(m, n) and example(m) == example(n) > 1)

    def _reads_in_step(self, reader: FusedLoop, inputs: Sequence[Value], maker: FusedLoop) -> bool:
        """Whether each trip of `reader` needs only what the same trip of `maker` computes."""
        [group] = reader.groups
        if any(view in inputs for view in maker.viewed):
            return False
        indices = group.root.indices(group.rules)
        return all(
            demand in (group.rules.broadcast(value, index) for index in indices)
            for value in maker.outputs
            for demand in group.demands.get(value, ())
        ) and not (group.passes and not group.axes)

    def _joined(self, a: FusedLoop, b: FusedLoop) -> FusedLoop:
        same = dict(a.rules.same_sizes) | dict(b.rules.same_sizes)
        for m, n in zip(a.sizes, b.sizes, strict=True):
            self._shapes.guard(sym.equal(m, n))
            m, n = same.get(m, m), same.get(n, n)
            old, new = (m, n) if isinstance(n, int) else (n, m)
            same = {size: new if x == old else x for size, x in same.items()} | {old: new}
        made, groups = set(a.outputs), a.groups + b.groups
        inputs = list(dict.fromkeys([*a.inputs, *(x for x in b.inputs if x not in made)]))
        rules = Rules(same, a.rules.short_sums | b.rules.short_sums)
        totals = a.arrays | b.arrays, a.terms + b.terms, a.reads + b.reads
        joined = FusedLoop(groups, a.nodes | b.nodes, a.roots + b.roots, inputs, rules, *totals)
        joined.followers = a.followers + b.followers
        return joined
