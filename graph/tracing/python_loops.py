"""What a `for` or `while` adds to a loop: its variables are the very objects that they would be."""

from __future__ import annotations

import itertools

from ...errors import TraceError
from .. import ops
from ..builders import build
from ..ir import Value
from .kinds import Kind, Taken, common_kind, holds_exactly
from .loops import Loop, is_turn
from .promotion import converted
from .recorder import graph, recorder, users_line
from .storage import Overlap, Storage
from .tensor import Tensor


class FirstTripDiffersError(TraceError):
    """The state that the loop starts with is unlike what its trips hand on."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{users_line()}: {problem}")


class _Flows:
    """Which memory each array of the state may be, by its position."""

    def __init__(
        self, firsts: dict[int, Tensor], given: list[Tensor], leaves: list[Tensor]
    ) -> None:
        scope, positions = recorder().scopes[-1], {given[i].storage: i for i in firsts}
        nexts = {i: leaves[i].storage.aliases() for i in firsts}
        sources = {i: {positions[s] for s in nexts[i] if s in positions} for i in firsts}
        #: What it starts as, and the outer arrays that the body may put there.
        self.first = {i: tensor.storage.aliases() for i, tensor in firsts.items()}
        self.outer = {i: {s for s in nexts[i] if s.scope is not scope} for i in firsts}
        #: The positions whose first arrays it may hold after a trip.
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
        """The storages from before the loop that it may be after a trip."""
        return self.outer[position].union(*(self.first[i] for i in self.origins[position]))


class PythonLoop(Loop):
    #: Whether a trip has been traced ahead of the loop, so that the first is like the rest.
    is_peeled = False

    def _has_index(self) -> bool:
        return True

    def _counts_trips(self) -> bool:
        return bool(self._updated or self._handed)

    def _as_state(self, position: int, leaf: Tensor) -> Value:
        return converted(leaf, self._kinds[position].dtype)

    def _widened(self, position: int, before: Tensor, after: Tensor) -> Kind:
        first, kind = Taken.of(self._leaves[position]), self._kinds[position]
        # A constant shows that a number fits, which the state that it starts does not.
        held = Taken(before, first.value) if before.is_number else Taken.of(before)
        if (common := common_kind(held, Taken.of(after))) is None:
            raise FirstTripDiffersError(
                f"a variable is {before!r} before a trip and {after!r} after it; "
                "start it with the rank and the dtype that it gets"
            )
        is_exact = first.tensor.is_number and holds_exactly(first.value, common.dtype)
        if common.dtype != kind.dtype and not is_exact and not self.is_peeled:
            raise FirstTripDiffersError(f"a variable of {kind.dtype} becomes {after.dtype}")
        return common

    def _check(self, given: list[Tensor], leaves: list[Tensor]) -> None:
        narrows = any(self._kinds[i].ambiguous != self._leaves[i].ambiguous for i in self._carried)
        if narrows and recorder().doubts != self._doubts and not self.is_peeled:
            raise FirstTripDiffersError("a Python integer becomes a NumPy one")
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
            for whole in self._flows.later(position):
                if not whole.lost:
                    Overlap(ran, part, whole, None, reason)
        for a, b in self._flows.shared_later:
            if a < b and not self._path(a)[1]:
                Overlap(ran, leaves[b].storage, leaves[a].storage, None, reason)
        return leaves


def _is_read(storages: set[Storage]) -> bool:
    """Whether the body reads one of them, perhaps through a view that was taken before it."""
    values = {storage.value for storage in storages}
    for value in {value for node in recorder().scopes[-1].nodes for value in node.inputs}:
        while value not in values and isinstance(value.op, ops.View):
            [value] = value.operands
        if value in values:
            return True
    return False
