"""What an array and its views share, and the steps from there to a view."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import ops
from ..builders import build
from ..ir import Value, constant
from ..symbolic import Shape
from .recorder import TraceScope, graph, recorder, refusal
from .snapshot import Snapshot

_serials = itertools.count()
LISTED = "an array is written while a list holds it; put a .copy() in the list"
#: The position of an array that a list does not hold, though it holds those of earlier trips.
NOWHERE = constant(-1, np.int64)


class Order(Enum):
    """How NumPy would lay a storage out, given the `operands` that it came from."""

    C = auto()
    #: As a ufunc does: with its axes in the order of theirs.
    LIKE = auto()
    #: In C order if theirs is, and otherwise unknown.
    PLAIN = auto()
    #: It is one of them: known only if all are contiguous, with their axes in one order.
    CHOSEN = auto()
    UNKNOWN = auto()


@dataclass(eq=False)
class ListedArrays:
    """What is known of the arrays of a traced list, whose heaps hold only copies of them."""

    scope: TraceScope
    #: Whether Python would share one of them with something else.
    shares: bool = False
    #: Whether it began with arrays, which variables may hold too.
    has_firsts: bool = False
    #: Whether the program has taken one out, and whether it has written to one since it went in.
    has_given: bool = False
    is_stale: bool = False

    def note_write(self) -> None:
        if self.has_given:
            raise refusal(LISTED)
        self.mark("is_stale")

    def mark(self, flag: str, condition: bool = True) -> None:
        """Sets a flag, until the attempt at a branch or loop that does so is dropped."""
        if condition and not getattr(self, flag):
            recorder().undoing.append(functools.partial(setattr, self, flag, False))
            setattr(self, flag, True)


@dataclass(eq=False)
class Storage:
    """Writing replaces `value` by its next version."""

    value: Value
    #: Why it cannot be written, if so.
    frozen: str = ""
    #: Why its contents are no longer known, if so.
    lost: str = ""
    scope: TraceScope = field(default_factory=lambda: recorder().scopes[-1])
    order: Order = Order.C
    operands: tuple[Elements, ...] = ()
    #: Those that NumPy's array would have, in bytes, once they are known.
    strides: Shape | None = None
    #: Whether they have been sought in vain.
    has_no_strides: bool = False
    #: Of an argument: its position, and its strides in this call unless it is used where it is.
    argument: tuple[int, tuple[int, ...] | None] | None = None
    #: Of a constant: the real array that the function made, and may still write to.
    source: np.ndarray | None = None
    reshapes: list[weakref.ref[MaybeView]] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    #: The traced lists that hold a copy of it, each with whether its result would be a copy too.
    lists: dict[ListedArrays, bool] = field(default_factory=dict)
    #: If it is an item of one: that list, and its position there or -1.
    entry: tuple[ListedArrays, Value] | None = None
    #: The number of the region's statement that has first written to it.
    first_write: int | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def is_visible(self) -> bool:
        return self.scope in recorder().scopes

    @property
    def is_worked_out(self) -> bool:
        return self.strides is not None or self.has_no_strides

    def replace(self, value: Value) -> None:
        if (current := recorder().scopes[-1]) is not self.scope:
            current.overwritten.setdefault(self, self.value)
        self.value, self.first_write = value, self.first_write or recorder().statement
        recorder().writes += 1

    def lose(self, reason: str) -> None:
        if not self.lost:
            self.lost = reason
            recorder().losses.append(self)
            recorder().revision += self.scope is not recorder().scopes[-1]

    def candidates(self) -> set[Storage]:
        """Its aliases, and the arrays from which a branch or a loop has chosen any of them."""
        found, pending = {self}, [self]
        while pending:
            storage = pending.pop()
            others = {x for overlap in storage.overlaps for x in (overlap.part, overlap.whole)}
            if storage.order is Order.CHOSEN:
                others |= {elements.storage for elements in storage.operands}
            pending += others - found
            found |= others
        return found

    def is_new(self, outside: Snapshot | None = None) -> bool:
        """Whether no list holds it, and each trip of the innermost loop has another one.

        The loop whose snapshot is `outside` does not count.
        """
        scopes = [x for x in recorder().scopes if outside is None or x.snapshot is not outside]
        loops = (i for i, x in enumerate(scopes) if x.snapshot and x.snapshot.trips != 1)
        older = scopes[: max(loops, default=0)]
        return not any(
            x.lists or x.argument or x.frozen or x.scope in older for x in self.aliases()
        )

    def enlist(self, lists: Mapping[ListedArrays, bool]) -> None:
        for storage in self.aliases():
            recorder().undoing.append(functools.partial(setattr, storage, "lists", storage.lists))
            storage.lists = storage.lists | {x: storage.lists.get(x) or lists[x] for x in lists}

    def holders(self) -> dict[ListedArrays, bool]:
        """The `lists` of all its candidates."""
        pairs = (pair for storage in self.candidates() for pair in storage.lists.items())
        return dict(sorted(pairs, key=lambda pair: pair[1]))

    def aliases(self) -> set[Storage]:
        """It, and all that may share memory with it."""
        found, pending = {self}, [self]
        while pending:
            for overlap in pending.pop().overlaps:
                others = {overlap.part, overlap.whole} - found
                found |= (others := {other for other in others if other.is_visible})
                pending += others
        return found


def next_serial() -> int:
    """Storages that are made from now on have a higher one."""
    return next(_serials)


@dataclass(eq=False)
class MaybeView:
    """A reshape, which in NumPy is a view or a copy as the strides decide.

    That matters only once one side is written, so until then it is taken as a view.
    """

    base: Elements
    value: Value
    #: Whether a view takes contiguous elements, as for `ravel`.
    needs_contiguous: bool
    scope: TraceScope
    copy: Storage | None = None


@dataclass(eq=False)
class Pick:
    """Any view of a real array: the elements at `positions` in the flattened storage."""

    positions: Value
    #: Those of the view, in bytes.
    offset: int
    strides: tuple[int, ...]


Step: TypeAlias = "ops.View | ops.Bitcast | MaybeView | Pick"


class Elements(NamedTuple):
    storage: Storage
    views: tuple[Step, ...] = ()

    def current(self) -> Elements:
        """Without the steps up to the last reshape that has turned out to be a copy."""
        for position in reversed(range(len(self.views))):
            if type(step := self.views[position]) is MaybeView and step.copy:
                return Elements(step.copy, self.views[position + 1 :])
        return self


@dataclass(eq=False)
class Overlap:
    """If `flag` is true at run time, `part` is `views` of `whole`, or without them some of it."""

    flag: Value
    part: Storage
    whole: Storage
    views: tuple[Step, ...] | None
    #: Names the line that made it so, and the remedy.
    reason: str

    def __post_init__(self) -> None:
        self.part.overlaps.append(self)
        self.whole.overlaps.append(self)


def read_step(step: Step, parent: Value) -> Value:
    if isinstance(step, MaybeView):
        return build.reshape(graph(), parent, step.value.shape)
    if isinstance(step, Pick):
        return graph().add(ops.Gather(0), _flat(parent), step.positions)
    return graph().add(step, parent)


def read_through(views: tuple[Step, ...], value: Value) -> list[Value]:
    """`value`, and what each step makes of it."""
    return list(itertools.accumulate(views, lambda x, step: read_step(step, x), initial=value))


def write_through(views: tuple[Step, ...], versions: list[Value], new: Value) -> Value:
    """The first of `versions`, as `read_through` gives them, with `new` in place of the last."""
    for step, parent in zip(views[::-1], versions[-2::-1], strict=True):
        if isinstance(step, ops.Slice):
            new = graph().add(ops.Update(step), parent, new)
        elif isinstance(step, ops.Transpose):
            new = graph().add(step.inverse, new)
        elif isinstance(step, ops.Bitcast):
            new = graph().add(ops.Bitcast(parent.dtype), new)
        else:
            if isinstance(step, Pick):
                new = graph().add(ops.Scatter(0), _flat(parent), step.positions, new)
            new = build.reshape(graph(), new, parent.shape)
    return new


def _flat(value: Value) -> Value:
    return build.reshape(graph(), value, [value.size])
