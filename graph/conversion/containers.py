"""Stand-ins for the lists and dicts outside a trace. Guards read items, and the log sets them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from ...members import MISSING, Holder, Member
from ..tracing.integers import integer, pinned
from ..tracing.mixed import Mixed
from ..tracing.operands import as_tensor, current, holds_traced
from ..tracing.recorder import graph_break, refusal
from ..tracing.tensor import Tensor
from . import known
from .context import context
from .guards import Source
from .variables import Maybe, read, settled

# Each item costs each call a guard, and Python is as quick about a long container.
_MOST_ITEMS = 256


class Outer(Holder):
    """The stand-in for a mutable object from outside, which the trace never touches."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, real: Any, source: Source) -> None:
        self.real, self.source, self.plain_type = real, source, type(real)
        #: Whether the trace has relied on which members it has.
        self.is_listed = False

    def held(self) -> Iterable[Any]:
        return ()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise graph_break(f"{self.source.label} is copied")

    def __format__(self, specification: str) -> NoReturn:
        raise graph_break(f"text is made of {self.source.label}")


class _Container(Outer):
    #: The methods that a trace can call.
    methods: tuple[str, ...]

    def opened(self) -> Any:
        """A real container of the items' stand-ins."""
        raise NotImplementedError

    def copy(self) -> Any:
        return self.opened()

    def _get(self, key: Any) -> Any:
        member, label = Member(self.real, key), f"{self.source.label}[{key!r}]"
        return settled(Member(context().cell(member, self.source, label)).get())

    def _set(self, key: Any, value: Any) -> None:
        context().write(Member(self.real, key), self.source, f"{self.source.label}[{key!r}]", value)

    def _list_members(self, code: str, expected: Any) -> None:
        if len(self.real) > _MOST_ITEMS and not context().subject.is_strict:
            raise refusal(f"{self.source.label} has over {_MOST_ITEMS} items")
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
    methods = "append", "copy", "extend"
    is_list = True

    def __init__(self, real: Any, source: Source) -> None:
        super().__init__(real, source)
        self.appended: list[Any] = []

    def opened(self) -> list[Any]:
        return list(self)

    def as_array(self) -> Any:
        return as_tensor(opened(self))

    def append(self, item: Any) -> None:
        if (trace := context()).is_in_body:
            problem = f"a branch or loop adds to {self.source.label}"
            raise refusal(problem) if trace.subject.is_strict else graph_break(problem)
        self.appended.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items):
            self.append(item)

    def __len__(self) -> int:
        self._list_members(f"len({self.source.code})", len(self.real))
        return len(self.real) + len(self.appended)

    def __iter__(self) -> Iterator[Any]:
        return map(
            self.__getitem__, itertools.takewhile(lambda i: i < len(self), itertools.count())
        )

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.opened()[index]
        if (position := self._position(index)) < len(self.real):
            return read(self._get(position))
        return read(self.appended[position - len(self.real)])

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice) or (position := self._position(index)) >= len(self.real):
            self._changes()
        self._set(position, value)

    __delitem__ = _Container._changes

    def _position(self, index: Any) -> int:
        if 0 <= (index := as_key(index).__index__()) < len(self.real):
            context().guards.check(f"len({self.source.code}) > {index}")
            return index
        return range(len(self))[index]

    def __add__(self, other: Any) -> Any:
        return self.opened() + (other.opened() if type(other) is OuterList else other)

    def __mul__(self, other: Any) -> Any:
        return self.opened() * other

    __rmul__ = __mul__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*opened(inputs), **options)


class OuterDict(_Container):
    methods = "copy", "get", "items", "keys", "values"

    def opened(self) -> dict[Any, Any]:
        return dict(self.items())

    def get(self, key: Any, default: Any = None) -> Any:
        value = self._get(_hashable(key))
        return default if value is MISSING else read(value)

    def keys(self) -> Any:
        if not all(map(known.is_immutable, self.real)):
            raise graph_break(f"{self.source.label} has keys that are objects")
        self._list_members(f"tuple({self.source.code})", tuple(self.real))
        written = (member.key for member in context().written if member.holder is self.real)
        keys = dict.fromkeys([*self.real, *written])
        return {key: None for key in keys if self._is_untouched(key) or key in self}.keys()

    def _is_untouched(self, key: Any) -> bool:
        return Member(self.real, key) not in context().written

    def values(self) -> Any:
        return _View(self, lambda key: self[key])

    def items(self) -> Any:
        return _View(self, lambda key: (key, self[key]))

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __contains__(self, key: Any) -> bool:
        if type(value := self._get(_hashable(key))) is Maybe:
            raise refusal(f"the data decide which keys {self.source.label} has")
        return value is not MISSING

    def __getitem__(self, key: Any) -> Any:
        if (value := self._get(key := _hashable(key))) is MISSING:
            raise KeyError(key)
        return read(value)

    def __setitem__(self, key: Any, value: Any) -> None:
        key = _hashable(key)
        # Where a new key comes in the order of keys would depend on the path.
        if (context().is_in_body or not self._is_untouched(key)) and key not in self:
            raise refusal(
                f"{self.source.label} gets a key in a branch or loop, or one that it lost"
            )
        self._set(key, value)

    def __delitem__(self, key: Any) -> None:
        self[key]
        if context().is_in_body:
            self._changes()
        self._set(_hashable(key), MISSING)


class _View(Holder):
    """The values or items of an outer dict, each read when its turn comes."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, whole: OuterDict, part: Callable[[Any], Any]) -> None:
        self._whole, self._part = whole, part

    def held(self) -> Iterable[Any]:
        return ()

    def __iter__(self) -> Iterator[Any]:
        return map(self._part, self._whole.keys())

    def __len__(self) -> int:
        return len(self._whole)

    def __eq__(self, other: object) -> NoReturn:
        raise graph_break("views of a dict are compared")


def as_key(index: Any) -> Any:
    """An index of a list or a dict, which Python must have as a number."""
    if type(index) is tuple:
        return tuple(map(as_key, index)) if holds_traced(index) else index
    index = index.assumed() if type(index) is Mixed and not is_integer(index) else index
    index = index.value if type(index) is Mixed else index
    if isinstance(index, Tensor) and index.is_scalar and index.dtype.kind in "biu":
        number = pinned(integer(index), "a lookup in a list or dict", "make the table an array")
        return index.plain_type(number)
    return index


def is_integer(scalar: Mixed) -> bool:
    return all(np.dtype(kind).kind in "iu" for kind in scalar.types)


def _hashable(key: Any) -> Any:
    if not known.is_immutable(key := as_key(key)):
        raise graph_break("a key is an object")
    return key


def opened(item: Any) -> Any:
    """A value for code that has no hooks, with real containers in place of their stand-ins."""
    item = current(item)
    parts = item.opened() if isinstance(item, _Container) else item
    if type(parts) is dict:
        made: Any = {key: opened(part) for key, part in parts.items()}
        is_same = all(made[key] is part for key, part in parts.items())
    elif type(parts) is list or isinstance(parts, tuple):
        made = list(map(opened, parts))
        is_same = all(a is b for a, b in zip(made, parts, strict=True))
        made = tuple.__new__(type(parts), made) if isinstance(parts, tuple) else made
    else:
        return item
    return parts if is_same else made
