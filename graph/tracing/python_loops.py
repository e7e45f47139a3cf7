"""The graph loop of a `for` or `while`, whose arrays share memory just as they do in Python."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from ...errors import TraceError
from .. import ops
from ..builders import build
from ..ir import Value, constant
from .kinds import Taken, TensorKind, common_kind
from .loops import LearnedError, TracedLoop, is_turn
from .recorder import graph, recorder, users_line
from .storage import Overlap, Storage
from .tensor import Tensor, size_number

# The tokens that one trip has for its new arrays, far more than it can make.
_MOST_ARRAYS = 1 << 16


class FirstTripDiffersError(TraceError):
    """The state that the loop starts with is unlike what its trips hand on."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{users_line()}: {problem}")


class _Flows:
    """The storages that each array of a loop's state may share memory with, by its position."""

    def __init__(
        self, firsts: dict[int, Tensor], given: list[Tensor], leaves: list[Tensor]
    ) -> None:
        scope, positions = recorder().scopes[-1], {given[i].storage: i for i in firsts}
        nexts = {i: leaves[i].storage.aliases() for i in firsts}
        sources = {i: {positions[s] for s in nexts[i] if s in positions} for i in firsts}
        #: By position: the storages that it starts as, and the outer ones that the body may put
        #: there.
        self.first = {i: tensor.storage.aliases() for i, tensor in firsts.items()}
        self.outer = {i: {s for s in nexts[i] if s.scope is not scope} for i in firsts}
        #: By position: those whose initial arrays it may hold after a trip.
        self.origins = {i: set(sources[i]) for i in firsts}
        pairs = list(itertools.permutations(firsts, 2))
        #: The pairs that may be the same memory at one time.
        self.shared = {(a, b) for a, b in pairs if self.first[a] & self.first[b]}
        self.shared_later = {(a, b) for a, b in pairs if nexts[a] & nexts[b]}
        for _ in firsts:
            for a in firsts:
                self.outer[a] = self.outer[a].union(*(self.outer[b] for b in sources[a]))
                self.origins[a] = self.origins[a].union(*(self.origins[b] for b in sources[a]))
            self.shared |= self.shared_later
            self.shared_later |= {
                (a, b)
                for a, b in pairs
                if not self.shared.isdisjoint(itertools.product(sources[a], sources[b]))
            }

    def later(self, position: int) -> set[Storage]:
        """Returns the older storages that the array at `position` may be after a
        trip.
        """
        return self.outer[position].union(*(self.first[i] for i in self.origins[position]))


class PythonLoop(TracedLoop):
    """The graph loop of a `for` or `while` statement.

    If the run decides which array a variable ends as, the loop carries an integer token for each.
    Equal tokens name the same array. An odd one stands for a view of the even one below it.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tracked: list[int] = []
        self._numbers: dict[Storage, int] = {}

    def _older_token(self, storage: Storage) -> int:
        return -2 * (1 + self._numbers.setdefault(storage, len(self._numbers)))

    def _extra_state(self) -> list[Value]:
        firsts = (self._leaves[position].elements for position in self._tracked)
        return [constant(self._older_token(x) + bool(views), np.int64) for x, views in firsts]

    def _next_extra(
        self, given: list[Tensor], leaves: list[Tensor], extra: list[Value]
    ) -> list[Value]:
        scope, apply = recorder().scopes[-1], functools.partial(build.apply, graph())
        tokens = {given[i].storage: x for i, x in zip(self._tracked, extra, strict=True)}

        def token(storage: Storage, is_view: bool) -> Value:
            if storage not in tokens and storage.scope is not scope:
                tokens[storage] = constant(self._older_token(storage), np.int64)
            elif storage not in tokens:
                assert self._index is not None
                found = size_number(2 * (self._index * _MOST_ARRAYS + len(tokens))).value
                tokens[storage] = found
                for x in storage.overlaps:
                    if x.part is storage and x.whole.is_visible:
                        found = apply("where", x.flag, token(x.whole, x.views != ()), found)
                tokens[storage] = found
            return apply("bitwise_or", tokens[storage], 1) if is_view else tokens[storage]

        return [token(leaves[i].storage, bool(leaves[i].elements.views)) for i in self._tracked]

    def _has_index(self) -> bool:
        return True

    def _counts_trips(self) -> bool:
        return bool(self._updated or self._handed)

    def _widened(self, position: int, before: Tensor, after: Tensor) -> TensorKind:
        if (common := common_kind(Taken.of(before), Taken.of(after))) is None:
            raise FirstTripDiffersError(
                f"a variable is {before!r} before a trip and {after!r} after it; "
                "start it with the rank and the dtype that it gets"
            )
        return common

    def _check(self, given: list[Tensor], leaves: list[Tensor]) -> None:
        arrays = {i: self._leaves[i] for i in self._carried if not self._kinds[i].is_scalar}
        flows = self._flows = _Flows(arrays, given, leaves)
        for i in arrays:
            is_stale = not (flows.first[i] | flows.outer[i]).isdisjoint(self._written)
            if is_stale or (i in self._updated and self._has_another_name(i)):
                raise FirstTripDiffersError(
                    "a variable that the loop rebinds shares memory with another array, and the "
                    "loop writes to one of them; assign a .copy()"
                )
        super()._check(given, leaves)
        wandering = [i for i in arrays if not self._path(i)[1]]
        is_open = any(
            flows.later(i) or any(i in pair for pair in flows.shared_later) for i in wandering
        )
        if self._tracked != (tracked := list(arrays) if is_open or self._tracked else []):
            self._tracked = tracked
            raise LearnedError

    def _has_another_name(self, position: int) -> bool:
        """Whether a write to an array of the state could be seen other than through the state."""
        flows, references = self._flows, self._snapshot.references
        if flows.outer[position] or any(position in pair for pair in flows.shared):
            return True
        for i in {position, *flows.origins[position]}:
            first = self._leaves[i]
            counts = references[id(first)], references[id(first.storage)], len(flows.first[i])
            if self._path(i)[1]:
                if _is_read(flows.first[i]):
                    return True
            elif max(counts) > 1 or first.storage.frozen or first.storage.argument:
                return True
        return False

    def _update_original(self, position: int, leaves: list[Tensor], trips: Value) -> None:
        if self._path(position)[1]:
            super()._update_original(position, leaves, trips)
        elif any(position in {i, *self._flows.origins[i]} for i in self._updated):
            reason = f"{users_line()}: a loop updates it, and then rebinds its variable"
            self._leaves[position].storage.lose(reason)

    def _finish(self, results: list[Value], most: Value | None, start: Value) -> list[Tensor]:
        leaves, ran = super()._finish(results, most, start), start
        if most is not None:
            ran = build.apply(graph(), "logical_and", start, build.apply(graph(), "less", 0, most))
        skipped = build.apply(graph(), "logical_not", ran)
        reason = (
            f"{users_line()}: a loop decides which array a variable is, and one of them is "
            "written afterwards; assign a .copy() in the loop"
        )
        apply = functools.partial(build.apply, graph())
        tokens = dict(zip(self._tracked, self._last_extra, strict=True))

        def may_share(part: Storage, token: Value, whole: Storage, other: Value) -> None:
            bases = (apply("bitwise_or", x, 1) for x in (token, other))
            shares = apply("logical_and", ran, apply("equal", *bases))
            are_whole = apply(
                "equal", apply("bitwise_and", apply("bitwise_or", token, other), 1), 0
            )
            Overlap(apply("logical_and", shares, are_whole), part, whole, (), reason)
            is_view = apply("logical_and", shares, apply("logical_not", are_whole))
            Overlap(is_view, part, whole, None, reason)

        for position in self._flows.first:
            part, first = leaves[position].storage, self._leaves[position]
            path, comes_back = self._path(position)
            if comes_back:
                for steps, later in enumerate(path):
                    flag = is_turn(results[-1], steps, path)
                    Overlap(flag, leaves[later].storage, *first.elements, reason)
                continue
            if not first.storage.lost:
                Overlap(skipped, part, *first.elements, reason)
            for whole in sorted(self._flows.later(position), key=lambda storage: storage.serial):
                if not whole.lost and whole in self._numbers:
                    other = constant(self._older_token(whole), np.int64)
                    may_share(part, tokens[position], whole, other)
        for a, b in sorted(self._flows.shared_later):
            if a < b and a in tokens:
                may_share(leaves[b].storage, tokens[b], leaves[a].storage, tokens[a])
        return leaves


def _is_read(storages: set[Storage]) -> bool:
    """Whether the body reads one of the storages, perhaps through a view from before the loop."""
    values = {storage.value for storage in storages}
    for value in {value for node in recorder().scopes[-1].nodes for value in node.inputs}:
        while value not in values and isinstance(value.op, ops.View):
            [value] = value.operands
        if value in values:
            return True
    return False
