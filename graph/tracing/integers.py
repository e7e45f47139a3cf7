"""Traces arithmetic on Python's unbounded integers in the shape program, which has 64 bits.

Each result that may not fit is checked. If sizes and arguments decide it, a call in which it does
not fit gets a variant of its own, where Python computes it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.abi import Opcode
from ...errors import InputError, also
from .. import symbolic as sym
from ..builders import build
from ..contents import number_contents, read_by_task
from ..symbolic import INT_MAX, INT_MIN, Int, Number, Sym
from .promotion import HugeInteger
from .recorder import NeedsPythonError, graph, recorder, refusal, users_line
from .tensor import Tensor, size_number

# Just below 2**126, so that an estimate's rounding cannot let an overflow pass.
_MOST_SQUARE = 2.0**126 * (1 - 1e-12)
# Adding this much on each trip overflows in no loop that ends.
_SMALL_STEP = 2**20
# Python would take too long for a result of more bits than this.
_MOST_BITS = 1 << 20


class IntegerOverflowError(NeedsPythonError, OverflowError):
    """One of Python's integers has passed 64 bits while a call ran."""


def integer(tensor: Tensor) -> Int:
    """Returns the value of an integer scalar as a number of the shape program."""
    if isinstance(tensor, HugeInteger):
        return tensor.exact
    value = tensor.value
    if value.dtype == np.uint64:
        value = build.as_indices(graph(), value)
        number = read_by_task(graph(), value, "an integer").item()
        message = "a Python integer that depends on data must fit int64"
        graph().require(sym.less(number, INT_MAX), message, error=IntegerOverflowError)
        return number
    contents = number_contents(graph(), value)
    return (read_by_task(graph(), value, "an integer") if contents is None else contents).item()


def pinned(number: Int, purpose: str, remedy: str = "") -> int:
    """Returns the value that `number` has in this call, and guards the variant on it.

    If it depends on data, this raises an error that names the `purpose` and the `remedy`.
    """
    if sym.is_data_dependent(number):
        problem = f"{purpose} needs a number that is known only while the call runs"
        raise refusal(f"{problem}; {remedy or 'use an array in place of the Python object'}")
    if isinstance(number, Sym):
        return graph().shapes.guard(number, f"{users_line()}: {purpose} needs the number itself")
    return number


def compute(function: Callable[..., Any], *numbers: Int) -> Any:
    """Traces a Python operator on integers. A constant result is a plain number."""
    if not any(isinstance(number, Sym) for number in numbers):
        return function(*numbers)
    if function in (operator.lshift, operator.rshift):
        _require(sym.at_most(0, numbers[1]), "negative shift count", ValueError)
    if function in (operator.floordiv, operator.mod):
        _require(1 - sym.equal(numbers[1], 0), "integer division by zero", ZeroDivisionError)
    if any(isinstance(n, int) and not INT_MIN <= n <= INT_MAX for n in numbers):
        return _in_python(function, numbers)
    result, estimate = _RULES[function](*numbers)
    low, high = sym.bounds(result)
    if estimate is None or (function not in _POWERS and low >= INT_MIN and high <= INT_MAX):
        return size_number(result)
    square = sym.apply(Opcode.FLOAT_MULTIPLY, estimate, estimate)
    fits = sym.apply(Opcode.FLOAT_LESS, square, _MOST_SQUARE)
    if not sym.is_data_dependent(fits):
        return size_number(result) if graph().shapes.guard(fits) else _in_python(function, numbers)
    is_step = function in (operator.add, operator.sub, operator.neg, abs) and (
        len(numbers) == 1 or min(max(map(abs, sym.bounds(n))) for n in numbers) <= _SMALL_STEP
    )
    if recorder().is_optional and not is_step:
        return _in_python(function, numbers)
    message = "a Python integer that depends on data has passed 64 bits; use a float or np.int64"
    graph().require(fits, message, error=IntegerOverflowError)
    return size_number(result)


def _in_python(function: Callable[..., Any], numbers: tuple[Int, ...]) -> Any:
    """Computes an operator exactly on the operands of this call, which become guards."""
    remedy = "use a float, or a NumPy integer, which wraps around"
    plain = [pinned(number, "an integer beyond 64 bits", remedy) for number in numbers]
    if function in _POWERS and plain[1] > _MOST_BITS and abs(plain[0]) > (function is operator.pow):
        raise refusal(f"this integer would have over {_MOST_BITS:,} bits; {remedy}")
    return function(*plain)


def _require(condition: Int, message: str, kind: type[Exception]) -> None:
    graph().require(condition, message, error=also(InputError, kind))


_float = functools.partial(sym.apply, Opcode.TO_FLOAT)
_times = functools.partial(sym.apply, Opcode.FLOAT_MULTIPLY)


def _add(a: Int, b: Int, sign: int = 1) -> tuple[Int, Number]:
    return a + b * sign, sym.apply(Opcode.FLOAT_ADD, _float(a), _times(_float(b), float(sign)))


def _power(a: Int, b: Int) -> tuple[Int, Number]:
    estimate = sym.apply(Opcode.FLOAT_POWER, _float(a), _float(b))
    if isinstance(b, int) and b <= 3:
        return sym.product([a] * b), estimate
    least = min(sym.bounds(a)[0], 1) if sym.bounds(a)[0] >= 0 else INT_MIN
    return sym.apply(Opcode.POWER, a, b, within=(least, INT_MAX)), estimate


def _shifted_left(a: Int, b: Int) -> tuple[Int, Number]:
    scale, estimate = (2**b, 2.0**b) if isinstance(b, int) and b < 63 else _power(2, b)
    return a * scale, _times(_float(a), estimate)


def _shifted_right(a: Int, b: Int) -> tuple[Int, None]:
    within = sym.floor_divide(a, sym.apply(Opcode.POWER, 2, sym.minimum(b, 62), within=(1, 2**62)))
    return sym.select(sym.less(62, b), -sym.less(a, 0), within), None


def _and(a: Int, b: Int) -> Int:
    highs = [high for low, high in map(sym.bounds, (a, b)) if low >= 0]
    within = (0, min(*highs, INT_MAX)) if highs else (INT_MIN, INT_MAX)
    return sym.apply(Opcode.BITWISE_AND, a, b, within=within)


def _xor(a: Int, b: Int) -> Int:
    lows, highs = zip(*map(sym.bounds, (a, b)), strict=True)
    within = (0, min(sum(highs), INT_MAX)) if min(lows) >= 0 else (INT_MIN, INT_MAX)
    return sym.apply(Opcode.BITWISE_XOR, a, b, within=within)


def _floor_divide(a: Int, b: Int) -> tuple[Int, Number | None]:
    # Only the least integer over -1 overflows.
    may_overflow = sym.bounds(a)[0] <= INT_MIN and sym.bounds(b)[0] < 0
    return _opaque(sym.floor_divide(a, b)), _float(a) if may_overflow else None


def _opaque(number: Int) -> Int:
    """Returns `number` with its bounds clipped to int64, where it is known to fit."""
    low, high = sym.bounds(number)
    if low >= INT_MIN and high <= INT_MAX:
        return number
    return sym.apply(Opcode.MULTIPLY, number, 1, within=(max(low, INT_MIN), min(high, INT_MAX)))


#: By operator: a rule that returns the result, and an estimate of it as a float if it may not fit.
_RULES: dict[Callable[..., Any], Callable[..., tuple[Int, Number | None]]] = {
    operator.add: _add,
    operator.sub: lambda a, b: _add(a, b, -1),
    operator.mul: lambda a, b: (a * b, _times(_float(a), _float(b))),
    operator.floordiv: _floor_divide,
    operator.mod: lambda a, b: (sym.remainder(a, b), None),
    operator.pow: _power,
    operator.lshift: _shifted_left,
    operator.rshift: _shifted_right,
    operator.and_: lambda a, b: (_and(a, b), None),
    operator.or_: lambda a, b: (_opaque(a + b - _and(a, b)), None),
    operator.xor: lambda a, b: (_xor(a, b), None),
    operator.neg: lambda a: (-a, _float(a)),
    operator.pos: lambda a: (a, None),
    operator.invert: lambda a: (-a - 1, None),
    abs: lambda a: (sym.maximum(a, -a), _float(a)),
}
_POWERS = operator.pow, operator.lshift
INTEGER_OPERATORS = frozenset(_RULES)
