"""exp, log, tanh, erf and their kin on whole vectors, good to a few units in the last place."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from .lanes import SimdValue

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
# How many terms of each series it takes to get below half a unit in the last place.
_EXP_TERMS = {32: 7, 64: 13}
_LOG_TERMS = {32: 5, 64: 11}
# An exponent magnifies the error of the logarithm, and a larger one would make it show.
_MOST_EXPONENT = 32

# erf(x) / x as a ratio of polynomials in x**2, fitted for the least maximum relative error, which
# is 1.9e-8. Beyond the fitted range erf rounds to 1 in float32.
_ERF_RANGE = 3.92
_ERF_ABOVE = (1.12837915, 0.190407039, 0.0527488041, 0.00376564295, 0.000284883555, 2.05008605e-6)
_ERF_BELOW = (1.0, 0.502076586, 0.114109353, 0.0149692684, 0.00116254227, 3.80917457e-5)

# The logarithm of the normal distribution's tail beyond x, fitted up to 6 for an error in the tail
# of at most 9e-8, and at most 9e-5 of it. Further out the polynomial keeps falling.
_LOG_TAIL = (
    *(-math.log(2), -0.797890986, -0.318238258, -0.0365943461, 0.00521182277),
    *(-0.000339302681, -3.02579427e-5, 7.51418478e-6, -4.18718056e-7),
)


def polynomial(x: SimdValue, coefficients: Sequence[float]) -> SimdValue:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def _split_exp(x: SimdValue) -> tuple[SimdValue, SimdValue, SimdValue]:
    """Returns an integer `n`, and `r` and `q`, such that `exp(x) = 2**n * (1 + r * q)`."""
    # Adding this leaves the nearest integer in the low bits of the mantissa.
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x.times_plus(1 / math.log(2), rounder)
    whole, (high, low) = shifted - rounder, _LN2[x.width]
    rest = whole.times_plus(-low, whole.times_plus(-high, x))
    series = [1 / math.factorial(k + 1) for k in range(_EXP_TERMS[x.width])]
    return shifted.bits() - rounder.bits(), rest, polynomial(rest, series)


def _power_of_two(n: SimdValue, dtype: np.dtype) -> SimdValue:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).converted("bitcast", dtype)


def exp(x: SimdValue) -> SimdValue:
    info = np.finfo(x.dtype)
    vanishes = x < (info.minexp - info.nmant - 1) * math.log(2)
    # Lanes that underflow skip the arithmetic, since underflow is slow on many CPUs.
    n, rest, series = _split_exp(vanishes.choose(0, x).at_most((info.maxexp + 1) * math.log(2)))
    # In two steps, the scaling overflows and makes subnormal numbers just where it should.
    half = n >> 1
    result = (
        rest.times_plus(series, 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)
    )
    return vanishes.choose(0, result)


def exp_of_nonpositive(x: SimdValue) -> SimdValue:
    """Returns `exp(x)` for `x <= 0` in fewer instructions. Subnormal results become 0."""
    lowest = (np.finfo(x.dtype).minexp + 1) * math.log(2)
    n, rest, series = _split_exp(x.at_least(lowest))
    return (x < lowest).choose(0, rest.times_plus(series, 1) * _power_of_two(n, x.dtype))


def _saturation(x: SimdValue) -> float:
    """Returns the `x` from which `exp(x) + 1` rounds to `exp(x)`."""
    return (np.finfo(x.dtype).nmant + 3) * math.log(2)


def _moderate_expm1(x: SimdValue) -> SimdValue:
    n, rest, series = _split_exp(x)
    scale = _power_of_two(n, x.dtype)
    return scale.times_plus(rest * series, scale - 1)


def expm1(x: SimdValue) -> SimdValue:
    limit = _saturation(x)
    result = (x > limit).choose(exp(x), _moderate_expm1(x.at_least(-limit).at_most(limit)))
    return result.intrinsic("copysign", x)


def tanh(x: SimdValue) -> SimdValue:
    grown = _moderate_expm1((abs(x) * 2).at_most(_saturation(x)))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: SimdValue) -> SimdValue:
    """Returns `1 / (1 + exp(-x))`. The power of two overflows to infinity where that is 0."""
    highest = np.finfo(x.dtype).maxexp * math.log(2)
    n, rest, series = _split_exp((-x).at_least(-_saturation(x)).at_most(highest))
    return 1 / rest.times_plus(series, 1).times_plus(_power_of_two(n, x.dtype), 1)


def erf(x: SimdValue) -> SimdValue:
    if x.dtype != np.float32:
        return x.library_call("erf")
    square = x * x
    ratio = x * polynomial(square, _ERF_ABOVE) / polynomial(square, _ERF_BELOW)
    size = (square > _ERF_RANGE**2).choose(1, abs(ratio).at_most(1))
    return size.intrinsic("copysign", x)


def gelu(x: SimdValue) -> SimdValue:
    """Returns GELU from the Gaussian's tail, since `1 + erf` cancels for negative `x`."""
    if x.dtype != np.float32:
        return x * ((x * -math.sqrt(0.5)).library_call("erfc") * 0.5)
    tail = exp_of_nonpositive(polynomial(abs(x), _LOG_TAIL))
    return x * (x < 0).choose(tail, 1 - tail)


def _split_log(x: SimdValue) -> tuple[SimdValue, SimdValue]:
    """Returns `n` and `m` such that `x = 2**n * m`, with `m` near 1."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.choose(x * 2.0**info.nmant, x).bits()
    n = (bits - x.like(math.sqrt(0.5)).bits()) >> info.nmant
    mantissa = (bits - (n << info.nmant)).converted("bitcast", x.dtype)
    # Few CPUs convert vectors of int64.
    whole = subnormal.choose(n - info.nmant, n).converted("trunc", np.int32)
    return whole.converted("sitofp", x.dtype), mantissa


def _logarithm(x: SimdValue, result: SimdValue) -> SimdValue:
    special = (x == 0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def log(x: SimdValue) -> SimdValue:
    """Returns `log(x)` as `n ln 2 + 2 artanh((m - 1) / (m + 1))`, where `x = 2**n * m`."""
    whole, mantissa = _split_log(x)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(_LOG_TERMS[x.width])])
    high, low = _LN2[x.width]
    return _logarithm(x, whole.times_plus(high, ratio.times_plus(series, whole * low)))


def _sum(larger: SimdValue, smaller: SimdValue) -> tuple[SimdValue, SimdValue]:
    """Returns the rounded sum and its rounding error (Fast2Sum)."""
    total = larger + smaller
    return total, larger - total + smaller


def _long_log(x: SimdValue) -> tuple[SimdValue, SimdValue]:
    """Returns `log` of a positive number as a head and a tail, with about seven extra bits."""
    whole, mantissa = _split_log(x)
    excess, inverse = mantissa - 1, 1 / (mantissa + 1)
    ratio = excess * inverse
    ratio_error = ratio.intrinsic("fma", -excess, ratio.times_plus(-2, excess)) * inverse
    square = ratio * ratio
    series = polynomial(square, [2 / (2 * k + 3) for k in range(_LOG_TERMS[x.width])])
    (high, low), doubled = _LN2[x.width], ratio_error + ratio_error
    head, error = _sum(whole * high, ratio + ratio)
    small = whole.times_plus(low, doubled.times_plus(square, doubled) + error)
    return _sum(head, (ratio * square).times_plus(series, small))


def _log_in(base: int, x: SimdValue) -> SimdValue:
    """Returns the logarithm of `x` to `base`, exactly at the powers of the base."""
    scale = 1 / Decimal(base).ln()
    high = float(x.dtype.type(scale))
    head, tail = _long_log(x)
    small = head.times_plus(float(scale - Decimal(high)), tail * high)
    return _logarithm(x, head.intrinsic("fma", high, small))


log2, log10 = functools.partial(_log_in, 2), functools.partial(_log_in, 10)


def _long_exp(head: SimdValue, tail: SimdValue) -> SimdValue:
    """Returns `exp(head + tail)` within the normal range, exactly where that is representable."""
    rounder = head.like(1.5 * 2.0 ** np.finfo(head.dtype).nmant)
    shifted = head.times_plus(1 / math.log(2), rounder)
    whole, (high, low) = shifted - rounder, _LN2[head.width]
    rest, error = _sum(whole.times_plus(-high, head), whole.times_plus(-low, tail))
    series = polynomial(rest, [1 / math.factorial(k + 2) for k in range(_EXP_TERMS[head.width])])
    first, small = _sum(rest.like(1), rest)
    result = first + (rest * rest).times_plus(series, error.times_plus(first, small))
    return result * _power_of_two(shifted.bits() - rounder.bits(), head.dtype)


def _is_beyond_normal(exponent: SimdValue) -> SimdValue:
    return abs(exponent) > -(np.finfo(exponent.dtype).minexp + 2) * math.log(2)


def exp2(x: SimdValue) -> SimdValue:
    high = float(x.dtype.type(math.log(2)))
    head = x * high
    tail = x.times_plus(float(Decimal(2).ln() - Decimal(high)), x.intrinsic("fma", high, -head))
    return _long_exp(head, tail).or_library(_is_beyond_normal(head), "exp2", x)


def power(x: SimdValue, y: SimdValue) -> SimdValue:
    is_zero, is_whole = x == 0, y == y.intrinsic("rint")
    head, tail = _long_log(is_zero.choose(1, abs(x)))
    product = y * head
    size = _long_exp(product, y.times_plus(tail, y.intrinsic("fma", head, -product)))
    size = is_zero.choose((y > 0).choose(0, (y < 0).choose(math.inf, size)), size)
    is_odd = is_whole & (y * 0.5 != (y * 0.5).intrinsic("rint"))
    result = is_odd.choose(size.intrinsic("copysign", x), size)
    is_usual = (abs(x) < math.inf) & (abs(y) <= _MOST_EXPONENT) & ~_is_beyond_normal(product)
    return ((x < 0) & ~is_whole).choose(math.nan, result).or_library(~is_usual, "pow", x, y)


def log1p(x: SimdValue) -> SimdValue:
    """Returns `log(1 + x)`, corrected for the rounding error of `1 + x`."""
    total = x + 1
    if x.dtype != np.float32:  # Whoever asks for float64 wants the last bit, as in `logaddexp`.
        if x.is_on_gpu:
            return x.library_call("log1p")
        head, tail = _long_log(total)
        lost = (x < 1).choose(x - (total - 1), 1 - (total - x)) / total
        return (total == 1).choose(x, _logarithm(total, head + (tail + lost)))
    return ((total == 1) | (x == math.inf)).choose(x, log(total) * (x / (total - 1)))
