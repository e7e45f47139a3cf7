"""The symbols of one compiled variant, and what must hold of them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..base.abi import Opcode
from ..base.messages import UnknownNumber, describe
from ..errors import InputError, ThunklineError, UnsupportedError
from . import symbolic
from .symbolic import (
    INT_MAX,
    INT_MIN,
    SIZE_LIMIT,
    Application,
    DataDependent,
    Int,
    Number,
    Shape,
    Sym,
    Symbol,
)

#: Gives the value of a number at some sizes.
Evaluator: TypeAlias = Callable[[Number], Any]
#: Records a condition with the message for its failure, whose `{}`s show the numbers that follow.
Require: TypeAlias = Callable[..., None]


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: Shape

    def describe(self, evaluate: Evaluator) -> str:
        return describe(self.dtype, [evaluate(size) for size in self.shape])


@dataclass(frozen=True, eq=False)
class Message:
    """An error message with a `{}` for each of `values`: symbolic numbers or nested messages."""

    template: str
    values: tuple[Number | Message, ...] = ()

    @staticmethod
    def of(text: str) -> Message:
        return Message(text.replace("{", "{{").replace("}", "}}"))

    @staticmethod
    def of_type(dtype: np.dtype, shape: Shape) -> Message:
        return Message(describe(Message.of(str(dtype)).template, ["{}"] * len(shape)), shape)

    @staticmethod
    def of_operands(types: Sequence[TensorType]) -> Message:
        template = ", ".join(f"input {position} is {{}}" for position in range(len(types)))
        return Message(template, tuple(Message.of_type(x.dtype, x.shape) for x in types))

    def numbers(self) -> Iterator[Number]:
        for value in self.values:
            yield from value.numbers() if isinstance(value, Message) else [value]

    def text(self, evaluate: Evaluator) -> str:
        values = (x.text(evaluate) if isinstance(x, Message) else evaluate(x) for x in self.values)
        return self.template.format(*values)


@dataclass(frozen=True)
class Check:
    """A condition on sizes that Bind tests.

    Without `message` it is a guard, whose failure asks for a new variant.
    """

    condition: Sym
    message: Message | None
    error: type[ThunklineError] = InputError


@dataclass(frozen=True)
class HostRead:
    """A symbol whose value Bind reads from element `index` of input `argument`."""

    symbol: Symbol
    argument: int
    index: int


class Shapes:
    """Symbols with their values in the call being compiled, and the checks in program order.

    A branch or a loop's body has checks of its own, since it may not run, and shares the rest.
    """

    def __init__(self, outer: Shapes | None = None) -> None:
        self.checks: dict[Sym, Check] = {}
        self.reads: list[HostRead] = outer.reads if outer else []
        #: The elements of the values that tasks have read by this point of the program.
        self.task_reads: ChainMap[Any, np.ndarray] = (
            outer.task_reads.new_child() if outer else ChainMap()
        )
        #: Why the variant is limited to some values, for those guards that a user should know of.
        self.reasons: dict[Sym, str] = outer.reasons if outer else {}
        #: The value that some data-dependent sizes usually have. Code that relies on one must check
        #: it.
        self.usual_sizes: dict[Int, int] = outer.usual_sizes if outer else {}
        self._root: Shapes = outer._root if outer else self
        self._examples: dict[Sym, Any] = outer._examples if outer else {}
        self._all_hold = True
        #: Whether the examples are made up, so that a check which they fail is no error.
        self.is_guessed = False

    @property
    def examples_fit(self) -> bool:
        """Whether the examples pass every check. Those that depend on data are made up."""
        return self._root._all_hold

    def new_size(self, example: int) -> Symbol:
        return self.new_variable(example, 0, SIZE_LIMIT)

    def new_variable(self, example: int, low: int, high: int) -> Symbol:
        symbol = Symbol(low, high)
        self._examples[symbol] = example
        return symbol

    def new_index(self, most: int) -> DataDependent:
        """Returns a symbol that counts the trips of a loop, which has at most `most`."""
        symbol = DataDependent(0, min(max(most - 1, 1), SIZE_LIMIT))
        self._examples[symbol] = 1
        return symbol

    def new_data_dependent(self, dtype: np.dtype | None = None) -> DataDependent:
        """Returns a symbol for a size, or a number of `dtype`, that only a run can tell."""
        symbol = DataDependent(0, SIZE_LIMIT) if dtype is None else DataDependent(*_range_of(dtype))
        self._examples[symbol] = 1.0 if symbol.is_float else min(symbol.high, 2)
        return symbol

    def new_like(self, symbol: DataDependent) -> DataDependent:
        """Returns a symbol with the range and the example of `symbol`, for a copy of its node."""
        made = DataDependent(symbol.low, symbol.high, symbol.is_float)
        self._examples[made] = self._examples[symbol]
        return made

    def read(self, argument: int, index: int, example: np.generic) -> Symbol:
        """Returns a symbol for an element of an input, which becomes part of the bind key."""
        symbol = Symbol(*_range_of(example.dtype))
        self._examples[symbol] = (float if symbol.is_float else int)(example.item())
        self.reads.append(HostRead(symbol, argument, index))
        return symbol

    def example(self, number: Number) -> Any:
        return symbolic.evaluate(number, self._examples)

    def require(
        self, condition: Int, message: Message, error: type[ThunklineError] = InputError
    ) -> None:
        if not self.example(condition):
            may_pass = (self is not self._root or self.is_guessed) and isinstance(condition, Sym)
            if not (may_pass or symbolic.is_data_dependent(condition)):
                raise error(message.text(self.known))
            self._root._all_hold = False
        if isinstance(condition, Sym):
            self.checks.setdefault(condition, Check(condition, message, error))

    def guard(self, number: Int, reason: str = "") -> int:
        """Returns the value of `number` in this call, and limits the variant to that value."""
        if symbolic.is_data_dependent(number):
            return self._assume_false(number)
        value: int = self.example(number)
        condition = symbolic.equal(number, value)
        if isinstance(condition, Sym):
            self._root.checks.setdefault(condition, Check(condition, None))
            if reason:
                self.reasons.setdefault(condition, reason)
        return value

    def _assume_false(self, condition: Int) -> int:
        """Returns 0 for a data-dependent equality, and records a check that it is false.

        This replaces a guard, since no other variant can take over once tasks have run. It only
        serves to ask whether a size is 1, which is seldom so.
        """
        problem = "a rank or an axis depends on computed data, but must be known before the run"
        if not (isinstance(condition, Application) and condition.opcode is Opcode.EQUAL):
            raise UnsupportedError(problem)
        advice = Message(f"{problem}; name the axes to squeeze")
        self.require(1 - condition, advice, UnsupportedError)
        return 0

    def known(self, number: Number) -> Any:
        return UnknownNumber() if symbolic.is_data_dependent(number) else self.example(number)


def _range_of(dtype: np.dtype) -> tuple[int, int, bool]:
    return (INT_MIN, INT_MAX, True) if dtype.kind == "f" else (*integer_range(dtype), False)


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_shapes(require: Require, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: Shape = (1,) * rank
    for shape in shapes:
        sizes = []
        for a, b in zip(result, with_rank(shape, rank), strict=True):
            size = symbolic.broadcast(a, b)
            absorbed = isinstance(a, Sym) and isinstance(b, Sym) and size in (a, b)
            if not (absorbed or a == b or 1 in (a, b)):
                ones = symbolic.equal(a, 1), symbolic.equal(b, 1)
                condition = symbolic.either(symbolic.equal(a, b), *ones)
                require(condition, "sizes {} and {} do not broadcast", a, b)
            sizes.append(size)
        result = tuple(sizes)
    return result


def require_broadcast_to(require: Require, source: Shape, target: Shape) -> None:
    ranks = len(source), len(target)
    require(int(ranks[0] <= ranks[1]), "{} axes do not broadcast to {}", *ranks)
    for size, wanted in zip(reversed(source), reversed(target), strict=False):
        fits = symbolic.either(symbolic.equal(size, wanted), symbolic.equal(size, 1))
        require(fits, "size {} does not broadcast to {}", size, wanted)
