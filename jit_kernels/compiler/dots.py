"""Dot products of 8-bit integers, by the best instruction that the CPU has."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from ..layouts.host import ByteProducts, host
from .intrinsics import I8, call_named
from .lanes import SimdValue

_INT16 = np.dtype(np.int16)
# The x86 intrinsics, by the count of int32 lanes.
_PAIRS_OF_BYTES = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PAIRS_OF_HALVES = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
#: The amount to subtract from the unsigned bytes of `add_dots`, since Arm's sdot takes signed ones.
BIAS = 128 if host().byte_products is ByteProducts.SIGNED_DOT else 0


def unbiased(unsigned: SimdValue) -> SimdValue:
    """Subtracts `BIAS` from each of the four unsigned bytes in every int32 lane."""
    return unsigned ^ -0x7F7F7F80 if BIAS else unsigned


def add_dots(
    total: SimdValue, unsigned: SimdValue, signed: SimdValue, pairs_fit: bool
) -> SimdValue:
    """Returns `total` plus the dot product of the four bytes in each lane of the two others.

    `unsigned` is `unbiased`, or has no byte above 127. The caller makes up for a bias.
    `pairs_fit` promises that the products of two neighbours add up to an int16. Nothing saturates.
    """
    match host().byte_products:
        case ByteProducts.VNNI:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.count}"
            return _call(name, total, total.value, unsigned.value, signed.value)
        case ByteProducts.MIXED_DOT:
            return _arm_dot("usdot", total, unsigned, signed)
        case ByteProducts.SIGNED_DOT:
            return _arm_dot("sdot", total, unsigned, signed)
        case ByteProducts.PAIRS if pairs_fit:
            name, model = f"llvm.x86.{_PAIRS_OF_BYTES[total.count]}", _halves(total)
            pairs = _call(name, model, _bytes(unsigned), _bytes(signed))
            return total + _add_halves(total, pairs, pairs.like(1))
        case ByteProducts.PAIRS:
            a, b = _halves(unsigned), _halves(signed)
            total += _add_halves(total, a & 0xFF, (b << 8) >> 8)
            return total + _add_halves(total, (a >> 8) & 0xFF, b >> 8)
    for shift in range(0, 32, 8):
        total += ((unsigned >> shift) & 0xFF) * ((signed << 24 - shift) >> 24)
    return total


def short_product(byte: SimdValue, short: SimdValue) -> SimdValue:
    """Multiplies int32 lanes that hold an unsigned byte by lanes that hold an int16."""
    if host().byte_products in (ByteProducts.VNNI, ByteProducts.PAIRS):
        return _add_halves(byte, _halves(byte), _halves(short))
    return byte * short


def _call(name: str, model: SimdValue, *operands: ir.Value) -> SimdValue:
    return model.with_value(call_named(model.builder, name, model.value.type, *operands))


def _arm_dot(name: str, total: SimdValue, a: SimdValue, b: SimdValue) -> SimdValue:
    return _call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", total, total.value, _bytes(a), _bytes(b))


def _add_halves(model: SimdValue, a: SimdValue, b: SimdValue) -> SimdValue:
    return _call(f"llvm.x86.{_PAIRS_OF_HALVES[model.count]}", model, a.value, b.value)


def _bytes(x: SimdValue) -> ir.Value:
    return x.builder.bitcast(x.value, ir.VectorType(I8, 4 * x.count))


def _halves(x: SimdValue) -> SimdValue:
    halves = x.builder.bitcast(x.value, ir.VectorType(ir.IntType(16), 2 * x.count))
    return SimdValue(x.builder, halves, _INT16)
