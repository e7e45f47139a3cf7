"""A group of nodes that becomes one loop nest, and the rules for what may join it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

from ....base.device_names import CPU
from ... import ops
from ... import symbolic as sym
from ...builders.elements import Demand, Rules, is_stack
from ...builders.fusions import Root, is_fresh, primitives_of
from ...formulas import ZERO, Affine, Axes, Axis
from ...ir import Graph, Node, Value
from ...symbolic import Int
from .costs import LONG_COLUMN, Costs, is_computed, is_real

# Beyond this, the values that are alive at once no longer fit the first-level cache.
_MOST_TERMS = 512
# Numba, which compiles a GPU's loops, takes more than linear time.
_MOST_TERMS_ON_GPU = 96
# A GPU launch has room for 512 words, of which inlined tensors and a matmul may take a third.
_MOST_WORDS = 320
_MOST_PARTS, _MOST_CHOICES = 4, 48


def is_join(node: Node) -> bool:
    """Whether each element of the result comes from one stored operand, as in a roll or a pad."""
    if isinstance(node.op, ops.Update):
        return is_fresh(node.inputs[0]) and set(node.op.region.steps) == {1}
    return isinstance(node.op, ops.Concat) and len(node.inputs) <= _MOST_PARTS


class FusionGroup:
    """The nodes of one fused loop, grown backwards from a node whose result is stored.

    `root` is that node, and `position` its place in the graph.
    """

    def __init__(self, graph: Graph, costs: Costs, root: Root, position: int) -> None:
        self._graph, self._costs, self.rules = graph, costs, Rules()
        self.roots, self.position, self.device = [root], position, root.node.device
        #: The fused nodes, readers first.
        self.nodes: list[Node] = [root.node] if root.is_in_place else []
        #: The elements that the group reads of the values that it does not compute.
        self.demands: defaultdict[Value, dict[Demand, None]] = defaultdict(dict)
        self.axes: Axes = frozenset(filter(None, root.axes(self.rules)))
        #: The loops around all reductions, and the loops of each of those.
        self.parallel, self.passes = self.axes, dict[tuple[Axis, ...], None]()
        #: The sets of loops that are open at once. A value is computed once only if it varies over
        #: exactly one of these sets.
        self._levels = {self.axes}
        #: Whether the reductions take the last axes of their operands. None without a reduction.
        self.is_along: bool | None = None
        self.is_nested, self.terms, self._choices = False, 0, 0
        for index in root.indices(self.rules):
            self._need(root.demands(self.rules, index))

    @property
    def root(self) -> Root:
        return self.roots[0]

    @property
    def reads(self) -> int:
        """The number of loads and of choices' tests, each of which has strides of its own."""
        return sum(map(len, self.demands.values())) + self._choices

    def fits(self, terms: int, reads: int, results: int = 1) -> bool:
        """Whether a loop like this group's is small enough with that many terms and reads."""
        if self.device == CPU:
            return terms <= _MOST_TERMS
        forms = reads + results + 2
        words = forms * (max(map(len, self._levels)) + 2)
        return terms <= _MOST_TERMS_ON_GPU and words <= _MOST_WORDS

    def admits(self, node: Node) -> bool:
        """Whether the group can compute each element that it needs of `node` just once."""
        demands, op = self.demands[node.output], node.op
        if any(demand.looked_up is not None for demand in demands):
            return False
        if isinstance(op, ops.View):
            return self._admits_view(node)
        if node.device != self.device or not self._costs.can_wait(node, self.position):
            return False
        if not self.fits(self.terms + len(demands), self.reads + len(demands) * len(node.inputs)):
            return False
        if is_stack(node) and not any(demand.index[-1].steps for demand in demands):
            return is_real(node.output)
        if is_join(node):
            return self._admits_join(node, demands)
        if any(demand.by_address for demand in demands):
            return False
        return isinstance(op, ops.Iota) or all(self._computes_once(node, x) for x in demands)

    def repeats(self, value: Value) -> int:
        """Counts how often the group would compute each element of `value`.

        Reads at different constant indices do not overlap, and so count once.
        """

        def pattern(index: Affine) -> Affine | None:
            return None if not index.steps and isinstance(index.offset, int) else index

        return len({tuple(map(pattern, demand.index)) for demand in self.demands[value]})

    def take(self, node: Node) -> None:
        self.nodes.append(node)
        for part in reversed(primitives_of(self._graph, node)):
            demands = self.demands.pop(part.output)
            if part is node and self._is_short_sum(node, demands):
                self.rules.short_sums[node] = self._costs.fix_short_size(node.inputs[0].shape[-1])
            self.terms += 0 if isinstance(part.op, ops.View) else len(demands)
            self._choices += len(demands) * len(part.inputs) * is_join(part)
            for demand in demands:
                if isinstance(part.op, ops.Reduce) and part not in self.rules.short_sums:
                    self._open(part, demand)
                self._need(self.rules.recipe(part, demand).needs)

    def _need(self, demands: Collection[Demand]) -> None:
        for demand in demands:
            self.demands[demand.value][demand] = None

    def _open(self, node: Node, demand: Demand) -> None:
        """Adds the loops of a reduction."""
        over = tuple(filter(None, self.rules.reduced_axes(node, demand)))
        if same := self._matched_sizes(over):
            for new, old in same.items():
                self._graph.shapes.guard(sym.equal(new, old))
            self.rules.same_sizes = {**self.rules.same_sizes, **same}
            over = next(iter(self.passes))
        self.is_nested |= not demand.axes <= self.axes
        self.parallel &= demand.axes
        self._levels |= {demand.axes, demand.axes.union(over)}
        self.passes[over], self.is_along = None, _is_along(node)

    def _matched_sizes(self, over: tuple[Axis, ...]) -> dict[Int, Int]:
        """Returns the sizes to equate so that a reduction to one value can share the group's pass.

        In `(x * w).sum() / w.sum()` one size is a broadcast of the other, and as a rule the same.
        """
        if self.axes or len(self.passes) != 1 or len(over) != 1 or over in self.passes:
            return {}
        [first], new = self.passes, over[0].size
        old = sym.product(axis.size for axis in first)
        is_related = sym.symbols_in(new) & sym.symbols_in(old) and not sym.is_data_dependent(
            new, old
        )
        is_alike = (
            len(first) == 1
            and is_related
            and self._costs.example(new) == self._costs.example(old) > 1
        )
        return {new: old} if is_alike else {}

    def _admits_view(self, node: Node) -> bool:
        [x], op = node.inputs, node.op
        if self._costs[x].follows_product and not isinstance(op, ops.Expand):
            return False
        if not isinstance(op, ops.Transpose):
            return True
        # Each operand behind it would be read across its rows, instead of one stored array.
        longer = [axis for axis in op.order if x.shape[axis] != 1]
        return not self.terms or not longer or longer[-1] == max(longer)

    def _admits_join(self, node: Node, demands: Collection[Demand]) -> bool:
        """Whether a pad, roll or concatenation may fuse.

        The loop is cut where a choice changes, so each index must follow one counter in steps of 1.
        """
        if isinstance(self.root.node.op, ops.Scatter) or not is_real(node.output):
            return False
        if self._choices + len(demands) * len(node.inputs) > _MOST_CHOICES:
            return False
        if isinstance(op := node.op, ops.Concat):
            # A loop can write its part straight into the concatenation.
            if any(x.node and is_computed(x.node) for x in node.inputs):
                return False
            axes = [op.axis]
        else:
            assert isinstance(op, ops.Update)
            axes = [a for a, size in enumerate(node.output.shape) if op.region.shape[a] != size]
        indices = (self.rules.exact(demand)[axis] for demand in demands for axis in axes)
        return all(
            len(x.steps) <= 1 and all(set(sym.bounds(step)) <= {-1, 0, 1} for _, step in x.steps)
            for x in indices
        )

    def _computes_once(self, node: Node, demand: Demand) -> bool:
        op, axes = node.op, demand.axes
        if isinstance(op, ops.Composite):
            own = [demand.index[axis] for axis in op.axes]
            if axes not in self._levels or not all(x == ZERO or _is_counter(x) for x in own):
                return False
            index = tuple(ZERO if a in op.axes else x for a, x in enumerate(demand.index))
            return self._can_reduce(node, demand._replace(index=index))
        if isinstance(op, ops.Reduce) and not self._is_short_sum(node, [demand]):
            return self._can_reduce(node, demand)
        if isinstance(op, ops.Gather) and not self._can_check(node, op, demand):
            return False
        if not axes or axes in self._levels:
            return True
        reduction = self._costs[node.output].reduction
        return reduction is not None and self._can_reduce(reduction, demand)

    def _can_reduce(self, node: Node, demand: Demand) -> bool:
        axes, over = demand.axes, tuple(filter(None, self.rules.reduced_axes(node, demand)))
        if isinstance(self.root.node.op, ops.Scatter):
            return False
        is_along = _is_along(node) and self.device == CPU
        if axes == self.parallel and self.passes:
            # Passes of their own run one after the other, and cannot be cut into parts.
            is_apart = bool(is_along and self.is_along and axes and not self.is_nested)
            return over in self.passes or is_apart or bool(self._matched_sizes(over))
        if axes == self.axes:
            return not self.passes
        if axes < self.axes:
            # A single row would be one block, and so leave one thread for the elementwise part.
            rest, example = self.axes - axes, self._costs.example
            is_alike = sorted(example(a.size) for a in rest) == sorted(
                example(a.size) for a in over
            )
            is_short = math.prod(example(a.size) for a in over) < LONG_COLUMN
            is_same = rest == set(over) and (is_along or is_short or self.device != CPU)
            return bool(axes) and not self.passes and (is_same or (is_along and is_alike))
        # Nesting saves an array if there are two loops around, and its rows must be dense.
        is_innermost = all(level <= axes for level in self._levels) and axes in self._levels
        return is_along and is_innermost and len(axes) > 1 and self.parallel == self.axes

    def _is_short_sum(self, node: Node, demands: Collection[Demand]) -> bool:
        if not isinstance(node.op, ops.Reduce) or self.device != CPU:
            return False
        [x] = node.inputs
        is_last = node.op.axes == (x.rank - 1,) and x.dtype.itemsize != 2
        is_once = all(demand.axes in self._levels for demand in demands)
        return is_last and is_once and bool(self._costs.short_size(x, x.size))

    def _can_check(self, node: Node, op: ops.Gather, demand: Demand) -> bool:
        """Whether a gather may fuse and still report a bad index.

        The loop must read all the indices, and none after an argument has changed.
        """
        sizes, root = node.inputs[1].shape, self.root
        pairs = zip(sizes, demand.index[op.axis :], strict=False)
        reads_all = all(size == 1 or _is_counter(index) for size, index in pairs)
        is_safe = not isinstance(root.node.op, ops.Update) or set(root.shape) <= {1}
        return self.device == CPU and is_real(node.output) and reads_all and is_safe


def _is_counter(index: Affine) -> bool:
    return len(index.steps) == 1 and index == Affine.along(index.steps[0][0])


def _is_along(node: Node) -> bool:
    """Whether a reduction takes the last axis that is not 1."""
    assert isinstance(node.op, ops.Reduce | ops.Composite)
    longer = [axis for axis, size in enumerate(node.inputs[0].shape) if size != 1]
    return not longer or longer[-1] in node.op.axes
