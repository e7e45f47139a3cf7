"""The `simd` primitives of CUDA kernels, as Numba intrinsics that share the CPU's maths.

A thread holds a number, or a *run* of neighbouring elements as a tuple. As an operand, a number
stands for all of a run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import cuda as cuda
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ...base.abi import WORD
from ..compiler import functions, narrow
from ..compiler.aliases import Compiled
from ..compiler.intrinsics import I32, I64, Typed, Word, primitive
from ..compiler.lanes import BOOL, SimdValue, element_type, splat
from ..layouts.gpu import Window

#: The threads that can exchange numbers with no barrier.
WARP = 32

_GENERIC, _GLOBAL = 0, 1
_WIDE = ir.VectorType(I32, 4)
_PAIR = ir.VectorType(I64, 2)


def _held(dtype: str, *_: Signature) -> types.Type:
    return numba.from_dtype(narrow.held_as(np.dtype(dtype)))


def _element(type_: types.Type) -> types.Type:
    return type_.dtype if isinstance(type_, types.UniTuple) else types.unliteral(type_)


def _shaped(element: types.Type, *operands: types.Type) -> types.Type:
    """Returns the type of a run of `element` if any operand is a run, and else `element`."""
    runs = (type_.count for type_ in operands if isinstance(type_, types.UniTuple))
    return types.UniTuple(element, count) if (count := max(runs, default=0)) else element


def _lanes(builder: ir.IRBuilder, x: Typed, count: int = 1) -> list[SimdValue]:
    is_run, dtype = isinstance(x.type, types.UniTuple), np.dtype(_element(x.type).name)
    values = cgutils.unpack_tuple(builder, x.value) if is_run else [x.value] * count
    return [SimdValue(builder, splat(builder, value, 1), dtype) for value in values]


def _scalar(x: SimdValue) -> ir.Value:
    return x.builder.extract_element(x.value, I32(0))


def _mapped(
    builder: ir.IRBuilder, function: Callable[..., SimdValue], *operands: Typed
) -> ir.Value:
    count = getattr(_shaped(types.int64, *(x.type for x in operands)), "count", 0)
    columns = (_lanes(builder, x, count or 1) for x in operands)
    results = [_scalar(function(*lanes)) for lanes in zip(*columns, strict=True)]
    return cgutils.pack_array(builder, results) if count else results[0]


def _stored_as(dtype: np.dtype) -> np.dtype:
    return dtype if narrow.held_as(dtype) == dtype != BOOL else np.dtype(f"u{dtype.itemsize}")


def _from_memory(builder: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> ir.Value:
    x = SimdValue(builder, splat(builder, value, 1), _stored_as(dtype))
    if x.dtype != dtype:
        x = x != 0 if dtype == BOOL else narrow.from_bits(x, dtype)
    return _scalar(x)


def _to_memory(x: SimdValue, dtype: np.dtype) -> ir.Value:
    if narrow.held_as(dtype) != dtype:
        return _scalar(narrow.to_bits(narrow.cast(x, dtype), dtype))
    return _scalar(functions.cast(x, _stored_as(dtype)))


def _at(builder: ir.IRBuilder, address: Word, type_: ir.Type, space: int = _GLOBAL) -> ir.Value:
    is_on_gpu = builder.module.triple.startswith("nvptx")
    return builder.inttoptr(address, type_.as_pointer(space if is_on_gpu else _GENERIC))


def _is_one_access(
    builder: ir.IRBuilder, size: int, length: int, address: Word, stride: Word, count: Word
) -> ir.Value:
    is_aligned = builder.icmp_signed("==", builder.and_(address, I64(size * length - 1)), I64(0))
    is_whole = builder.icmp_signed(">=", count, I64(length))
    return builder.and_(
        builder.and_(is_aligned, is_whole), builder.icmp_signed("==", stride, I64(size))
    )


def _access_type(size: int) -> ir.Type:
    """Returns the LLVM type whose load or store of `size` bytes becomes one PTX instruction."""
    return ir.VectorType(I32, size // 4) if size > 4 else ir.IntType(8 * size)


def _loads(space: int) -> dict[str, Any]:
    def element(builder: ir.IRBuilder, dtype: np.dtype, address: Word) -> ir.Value:
        return builder.load(_at(builder, address, element_type(_stored_as(dtype)), space))

    @primitive(_held)
    def load(builder: ir.IRBuilder, dtype: str, address: Word) -> ir.Value:
        return _from_memory(builder, element(builder, np.dtype(dtype), address), np.dtype(dtype))

    @primitive(lambda dtype, length, *_: types.UniTuple(_held(dtype), length))
    def load_run(
        builder: ir.IRBuilder, dtype: str, length: int, address: Word, stride: Word, count: Word
    ) -> ir.Value:
        """Loads a run of `length` elements.

        Past `count`, which is positive, it repeats the last.
        """
        kind, size = np.dtype(dtype), np.dtype(dtype).itemsize
        type_, last = element_type(_stored_as(kind)), builder.sub(count, I64(1))
        slots = [cgutils.alloca_once(builder, type_) for _ in range(length)]
        with builder.if_else(_is_one_access(builder, size, length, address, stride, count)) as ways:
            with ways[0]:
                pointer = _at(builder, address, _access_type(size * length), space)
                whole = builder.load(pointer, align=size * length)
                whole = builder.bitcast(whole, ir.VectorType(type_, length))
                for number, slot in enumerate(slots):
                    builder.store(builder.extract_element(whole, I32(number)), slot)
            with ways[1]:
                for number, slot in enumerate(slots):
                    is_inside = builder.icmp_signed("<", I64(number), count)
                    offset = builder.mul(builder.select(is_inside, I64(number), last), stride)
                    builder.store(element(builder, kind, builder.add(address, offset)), slot)
        values = [_from_memory(builder, builder.load(slot), kind) for slot in slots]
        return cgutils.pack_array(builder, values)

    @primitive(types.UniTuple(types.int64, 2))
    def load_wide(builder: ir.IRBuilder, address: Word) -> ir.Value:
        """Loads 16 aligned bytes, as their low and high halves."""
        pair = builder.bitcast(builder.load(_at(builder, address, _WIDE, space), align=16), _PAIR)
        return cgutils.pack_array(
            builder, [builder.extract_element(pair, I32(i)) for i in range(2)]
        )

    return {"load": load, "load_run": load_run, "load_wide": load_wide}


globals().update(_loads(_GLOBAL))


@functools.cache
def reaching_shared() -> ModuleType:
    """Returns a copy of this module whose loads can read shared memory too."""
    module = ModuleType(f"{__name__}.reaching_shared")
    vars(module).update(globals() | _loads(_GENERIC), __name__=module.__name__)
    return module


def relocator(windows: Sequence[Window], first: int) -> Compiled:
    """Returns an intrinsic that redirects pointers to inlined tensors to their shared `copy`.

    It takes a tuple of the kernel's parameter words, which starts at word `first`.
    """

    @intrinsic
    def relocated(
        typing_context: Context, words: types.Type, spans: types.Type, copy: types.Type
    ) -> Any:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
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
def store(builder: ir.IRBuilder, dtype: str, x: Typed, address: Word) -> None:
    [lane] = _lanes(builder, x)
    value = _to_memory(lane, np.dtype(dtype))
    builder.store(value, _at(builder, address, value.type))


@primitive(types.void)
def store_run(
    builder: ir.IRBuilder,
    dtype: str,
    length: int,
    x: Typed,
    address: Word,
    stride: Word,
    count: Word,
) -> None:
    size = np.dtype(dtype).itemsize
    values = [_to_memory(lane, np.dtype(dtype)) for lane in _lanes(builder, x, length)]
    with builder.if_else(_is_one_access(builder, size, length, address, stride, count)) as ways:
        with ways[0]:
            whole, type_ = splat(builder, values[0], length), _access_type(size * length)
            for number, value in enumerate(values):
                whole = builder.insert_element(whole, value, I32(number))
            pointer = _at(builder, address, type_)
            builder.store(builder.bitcast(whole, type_), pointer, align=size * length)
        with ways[1]:
            for number, value in enumerate(values):
                with builder.if_then(builder.icmp_signed("<", I64(number), count)):
                    target = builder.add(address, builder.mul(I64(number), stride))
                    builder.store(value, _at(builder, target, value.type))


@primitive(types.void)
def store_wide(builder: ir.IRBuilder, low: Word, high: Word, address: Word) -> None:
    pair = builder.insert_element(splat(builder, low, 2), high, I32(1))
    builder.store(builder.bitcast(pair, _WIDE), _at(builder, address, _WIDE), align=16)


@primitive(types.int64)
def funnel(builder: ir.IRBuilder, low: Word, high: Word, bits: Word) -> ir.Value:
    """Returns the low 64 bits of `high:low` shifted right by `bits`, which is below 64."""
    above = builder.shl(builder.shl(high, I64(1)), builder.sub(I64(63), bits))
    return builder.or_(builder.lshr(low, bits), above)


@intrinsic(prefer_literal=True)
def cell(typing_context: Context, dtype: types.Type, address: types.Type) -> Any:
    """Returns an array of the one element at `address`, for Numba's atomics."""
    if not isinstance(dtype, types.StringLiteral):
        return None
    type_ = types.Array(_held(dtype.literal_value), 1, "C")
    size = np.dtype(dtype.literal_value).itemsize

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        array = context.make_array(type_)(context, builder)
        data = builder.inttoptr(values[1], array.data.type)
        populate_array(array, data, [I64(1)], [I64(size)], I64(size), None)
        return array._getvalue()

    return type_(dtype, types.int64), generate


@primitive(lambda dtype, x: _shaped(_held(dtype), x))
def cast(builder: ir.IRBuilder, dtype: str, x: Typed) -> ir.Value:
    return _mapped(builder, lambda lane: narrow.cast(lane, np.dtype(dtype)), x)


filled = cast


@primitive(_held)
def neutral(builder: ir.IRBuilder, dtype: str, function: str) -> ir.Value:
    held = narrow.held_as(np.dtype(dtype))
    return _scalar(SimdValue.constant(builder, functions.neutral(held, function), held, 1))


@primitive(lambda numbers: numbers)
def run_of(builder: ir.IRBuilder, numbers: Typed) -> ir.Value:
    return numbers.value


@primitive(lambda function, length, x, count: _element(x))
def fold(builder: ir.IRBuilder, function: str, length: int, x: Typed, count: Word) -> ir.Value:
    """Combines the first `count` elements of a run, of which there is at least one."""
    total, *others = _lanes(builder, x, length)
    for number, lane in enumerate(others, 1):
        is_inside = SimdValue(builder, splat(builder, count, 1), np.dtype(np.int64)) > number
        total = is_inside.choose(functions.named(function)(total, lane), total)
    return _scalar(total)


@primitive(types.int64)
def to_bits(builder: ir.IRBuilder, x: Typed) -> ir.Value:
    [lane] = _lanes(builder, x)
    return _scalar(functions.cast(lane.bits() if lane.is_float else lane, np.dtype(np.int64)))


@primitive(lambda bits, like: like)
def from_bits(builder: ir.IRBuilder, bits: Word, like: Typed) -> ir.Value:
    dtype, [lane] = np.dtype(like.type.name), _lanes(builder, Typed(types.int64, bits))
    if dtype.kind != "f":
        return _scalar(functions.cast(lane, dtype))
    return _scalar(functions.cast(lane, np.dtype(f"i{dtype.itemsize}")).converted("bitcast", dtype))


def __getattr__(name: str) -> Any:
    return _elementwise(name)


@functools.cache
def _elementwise(name: str) -> Compiled:
    function = functions.named(name)

    def typer(typing_context: Context, *operands: types.Type) -> Any:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            given = map(Typed, operands, cgutils.unpack_tuple(builder, values[0]))
            return _mapped(builder, function, *given)

        element = types.boolean if name in functions.COMPARISONS else _element(operands[-1])
        return _shaped(element, *operands)(types.StarArgTuple.from_types(operands)), generate

    typer.__name__ = name
    return intrinsic(typer)
