"""How errors and reports write shapes and numbers that are not known yet."""

from collections.abc import Sequence
from typing import Any

from ..errors import InputError, ThunklineError


class CheckWithNumbersError(ThunklineError):
    """A failed size check that the engine recovers from, by the numbers that its message shows."""

    numbers: tuple[Any, ...]


class Unknown:
    """Stands for a data-dependent number in a message or a report."""

    def __format__(self, specification: str) -> str:
        return format("?", specification.partition(",")[0].partition(".")[0])

    def __repr__(self) -> str:
        return "?"


def describe(dtype: Any, shape: Sequence[Any]) -> str:
    return f"{dtype}[{','.join('?' if size is None else str(size) for size in shape)}]"


def needs_value(name: str) -> InputError:
    return InputError(f'input "{name}" decides a size or a branch: expected its value')
