"""What a trace of Python code holds besides its graph: guards, and the log of outer writes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from ...base.members import MISSING, Holder, Member
from .. import symbolic as sym
from ..ir import Graph, Value
from ..lists.traced_list import TracedList
from ..ops.heaps import OpenHeap
from ..ops.user import UserCall
from ..symbolic import Int
from ..tracing import hazards
from ..tracing.recorder import GraphBreakError, Recorder, graph_break, recorder, refusal, users_line
from ..tracing.snapshot import Snapshot
from ..tracing.storage import Storage
from ..tracing.tensor import NUMBER_DTYPES, NUMBER_TYPES
from .guards import Guards, Origin, Source, is_same

_T = TypeVar("_T")
# Unrolling past this many nodes and trips takes longer to compile than Python takes to run.
_UNROLLING_BUDGET, _STRICT_UNROLLING_BUDGET = 4_000, 200_000
# A loop of this few trips is program structure, such as layers, and gets ten times the budget.
_FEW_TRIPS = 16
# What a trace may spend, with arrays and without. A call, a trip or a node costs 1.
_MOST_EFFORT, _MOST_SCALAR_EFFORT = 60_000, 3_000
_CHANGES = object()
#: The source of a holder that is the same object in every call.
FIXED = Source("", "", Origin.OUTER)


class TooLongError(GraphBreakError):
    """Tracing has taken longer than native code is likely to win back.

    `is_quiet` is set if the code has no arrays; no part of it is then worth another try.
    """


class Engine(Protocol):
    """What the tracer asks of the layers above it."""

    def keep(self, array: np.ndarray) -> np.ndarray:
        """Returns an array of the same elements, stored where they take the least memory."""

    def as_leaf(self, item: Any) -> Any:
        """Returns an array of any library in the form that the native call takes."""

    def unboxed(self, kind: type, items: list[Any]) -> np.ndarray:
        """Returns the numbers of a list as an array. It raises unless all have the type `kind`."""

    def as_op(self, function: Any) -> Callable[..., Any]:
        """Returns a callable that records a Numba function as a graph op."""

    def draws(self, function: Any) -> bool:
        """Whether a Numba function may draw random numbers."""

    def is_traceable(self, function: Any) -> bool:
        """Whether a callable is Thunkline's own, and does nothing but add to a trace."""

    def keeps_functions(self, function: Any) -> bool:
        """Whether a traceable callable may keep a function that it is given, for runs to call."""

    def plain_function(self, item: Any) -> Callable[..., Any] | None:
        """Returns the function behind an executable of `tl.jit`, or None for any other object."""


class Hooks(Protocol):
    """The module `hooks.py`, as far as the modules that it imports need it.

    Tracing is recursive as Python is: reading an attribute may call a property, which reads others.
    """

    def stand_in_for(self, value: Any, source: Source) -> Any:
        """Returns the stand-in for a value from outside the trace, and adds its guards."""

    def call_from_library(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Traces a call that unconverted code makes, such as that of `map` to its function."""

    def call_method(self, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Traces a call of a list's method."""

    def draw(self, generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Traces a call of a random generator's method."""


@dataclass
class Subject:
    """The settings and the history that all traces of one region share."""

    engine: Engine
    #: Whether the alternative to native code is an error, so that no effort is too great.
    is_strict: bool
    #: Whether the region is a whole call, whose results no Python statement of it will see.
    is_whole: bool
    #: Whether the region is a kernel or an op, which takes any object that holds an array.
    is_op: bool = False
    memory_limit: int | None = None
    #: The outer numbers that traces have read, by label and by occurrence of that label.
    numbers: dict[tuple[str, int], object] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Hook(Holder):
    """Wraps a function of the tracer's own, so that converted code calls it unconverted."""

    function: Callable[..., Any]
    plain_type = BuiltinFunctionType

    def held(self) -> Iterable[object]:
        return [self.function]

    def __bool__(self) -> bool:
        return True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Unread(Holder):
    """The value of an outer variable, item or attribute, before the trace has used it.

    It gets its stand-in and its guards on first use, so what is never read costs a call nothing.
    """

    def __init__(self, member: Member, holder: Source, label: str) -> None:
        self.real, self._member, self._holder, self.label = member.get(), member, holder, label

    @functools.cached_property
    def value(self) -> Any:
        return context().hooks.stand_in_for(self.real, self._source())

    def _source(self) -> Source:
        member, holder, constant = self._member, self._holder, context().guards.constant
        if not holder.code:
            return Source("", self.label, holder.origin, member)
        return Source(code_of(member, holder.code, constant), self.label, holder.origin)

    @property
    def is_read(self) -> bool:
        return "value" in vars(self)

    def held(self) -> Iterable[object]:
        return [self.value] if self.is_read else []


def code_of(member: Member, holder: str, constant: Callable[[Any], str]) -> str:
    """Returns the expression that reads an outer member, given the expression for its holder."""
    kind = None if member.get() is MISSING else type(member.holder)
    if kind is CellType:
        return f"{holder}.cell_contents"
    if kind in (dict, list, tuple):
        return f"{holder}[{constant(member.key)}]"
    return f"{constant(Member)}({holder}, {constant(member.key)}).get()"


class LogEntry(NamedTuple):
    """An outer variable, item or attribute in the log. The trace uses `cell` in its place."""

    holder: Source
    cell: CellType
    start: Unread

    @property
    def is_written(self) -> bool:
        now = Member(self.cell).get()
        return now is not self.start and not (self.start.is_read and now is self.start.value)


def is_numeric(item: Any) -> bool:
    """Whether a real object is a Python number, or a NumPy scalar or array of numbers."""
    kind = type(item)
    is_array = kind is np.ndarray or issubclass(kind, np.generic)
    return kind in NUMBER_DTYPES or (is_array and item.dtype.kind in "biufc")


class PythonRecorder(Recorder):
    """The state of a trace of converted Python code: its graph, guards and log of writes."""

    is_converted = True

    def __init__(self, subject: Subject, hooks: Hooks) -> None:
        super().__init__(subject.engine.keep, Graph())
        self.hooks = hooks
        self.subject, self.guards, self.memory_limit = subject, Guards(), subject.memory_limit
        self._root = Graph(self.graph.shapes, nodes=self.graph.nodes)
        self.log: dict[Member, LogEntry] = {}
        #: The members in the order of their first writes, with the statement of their last.
        self.written: dict[Member, int | None] = {}
        #: The stand-in of each real object, and the source of each stand-in, both by id.
        self.stand_ins: dict[int, Any] = {}
        self.sources: dict[int, tuple[object, Source]] = {}
        #: The arrays among the inputs by position, and the code for those that NumPy can view.
        self.inputs: dict[int, Storage] = {}
        self.viewable: dict[Storage, str] = {}
        #: The random generators that the trace draws from, by id: each one's source and address.
        self.generators: dict[int, tuple[Source, Value]] = {}
        #: Whether a `while` is being traced. Guards on its trips would need a variant for each
        #: count.
        self.is_in_while = False
        self.has_try = False
        self.heaps: list[Value] = []
        #: Whether an input is a copy of the arrays in a list, which no update would reach.
        self.has_copied_arrays = False
        #: How many lists each call copies into arrays.
        self.copied_lists = 0
        #: For each open `for`: the traced lists that it has read, with their lengths then.
        self.iterated: list[list[tuple[TracedList, object]]] = []
        #: The functions that the traced code has defined, by id.
        self.defined: dict[int, FunctionType] = {}
        #: The types of other libraries' arrays among the inputs, and whether a method was used
        #: that such a type may have in another sense.
        self.foreign_types: set[type] = set()
        self.uses_numpys_methods = False
        #: The functions and branches that are being traced, and what each loop last carried.
        self.open_calls: list[CodeType] = []
        self.open_branches: list[CodeType] = []
        self.carried: dict[CodeType, tuple[list[Member], list[Storage]]] = {}
        #: The trips that have been traced, and each loop and count that was too long to unroll.
        self.trips = 0
        self.long_loops: set[tuple[CodeType, Int | None]] = set()
        #: The numbers of the region's statements that have been traced.
        self.reached: set[int] = set()
        #: In a survey, which goes on after a graph break: the error of each statement reached.
        self.survey: dict[int, Exception | None] | None = None
        #: Whether a `raise` under a condition becomes a check, and not a graph break.
        self.checks_raises = True
        self._effort, self._labels = 0, Counter[str]()
        self.recursion = self.unrolled(itertools.count())

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.hooks.call_from_library, function)

    def new_heap(self) -> Value:
        with self.at_root():
            self.heaps.append(self.graph.add(OpenHeap()))
        return self.heaps[-1]

    def is_pure(self, op: UserCall) -> bool:
        return hazards.is_pure(op, self.subject.engine.draws)

    def prefer_python(self, condition: Int) -> None:
        can_choose = not (self.subject.is_strict or sym.is_data_dependent(condition))
        if can_choose and self.graph.shapes.guard(condition):
            raise graph_break("the library's own code is faster at this size")

    def repeated(self, items: Sequence[Any], count: Int) -> Any:
        if type(items) is not list or len(items) != 1 or isinstance(count, int):
            return None
        return TracedList(sym.clamp(count, 0, sym.SIZE_LIMIT), items[0])

    def listed(self, vector: Any) -> Any:
        is_plain = vector.dtype.kind in "bifc" and vector.dtype.char not in "gG"
        if vector.ndim != 1 or isinstance(vector.value.size, int) or not is_plain:
            return None
        return TracedList.of_array(vector, NUMBER_TYPES[vector.dtype.kind])

    def is_changing(self, source: Source, value: object) -> bool:
        """Whether a number should be an input of the graph, and not a constant.

        An argument is one. A global or a cell is one once two traces have seen it differ.
        """
        if source.origin is not Origin.OUTER:
            return source.origin is Origin.ARGUMENT
        numbers, key = self.subject.numbers, (source.label, self._labels[source.label])
        self._labels[source.label] += 1
        if not is_same(numbers.setdefault(key, value), value):
            numbers[key] = _CHANGES
        return numbers[key] is _CHANGES

    def spend(self, effort: int) -> None:
        """Counts the work of tracing, dropped attempts included, and gives up past the budget."""
        self._effort += effort
        most = _MOST_EFFORT - self.graph.added if self._has_arrays else _MOST_SCALAR_EFFORT
        if self._effort > most:
            self.give_up()

    def give_up(self) -> None:
        """Raises `TooLongError`, unless the region is strict."""
        if not self.subject.is_strict:
            self._effort = _MOST_EFFORT
            error = TooLongError(f"{users_line()}: it would take too long to trace")
            error.is_quiet = not self._has_arrays
            raise error

    @property
    def _has_arrays(self) -> bool:
        return bool(self.inputs or self.promoted or self.writes)

    def unrolled(self, items: Iterable[_T]) -> Iterator[_T]:
        return self._within_budget(iter(items))

    def _within_budget(self, items: Iterator[_T]) -> Iterator[_T]:
        budget = _STRICT_UNROLLING_BUDGET if self.subject.is_strict else _UNROLLING_BUDGET
        start = self.graph.added
        for trips, item in enumerate(items):
            if self.graph.added - start + trips > budget * (10 if trips <= _FEW_TRIPS else 1):
                raise refusal("a loop or a recursion is too long to unroll")
            self.spend(1)
            yield item

    def cell(self, member: Member, holder: Source, label: str) -> CellType:
        """Returns the cell that the trace reads and writes in place of an outer member."""
        if member not in self.log:
            start = Unread(member, holder, label)
            self.log[member] = LogEntry(holder, cell := CellType(start), start)
            self.outer[id(member.holder)] = member.holder
            for scope in self.scopes:
                if scope.snapshot:
                    scope.snapshot.add([cell])
        return self.log[member].cell

    def require_same(self, cell: CellType, holder: Source) -> None:
        """Guards that a cell which the trace has reached by two paths is one in every call."""
        if (first := self.log[Member(cell)].holder).code != holder.code:
            a, b = (source.code or self.guards.constant(cell) for source in (first, holder))
            self.guards.check(f"{a} is {b}")

    def write(self, member: Member, holder: Source, label: str, value: object) -> None:
        """Logs an assignment to an outer member, which each call applies after its run."""
        cell = self.cell(member, holder, label)
        if not self.log[member].is_written:  # An attempt that was dropped may have written it.
            self.written.pop(member, None)
        Member(cell).set(value)
        self.written[member] = self.statement

    def has_changed(self, label: str, value: object) -> bool:
        """Whether an earlier trace of the region has found another value under this label."""
        return self.is_changing(Source("", label, Origin.OUTER), value)

    @contextlib.contextmanager
    def at_root(self) -> Iterator[None]:
        """Records nodes ahead of any open branch or loop, for values that must outlive it."""
        with self.graph.region(self._root), self.setting(scopes=self.scopes[:1]):
            yield

    def snapshot(self, *roots: object) -> Snapshot:
        lists = (x for x in self.stand_ins.values() if hasattr(type(x), "is_list"))
        return super().snapshot(*roots, *lists, *(entry.cell for entry in self.log.values()))


def context() -> PythonRecorder:
    """Returns the recorder of the trace of Python code that is in progress."""
    return cast(PythonRecorder, recorder())
