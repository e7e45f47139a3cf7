"""A trace's assumptions about the values outside it, as code that each call checks."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from ...base.members import MISSING, Member
from ...base.tree import Static

_BY_VALUE = bool, int, float, complex, str, bytes, tuple, frozenset, range, np.generic, np.dtype
_RECOGNISING_LINES = 24
_WORD = ctypes.sizeof(ctypes.c_void_p)


#: A generated function of a call's `roots` and `named`. It returns None if a guard fails.
Fetch = Callable[[Sequence[Any], Mapping[str, Any] | None], Any]


def is_same(a: Any, b: Any) -> bool:
    """Whether no program could tell two values apart, except by `is`."""
    if a is b or type(a) is not type(b) or not issubclass(type(a), _BY_VALUE):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return Static(a) == Static(b)


class Origin(Enum):
    """Where the path to an outer value starts, which decides if its numbers are constants."""

    #: Numbers are inputs of the graph.
    ARGUMENT = auto()
    #: A global, a class or a closure. Numbers are constants until they are seen to change.
    OUTER = auto()
    #: Numbers are constants.
    STATIC = auto()


class Source(NamedTuple):
    """How each call finds a value. `code` is an expression, and `label` the user's name for it."""

    code: str
    label: str
    origin: Origin
    #: Set if the value lies in a holder that is the same object in every call.
    member: Member | None = None
    #: Whether the value is one of the call's own arguments.
    is_direct: bool = False
    #: Whether the value is the cell of a driver's variable, which is distinct from all others.
    is_own: bool = False

    def part(self, code: str, label: str) -> Source:
        """Returns the source of an item or attribute, given suffixes for its code and label."""
        return Source(self.code + code, self.label + label, self.origin)


class Script:
    """The lines of a generated function. Objects, and users' text, reach it only by name."""

    def __init__(self, prefix: str) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._prefix, self._serials = prefix, itertools.count()
        self._names: dict[int, str] = {}

    def constant(self, item: object) -> str:
        """Returns the name by which the generated code refers to an object."""
        name = self._names.setdefault(id(item), f"{self._prefix}_{len(self._names)}")
        self.constants[name] = item
        return name

    def variable(self) -> str:
        """Returns a new variable's name."""
        return f"{self._prefix}{next(self._serials)}"

    def bind(self, code: str) -> str:
        """Adds a line that assigns `code` to a new variable, and returns the variable's name."""
        self.lines.append(f"{(name := self.variable())} = {code}")
        return name

    @property
    def key(self) -> Hashable:
        """A value that is equal for two scripts which do the same."""
        return tuple(self.lines), Static(tuple(self.constants.values()))


def define(parameters: str, lines: Sequence[str], *scripts: Script) -> Callable[..., Any]:
    """Compiles `lines` as the body of a function, whose globals are the scripts' constants."""
    namespace = {name: x for script in scripts for name, x in script.constants.items()}
    source = "\n    ".join([f"def generated({parameters}):", *lines])
    exec(compile(source, "<guards>", "exec"), namespace)
    return namespace.pop("generated")


def as_tuple(codes: Sequence[str]) -> str:
    return f"({''.join(f'{code}, ' for code in codes)})"


class WatchRow(NamedTuple):
    """One watch as compiled code reads it: a row of `abi.WATCH`."""

    holder: int
    key: int
    expected: int


class Watches(dict[Member, object]):
    """The guards on globals, cells, classes and functions, which compiled code checks."""

    def __call__(self, inputs: Sequence[Any] = ()) -> bool:
        """Whether all watched values are still equal, once compiled code finds one replaced."""
        return all(is_same(member.get(), value) for member, value in self.items())

    def rows(self) -> list[WatchRow]:
        return [_row(member, value) for member, value in self.items()]


def _row(member: Member, value: object) -> WatchRow:
    holder, expected = member.holder, 0 if value is MISSING else id(value)
    if type(holder) is CellType:
        return WatchRow(id(holder), 0, expected)
    if type(holder) is FunctionType:  # Its field is read as though it were that of a cell.
        return WatchRow(
            id(holder) + _field_distance(member.key), 0, 0 if value is None else expected
        )
    if isinstance(holder, type):
        [holder] = gc.get_referents(vars(holder))
    return WatchRow(id(holder), id(member.key), expected)


@functools.cache
def _field_distance(name: str) -> int:
    """Returns the offset of a field in a function object, less that of the contents in a cell."""

    def sample(a: int = 0, *, b: int = 0) -> None: ...

    def offset(holder: object, field: object) -> int:
        words = (ctypes.c_size_t * (type(holder).__basicsize__ // _WORD)).from_address(id(holder))
        return list(words).index(id(field)) * _WORD

    return offset(sample, getattr(sample, name)) - offset(CellType(sample), sample)


class Guards(Script):
    """Writes the function that checks a call's values, and fetches the graph's inputs from them.

    That function takes the call's `roots` and `named`. It returns the inputs and the objects that
    the results need, or None if a guard fails.
    """

    def __init__(self) -> None:
        super().__init__("v")
        self.watches = Watches()
        #: The lines that only choose and convert inputs, and so do not tell plans apart.
        self.inputs = Script("i")
        #: The code, dtype and rank of each array among the first inputs.
        self._array_types: list[tuple[str, np.dtype, int]] = []
        self._all_lines: dict[str, None] = {}
        self._sources: list[Source] = []
        self._leaves: list[str] = []

    def bind(self, code: str) -> str:
        name = super().bind(code)
        self._all_lines[self.lines[-1]] = None
        return name

    def bound(self, source: Source) -> Source:
        """Returns `source` with its code bound to a variable, so a call evaluates it once."""
        return (
            source if source.code.isidentifier() else source._replace(code=self.bind(source.code))
        )

    def check(self, condition: str, *, is_native: bool = False) -> None:
        """Adds a guard.

        `is_native` says that the native call also refuses an input that fails it.
        """
        if (line := f"if not ({condition}): return None") not in self._all_lines:
            self._all_lines[line] = None
            self.lines += [] if is_native else [line]

    def check_type(self, source: Source, kind: type, *, is_native: bool = False) -> None:
        name = (self.inputs if is_native else self).constant(kind)
        self.check(f"type({source.code}) is {name}", is_native=is_native)

    def pin(self, source: Source, value: object) -> None:
        """Limits the variant to calls in which `source` has `value`."""
        if source.member:
            if type(source.member.holder) is not tuple:
                self.watches[source.member] = value
        elif type(value) is str:
            name = self.constant(value)
            self.check(f"type({source.code}) is str and {source.code} == {name}")
        elif type(value) is not bool and issubclass(type(value), _BY_VALUE):
            name, same = self.constant(value), self.constant(is_same)
            self.check(f"{source.code} is {name} or {same}({source.code}, {name})")
        else:
            self.check(f"{source.code} is {self.constant(value)}")

    def add_input(self, source: Source, convert: Callable[[Any], Any] | None) -> None:
        """Makes `source` the graph's next input, passed through `convert` if there is one."""
        self._sources.append(source)
        self._leaves.append(
            f"{self.inputs.constant(convert)}({source.code})" if convert else source.code
        )

    def note_array(self, code: str, dtype: np.dtype, rank: int) -> None:
        """Notes an input's dtype and rank for `recogniser`, which makes no native call."""
        if len(self._all_lines) < _RECOGNISING_LINES:
            self._array_types.append((code, dtype, rank))

    def takes_just(self, count: int) -> bool:
        """Whether the inputs are the call's `count` arguments, and nothing else needs checking."""
        arguments = [f"v{position} = roots[{position}]" for position in range(count)]
        codes = [source.code for source in self._sources]
        return self.lines == arguments and codes == [f"v{position}" for position in range(count)]

    @property
    def key(self) -> Hashable:
        return super().key, tuple(source.code for source in self._sources)

    @property
    def input_key(self) -> Hashable:
        """A value that is equal for two traces which check and fetch their inputs alike."""
        return tuple(self._all_lines), tuple(self._leaves), self.inputs.key

    def fetcher(self, kept: Sequence[str]) -> Fetch:
        """Returns the generated function.

        `kept` has the code of the objects that the results need.
        """
        return self._function(f"{as_tuple(self._leaves)}, {as_tuple(kept)}")

    def recogniser(self) -> Fetch:
        """Returns a test for the calls that are likely to meet the same graph break as this one.

        A false match only leaves a call to Python, so it checks just the first guards, and the
        watches that are cheap and likely to change.
        """
        self._all_lines = dict.fromkeys(itertools.islice(self._all_lines, _RECOGNISING_LINES))
        for member, value in itertools.islice(self.watches.items(), _RECOGNISING_LINES):
            holder, key = self.constant(member.holder), self.constant(member.key)
            codes = {dict: f"{holder}[{key}]", CellType: f"{holder}.cell_contents"}
            if value is not MISSING and (code := codes.get(type(member.holder))):
                self.pin(Source(code, "", Origin.OUTER), value)
        for code, dtype, rank in self._array_types:
            self.check(f"{code}.dtype == {self.constant(dtype)} and {code}.ndim == {rank}")
        return self._function("True")

    def _function(self, result: str) -> Fetch:
        body = (f"    {line}" for line in (*self._all_lines, f"return {result}"))
        lines = ["try:", *body, "except Exception:", "    return None"]
        return define("roots, named", lines, self, self.inputs)
