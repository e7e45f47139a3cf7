"""Vectors for Numba code: `LANES` elements of any dtype, with loads, stores and arithmetic.

Each function of `functions.py` is here under its name, as in `simd.add(a, b)`. float16 and
bfloat16 are storage types: they are held as float32, and rounded after each operation.

A vector has `LANES` lanes unless a function says otherwise. As an operand, one lane stands for all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model
from numpy.typing import DTypeLike

from ..layouts.host import host
from . import functions, narrow
from .aliases import Compiled
from .intrinsics import I8, I32, I64, POINTER, Typed, Word, at, call_named, primitive
from .lanes import BOOL, SimdValue, element_type, overload_name, shuffle, splat
from .narrow import HALF, held_as, is_brain, name_of

LANES = host().lanes


class Vector(types.Type):
    def __init__(self, dtype: DTypeLike, lanes: int = LANES) -> None:
        self.element, self.lanes = np.dtype(dtype), lanes
        super().__init__(f"Vector({name_of(self.element)}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = ir.IntType(1) if vector.element == BOOL else element_type(held_as(vector.element))
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _lanes(builder: ir.IRBuilder, vector: Typed) -> SimdValue:
    return SimdValue(builder, vector.value, held_as(vector.type.element))


def _first_lanes(builder: ir.IRBuilder, count: Word) -> ir.Value:
    """Returns a mask of the lanes below `count`, which is less than `LANES`."""
    lanes = ir.VectorType(I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, I32), LANES))


def _from_memory(builder: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> ir.Value:
    stored = SimdValue(builder, value, np.dtype(np.uint8) if dtype == BOOL else dtype)
    if is_brain(dtype):
        return narrow.from_bits(stored, dtype).value
    return functions.cast(stored, held_as(dtype)).value if dtype in (BOOL, HALF) else value


def _transfer(
    builder: ir.IRBuilder,
    dtype: np.dtype,
    slot: ir.Value,
    address: Word,
    stride: Word,
    count: Word,
    storing: bool,
    unrolls: bool,
) -> None:
    """Moves up to `count` lanes between the vector in `slot` and memory, by the cheapest means."""
    element, align = element_type(dtype), dtype.itemsize
    type_ = ir.VectorType(element, LANES)
    memory, name = at(builder, address, type_), overload_name(type_)
    dense = builder.icmp_signed("==", stride, I64(align))
    full = builder.icmp_signed(">=", count, I64(LANES))
    done = builder.append_basic_block("moved")

    with builder.if_then(builder.and_(dense, full), likely=True):
        source, target = (slot, memory) if storing else (memory, slot)
        builder.store(builder.load(source, align=align), target, align=align)
        builder.branch(done)
    if not storing:
        with builder.if_then(builder.icmp_signed("==", stride, I64(0))):
            builder.store(splat(builder, builder.load(at(builder, address, element)), LANES), slot)
            builder.branch(done)
    # Elsewhere LLVM would unroll a masked move into a branch per lane.
    if host().vector_bytes == 64 or (host().vector_bytes == 32 and align >= 4):
        with builder.if_then(dense):
            rest = memory, I32(align), _first_lanes(builder, count)
            if storing:
                call_named(
                    builder,
                    f"llvm.masked.store.{name}.p0",
                    ir.VoidType(),
                    builder.load(slot),
                    *rest,
                )
            else:
                builder.store(
                    call_named(builder, f"llvm.masked.load.{name}.p0", type_, *rest, type_(None)),
                    slot,
                )
            builder.branch(done)
    if unrolls:
        with builder.if_then(full):
            vector = builder.load(slot)
            for lane in range(LANES):
                pointer = at(builder, address, element, builder.mul(stride, I64(lane)))
                if storing:
                    builder.store(builder.extract_element(vector, I32(lane)), pointer)
                else:
                    vector = builder.insert_element(vector, builder.load(pointer), I32(lane))
            builder.store(vector, slot)
            builder.branch(done)

    # A buffer of its own, since indexing `slot` would keep that out of registers.
    buffer = cgutils.alloca_once(builder, type_)
    builder.store(builder.load(slot) if storing else type_(None), buffer)
    with cgutils.for_range(builder, builder.select(full, I64(LANES), count)) as loop:
        lane = builder.gep(builder.bitcast(buffer, element.as_pointer()), [loop.index])
        pointer = at(builder, address, element, builder.mul(loop.index, stride))
        source, target = (lane, pointer) if storing else (pointer, lane)
        # Atomic, which costs nothing here, keeps LLVM from unrolling or vectorising a cold loop.
        builder.store(builder.load_atomic(source, "monotonic", align), target)
    builder.store(builder.load(buffer), slot)
    builder.branch(done)
    builder.position_at_end(done)


def _for_memory(builder: ir.IRBuilder, vector: Vector) -> ir.Value:
    dtype, x = vector.type.element, _lanes(builder, vector)
    if dtype in (BOOL, HALF):
        x = functions.cast(x, np.dtype(np.uint8) if dtype == BOOL else dtype)
    elif is_brain(dtype):
        x = (x.bits() >> 16).converted("trunc", np.int16)
    return x.value


def _moves(unrolls: bool) -> tuple[Any, Any]:
    @primitive(lambda dtype, *_: Vector(dtype))
    def load(
        builder: ir.IRBuilder, dtype: str, address: Word, stride: Word, count: Word
    ) -> ir.Value:
        """Loads `count` elements, `stride` bytes apart. Other lanes are 0 unless `stride` is."""
        stored = np.dtype(dtype)
        slot = cgutils.alloca_once(builder, ir.VectorType(element_type(stored), LANES))
        _transfer(builder, stored, slot, address, stride, count, False, unrolls)
        return _from_memory(builder, builder.load(slot), stored)

    @primitive(types.void)
    def store(
        builder: ir.IRBuilder, vector: Vector, address: Word, stride: Word, count: Word
    ) -> None:
        """Stores the first `count` lanes, `stride` bytes apart."""
        slot = cgutils.alloca_once_value(builder, _for_memory(builder, vector))
        _transfer(builder, vector.type.element, slot, address, stride, count, True, unrolls)

    return load, store


load, store = _moves(unrolls=False)
#: `load` and `store` unrolled, which takes more code and is fast for strided elements too.
gather, scatter = _moves(unrolls=True)


@primitive(lambda dtype, lanes, _: Vector(dtype, lanes))
def read(builder: ir.IRBuilder, dtype: str, lanes: int, address: Word) -> ir.Value:
    """Loads `lanes` consecutive elements."""
    stored = np.dtype(dtype)
    memory = at(builder, address, ir.VectorType(element_type(stored), lanes))
    return _from_memory(builder, builder.load(memory, align=1), stored)


@primitive(types.void)
def write(builder: ir.IRBuilder, vector: Vector, address: Word) -> None:
    value = _for_memory(builder, vector)
    builder.store(value, at(builder, address, value.type), align=1)


def _spaced(lanes: int, step: int) -> tuple[list[int], int]:
    """Returns each lane's index in the span that the lanes cover, and the first lane's index."""
    before = max(-step, 0) * (lanes - 1)
    return [before + lane * step for lane in range(lanes)], before


@primitive(lambda dtype, lanes, *_: Vector(dtype, lanes))
def read_every(
    builder: ir.IRBuilder, dtype: str, lanes: int, address: Word, stride: int
) -> ir.Value:
    """Loads elements at a small or negative constant stride, by whole vectors and shuffles.

    It reads the elements between them, but none outside their span.
    """
    stored = np.dtype(dtype)
    places, before = _spaced(lanes, stride // stored.itemsize)
    type_ = ir.VectorType(element_type(stored), lanes)
    # The last piece overlaps the one before, so that it ends at the last element.
    starts = [*range(0, max(places) + 1 - lanes, lanes), max(places) + 1 - lanes]
    found = type_(ir.Undefined)
    for start in starts:
        memory = at(builder, address, type_, I64((start - before) * stored.itemsize))
        order = [lanes + x - start if 0 <= x - start < lanes else n for n, x in enumerate(places)]
        found = shuffle(builder, found, builder.load(memory, align=1), order)
    return _from_memory(builder, found, stored)


@primitive(types.void)
def write_every(builder: ir.IRBuilder, vector: Vector, address: Word, stride: int) -> None:
    value = _for_memory(builder, vector)
    lanes, width = value.type.count, vector.type.element.itemsize
    if stride == -width:
        order, before = _spaced(lanes, -1)
        memory = at(builder, address, value.type, I64(-before * width))
        builder.store(shuffle(builder, value, value, order), memory, align=1)
        return
    for lane in range(lanes):
        memory = at(builder, address, value.type.element, I64(lane * stride))
        builder.store(builder.extract_element(value, I32(lane)), memory, align=1)


def _one_by_one(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    """Returns a vector's lanes as scalars, through the stack, which beats extracting each."""
    if vector.type.element == ir.IntType(1):
        return [builder.extract_element(vector, I32(n)) for n in range(vector.type.count)]
    lanes = builder.bitcast(
        cgutils.alloca_once_value(builder, vector), vector.type.element.as_pointer()
    )
    width = vector.type.element.get_abi_size(host().machine().target_data)
    # Atomic, which costs nothing here, keeps LLVM from turning the loads into extractions.
    places = (builder.gep(lanes, [I64(n)]) for n in range(vector.type.count))
    return [builder.load_atomic(place, "monotonic", width) for place in places]


@primitive(lambda dtype, _, offsets: Vector(dtype, offsets.lanes))
def read_at(builder: ir.IRBuilder, dtype: str, address: Word, offsets: Vector) -> ir.Value:
    """Gathers the elements at byte `offsets`, by scalar loads, which beat many CPUs' gather."""
    stored, lanes = np.dtype(dtype), offsets.type.lanes
    found = ir.VectorType(element_type(stored), lanes)(ir.Undefined)
    for lane, offset in enumerate(_one_by_one(builder, offsets.value)):
        element = builder.load(at(builder, address, element_type(stored), offset), align=1)
        found = builder.insert_element(found, element, I32(lane))
    return _from_memory(builder, found, stored)


@primitive(types.void)
def write_at(
    builder: ir.IRBuilder, function: str, vector: Vector, address: Word, offsets: Vector
) -> None:
    """Scatters the lanes in order, each combined with the old element by `function`, if any."""
    dtype, pairs = vector.type.element, (_one_by_one(builder, x.value) for x in (vector, offsets))
    for lane, offset in zip(*pairs, strict=True):
        place, new = (
            at(builder, address, I8, offset),
            Typed(Vector(dtype, 1), splat(builder, lane, 1)),
        )
        if function:
            new = _elementwise(function).direct(builder, read.direct(builder, dtype, 1, place), new)
        write.direct(builder, new, place)


@primitive(lambda a, _: Vector(a.element, 2 * a.lanes))
def zipped(builder: ir.IRBuilder, a: Vector, b: Vector) -> ir.Value:
    """Interleaves the lanes of two vectors."""
    lanes = a.type.lanes
    return shuffle(builder, a.value, b.value, [n // 2 + n % 2 * lanes for n in range(2 * lanes)])


@primitive(lambda lanes: Vector(np.int64, lanes))
def ramp(builder: ir.IRBuilder, lanes: int) -> ir.Value:
    """Returns the int64 vector 0, 1, 2 and so on."""
    return ir.VectorType(I64, lanes)(list(range(lanes)))


@primitive(types.int64)
def every(builder: ir.IRBuilder, flags: Vector) -> ir.Value:
    """Returns whether all lanes are true."""
    bits = builder.bitcast(flags.value, ir.IntType(flags.type.lanes))
    return builder.zext(builder.icmp_signed("==", bits, bits.type(-1)), I64)


@primitive(lambda dtype, _, positions: Vector(dtype, positions.lanes))
def look_up(builder: ir.IRBuilder, dtype: str, address: Word, positions: Vector) -> ir.Value:
    """Gathers the elements at the int64 `positions` of the array at `address`."""
    stored, count = np.dtype(dtype), positions.type.lanes
    type_ = ir.VectorType(element_type(stored), count)
    offsets = (_lanes(builder, positions) * stored.itemsize).value
    addresses = builder.add(splat(builder, address, count), offsets)
    pointers = builder.inttoptr(addresses, ir.VectorType(POINTER, count))
    every = ir.VectorType(ir.IntType(1), count)([1] * count)
    name = f"llvm.masked.gather.{overload_name(type_)}.v{count}p0"
    found = call_named(builder, name, type_, pointers, I32(stored.itemsize), every, type_(None))
    return _from_memory(builder, found, stored)


@primitive(types.voidptr)
def spread(builder: ir.IRBuilder, dtype: str, lanes: int, address: Word, stride: Word) -> ir.Value:
    """Returns an address from which to read whole vectors of an operand that may be broadcast.

    That is `address`, or if `stride` is 0, a buffer of `lanes` copies of its element.
    """
    element = element_type(np.dtype(dtype))
    copies = cgutils.alloca_once(builder, ir.VectorType(element, lanes))
    with builder.if_then(is_single := builder.icmp_signed("==", stride, I64(0))):
        builder.store(splat(builder, builder.load(at(builder, address, element)), lanes), copies)
    return builder.select(is_single, builder.bitcast(copies, POINTER), at(builder, address, I8))


@primitive(lambda vector, lanes: Vector(vector.element, lanes))
def widened(builder: ir.IRBuilder, vector: Vector, lanes: int) -> ir.Value:
    value = vector.value
    return value if value.type.count == lanes else shuffle(builder, value, value, [0] * lanes)


@primitive(lambda dtype, _: Vector(dtype, 1))
def number(builder: ir.IRBuilder, dtype: str, word: Word) -> ir.Value:
    """Converts an int64 to a one-lane vector of `dtype`."""
    lane = SimdValue(builder, splat(builder, word, 1), np.dtype(np.int64))
    return functions.cast(lane, held_as(np.dtype(dtype))).value


@primitive(lambda _: Vector(np.float64, 1))
def from_bits(builder: ir.IRBuilder, word: Word) -> ir.Value:
    return builder.bitcast(word, ir.VectorType(ir.DoubleType(), 1))


@primitive(types.int64)
def word(builder: ir.IRBuilder, vector: Vector) -> ir.Value:
    """Returns the first lane as a shape program holds it: an int64, or the bits of a float64."""
    x = _lanes(builder, vector)
    x = functions.cast(x, np.dtype(np.float64 if x.is_float else np.int64))
    return builder.extract_element(x.bits().value, I32(0))


@primitive(lambda dtype, *_: Vector(dtype))
def broadcast(builder: ir.IRBuilder, dtype: str, address: Word) -> ir.Value:
    """Loads the element at `address` into every lane."""
    element = builder.load(at(builder, address, element_type(np.dtype(dtype))))
    return _from_memory(builder, splat(builder, element, LANES), np.dtype(dtype))


@primitive(lambda dtype, *_: Vector(dtype))
def filled(builder: ir.IRBuilder, dtype: str, number: Word) -> ir.Value:
    numbers = SimdValue(builder, splat(builder, number, LANES), np.dtype(np.int64))
    return functions.cast(numbers, held_as(np.dtype(dtype))).value


@primitive(lambda dtype, *_: Vector(dtype))
def neutral(builder: ir.IRBuilder, dtype: str, function: str) -> ir.Value:
    held = held_as(np.dtype(dtype))
    return SimdValue.constant(builder, functions.neutral(held, function), held, LANES).value


@primitive(lambda dtype, _, lanes: Vector(dtype, lanes))
def start(builder: ir.IRBuilder, dtype: str, function: str, lanes: int) -> ir.Value:
    """Returns the identity element of the reduction `function`, in a vector of `lanes`."""
    held = held_as(np.dtype(dtype))
    return SimdValue.constant(builder, functions.neutral(held, function), held, lanes).value


@primitive(lambda count, new, old: new)
def blend(builder: ir.IRBuilder, count: Word, new: Vector, old: Vector) -> ir.Value:
    """Returns the first `count` lanes of `new`, and the rest of `old`."""
    slot = cgutils.alloca_once_value(builder, new.value)
    with builder.if_then(builder.icmp_signed("<", count, I64(LANES)), likely=False):
        builder.store(builder.select(_first_lanes(builder, count), new.value, old.value), slot)
    return builder.load(slot)


@primitive(lambda function, vector: vector)
def across(builder: ir.IRBuilder, function: str, vector: Vector) -> ir.Value:
    """Reduces all lanes by `function`, and returns the result in every lane."""
    x, distance = _lanes(builder, vector), LANES
    while distance := distance // 2:
        partners = shuffle(builder, x.value, x.value, [lane ^ distance for lane in range(LANES)])
        x = functions.ARITHMETIC[function](x, x.with_value(partners))
    return x.value


@primitive(lambda function, vector: Vector(vector.element, 1))
def joined(builder: ir.IRBuilder, function: str, vector: Vector) -> ir.Value:
    """Reduces all lanes by `function`, and returns the result in one lane."""
    return _lanes(builder, vector).joined(functions.ARITHMETIC[function]).value


@primitive(lambda dtype, vector: Vector(dtype, vector.lanes))
def cast(builder: ir.IRBuilder, dtype: str, vector: Vector) -> ir.Value:
    return narrow.cast(_lanes(builder, vector), np.dtype(dtype)).value


def __getattr__(name: str) -> Any:
    return _elementwise(name)


@functools.cache
def _elementwise(name: str) -> Compiled:
    return lifted(functions.named(name), gives_bool=name in functions.COMPARISONS)


def lifted(function: Callable[..., SimdValue], gives_bool: bool = False) -> Compiled:
    """Makes a function of `SimdValue` callable on vectors, in compiled code."""

    def result_of(*vectors: Vector) -> Vector:
        return Vector(BOOL if gives_bool else vectors[-1].element, max(x.lanes for x in vectors))

    def direct(builder: ir.IRBuilder, *vectors: Typed) -> Typed:
        result = result_of(*(x.type for x in vectors))
        operands = (_lanes(builder, widened.direct(builder, x, result.lanes)) for x in vectors)
        return Typed(result, narrow.rounded(function(*operands), result.element).value)

    def typer(typing_context: Context, *vectors: Vector) -> Any:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            operands = map(Typed, vectors, cgutils.unpack_tuple(builder, values[0]))
            return direct(builder, *operands).value

        return result_of(*vectors)(types.StarArgTuple.from_types(vectors)), generate

    typer.__name__ = function.__name__
    made = intrinsic(typer)
    made.direct = direct
    return made
