"""exp, log, tanh, erf and their kin on whole vectors, good to a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .lanes import Lanes

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
# How many terms of each series it takes to get below half a unit in the last place.
_EXP_TERMS = {32: 7, 64: 13}
_LOG_TERMS = {32: 5, 64: 11}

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


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """An integer `n`, and `r` and `q` such that `exp(x) = 2**n * (1 + r * q)`."""
    # Adding this leaves the nearest integer in the low bits of the mantissa.
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x.times_plus(1 / math.log(2), rounder)
    whole, (high, low) = shifted - rounder, _LN2[x.width]
    rest = whole.times_plus(-low, whole.times_plus(-high, x))
    series = [1 / math.factorial(k + 1) for k in range(_EXP_TERMS[x.width])]
    return shifted.bits() - rounder.bits(), rest, _polynomial(rest, series)


def _power_of_two(n: Lanes, dtype: np.dtype) -> Lanes:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).converted("bitcast", dtype)


def exp(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    vanishes = x < (info.minexp - info.nmant - 1) * math.log(2)
    # Those lanes go round the arithmetic, since underflow is slow on many CPUs.
    n, rest, series = _split_exp(vanishes.choose(0, x).at_most((info.maxexp + 1) * math.log(2)))
    # In two steps, the scaling overflows and makes subnormal numbers just where it should.
    half = n >> 1
    result = (
        rest.times_plus(series, 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)
    )
    return vanishes.choose(0, result)


def exp_of_nonpositive(x: Lanes) -> Lanes:
    """A shorter `exp`, which gives 0 for results below the normal range."""
    lowest = (np.finfo(x.dtype).minexp + 1) * math.log(2)
    n, rest, series = _split_exp(x.at_least(lowest))
    return (x < lowest).choose(0, rest.times_plus(series, 1) * _power_of_two(n, x.dtype))


def _saturation(x: Lanes) -> float:
    """From here on, 1 is lost beside `exp(x)`."""
    return (np.finfo(x.dtype).nmant + 3) * math.log(2)


def _moderate_expm1(x: Lanes) -> Lanes:
    n, rest, series = _split_exp(x)
    scale = _power_of_two(n, x.dtype)
    return scale.times_plus(rest * series, scale - 1)


def expm1(x: Lanes) -> Lanes:
    limit = _saturation(x)
    result = (x > limit).choose(exp(x), _moderate_expm1(x.at_least(-limit).at_most(limit)))
    return result.intrinsic("copysign", x)


def tanh(x: Lanes) -> Lanes:
    grown = _moderate_expm1((abs(x) * 2).at_most(_saturation(x)))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Lanes) -> Lanes:
    decay = exp(-abs(x))
    return (x < 0).choose(decay, 1) / (decay + 1)


def erf(x: Lanes) -> Lanes:
    if x.dtype != np.float32:
        return x.library_call("erf")
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    size = (square > _ERF_RANGE**2).choose(1, abs(ratio).at_most(1))
    return size.intrinsic("copysign", x)


def gelu(x: Lanes) -> Lanes:
    """From the tail of the distribution, since `1 + erf` would cancel for negative `x`."""
    if x.dtype != np.float32:
        return x * ((x * -math.sqrt(0.5)).library_call("erfc") * 0.5)
    tail = exp_of_nonpositive(_polynomial(abs(x), _LOG_TAIL))
    return x * (x < 0).choose(tail, 1 - tail)


def log(x: Lanes) -> Lanes:
    """With `x = 2**n * m` and `m` near 1: `n ln 2 + 2 artanh((m - 1) / (m + 1))`."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.choose(x * 2.0**info.nmant, x).bits()
    n = (bits - x.like(math.sqrt(0.5)).bits()) >> info.nmant
    mantissa = (bits - (n << info.nmant)).converted("bitcast", x.dtype)
    whole = subnormal.choose(n - info.nmant, n).converted("sitofp", x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(_LOG_TERMS[x.width])])
    high, low = _LN2[x.width]
    result = whole.times_plus(high, ratio.times_plus(series, whole * low))
    special = (x == 0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def log1p(x: Lanes) -> Lanes:
    """The ratio makes up for what `1 + x` rounds away."""
    if x.dtype != np.float32:  # Whoever asks for float64 wants the last bit, as in `logaddexp`.
        return x.library_call("log1p")
    total = x + 1
    return ((total == 1) | (x == math.inf)).choose(x, log(total) * (x / (total - 1)))
