"""Trigonometric functions on whole vectors, good to a few units in the last place."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from .lanes import SimdValue
from .transcendental import polynomial

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")
# Up to here, a count of quarter turns times each part of `_parts_of_half_pi` is exact.
_MOST_ANGLE, _PART_BITS = 2.0**20, 33
# How many terms of each series it takes to get below half a unit in the last place.
_SINE_TERMS = {32: 4, 64: 8}
_ARCTAN_TERMS = {32: 8, 64: 19}


def _parts_of_half_pi(count: int) -> list[float]:
    parts, rest = [], _HALF_PI
    for number in range(1, count):
        scale = 2 ** (_PART_BITS * number - 1)
        parts.append(math.floor(rest * scale) / scale)
        rest -= Fraction(parts[-1])
    return [*parts, float(rest)]


def _quarter_turns(x: SimdValue) -> tuple[SimdValue, SimdValue, SimdValue]:
    """Returns the multiple of pi/2 nearest to `x`, and the sine and cosine of the remainder."""
    is_narrow = x.dtype == np.float32
    rest = x.converted("fpext", np.float64) if is_narrow else x
    rounder = 1.5 * 2.0**52
    shifted = rest.times_plus(2 / math.pi, rounder)
    for part in _parts_of_half_pi(2 if is_narrow else 4):
        rest = (shifted - rounder).times_plus(-part, rest)
    rest = rest.converted("fptrunc", x.dtype) if is_narrow else rest
    square, terms = rest * rest, range(1, _SINE_TERMS[x.width] + 1)
    odd = polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    even = polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in terms])
    turns = shifted.bits().converted("trunc", f"i{x.dtype.itemsize}")
    sine = (x == 0).choose(x, (rest * square).times_plus(odd, rest))
    return turns, sine, square.times_plus(even, 1)


def _turned(turns: SimdValue, sine: SimdValue, cosine: SimdValue) -> SimdValue:
    size = (turns & 1 != 0).choose(cosine, sine)
    return (size.bits() ^ (turns >> 1 << size.width - 1)).converted("bitcast", size.dtype)


def sin(x: SimdValue) -> SimdValue:
    return _turned(*_quarter_turns(x)).or_library(abs(x) > _MOST_ANGLE, "sin", x)


def cos(x: SimdValue) -> SimdValue:
    turns, sine, cosine = _quarter_turns(x)
    return _turned(turns + 1, sine, cosine).or_library(abs(x) > _MOST_ANGLE, "cos", x)


def tan(x: SimdValue) -> SimdValue:
    turns, sine, cosine = _quarter_turns(x)
    is_odd = turns & 1 != 0
    result = is_odd.choose(-cosine, sine) / is_odd.choose(sine, cosine)
    return result.or_library(abs(x) > _MOST_ANGLE, "tan", x)


def arctan2(y: SimdValue, x: SimdValue) -> SimdValue:
    """Returns `arctan2`, from the series around the nearest multiple of pi/4."""
    is_steep = abs(y) > abs(x)
    low, high = is_steep.choose(abs(x), abs(y)), is_steep.choose(abs(y), abs(x))
    is_diagonal = low > high * math.tan(math.pi / 8)
    ratio = is_diagonal.choose(low - high, low) / is_diagonal.choose(low + high, high)
    ratio = (high == 0).choose(low, ratio)
    square, terms = ratio * ratio, range(1, _ARCTAN_TERMS[x.width] + 1)
    series = polynomial(square, [(-1) ** k / (2 * k + 1) for k in terms])
    angle = (ratio * square).times_plus(series, ratio)
    eighths = is_diagonal.choose(x.like(1), 0)
    for is_mirrored, around in (is_steep, 2), (x.bits() < 0, 4):
        angle = is_mirrored.choose(-angle, angle)
        eighths = is_mirrored.choose(around - eighths, eighths)
    first = float(x.dtype.type(math.pi / 4))
    angle = eighths.times_plus(
        first, eighths.times_plus(float(_HALF_PI / 2 - Fraction(first)), angle)
    )
    is_huge = high > float(np.finfo(x.dtype).max) / 2
    return angle.intrinsic("copysign", y).or_library(is_huge, "atan2", y, x)


def arctan(x: SimdValue) -> SimdValue:
    return arctan2(x, x.like(1))


def hypot(a: SimdValue, b: SimdValue) -> SimdValue:
    total, info = a.times_plus(a, b * b), np.finfo(a.dtype)
    is_usual = (total < math.inf) & (total > float(info.smallest_normal / info.eps))
    return total.intrinsic("sqrt").or_library(~(is_usual | (a == 0) & (b == 0)), "hypot", a, b)
