"""The primitives as intrinsics. A thread holds one lane, and the maths is the CPU's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...abi import WORD
from ..compiler import functions
from ..compiler.intrinsics import I32, I64, Word, primitive
from ..compiler.lanes import BOOL, Lanes, element_type, splat
from ..layouts.arguments import Window

_GENERIC, _GLOBAL = 0, 1
_WIDE = ir.VectorType(I32, 4)
_PAIR = ir.VectorType(I64, 2)


class Scalar:
    """Marks a parameter that takes a number of any dtype."""

    type: Any
    value: ir.Value


def _numba_type(dtype: str, *_: Any) -> Any:
    return numba.from_dtype(np.dtype(dtype))


def _at(builder: ir.IRBuilder, address: Word, type_: ir.Type, space: int = _GLOBAL) -> ir.Value:
    is_on_gpu = builder.module.triple.startswith("nvptx")
    return builder.inttoptr(address, type_.as_pointer(space if is_on_gpu else _GENERIC))


def _lane(builder: ir.IRBuilder, type_: Any, value: ir.Value) -> Lanes:
    return Lanes(builder, splat(builder, value, 1), np.dtype(types.unliteral(type_).name))


def _scalar(x: Lanes) -> ir.Value:
    return x.builder.extract_element(x.value, I32(0))


def _loads(space: int) -> dict[str, Any]:
    @primitive(_numba_type)
    def load(builder: ir.IRBuilder, dtype: str, address: Word) -> ir.Value:
        value = builder.load(_at(builder, address, element_type(np.dtype(dtype)), space))
        return builder.icmp_unsigned("!=", value, value.type(0)) if dtype == "bool" else value

    @primitive(types.UniTuple(types.int64, 2))
    def load_wide(builder: ir.IRBuilder, address: Word) -> ir.Value:
        """16 aligned bytes, as two halves. Only this vector type becomes one load."""
        pair = builder.bitcast(builder.load(_at(builder, address, _WIDE, space), align=16), _PAIR)
        return cgutils.pack_array(
            builder, [builder.extract_element(pair, I32(i)) for i in range(2)]
        )

    return {"load": load, "load_wide": load_wide}


globals().update(_loads(_GLOBAL))


@functools.cache
def reaching_shared() -> ModuleType:
    """These primitives, with loads that reach shared memory too."""
    module = ModuleType(f"{__name__}.reaching_shared")
    vars(module).update(globals() | _loads(_GENERIC), __name__=module.__name__)
    return module


def relocator(windows: Sequence[Window], first: int) -> Any:
    """For a kernel's words from number `first` on: points those in a window at its `copy`."""

    @intrinsic
    def relocated(typing_context: Any, words: Any, spans: Any, copy: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            result, bounds = values[0], cgutils.unpack_tuple(builder, values[1])
            target = builder.ptrtoint(
                context.make_array(copy)(context, builder, values[2]).data, I64
            )
            for window, start, size in zip(windows, bounds[::2], bounds[1::2], strict=True):
                for position in (
                    p - first for p in window.positions if 0 <= p - first < len(words)
                ):
                    offset = builder.sub(word := builder.extract_value(result, position), start)
                    is_inside = builder.icmp_unsigned("<", offset, size)
                    word = builder.select(is_inside, builder.add(target, offset), word)
                    result = builder.insert_value(result, word, position)
                target = builder.add(target, I64(window.words * WORD))
            return result

        return words(words, spans, copy), generate

    return relocated


@primitive(types.void)
def store(builder: ir.IRBuilder, x: Scalar, address: Word) -> None:
    value = builder.zext(x.value, ir.IntType(8)) if x.type == types.boolean else x.value
    builder.store(value, _at(builder, address, value.type))


@primitive(types.void)
def store_wide(builder: ir.IRBuilder, low: Word, high: Word, address: Word) -> None:
    pair = builder.insert_element(splat(builder, low, 2), high, I32(1))
    builder.store(builder.bitcast(pair, _WIDE), _at(builder, address, _WIDE), align=16)


@primitive(types.int64)
def funnel(builder: ir.IRBuilder, low: Word, high: Word, bits: Word) -> ir.Value:
    """The 64 bits from bit `bits` on, which is below 64, of `high:low`."""
    above = builder.shl(builder.shl(high, I64(1)), builder.sub(I64(63), bits))
    return builder.or_(builder.lshr(low, bits), above)


@primitive(_numba_type)
def cast(builder: ir.IRBuilder, dtype: str, x: Scalar) -> ir.Value:
    return _scalar(functions.cast(_lane(builder, x.type, x.value), np.dtype(dtype)))


filled = cast


@primitive(_numba_type)
def neutral(builder: ir.IRBuilder, dtype: str, function: str) -> ir.Value:
    number = functions.neutral(np.dtype(dtype), function)
    return _scalar(Lanes.constant(builder, number, np.dtype(dtype), 1))


@primitive(types.int64)
def to_bits(builder: ir.IRBuilder, x: Scalar) -> ir.Value:
    lane = _lane(builder, x.type, x.value)
    return _scalar(functions.cast(lane.bits() if lane.is_float else lane, np.dtype(np.int64)))


@primitive(lambda bits, like: like)
def from_bits(builder: ir.IRBuilder, bits: Word, like: Scalar) -> ir.Value:
    dtype, lane = np.dtype(like.type.name), _lane(builder, types.int64, bits)
    if dtype.kind != "f":
        return _scalar(functions.cast(lane, dtype))
    return _scalar(functions.cast(lane, np.dtype(f"i{dtype.itemsize}")).converted("bitcast", dtype))


def __getattr__(name: str) -> Any:
    return _elementwise(name)


@functools.cache
def _elementwise(name: str) -> Any:
    function = functions.named(name)

    def typer(typing_context: Any, *operands: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            pairs = zip(operands, cgutils.unpack_tuple(builder, values[0]), strict=True)
            return _scalar(function(*(_lane(builder, *pair) for pair in pairs)))

        result = _numba_type(BOOL.name) if name in functions.COMPARISONS else operands[-1]
        return result(types.StarArgTuple.from_types(operands)), generate

    typer.__name__ = name
    return intrinsic(typer)
