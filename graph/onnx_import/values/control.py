"""Branches and loops that hand on containers, which `builders/control.py` sees as their parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....errors import UnsupportedError
from ...builders import build, control
from ...contents import integers, reported_sizes
from ...ir import Graph, Value
from ...symbolic import DataDependent
from .containers import Container, Item, OptionalItem, as_optional, flag_of, noun_of, zeros
from .sequences import ListedSequence, PackedSequence, Patterns, TensorSequence, merged

#: Adds one trip. From the state it gives whether to go on, and the next state.
Trip = Callable[[Sequence[Item]], tuple[Value, Sequence[Item]]]


@dataclass(frozen=True)
class CarriedForm:
    """The kind of an item, which decides the tensors that carry it through a branch or loop.

    Without `patterns` it holds no tensor, in any call.
    """

    is_optional: bool = False
    #: None for an optional that never has an element.
    is_sequence: bool | None = None
    dtype: np.dtype | None = None
    patterns: Patterns = frozenset()

    @staticmethod
    def of(graph: Graph, item: Item | None) -> CarriedForm:
        match item:
            case None:
                return CarriedForm()
            case Value():
                return CarriedForm(False, False, item.dtype, merged([item.shape]))
            case OptionalItem():
                return replace(CarriedForm.of(graph, item.item), is_optional=True)
            case PackedSequence():
                dtype = item.elements.dtype if item.patterns else None
                return CarriedForm(False, True, dtype, item.patterns)
        raise UnsupportedError(f"{graph.location}: a branch or loop cannot hand on {item.noun}")

    def joined(self, graph: Graph, other: CarriedForm) -> CarriedForm:
        """Returns the form that items of both forms fit."""
        if self.is_tensor and other.is_tensor:
            return self
        kinds = {self.is_sequence, other.is_sequence} - {None}
        dtypes = {form.dtype for form in (self, other) if form.patterns}
        graph.require(int(len(kinds) < 2), "expected two sequences or two tensors, got one of each")
        graph.require(int(len(dtypes) < 2), "the dtypes of two sequences or optionals differ")
        return CarriedForm(
            self.is_optional or other.is_optional,
            next(iter(kinds), None),
            next(iter(dtypes), None),
            merged(self.patterns | other.patterns),
        )

    @property
    def is_tensor(self) -> bool:
        return not (self.is_optional or self.is_sequence)

    def parts(self, graph: Graph, item: Item | None) -> list[Value]:
        """Returns the tensors that carry an item of this form. None gives placeholders."""
        if self.is_sequence is None:
            return []
        if self.is_optional:
            assert item is not None
            optional, inner = as_optional(item), replace(self, is_optional=False)
            return [flag_of(graph, optional), *inner.parts(graph, optional.item)]
        if self.dtype is None:
            return []
        if self.is_sequence:
            packed = (
                item
                if isinstance(item, PackedSequence)
                else PackedSequence.empty(graph, self.dtype)
            )
            packed = packed.admitting(graph, self.dtype, self.patterns)
            fill = build.scalars(graph, [packed.used, packed.count], (2,))
            return [packed.elements, packed.table, fill]
        if isinstance(item, Value):
            return [item]
        shape = tuple(0 if size is None else size for size in next(iter(self.patterns)))
        return [zeros(graph, shape, self.dtype)]

    def assembled(self, graph: Graph, parts: Iterator[Value]) -> Item:
        if self.is_sequence is None:
            return OptionalItem(0, None)
        if self.is_optional:
            [present] = integers(graph, next(parts), "an optional's flag")
            return OptionalItem(present, replace(self, is_optional=False).assembled(graph, parts))
        if not self.is_sequence:
            return next(parts)
        if self.dtype is None:
            return ListedSequence()
        elements, table, fill = next(parts), next(parts), next(parts)
        used, count = reported_sizes(graph, fill)
        return PackedSequence(elements, used, table, count, self.patterns)


def branch(graph: Graph, condition: Value, *arms: Callable[[], Sequence[Item]]) -> list[Item]:
    """Adds the choice between two functions that add nodes, the first for a true `condition`."""
    bodies, results = [], []
    for arm in arms:
        with graph.region() as body:
            results.append(_packed(graph, arm()))
        bodies.append(body)
    if len(results[0]) != len(results[1]):
        raise UnsupportedError(f"{graph.location}: the branches give different numbers of results")
    forms = _joined(graph, _forms(graph, results[0]), results[1])
    for body, items in zip(bodies, results, strict=True):
        with graph.region(body):
            body.outputs = _parts(graph, forms, items)
    return _assembled(graph, forms, control.branch(graph, condition, *bodies))


class _WiderFormsError(Exception):
    """A trip has left a state that does not fit the forms that it began with."""

    def __init__(self, forms: list[CarriedForm]) -> None:
        self.forms = forms


def loop(
    graph: Graph,
    most: Value | None,
    start: Value,
    state: Sequence[Item],
    trip: Trip,
    index: DataDependent | None = None,
) -> list[Item]:
    """Adds a loop whose state may hold containers, and returns the last state.

    It builds the loop again for as long as a trip widens a form.
    """

    def trip_on_parts(
        forms: list[CarriedForm], parts: Sequence[Value]
    ) -> tuple[Value, list[Value]]:
        goes_on, results = trip(_assembled(graph, forms, parts))
        results = _packed(graph, results)
        if (wider := _joined(graph, forms, results)) != forms:
            raise _WiderFormsError(wider)
        return goes_on, _parts(graph, forms, results)

    state = _packed(graph, state)
    forms = _forms(graph, state)
    while True:
        try:
            parts, body = _parts(graph, forms, state), functools.partial(trip_on_parts, forms)
            return _assembled(graph, forms, control.loop(graph, most, start, parts, body, index))
        except _WiderFormsError as error:
            forms = error.forms


def loosened(graph: Graph, item: Item) -> Item:
    """Returns an item of the same form with unknown contents, for a trial of a loop's body."""
    [item] = _packed(graph, [item])
    form = CarriedForm.of(graph, item)
    return form.assembled(graph, (Value(x.dtype, x.shape) for x in form.parts(graph, item)))


def as_tensor(graph: Graph, item: Item, role: str) -> Value:
    if isinstance(item, Container):
        raise UnsupportedError(
            f"{graph.location}: expected a tensor as {role}, got {noun_of(item)}"
        )
    return item


def _packed(graph: Graph, items: Sequence[Item]) -> list[Item]:
    def packed(item: Item) -> Item:
        if isinstance(item, OptionalItem) and item.item is not None:
            return replace(item, item=packed(item.item))
        return item.packed(graph) if isinstance(item, TensorSequence) else item

    return list(map(packed, items))


def _forms(graph: Graph, items: Sequence[Item]) -> list[CarriedForm]:
    return [CarriedForm.of(graph, item) for item in items]


def _joined(graph: Graph, forms: Sequence[CarriedForm], items: Sequence[Item]) -> list[CarriedForm]:
    return [a.joined(graph, b) for a, b in zip(forms, _forms(graph, items), strict=True)]


def _parts(graph: Graph, forms: Sequence[CarriedForm], items: Sequence[Item]) -> list[Value]:
    return [x for form, item in zip(forms, items, strict=True) for x in form.parts(graph, item)]


def _assembled(graph: Graph, forms: Sequence[CarriedForm], parts: Sequence[Value]) -> list[Item]:
    rest = iter(parts)
    return [form.assembled(graph, rest) for form in forms]
