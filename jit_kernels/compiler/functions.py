"""The vector code of each elementwise function, with NumPy's results at the edges.

Integer division by zero gives 0, and the most negative integer divided by -1 gives itself.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from types import ModuleType

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..layouts.host import host
from . import transcendental, trigonometry
from .intrinsics import I32
from .lanes import BOOL, SimdValue

# Most integer exponents fit this many bits, and then `power` takes a shorter loop.
_SHORT_BITS = 4


def _safe_divisor(b: SimdValue) -> SimdValue:
    return ((b == 0) | (b == -1) if b.is_signed else b == 0).choose(1, b)


def _quotient(a: SimdValue, b: SimdValue) -> SimdValue:
    """Returns the truncated quotient of integers, where `b` comes from `_safe_divisor`.

    CPUs divide only vectors of floats, which is exact for small integers.
    """
    if a.count == 1:
        return a.with_value((a.builder.sdiv if a.is_signed else a.builder.udiv)(a.value, b.value))
    wide = np.dtype(np.float32 if a.width <= 16 else np.float64)
    x, y = cast(a, wide), cast(b, wide)
    quotient = (x / y).converted("fptosi" if a.is_signed else "fptoui", a.dtype)
    return quotient if a.width < 64 else quotient.unless(abs(x) >= 2.0**52, _quotient, a, b)


def truncate_divide(a: SimdValue, b: SimdValue) -> SimdValue:
    quotient = _quotient(a, _safe_divisor(b))
    return (b == 0).choose(0, (b == -1).choose(-a, quotient) if a.is_signed else quotient)


def fmod(a: SimdValue, b: SimdValue) -> SimdValue:
    if not a.is_float:
        return a - _quotient(a, divisor := _safe_divisor(b)) * divisor
    if a.is_on_gpu:
        return a.library_call("fmod", b)
    quotient = (abs(a) / abs(b)).intrinsic("trunc")
    rest = quotient.intrinsic("fma", -abs(b), abs(a))
    # The quotient may have been rounded up to a whole number.
    rest = (rest < 0).choose(rest + abs(b), rest).intrinsic("copysign", a)
    is_rare = (quotient >= 2.0 ** np.finfo(a.dtype).nmant) | (abs(b) == math.inf)
    return rest.or_library(is_rare, "fmod", a, b)


def _rounds_up(rest: SimdValue, b: SimdValue) -> SimdValue:
    """Returns whether truncating division, which left `rest`, went above the quotient's floor."""
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def remainder(a: SimdValue, b: SimdValue) -> SimdValue:
    rest = fmod(a, b)
    result = _rounds_up(rest, b).choose(rest + b, rest)
    return (rest == 0).choose(result.intrinsic("copysign", b), result) if a.is_float else result


def floor_divide(a: SimdValue, b: SimdValue) -> SimdValue:
    rest = fmod(a, b)
    truncated = (a - rest) / b if a.is_float else truncate_divide(a, b)
    result = _rounds_up(rest, b).choose(truncated - 1, truncated)
    if not a.is_float:
        return result
    below = result.intrinsic("floor")  # As NumPy does, to the nearest, and down on a tie.
    result = (result - below > 0.5).choose(below + 1, below)
    return (b == 0).choose(a / b, (result == 0).choose(result.intrinsic("copysign", a / b), result))


def power(a: SimdValue, b: SimdValue) -> SimdValue:
    if a.is_float:
        return a.library_call("pow", b) if a.is_on_gpu else transcendental.power(a, b)
    builder = a.builder
    slots = [cgutils.alloca_once_value(builder, x.value) for x in (a.like(1), a, b)]
    is_long = builder.bitcast((b >> _SHORT_BITS != 0).value, ir.IntType(a.count))
    is_short = builder.icmp_unsigned("==", is_long, is_long.type(0))
    with cgutils.for_range(builder, builder.select(is_short, I32(_SHORT_BITS), I32(a.width))):
        result, base, exponent = (a.with_value(builder.load(slot)) for slot in slots)
        result = (exponent & 1 != 0).choose(result * base, result)
        for slot, x in zip(slots, (result, base * base, exponent >> 1), strict=True):
            builder.store(x.value, slot)
    # A negative power is a fraction, which truncates to 0.
    return ((b < 0) & (abs(a) != 1)).choose(0, a.with_value(builder.load(slots[0])))


def multiply(a: SimdValue, b: SimdValue) -> SimdValue:
    """Multiplies, and on a GPU keeps the compiler from contracting the product into an FMA.

    With an FMA, `x * s - max(x * s)` could exceed 0.
    """
    return a.rounded_product(b) if a.is_float and a.is_on_gpu else a * b


def _is_nan(x: SimdValue) -> SimdValue:
    return x != x


def maximum(a: SimdValue, b: SimdValue) -> SimdValue:
    return _is_nan(a).choose(a, (a > b).choose(a, b))


def minimum(a: SimdValue, b: SimdValue) -> SimdValue:
    return _is_nan(a).choose(a, (a < b).choose(a, b))


def saturate(x: SimdValue, low: SimdValue, high: SimdValue) -> SimdValue:
    x = (x > low).choose(x, low)
    return (x < high).choose(x, high)


def sign(x: SimdValue) -> SimdValue:
    return (x > 0).choose(1, (x < 0).choose(-1, abs(x)))


def _fits_shift(amount: SimdValue) -> SimdValue:
    return (amount >= 0) & (amount < amount.width)


def left_shift(a: SimdValue, b: SimdValue) -> SimdValue:
    return _fits_shift(b).choose(a << b, 0)


def right_shift(a: SimdValue, b: SimdValue) -> SimdValue:
    return _fits_shift(b).choose(a >> b, a >> (a.width - 1) if a.is_signed else 0)


def cast(x: SimdValue, dtype: np.dtype) -> SimdValue:
    if dtype == BOOL:
        return x != 0
    if dtype.kind == "f":
        if not x.is_float:
            return x.converted("sitofp" if x.is_signed else "uitofp", dtype)
        return x.converted("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", dtype)
    if x.is_float and host().architecture == "aarch64" and not x.is_on_gpu:
        # Out of range, NumPy gives what the CPU does. Arm saturates at 32 or 64 bits.
        x = x.saturated(dtype if dtype.itemsize >= 4 else np.dtype(np.int32))
    elif x.is_float:
        if dtype == np.uint64:
            high = x >= 2.0**63
            low = cast(cast(high.choose(x - 2.0**63, x), np.dtype(np.int64)), dtype)
            return high.choose(low ^ -(2**63), low)
        # LLVM leaves a value out of range undefined. This is what x86 gives, and so NumPy there.
        wide = np.dtype(np.int64 if dtype.itemsize == 8 or dtype == np.uint32 else np.int32)
        limit = 2.0 ** (8 * wide.itemsize - 1)
        x = (abs(x) < limit).choose(x, -limit).converted("fptosi", wide)
    if x.dtype != BOOL and dtype.itemsize <= x.dtype.itemsize:
        return x.converted("trunc", dtype)
    return x.converted("sext" if x.is_signed else "zext", dtype)


def _intrinsic(name: str) -> Callable[..., SimdValue]:
    return lambda x, *others: x.intrinsic(name, *others)


def _library(name: str) -> Callable[..., SimdValue]:
    return lambda x, *others: x.library_call(name.replace("arc", "a"), *others)


def _own(module: ModuleType, name: str) -> Callable[..., SimdValue]:
    """Returns `module`'s function `name` for a CPU, and libdevice's for a GPU."""
    return lambda x, *others: (_library(name) if x.is_on_gpu else getattr(module, name))(x, *others)


COMPARISONS: dict[str, Callable[..., SimdValue]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "isnan": _is_nan,
    "isinf": lambda x: abs(x) == math.inf if x.is_float else _is_nan(x),
}

ARITHMETIC: dict[str, Callable[..., SimdValue]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": multiply,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "where": SimdValue.choose,
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("logical_not", "invert"), operator.invert),
    "bitwise_xor": operator.xor,
    **{
        function.__name__: function
        for function in (
            *(truncate_divide, floor_divide, remainder, fmod, power),
            *(maximum, minimum, saturate, sign, left_shift, right_shift),
        )
    },
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{
        name: getattr(transcendental, name)
        for name in ("expm1", "log1p", "tanh", "sigmoid", "erf", "gelu")
    },
    **{name: _own(transcendental, name) for name in ("exp", "exp2", "log", "log2", "log10")},
    **{
        name: _own(trigonometry, name)
        for name in ("sin", "cos", "tan", "arctan", "arctan2", "hypot")
    },
    **{
        name: _library(name)
        for name in ("cbrt", "sinh", "cosh", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh")
    },
    "multiply_add": SimdValue.times_plus,
    # For the hand-written kernels:
    "at_least": SimdValue.at_least,
    "exp_of_nonpositive": transcendental.exp_of_nonpositive,
}


def named(name: str) -> Callable[..., SimdValue]:
    """Returns the function behind `simd.<name>`, or raises AttributeError."""
    if function := ARITHMETIC.get(name) or COMPARISONS.get(name):
        return function
    raise AttributeError(name)


def neutral(dtype: np.dtype, function: str) -> float:
    """Returns the identity element of a reduction by `function`."""
    ends: tuple[float, float] = (0, 1) if dtype == BOOL else (-math.inf, math.inf)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype.name).min, np.iinfo(dtype.name).max
    return {"add": 0, "multiply": 1, "maximum": ends[0], "minimum": ends[1]}[function]
