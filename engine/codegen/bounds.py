"""Interval arithmetic on the numbers that a trip decides, for Bind to size and choose a kernel."""

from __future__ import annotations

import functools
from typing import cast

from ...base.abi import Opcode
from ...graph import symbolic as sym
from ...graph.symbolic import Int, Number, Sym
from .numbers import InnerNumbers


def _add(a: Number, b: Number) -> Number:
    return b if a == 0.0 else a if b == 0.0 else sym.apply(Opcode.FLOAT_ADD, a, b)


def _times(a: Number, b: Number) -> Number:
    if 0.0 in (a, b):
        return 0.0
    return b if a == 1.0 else a if b == 1.0 else sym.apply(Opcode.FLOAT_MULTIPLY, a, b)


def _least(a: Number, b: Number) -> Number:
    return a if a == b else sym.select(sym.apply(Opcode.FLOAT_LESS, a, b), a, b)


def _most(a: Number, b: Number) -> Number:
    return a if a == b else sym.select(sym.apply(Opcode.FLOAT_LESS, a, b), b, a)


class Bounds:
    """Bounds on the numbers computed inside a kernel, in terms of those that Bind knows.

    The bounds are floats, so they cannot wrap around.
    """

    def __init__(self, scope: InnerNumbers) -> None:
        self._scope = scope
        self._known: dict[Sym, tuple[Number, Number]] = {}

    def limit(self, symbol: Sym, low: Number, high: Number) -> None:
        self._known[symbol] = low, high

    def high(self, number: Int) -> Number:
        return self._of(number)[1]

    def is_below(self, number: Int, limit: int) -> Int:
        if sym.bounds(number)[1] < limit:
            return 1
        return sym.apply(Opcode.FLOAT_LESS, self.high(number), float(limit))

    def _of(self, number: Number) -> tuple[Number, Number]:
        if not self._scope.is_inner(number):
            return (sym.apply(Opcode.TO_FLOAT, number),) * 2
        assert isinstance(number, Sym)
        if number not in self._known:
            self._known[number] = self._derived(number) or (float(number.low), float(number.high))
        return self._known[number]

    def _derived(self, number: Sym) -> tuple[Number, Number] | None:
        if isinstance(number, sym.Polynomial):
            terms = self._scope.terms(number).items()
            ends = zip(*(self._product([scale, *inner]) for inner, scale in terms), strict=True)
            low, high = (functools.reduce(_add, end) for end in ends)
            return low, high
        if isinstance(number, sym.Broadcast):
            return 0.0, functools.reduce(_most, map(self.high, number.sizes))
        if not isinstance(number, sym.Application):
            return None
        a, b = cast(tuple[Int, Int], (0, *number.arguments)[-2:])
        if number.opcode in (Opcode.MINIMUM, Opcode.MAXIMUM, Opcode.SELECT, Opcode.ADD):
            lower, upper = _ENDS[number.opcode]
            (a_low, a_high), (b_low, b_high) = self._of(a), self._of(b)
            return lower(a_low, b_low), upper(a_high, b_high)
        if number.opcode is Opcode.MULTIPLY:
            return self._product([a, b])
        if number.opcode is Opcode.FLOOR_DIVIDE and isinstance(b, int) and b > 0:
            low, high = (_times(end, 1 / b) for end in self._of(a))
            return _add(low, -1.0), _add(high, 0.5)
        if number.opcode is Opcode.FLOOR_DIVIDE and number.low >= 0:
            return 0.0, self.high(a)
        if number.opcode is Opcode.REMAINDER and sym.bounds(b)[0] >= 0:
            return 0.0, self.high(b)
        return None

    def _product(self, factors: list[Int]) -> tuple[Number, Number]:
        low: Number = 1.0
        high: Number = 1.0
        if all(sym.bounds(factor)[0] >= 0 for factor in factors):
            for least, most in map(self._of, factors):
                low, high = _times(low, _most(least, 0.0)), _times(high, most)
            return low, high
        for factor in factors:
            ends = dict.fromkeys(_times(x, y) for x in (low, high) for y in self._of(factor))
            low, high = functools.reduce(_least, ends), functools.reduce(_most, ends)
        return low, high


_ENDS = {
    Opcode.MINIMUM: (_least, _least),
    Opcode.MAXIMUM: (_most, _most),
    Opcode.SELECT: (_least, _most),
    Opcode.ADD: (_add, _add),
}
