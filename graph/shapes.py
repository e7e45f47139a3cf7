"""The symbols of one compiled variant, and what must hold of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..errors import InputError
from . import symbolic
from .symbolic import INT_MAX, INT_MIN, SIZE_LIMIT, Int, Number, Shape, Sym, Symbol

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


def describe(dtype: Any, shape: Sequence[Any]) -> str:
    return f"{dtype}[{','.join('?' if size is None else str(size) for size in shape)}]"


@dataclass(frozen=True)
class Check:
    """A condition for Bind. Without `explain` it is a guard: failing it asks for a new variant."""

    condition: Sym
    explain: Callable[[Evaluator], str] | None


@dataclass(frozen=True)
class HostRead:
    """`symbol` is element `index` of input `argument`."""

    symbol: Symbol
    argument: int
    index: int


class Shapes:
    """Symbols with their values in the call being compiled, and the checks in program order."""

    def __init__(self) -> None:
        self.checks: dict[Sym, Check] = {}
        self.reads: list[HostRead] = []
        self._examples: dict[Sym, Any] = {}

    def new_size(self, example: int) -> Symbol:
        size = Symbol(0, SIZE_LIMIT)
        self._examples[size] = example
        return size

    def read(self, argument: int, index: int, example: np.generic) -> Symbol:
        """A symbol for an element of an input, which makes that element part of the bind key."""
        if example.dtype.kind == "f":
            symbol = Symbol(INT_MIN, INT_MAX, is_float=True)
            self._examples[symbol] = float(example.item())
        else:
            symbol = Symbol(*integer_range(example.dtype))
            self._examples[symbol] = int(example.item())
        self.reads.append(HostRead(symbol, argument, index))
        return symbol

    def example(self, number: Number) -> Any:
        return symbolic.evaluate(number, self._examples)

    def require(self, condition: Int, explain: Callable[[Evaluator], str]) -> None:
        if not self.example(condition):
            raise InputError(explain(self.example))
        if isinstance(condition, Sym):
            self.checks.setdefault(condition, Check(condition, explain))

    def guard(self, number: Int) -> int:
        """The value of `number` in this call, to which the variant is limited from now on."""
        value: int = self.example(number)
        condition = symbolic.equal(number, value)
        if isinstance(condition, Sym):
            self.checks.setdefault(condition, Check(condition, None))
        return value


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
            if not absorbed:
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
