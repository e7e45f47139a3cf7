"""NumPy's ufuncs of complex numbers, in real arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .. import ops
from ..ir import Graph, Value
from .terms import Term

# NumPy multiplies for whole exponents below this.
_LEAST_GENERAL_POWER = 100


class Complex(NamedTuple):
    """A complex tensor as its two parts. Each has a last axis of size 1, along which they join."""

    real: Term
    imaginary: Term

    @staticmethod
    def of(graph: Graph, value: Value) -> Complex:
        """Splits `value` into its parts.

        Parts that were just joined are reused, so that their loops fuse.
        """
        part = np.finfo(value.dtype).dtype
        joined = value.operands[0] if isinstance(value.op, ops.Bitcast) else value
        is_pair = joined.op == ops.Concat(value.rank) and len(joined.operands) == 2
        if is_pair and joined.dtype == part:
            return Complex(*(Term(graph, x) for x in joined.operands))
        pairs = Term(graph, value).then(ops.Bitcast(part))
        return Complex(pairs.narrow(-1, 0, 1), pairs.narrow(-1, 1, 1))

    def joined(self) -> Term:
        pairs = self.real.join(-1, self.imaginary)
        return pairs.then(ops.Bitcast(np.result_type(pairs.dtype, np.complex64)))


def _multiply(x: Complex, y: Complex) -> Complex:
    """Returns `x * y`, rounded as NumPy does where the CPU has a fused multiply-add."""
    (a, b), (c, d) = x, y
    return Complex(a.apply("multiply_add", c, -(b * d)), a.apply("multiply_add", d, b * c))


def _divide(x: Complex, y: Complex) -> Complex:
    """Returns `x / y` by Smith's method, which squares nothing and so avoids overflow."""
    (a, b), (c, d) = x, y
    is_wide = abs(c) >= abs(d)
    large, small = is_wide.choose(c, d), is_wide.choose(d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = is_wide.choose(a + b * ratio, a * ratio + b) * scale
    imaginary = is_wide.choose(b - a * ratio, b * ratio - a) * scale
    is_zero = c.apply("equal", 0) & d.apply("equal", 0)
    return Complex(is_zero.choose(a / abs(c), real), is_zero.choose(b / abs(c), imaginary))


def _one(x: Complex) -> Complex:
    return Complex(*(x.real.like(number).expand(*x.real.shape) for number in (1, 0)))


def _exp(x: Complex) -> Complex:
    a, b = x
    # A large size is a product of two, so that a small sine or cosine can still bring it in range.
    is_large = a > math.log(np.finfo(a.dtype).max) - 1
    first = is_large.choose(a / 2, a).apply("exp")
    second = is_large.choose(first, 1)
    b = (a.apply("equal", -math.inf) & _is_not_finite(b)).choose(0, b)
    real = (a.apply("equal", math.inf) & _is_not_finite(b)).choose(
        a, first * b.apply("cos") * second
    )
    return Complex(real, b.apply("equal", 0).choose(b, first * b.apply("sin") * second))


def _is_not_finite(x: Term) -> Term:
    return x.apply("isnan").apply("logical_or", x.apply("isinf"))


def _either(function: str) -> Callable[..., Term]:
    def rule(x: Complex, *others: Complex) -> Term:
        real, imaginary = (a.apply(function, *rest) for a, *rest in zip(x, *others, strict=True))
        return real.apply("logical_or", imaginary)

    return rule


def _power(x: Complex, exponent: int) -> Complex:
    factors, square = [], x
    for bit in range(exponent.bit_length()):
        square = _multiply(square, square) if bit else x
        if exponent >> bit & 1:
            factors.append(square)
    return functools.reduce(_multiply, factors)


_RULES: dict[np.ufunc, Callable[..., Complex | Term]] = {
    np.add: lambda x, y: Complex(x.real + y.real, x.imaginary + y.imaginary),
    np.subtract: lambda x, y: Complex(x.real - y.real, x.imaginary - y.imaginary),
    np.multiply: _multiply,
    np.divide: _divide,
    np.reciprocal: lambda x: _divide(_one(x), x),
    np.square: lambda x: _multiply(x, x),
    np.positive: lambda x: x,
    np.negative: lambda x: Complex(-x.real, -x.imaginary),
    np.conjugate: lambda x: Complex(x.real, -x.imaginary),
    np.absolute: lambda x: x.real.apply("hypot", x.imaginary),
    np.exp: _exp,
    np.equal: lambda x, y: _either("not_equal")(x, y).apply("logical_not"),
    np.not_equal: _either("not_equal"),
    np.isnan: _either("isnan"),
    np.isinf: _either("isinf"),
    np.isfinite: lambda x: (
        _is_not_finite(x.real).apply("logical_or", _is_not_finite(x.imaginary))
    ).apply("logical_not"),
}


def has_rule(ufunc: np.ufunc, operands: Sequence[Value]) -> bool:
    are_complex = all(x.dtype.name in ("complex64", "complex128") for x in operands)
    return are_complex and (ufunc in _RULES or (ufunc is np.power and _exponent(operands[1]) > 0))


def in_parts(graph: Graph, ufunc: np.ufunc, operands: Sequence[Value]) -> Value:
    """Adds a complex ufunc as real arithmetic. The call must satisfy `has_rule`."""
    parts = [Complex.of(graph, value) for value in operands]
    result = (
        _power(parts[0], _exponent(operands[1])) if ufunc is np.power else _RULES[ufunc](*parts)
    )
    return (
        result.joined() if isinstance(result, Complex) else result.reshape(*result.shape[:-1])
    ).value


def _exponent(value: Value) -> int:
    """Returns `value` if it is a small positive whole constant, and otherwise 0."""
    number = value.data.item() if value.data is not None and not value.rank else 0
    return int(number.real) if number in range(_LEAST_GENERAL_POWER) else 0
