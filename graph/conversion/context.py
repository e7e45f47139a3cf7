"""What a trace knows of the Python objects around the function, and what it learns for the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np

from ...libraries import is_installed, is_library, is_own, package_of
from ...members import MISSING, Member, contents, has_attributes
from ..calls.generators import is_generator
from ..ir import Graph
from ..tracing.active import Restart
from ..tracing.captures import Captures
from ..tracing.operands import holds_traced
from ..tracing.recorder import Recorder, recorder, refusal
from ..tracing.snapshot import owner_of
from ..tracing.tensor import NUMBER_DTYPES
from .watches import Watches

#: These are traced as a whole, or run as Python tasks.
NUMERICAL = {"numpy", "scipy", "numba"}
# A captured array up to this size is compared afterwards, to find writes that no hook sees.
_MOST_COMPARED_BYTES = 1 << 20
_IMMUTABLE = {*NUMBER_DTYPES, str, bytes, type(None)}


@dataclass
class Lessons:
    """For the calls of one structure."""

    #: Outer members that are taken as arguments. True for one that the function sets.
    variables: dict[Member, bool] = field(default_factory=dict)
    #: Those that change, but that the function needs as constants.
    constants: set[Member] = field(default_factory=set)
    #: Those of the last trace.
    watches: Watches = field(default_factory=Watches)
    #: For each trace in a row that saw random generators move, their states before.
    doubts: list[dict[Any, Any]] = field(default_factory=list)

    def promote_changed(self) -> bool:
        """Makes variables of the numbers and arrays that were rebound. Says whether any was."""
        before = self.watches.members
        changed = [
            member
            for member in self.watches.changed()
            if is_numeric(before[member])
            and is_numeric(member.get())
            and member not in self.constants
        ]
        self.variables |= dict.fromkeys(changed, False)
        self.watches = Watches()
        return bool(changed)

    def demote(self) -> bool:
        demoted = {member for member, is_set in self.variables.items() if not is_set}
        self.variables = {m: is_set for m, is_set in self.variables.items() if is_set}
        self.constants |= demoted
        return bool(demoted)


@dataclass
class Subject:
    """A function to trace, with what all its traces share."""

    function: Callable[..., Any]
    strict: bool
    #: Makes a graph op of a Numba function.
    as_op: Callable[[Any], Callable[..., Any]]
    #: Whether a Numba function may draw random numbers.
    draws: Callable[[Any], bool]
    captures: Captures
    #: What runs have taught: see `SurpriseError`.
    facts: dict[Hashable, Any] = field(default_factory=dict)
    #: The attributes that traces read of plain objects among the arguments.
    attributes: set[str] = field(default_factory=set)
    #: By identity, the outer generators that traces have met.
    generators: dict[int, Any] = field(default_factory=dict)


def is_numeric(item: Any) -> bool:
    kind = type(item)
    is_array = kind is np.ndarray or issubclass(kind, np.generic)
    return kind in NUMBER_DTYPES or (is_array and item.dtype.kind in "biufc")


class PythonRecorder(Recorder):
    def __init__(self, subject: Subject, lessons: Lessons) -> None:
        super().__init__(subject.captures, Graph(), subject.strict)
        self.subject, self.lessons, self.watches = subject, lessons, Watches()
        #: What the variables hold at this point.
        self.variables: list[Any] = []
        self._positions = {member: position for position, member in enumerate(lessons.variables)}
        #: What the outer members that were set held before, and the small captured arrays.
        self.overwritten: dict[Member, Any] = {}
        self.arrays: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        #: By identity: the cells of converted functions, and the attributes that arguments lack.
        self.own_cells: dict[int, Any] = {}
        self.unread: dict[int, tuple[str, ...]] = {}
        #: The branches that are being traced, and what each loop carried the last time.
        self.open_branches: list[CodeType] = []
        self.carried: dict[CodeType, tuple[list[Member], list[Any]]] = {}
        #: The last exception that a `raise` statement has made.
        self.raised: object = None
        self._scanned: dict[int, Any] = {}
        self._package = package_of(getattr(subject.function, "__module__", None))

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        from .calling import call_from_library

        return functools.partial(call_from_library, function)

    def fact(self, key: Hashable) -> Any:
        member = Member(self.subject.facts, key)
        value = self.watches.members.setdefault(member, member.get())
        return None if value is MISSING else value

    def is_users(self, module: Any) -> bool:
        """Whether code of `module` is converted. An installed package's is if it asked for it."""
        package = package_of(module)
        is_asking = package == self._package and is_installed(module) and not is_own(module)
        return (is_asking and package not in NUMERICAL) or not is_library(module)

    def is_outer(self, item: Any) -> bool:
        return id(item) in self.outer or isinstance(item, type | ModuleType)

    def mark_outer(self, item: Any) -> Any:
        if type(item) in _IMMUTABLE or id(item) in self.outer:
            return item
        self.outer[id(item)] = item
        if isinstance(item, np.ndarray):
            self.outer[id(owner_of(item))] = owner_of(item)
            if item.nbytes <= _MOST_COMPARED_BYTES and item.flags.writeable:
                self.arrays[id(item)] = item, item.copy()
        elif is_generator(item):
            self.subject.generators[id(item)] = item
        elif isinstance(item, functools.partial):
            self.mark_outer((item.func, *item.args, *item.keywords.values()))
        elif isinstance(item, tuple):
            for part in item:
                self.mark_outer(part)
        elif isinstance(item, MethodType | BuiltinMethodType) or is_generator(_owner(item)):
            self.mark_outer(item.__self__)
        return item

    def read(self, member: Member, is_watched: bool = True) -> Any:
        """An outer member. What is read only to be updated does not reach the result."""
        if member in self._positions:
            return self.variables[self._positions[member]]
        value = member.get()
        if is_watched:
            if is_numeric(self.overwritten.get(member)) and is_numeric(value):
                self._promote(member)
            # What each call sets before it reads is the function's own.
            is_looked_at = (
                member in self.watches.members or id(member.holder) in self.watches.wholes
            )
            if member in self.overwritten and not is_looked_at:
                return value
            self.watches.members.setdefault(member, value)
        return self.mark_outer(value)

    def write(self, member: Member, value: Any) -> None:
        if member in self._positions:
            if not self.lessons.variables[member]:
                self._promote(member)
            self.variables[self._positions[member]] = value
            return
        before, is_attribute = member.get(), has_attributes(member.holder)
        is_state = is_numeric(before) and is_numeric(value) and before is not value
        if holds_traced(value) or (is_state and (is_attribute or member in self.watches.members)):
            self._promote(member)
        if self.is_in_region and self.is_converted and not self.is_declared:
            raise refusal(
                "this sets a variable outside the function, in a branch or loop of the graph"
            )
        self.overwritten.setdefault(member, before)
        member.set(value)

    def _promote(self, member: Member) -> None:
        self.lessons.variables[member] = True
        raise Restart

    def expose(self, item: Any) -> None:
        """Code that has no hooks may read anything that `item` reaches."""
        pending = [item]
        while pending:
            item = pending.pop()
            if type(item) in _IMMUTABLE or id(item) in self._scanned:
                continue
            if names := self.unread.get(id(item)):
                self.subject.attributes.update(names)
                raise Restart
            is_outer = id(item) in self.outer
            if is_outer or type(item) is FunctionType:
                self._scanned[id(item)] = item
            if isinstance(item, FunctionType | MethodType | functools.partial):
                pending += self._free_values(item)
            elif isinstance(item, tuple):
                pending += item
            elif is_outer and (members := contents(item)) is not None:
                self.watches.add_whole(item)
                pending += map(self.mark_outer, members.values())
            if has_attributes(item) and id(type(item)) not in self._scanned:
                self._scanned[id(type(item))] = type(item)
                pending += (
                    f
                    for name, f in vars(type(item)).items()
                    if name.startswith("__") and isinstance(f, FunctionType)
                )

    def _free_values(self, function: Any) -> Iterator[Any]:
        """Watches what a function that is not converted may read."""
        if isinstance(function, functools.partial):
            yield from (function.func, function.args, tuple(function.keywords.values()))
            return
        if isinstance(function, MethodType):
            yield from (function.__func__, function.__self__)
            return
        if not self.is_users(function.__globals__.get("__name__")):
            return
        names = set(_names_in(function.__code__))
        cells = (cell for cell in function.__closure__ or () if id(cell) not in self.own_cells)
        pending = [
            Member(function.__globals__, name) for name in names & function.__globals__.keys()
        ]
        pending += map(Member, cells)
        seen: set[int] = set()
        while pending:
            member = pending.pop()
            if member in self._positions:
                self.lessons.variables[member] = False
                raise refusal("code that is not converted reads a variable that changes")
            if holds_traced(value := member.get()):
                continue
            self.watches.members.setdefault(member, self.mark_outer(value))
            if (
                isinstance(value, ModuleType)
                and self.is_users(value.__name__)
                and id(value) not in seen
            ):
                seen.add(id(value))
                pending += (Member(value, name) for name in names & vars(value).keys())
            # A list that it may only add to is no input.
            elif not (isinstance(value, list) and "append" in names):
                yield value


def _owner(item: Any) -> Any:
    return getattr(item, "__self__", None) if callable(item) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def names_in(function: Any) -> set[str]:
    code = getattr(function, "__code__", None)
    return set(_names_in(code)) if code else set()


def context() -> PythonRecorder:
    return cast(PythonRecorder, recorder())
