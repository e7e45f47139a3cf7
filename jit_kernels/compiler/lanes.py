"""LLVM vectors with Python's operators, so that vector maths reads as maths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

from ..layouts.host import host
from .intrinsics import I32, call_named

BOOL = np.dtype(bool)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def element_type(dtype: np.dtype) -> ir.Type:
    """Returns the LLVM type of one element of `dtype` in memory."""
    return _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    blank = ir.VectorType(scalar.type, count)(ir.Undefined)
    return shuffle(builder, builder.insert_element(blank, scalar, I32(0)), blank, [0] * count)


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))


def overload_name(type_: ir.VectorType) -> str:
    element = type_.element
    letter = {"half": "f16", "float": "f32", "double": "f64"}.get(str(element), str(element))
    return f"v{type_.count}{letter}"


def _arithmetic(on_integers: str, on_floats: str, reflected: bool = False) -> Any:
    def operator(self: SimdValue, other: SimdValue | float) -> SimdValue:
        operands = self.value, self.like(other).value
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.with_value(emit(*(operands[::-1] if reflected else operands)))

    return operator


def _comparison(symbol: str) -> Any:
    def operator(self: SimdValue, other: SimdValue | float) -> SimdValue:
        builder = self.builder
        if self.is_float:
            emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_signed if self.is_signed else builder.icmp_unsigned
        return SimdValue(builder, emit(symbol, self.value, self.like(other).value), BOOL)

    return operator


class SimdValue:
    """A SIMD vector in LLVM code being emitted.

    Its operators append instructions, and accept Python numbers as operands.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> None:
        self.builder, self.value, self.dtype = builder, value, dtype
        self.is_float, self.is_signed = dtype.kind == "f", dtype.kind == "i"
        self.count, self.width = value.type.count, 8 * dtype.itemsize

    @staticmethod
    def constant(builder: ir.IRBuilder, number: float, dtype: np.dtype, count: int) -> SimdValue:
        element = ir.IntType(1) if dtype == BOOL else element_type(dtype)
        plain = float(number) if dtype.kind == "f" else int(number)
        return SimdValue(builder, ir.VectorType(element, count)([plain] * count), dtype)

    @property
    def is_on_gpu(self) -> bool:
        return self.builder.module.triple.startswith("nvptx")

    def like(self, operand: SimdValue | float) -> SimdValue:
        """Returns `operand` if it is a vector, and else that number in a vector of this type."""
        if isinstance(operand, SimdValue):
            return operand
        return SimdValue.constant(self.builder, operand, self.dtype, self.count)

    def with_value(self, value: ir.Value) -> SimdValue:
        return SimdValue(self.builder, value, self.dtype)

    def converted(self, instruction: str, dtype: DTypeLike) -> SimdValue:
        dtype = np.dtype(dtype)
        type_ = ir.VectorType(element_type(dtype), self.count)
        return SimdValue(self.builder, getattr(self.builder, instruction)(self.value, type_), dtype)

    def saturated(self, dtype: np.dtype) -> SimdValue:
        """Converts floats to `dtype`, truncated and clamped to its range. NaN gives 0."""
        type_ = ir.VectorType(element_type(dtype), self.count)
        types = f"{overload_name(type_)}.{overload_name(self.value.type)}"
        name = f"llvm.fpto{'u' if dtype.kind == 'u' else 's'}i.sat.{types}"
        return SimdValue(self.builder, call_named(self.builder, name, type_, self.value), dtype)

    def pinned(self) -> SimdValue:
        """Returns this one-register vector, forced ahead of later loads and pinned values.

        On Arm, LLVM would otherwise start all steps of an unrolled loop at once, and run out of
        registers.
        """
        if host().architecture != "aarch64":
            return self
        type_ = ir.FunctionType(self.value.type, [self.value.type])
        return self.with_value(self.builder.asm(type_, "", "=w,0", [self.value], side_effect=True))

    def bits(self) -> SimdValue:
        return self.converted("bitcast", f"i{self.dtype.itemsize}")

    def intrinsic(self, name: str, *others: SimdValue | float) -> SimdValue:
        operands = [self.value, *(self.like(other).value for other in others)]
        if self.is_on_gpu:
            return self.library_call("fma" if name == "fmuladd" else name, *map(self.like, others))
        full_name = f"llvm.{name}.{overload_name(self.value.type)}"
        return self.with_value(call_named(self.builder, full_name, self.value.type, *operands))

    def times_plus(self, factor: SimdValue | float, term: SimdValue | float) -> SimdValue:
        """Returns `self * factor + term`, as one FMA where the CPU has it."""
        return self.intrinsic("fmuladd", factor, term) if self.is_float else self * factor + term

    def library_call(self, name: str, *others: SimdValue) -> SimdValue:
        """Applies the function `name` of libm, or on a GPU of libdevice, lane by lane."""
        prefix, suffix = "__nv_" if self.is_on_gpu else "", "f" if self.dtype == np.float32 else ""
        return self._each_lane(prefix + name + suffix, *others)

    def rounded_product(self, other: SimdValue) -> SimdValue:
        """Multiplies on a GPU, in a way that its compiler cannot contract into an FMA."""
        return self._each_lane("__nv_fmul_rn" if self.width == 32 else "__nv_dmul_rn", other)

    def joined(self, combine: Callable[[SimdValue, SimdValue], SimdValue]) -> SimdValue:
        """Reduces all lanes with `combine`, to a vector of one lane."""
        x = self
        while half := x.count // 2:
            parts = (shuffle(x.builder, x.value, x.value, [*range(n, n + half)]) for n in (0, half))
            x = combine(*map(x.with_value, parts))
        return x

    def _each_lane(self, name: str, *others: SimdValue) -> SimdValue:
        builder, result = self.builder, self.value
        for lane in map(I32, range(self.count)):
            operands = [builder.extract_element(x.value, lane) for x in (self, *others)]
            element = call_named(builder, name, operands[0].type, *operands)
            result = builder.insert_element(result, element, lane)
        return self.with_value(result)

    def unless(
        self, is_rare: SimdValue, general: Callable[..., SimdValue], *operands: SimdValue
    ) -> SimdValue:
        """Returns this vector, with each lane where `is_rare` holds recomputed by `general`.

        `general` gets that one lane of each operand.
        """
        builder, result = self.builder, cgutils.alloca_once_value(self.builder, self.value)
        flags = builder.bitcast(is_rare.value, ir.IntType(self.count))
        with (
            builder.if_then(builder.icmp_unsigned("!=", flags, flags.type(0)), likely=False),
            cgutils.for_range(builder, I32(self.count)) as loop,
            builder.if_then(builder.extract_element(is_rare.value, loop.index)),
        ):
            elements = (builder.extract_element(x.value, loop.index) for x in operands)
            lane = general(*(self.with_value(splat(builder, x, 1)) for x in elements))
            element = builder.extract_element(lane.value, I32(0))
            builder.store(builder.insert_element(builder.load(result), element, loop.index), result)
        return self.with_value(builder.load(result))

    def or_library(self, is_rare: SimdValue, name: str, *operands: SimdValue) -> SimdValue:
        """Returns this vector, with each lane where `is_rare` holds recomputed by libm's `name`."""
        return self.unless(is_rare, lambda x, *others: x.library_call(name, *others), *operands)

    def choose(self, chosen: SimdValue | float, other: SimdValue | float) -> SimdValue:
        """Selects `chosen` where this mask is true, and else `other`. One may be a number."""
        model = chosen if isinstance(chosen, SimdValue) else other
        assert isinstance(model, SimdValue)
        values = model.like(chosen).value, model.like(other).value
        return model.with_value(self.builder.select(self.value, *values))

    def at_most(self, limit: SimdValue | float) -> SimdValue:
        """Clamps the lanes from above. A NaN stays NaN."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: SimdValue | float) -> SimdValue:
        return (self < limit).choose(limit, self)

    def __neg__(self) -> SimdValue:
        return -0.0 - self

    def __abs__(self) -> SimdValue:
        return self.intrinsic("fabs") if self.is_float else (self < 0).choose(-self, self)

    def __invert__(self) -> SimdValue:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __rshift__(self, other: SimdValue | float) -> SimdValue:
        emit = self.builder.ashr if self.is_signed else self.builder.lshr
        return self.with_value(emit(self.value, self.like(other).value))

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __and__, __or__, __xor__ = (
        _arithmetic("and_", ""),
        _arithmetic("or_", ""),
        _arithmetic("xor", ""),
    )
    __lshift__ = _arithmetic("shl", "")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __hash__ = None  # type: ignore[assignment]
