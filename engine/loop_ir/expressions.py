"""The expressions of the loop IR. They have no effects, and a plain `int` is a constant word."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np


class Type(NamedTuple):
    """A word, an address, or some lanes of a dtype. As an operand, one lane stands for all."""

    name: str
    lanes: int = 1

    @property
    def is_element(self) -> bool:
        return self not in (WORD, ADDRESS)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.name).itemsize

    def __str__(self) -> str:
        return self.name if self.lanes == 1 else f"{self.name}[{self.lanes}]"


#: An int64 that counts, compares or measures, and an int64 that points.
WORD, ADDRESS = Type("word"), Type("address")
BOOL, INT64 = Type("bool"), Type("int64")


@functools.cache
def element(dtype: np.dtype) -> Type:
    return Type(str(dtype))


def _infix(symbol: str, is_reflected: bool = False) -> Callable[..., Operand]:
    return lambda a, b: infix(symbol, b, a) if is_reflected else infix(symbol, a, b)


class Expression:
    """An expression of the loop IR. Python's operators build arithmetic on words.

    `//` and `%` take no negative operands.
    """

    type: Type

    @property
    def parts(self) -> tuple[Operand | str | None, ...]:
        return ()

    __add__, __sub__, __mul__, __and__ = map(_infix, "+-*&")
    __radd__, __rsub__, __rmul__, __rand__ = (_infix(symbol, True) for symbol in "+-*&")
    __floordiv__, __mod__, __rshift__ = map(_infix, ("//", "%", ">>"))
    __rfloordiv__, __rmod__ = (_infix(symbol, True) for symbol in ("//", "%"))
    __lt__, __le__, __gt__, __ge__ = map(_infix, ("<", "<=", ">", ">="))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value before its kernel runs")


Operand: TypeAlias = Expression | int


@dataclass(eq=False)
class Variable(Expression):
    """A variable of a kernel. The printer adds a number to `stem`, except for a parameter."""

    stem: str
    type: Type = WORD
    is_mutable: bool = False


@dataclass(eq=False)
class Call(Expression):
    """An operator on words, or a primitive of the device. A string is a compile-time argument."""

    function: str
    arguments: tuple[Operand | str, ...]
    type: Type = WORD
    #: Whether the function works on each lane of its first argument separately.
    is_lanewise: bool = False

    @property
    def parts(self) -> tuple[Operand | str, ...]:
        return self.arguments


@dataclass(eq=False)
class LaneOp(Expression):
    """An elementwise function of lanes, or a cast if `function` is "cast"."""

    function: str
    operands: tuple[Expression, ...]
    type: Type

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.operands


@dataclass(eq=False)
class Linear(Expression):
    """The sum of `base` and each index times its stride. An index is a counter or an int64."""

    base: Operand
    steps: tuple[tuple[Operand, Operand], ...]
    type: Type = WORD
    #: For an address: the stride from lane to lane that is worth a loop of its own.
    likely_stride: int = 0

    @property
    def parts(self) -> tuple[Operand, ...]:
        return (self.base, *(x for step in self.steps for x in step))

    def stride_of(self, counter: Operand) -> Operand:
        return next((stride for index, stride in self.steps if index is counter), 0)

    def without(self, *counters: Operand) -> Linear:
        steps = tuple(step for step in self.steps if not any(step[0] is x for x in counters))
        return Linear(self.base, steps, self.type, self.likely_stride)


@dataclass(eq=False)
class LoadLanes(Expression):
    """A load of lanes `stride` bytes apart. With a `count`, only that many are read."""

    address: Operand
    type: Type
    stride: Operand = 0
    count: Operand | None = None

    @property
    def parts(self) -> tuple[Operand | None, ...]:
        return self.address, self.stride, self.count


_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def type_of(x: Operand) -> Type:
    return x.type if isinstance(x, Expression) else WORD


def infix(symbol: str, a: Operand, b: Operand) -> Operand:
    if isinstance(a, int) and isinstance(b, int) and symbol in _FOLDED:
        return _FOLDED[symbol](a, b)
    if (symbol, b) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return a
    if (symbol, a) in (("+", 0), ("*", 1)):
        return b
    return Call(symbol, (a, b), type_of(a) if symbol == "+" else WORD)


def equal(a: Operand, b: Operand) -> Operand:
    return infix("==", a, b)


def every(*tests: Operand) -> Operand:
    return functools.reduce(functools.partial(infix, "&"), tests)


def select(test: Operand, a: Operand, b: Operand) -> Operand:
    """Chooses between two words or two addresses."""
    return a if a == b else Call("select", (test, a, b), type_of(a))


def minimum(a: Operand, b: Operand) -> Expression:
    return Call("min", (a, b))


def maximum(a: Operand, b: Operand) -> Expression:
    return Call("max", (a, b))


def item(words: Expression, position: int) -> Expression:
    return Call("[]", (words, position))


def stack(size: int) -> Expression:
    """Allocates `size` bytes on the stack, until the kernel returns."""
    return Call("stack", (size,), ADDRESS)


def apply(function: str, *operands: Expression, to: Type | None = None) -> Expression:
    """Applies an elementwise function. The dtype is that of `to`, or of the last operand."""
    lanes = max(x.type.lanes for x in operands)
    return LaneOp(function, operands, Type((to or operands[-1].type).name, lanes))


def cast(x: Expression, to: Type) -> Expression:
    return x if x.type.name == to.name else apply("cast", x, to=to)


def number(word: Operand, type_: Type = INT64) -> Expression:
    """Converts a word to one lane of `type_`."""
    return Call("simd.number", (type_.name, word), type_)


def word(x: Expression) -> Expression:
    """Converts one lane to a shape program's word: an int64, or the bits of a float64."""
    return Call("simd.word", (x,))


def neutral(function: str, type_: Type) -> Expression:
    """Returns the identity element of the reduction `function`."""
    return Call("simd.start", (type_.name, function, type_.lanes), type_)


def joined(function: str, x: Expression) -> Expression:
    """Reduces all lanes of `x` to one with `function`."""
    return Call("simd.joined", (function, x), Type(x.type.name))


def widened(x: Expression, lanes: int) -> Expression:
    is_wide = x.type.lanes == lanes
    return x if is_wide else Call("simd.widened", (x, lanes), Type(x.type.name, lanes))


def walk(x: object) -> Iterator[Expression]:
    """Yields an expression and all its subexpressions."""
    pending = [x]
    while pending:
        if isinstance(part := pending.pop(), Expression):
            yield part
            pending += part.parts[::-1]
