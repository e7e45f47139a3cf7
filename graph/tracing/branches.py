"""Joins two traced sides of a branch into one node."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import NamedTuple

from .. import ops
from ..builders import build, control
from ..builders.control import TRUE
from ..ir import Graph, Value, constant
from ..symbolic import Sym, Symbol
from .kinds import Taken, TensorKind
from .operands import as_target
from .promotion import cast, converted
from .recorder import TraceScope, graph, recorder, users_line
from .snapshot import Snapshot
from .storage import Order, Overlap, Step, Storage
from .tensor import Tensor


class Side:
    """The graph and the scope of one side of a branch, which can be entered again to add nodes."""

    def __init__(self, snapshot: Snapshot) -> None:
        with graph().region() as self.body:
            self.scope = TraceScope(snapshot)
        self._first_symbol = Symbol(0, 0).serial

    @contextmanager
    def entered(self) -> Iterator[None]:
        with graph().region(self.body), recorder().scope(self.scope):
            yield

    def take(self, item: object) -> Taken:
        """Returns a stand-in with the contents that it has at the end of this side."""
        with self.entered():
            return Taken.of(as_target(item))

    def blank(self, like: Taken) -> Taken:
        with self.entered():
            return Taken.of(like.blank())

    def outlives(self, views: tuple[Step, ...]) -> bool:
        """Whether the steps of a view use only sizes that are still defined after the branch."""
        if not all(isinstance(step, ops.View) for step in views):
            return False
        numbers = (n for step in views for f in fields(step) for n in getattr(step, f.name))
        latest = (number.latest for number in numbers if isinstance(number, Sym))
        return all(symbol is None or symbol.serial < self._first_symbol for symbol in latest)


class Pair(NamedTuple):
    """One result of a branch, as each side gives it.

    If `kind` is None the two do not agree, and the node's own check reports that.
    """

    first: Taken
    second: Taken
    kind: TensorKind | None

    def side(self, number: int) -> Taken:
        return self.second if number else self.first


class _Alias(NamedTuple):
    """Says that a result is `views` of an older `whole`, if `side` ran and `flag` is true."""

    result: int
    side: int
    flag: Value
    whole: Storage
    views: tuple[Step, ...] | None


def join(
    name: str, condition: Value, sides: Sequence[Side], pairs: Sequence[Pair], shares: bool
) -> list[Tensor]:
    """Adds the node of a branch, and returns the stand-ins for its results.

    With `shares`, a result that is an older array keeps sharing its memory, as in Python.
    """
    aliases = list(_aliases(sides, pairs)) if shares else []
    shared = list(_shared_fresh(sides, pairs)) if shares else []
    flagged = [alias for alias in aliases if alias.flag is not TRUE]
    written = list(sides[0].scope.written | sides[1].scope.written)
    for number, side in enumerate(sides):
        with side.entered():
            side.body.outputs = [_as_kind(pair.side(number), pair.kind) for pair in pairs]
            side.body.outputs += [a.flag if a.side == number else constant(False) for a in flagged]
            side.body.outputs += [storage.value for storage in written]
    with recorder().call(name):
        values = iter(_chosen(condition, sides[0].body, sides[1].body))
        results = [_result(pair, next(values)) for pair in pairs]
        flags = {id(alias): next(values) for alias in flagged}
        for storage in written:
            storage.replace(next(values))
        taken = condition, build.apply(graph(), "logical_not", condition)
    reason = (
        f"{users_line()}: a branch decides which array a variable is, and one of them is written "
        "afterwards; assign a .copy() in the branch"
    )
    for alias in aliases:
        flag = flags.get(id(alias), taken[alias.side])
        Overlap(flag, results[alias.result].storage, alias.whole, alias.views, reason)
    for a, b, number in shared:
        is_same = pairs[a].side(number).tensor is pairs[b].side(number).tensor
        views = () if is_same else None
        Overlap(taken[number], results[b].storage, results[a].storage, views, reason)
    return results


def _as_kind(taken: Taken, kind: TensorKind | None) -> Value:
    if kind is None:
        return taken.value
    is_number = taken.tensor.is_number
    return converted(taken.tensor, kind.dtype) if is_number else cast(taken.value, kind.dtype)


def _chosen(condition: Value, first: Graph, second: Graph) -> Sequence[Value]:
    """Adds the choice between the outputs of two graphs, and returns its results.

    A few scalars are selected with `where`, which is cheaper than a branch and keeps them usable as
    sizes.
    """
    pairs = list(zip(first.outputs, second.outputs, strict=True))
    are_scalars = all(a.type == b.type and not a.rank and a.dtype.kind != "c" for a, b in pairs)
    if not (are_scalars and control.is_light(first) and control.is_light(second)):
        return control.branch(graph(), condition, first, second)
    graph().nodes += first.nodes + second.nodes
    return [build.apply(graph(), "where", condition, a, b) for a, b in pairs]


def _result(pair: Pair, value: Value) -> Tensor:
    tensor = (pair.kind or TensorKind.of(pair.first.tensor)).tensor(value)
    tensor.storage.order = Order.CHOSEN
    tensor.storage.operands = pair.first.tensor.elements, pair.second.tensor.elements
    return tensor


def _arrays(pairs: Sequence[Pair], number: int) -> Iterator[tuple[int, Tensor]]:
    tensors = (pair.side(number).tensor for pair in pairs)
    return ((result, tensor) for result, tensor in enumerate(tensors) if not tensor.is_scalar)


def _aliases(sides: Sequence[Side], pairs: Sequence[Pair]) -> Iterator[_Alias]:
    for number, side in enumerate(sides):
        for result, tensor in _arrays(pairs, number):
            with side.entered():
                found = list(_older(side, *tensor.elements, TRUE, []))
            yield from (_Alias(result, number, *item) for item in found)


def _older(
    side: Side, storage: Storage, views: tuple[Step, ...] | None, flag: Value, path: list[Storage]
) -> Iterator[tuple[Value, Storage, tuple[Step, ...] | None]]:
    """Yields the older storages that a view may belong to, each with its flag and steps."""
    if storage.scope is not side.scope:
        yield flag, storage, views if views is not None and side.outlives(views) else None
        return
    for overlap in storage.overlaps:
        is_part = overlap.part is storage
        other = overlap.whole if is_part else overlap.part
        if other.is_visible and other not in path:
            is_exact = is_part and views == () and overlap.views is not None
            both = build.apply(graph(), "logical_and", flag, overlap.flag)
            further = overlap.views if is_exact else None
            yield from _older(side, other, further, both, [*path, storage])


def _shared_fresh(sides: Sequence[Side], pairs: Sequence[Pair]) -> Iterator[tuple[int, int, int]]:
    """Yields each two results that may share an array made in a side, and that side's number."""
    for number, side in enumerate(sides):
        with side.entered():
            fresh = {
                result: {s for s in tensor.storage.aliases() if s.scope is side.scope}
                for result, tensor in _arrays(pairs, number)
            }
        for a, b in itertools.combinations(fresh, 2):
            if fresh[a] & fresh[b]:
                yield a, b, number
