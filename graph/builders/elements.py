"""The fusion rule of each op: how one element of its result follows from its operands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from .. import ops
from .. import symbolic as sym
from ..formulas import (
    ZERO,
    Affine,
    Apply,
    Axes,
    Axis,
    Checked,
    Choice,
    Position,
    Reduction,
    ScalarTerm,
)
from ..ir import Node, Value
from ..layout import Layout
from ..ops.elementwise import BOOL
from ..symbolic import Int, Shape
from .build import INT64
from .rewriting import joined_axes

Index: TypeAlias = tuple[Affine, ...]

_MOST_STACKED = 4


class Demand(NamedTuple):
    """An element of `value` that a loop needs."""

    value: Value
    index: Index  # type: ignore[assignment]
    #: Whether it must lie in memory, as a side of a choice must.
    by_address: bool = False
    #: The axis on which data give the index, if any. The whole value must then be stored.
    looked_up: int | None = None

    @property
    def axes(self) -> Axes:
        return frozenset().union(*(x.axes for x in self.index))


class Recipe(NamedTuple):
    """How to compute one element: `combine` makes its term from the terms of `needs`."""

    needs: Sequence[Demand]
    combine: Callable[..., Any] = lambda term: term


@dataclass
class Rules:
    #: For each size that a guard has made equal to others, the one that stands for them all.
    same_sizes: Mapping[Int, Int] = field(default_factory=dict)
    #: The reductions over a short last axis that are written out, with that axis's size.
    short_sums: dict[Node, int] = field(default_factory=dict)

    def shape(self, value: Value) -> Shape:
        return tuple(self.same_sizes.get(size, size) for size in value.shape)

    def new_axes(self, shape: Shape, taken: Collection[Axis] = ()) -> list[Axis | None]:
        """Returns a loop for each size, or None for a 1.

        Equal sizes reuse a loop where they can.
        """
        axes: list[Axis | None] = []
        for size in (self.same_sizes.get(size, size) for size in shape):
            candidates = (Axis(size, number) for number in itertools.count())
            free = (axis for axis in candidates if axis not in taken and axis not in axes)
            axes.append(None if size == 1 else next(free))
        return axes

    def reduced_axes(self, node: Node, demand: Demand) -> list[Axis | None]:
        assert isinstance(node.op, ops.Reduce | ops.Composite)
        return self.new_axes(tuple(node.inputs[0].shape[a] for a in node.op.axes), demand.axes)

    def broadcast(self, value: Value, index: Index, by_address: bool = False) -> Demand:
        """Returns the demand for the element of `value` that broadcasting puts at `index`."""
        pairs = zip(value.shape, index[len(index) - value.rank :], strict=True)
        return Demand(value, tuple(ZERO if size == 1 else x for size, x in pairs), by_address)

    def exact(self, demand: Demand) -> Index:
        """Returns the demand's index, made 0 on each axis that turns out to have one element."""
        return tuple(map(Affine.within, demand.index, self.shape(demand.value)))

    def recipe(self, node: Node, demand: Demand) -> Recipe:
        op, dtype = node.op, node.output.dtype
        match op:
            case ops.Elementwise(absorbs=True):
                needs = [self.broadcast(x, demand.index) for x in node.inputs]
                return Recipe(needs, _absorbing_product)
            case ops.Elementwise() | ops.Cast():
                needs = [self.broadcast(x, demand.index) for x in node.inputs]
                return Recipe(needs, lambda *terms: Apply(dtype, op.name, operands=terms))
            case ops.Iota():
                return Recipe([], lambda: Position(dtype, *self.exact(demand)))
            case ops.View():
                [x] = node.inputs
                return Recipe([Demand(x, self._before_view(op, x, demand), demand.by_address)])
            case ops.Reduce():
                return self._reduction(node, op, demand)
            case ops.Gather():
                return self._gather(node, op, demand)
            case ops.Concat():
                return self._concatenation(node, op, demand)
        assert isinstance(op, ops.Update)
        return self._padding(node, op, demand)

    def _before_view(self, op: ops.View, x: Value, demand: Demand) -> Index:
        index, shape, result = demand.index, self.shape(x), self.shape(demand.value)
        if isinstance(op, ops.Transpose):
            return tuple(index[axis] for axis in op.inverse.order)
        if isinstance(op, ops.Expand):
            return self.broadcast(x, index).index
        if isinstance(op, ops.Slice):
            ranges = zip(op.starts, op.steps, result, shape, index, strict=True)
            return tuple(
                i if (start, step, count) == (0, 1, size) else _moved(i, count, step, start, size)
                for start, step, count, size, i in ranges
            )
        longer = [(i, size) for i, size in zip(index, result, strict=True) if size != 1]
        parts = (longer[group.start : group.stop] for group in split_axes(x.shape, op))
        return tuple(ZERO if size == 1 else _flat(next(parts), size) for size in shape)

    def _reduction(self, node: Node, op: ops.Reduce, demand: Demand) -> Recipe:
        [x], dtype = node.inputs, node.output.dtype
        if count := self.short_sums.get(node):

            def combine(*terms: ScalarTerm) -> ScalarTerm:
                total = functools.reduce(lambda *ab: Apply(dtype, op.function, operands=ab), terms)
                divisor = Apply(dtype, "cast", operands=(Position(INT64, Affine((), count)),))
                return Apply(dtype, "divide", operands=(total, divisor)) if op.mean else total

            lasts = constant_indices(count, self.shape(x)[-1])
            return Recipe([Demand(x, (*demand.index[:-1], last)) for last in lasts], combine)
        axes = self.reduced_axes(node, demand)
        index = dict(enumerate(demand.index)) | dict(zip(op.axes, counters(axes), strict=True))
        made = functools.partial(Reduction, dtype, op.function, tuple(filter(None, axes)), op.mean)
        need = Demand(x, tuple(index.values()))
        return Recipe([need], lambda term: made(operands=(term,), axes=demand.axes))

    def _gather(self, node: Node, op: ops.Gather, demand: Demand) -> Recipe:
        (data, indices), first = node.inputs, op.axis
        before, after = demand.index[:first], demand.index[first + indices.rank :]
        needs = [Demand(indices, demand.index[first : first + indices.rank])]

        def checked(index: ScalarTerm) -> Checked:
            return Checked(INT64, data.shape[first], node.location, operands=(index,))

        if isinstance(data.op, ops.Iota):
            return Recipe(needs, checked)

        def combine(index: ScalarTerm, row: Any) -> ScalarTerm:
            return replace(row, index=(*row.index[:first], checked(index), *row.index[first + 1 :]))

        return Recipe([*needs, Demand(data, (*before, ZERO, *after), True, first)], combine)

    def _concatenation(self, node: Node, op: ops.Concat, demand: Demand) -> Recipe:
        index, axis, needs, tests = demand.index, op.axis, [], []
        rest = self.exact(demand)[axis]
        if is_stack(node) and not rest.steps and isinstance(rest.offset, int):
            # The side of a choice that is not taken may lie outside.
            part = node.inputs[min(max(rest.offset, 0), len(node.inputs) - 1)]
            return Recipe([self.broadcast(part, index, demand.by_address)])
        for part in node.inputs:
            own = replace(rest, extent=self.shape(part)[axis])
            needs.append(Demand(part, (*index[:axis], own, *index[axis + 1 :]), True))
            tests.append(rest := rest.scaled(1, -part.shape[axis]))

        def combine(*sides: Any) -> ScalarTerm:
            chosen = sides[-1]
            for test, side in zip(tests[-2::-1], sides[-2::-1], strict=True):
                chosen = _choice(test, side, chosen)
            return chosen

        return Recipe(needs, combine)

    def _padding(self, node: Node, op: ops.Update, demand: Demand) -> Recipe:
        """Returns the recipe for an update of a region whose steps are 1, such as a pad."""
        (whole, part), region, inner, limits = node.inputs, op.region, [], []
        ranges = zip(region.starts, region.shape, whole.shape, self.exact(demand), strict=True)
        for given, (start, count, size, i) in zip(demand.index, ranges, strict=True):
            is_whole = (start, count) == (0, size)
            inner.append(given if is_whole else i.scaled(1, -start, count))
            limits += [] if is_whole else [(i.scaled(1, -start), i.scaled(1, -start - count))]

        def combine(outside: Any, inside: Any) -> ScalarTerm:
            for first, last in limits:
                inside = _choice(first, outside, _choice(last, inside, outside))
            return inside

        needs = Demand(whole, demand.index, True), self.broadcast(part, tuple(inner), True)
        return Recipe(needs, combine)


def _absorbing_product(a: ScalarTerm, b: ScalarTerm) -> ScalarTerm:
    """Returns `a * b`, which is zero if either factor is, even beside infinity or NaN."""
    product = Apply(a.dtype, "multiply", operands=(a, b))
    for x in a, b:
        product = Apply(a.dtype, "where", operands=(Apply(BOOL, "cast", operands=(x,)), product, x))
    return product


def is_stack(node: Node) -> bool:
    """Whether `node` stacks a few arrays on a new last axis, as for complex numbers' parts."""
    is_last = isinstance(node.op, ops.Concat) and node.op.axis == node.output.rank - 1
    return (
        is_last
        and 1 < len(node.inputs) <= _MOST_STACKED
        and all(x.shape[-1] == 1 for x in node.inputs)
    )


def counters(axes: Sequence[Axis | None]) -> Index:
    return tuple(Affine.along(axis) if axis else ZERO for axis in axes)


def constant_indices(count: int, size: Int) -> list[Affine]:
    """Returns each index of an axis whose `size` is known to be `count`."""
    return [ZERO, *(Affine((), number, size) for number in range(1, count))]


def split_axes(source: Shape, op: ops.View) -> list[range]:
    """Returns the axes into which a reshape splits each axis of `source`, skipping sizes of 1.

    The list is empty if the reshape also joins axes.
    """
    assert isinstance(op, ops.Reshape)
    before, after = (tuple(size for size in shape if size != 1) for shape in (source, op.shape))
    return [range(1)] if len(before) == len(after) == 1 else joined_axes(after, before)


def is_affine(node: Node) -> bool:
    """Whether `node` is a view whose operand's index is an affine function of its own."""
    if not isinstance(node.op, ops.Reshape):
        return isinstance(node.op, ops.Transpose | ops.Expand | ops.Slice)
    return node.inputs[0].size == 1 or bool(split_axes(node.inputs[0].shape, node.op))


def _moved(index: Affine, count: Int, step: Int, start: Int, size: Int) -> Affine:
    moved = index.within(count).scaled(step, start, size)
    return moved if moved.steps or moved.offset != 0 else ZERO


def _flat(parts: Sequence[tuple[Affine, Int]], size: Int) -> Affine:
    """Returns the index into an axis of `size` elements, from indices into its split axes."""
    if len(parts) == 1:
        return parts[0][0]
    flat, strides = ZERO, Layout.dense(tuple(count for _, count in parts)).strides
    for (index, count), stride in zip(parts, strides, strict=True):
        flat = flat.plus(index.within(count).scaled(stride), size)
    return flat


def _choice(test: Affine, first: Any, second: Any) -> Any:
    low, high = test.bounds
    if sym.less(high, 0) == 1 or first is second:
        return first
    return second if sym.less(low, 0) == 0 else Choice(first.dtype, test, (first, second))
