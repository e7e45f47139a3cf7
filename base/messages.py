"""How errors and reports write shapes and numbers that are not known yet."""

from collections.abc import Sequence
from typing import Any

from ..errors import InputError, ThunklineError


class CheckWithNumbersError(ThunklineError):
    """A failed size check that the engine recovers from, by the numbers that its message shows."""

    numbers: tuple[Any, ...]


class UnknownNumber:
    """A data-dependent number in a message or a report, which prints as "?"."""

    def __format__(self, specification: str) -> str:
        return format("?", specification.partition(",")[0].partition(".")[0])

    def __repr__(self) -> str:
        return "?"


def describe(dtype: object, shape: Sequence[object]) -> str:
    """Returns an array's type as messages show it, such as "float32[2,?]"."""
    return f"{dtype}[{','.join('?' if size is None else str(size) for size in shape)}]"


def needs_value(name: str) -> InputError:
    return InputError(
        f'input "{name}" decides a size or a branch: expected its value; pass an array for it'
    )
