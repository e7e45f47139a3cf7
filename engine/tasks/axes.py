"""Shortens loop nests, so that one kernel serves many ranks and inner loops are long."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...graph import symbolic as sym
from ...graph.symbolic import Int, Shape, Sym


class StridedAxis(NamedTuple):
    """One loop of a nest: its size, and each operand's stride along it."""

    size: Int
    strides: Shape

    def continues(self, inner: StridedAxis) -> Int:
        """Returns the condition that this loop and `inner` walk memory like a single one."""
        pairs = zip(self.strides, inner.strides, strict=True)
        return sym.every(*(sym.equal(outer, stride * inner.size) for outer, stride in pairs))


def axes_of(shape: Shape, strides: Sequence[Shape]) -> list[StridedAxis]:
    return [StridedAxis(size, tuple(s[axis] for s in strides)) for axis, size in enumerate(shape)]


def merged(axes: Iterable[StridedAxis]) -> list[StridedAxis]:
    """Drops axes of size 1, and merges the neighbours that are contiguous at every size."""
    result: list[StridedAxis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1].continues(axis) == 1:
            result[-1] = StridedAxis(result[-1].size * axis.size, axis.strides)
        else:
            result.append(axis)
    return result


def lengthened(axes: Sequence[StridedAxis]) -> list[StridedAxis]:
    """Lets Bind merge outer axes into the last where the sizes allow. Their number stays.

    A stride that is a plain number stays so, since kernels are specialised on those.
    """
    if len(axes) < 2:
        return list(axes)
    *outer, inner = axes
    joining: Int = 1
    for position in reversed(range(len(outer))):
        axis, is_single = outer[position], sym.equal(inner.size, 1)
        pairs = zip(axis.strides, inner.strides, strict=True)
        free = [sym.select(is_single, o, s) if isinstance(s, Sym) else s for o, s in pairs]
        candidate = StridedAxis(inner.size, tuple(free))
        joins = sym.every(joining, axis.continues(candidate))
        joining = sym.either(joins, sym.every(joining, sym.equal(axis.size, 1)))
        strides = (sym.select(joins, *pair) for pair in zip(free, inner.strides, strict=True))
        inner = StridedAxis(sym.select(joins, axis.size * inner.size, inner.size), tuple(strides))
        outer[position] = StridedAxis(sym.select(joins, 1, axis.size), axis.strides)
    return [*outer, inner]


def traded(
    outer: StridedAxis, inner: StridedAxis, condition: Int
) -> tuple[StridedAxis, StridedAxis]:
    """Returns `outer` and `inner`, swapped where Bind finds that `condition` holds."""

    def chosen(own: StridedAxis, other: StridedAxis) -> StridedAxis:
        pairs = zip((other.size, *other.strides), (own.size, *own.strides), strict=True)
        size, *strides = (sym.select(condition, *pair) for pair in pairs)
        return StridedAxis(size, tuple(strides))

    return chosen(outer, inner), chosen(inner, outer)
