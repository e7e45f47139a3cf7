"""Ops that compute each element from the same element of their broadcast operands."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...base.abi import Opcode
from ...base.dtypes import is_low_bit
from .. import symbolic as sym
from ..contents import object_array
from ..ir import Node, Op, Value
from ..shapes import Require, TensorType, broadcast_shapes, integer_range
from ..symbolic import Int, Number

BOOL = np.dtype(bool)
_KIND_NAMES = {"b": "booleans", "i": "signed integers", "u": "unsigned integers", "f": "floats"}


@dataclass(frozen=True)
class Function:
    """A scalar function. `jit_kernels/compiler/functions.py` has its vector code, by name."""

    arity: int
    kinds: str
    #: The function on symbolic integers and booleans, and on symbolic floats.
    on_integers: Callable[..., Number] | None = None
    on_floats: Callable[..., Number] | None = None
    gives_bool: bool = False
    #: Roughly the cycles per vector, for sizing blocks and for choosing not to recompute.
    cost: int = 1


def _truncate_divide(a: Int, b: Int) -> Int:
    quotient = sym.floor_divide(a, b)
    inexact = 1 - sym.equal(sym.remainder(a, b), 0)
    return quotient + sym.every(sym.less(quotient, 0), inexact)


_float_add = partial(sym.apply, Opcode.FLOAT_ADD)
_float_equal = partial(sym.apply, Opcode.FLOAT_EQUAL)
_float_less = partial(sym.apply, Opcode.FLOAT_LESS)
_float_floor = partial(sym.apply, Opcode.FLOAT_FLOOR)
_float_negative = partial(sym.apply, Opcode.FLOAT_MULTIPLY, -1.0)


def _float_at_most(a: Number, b: Number) -> Int:
    return sym.either(_float_less(a, b), _float_equal(a, b))


def _comparison(on_integers: Callable[..., Int], on_floats: Callable[..., Int]) -> Function:
    return Function(2, "biuf", on_integers, on_floats, gives_bool=True)


def _differ(a: Int, b: Int) -> Int:
    return 1 - sym.equal(a, b)


#: The cost of a function that is computed lane by lane.
LIBRARY_CALL = 200

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, "iuf", operator.add, _float_add),
    "subtract": Function(2, "iuf", operator.sub, lambda a, b: _float_add(a, _float_negative(b))),
    "multiply": Function(2, "iuf", operator.mul, partial(sym.apply, Opcode.FLOAT_MULTIPLY)),
    # `a * b + c`, rounded once where the device has an instruction for that.
    "multiply_add": Function(3, "f"),
    "divide": Function(2, "f", None, partial(sym.apply, Opcode.FLOAT_DIVIDE), cost=4),
    "truncate_divide": Function(2, "iu", _truncate_divide, cost=16),
    "floor_divide": Function(2, "iuf", sym.floor_divide, cost=16),
    "remainder": Function(2, "iuf", sym.remainder, cost=16),
    "fmod": Function(2, "iuf", cost=16),
    "power": Function(2, "iuf", cost=48),
    "maximum": Function(2, "biuf", sym.maximum),
    "minimum": Function(2, "biuf", sym.minimum),
    # Clamps `x` for quantising. NaN gives the lower limit, so each limit takes one instruction.
    "saturate": Function(3, "f"),
    "negative": Function(1, "iuf", operator.neg, _float_negative),
    "absolute": Function(1, "biuf", lambda a: sym.maximum(a, -a)),
    "sign": Function(1, "iuf"),
    "copysign": Function(2, "f"),
    "sqrt": Function(1, "f", None, partial(sym.apply, Opcode.FLOAT_SQRT), cost=6),
    "floor": Function(1, "f", None, _float_floor),
    "ceil": Function(1, "f", None, lambda a: _float_negative(_float_floor(_float_negative(a)))),
    "trunc": Function(1, "f"),
    "rint": Function(1, "f"),
    "isnan": Function(1, "biuf", gives_bool=True),
    "isinf": Function(1, "biuf", gives_bool=True),
    "equal": _comparison(sym.equal, _float_equal),
    "not_equal": _comparison(_differ, lambda a, b: 1 - _float_equal(a, b)),
    "less": _comparison(sym.less, _float_less),
    "less_equal": _comparison(sym.at_most, _float_at_most),
    "logical_and": Function(2, "b", sym.every),
    "logical_or": Function(2, "b", sym.either),
    "logical_not": Function(1, "b", lambda a: 1 - a),
    "bitwise_and": Function(2, "iu"),
    "bitwise_or": Function(2, "iu"),
    "bitwise_xor": Function(2, "iu"),
    "invert": Function(1, "iu"),
    "left_shift": Function(2, "iu"),
    "right_shift": Function(2, "iu"),
    "where": Function(3, "biuf", sym.select, sym.select),
    **{
        name: Function(1, "f", cost=12)
        for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "gelu")
    },
    **{
        name: Function(1, "f", cost=24)
        for name in ("exp2", "log2", "log10", "sin", "cos", "tan", "arctan")
    },
    **{
        name: Function(1, "f", cost=LIBRARY_CALL)
        for name in ("cbrt", "sinh", "cosh", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh")
    },
    "arctan2": Function(2, "f", cost=24),
    "hypot": Function(2, "f", cost=12),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """Applies one of `FUNCTIONS`. The operands share a dtype, but for the condition of `where`."""

    function: str
    #: Whether it divides by the scale of a quantisation, which may merge with the scales before.
    quantizes: bool = False
    #: Whether zero times infinity or NaN is zero, as a multiplication in a derivative needs.
    absorbs: bool = False

    @property
    def name(self) -> str:
        return self.function

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        function = FUNCTIONS[self.function]
        require(int(len(inputs) == function.arity), f"expected {function.arity} operands")
        operands = inputs
        if self.function == "where":
            require(int(inputs[0].dtype == BOOL), "the condition must be bool")
            operands = inputs[1:]
        dtype = require_one_dtype(require, operands)
        require_kernel(require, self.function, dtype)
        shape = broadcast_shapes(require, *(value.shape for value in inputs))
        return TensorType(BOOL if function.gives_bool else dtype, shape)

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray | None:
        function = FUNCTIONS[self.function]
        rule = function.on_floats if node.inputs[-1].dtype.kind == "f" else function.on_integers
        return None if rule is None or self.absorbs else _each(rule, node.output.dtype, contents)


@dataclass(frozen=True)
class Cast(Op):
    dtype: np.dtype
    #: Whether it only rounds a result to store it, so that a reader may take the operand instead.
    to_store: bool = False

    @property
    def name(self) -> str:
        return "cast"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        for dtype in filter(is_low_bit, (inputs[0].dtype, self.dtype)):
            require(0, f"no kernel computes with {dtype}; only ONNX's casts convert it")
        return TensorType(self.dtype, inputs[0].shape)

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray:
        return _each(lambda number: number, self.dtype, contents)


def require_one_dtype(require: Require, values: Sequence[Value]) -> np.dtype:
    require(int(len({value.dtype for value in values}) == 1), "dtypes differ")
    return values[0].dtype


def require_kernel(require: Require, function: str, dtype: np.dtype) -> None:
    if is_low_bit(dtype):
        require(0, f"{function} has no kernel for {dtype}; cast it to a wider type first")
    if dtype.kind not in (kinds := FUNCTIONS[function].kinds):
        listed = ", ".join(_KIND_NAMES[kind] for kind in kinds)
        require(0, f"{function} has kernels for {listed}; none for {dtype}")


def convert(number: Any, dtype: np.dtype) -> Number:
    """Returns a symbolic number cast to `dtype`, with that cast's rounding or wrap-around."""
    if dtype.kind == "f":
        number = number if sym.is_float(number) else sym.apply(Opcode.TO_FLOAT, number)
        return sym.apply(Opcode.FLOAT_NARROW, number) if dtype == np.float32 else number
    if dtype.kind == "b":
        return 1 - _float_equal(number, 0.0) if sym.is_float(number) else _differ(number, 0)
    number = sym.apply(Opcode.TO_INT, number) if sym.is_float(number) else number
    low, high = integer_range(dtype)
    least, most = sym.bounds(number)
    # The shape program's own arithmetic wraps at 64 bits.
    if (low <= least and most <= high) or (dtype == np.int64 and isinstance(number, sym.Sym)):
        return number
    return (number - low) % (high - low + 1) + low


def _each(
    rule: Callable[..., Number], dtype: np.dtype, operands: Sequence[np.ndarray]
) -> np.ndarray:
    arrays = np.broadcast_arrays(*operands)
    rows = zip(*(array.flat for array in arrays), strict=True)
    return object_array((convert(rule(*row), dtype) for row in rows), arrays[0].shape)
