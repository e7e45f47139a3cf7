"""The Python values from outside that a trace has read. A plan serves only while they stay."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from types import CellType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...members import MISSING, Member, contents
from ...tree import Static

_BY_VALUE = bool, int, float, complex, str, bytes, tuple, frozenset, np.generic, MethodType


def is_same(a: Any, b: Any) -> bool:
    """Whether no program could tell them apart, except by `is`."""
    if a is b or type(a) is not type(b) or not issubclass(type(a), _BY_VALUE):
        return a is b
    return (
        len(a) == len(b) and all(map(is_same, a, b))
        if isinstance(a, tuple)
        else Static(a) == Static(b)
    )


def _flat(holder: Any) -> list[Any]:
    if type(holder) is list:
        return holder
    members = contents(holder) or {}
    return [*members, *members.values()]


class Row(NamedTuple):
    """As `abi.WATCH` has it."""

    holder: int
    key: int
    expected: int


class Watches:
    def __init__(self) -> None:
        self.members: dict[Member, Any] = {}
        #: By identity, the containers of which any part may have been read.
        self.wholes: dict[int, tuple[Any, list[Any]]] = {}
        self._first: dict[int, tuple[Any, list[Any]]] = {}
        #: Whether two arguments, by their positions, are one object.
        self.identities: dict[tuple[int, int], bool] = {}

    def remember(self, holder: Any) -> tuple[Any, list[Any]]:
        """To be called before the trace changes a container, in case it reads that later."""
        if id(holder) not in self._first:
            self._first[id(holder)] = holder, list(_flat(holder))
        return self._first[id(holder)]

    def add_whole(self, holder: Any) -> None:
        self.wholes[id(holder)] = self.remember(holder)

    def changed(self) -> list[Member]:
        return [
            member for member, value in self.members.items() if not is_same(member.get(), value)
        ]

    def __call__(self, inputs: Sequence[Any] = ()) -> bool:
        """Whether all is as it was, for a call with these inputs."""
        for (first, second), is_one in self.identities.items():
            if second < len(inputs) and (inputs[first] is inputs[second]) != is_one:
                return False
        return not self.changed() and all(itertools.starmap(_is_whole, self.wholes.values()))

    def rows(self) -> list[Row]:
        """What compiled code can check by identity. If that fails, it calls this object."""
        rows, needs_python = [], bool(self.wholes or self.identities)
        for member, value in self.members.items():
            holder, expected = member.holder, 0 if value is MISSING else id(value)
            holder = vars(holder) if type(holder) is ModuleType and expected else holder
            if type(holder) is dict:
                rows.append(Row(id(holder), id(member.key), expected))
            elif type(holder) is CellType:
                rows.append(Row(id(holder), 0, expected))
            else:
                needs_python = True
        return [Row(0, 0, 0)] if needs_python else rows


def _is_whole(holder: Any, before: list[Any]) -> bool:
    now = _flat(holder)
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(is_same, now, before))
    )
