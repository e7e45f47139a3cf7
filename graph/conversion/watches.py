"""The Python values from outside that a trace has read. A plan serves only while they stay."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from ..tracing.members import Member, contents
from ..tracing.tree import Static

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


class Watches:
    def __init__(self) -> None:
        self.members: dict[Member, Any] = {}
        #: By identity, the containers of which any part may have been read.
        self.wholes: dict[int, tuple[Any, list[Any]]] = {}
        #: Whether two arguments, by their positions, are one object.
        self.identities: dict[tuple[int, int], bool] = {}

    def add_whole(self, holder: Any) -> None:
        self.wholes.setdefault(id(holder), (holder, list(_flat(holder))))

    def changed(self) -> list[Member]:
        return [
            member for member, value in self.members.items() if not is_same(member.get(), value)
        ]

    def hold(self) -> bool:
        return not self.changed() and _are_whole(list(self.wholes.values()))

    def precondition(self) -> Callable[[Sequence[Any]], bool] | None:
        """A test of a call's inputs. Every call makes it, so it is written for speed."""
        readers = [(member.reader, value) for member, value in self.members.items()]
        wholes, identities = list(self.wholes.values()), list(self.identities.items())

        def has_members(inputs: Sequence[Any]) -> bool:
            for read, value in readers:
                if read() is not value and not is_same(read(), value):
                    return False
            return True

        def has_all(inputs: Sequence[Any]) -> bool:
            pairs = (
                (inputs[i] is inputs[j]) == are for (i, j), are in identities if j < len(inputs)
            )
            return has_members(inputs) and _are_whole(wholes) and all(pairs)

        return has_all if wholes or identities else has_members if readers else None


def _are_whole(wholes: list[tuple[Any, list[Any]]]) -> bool:
    for holder, before in wholes:
        now = _flat(holder)
        if len(now) != len(before):
            return False
        if not all(map(operator.is_, now, before)) and not all(map(is_same, now, before)):
            return False
    return True
