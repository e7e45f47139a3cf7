"""The values of variables after a branch or a loop, which may be missing on some paths."""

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
    """A variable that is `value` on the paths where `flag` is true.

    On the others it is `otherwise`, None or `MISSING`; or it has a type that did not merge, and
    `problem` says why.
    """

    flag: Any
    value: Any = None
    otherwise: Any = MISSING
    problem: str = ""

    @staticmethod
    def of(value: object, takes_none: bool = False) -> MaybeValue:
        if type(value := settled(value)) is MaybeValue:
            return value
        if value is MISSING or (value is None and takes_none):
            return MaybeValue(False, None, value)
        return MaybeValue(True, current(value))

    def held(self) -> Iterable[object]:
        return [self.value]

    def simplest(self) -> Any:
        """Returns the plain value if the flag is a constant, and otherwise this object."""
        if self.flag is True:
            return self.value
        return self.otherwise if self.flag is False and not self.problem else self


class PythonResult(Holder):
    """A value that only Python can compute, in a survey for `explain`."""

    def held(self) -> Iterable[object]:
        return ()


class UnknownError(GraphBreakError):
    """A survey for `explain` has reached a statement that reads a `PythonResult`."""


def settled(value: object) -> Any:
    """Returns the contents of a variable, with an `Unread` value replaced by its stand-in."""
    return value.value if type(value) is Unread else value


def read(value: object) -> Any:
    """Returns what a variable or an item stands for at this point of the trace.

    If it may have no value, this adds a check that leaves such a run to Python.
    """
    kind = type(value := settled(value))
    if value is MISSING:
        raise NameError("a variable has no value")
    if kind is PythonResult:
        raise UnknownError("it needs a value that an earlier line computes in Python")
    if kind is str and STAND_IN_MARK in value:
        raise graph_break("formatting a computed value as text has no native form")
    if kind is not MaybeValue:
        return current(value)
    if value.flag is False:
        raise refusal(f"this variable has no single type, because of {value.problem}")
    lack = "is None" if value.otherwise is None else "has no value"
    problem = f"it has another type, because of {value.problem}" if value.problem else f"it {lack}"
    with recorder().call("a variable"):
        speculate(value.flag.value, f"on this path {problem}")
    return value.value


def bound(value: object) -> Any:
    """Returns a variable's contents, and requires only that it is bound.

    Unlike `read`, it lets through a value that is None, or of another type, on some paths.
    """
    value = settled(value)
    is_missing = type(value) is MaybeValue and value.otherwise is MISSING and not value.problem
    return read(value) if is_missing or value is MISSING else value


def is_scalar(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.is_scalar
    return type(item) is Mixed or (is_numeric(item) and type(item) is not np.ndarray)


class Parts(Flattener):
    """Flattens a value into its numbers and arrays.

    A container is taken apart only if `is_private` says that nothing else holds it.
    """

    def __init__(self, is_private: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_private = is_private
        self.containers: list[Any] = []

    def members(self, item: object) -> dict[Any, Any] | None:
        is_container = type(item) in (list, dict) or isinstance(item, Record)
        if not is_container or current(item) is not item or not self._is_private(item):
            return None
        self.recognise_last()
        self.containers.append(item)
        return contents(item)

    def leaf(self, item: object) -> Tree:
        item = item.exact if type(item := current(item)) is HugeInteger else item
        is_huge = type(item) is int and not INT_MIN <= item <= INT_MAX
        is_leaf = isinstance(item, Tensor | Mixed) or (is_numeric(item) and not is_huge)
        return super().leaf(item) if is_leaf else Static(item)


def cells_of(function: Callable[[], Any] | None) -> set[int]:
    """Returns the ids of the cells in a closure, by which converted code names variables."""
    return set(map(id, (function and function.__closure__) or ()))
