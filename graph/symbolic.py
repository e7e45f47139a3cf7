"""Numbers that are known only at bind time.

Expressions are interned, and integer sums and products are kept as polynomials in a normal form.
So `a == b` on two sizes is a plain bool that means *provably* equal; `equal(a, b)` is the
comparison to be made at bind time. Every function here takes plain numbers too, and returns one
where it can. Truth values are the integers 0 and 1.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ..base.abi import Opcode

INT_MIN = -(2**63)
INT_MAX = 2**63 - 1
#: No size or byte count passes this, which leaves their sums far from overflow.
SIZE_LIMIT = 2**56
# A product with more terms than this stays unexpanded.
_MOST_TERMS = 32

Int: TypeAlias = "int | Sym"
Number: TypeAlias = "int | float | Sym"
Shape: TypeAlias = "tuple[Int, ...]"
_Terms: TypeAlias = "dict[tuple[Sym, ...], int]"

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Sym] = weakref.WeakValueDictionary()


class Sym:
    """A symbolic number: an expression whose value lies between `low` and `high`."""

    def __init__(self, low: int, high: int, is_float: bool = False) -> None:
        self.low, self.high, self.is_float = low, high, is_float
        self.serial = next(_serials)
        #: The `DataDependent` symbol in the expression that gets its value last.
        self.latest: DataDependent | None = None

    @property
    def operands(self) -> tuple[Number, ...]:
        return ()

    def __bool__(self) -> bool:
        raise TypeError("a symbolic number has no truth value before bind time")

    def __add__(self, other: Int) -> Int:
        if other == 0:
            return self
        terms = _terms(self)
        for factors, scale in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + scale
        return _polynomial(terms)

    def __mul__(self, other: Int) -> Int:
        if other == 1:
            return self
        if isinstance(other, int):
            return _polynomial({factors: scale * other for factors, scale in _terms(self).items()})
        left, right = _terms(self), _terms(other)
        if min(len(left), len(right)) > 1 and len(left) * len(right) > _MOST_TERMS:
            return apply(Opcode.MULTIPLY, self, other)
        terms: _Terms = {}
        for (first, a), (second, b) in itertools.product(left.items(), right.items()):
            factors = _in_order(first + second)
            terms[factors] = terms.get(factors, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return floor_divide(other, self)

    def __mod__(self, other: Int) -> Int:
        return remainder(self, other)

    def __rmod__(self, other: Int) -> Int:
        return remainder(other, self)


class Symbol(Sym):
    """A variable whose value comes with each call.

    It is in the bind key of sections that use it.
    """


class DataDependent(Symbol):
    """A symbol whose value a task computes. Such symbols are made in the order of their tasks."""

    def __init__(self, low: int, high: int, is_float: bool = False) -> None:
        super().__init__(low, high, is_float)
        self.latest = self


class Polynomial(Sym):
    """A sum of products of other kinds of expression, each with an integer scale."""

    def __init__(self, terms: _Terms) -> None:
        low = high = 0
        for factors, scale in terms.items():
            ends = [scale]
            for factor in factors:
                ends = [end * bound for end in (min(ends), max(ends)) for bound in bounds(factor)]
            low, high = low + min(ends), high + max(ends)
        super().__init__(low, high)
        self.terms = terms

    @property
    def operands(self) -> tuple[Number, ...]:
        return tuple(itertools.chain.from_iterable(self.terms))


class Broadcast(Sym):
    """The broadcast of compatible sizes: the first of them that is not 1.

    Broadcasting it with one of its own sizes gives it again, so shapes stay provably equal from
    layer to layer.
    """

    def __init__(self, sizes: tuple[Sym, ...]) -> None:
        super().__init__(0, max(size.high for size in sizes))
        self.sizes = sizes

    @property
    def operands(self) -> tuple[Number, ...]:
        return self.sizes


class Application(Sym):
    """One instruction of the shape program."""

    def __init__(self, opcode: Opcode, arguments: tuple[Number, ...], low: int, high: int) -> None:
        chooses_float = opcode is Opcode.SELECT and is_float(arguments[1])
        super().__init__(low, high, chooses_float or opcode in _FLOAT_RESULTS)
        self.opcode, self.arguments = opcode, arguments

    @property
    def operands(self) -> tuple[Number, ...]:
        return self.arguments


def wrap(value: int) -> int:
    """Returns `value` modulo 2**64, as a signed integer."""
    return (value - INT_MIN) % 2**64 + INT_MIN


def _ieee(function: Callable[..., Any]) -> Callable[..., float]:
    return np.errstate(all="ignore")(lambda *operands: float(function(*operands)))


_MEANING: dict[Opcode, Callable[..., int | float]] = {
    Opcode.ADD: lambda a, b: wrap(a + b),
    Opcode.MULTIPLY: lambda a, b: wrap(a * b),
    Opcode.FLOOR_DIVIDE: lambda a, b: wrap(a // b) if b else 0,
    Opcode.REMAINDER: lambda a, b: a % b if b else 0,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.EQUAL: lambda a, b: int(a == b),
    Opcode.LESS: lambda a, b: int(a < b),
    Opcode.SELECT: lambda condition, a, b: a if condition else b,
    Opcode.TO_FLOAT: float,
    Opcode.TO_INT: lambda a: int(a) if abs(a) < 2.0**63 else INT_MIN,
    Opcode.FLOAT_ADD: lambda a, b: a + b,
    Opcode.FLOAT_MULTIPLY: lambda a, b: a * b,
    Opcode.FLOAT_DIVIDE: _ieee(np.divide),
    Opcode.FLOAT_EQUAL: lambda a, b: int(a == b),
    Opcode.FLOAT_LESS: lambda a, b: int(a < b),
    Opcode.FLOAT_FLOOR: _ieee(np.floor),
    Opcode.FLOAT_SQRT: _ieee(np.sqrt),
    Opcode.FLOAT_NARROW: _ieee(np.float32),
    Opcode.FLOAT_POWER: _ieee(np.power),
    Opcode.POWER: lambda a, b: wrap(pow(a, max(b, 0), 2**64)),
    Opcode.BITWISE_AND: operator.and_,
    Opcode.BITWISE_XOR: operator.xor,
}
_COMPARISONS = {Opcode.EQUAL, Opcode.LESS, Opcode.FLOAT_EQUAL, Opcode.FLOAT_LESS}
_FLOAT_RESULTS = {code for code in Opcode if "FLOAT" in code.name} - _COMPARISONS


def is_float(number: Number) -> bool:
    return number.is_float if isinstance(number, Sym) else isinstance(number, float)


def is_data_dependent(*numbers: Number) -> bool:
    return any(isinstance(number, Sym) and number.latest is not None for number in numbers)


def bounds(number: Int) -> tuple[int, int]:
    return (number.low, number.high) if isinstance(number, Sym) else (number, number)


def apply(opcode: Opcode, *arguments: Number, within: tuple[int, int] = (INT_MIN, INT_MAX)) -> Any:
    """Returns the result of a shape program's instruction, simplified only if all is constant."""
    if not any(isinstance(argument, Sym) for argument in arguments):
        return _MEANING[opcode](*arguments)
    # As keys 1 and 1.0 are one, and so are 0.0 and -0.0.
    key = (opcode, *(repr(a) if isinstance(a, float) else a for a in arguments))
    low, high = (0, 1) if opcode in _COMPARISONS else within
    return _intern(key, lambda: Application(opcode, arguments, low, high))


def floor_divide(a: Int, b: Int) -> Int:
    low, high = bounds(a)
    if isinstance(a, Sym) and isinstance(b, int) and b > 0:
        terms = _terms(a)
        whole = _polynomial({f: scale // b for f, scale in terms.items() if scale % b == 0})
        rest = a - whole * b
        low, high = (bound // b for bound in bounds(rest))
        if low == high:
            return whole + low
        return whole + apply(Opcode.FLOOR_DIVIDE, rest, b, within=(low, high))
    if low >= 0 and bounds(b)[0] >= 0:
        return 0 if a == 0 else apply(Opcode.FLOOR_DIVIDE, a, b, within=(0, high))
    return apply(Opcode.FLOOR_DIVIDE, a, b)


def ceil_divide(a: Int, b: Int) -> Int:
    """Returns `a / b` rounded up, for a positive `b`."""
    return floor_divide(a + b - 1, b)


def exact_divide(a: Int, b: Int) -> Int:
    """Returns `a // b` where `b` divides `a`. Common factors cancel, even if they may be zero."""
    if isinstance(b, Sym) and len(divisor := _terms(b)) == 1:
        [(common, scale)] = divisor.items()
        terms: _Terms = {}
        for factors, coefficient in _terms(a).items():
            rest = list(factors)
            for factor in common:
                if factor not in rest:
                    return floor_divide(a, b)
                rest.remove(factor)
            terms[tuple(rest)] = coefficient
        return floor_divide(_polynomial(terms), scale)
    return floor_divide(a, b)


def remainder(a: Int, b: Int) -> Int:
    if isinstance(b, int) and b > 0:
        if all(scale % b == 0 for scale in _terms(a).values()):
            return 0
        return apply(Opcode.REMAINDER, a, b, within=(0, b - 1))
    return apply(Opcode.REMAINDER, a, b)


def minimum(a: Int, b: Int) -> Int:
    return _extreme(Opcode.MINIMUM, a, b)


def maximum(a: Int, b: Int) -> Int:
    return _extreme(Opcode.MAXIMUM, a, b)


def clamp(value: Int, low: Int, high: Int) -> Int:
    return minimum(maximum(value, low), high)


def equal(a: Int, b: Int) -> Int:
    if a is b:
        return 1
    low, high = bounds(a - b)
    if low > 0 or high < 0:
        return 0
    return 1 if low == high else apply(Opcode.EQUAL, *_commuted(a, b))


def less(a: Int, b: Int) -> Int:
    low, high = bounds(b - a)
    if high <= 0:
        return 0
    return 1 if low > 0 else apply(Opcode.LESS, a, b)


def at_most(a: Int, b: Int) -> Int:
    return 1 - less(b, a)


def every(*conditions: Int) -> Int:
    return _fold(minimum, conditions, 1)


def either(*conditions: Int) -> Int:
    return _fold(maximum, conditions, 0)


def select(condition: Int, a: Any, b: Any) -> Any:
    """Returns `a` if `condition` else `b`. The two are both integers or both floats."""
    if not isinstance(condition, Sym):
        return a if condition else b
    if is_float(a):
        return apply(Opcode.SELECT, condition, a, b)
    if a == b:
        return a
    ends = (*bounds(a), *bounds(b))
    return apply(Opcode.SELECT, condition, a, b, within=(min(ends), max(ends)))


def broadcast(a: Int, b: Int) -> Int:
    """Returns the common size of two sizes that are equal, or one of which is 1."""
    if isinstance(a, int):
        return b if a == 1 else a
    if isinstance(b, int):
        return broadcast(b, a)
    members = (size.sizes if isinstance(size, Broadcast) else (size,) for size in (a, b))
    sizes = _in_order(set(itertools.chain.from_iterable(members)))
    return a if len(sizes) == 1 else _intern((Broadcast, sizes), lambda: Broadcast(sizes))


def running_total(total: Int, size: Int) -> Int:
    """Returns `total + size`, collapsing a long sum to one term so that each step stays cheap."""
    result = total + size
    if not isinstance(result, Polynomial) or len(result.terms) <= _MOST_TERMS // 2:
        return result
    return apply(Opcode.ADD, total, size, within=(max(result.low, 0), min(result.high, INT_MAX)))


def product(numbers: Iterable[Int]) -> Int:
    return _fold(operator.mul, numbers, 1)


def is_exact(number: Int) -> Int:
    """Returns the condition that no sum or product on the way to `number` overflows int64."""
    conditions: dict[Sym, Int] = {}
    for part in in_dependency_order(number, conditions):
        conditions[part] = 1
        if isinstance(part, Polynomial) and not INT_MIN <= part.low <= part.high <= INT_MAX:
            for factors, scale in part.terms.items():
                term: Number = float(scale)
                for factor in factors:
                    term = apply(Opcode.FLOAT_MULTIPLY, term, apply(Opcode.TO_FLOAT, factor))
                square = apply(Opcode.FLOAT_MULTIPLY, term, term)
                fits = apply(Opcode.FLOAT_LESS, square, (INT_MAX / len(part.terms)) ** 2)
                conditions[part] = every(conditions[part], fits)
    return every(*conditions.values())


def in_dependency_order(root: Number, done: Container[Sym]) -> Iterator[Sym]:
    """Yields the parts of `root` not in `done`, operands first. The caller adds each to `done`."""
    stack = [root]
    while stack:
        top = stack[-1]
        if not isinstance(top, Sym) or top in done:
            stack.pop()
        elif missing := [o for o in top.operands if isinstance(o, Sym) and o not in done]:
            stack.extend(missing)
        else:
            yield top


def symbols_in(number: Number) -> set[Sym]:
    parts: set[Sym] = set()
    for part in in_dependency_order(number, parts):
        parts.add(part)
    return {part for part in parts if isinstance(part, Symbol)}


def evaluate(number: Number, values: dict[Sym, Any]) -> Any:
    """Returns the value of `number`, given its symbols' `values`. Partial results join those."""
    for part in in_dependency_order(number, values):
        if isinstance(part, Polynomial):
            terms = part.terms.items()
            values[part] = wrap(sum(s * math.prod(values[f] for f in fs) for fs, s in terms))
        elif isinstance(part, Broadcast):
            values[part] = next((values[s] for s in part.sizes if values[s] != 1), 1)
        elif isinstance(part, Application):
            arguments = (values[a] if isinstance(a, Sym) else a for a in part.arguments)
            values[part] = _MEANING[part.opcode](*arguments)
        else:
            raise KeyError("a symbol has no value")
    return values[number] if isinstance(number, Sym) else number


def _fold(function: Callable[[Int, Int], Int], numbers: Iterable[Int], start: Int) -> Int:
    return reduce(function, numbers, start)


def _extreme(opcode: Opcode, a: Int, b: Int) -> Int:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (opcode is Opcode.MINIMUM) else b
    pick: Any = _MEANING[opcode]
    low, high = map(pick, bounds(a), bounds(b))
    return apply(opcode, *_commuted(a, b), within=(low, high))


def _commuted(a: Int, b: Int) -> list[Int]:
    return sorted((a, b), key=lambda n: n.serial if isinstance(n, Sym) else -1)


def _in_order(factors: Iterable[Sym]) -> tuple[Sym, ...]:
    return tuple(sorted(factors, key=lambda factor: factor.serial))


def _terms(number: Int) -> _Terms:
    if isinstance(number, Polynomial):
        return dict(number.terms)
    return {(number,): 1} if isinstance(number, Sym) else {(): number}


def _polynomial(terms: _Terms) -> Int:
    terms = {factors: scale for factors, scale in terms.items() if scale}
    if terms.keys() <= {()}:
        return terms.get((), 0)
    if len(terms) == 1:
        [(factors, scale)] = terms.items()
        if len(factors) == 1 and scale == 1:
            return factors[0]
    return _intern(frozenset(terms.items()), lambda: Polynomial(terms))


def _intern(key: Hashable, make: Callable[[], Sym]) -> Sym:
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = make()
        candidates = (
            o.latest for o in found.operands if isinstance(o, Sym) and o.latest is not None
        )
        found.latest = max(candidates, key=lambda symbol: symbol.serial, default=None)
    return found
