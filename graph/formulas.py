"""Formulas: what a fused loop computes, with each value a function of the loop's indices."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from . import symbolic as sym
from .symbolic import Int


class Axis(NamedTuple):
    """A loop of a formula. `number` tells the loops of one size apart."""

    size: Int
    number: int


Axes: TypeAlias = frozenset[Axis]


@dataclass(frozen=True)
class Affine:
    """An index: `offset`, plus each loop's counter times its step."""

    steps: tuple[tuple[Axis, Int], ...] = ()
    offset: Int = 0
    #: A size that the index is known to lie within. Any other size may turn out to be 1.
    extent: Int | None = None

    @staticmethod
    def along(axis: Axis) -> Affine:
        return Affine(((axis, 1),), 0, axis.size)

    @property
    def axes(self) -> Axes:
        return frozenset(axis for axis, _ in self.steps)

    @property
    def bounds(self) -> tuple[Int, Int]:
        """The index's least and greatest value, provided that no loop is empty."""
        low = high = self.offset
        for axis, step in self.steps:
            low += sym.minimum(step, 0) * (axis.size - 1)
            high += sym.maximum(step, 0) * (axis.size - 1)
        return low, high

    def scaled(self, factor: Int, shift: Int = 0, extent: Int | None = None) -> Affine:
        steps = tuple((axis, step * factor) for axis, step in self.steps) if factor != 0 else ()
        return Affine(steps, self.offset * factor + shift, extent)

    def plus(self, other: Affine, extent: Int | None = None) -> Affine:
        steps = dict(self.steps)
        for axis, step in other.steps:
            steps[axis] = steps.get(axis, 0) + step
        return Affine(tuple(steps.items()), self.offset + other.offset, extent)

    def within(self, size: Int) -> Affine:
        """Returns this index for an axis of `size` elements: always 0 if the size turns out 1."""
        if size != 1 and self.extent == size:
            return Affine(self.steps, self.offset)
        return self.scaled(sym.select(sym.equal(size, 1), 0, 1))


ZERO = Affine()


@dataclass(eq=False)
class ScalarTerm:
    """A scalar expression in a formula, with one value for each trip of the loops in `axes`."""

    dtype: np.dtype
    operands: tuple[ScalarTerm, ...] = field(default=(), kw_only=True)
    axes: Axes = field(default=frozenset(), kw_only=True)

    def __post_init__(self) -> None:
        self.axes = self.axes.union(*(x.axes for x in self.operands))


@dataclass(eq=False)
class Element(ScalarTerm):
    """An element of the fusion's operand number `array`, or as a store's target of its result."""

    array: int
    index: tuple[Affine | Checked, ...]

    def __post_init__(self) -> None:
        self.operands = tuple(x for x in self.index if isinstance(x, ScalarTerm))
        self.axes = frozenset().union(*(x.axes for x in self.index))


@dataclass(eq=False)
class Choice(ScalarTerm):
    """A read of `sides[0]` where `test` is negative, and else of `sides[1]`, never of both."""

    test: Affine
    sides: tuple[Element | Choice, Element | Choice]

    def __post_init__(self) -> None:
        self.axes = self.test.axes.union(*(x.axes for x in self.sides))


@dataclass(eq=False)
class Position(ScalarTerm):
    """The value of an affine index, as a number."""

    index: Affine

    def __post_init__(self) -> None:
        self.axes = self.index.axes


@dataclass(eq=False)
class Checked(ScalarTerm):
    """A bounds-checked index into `size` elements. A negative operand counts from the end."""

    size: Int
    location: str


@dataclass(eq=False)
class Apply(ScalarTerm):
    """An elementwise function of the operands, named as in `ops.FUNCTIONS`, or "cast"."""

    function: str


@dataclass(eq=False)
class Reduction(ScalarTerm):
    """The reduction of the operand by `function` over the loops `over`."""

    function: str
    over: tuple[Axis, ...]
    mean: bool = False

    def __post_init__(self) -> None:
        self.axes |= self.operands[0].axes.difference(self.over)

    @property
    def sum_dtype(self) -> np.dtype:
        """The dtype of the running total. A long sum would lose its small terms in float32."""
        is_long = self.dtype.kind == "f" and self.function in ("add", "multiply")
        return np.dtype(np.float64) if is_long else self.dtype


class ElementStore(NamedTuple):
    """Writes `term` to `target`, or combines the two by an elementwise `function`."""

    target: Element
    term: ScalarTerm
    function: str | None = None


@dataclass(frozen=True, eq=False)
class Formula:
    """A loop nest over `axes` that makes each of `stores` in every trip."""

    axes: tuple[Axis, ...]
    stores: tuple[ElementStore, ...]
    #: Whether it has one result, and reads each operand just as that broadcasts to the result.
    is_pointwise: bool = False
    #: The sizes of the short axes that have no loop, since their elements are written out.
    unrolled: tuple[Int, ...] = ()
    #: Whether all indices are checked before anything is stored.
    checks_first: bool = False

    @functools.cached_property
    def terms(self) -> list[ScalarTerm]:
        """Every term that is computed, after its operands."""
        return in_order(x for store in self.stores for x in (*store.target.operands, store.term))

    @functools.cached_property
    def reductions(self) -> list[Reduction]:
        return [term for term in self.terms if isinstance(term, Reduction)]

    @functools.cached_property
    def choices(self) -> list[Choice]:
        return list(dict.fromkeys(x for x in self._reads() if isinstance(x, Choice)))

    @functools.cached_property
    def elements(self) -> list[Element]:
        """The elements of operands that the formula may read."""
        return list(dict.fromkeys(x for x in self._reads() if isinstance(x, Element)))

    @property
    def indices(self) -> list[Affine]:
        """Every affine index in the formula."""
        places = (*self.elements, *(store.target for store in self.stores))
        found = [x for element in places for x in element.index if isinstance(x, Affine)]
        positions = (term.index for term in self.terms if isinstance(term, Position))
        return [*found, *positions, *(choice.test for choice in self.choices)]

    @property
    def can_fail(self) -> bool:
        return any(isinstance(term, Checked) for term in self.terms)

    @property
    def scatters(self) -> bool:
        return any(store.target.operands for store in self.stores)

    @property
    def parallel(self) -> tuple[Axis, ...]:
        """The loops whose trips share no reduction."""
        return tuple(axis for axis in self.axes if all(axis in x.axes for x in self.reductions))

    def _reads(self) -> Iterator[ScalarTerm]:
        pending = self.terms[::-1]
        while pending:
            yield (term := pending.pop())
            pending += term.sides if isinstance(term, Choice) else ()


def in_order(roots: Iterable[ScalarTerm], known: Container[ScalarTerm] = ()) -> list[ScalarTerm]:
    """Returns the terms needed to compute `roots` from those `known`, operands first."""
    ordered: dict[ScalarTerm, None] = {}
    pending = list(roots)[::-1]
    while pending:
        term = pending[-1]
        if term in ordered or term in known:
            pending.pop()
        elif missing := [x for x in term.operands if x not in ordered and x not in known]:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)
