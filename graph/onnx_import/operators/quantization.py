"""ONNX's operators on quantised tensors. Products of integers are exact."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....base.dtypes import is_low_bit, is_low_bit_float
from ... import ops
from ... import symbolic as sym
from ...builders.low_bits import POWERS_OF_TWO, converted, decoded, integer_limits
from ...builders.terms import Term
from ...ir import constant
from ...symbolic import Int
from .conversion import OperatorCall, converts, only_result

_SINGLE = np.dtype(np.float32)


@converts("QuantizeLinear", as_stored=True)
def _quantize(call: OperatorCall) -> Term:
    zero, scale = call.optional(2), _spread(call, 1)
    dtype = call.dtype("output_dtype", zero.dtype if zero else np.uint8)
    call.graph.require(int(not zero or zero.dtype == dtype), f"expected a zero point of {dtype}")
    precision = call.dtype("precision", scale.dtype if scale.dtype.kind != "i" else np.float64)
    x, scale = (term.cast(precision).widened() for term in (_in_blocks(call, call.term(0)), scale))
    steps = x.then(ops.Elementwise("divide", quantizes=True), scale).cast(precision).widened()
    offset = _spread(call, 2) if zero else None
    return _from_blocks(call, _quantized(steps, offset, dtype, bool(call.attribute("saturate", 1))))


@converts("DequantizeLinear", as_stored=True)
def _dequantize(call: OperatorCall) -> Term:
    dtype, stored = call.dtype("output_dtype", call[1].dtype), call[0].dtype
    call.graph.require(int(not is_low_bit(dtype)), f"expected an output_dtype wider than {dtype}")
    scale, exact = _spread(call, 1).widened(), np.float32 if is_low_bit_float(stored) else np.int32
    x = _in_blocks(call, decoded(call.term(0))).cast(exact)
    if zero := call.optional(2):
        is_alike = zero.dtype == stored or not (is_low_bit(stored) or is_low_bit(zero.dtype))
        call.graph.require(int(is_alike), f"expected a zero point of {stored}")
        x = x - _spread(call, 2).cast(exact)
    return _from_blocks(call, (x.cast(scale.dtype) * scale).cast(dtype))


@converts("DynamicQuantizeLinear")
def _quantize_by_range(call: OperatorCall) -> list[Term]:
    x = call.term(0)
    low, high = (x.reduce(end, None, keep=False).apply(end, 0) for end in ("minimum", "maximum"))
    scale = high.apply("equal", low).choose(1, (high - low) / 255)
    zero = saturated(-low / scale, Term.number(call.graph, 0, np.uint8))
    return [saturated(x / scale, zero), scale, zero]


@converts("MatMulInteger")
def _integer_matmul(call: OperatorCall) -> Term:
    return _centred(call, 0, 2, trailing=1) @ _centred(call, 1, 3, trailing=0)


@converts("QLinearMatMul")
def _quantized_matmul(call: OperatorCall) -> Term:
    has_floats = any(is_low_bit_float(call[position].dtype) for position in (0, 3))
    centred = _centred_floats if has_floats else _centred
    product = centred(call, 0, 2, trailing=1) @ centred(call, 3, 5, trailing=0)
    scale = _aligned(call.term(1), 1) * _aligned(call.term(4), 0) / _aligned(call.term(6), 0)
    return saturated(product.cast(scale.dtype) * scale, _aligned(call.term(7), 0))


@converts("ConvInteger")
def _integer_convolution(call: OperatorCall) -> Term:
    x, weights = _centred(call, 0, 2, trailing=0), _centred(call, 1, 3, call[1].rank - 1)
    return only_result(call.with_inputs(x.value, weights.value), "Conv")


@converts("QLinearConv")
def _quantized_convolution(call: OperatorCall) -> Term:
    x, weights = _centred(call, 0, 2, trailing=0), _centred(call, 3, 5, call[3].rank - 1)
    total = only_result(call.with_inputs(x.value, weights.value, call.optional(8)), "Conv")
    scale = call.term(1).reshape() * _aligned(call.term(4), x.rank - 2) / call.term(6).reshape()
    return saturated(total.cast(scale.dtype) * scale, call.term(7).reshape())


def saturated(steps: Term, zero: Term) -> Term:
    """Returns `zero + round(steps)`, saturated to the dtype of `zero`."""
    return _quantized(steps, decoded(zero), zero.dtype, saturate=True)


def _quantized(steps: Term, zero: Term | None, dtype: np.dtype, saturate: bool) -> Term:
    """Quantises `steps` from a decoded zero point.

    Only an 8-bit float can do without saturating.
    """
    is_allowed = dtype.kind in "iu" or (is_low_bit(dtype) and dtype.name != POWERS_OF_TWO)
    steps.graph.require(int(is_allowed), f"cannot quantise to {dtype}")
    if is_low_bit_float(dtype):
        # Unlike adding zero, subtracting it keeps the sign of -0.
        return converted(steps - (0 - zero.cast(steps.dtype)) if zero else steps, dtype, saturate)
    zero = zero or Term.number(steps.graph, 0, np.int8 if is_low_bit(dtype) else dtype)
    level = (steps.apply("rint") + zero.cast(steps.dtype)).apply("saturate", *integer_limits(dtype))
    return converted(level.cast(zero.dtype), dtype)


def reshaped(x: Term, *shape: Int) -> Term:
    """Reshapes `x`. A constant stays one, so that a pass finds weights before any folding."""
    if x.value.data is None or shape == x.shape:
        return x.reshape(*shape)
    return x.like(constant(x.value.data.reshape(list(map(x.graph.shapes.example, shape)))))


def _aligned(parameter: Term, trailing: int) -> Term:
    """Reshapes a vector of scales or zero points to have `trailing` axes of size 1 behind it."""
    if parameter.value.size == 1:
        return reshaped(parameter)
    if parameter.rank != 1:
        return parameter
    return reshaped(parameter, *parameter.shape, *[1] * trailing)


def _centred(call: OperatorCall, position: int, zero_position: int, trailing: int) -> Term:
    x, zero = call.term(position).cast(np.int32), call.optional_term(zero_position)
    return x - _aligned(zero, trailing).cast(np.int32) if zero else x


def _centred_floats(call: OperatorCall, position: int, zero_position: int, trailing: int) -> Term:
    x, zero = converted(call.term(position), _SINGLE), call.optional_term(zero_position)
    return x - _aligned(converted(zero, _SINGLE), trailing) if zero else x


def _spread(call: OperatorCall, position: int) -> Term:
    """Returns a decoded scale or zero point, shaped to broadcast to the result of `_in_blocks`."""
    graph, x, parameter = call.graph, call[0], decoded(call.term(position))
    role = "scale" if position == 1 else "zero point"
    if blocks := _blocks(call):
        axis, count, _ = blocks
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        wanted = (*before, count, *after)
        fits = sym.every(int(parameter.rank == x.rank), *map(sym.equal, parameter.shape, wanted))
        sizes, size = ",".join(["{}"] * x.rank), call.attribute("block_size")
        message = f"expected a {role} of shape [{sizes}], for blocks of {size} along axis {axis}"
        graph.require(fits, message, *wanted)
        return reshaped(parameter, *parameter.shape[: axis + 1], 1, *parameter.shape[axis + 1 :])
    if parameter.value.size == 1 or x.rank < 2:
        parameter = parameter.reshape() if x.rank == 0 else _aligned(parameter, 0)
    else:
        parameter = _aligned(parameter, x.rank - call.axis(1) - 1)
    pairs = zip(parameter.shape[::-1], x.shape[::-1], strict=False)
    fits = sym.every(*(sym.either(sym.equal(size, 1), sym.equal(size, n)) for size, n in pairs))
    message = f"expected one {role}, or one for each index of the axis, or else a block_size"
    graph.require(sym.every(int(parameter.rank <= x.rank), fits), message)
    return parameter


def _blocks(call: OperatorCall) -> tuple[int, Int, Int] | None:
    """Returns the axis that is cut into blocks, their count and their length, or None."""
    if not (length := call.attribute("block_size", 0)):
        return None
    call.graph.require(int(length > 0), f"expected a positive block_size, got {length}")
    axis, length = call.axis(1), min(length, sym.SIZE_LIMIT)
    size = call[0].shape[axis]
    # A block that is longer than the axis would be mostly padding.
    return axis, sym.ceil_divide(size, length), sym.minimum(length, size)


def _in_blocks(call: OperatorCall, x: Term) -> Term:
    """Returns `x` as [..., count, length, ...] if the node has blocks, padded with zeros."""
    if not (blocks := _blocks(call)):
        return x
    axis, count, length = blocks
    missing = count * length - x.shape[axis]
    if x.value.data is None:
        x = x.pad(axis, 0, missing)
    elif missing != 0:
        widths: Any = [(0, missing if other == axis else 0) for other in range(x.rank)]
        x = x.like(constant(np.pad(x.value.data, widths)))
    return reshaped(x, *x.shape[:axis], count, length, *x.shape[axis + 1 :])


def _from_blocks(call: OperatorCall, y: Term) -> Term:
    """Undoes `_in_blocks`."""
    if not (blocks := _blocks(call)):
        return y
    (axis, count, length), shape = blocks, call[0].shape
    y = y.reshape(*shape[:axis], count * length, *shape[axis + 1 :])
    return y if y.shape == shape else y.narrow(axis, 0, shape[axis])
