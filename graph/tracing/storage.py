"""The memory that a traced array shares with its views, and the steps from it to a view."""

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
    #: With its axes in the order of the operands' axes, as a ufunc's result.
    LIKE = auto()
    #: In C order if the operands are, and otherwise unknown.
    PLAIN = auto()
    #: As `PLAIN`, but in Fortran order if the operands are, as a concatenation.
    JOINED = auto()
    #: As the operand that a run chooses: known only if all are contiguous in one order.
    CHOSEN = auto()
    UNKNOWN = auto()


@dataclass(eq=False)
class ListedArrays:
    """Tracks the arrays of one traced list, to refuse code that could tell that they are copies.

    Python's list would hold the arrays themselves, but a heap holds copies.
    """

    scope: TraceScope
    #: Whether Python would share one of the list's arrays with something else.
    shares: bool = False
    #: Whether the list began with arrays, which variables may hold too.
    has_firsts: bool = False
    #: Whether the program has taken an array out, and whether it has written to one that is in.
    has_given: bool = False
    is_stale: bool = False

    def note_write(self) -> None:
        """Notes a write to an array that the list holds, after which the list cannot be used."""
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
    """The memory of a traced array and its views. A write replaces `value` by its next version."""

    value: Value
    #: Why the storage cannot be written, or "" if it can.
    frozen: str = ""
    #: Why the contents are no longer known, or "" if they are.
    lost: str = ""
    scope: TraceScope = field(default_factory=lambda: recorder().scopes[-1])
    order: Order = Order.C
    operands: tuple[Elements, ...] = ()
    #: The strides that NumPy's array would have, in bytes, once they are known.
    strides: Shape | None = None
    #: Whether the strides have proved unknowable.
    has_no_strides: bool = False
    #: For an argument: its position, and its strides in this call unless it is dense and aligned.
    argument: tuple[int, tuple[int, ...] | None] | None = None
    #: For a constant: the real array that the function made, and may still write to.
    source: np.ndarray | None = None
    reshapes: list[weakref.ref[MaybeView]] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    #: The traced lists that hold a copy of it, each with whether its result would be a copy too.
    lists: dict[ListedArrays, bool] = field(default_factory=dict)
    #: For an item of a traced list: that list's arrays, and the position there or -1.
    entry: tuple[ListedArrays, Value] | None = None
    #: The number of the region's statement that has first written to it.
    first_write: int | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def is_visible(self) -> bool:
        """Whether the scope that made the storage is still open."""
        return self.scope in recorder().scopes

    @property
    def is_worked_out(self) -> bool:
        return self.strides is not None or self.has_no_strides

    def replace(self, value: Value) -> None:
        """Sets the next version, and remembers the old one if an inner scope writes it."""
        if (current := recorder().scopes[-1]) is not self.scope:
            current.overwritten.setdefault(self, self.value)
        self.value, self.first_write = value, self.first_write or recorder().statement
        recorder().writes += 1

    def lose(self, reason: str) -> None:
        """Marks the contents as unknown, so that a later read is refused with `reason`."""
        if not self.lost:
            self.lost = reason
            recorder().losses.append(self)
            recorder().revision += self.scope is not recorder().scopes[-1]

    def candidates(self) -> set[Storage]:
        """Returns the aliases, and the storages from which a branch or loop chose any of them."""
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
        """Whether no list holds the storage, and each trip of the innermost loop makes it anew.

        The loop whose snapshot is `outside` does not count.
        """
        scopes = [x for x in recorder().scopes if outside is None or x.snapshot is not outside]
        loops = (i for i, x in enumerate(scopes) if x.snapshot and x.snapshot.trips != 1)
        older = scopes[: max(loops, default=0)]
        return not any(
            x.lists or x.argument or x.frozen or x.scope in older for x in self.aliases()
        )

    def enlist(self, lists: Mapping[ListedArrays, bool]) -> None:
        """Notes that traced lists hold a copy of the storage, and so of its aliases."""
        for storage in self.aliases():
            recorder().undoing.append(functools.partial(setattr, storage, "lists", storage.lists))
            storage.lists = storage.lists | {x: storage.lists.get(x) or lists[x] for x in lists}

    def holders(self) -> dict[ListedArrays, bool]:
        """Returns the `lists` of all the storages that this one may be."""
        pairs = (pair for storage in self.candidates() for pair in storage.lists.items())
        return dict(sorted(pairs, key=lambda pair: pair[1]))

    def aliases(self) -> set[Storage]:
        """Returns this storage, and all that may share memory with it."""
        found, pending = {self}, [self]
        while pending:
            for overlap in pending.pop().overlaps:
                others = {overlap.part, overlap.whole} - found
                found |= (others := {other for other in others if other.is_visible})
                pending += others
        return found


def next_serial() -> int:
    """Returns a serial that is lower than that of any storage made from now on."""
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
    """A view with any strides, as the elements at `positions` in the flattened storage."""

    positions: Value
    #: The offset and the strides of the view, in bytes.
    offset: int
    strides: tuple[int, ...]


Step: TypeAlias = "ops.View | ops.Bitcast | MaybeView | Pick"


class Elements(NamedTuple):
    """The elements of an array: a storage, and the steps from it to the array's view."""

    storage: Storage
    views: tuple[Step, ...] = ()

    def current(self) -> Elements:
        """Returns the same elements, starting from the last reshape that proved a copy."""
        for position in reversed(range(len(self.views))):
            if type(step := self.views[position]) is MaybeView and step.copy:
                return Elements(step.copy, self.views[position + 1 :])
        return self


@dataclass(eq=False)
class Overlap:
    """Says that `part` is the view `views` of `whole`, in the runs where `flag` is true.

    If `views` is None, which elements they share is not known.
    """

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
    """Returns `value`, and then the result of each step of a view."""
    return list(itertools.accumulate(views, lambda x, step: read_step(step, x), initial=value))


def write_through(views: tuple[Step, ...], versions: list[Value], new: Value) -> Value:
    """Returns the storage's value after `new` is written to a view of it.

    `versions` is what `read_through` returns for that view.
    """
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
