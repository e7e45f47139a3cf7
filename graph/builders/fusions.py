"""Makes one `Fused` op of some nodes, by following each result's elements back to the operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import ops
from ..formulas import Affine, Axis, Checked, Element, ElementStore, Formula, ScalarTerm
from ..ir import Graph, Node, Value
from ..shapes import TensorType
from ..symbolic import Shape
from .build import INT64
from .elements import Demand, Index, Recipe, Rules, constant_indices, counters


class Root(NamedTuple):
    """A node whose result a loop stores: all of it, or what an update or a scatter changes."""

    node: Node
    #: The size of a short last axis whose elements are written out, or 0.
    unrolled: int = 0

    @property
    def is_in_place(self) -> bool:
        return isinstance(self.node.op, ops.Update | ops.Scatter)

    @property
    def shape(self) -> Shape:
        """The sizes of the loops."""
        op, inputs = self.node.op, self.node.inputs
        if isinstance(op, ops.Scatter):
            return (*inputs[0].shape[: op.axis], *inputs[1].shape, *inputs[0].shape[op.axis + 1 :])
        return op.region.shape if isinstance(op, ops.Update) else self.node.output.shape

    def axes(self, rules: Rules) -> list[Axis | None]:
        return rules.new_axes(self.shape[: -1 if self.unrolled else None])

    def indices(self, rules: Rules) -> list[Index]:
        index = counters(self.axes(rules))
        if not self.unrolled:
            return [index]
        return [(*index, last) for last in constant_indices(self.unrolled, self.shape[-1])]

    def demands(self, rules: Rules, index: Index) -> list[Demand]:
        """Returns the element to store at `index`, and for a scatter also the position for it."""
        op, inputs = self.node.op, self.node.inputs
        stored = rules.broadcast(inputs[-1] if self.is_in_place else self.node.output, index)
        if not isinstance(op, ops.Scatter):
            return [stored]
        return [stored, Demand(inputs[1], index[op.axis : op.axis + inputs[1].rank])]


def primitives_of(graph: Graph, node: Node) -> list[Node]:
    """Returns the nodes that a softmax or a layer norm expands to, or any other node alone."""
    if not isinstance(node.op, ops.Composite):
        return [node]
    with graph.region(Graph(graph.shapes)) as body, graph.at(node.location):
        node.op.expand(graph, *node.inputs)
    return [*body.nodes[:-1], replace(body.nodes[-1], outputs=node.outputs)]


def fused(
    graph: Graph, nodes: Sequence[Node], roots: Sequence[Root] = (), rules: Rules | None = None
) -> tuple[ops.Fused | ops.Assign, list[Value]]:
    """Returns the op that computes `roots`, by default the last of `nodes`, and its operands.

    `nodes` are in their order of execution. Constants are operands too, so that they key no kernel.
    """
    roots, rules = roots or [Root(nodes[-1])], rules or Rules()
    first, inner = roots[0], nodes[: -1 if roots[0].is_in_place else None]
    wanted = {(root, i): root.demands(rules, i) for root in roots for i in root.indices(rules)}
    terms = _Terms(rules, [x for node in inner for x in primitives_of(graph, node)])
    terms.compute([demand for demands in wanted.values() for demand in demands])
    stores = tuple(
        _store(rules, root, roots.index(root), index, *map(terms.of, demands))
        for (root, index), demands in wanted.items()
    )
    is_plain = len(stores) == 1 and all(
        isinstance(node.op, ops.Elementwise | ops.Cast | ops.Expand) for node in inner
    )
    short = [node.inputs[0].shape[-1] for node in nodes if node in rules.short_sums]
    formula = Formula(
        tuple(filter(None, first.axes(rules))),
        stores,
        is_pointwise=is_plain and not isinstance(first.node.op, ops.Scatter),
        unrolled=(*short, *(root.shape[-1] for root in roots if root.unrolled)),
        checks_first=isinstance(first.node.op, ops.Scatter) and not is_fresh(first.node.inputs[0]),
    )
    names = tuple(node.op.name for node in nodes if not _is_nameless(node, first))
    types = tuple(TensorType(root.node.output.dtype, root.shape) for root in roots)
    op = ops.Fused(formula, names, types)
    if not isinstance(change := first.node.op, ops.Update | ops.Scatter):
        return op, list(terms.operands)
    return ops.Assign(change, op), [first.node.inputs[0], *terms.operands]


def identity(type_: TensorType) -> ops.Fused:
    """Returns the fusion that copies its one operand."""
    axes = Rules().new_axes(type_.shape)
    index = tuple(map(Affine.within, counters(axes), type_.shape))
    store = ElementStore(Element(type_.dtype, 0, index), Element(type_.dtype, 0, index))
    return ops.Fused(Formula(tuple(filter(None, axes)), (store,), is_pointwise=True), (), (type_,))


def is_fresh(value: Value) -> bool:
    """Whether `value` is a broadcast, so that an update of it starts from a new array."""
    return isinstance(value.op, ops.Expand)


def _is_nameless(node: Node, root: Root) -> bool:
    """Whether `node` only says where a loop reads or writes, and so is left out of its name."""
    return isinstance(node.op, ops.View) or (node is root.node and isinstance(node.op, ops.Update))


def _store(
    rules: Rules, root: Root, number: int, index: Index, term: ScalarTerm, *where: ScalarTerm
) -> ElementStore:
    sizes = (rules.same_sizes.get(size, size) for size in root.shape)
    place: tuple[Affine | Checked, ...] = tuple(map(Affine.within, index, sizes))
    op, node = root.node.op, root.node
    if not isinstance(op, ops.Scatter):
        return ElementStore(Element(term.dtype, number, place), term)
    position = Checked(INT64, node.inputs[0].shape[op.axis], node.location, operands=where)
    place = *place[: op.axis], position, *place[op.axis + node.inputs[1].rank :]
    return ElementStore(Element(term.dtype, number, place), term, op.function)


class _Terms:
    """The terms of the elements that a loop needs. What `nodes` do not give is an operand."""

    def __init__(self, rules: Rules, nodes: Sequence[Node]) -> None:
        self._rules, self._nodes = rules, nodes
        self._computed: dict[Demand, ScalarTerm] = {}
        self._read: dict[tuple[Value, Index, int | None], Element] = {}
        #: The position of each operand.
        self.operands: dict[Value, int] = {}

    def compute(self, demands: Sequence[Demand]) -> None:
        for demand, recipe in list(self._recipes(demands))[::-1]:
            self._computed[demand] = recipe.combine(*map(self.of, recipe.needs))

    def of(self, demand: Demand) -> ScalarTerm:
        if demand in self._computed:
            return self._computed[demand]
        value, index = demand.value, self._rules.exact(demand)
        if (key := (value, index, demand.looked_up)) not in self._read:
            position = self.operands.setdefault(value, len(self.operands))
            self._read[key] = Element(value.dtype, position, index)
        return self._read[key]

    def _recipes(self, demands: Sequence[Demand]) -> Iterator[tuple[Demand, Recipe]]:
        """Yields each needed element with its recipe, consumers before producers."""
        pending: defaultdict[Value, dict[Demand, None]] = defaultdict(dict)
        for demand in demands:
            pending[demand.value][demand] = None
        for node in reversed(self._nodes):
            for demand in reversed(pending[node.output]):
                yield demand, (recipe := self._rules.recipe(node, demand))
                for need in recipe.needs:
                    pending[need.value][need] = None
