"""Conversions from and to the low-bit types, as arithmetic on their codes.

No kernel computes with such a type, so each device runs these in its ordinary loops. The rules are
those of ONNX's Cast. `ml_dtypes` is imported late, when an array has already brought it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import bits_of, is_low_bit, is_low_bit_integer
from .. import ops
from ..ir import constant
from .terms import Term

_BYTE = np.dtype(np.uint8)
#: The float with neither a sign nor a fraction: a code is an exponent with the bias of float32.
POWERS_OF_TWO = "float8_e8m0fnu"
_POWER_BIAS, _POWER_NAN = 127, 0xFF
ROUND_MODES = "up", "down", "nearest"


class _FloatFormat(NamedTuple):
    """The encoding of a low-bit float with a sign, a fraction and subnormal numbers."""

    fraction_bits: int
    smallest_normal: float
    #: The sign's bit, and the code of the largest number.
    sign: int
    largest: int
    #: The code that a NaN gets, which is that of -0 in a type that lacks one of the two.
    nan: int
    has_nan: bool
    has_infinity: bool

    @property
    def smallest(self) -> float:
        return self.smallest_normal / (1 << self.fraction_bits)

    @property
    def has_one_zero(self) -> bool:
        return self.has_nan and self.nan == self.sign


@functools.cache
def _float_format(dtype: np.dtype) -> _FloatFormat:
    import ml_dtypes

    info = ml_dtypes.finfo(dtype)
    specials = np.array([info.max, np.nan, np.inf], np.float32).astype(dtype)
    (largest, nan, _), values = specials.view(_BYTE).tolist(), specials.astype(np.float32)
    return _FloatFormat(
        fraction_bits=info.nmant,
        smallest_normal=float(info.smallest_normal),
        sign=1 << (bits_of(dtype) - 1),
        largest=largest,
        nan=nan,
        has_nan=bool(np.isnan(values[1])),
        has_infinity=bool(np.isinf(values[2])),
    )


def integer_limits(dtype: np.dtype) -> tuple[int, int]:
    """Returns the least and the greatest value of an integer type of any width."""
    count = 1 << bits_of(dtype)
    return (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)


def decoded(x: Term) -> Term:
    """Returns a low-bit tensor's values as int8, uint8 or float32, and any other tensor as it is.

    Constant integers give a constant.
    """
    if not is_low_bit(x.dtype):
        return x
    if is_low_bit_integer(x.dtype):
        return _integer_values(x)
    if x.value.data is not None:
        import ml_dtypes

        # bfloat16 holds every low-bit float exactly, in half the bytes of float32.
        exact = x.value.data.astype(np.float32).astype(ml_dtypes.bfloat16)
        return x.like(constant(exact)).cast(np.float32)
    codes = _codes(x).cast(np.int32)
    if x.dtype.name == POWERS_OF_TWO:
        return _power_values(codes)
    return _float_values(codes, _float_format(x.dtype))


def converted(x: Term, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Term:
    """Casts `x` to `dtype`. Either type may be a low-bit one.

    With `saturate`, what is too large for an 8-bit float becomes its largest number. `round_mode`
    is for powers of two alone.
    """
    if x.dtype == dtype:
        return x
    x = decoded(x)
    if not is_low_bit(dtype):
        return x.cast(dtype)
    if is_low_bit_integer(dtype):
        codes = _integer_codes(x, dtype)
    elif dtype.name == POWERS_OF_TWO:
        codes = _power_codes(x.cast(np.float64), saturate, round_mode)
    else:
        exact = x if x.dtype == np.float64 else x.cast(np.float32)
        codes = _float_codes(exact, _float_format(dtype), saturate)
    return codes.cast(_BYTE).then(ops.Bitcast(dtype))


def reinterpreted(x: Term, dtype: np.dtype) -> Term:
    """Returns the bits of `x` as another type of the same width."""
    if (bits := bits_of(dtype)) < 8:
        x = _lowest(_codes(x), bits)
    return x.then(ops.Bitcast(dtype))


def _codes(x: Term) -> Term:
    """Returns the bytes of `x`. Bytes that were just computed are reused, so that loops fuse."""
    if isinstance(x.value.op, ops.Bitcast) and x.value.operands[0].dtype == _BYTE:
        return x.like(x.value.operands[0])
    return x.then(ops.Bitcast(_BYTE))


def _lowest(x: Term, bits: int) -> Term:
    return x.apply("bitwise_and", (1 << bits) - 1)


def _integer_values(x: Term) -> Term:
    """Decodes low-bit integers to bytes. The spare bits of each code may hold anything."""
    low, high = integer_limits(x.dtype)
    byte = np.int8 if low else np.uint8
    if (data := x.value.data) is not None:
        values: Any = data.view(byte)
        is_ready = low <= values.min(initial=0) and values.max(initial=0) <= high
        return x.like(constant(values if is_ready else data.astype(byte)))
    codes = _lowest(_codes(x), bits_of(x.dtype)).cast(byte)
    return (codes ^ -low) + low if low else codes


def _integer_codes(x: Term, dtype: np.dtype) -> Term:
    """Encodes `x` as low-bit integers.

    An integer wraps around. A float is rounded, and gives 0 if that is out of range.
    """
    if x.dtype.kind not in "biu":
        low, high = integer_limits(dtype)
        whole = (x if x.dtype == np.float64 else x.cast(np.float32)).apply("rint")
        x = ((whole >= low) & (whole <= high)).choose(whole, 0).cast(np.int32)
    return _lowest(x.cast(_BYTE), bits_of(dtype))


def _float_values(codes: Term, format_: _FloatFormat) -> Term:
    magnitude = codes.apply("bitwise_and", format_.sign - 1)
    doublings = (magnitude >> format_.fraction_bits).apply("maximum", 1) - 1
    significand = magnitude - doublings * (1 << format_.fraction_bits)
    power = codes.like(1).apply("left_shift", doublings)
    values = significand.cast(np.float32) * power.cast(np.float32) * format_.smallest
    if format_.has_one_zero:
        values = codes.apply("equal", format_.nan).choose(np.nan, values)
    elif format_.has_nan:
        values = (magnitude > format_.largest).choose(np.nan, values)
    if format_.has_infinity:
        values = magnitude.apply("equal", format_.largest + 1).choose(np.inf, values)
    return (codes >= format_.sign).choose(-values, values)


def _float_codes(x: Term, format_: _FloatFormat, saturate: bool) -> Term:
    """Encodes float32 or float64 as low-bit floats, rounding to the nearest and ties to even."""
    integer, fraction_bits = np.dtype(f"i{x.dtype.itemsize}"), np.finfo(x.dtype).nmant
    bits, dropped = x.then(ops.Bitcast(integer)), fraction_bits - format_.fraction_bits
    first_normal = int(np.array(format_.smallest_normal, x.dtype).view(integer))
    # With the exponent's bias changed, a code is the leading bits. A carry runs into the exponent.
    long = _lowest(bits, bits_of(integer) - 1) - (first_normal - (1 << fraction_bits))
    normal = (long + _lowest(long >> dropped, 1) + ((1 << (dropped - 1)) - 1)) >> dropped
    size = abs(x)
    subnormal = (size * (1 / format_.smallest)).apply("rint").cast(integer)
    codes = (size < format_.smallest_normal).choose(subnormal, normal)
    # The code after the largest number's is that of infinity, or else of NaN.
    codes = codes.apply("minimum", format_.largest + int(format_.has_nan and not saturate))
    codes = x.apply("isnan").choose(format_.nan, codes)
    is_negative = bits < 0
    if format_.has_one_zero:
        is_negative &= codes.apply("bitwise_and", format_.sign - 1) > 0
    return is_negative.choose(codes ^ format_.sign, codes)


def _power_values(codes: Term) -> Term:
    one = 1 << np.finfo(np.float32).nmant
    # Half an exponent's unit makes the least of them, which is subnormal, and makes a quiet NaN.
    is_end = codes.apply("equal", 0).apply("logical_or", codes.apply("equal", _POWER_NAN))
    bits = codes * one + is_end.cast(np.int32) * (one // 2)
    return bits.then(ops.Bitcast(np.dtype(np.float32)))


def _power_codes(x: Term, saturate: bool, round_mode: str) -> Term:
    """Encodes float64 as powers of two. Zero and less count as too small.

    In float64 each of these powers is a normal number.
    """
    info = np.finfo(np.float64)
    one, inside = 1 << info.nmant, x.clip(2.0**-_POWER_BIAS, 2.0**_POWER_BIAS)
    carry = {"up": one - 1, "down": 0, "nearest": one // 2}[round_mode]
    exponents = (inside.then(ops.Bitcast(np.dtype(np.int64))) + carry) >> info.nmant
    is_nan = x.apply("isnan") if saturate else x.apply("not_equal", inside)
    return is_nan.choose(_POWER_NAN, exponents - (info.maxexp - 1 - _POWER_BIAS))
