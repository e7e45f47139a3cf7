"""Traces a loop's body until it is known what the loop carries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from .. import ops
from ..builders import build, control
from ..contents import number_contents
from ..ir import Value, constant
from ..symbolic import INT_MAX, Int, bounds, is_data_dependent
from .kinds import TensorKind, declared_kind
from .memory_order import UnknownOrderError, axis_order, is_contiguous, settle_reshapes
from .operands import promote_written
from .promotion import converted
from .recorder import TraceScope, graph, recorder, refusal, users_line
from .snapshot import Snapshot
from .storage import NOWHERE, ListedArrays, Order, Storage
from .tensor import Tensor, size_number

#: From the state and the trip's number, gives whether to go on and the next state.
Trip = Callable[[list[Tensor], object], tuple[Value, list[Tensor]]]

# The body is traced again for each thing that is learned of the state; real loops need two or three
# passes.
_MOST_PASSES = 24


class LearnedError(Exception):
    """The body must be traced again, for a loop that carries other things."""


class TracedLoop:
    """A loop of `tl.repeat` or `tl.while_loop`, whose results are arrays of their own.

    A leaf of the state that the body returns at its own position stays the array that it was. The
    loop carries the other leaves, the outer arrays that the body writes, and if need be a count
    of trips.
    """

    def __init__(
        self,
        name: str,
        leaves: list[Tensor],
        trip: Trip,
        snapshot: Snapshot,
        written: list[Storage],
    ) -> None:
        """`written` is a guess at the outer arrays that the body writes, and is kept up to date."""
        self._name, self._run_trip, self._snapshot = name, trip, snapshot
        self._leaves, self._kinds = leaves, list(map(TensorKind.of, leaves))
        self._carried = list(range(len(leaves)))
        #: The positions that stay carried for good, since they changed when they were taken as
        #: constant.
        self._kept: set[int] = set()
        self._written = written
        #: The carried arrays that are updated in place, and the position that each moves to.
        self._updated: set[int] = set()
        self._handed: dict[int, int] = {}
        #: The lists that each array of the state goes into, and those whose arrays are written.
        self._listed: dict[int, dict[ListedArrays, bool]] = {}
        self._stale: set[ListedArrays] = set()

    def add(self, count: Int | Value | None, start: Value) -> list[Tensor]:
        """Adds a loop of at most `count` trips that runs if `start` is true.

        Returns its last state.
        """
        most = count if isinstance(count, Value | None) else build.scalars(graph(), [count])
        limit = INT_MAX if isinstance(count, Value | None) else bounds(count)[1]
        for _ in range(_MOST_PASSES):
            self._written[:] = [storage for storage in self._written if storage.is_visible]
            with recorder().call(self._name):
                state = [self._as_state(i, self._leaves[i]) for i in self._carried]
                state += [storage.value for storage in self._written]
                state += (extra := self._extra_state())
                self._extra_count = len(extra)
                state += [constant(0, np.int64)] if self._counts_trips() else []
                self._index = graph().shapes.new_index(limit) if self._has_index() else None
                try:
                    results = control.loop(
                        graph(), most, start, state, self._trip, self._index, True
                    )
                except LearnedError:
                    continue
                return self._finish(list(results), most, start)
        raise refusal(f"{self._name}: the body must do the same each time that it is traced")

    def _extra_state(self) -> list[Value]:
        """Returns the initial values of what a subclass adds to the loop's state."""
        return []

    def _next_extra(
        self, given: list[Tensor], leaves: list[Tensor], extra: list[Value]
    ) -> list[Value]:
        """Returns the values of `_extra_state` for the next trip."""
        return []

    def _has_index(self) -> bool:
        return False

    def _counts_trips(self) -> bool:
        return bool(self._updated)

    def _trip(self, values: Sequence[Value]) -> tuple[Value, list[Value]]:
        """Traces the body once, and returns whether the loop goes on and its next state."""
        trace, scope = recorder(), TraceScope(self._snapshot)
        revision, guessed = trace.revision, list(self._written)
        with trace.scope(scope):
            given, rest = list(self._leaves), iter(values)
            for position in self._carried:
                given[position] = self._successor(position, next(rest))
            for storage in guessed:
                settle_reshapes(storage)
                storage.replace(next(rest))
            extra = [next(rest) for _ in range(self._extra_count)]
            entered = {storage: storage.value for storage in guessed}
            try:
                index = None if self._index is None else size_number(self._index)
                goes_on, leaves = self._run_trip(given, index)
                promote_written()
            finally:
                self._written[:] = [s for s in scope.overwritten if s.value is not entered.get(s)]
            has_learned = self._learn(given, values, leaves)
            if has_learned or self._written != guessed or trace.revision != revision:
                raise LearnedError
            self._check(given, leaves)
            self._lasts = [leaf.elements for leaf in leaves]
            results = [self._as_state(i, leaves[i]) for i in self._carried]
            steps = map(_step, values, results) if control.settled(graph(), goes_on) else ()
            self._steps = dict(zip(self._carried, steps, strict=False))
            results += [storage.value for storage in self._written]
            results += self._next_extra(given, leaves, extra)
            return goes_on, results + [build.apply(graph(), "add", trips, 1) for trips in rest]

    def _as_state(self, position: int, leaf: Tensor) -> Value:
        return converted(leaf, self._kinds[position].dtype) if leaf.is_number else leaf.value

    def _successor(self, position: int, value: Value) -> Tensor:
        """Returns the stand-in for a leaf of the state after some trips."""
        tensor = self._kinds[position].tensor(value)
        tensor.storage.order = Order.CHOSEN
        tensor.storage.operands = (self._leaves[position].elements,)
        return tensor

    def _learn(self, given: list[Tensor], values: Sequence[Value], leaves: list[Tensor]) -> bool:
        """Updates what the loop carries from one traced trip, and returns whether that changed."""
        before = self._carried, self._updated, list(self._kinds), self._counts_trips()
        starts = dict(zip(self._carried, values, strict=False))
        if any(leaves[i] is not given[i] for i in range(len(given)) if i not in starts):
            # A leaf came through unchanged as a traced value, but changes as a constant.
            self._kept |= {i for i, x in enumerate(leaves) if i not in starts and x is not given[i]}
            self._carried = sorted({*starts, *self._kept})
            return True
        self._carried = [i for i in self._carried if i in self._kept or leaves[i] is not given[i]]
        self._updated = {i for i in self._carried if given[i].storage.value is not starts[i]}
        positions = {id(leaves[i]): i for i in self._carried}
        self._handed = {
            i: positions[id(given[i])] for i in self._carried if id(given[i]) in positions
        }
        for position in self._carried:
            self._kinds[position] = self._widened(position, given[position], leaves[position])
        return before != (self._carried, self._updated, self._kinds, self._counts_trips())

    def _widened(self, position: int, before: Tensor, after: Tensor) -> TensorKind:
        widened = declared_kind(before, after) if before.is_number else None
        return widened or self._kinds[position]

    def _check(self, given: list[Tensor], leaves: list[Tensor]) -> None:
        """Refuses the sharing of memory that the loop cannot represent, after the last pass."""
        if recorder().lists:
            self._check_listed(given, leaves)
        for position in self._carried:
            if self._leaves[position].storage in self._written:
                raise refusal(f"{self._name}: the body writes to an array that is also its state")
            if given[position].storage.strides and not _lies_as(leaves[position], given[position]):
                raise refusal(
                    f"{self._name}: the body writes through a reshape of an array whose memory "
                    "order changes from trip to trip; reshape a .copy()"
                )

    def _check_listed(self, given: list[Tensor], leaves: list[Tensor]) -> None:
        """Tracks the arrays that one trip puts in a list and the next still holds as its state."""
        references = self._snapshot.references
        for i in self._carried:
            entering, leaving, first = given[i].storage, leaves[i].storage, self._leaves[i]
            if entering.lists:
                is_fresh = leaving.is_new() and all(
                    x.order is not Order.CHOSEN for x in leaving.aliases()
                )
                is_private = max(references[id(first)], references[id(first.storage)]) <= 1
                for copier in entering.lists:
                    copier.shares |= not (
                        is_fresh and is_private and first.storage.is_new(self._snapshot)
                    )
        self._listed = {i: dict(given[i].storage.lists) for i in self._carried}
        for _, i in itertools.product(self._carried, repeat=2):
            given[i].storage.enlist(leaves[i].storage.holders())
        for storage in (*self._written, *(given[i].storage for i in self._updated)):
            for copier in storage.holders():
                copier.note_write()
                # The body may use that list ahead of the write, and must be traced knowing of it.
                if copier.scope in recorder().scopes[:-1] and copier not in self._stale:
                    self._stale.add(copier)
                    raise LearnedError

    def _finish(self, results: list[Value], most: Value | None, start: Value) -> list[Tensor]:
        """Returns the stand-ins for the last state, and writes the updated outer arrays."""
        leaves, rest = list(self._leaves), iter(results)
        firsts = {i for i in self._listed if not self._leaves[i].storage.holders()}
        for position, lists in self._listed.items():
            self._leaves[position].storage.enlist(lists)
        for position in self._carried:
            last, step = next(rest), self._steps.get(position)
            if step is not None and most is not None and control.settled(graph(), start):
                apply = functools.partial(build.apply, graph())
                gain = apply("multiply", apply("maximum", most, 0), build.scalars(graph(), [step]))
                last = apply("add", self._as_state(position, leaves[position]), gain)
            leaves[position] = self._successor(position, last)
            leaves[position].storage.operands += (self._lasts[position],)
            holders = list(self._listed.get(position, ()))
            if position in firsts and len(holders) == 1 and not self._lasts[position][0].holders():
                leaves[position].storage.entry = holders[0], NOWHERE
        for storage in self._written:
            storage.replace(next(rest))
        self._last_extra = [next(rest) for _ in range(self._extra_count)]
        for position in self._carried:
            self._update_original(position, leaves, results[-1])
        return leaves

    def _path(self, position: int) -> tuple[list[int], bool]:
        """Returns the positions in the state that an array visits, and whether it comes back."""
        path = [position]
        while path[-1] in self._handed and self._handed[path[-1]] not in path:
            path.append(self._handed[path[-1]])
        return path, self._handed.get(path[-1]) == position

    def _update_original(self, position: int, leaves: list[Tensor], trips: Value) -> None:
        """Writes to the array that started at `position` what the trips wrote to it on its way."""
        original, (path, comes_back) = self._leaves[position], self._path(position)
        if self._updated.isdisjoint(path):
            return
        original.check_writable()
        if not comes_back:
            original.storage.lose(
                f"{users_line()}: the body of {self._name} updates an array of its state and then "
                "drops it; return that array, or start from a copy"
            )
            return
        contents = leaves[position].value
        for steps, later in enumerate(path[1:], 1):
            with graph().region() as there:
                there.outputs = [build.reshape(graph(), leaves[later].value, contents.shape)]
            with graph().region() as elsewhere:
                elsewhere.outputs = [contents]
            [contents] = control.branch(graph(), is_turn(trips, steps, path), there, elsewhere)
        original.write(contents)


def _step(before: Value, after: Value) -> Int | None:
    """Returns what each trip adds to an integer, such as a list's length, if no data decide it."""
    total: Int = 0
    while after is not before and after.op == ops.Elementwise("add") and not after.rank:
        after, more = after.operands
        if (known := number_contents(graph(), more)) is None or is_data_dependent(known.item()):
            return None
        total += known.item()
    return total if after is before and before.dtype == np.int64 and not before.rank else None


def is_turn(trips: Value, steps: int, path: list[int]) -> Value:
    """Returns a boolean: whether an array that cycles through `path` ends `steps` along it."""
    return build.apply(graph(), "equal", build.apply(graph(), "remainder", trips, len(path)), steps)


def _lies_as(tensor: Tensor, dense: Tensor) -> bool:
    """Whether an array is known to be contiguous in the memory order of `dense`."""
    try:
        return is_contiguous(tensor.elements, axis_order((dense.elements,), dense.ndim))
    except UnknownOrderError:
        return False
