"""Accumulates cotangents. That of a view or a gather is added in place, where it was read."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import behind_views
from ..ir import Node, Op, Value, constant
from ..symbolic import Shape
from ..tracing.recorder import graph
from ..tracing.storage import read_through, write_through
from .rules import plus, reshaped, scatter_add, zeros

#: The views that show no element twice.
PlainView = ops.Slice | ops.Reshape | ops.Transpose | ops.Bitcast


def is_part(region: ops.Slice, whole: Shape) -> bool:
    """Whether a region is likely to be so small that a pass over the whole array would matter."""
    example = graph().shapes.example
    is_moving = sym.is_data_dependent(*region.starts, *set(region.shape) - set(whole))
    return is_moving or 2 * example(sym.product(region.shape)) <= example(sym.product(whole))


def inverted(view: Op, source: Value, value: Value) -> Value:
    """Undoes `view` on `value`, which gets the shape of `source`. `view` must show all of it."""
    if isinstance(view, ops.Reshape):
        return reshaped(value, source.shape)
    return graph().add(
        view.inverse if isinstance(view, ops.Transpose) else ops.Bitcast(source.dtype), value
    )


class _Place(NamedTuple):
    """Some elements of a value: those that `views` show, or of these the ones at `indices`."""

    views: tuple[Any, ...] = ()
    axis: int = 0
    indices: Value | None = None

    @property
    def region(self) -> ops.Slice | None:
        is_region = len(self.views) == 1 and isinstance(self.views[0], ops.Slice)
        return self.views[0] if is_region and self.indices is None else None


@dataclass
class _Sum:
    whole: Value | None = None
    #: A region in which `whole` counts as zero.
    hole: ops.Slice | None = None
    parts: dict[_Place, Value] = field(default_factory=dict)

    def detach_parts(self) -> None:
        """Copies the parts that are views of `whole`, which is about to change."""
        copied = functools.cache(functools.partial(graph().add, ops.Copy()))
        for place, part in self.parts.items():
            if behind_views(part) is self.whole and not self._is_in_place(place, part):
                self.parts[place] = copied(part)

    def _is_in_place(self, place: _Place, part: Value) -> bool:
        return place.region == self.hole == part.op and part.operands == (self.whole,)

    def fill_hole(self) -> None:
        """Fills the hole with the part that lies just there, as after `a[i] += b`, or zeros."""
        if self.whole is None or (hole := self.hole) is None:
            return
        new = self.parts.pop(place := _Place((hole,)), constant(0, self.whole.dtype))
        if not self._is_in_place(place, new):
            self.whole = graph().add(ops.Update(hole), self.whole, new)
        self.hole = None


class Cotangents:
    """The cotangent of each value, summed over the readers visited so far."""

    def __init__(self) -> None:
        self._sums: defaultdict[Value, _Sum] = defaultdict(_Sum)

    def add(self, value: Value, cotangent: Value, place: _Place = _Place()) -> None:  # noqa: B008
        found = self._sums[value]
        if place == _Place():
            found.fill_hole()
            found.whole = plus(found.whole, cotangent)
        else:
            found.parts[place] = plus(found.parts.get(place), cotangent)

    def add_gathered(self, value: Value, cotangent: Value, axis: int, indices: Value) -> None:
        self.add(value, cotangent, _Place((), axis, indices))

    def add_outside(self, value: Value, cotangent: Value, region: ops.Slice) -> None:
        """Adds `cotangent` to that of `value`, everywhere but in `region`."""
        found = _Sum(cotangent, region)
        if (earlier := self._sums[value]).whole is None:
            earlier.whole, earlier.hole = cotangent, region
        else:
            found.fill_hole()
            self.add(value, found.whole or cotangent)

    def pass_through(self, node: Node) -> None:
        """Moves the cotangent of a view's result to the view's operand."""
        [source], found = node.inputs, self._sums.pop(node.output, _Sum())
        found.fill_hole()
        for place, part in [(_Place(), found.whole), *found.parts.items()]:
            if part is not None:
                self.add(source, *_behind(node, place, part))

    def take(self, value: Value) -> Value | None:
        """Removes and returns the cotangent of `value`. None stands for zeros."""
        found = self._sums.pop(value, _Sum())
        found.detach_parts()
        found.fill_hole()
        total, parts = found.whole, found.parts
        # The shifted reads of a stencil become one pass, which gathers them.
        uses = Counter(map(behind_views, parts.values()))
        for place, part in list(parts.items()):
            region, is_shared = place.region, uses[behind_views(part)] > 1
            is_wide = region and set(region.steps) == {1} and not is_part(region, value.shape)
            if region and is_wide and (is_shared or found.whole is None):
                total = plus(total, graph().add(ops.Update(region), zeros(value), parts.pop(place)))
        for place, part in parts.items():
            total = _added(total or zeros(value), place, part)
        return total


def _added(total: Value, place: _Place, part: Value) -> Value:
    versions = read_through(place.views, total)
    if place.indices is None:
        return write_through(place.views, versions, plus(versions[-1], part))
    new = scatter_add(versions[-1], place.axis, place.indices, part)
    return write_through(place.views, versions, new)


def _behind(node: Node, place: _Place, part: Value) -> tuple[Value, _Place]:
    """Maps a part of a view's cotangent to its operand's. A chain of views gives one region."""
    view, [source], inner = node.op, node.inputs, place.region
    if view == build.region(source.shape, {}):
        return part, place
    if place == _Place() and not isinstance(view, ops.Slice):
        return inverted(view, source, part), place
    if inner and isinstance(view, ops.Slice):
        starts = (
            a + b * step for a, b, step in zip(view.starts, inner.starts, view.steps, strict=True)
        )
        steps = (a * b for a, b in zip(view.steps, inner.steps, strict=True))
        return part, _Place((ops.Slice(tuple(starts), tuple(steps), inner.shape),))
    if inner and isinstance(view, ops.Transpose):
        moved = ops.Slice(*map(view.inverse.permute, (inner.starts, inner.steps, inner.shape)))
        return inverted(view, source, part), _Place((moved,))
    if inner and isinstance(view, ops.Reshape):
        old, new = ([a for a, n in enumerate(x) if n != 1] for x in (source.shape, view.shape))
        keeps_axes = [source.shape[a] for a in old] == [view.shape[a] for a in new]
        if keeps_axes and all(n == 1 for a, n in enumerate(inner.shape) if a not in new):
            ranges = ((inner.starts[a], inner.steps[a], inner.shape[a]) for a in new)
            region = build.region(source.shape, dict(zip(old, ranges, strict=True)))
            return reshaped(part, region.shape), _Place((region,))
    return part, place._replace(views=(view, *place.views))
