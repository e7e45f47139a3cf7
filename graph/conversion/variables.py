"""The value of a variable where paths meet: taken apart, and perhaps not there on all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.members import MISSING, STAND_IN_MARK, Holder, Record, contents
from ...base.tree import Flattener, Static, Tree
from ..symbolic import INT_MAX, INT_MIN
from ..tracing.mixed import Mixed
from ..tracing.operands import current
from ..tracing.promotion import HugeInteger, speculate
from ..tracing.recorder import GraphBreakError, graph_break, recorder, refusal
from ..tracing.tensor import Tensor
from .context import Unread, is_numeric


@dataclass(eq=False, repr=False)
class MaybeValue(Holder):
    """`value` if `flag` is true. Otherwise None or nothing, or else what `problem` tells of."""

    flag: Any
    value: Any = None
    otherwise: Any = MISSING
    problem: str = ""

    @staticmethod
    def of(value: Any, takes_none: bool = False) -> MaybeValue:
        if type(value := settled(value)) is MaybeValue:
            return value
        if value is MISSING or (value is None and takes_none):
            return MaybeValue(False, None, value)
        return MaybeValue(True, current(value))

    def held(self) -> Iterable[Any]:
        return [self.value]

    def simplest(self) -> Any:
        if self.flag is True:
            return self.value
        return self.otherwise if self.flag is False and not self.problem else self


class PythonResult(Holder):
    """In a survey, what a statement that only Python can run has bound."""

    def held(self) -> Iterable[Any]:
        return ()


class UnknownError(GraphBreakError):
    """A survey has come to a statement that needs what only a call can tell."""


def settled(value: Any) -> Any:
    """The contents of a variable, with the stand-in in place of a value from outside."""
    return value.value if type(value) is Unread else value


def read(value: Any) -> Any:
    """What a variable or an item stands for at this point."""
    kind = type(value := settled(value))
    if value is MISSING:
        raise NameError("a variable has no value")
    if kind is PythonResult:
        raise UnknownError("it needs what Python computes")
    if kind is str and STAND_IN_MARK in value:
        raise graph_break("text is made of a value that is known only while the call runs")
    if kind is not MaybeValue:
        return current(value)
    if value.flag is False:
        raise refusal(f"this variable has no single type, because of {value.problem}")
    lack = "is None" if value.otherwise is None else "has no value"
    problem = f"it has another type, because of {value.problem}" if value.problem else f"it {lack}"
    with recorder().call("a variable"):
        speculate(value.flag.value, f"on this path {problem}")
    return value.value


def bound(value: Any) -> Any:
    """Like `read`, but it only requires that there is a value."""
    value = settled(value)
    is_missing = type(value) is MaybeValue and value.otherwise is MISSING and not value.problem
    return read(value) if is_missing or value is MISSING else value


def is_scalar(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.is_scalar
    return type(item) is Mixed or (is_numeric(item) and type(item) is not np.ndarray)


class Parts(Flattener):
    """Numbers and arrays are the leaves. A container is structure if it `is_private`."""

    def __init__(self, is_private: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_private = is_private
        self.containers: list[Any] = []

    def members(self, item: Any) -> dict[Any, Any] | None:
        is_container = type(item) in (list, dict) or isinstance(item, Record)
        if not is_container or current(item) is not item or not self._is_private(item):
            return None
        self.recognise_last()
        self.containers.append(item)
        return contents(item)

    def leaf(self, item: Any) -> Tree:
        item = item.exact if type(item := current(item)) is HugeInteger else item
        is_huge = type(item) is int and not INT_MIN <= item <= INT_MAX
        is_leaf = isinstance(item, Tensor | Mixed) or (is_numeric(item) and not is_huge)
        return super().leaf(item) if is_leaf else Static(item)


def cells_of(function: Callable[[], Any] | None) -> set[int]:
    """The identities of the variables that a lambda of `rewriting.py` names."""
    return set(map(id, (function and function.__closure__) or ()))
