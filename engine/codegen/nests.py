"""Orders and merges the loops of a formula, by the strides of the arrays that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ...graph import formulas, ops
from ...graph import symbolic as sym
from ...graph.formulas import Affine, Axes, Element, Formula, Position
from ...graph.shapes import Evaluator
from ...graph.symbolic import Int, Shape
from ..tasks.axes import StridedAxis, axes_of, lengthened, merged, traded
from ..tasks.buffers import BufferSlice

LOOP_OPS = (
    *(ops.Fused, ops.Assign, ops.Iota),
    *(ops.Elementwise, ops.Cast, ops.Reduce, ops.Softmax, ops.LayerNorm),
)
#: Lanes that lie this many elements apart are still worth a vector load and a shuffle.
NEAR_STEPS = 1, 2, 3, 4, -1
# One gather of single elements costs as much as this many dense loads save.
_LOOKUP_VOTES = 4

#: What moves by a stride on each trip of a loop: an element's address, or an index.
Form: TypeAlias = Element | Affine


class Access(NamedTuple):
    """Where an element lies, in bytes from the first of its array. For an index, its value."""

    offset: Int
    strides: Mapping[formulas.Axis, Int]
    #: The stride of the index that data give, if there is one.
    lookup: Int = 0


def access_of(element: Element, array: BufferSlice) -> Access:
    total = formulas.ZERO
    lookup: Int = 0
    for index, stride in zip(element.index, array.strides, strict=True):
        if isinstance(index, Affine):
            total = total.plus(index.scaled(stride))
        else:
            lookup = stride
    return Access(total.offset, dict(total.steps), lookup)


@dataclass(frozen=True)
class Nest:
    """Loops over `rows`, then `columns`, and inside them a *pass* for each set of other axes.

    Vectors lie along the last loop of each innermost pass if `along`, and otherwise along the
    columns. Each loop has a stride for each of `accesses`.
    """

    accesses: Mapping[Form, Access]
    rows: Sequence[StridedAxis]
    columns: StridedAxis
    passes: Mapping[Axes, Sequence[StridedAxis]]
    along: bool
    #: For the elements that are not dense: the stride that they are likely to have between lanes.
    likely_strides: Mapping[Form, int]
    #: Whether no result lies in the buffer of an operand.
    is_apart: bool = False

    @property
    def row_count(self) -> Int:
        return sym.product(axis.size for axis in self.rows)

    def trips(self, over: Axes) -> Int:
        return sym.product(axis.size for axis in self.passes[over])


def depth_of(formula: Formula) -> Int:
    """Returns the trips of the longest passes in one column, nested ones included."""
    inner = {x.axes.union(x.over).difference(formula.parallel) for x in formula.reductions}
    depth: Int = 1
    for axes in inner:
        depth = sym.maximum(depth, sym.product(axis.size for axis in axes))
    return depth


def nests_of(
    formula: Formula, arrays: Sequence[BufferSlice], example: Evaluator, lanes: int
) -> list[tuple[Nest, Int]]:
    """Returns the candidate nests, each with the condition under which Bind picks it.

    Sliding windows are dense both along and across, and the vectors should take the longer way.
    """
    planner = _Planner(formula, arrays, example)
    along = planner.nest()
    across = planner.nest(ties_go_along=False) if along.along else along
    if not along.along or across.along or not _has_windows(across):
        return [(along, 1)]
    depth = depth_of(formula)
    is_short = sym.every(sym.less(depth, 4 * lanes), sym.less(depth, across.columns.size))
    return [(nest, x) for nest, x in ((along, 1 - is_short), (across, is_short)) if x != 0]


def nest_of(
    formula: Formula,
    arrays: Sequence[BufferSlice],
    example: Evaluator,
    joins_late: bool = True,
    keeps_first: bool = False,
) -> Nest:
    """Plans the loop nest for `arrays`, which are the operands and then the results.

    With `joins_late`, Bind merges the loops that are contiguous at its sizes. With `keeps_first`,
    the formula's first axis is the outermost loop, and merges with no other.
    """
    return _Planner(formula, arrays, example).nest(joins_late, keeps_first=keeps_first)


def pointwise_nest(formula: Formula, shape: Shape, strides: Sequence[Shape]) -> Nest:
    """Returns a nest with a row for each index of `shape` but the last.

    `strides` are those of each operand and then the result.
    """
    [store] = formula.stores
    arrays = {x: strides[x.array] for x in formula.elements} | {store.target: strides[-1]}
    *rows, columns = axes_of(shape, list(arrays.values()))
    return Nest(dict.fromkeys(arrays, Access(0, {})), merged(rows), columns, {}, False, {})


def with_longer_columns(formula: Formula, nest: Nest, least: int) -> Nest:
    """Lets Bind swap the columns with the last axis of rows if they are fewer than `least`."""
    if nest.passes or not nest.rows or formula.choices or formula.scatters:
        return nest
    (*outer, down), across = nest.rows, nest.columns
    trades = sym.every(sym.less(across.size, least), sym.less(2 * across.size, down.size))
    down, across = traded(down, across, trades)
    return replace(nest, rows=[*outer, down], columns=across)


def _has_windows(nest: Nest) -> bool:
    return any(
        isinstance(form, Element) and across == along == form.dtype.itemsize
        for loops in filter(None, nest.passes.values())
        for form, across, along in zip(
            nest.accesses, nest.columns.strides, loops[-1].strides, strict=True
        )
    )


class _Planner:
    def __init__(self, formula: Formula, arrays: Sequence[BufferSlice], example: Evaluator) -> None:
        self._formula, self._example = formula, example
        results = arrays[-1 - max(store.target.array for store in formula.stores) :]
        operands = {x.buffer.root for x in arrays[: -len(results)]}
        self._is_apart = operands.isdisjoint(x.buffer.root for x in results)
        indices = [x.index for x in formula.terms if isinstance(x, Position)]
        indices += [choice.test for choice in formula.choices]
        self._accesses: dict[Form, Access] = {
            **{x: access_of(x, arrays[x.array]) for x in formula.elements},
            **{x: access_of(x, results[x.array]) for x, *_ in formula.stores},
            **{x: Access(x.offset, dict(x.steps)) for x in indices},
        }

    def nest(
        self, joins_late: bool = True, ties_go_along: bool = True, keeps_first: bool = False
    ) -> Nest:
        formula, parallel = self._formula, self._formula.parallel
        groups = [x.over for x in formula.reductions]
        groups += filter(None, [tuple(axis for axis in formula.axes if axis not in parallel)])
        first, parallel = self._loops(parallel[:keeps_first]), parallel[keeps_first:]
        inner = [axis for axes in groups for axis in axes]
        densest = self._in_order([*parallel, *inner] if ties_go_along else [*inner, *parallel])[-1:]
        along = any(axis in inner for axis in densest)
        passes = {frozenset(axes): self._loops(self._in_order(axes)) for axes in groups[::-1]}
        # The order of a scatter's writes is part of its result.
        kept = self._loops(parallel if formula.scatters or along else self._in_order(parallel))
        single = StridedAxis(1, (0,) * len(self._accesses))
        if along:
            rows, columns, lanes = first + kept, single, [x[-1] for x in passes.values() if x]
        else:
            is_late = joins_late and not (formula.choices or formula.unrolled)
            *rows, columns = first + (lengthened(kept) if is_late else kept) or [single]
            lanes = [columns]
        likely = {
            form: found
            for axis in lanes
            for form, stride in zip(self._accesses, axis.strides, strict=True)
            if (found := self._near_stride(form, stride))
        }
        return Nest(self._accesses, rows, columns, passes, along, likely, self._is_apart)

    def _loops(self, axes: Sequence[formulas.Axis]) -> list[StridedAxis]:
        accesses = self._accesses.values()
        return merged(
            StridedAxis(a.size, tuple(x.strides.get(a, 0) for x in accesses)) for a in axes
        )

    def _in_order(self, axes: Sequence[formulas.Axis]) -> list[formulas.Axis]:
        """Orders `axes` so that the densest one is last. Later ones win ties."""

        def votes(axis: formulas.Axis) -> float:
            found = ((x, access.strides.get(axis, 0)) for x, access in self._accesses.items())
            near = ((x, self._near_stride(x, stride)) for x, stride in found)
            dense = sum(x.dtype.itemsize / abs(n) for x, n in near if n and isinstance(x, Element))
            return dense - _LOOKUP_VOTES * sum(axis in i.axes for x in rows for i in x.operands)

        # Where data choose whole rows, to go across those would gather each lane apart.
        rows = [
            x
            for x, access in self._accesses.items()
            if isinstance(x, Element) and x.dtype.itemsize in map(access.strides.get, axes)
        ]

        last = max(axes[::-1], key=votes, default=None)
        return sorted(axes, key=lambda axis: axis == last)

    def _near_stride(self, form: Form, stride: Int) -> int:
        """Returns the likely value of `stride` if it is one of `NEAR_STEPS`, or else 0."""
        if not isinstance(form, Element):
            return 0
        width = form.dtype.itemsize
        if isinstance(stride, sym.Sym) and sym.bounds(stride)[1] == width:
            return width
        if isinstance(stride, sym.Sym) and not self._formula.unrolled:
            return 0
        likely = self._example(stride)
        return likely if likely / width in NEAR_STEPS else 0
