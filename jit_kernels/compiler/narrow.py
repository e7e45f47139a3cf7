"""Conversions of float16 and bfloat16, which are computed in float32 and then rounded."""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import ir

from . import functions
from .intrinsics import I32
from .lanes import SimdValue, element_type, splat

HALF, SINGLE, _BITS = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.uint16)


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """Returns `dtype.name` from a cache, since NumPy computes it anew each time."""
    return dtype.name


def is_brain(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is bfloat16, by name, since NumPy itself has no such dtype."""
    return name_of(dtype) == "bfloat16"


def held_as(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which values of `dtype` are held in registers."""
    return SINGLE if dtype == HALF or is_brain(dtype) else dtype


def rounded(x: SimdValue, dtype: np.dtype) -> SimdValue:
    if is_brain(dtype):
        bits = x.bits()
        # To the nearest, and on a tie to even. A NaN must neither carry nor lose all its payload.
        nearest = (x != x).choose(bits | 1 << 22, bits + ((bits >> 16) & 1) + 0x7FFF)
        return (nearest & -(1 << 16)).converted("bitcast", SINGLE)
    return from_bits(to_bits(x, dtype), dtype) if dtype == HALF else x


def cast(x: SimdValue, dtype: np.dtype) -> SimdValue:
    if held_as(dtype) != dtype and x.dtype == np.float64:
        # Few CPUs do this in one step. Rounding to odd first makes two steps come out the same.
        near = functions.cast(x, SINGLE)
        back = functions.cast(near, x.dtype)
        toward_zero = (abs(back) > abs(x)).choose(near.bits() - 1, near.bits())
        x = (back != x).choose(toward_zero | 1, toward_zero).converted("bitcast", SINGLE)
    return rounded(functions.cast(x, held_as(dtype)), dtype)


def to_bits(x: SimdValue, dtype: np.dtype) -> SimdValue:
    """Returns the 16 bits that store `x` as `dtype`. For bfloat16, `x` must be rounded already."""
    if is_brain(dtype):
        return (x.bits() >> 16).converted("trunc", _BITS)
    if x.is_on_gpu:
        return _converted_in_ptx(x, "cvt.rn.f16.f32", "=h,f", _BITS)
    return x.converted("fptrunc", HALF).converted("bitcast", _BITS)


def from_bits(bits: SimdValue, dtype: np.dtype) -> SimdValue:
    if is_brain(dtype):
        return (bits.converted("zext", np.int32) << 16).converted("bitcast", SINGLE)
    if bits.is_on_gpu:
        return _converted_in_ptx(bits, "cvt.f32.f16", "=f,h", SINGLE)
    return bits.converted("bitcast", HALF).converted("fpext", SINGLE)


def _converted_in_ptx(x: SimdValue, instruction: str, registers: str, dtype: np.dtype) -> SimdValue:
    """Converts one lane with a PTX instruction, since NVVM has no float16 type."""
    lane = x.builder.extract_element(x.value, I32(0))
    type_ = ir.FunctionType(element_type(dtype), [lane.type])
    result = x.builder.asm(type_, f"{instruction} $0, $1;", registers, [lane], side_effect=False)
    return SimdValue(x.builder, splat(x.builder, result, 1), dtype)
