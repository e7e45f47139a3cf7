"""Traces `for` and `while`: as graph loops, or unrolled if they are short or need Python."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from types import CellType
from typing import Any

import numpy as np

from ...base.device_names import CPU
from ...base.members import MISSING, Member
from ...base.tree import unflatten
from ...errors import TraceError
from .. import symbolic as sym
from ..builders import build
from ..ir import Node, Value
from ..ops import Update
from ..ops.control import Control
from ..symbolic import Int
from ..tracing.control import until_settled
from ..tracing.integers import integer, pinned
from ..tracing.kinds import Taken
from ..tracing.mixed import Mixed, MixedForm, common_form, form_of
from ..tracing.operands import as_target, as_tensor, current
from ..tracing.overlaps import known_truth
from ..tracing.python_loops import FirstTripDiffersError, PythonLoop
from ..tracing.recorder import GraphBreakError, graph, graph_break, refusal, users_line
from ..tracing.snapshot import Snapshot
from ..tracing.tensor import Tensor, size_number
from .access import use
from .calling import call
from .conditionals import EFFECTS, all_of, can_guard, choose, not_, truth, undone_on_error
from .context import Hook, context
from .guards import is_same
from .iterables import COMBINATORS, Steps, as_iterable, as_steps
from .known import canonical
from .overloads import OVERLOADS
from .variables import MaybeValue, Parts, cells_of, is_scalar, settled

_Thunk = Callable[[], Any]

# A loop that Python can run is unrolled, so that its trips fuse, unless it passes both of these.
_SHORT_TRIPS, _SHORT_NODES = 8, 256
# Even a few trips are a loop if they are this large.
_MOST_SHORT_NODES = 2_048
# More than this many trips that each assign to this many elements stay a loop, since a loop can be
# tiled in time.
_LEAST_SWEEPS, _LEAST_SWEPT = 3, 1 << 19
# A nest of loops counts the trips of its innermost, and is short up to this many.
_SHORT_NEST = 32
# Each count that comes at run time is a variant of its own, so Python does better with long ones.
_MOST_UNROLLED, _MOST_UNROLLED_IF_STRICT = 64, 10_000
_MOST_UNROLLED_NODES = 2_048
# A loop over this few objects is program structure, such as layers, and is unrolled at any size.
_STRUCTURAL_TRIPS = 16
# Variables that are handed along, as in `a, b = b, f(b)`, settle one trip after another.
_MOST_PEELS = 3


def steps(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call in the header of a `for`. `zip`, `enumerate` and the like give `Steps`."""
    combine = COMBINATORS.get(id(canonical(function)))
    combined = combine and combine(*args, **kwargs)
    return combined or use(call(function, *map(as_iterable, args), **kwargs))


def consumed(function: Any, items: object, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call such as `sum(items)`, whose name suggests that it consumes `items` at once.

    Only a callee that really does may be given `Steps`.
    """
    is_eager = type(function) is Hook or id(function) in OVERLOADS
    return call(function, items if is_eager else as_iterable(items), *args, **kwargs)


def for_statement(iterable: Any, stops: _Thunk, body: Callable[[Any], None], dead: _Thunk) -> None:
    """Traces a `for`. `stops` reads the flag that `break` and `return` set.

    The closure of `dead` has the variables that neither a later trip nor later code reads.
    """
    if (counted := as_steps(iterable)) is not None:
        _LoopStatement(counted, lambda: not_(stops()), body, dead).run()
        return
    trips = operator.length_hint(iterable)
    for done, item in enumerate(context().unrolled(iterable), 1):
        before = graph().added
        choose(stops(), lambda: None, lambda: body(item), dead)  # noqa: B023
        if trips > _STRUCTURAL_TRIPS and _is_too_large(trips - done, graph().added - before):
            raise graph_break("a loop over many objects is too long to unroll; use arrays")
        if (flag := truth(stops())) is True:
            return
        # Going on would take from an iterator what Python leaves in it, and it may have no end.
        if flag is not False and not _is_finite(iterable) and bool(flag):
            return


def _is_too_large(trips: int, cost: int) -> bool:
    """Whether unrolling `trips` trips of `cost` nodes each is worse than Python's own loop.

    Python loses little by making large trips itself, each a call of one region.
    """
    is_on_host = all(source.device == CPU for source in graph().inputs)
    return trips * cost > _MOST_UNROLLED_NODES and is_on_host and not context().subject.is_strict


def _updates_much(nodes: Sequence[Node]) -> bool:
    """Whether some of the nodes assign to more elements than the caches hold."""
    sizes = (sym.product(x.op.region.shape) for x in nodes if isinstance(x.op, Update))
    return any(graph().shapes.example(size) > _LEAST_SWEPT for size in sizes)


def _is_finite(iterable: object) -> bool:
    return isinstance(iterable, Sized | enumerate | zip | reversed | type(reversed([])))


def while_statement(stops: _Thunk, test: _Thunk, body: _Thunk, dead: _Thunk) -> None:
    """Traces a `while`. `stops` and `dead` are as for `for_statement`."""

    def goes_on() -> Any:
        return all_of(lambda: not_(stops()), test)

    with context().setting(is_in_while=True):
        _LoopStatement(
            Steps(None, lambda index: None), goes_on, lambda item: body(), dead, body
        ).run()


class _LoopStatement:
    """Traces one `for` or `while`, unrolling trips until a graph loop is worthwhile."""

    def __init__(
        self,
        counted: Steps,
        test: _Thunk,
        body: Callable[[Any], None],
        dead: _Thunk,
        site: _Thunk | None = None,
    ) -> None:
        self._count, self._item = counted
        self._test, self._body, self._dead = test, body, dead
        self._name, self._site = "while" if site else "for", (site or body).__code__
        #: The number of trips peeled off, and of the trips that inner loops made in the last trip.
        self._peels = self._nested = 0
        #: Whether the trip just traced was the first, and assigned to an array larger than the
        #: caches.
        self._sweeps = False
        #: Why the statement cannot be a graph loop, once that is known.
        self._obstacle: Exception | None = None

    def run(self) -> None:
        cost = 0
        for done in context().unrolled(itertools.count()):
            if self._count is not None and sym.less(done, self._count) == 0:
                return
            if (flag := self._test()) is False:
                return
            if self._obstacle is None and self._is_worth_a_loop(done, flag, cost):
                if self._try_graph(done, flag):
                    return
                continue_at = self._unrolled(done, flag)
                if continue_at is None:
                    return
                flag = continue_at
            elif self._count is None and flag is not True and not self._decided(flag, done):
                return
            before, trips, first = graph().added, context().trips, len(graph().nodes)
            if self._count is None:
                self._trip(done)
            else:
                choose(flag, lambda: self._trip(done), lambda: None, self._dead)  # noqa: B023
            cost, self._nested = graph().added - before, context().trips - trips
            self._sweeps = not done and _updates_much(graph().nodes[first:])
            self._require_small(done, cost)

    def _trip(self, index: Int) -> None:
        iterated = context().iterated
        context().trips += 1
        iterated.append([])
        try:
            self._body(self._item(index))
        finally:
            lists = iterated.pop()
        if any(each.size.cell_contents is not size for each, size in lists):
            raise refusal("a loop changes the length of the list that it goes through")

    def _is_worth_a_loop(self, done: int, flag: object, cost: int) -> bool:
        if self._peels or not self._is_optional(flag):
            return True
        trips = done if self._count is None else self._count
        assert isinstance(trips, int)
        is_long = trips > _SHORT_TRIPS or trips * self._nested > _SHORT_NEST
        most = _SHORT_NODES if is_long else _MOST_SHORT_NODES
        is_tiled = self._sweeps and trips > _LEAST_SWEEPS
        if trips * cost > most or done > _MOST_SHORT_NODES or is_tiled:
            context().long_loops.add((self._site, self._count))
        return (self._site, self._count) in context().long_loops

    def _is_optional(self, flag: object) -> bool:
        """Whether the loop could be unrolled without a guard."""
        return isinstance(self._count, int) or (self._count is None and flag is True)

    def _try_graph(self, done: int, flag: object) -> bool:
        """Tries to record the remaining trips as a graph loop, and returns whether it did."""
        trace, is_optional = context(), self._is_optional(flag)
        is_guardable = can_guard(as_tensor(self._starts(done, flag)).value)
        count = len(graph().nodes)
        try:
            with trace.tentatively(), trace.setting(is_optional=trace.is_optional or is_optional):
                self._in_graph(done, flag, is_guardable)
        except FirstTripDiffersError as error:
            self._peels += 1
            if self._peels > _MOST_PEELS or not is_guardable:
                self._obstacle = TraceError(str(error))
        except GraphBreakError:
            raise
        except Exception as error:
            self._obstacle = error
        else:
            return True
        # The failure came after the loop's node was added, so unrolling would repeat its effects.
        if any(isinstance(x.op, Control) and x.op.has_effects for x in graph().nodes[count:]):
            raise self._obstacle or refusal("a loop with side effects changes its variables' types")
        return False

    def _starts(self, done: int, flag: object) -> Any:
        """Returns whether the trip after the first `done` runs, as a bool or a stand-in."""
        return flag if self._count is None else flag & (size_number(self._count) > done)

    def _in_graph(self, done: int, flag: object, is_guardable: bool, peels: int = 0) -> None:
        """Records the trips after the first `done` as a graph loop.

        If the first of them differs from the rest, and data decide whether it runs, it is peeled
        into a branch.
        """
        remaining = None if self._count is None else self._count - done
        for cell in self._dead.__closure__ or ():  # A second name would keep it from being carried.
            if type(Member(cell).get()) in (list, dict):
                Member(cell).set(MISSING)
        try:
            until_settled(_Carrier(self, done, remaining, as_tensor(flag).value).add)
        except FirstTripDiffersError:
            if is_guardable or peels == _MOST_PEELS:
                raise

            def peeled() -> None:
                self._trip(done)
                if (goes_on := self._test()) is not False:
                    self._in_graph(done + 1, goes_on, False, peels + 1)

            choose(self._starts(done, flag), peeled, lambda: None, self._dead, prefers_true=True)

    def _unrolled(self, done: int, flag: Any) -> Any:
        """Returns the condition of the next trip to unroll, or None if the loop
        ends.
        """
        if self._obstacle is None:
            reason = f"{users_line()}: the first trip of a loop differs from the rest"
            starts = known_truth(as_tensor(self._starts(done, flag)).value, reason)
            return True if starts else None
        if self._count is None:
            return True if flag is True or self._decided(flag, done) else None
        if isinstance(self._count, sym.Sym):
            if sym.is_data_dependent(self._count):
                raise self._obstacle
            self._count = pinned(self._count, f"a loop is unrolled, since {self._obstacle}. That")
            self._require_few(self._count)
        return flag if done < self._count else None

    def _decided(self, flag: Tensor, done: int) -> bool:
        """Returns the value of a `while` condition as a guard, or raises the obstacle."""
        assert self._obstacle is not None
        known = known_truth(
            flag.value, f"{users_line()}: a loop is unrolled, since {self._obstacle}"
        )
        if known is None:
            raise self._obstacle
        self._require_few(done)
        return known

    def _require_small(self, done: int, cost: int) -> None:
        trips = self._count if isinstance(self._count, int) else done + 1
        if (
            self._obstacle
            and (self._count is None or trips > done + 1)
            and _is_too_large(trips, cost)
        ):
            raise self._obstacle

    def _require_few(self, trips: int) -> None:
        if trips > (_MOST_UNROLLED_IF_STRICT if context().subject.is_strict else _MOST_UNROLLED):
            assert self._obstacle is not None
            raise self._obstacle


class _CarriesMoreError(Exception):
    """The body must be traced again, since the loop has to carry more.

    `entries` has a function for each such member, which makes its initial value outside the body.
    """

    def __init__(self, entries: dict[Member, _Thunk]) -> None:
        self.entries = entries


class _Carrier:
    """Finds the Python variables that a trip changes, and makes them the state of a graph loop."""

    def __init__(
        self, loop: _LoopStatement, done: int, remaining: Int | None, start: Value
    ) -> None:
        self._loop, self._done, self._remaining, self._start = loop, done, remaining, start
        self._dead = cells_of(loop._dead)

    def add(self, snapshot: Snapshot) -> None:
        """Records the graph loop, and sets the variables that it carries to its results."""
        loop, self._snapshot = self._loop, snapshot
        count = self._remaining
        snapshot.is_avoidable = isinstance(count, int) and count <= _MOST_UNROLLED
        snapshot.trips = count
        # A loop in another is traced for each pass over that one, and mostly carries the same.
        members, written = context().carried.setdefault(loop._site, ([], []))
        known = (m for m in members if m.holder in snapshot and settled(m.get()) is not MISSING)
        self._entries = {member: MaybeValue.of(member.get()) for member in known}
        self._settled: set[Member] = set()
        #: The forms of the scalars whose types differ between trips, by member and leaf.
        self._mixed: dict[Member, dict[int, MixedForm]] = {}
        with undone_on_error(snapshot):
            while True:
                members[:] = self._entries
                self._forms = {member: self._form(x) for member, x in self._entries.items()}
                leaves = [
                    x for member, form in self._forms.items() for x in self._parts(member, form[1])
                ]
                self._starts = dict(self._grouped(leaves))
                graph_loop = PythonLoop(loop._name, leaves, self._trip, snapshot, written)
                try:
                    with context().tentatively():
                        results = graph_loop.add(self._remaining, self._start)
                    break
                except _CarriesMoreError as more:
                    snapshot.restore_members()
                    for member in more.entries:
                        self._mixed.pop(member, None)
                    self._entries |= {member: make() for member, make in more.entries.items()}
        snapshot.restore_members()
        self._assign(results)
        self._find_entries(results)
        for member in self._forgotten:
            member.set(MISSING)

    def _find_entries(self, results: list[Tensor]) -> None:
        """Notes that the array that each trip appends last to a list ends as its last item."""
        for each, position in self._appended_last:
            apply, ran = functools.partial(build.apply, graph()), self._start
            if self._remaining is not None:
                is_long = build.scalars(graph(), [sym.less(0, self._remaining)])
                ran = apply("logical_and", ran, build.cast(graph(), is_long, bool))
            last = apply("subtract", as_tensor(each.size.cell_contents).value, 1)
            results[position].storage.entry = each.arrays, apply("where", ran, last, -1)

    def _form(self, entry: MaybeValue, is_new: bool = False) -> tuple[Any, list[Any]]:
        """Returns the structure and the leaves of a carried value.

        A traced flag is the first leaf.
        """
        snapshot = self._snapshot

        def is_private(item: object) -> bool:
            return snapshot.references[id(item)] <= (0 if is_new else 1)

        parts = Parts(is_private)
        tree = parts.tree(entry.value)
        return tree, [entry.flag] * isinstance(entry.flag, Tensor) + parts.leaves

    def _parts(self, member: Member, leaves: list[Any]) -> Iterator[Tensor]:
        """Yields the loop's state for a member's leaves. A mixed scalar gives a value and a tag."""
        forms = self._mixed.setdefault(member, {})
        for position, leaf in enumerate(leaves):
            if position not in forms and (own := form_of(leaf)):
                forms[position] = own
            yield from forms[position].parts(leaf) if position in forms else [as_target(leaf)]

    def _grouped(self, tensors: list[Tensor]) -> Iterator[tuple[Member, list[Any]]]:
        """Yields each member with its leaves, from the loop's state: the inverse of `_parts`."""
        rest = iter(tensors)
        for member, (_, leaves) in self._forms.items():
            forms = (self._mixed[member].get(position) for position in range(len(leaves)))
            yield (
                member,
                [Mixed(x.types, next(rest), next(rest)) if x else next(rest) for x in forms],
            )

    def _assign(self, tensors: list[Tensor]) -> None:
        for member, leaves in self._grouped(tensors):
            entry, rest = self._entries[member], iter(leaves)
            flag = next(rest) if isinstance(entry.flag, Tensor) else entry.flag
            value = unflatten(self._forms[member][0], rest)
            member.set(MaybeValue(flag, value, entry.otherwise, entry.problem).simplest())

    def _mixes_more(self, member: Member, leaves: list[Any]) -> bool:
        """Widens the types of a member's scalars to those after a trip.

        Returns whether any grew.
        """
        forms = self._mixed[member]
        before = dict(forms)
        for position, pair in enumerate(zip(self._starts[member], leaves, strict=True)):
            form = common_form(*pair) if all(map(is_scalar, pair)) else None
            if form:
                forms[position] = form._replace(
                    dtype=np.promote_types(form.dtype, forms.get(position, form).dtype)
                )
            elif any(type(item) is Mixed for item in pair):
                raise FirstTripDiffersError(f"a variable is {pair[0]!r}, and then {pair[1]!r}")
        return forms != before

    def _trip(self, given: list[Tensor], index: Any) -> tuple[Value, list[Tensor]]:
        snapshot = self._snapshot
        snapshot.restore_members()
        self._assign(given)
        before = {member: MaybeValue.of(member.get()) for member in self._entries}
        self._loop._trip(integer(index) + self._done)
        goes_on = as_tensor(flag := self._loop._test()).value
        if (changes := snapshot.changes()) is None:
            raise refusal(f"the body of the loop {EFFECTS}")
        self._forgotten = [member for member in changes if id(member.holder) in self._dead]
        more: dict[Member, _Thunk] = {}
        for member, value in changes.items():
            if member in self._forgotten:
                continue
            is_kept = is_same(current(settled(value)), current(settled(snapshot.before(member))))
            if member not in self._entries and not is_kept:
                entry = MaybeValue.of(snapshot.before(member))
                more[member] = self._widened(member, entry) or _just(entry)
        for member, entry in self._entries.items():
            if widened := self._widened(member, entry):
                more[member] = widened
        if more:
            raise _CarriesMoreError(more)
        lasts: dict[Member, list[Any]] = {}
        for member, entry in self._entries.items():
            new = MaybeValue.of(member.get(), entry.otherwise is None)
            source = before[member] if new.flag is False else new
            lasts[member] = [new.flag] * isinstance(entry.flag, Tensor)
            if entry.flag is not False:
                lasts[member] += self._form(MaybeValue(True, source.value), True)[1]
        if sum(itertools.starmap(self._mixes_more, lasts.items())):
            raise _CarriesMoreError({})
        if self._remaining is None and _is_invariant(flag):
            raise graph_break("nothing in the loop's body can end it, so only Python can run it")
        leaves = [x for pair in lasts.items() for x in self._parts(*pair)]
        self._appended_last = [
            (each, position)
            for position, leaf in enumerate(leaves)
            for each in context().lists
            if each.last[0] is leaf.storage and each.last[1] is each.size.cell_contents
            if not leaf.elements.views and leaf is not given[position]
        ]
        return goes_on, leaves

    def _widened(self, member: Member, entry: MaybeValue) -> _Thunk | None:
        """Returns a maker of an initial value that can also hold the member's value after a trip.

        Returns None if `entry` already can.
        """
        new = MaybeValue.of(member.get(), entry.otherwise is None)
        if member in self._settled or (new.flag is False and entry.flag is False):
            if (new.problem and not entry.problem) and member not in self._settled:
                return self._without_type(member, new.problem)
            return None
        is_none = entry.flag is True and entry.value is None
        if is_none and new.flag is not True and new.otherwise is None:
            entry = MaybeValue(False, None, None)
        is_variable, was_unbound = (
            type(member.holder) is CellType,
            settled(self._snapshot.before(member)) is MISSING,
        )
        tree, leaves = self._form(MaybeValue(True, new.value), True)
        if entry.flag is not False and new.flag is not False and tree != self._form(entry)[0]:
            problem = (
                f"a variable is {entry.value!r:.60} before a trip and {new.value!r:.60} after it"
            )
            if was_unbound:
                return self._without_type(member, f"{users_line()}: {problem}")
            raise FirstTripDiffersError(f"{problem}; keep its structure the same")
        if (entry.flag is True) == (new.flag is True) is True:
            return None
        if not is_variable:
            raise refusal(f"the body of the loop {EFFECTS}")
        if entry.flag is True:
            return lambda: MaybeValue(as_tensor(True), entry.value, new.otherwise, new.problem)
        if entry.flag is False:
            taken = [Taken.of(as_tensor(leaf)) for leaf in leaves]
            problem = entry.problem or new.problem
            blank = lambda: unflatten(tree, (x.blank() for x in taken))  # noqa: E731
            return lambda: MaybeValue(as_tensor(False), blank(), entry.otherwise, problem)
        loses_none = new.flag is not True and entry.otherwise is None and new.otherwise is not None
        if loses_none or (new.problem and not entry.problem):
            return lambda: MaybeValue(
                entry.flag, entry.value, MISSING, entry.problem or new.problem
            )
        return None

    def _without_type(self, member: Member, problem: str) -> _Thunk:
        self._settled.add(member)
        return _just(MaybeValue(False, problem=problem))


def _is_invariant(flag: Any) -> bool:
    """Whether a loop's condition is always true, or depends on no data and so never changes."""
    return flag is True or (flag is not False and can_guard(flag.value))


def _just(entry: MaybeValue) -> _Thunk:
    return lambda: entry
