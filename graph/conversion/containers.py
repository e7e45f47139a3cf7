"""Stand-ins for lists and dicts from outside a trace.

A read of an item becomes a guard or an input, and a write goes into the log.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from ...base.members import MISSING, Holder, Member
from ..contents import number_contents
from ..lists.columns import Contents, ItemField
from ..lists.items import UNLIKE, ItemForm
from ..lists.tables import Table, TableRow, is_table, promoted_table
from ..lists.traced_list import TracedList, promoted, promoted_with, replace
from ..symbolic import INT_MAX, SIZE_LIMIT, Sym, clamp, is_data_dependent
from ..tracing.integers import integer, pinned
from ..tracing.mixed import MOST_EXACT, TYPES, Mixed
from ..tracing.operands import as_tensor, current, holds_traced
from ..tracing.recorder import graph_break, refusal
from ..tracing.tensor import Tensor
from . import known
from .context import context, is_numeric
from .guards import Origin, Source
from .inputs import new_input
from .variables import MaybeValue, read, settled

# Each item that is read adds a guard to every call, so Python does better with a longer container.
_MOST_ITEMS = 256
# A list this short is program structure, such as layers, unless its length changes between calls.
_MOST_STRUCTURAL = 8
# Arrays of more elements are not worth copying into one.
_MOST_ELEMENTS = 1024
# Copying this many items takes as long as one trip in Python; a `while` is taken to make this many
# trips.
_ITEMS_PER_READ, _LIKELY_TRIPS = 32, 32
_CHANGING = "append", "clear", "extend", "pop", "reverse"


class Outer(Holder):
    """The stand-in for a mutable object from outside, which the trace never touches."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, real: Any, source: Source) -> None:
        self.real, self.source, self.plain_type = real, source, type(real)
        #: Whether the trace has relied on which members it has.
        self.is_listed = False

    def held(self) -> Iterable[object]:
        return ()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise graph_break(f"copying {self.source.label} has no native form")

    def __format__(self, specification: str) -> NoReturn:
        raise graph_break(f"formatting {self.source.label} as text has no native form")


class _Container(Outer):
    #: The methods that a trace can call.
    methods: tuple[str, ...]

    def opened(self) -> Any:
        """Returns a real container that holds the stand-ins of the items."""
        raise NotImplementedError

    def copy(self) -> Any:
        return self.opened()

    def _get(self, key: object) -> Any:
        member, label = Member(self.real, key), f"{self.source.label}[{key!r}]"
        return settled(Member(context().cell(member, self.source, label)).get())

    def _set(self, key: object, value: object) -> None:
        context().write(Member(self.real, key), self.source, f"{self.source.label}[{key!r}]", value)

    def _list_members(self, code: str, expected: object) -> None:
        """Guards the container's length or keys: the expression `code` must equal `expected`."""
        if len(self.real) > _MOST_ITEMS and not context().subject.is_strict:
            raise refusal(f"{self.source.label} has over {_MOST_ITEMS} items; use an array")
        self.is_listed = True
        context().guards.pin(Source(code, "", self.source.origin), expected)

    def __bool__(self) -> bool:
        return len(self) > 0

    def __len__(self) -> int:
        raise NotImplementedError

    def __eq__(self, other: object) -> Any:
        return opened(self) == opened(other)

    def __ne__(self, other: object) -> Any:
        return opened(self) != opened(other)

    def _changes(self, *arguments: Any) -> NoReturn:
        raise graph_break(f"{self.source.label} is changed in a way that has no native form")

    __iadd__ = __imul__ = __ior__ = _changes


class OuterList(_Container):
    """The stand-in for a list from outside.

    Its items are read one by one, until it has to become a traced list as a whole.
    """

    methods = "append", "copy", "extend"
    is_list = True

    def __init__(self, real: Any, source: Source) -> None:
        super().__init__(real, source)
        self._appended: list[Any] = []

    def held(self) -> Iterable[object]:
        return [self._appended]

    @property
    def appended(self) -> Any:
        return current(self._appended)

    def opened(self) -> Any:
        return self.traced() if self.is_array else list(self)

    def copy(self) -> Any:
        return self.traced().copy() if self.is_array else list(self)

    def as_array(self) -> Any:
        return as_tensor(opened(self))

    @functools.cached_property
    def _has_changed(self) -> bool:
        return context().has_changed(f"len({self.source.label})", len(self.real))

    @property
    def _varies(self) -> bool:
        """Whether the list's length is data, and not part of the program's structure."""
        is_data = self._has_changed or len(self.real) > _MOST_STRUCTURAL
        return is_data and self.source.origin is not Origin.STATIC

    @functools.cached_property
    def _kinds(self) -> frozenset[type]:
        """The items' types if they can be an array's rows or are all None; else an empty set."""
        kinds = frozenset(map(type, self.real))
        if kinds == {np.ndarray}:
            first, forms = self.real[0], {(x.dtype, x.shape) for x in self.real}
            is_small = is_numeric(first) and first.size <= _MOST_ELEMENTS
            return kinds if len(forms) == 1 and first.dtype.isnative and is_small else frozenset()
        if kinds == {list}:
            is_even = len(set(map(len, self.real))) == 1
            return kinds if is_even and _kinds_of_numbers(_cells(self.real)) else frozenset()
        return kinds if kinds == {type(None)} else _kinds_of_numbers(self.real)

    @property
    def is_array(self) -> bool:
        """Whether the list is better copied into an array than read item by item."""
        return self._varies and self._can_trace and list not in self._kinds

    @property
    def is_table(self) -> bool:
        """Whether the list holds lists of numbers, and is better copied into one array."""
        return self._varies and self._can_trace and list in self._kinds

    @property
    def _can_trace(self) -> bool:
        return bool(self._kinds) and not self._appended and not self._is_written

    @property
    def _is_written(self) -> bool:
        return any(member.holder is self.real for member in context().written)

    def traced(self) -> Any:
        """Returns the list as a traced list or a table. Each call then copies it into an array."""
        if (found := current(self)) is not self:
            return found
        if not self._can_trace:
            raise refusal(f"{UNLIKE}, and {self.source.label} does not")
        return promoted_with(self, context().scopes[0], self._as_input)

    def _as_input(self) -> Any:
        trace, kinds, self.is_listed = context(), self._kinds, True
        if list in kinds:
            return self._as_table()
        if type(None) in kinds:
            trace.guards.check(f"{trace.guards.constant(_are_none)}({self.source.code})")
            made = TracedList(integer(self._length()), None)
        else:
            made = _input_list(self.source, self.real, kinds)
        trace.has_copied_arrays |= np.ndarray in kinds
        made.arrays.shares, made.outer = np.ndarray in kinds, (self, made.size.cell_contents)
        return made

    def _as_table(self) -> Table:
        trace, code, cells = context(), self.source.code, _cells(self.real)
        source = self.source._replace(code=f"{trace.guards.constant(_cells)}({code})")
        first = Source(f"len({code}[0])", f"len({self.source.label}[0])", Origin.ARGUMENT)
        items = _input_list(trace.guards.bound(source), cells, _kinds_of_numbers(cells))
        sizes = self._length(), trace.hooks.stand_in_for(len(self.real[0]), first)
        made = Table(items, *(clamp(integer(size), 0, SIZE_LIMIT) for size in sizes))
        made.outer = self
        for position, row in enumerate(self.real):
            if (seen := trace.stand_ins.get(id(row))) is not None:
                if current(seen) is not seen or seen._appended or seen._is_written:
                    raise refusal(f"{seen.source.label} changes before its list of lists is read")
                trace.guards.check(f"{seen.source.code} is {code}[{position}]")
                replace(seen, TableRow(made, position))
        return made

    def indexed(self) -> Any:
        """Returns `traced()` for an index that is computed at run time.

        It breaks the graph for a few reads of a long list, which Python does faster than the copy.
        """
        trace = context()
        trips = [scope.snapshot.trips for scope in trace.scopes if scope.snapshot]
        counts = [_LIKELY_TRIPS if x is None else x for x in trips if not isinstance(x, Sym)]
        if len(counts) == len(trips) and not trace.subject.is_strict:
            reads = math.prod(counts)
            most = _MOST_ITEMS + _ITEMS_PER_READ * reads
            most //= max(len(self.real[0]), 1) if list in self._kinds else 1
            trace.guards.check(f"(len({self.source.code}) <= {most}) == {len(self.real) <= most}")
            if len(self.real) > most:
                raise graph_break(
                    f"{self.source.label} is too long to copy for a few of its items; use an array"
                )
        return self.traced()

    def _length(self) -> Any:
        source = Source(f"len({self.source.code})", f"len({self.source.label})", Origin.ARGUMENT)
        return context().hooks.stand_in_for(len(self.real), source)

    def length(self) -> Any:
        """Traces `len`.

        The result is an input if the length varies, and otherwise a guarded constant.
        """
        is_data = self._varies and (self._has_changed or bool(self._kinds))
        if not is_data and type(self.appended) is list:
            return len(self)
        self.is_listed, more = True, self.appended
        return self._length() + (len(more) if type(more) is list else more.size.cell_contents)

    def append(self, item: object) -> None:
        self._grown(item).append(item)

    def extend(self, items: Any) -> None:
        if type(items) is TracedList and type(self.appended) is list:
            promoted(self._appended, context().scopes[0])
        if type(items) is TracedList:
            self.appended.extend(items)
        for item in () if type(items) is TracedList else list(items):
            self.append(item)

    def __iadd__(self, items: object) -> OuterList:  # type: ignore[override]
        self.extend(items)
        return self

    def _grown(self, item: object) -> Any:
        """Returns the list of appended items, promoted if a branch or loop is to append `item`."""
        if not context().is_in_body or type(self.appended) is TracedList:
            return self.appended
        return promoted(self._appended, context().scopes[0], item)

    def __len__(self) -> int:
        if self._has_changed and _is_in_driver():
            raise graph_break(f"the length of {self.source.label} keeps changing")
        self._list_members(f"len({self.source.code})", len(self.real))
        return len(self.real) + len(self.appended)

    def __iter__(self) -> Iterator[Any]:
        return map(
            self.__getitem__, itertools.takewhile(lambda i: i < len(self), itertools.count())
        )

    def __getitem__(self, index: Any) -> Any:
        if type(self.appended) is TracedList and not self.real:
            context().guards.check(f"not {self.source.code}")
            return self.appended[index]
        is_from_end = type(index) is int and index < 0 and self._varies
        if is_from_end and type(self.appended) is list and not self._is_written:
            if -index <= len(self.appended):
                return read(self.appended[index])
            context().guards.check(f"len({self.source.code}) >= {-index - len(self.appended)}")
            if not context().is_in_body:
                return read(self._get(index + len(self.appended)))
        if self.is_array and (is_from_end or isinstance(index, slice)):
            return self.indexed()[index]
        if isinstance(index, slice):
            return list(self)[index]
        if (position := self._position(index)) < len(self.real):
            return read(self._get(position))
        return read(self.appended[position - len(self.real)])

    def __setitem__(self, index: object, value: object) -> None:
        if isinstance(index, slice) or (position := self._position(index)) >= len(self.real):
            self._changes()
        self._set(position, value)

    __delitem__ = _Container._changes

    def _position(self, index: object) -> int:
        if 0 <= (index := as_key(index).__index__()) < len(self.real):
            context().guards.check(f"len({self.source.code}) > {index}")
            return index
        return range(len(self))[index]

    def __add__(self, other: object) -> Any:
        return self.opened() + (other.opened() if type(other) is OuterList else other)

    def __mul__(self, other: object) -> Any:
        return self.opened() * other

    __rmul__ = __mul__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*opened(inputs), **options)


class OuterDict(_Container):
    """The stand-in for a dict from outside. Its keys are constants of the trace."""

    methods = "copy", "get", "items", "keys", "values"

    def opened(self) -> dict[Any, Any]:
        return dict(self.items())

    def get(self, key: object, default: object = None) -> Any:
        value = self._get(_hashable(key))
        return default if value is MISSING else read(value)

    def keys(self) -> Any:
        if not all(map(known.is_immutable, self.real)):
            raise graph_break(f"{self.source.label} has keys that are objects")
        self._list_members(f"tuple({self.source.code})", tuple(self.real))
        written = (member.key for member in context().written if member.holder is self.real)
        keys = dict.fromkeys([*self.real, *written])
        return {key: None for key in keys if self._is_untouched(key) or key in self}.keys()

    def _is_untouched(self, key: object) -> bool:
        return Member(self.real, key) not in context().written

    def values(self) -> Any:
        return _DictView(self, lambda key: self[key])

    def items(self) -> Any:
        return _DictView(self, lambda key: (key, self[key]))

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        if type(value := self._get(_hashable(key))) is MaybeValue:
            raise refusal(f"the data decide which keys {self.source.label} has")
        return value is not MISSING

    def __getitem__(self, key: object) -> Any:
        if (value := self._get(key := _hashable(key))) is MISSING:
            raise KeyError(key)
        return read(value)

    def __setitem__(self, key: object, value: object) -> None:
        key = _hashable(key)
        # Where a new key comes in the order of keys would depend on the path.
        if (context().is_in_body or not self._is_untouched(key)) and key not in self:
            raise refusal(
                f"{self.source.label} gets a new key in a branch or loop, or a deleted one again"
            )
        self._set(key, value)

    def __delitem__(self, key: object) -> None:
        self[key]
        if context().is_in_body:
            self._changes()
        self._set(_hashable(key), MISSING)


class _DictView(Holder):
    """The values or items of a dict from outside, each of which is read only when it is reached."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, whole: OuterDict, part: Callable[[Any], Any]) -> None:
        self._whole, self._part = whole, part

    def held(self) -> Iterable[object]:
        return ()

    def __iter__(self) -> Iterator[Any]:
        return map(self._part, self._whole.keys())

    def __len__(self) -> int:
        return len(self._whole)

    def __eq__(self, other: object) -> NoReturn:
        raise graph_break("comparing the values() or items() of a dict has no native form")


def _are_none(items: list[Any]) -> bool:
    return set(map(type, items)) <= {type(None)}


def _stacked(arrays: list[Any]) -> np.ndarray:
    if set(map(type, arrays)) != {np.ndarray} or len({x.dtype for x in arrays}) != 1:
        raise TypeError("expected arrays of one dtype")
    return np.array(arrays)


def _cells(rows: list[Any]) -> list[Any]:
    """Returns the items of equally long lists as one flat list."""
    if set(map(type, rows)) != {list} or len(set(map(len, rows))) != 1:
        raise TypeError("expected lists of one length")
    return list(itertools.chain.from_iterable(rows))


def _kinds_of_numbers(items: list[Any]) -> frozenset[type]:
    """Returns the types of some numbers if one array can hold all exactly, or else an empty set."""
    kinds = frozenset(map(type, items))
    if not (items and is_numeric(items[0])) or np.ndarray in kinds:
        return frozenset()
    if len(kinds) > 1 and not kinds <= {int, float, np.float64}:
        return frozenset()
    most = INT_MAX if len(kinds) == 1 else MOST_EXACT - 1
    fits = int not in kinds or all(abs(x) <= most for x in items if type(x) is int)
    return kinds if fits else frozenset()


def _tagged(tags: dict[type, int], items: list[Any]) -> np.ndarray:
    """Returns real numbers of several types as two rows: their values, and their types' tags."""
    values = np.array([items, list(map(tags.__getitem__, map(type, items)))], float)
    if (abs(values[0][values[1] == TYPES.index(int)]) >= MOST_EXACT).any():
        raise OverflowError("a float would round an integer")
    return values


@functools.cache
def _converter(unboxed: Callable[..., Any], kinds: frozenset[type]) -> Callable[[Any], np.ndarray]:
    if len(kinds) > 1:
        return functools.partial(_tagged, {kind: TYPES.index(kind) for kind in kinds})
    return _stacked if np.ndarray in kinds else functools.partial(unboxed, *kinds)


def _input_list(source: Source, items: list[Any], kinds: frozenset[type]) -> TracedList:
    """Returns a traced list of an input that each call makes by copying the list at `source`."""
    context().copied_lists += 1
    convert = _converter(context().subject.engine.unboxed, kinds)
    array: Any = Tensor(new_input(source, convert(items), convert))
    if len(kinds) == 1:
        return TracedList.of_array(array, next(iter(kinds)))
    form = ItemForm(None, (ItemField(kinds, array.dtype, 0, ()),))
    contents = Contents(array[0], array[1].astype(np.int64))
    return TracedList.of_contents(form, [contents], array.value.shape[1])


def is_computed(index: object) -> bool:
    """Whether an index depends on data, so that no guard can fix it."""
    if type(index) is Mixed and not index.is_integer:
        return True
    index = index.value if type(index) is Mixed else index
    if not isinstance(index, Tensor) or index.ndim or index.dtype.kind not in "biu":
        return False
    known = number_contents(context().graph, index.value)
    return known is None or is_data_dependent(known.item())


def traced_list(items: object, *coming: object) -> Any:
    """Promotes a list, and returns its traced list or table.

    `coming` are items that it will get.
    """
    if type(items) is OuterList:
        return items.indexed()
    if type(items) is not list:
        raise refusal("this use of a list of lists has no native form; use a 2-D array")
    home = context().scopes[context().home_of(items)]
    return (promoted_table if is_table(items, coming) else promoted)(items, home, *coming)


def call_list_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of a list or its stand-in.

    A real list is promoted first if a branch or loop changes it, or if it meets a traced value.
    """
    if type(owner) is list:
        is_changed = name in _CHANGING and context().is_older(owner)
        is_searched = name in ("count", "index") and holds_traced([owner, args])
        if is_changed or is_searched or (name == "extend" and type(args[0]) is TracedList):
            owner = traced_list(owner, *args[: name == "append"])
    elif type(owner) is OuterList and name not in owner.methods:
        owner = owner.indexed()
    if type(owner) in (TracedList, Table, TableRow) and name not in owner.methods:
        raise refusal(f".{name} has no native form for a list that is filled at run time")
    return getattr(owner, name)(*args, **kwargs)


def _is_in_driver() -> bool:
    """Whether Python can take over a single statement, which beats a new variant for each value."""
    subject = context().subject
    return not (subject.is_whole or subject.is_strict)


def as_key(index: object) -> Any:
    """Returns an index of a list or a key of a dict with real numbers, which become guards."""
    if type(index) is tuple:
        return tuple(map(as_key, index)) if holds_traced(index) else index
    index = index.assumed() if type(index) is Mixed and not index.is_integer else index
    index = index.value if type(index) is Mixed else index
    if isinstance(index, Tensor) and index.is_scalar and index.dtype.kind in "biu":
        if (
            isinstance(known := integer(index), Sym)
            and not is_data_dependent(known)
            and _is_in_driver()
        ):
            raise graph_break(
                "a key or an index of a dict or list may differ in each call; use an array"
            )
        number = pinned(integer(index), "a lookup in a list or dict", "make the table an array")
        return index.plain_type(number)
    return index


def _hashable(key: object) -> Any:
    if not known.is_immutable(key := as_key(key)):
        raise graph_break("a dict's key is an object, and not a number, string or tuple of those")
    return key


def opened(item: object) -> Any:
    """Returns a value for code that has no hooks, with real containers in place of stand-ins."""
    item = current(item)
    parts = item.opened() if isinstance(item, _Container) else item
    parts = parts.copy() if type(parts) is TableRow else parts
    if type(parts) is dict:
        made: Any = {key: opened(part) for key, part in parts.items()}
        is_same = all(made[key] is part for key, part in parts.items())
    elif type(parts) is list or isinstance(parts, tuple):
        made = list(map(opened, parts))
        is_same = all(a is b for a, b in zip(made, parts, strict=True))
        made = tuple.__new__(type(parts), made) if isinstance(parts, tuple) else made
    else:
        return parts
    return parts if is_same else made
