"""What Numba lacks for raw memory: typed access at an address, atomics, and C calls.

Addresses are int64, and so is everything that crosses a call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from ...base.abi import ALIGNMENT
from ..layouts.host import host
from .aliases import Compiled

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
POINTER = I8.as_pointer()
#: The size of a cache line.
LINE_BYTES = 64


def primitive(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *arguments)`, a function that writes LLVM code.

    Each parameter's annotation says what it gets: "str" or "int" a compile-time constant, "Word"
    an LLVM int64, "Type" the Numba type alone, and anything else a `Typed` value. `result` is a
    Numba type, or a function of the arguments' constants and types that gives one.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        signature = inspect.signature(emit)
        kinds = [parameter.annotation for parameter in signature.parameters.values()][1:]

        @functools.wraps(emit)
        def typer(typing_context: Context, *given: Any) -> Any:
            declared, static = [], []
            for kind, type_ in zip(kinds, given, strict=True):
                if kind in ("str", "int") and not isinstance(type_, types.Literal):
                    return None
                declared.append(types.int64 if kind == "Word" else type_)
                static.append(type_.literal_value if kind in ("str", "int") else type_)

            def generate(
                context: BaseContext,
                builder: ir.IRBuilder,
                _: Signature,
                values: Sequence[ir.Value],
            ) -> Any:
                arguments = (
                    value
                    if kind == "Word"
                    else known
                    if kind in ("str", "int", "Type")
                    else Typed(known, value)
                    for kind, known, value in zip(kinds, static, values, strict=True)
                )
                value = emit(builder, *arguments)
                return context.get_dummy_value() if value is None else value

            returned = result if isinstance(result, types.Type) else result(*static)
            return returned(*declared), generate

        def direct(builder: ir.IRBuilder, *given: Any) -> Any:
            """Emits the primitive for `direct.py`, without Numba's typing."""
            pairs = zip(kinds, given, strict=True)
            value = emit(
                builder, *(I64(x) if k == "Word" and type(x) is int else x for k, x in pairs)
            )
            if isinstance(result, types.Type):
                return value
            return Typed(result(*(x.type if isinstance(x, Typed) else x for x in given)), value)

        made = intrinsic(prefer_literal=True)(typer)
        made.direct = direct
        return made

    return decorate


Word: TypeAlias = ir.Value
Type: TypeAlias = types.Type


class Typed:
    """An LLVM value with its Numba type."""

    def __init__(self, type_: types.Type, value: ir.Value) -> None:
        self.type, self.value = type_, value


def at(
    builder: ir.IRBuilder, address: Word, type_: ir.Type, offset: Word | None = None
) -> ir.Value:
    """Returns a pointer to `type_`. LLVM folds a byte `offset` into the addressing mode."""
    pointer = address if address.type == POINTER else builder.inttoptr(address, POINTER)
    if offset is not None:
        pointer = builder.gep(pointer, [offset])
    return builder.bitcast(pointer, type_.as_pointer())


def call_named(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic or a C function. Numba may have declared it with other types."""
    type_ = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, type_, name)
    if function.function_type != type_:
        function = builder.bitcast(function, type_.as_pointer())
    return builder.call(function, arguments)


@primitive(lambda record, *_: record.dtype)
def row(builder: ir.IRBuilder, record: Type, address: Word, index: Word) -> ir.Value:
    """Returns row `index` of the table at `address`, whose rows have the dtype `record`."""
    size = record.dtype.size
    return at(builder, address, ir.ArrayType(I8, size), builder.mul(index, I64(size)))


@primitive(types.int64)
def field(builder: ir.IRBuilder, record: Typed, name: str) -> ir.Value:
    """Returns the address of the column `name` of a row."""
    return builder.add(builder.ptrtoint(record.value, I64), I64(record.type.offset(name)))


@primitive(lambda dtype, _: types.CPointer(getattr(types, dtype)))
def pointer(builder: ir.IRBuilder, dtype: str, address: Word) -> ir.Value:
    """Returns the memory at `address` as a pointer that indexes like an array of `dtype`."""
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return at(builder, address, floats.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize))


@primitive(types.CPointer(types.int64))
def words(builder: ir.IRBuilder, address: Word) -> ir.Value:
    """Returns the memory at `address` as a pointer that indexes like an array of int64."""
    return at(builder, address, I64)


@primitive(types.int64)
def stack_bytes(builder: ir.IRBuilder, size: int) -> ir.Value:
    """Returns the address of `size` bytes of stack, valid until the calling function returns."""
    with builder.goto_entry_block():
        block = builder.alloca(ir.ArrayType(I8, size))
        block.align = ALIGNMENT
    return builder.ptrtoint(block, I64)


@primitive(types.void)
def move_bytes(builder: ir.IRBuilder, target: Word, source: Word, size: Word) -> None:
    """Copies bytes, as `memcpy`. A constant `size` becomes an unaligned load and store."""
    cgutils.raw_memcpy(builder, at(builder, target, I8), at(builder, source, I8), size, 1)


@primitive(types.boolean)
def same_bytes(builder: ir.IRBuilder, first: Word, second: Word, size: Word) -> ir.Value:
    """Returns whether two runs of `size` bytes are equal."""
    ends = at(builder, first, I8), at(builder, second, I8)
    return builder.icmp_signed("==", call_named(builder, "memcmp", I32, *ends, size), I32(0))


@primitive(types.void)
def clear_bytes(builder: ir.IRBuilder, address: Word, size: Word) -> None:
    cgutils.memset(builder, at(builder, address, I8), size, 0)


@primitive(types.void)
def prefetch(builder: ir.IRBuilder, address: Word) -> None:
    """Prefetches a cache line into L2. An invalid address is harmless."""
    read, second_level, data = I32(0), I32(2), I32(1)
    call_named(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        at(builder, address, I8),
        read,
        second_level,
        data,
    )


@primitive(types.int64)
def atomic_load(builder: ir.IRBuilder, address: Word) -> ir.Value:
    return builder.load_atomic(at(builder, address, I64), "seq_cst", 8)


@primitive(types.void)
def atomic_store(builder: ir.IRBuilder, address: Word, value: Word) -> None:
    """Stores with release order: a thread that reads `value` also sees all earlier writes."""
    builder.store_atomic(value, at(builder, address, I64), "release", 8)


@primitive(types.int64)
def atomic_add(builder: ir.IRBuilder, address: Word, value: Word) -> ir.Value:
    """Adds to the int64 at `address` atomically, and returns its old value."""
    return builder.atomic_rmw("add", at(builder, address, I64), value, "seq_cst")


@primitive(types.int64)
def atomic_exchange(builder: ir.IRBuilder, address: Word, value: Word) -> ir.Value:
    return builder.atomic_rmw("xchg", at(builder, address, I64), value, "seq_cst")


@primitive(types.void)
def pause(builder: ir.IRBuilder) -> None:
    """Tells the CPU that this is a spin loop."""
    if host().architecture == "x86_64":
        call_named(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif host().architecture == "aarch64":
        # On most cores `yield` takes no time, so a spin would be all system calls.
        call_named(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@intrinsic
def call(typing_context: Context, function: types.Type, *arguments: types.Type) -> Any:
    """Calls the entry point at the address `function`, with int64 arguments and result."""
    packed = types.StarArgUniTuple(types.int64, len(arguments))

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        type_ = ir.FunctionType(I64, [I64] * len(arguments))
        callee = builder.inttoptr(values[0], type_.as_pointer())
        return builder.call(callee, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, packed), generate


@intrinsic
def call_in(
    typing_context: Context, table: types.Type, index: types.Type, *arguments: types.Type
) -> Any:
    """Calls function `index` of a table of C functions, and returns its `int` result."""
    packed = types.StarArgUniTuple(types.int64, len(arguments))

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        type_ = ir.FunctionType(I32, [I64] * len(arguments))
        callee = builder.load(builder.gep(at(builder, values[0], type_.as_pointer()), [values[1]]))
        return builder.sext(builder.call(callee, cgutils.unpack_tuple(builder, values[2])), I64)

    return types.int64(types.int64, types.int64, packed), generate


def c_function(name: str, arity: int, result: Any = types.int64) -> Compiled:
    """Returns an intrinsic that calls the C function `name`, which takes pointers or integers."""

    def typer(typing_context: Context, *arguments: types.Type) -> Any:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            return call_named(builder, name, context.get_value_type(result), *unpacked)

        return result(types.StarArgTuple([types.int64] * arity)), generate

    return intrinsic(typer)
