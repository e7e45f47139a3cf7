"""The value of a variable where paths meet: taken apart, and perhaps not there on all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ...errors import InputError, also
from ...members import MISSING, Holder, contents, has_attributes
from ...tree import Flattener, Static, Tree
from ..tracing.operands import current
from ..tracing.promotion import require_true
from ..tracing.recorder import recorder, refusal
from ..tracing.tensor import Tensor
from .context import is_numeric


@dataclass(eq=False)
class Maybe(Holder):
    """`value` if `flag` is true. Otherwise None or nothing, or else what `problem` tells of."""

    flag: Any
    value: Any = None
    otherwise: Any = MISSING
    problem: str = ""

    @staticmethod
    def of(value: Any, takes_none: bool = False) -> Maybe:
        if type(value) is Maybe:
            return value
        if value is MISSING or (value is None and takes_none):
            return Maybe(False, None, value)
        return Maybe(True, current(value))

    def held(self) -> Iterable[Any]:
        return [self.value]

    def simplest(self) -> Any:
        if self.flag is True:
            return self.value
        return self.otherwise if self.flag is False and not self.problem else self

    def __bool__(self) -> bool:
        raise refusal("code that is not converted reads a variable that only some paths bind")


def read(value: Any) -> Any:
    """What a variable or an item stands for at this point."""
    if type(value) is not Maybe:
        return current(value)
    if value.flag is False:
        raise refusal(f"this variable has no single type, because of {value.problem}")
    lack = (
        "is None, which is not for a graph to hold" if value.otherwise is None else "has no value"
    )
    message = f"it has another type, because of {value.problem}" if value.problem else f"it {lack}"
    with recorder().call("a variable"):
        require_true(value.flag.value, f"on this path {message}", also(InputError, NameError))
    return value.value


class Parts(Flattener):
    """Numbers and arrays are the leaves. A container is structure if it `is_private`."""

    def __init__(self, is_private: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_private = is_private
        self.containers: list[Any] = []

    def members(self, item: Any) -> dict[Any, Any] | None:
        is_container = type(item) in (list, dict) or has_attributes(item)
        if not is_container or id(item) in recorder().outer or not self._is_private(item):
            return None
        self.recognise_last()
        self.containers.append(item)
        return contents(item)

    def leaf(self, item: Any) -> Tree:
        item = current(item)
        return super().leaf(item) if isinstance(item, Tensor) or is_numeric(item) else Static(item)


def cells_of(function: Callable[[], Any] | None) -> set[int]:
    """The identities of the variables that a lambda of `rewriting.py` names."""
    return set(map(id, (function and function.__closure__) or ()))
