"""The errors that a plan may raise, as templates that a run's numbers fill."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ...base.messages import CheckWithNumbersError
from ...errors import InternalError
from ...jit_kernels.layouts.sequential import WHOLE_LOOP
from ..native.ffi import native, raise_fetched
from ..native.routines import built_in

EVALUATE = built_in("runtime.shape_program", "evaluate")

#: Makes the error from a task's location, its kernel's status and its argument block.
Failure: TypeAlias = Callable[[str, int, np.ndarray], BaseException]


class Formulas(NamedTuple):
    """A shape program for numbers that only Python needs, so that Bind is spared them."""

    code: np.ndarray
    #: The words that it reads, and the register of each.
    words: list[int]
    registers: list[int]

    def evaluate(self, words: np.ndarray) -> np.ndarray:
        registers = np.zeros(len(self.code), np.int64)
        registers[self.registers] = words[self.words]
        native(EVALUATE)(self.code.ctypes.data, len(self.code), registers.ctypes.data)
        return registers


class MessageField(NamedTuple):
    """A number that a message shows: a register, or a word of an argument block."""

    position: int
    is_float: bool = False

    @staticmethod
    def of(columns: np.dtype, name: str) -> MessageField:
        return MessageField((columns.names or ()).index(name))

    def read(self, words: np.ndarray) -> object:
        return (words.view(np.float64) if self.is_float else words).item(self.position)


class Text(NamedTuple):
    """A message template, whose `values` are fields, other texts and constants."""

    template: str
    values: tuple[object, ...]

    def read(self, words: np.ndarray) -> str:
        return self.template.format(*self.read_values(words))

    def read_values(self, words: np.ndarray) -> tuple[object, ...]:
        return tuple(
            x.read(words) if isinstance(x, MessageField | Text) else x for x in self.values
        )


@dataclass(frozen=True)
class Fault:
    """An error that a run may raise: its class, and the template and values of its message."""

    error: type[Exception]
    template: str
    values: tuple[object, ...] = ()

    def exception(self, words: np.ndarray, prefix: str = "") -> Exception:
        text = Text(self.template, self.values)
        error = self.error(prefix + text.read(words))
        if isinstance(error, CheckWithNumbersError):
            error.numbers = text.read_values(words)
        return error

    def __call__(self, location: str, status: int, block: np.ndarray) -> Exception:
        """Returns the error of a failed task, so that a fault serves as a `Failure`."""
        return self.exception(block, f"{location}: ")


@dataclass(frozen=True)
class FailedCheck:
    """The error of a size check in a whole loop, whose block has the words for `formulas`."""

    fault: Fault
    formulas: Formulas

    def __call__(self, block: np.ndarray) -> BaseException:
        return self.fault.exception(self.formulas.evaluate(block))


@dataclass(frozen=True)
class FailedCall:
    """The error of a kernel that a whole loop calls. Its block is at word `first` of the loop's."""

    failure: Failure | None
    location: str
    first: int

    def __call__(self, block: np.ndarray) -> BaseException:
        assert self.failure is not None
        status = block.item(MessageField.of(WHOLE_LOOP, "status").position)
        return self.failure(self.location, status, block[self.first :])


@dataclass(frozen=True)
class LoopFailure:
    """The `Failure` of a generated kernel, whose statuses number the `causes` from 1."""

    causes: list[Callable[[np.ndarray], BaseException]]
    #: The word of the task's block at which the kernel's own begins.
    first: int = 0

    def __call__(self, location: str, status: int, block: np.ndarray) -> BaseException:
        return self.causes[status - 1](block[self.first :])


def interruption(block: np.ndarray) -> BaseException:
    """Returns the exception that a signal handler has raised in a whole loop."""
    parts = (
        MessageField.of(WHOLE_LOOP, name).read(block) for name in ("kind", "error", "traceback")
    )
    try:
        raise_fetched(*parts)
    except BaseException as error:
        return error
    return InternalError("a loop was interrupted without an exception")


def size_out_of_bounds(block: np.ndarray) -> BaseException:
    return InternalError("a size in a loop is out of bounds")
