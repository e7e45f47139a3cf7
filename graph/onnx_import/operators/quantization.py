"""ONNX's operators on quantised tensors. Products are exact."""

from __future__ import annotations

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from .conversion import OperatorCall, converts, only_result


@converts("QuantizeLinear", as_stored=True)
def _quantize(call: OperatorCall) -> Term:
    zero = call.optional(2)
    dtype = zero.dtype if zero else call.dtype("output_dtype", np.uint8)
    precision = call.dtype("precision", call[1].dtype if call[1].dtype.kind != "i" else np.float64)
    x, scale = (term.cast(precision).widened() for term in (call.term(0), _spread(call, 1)))
    steps = (x / scale).cast(precision).widened()
    return _saturated(steps, _spread(call, 2) if zero else Term.number(call.graph, 0, dtype))


@converts("DequantizeLinear", as_stored=True)
def _dequantize(call: OperatorCall) -> Term:
    dtype = call.dtype("output_dtype", call[1].dtype)
    x = call.term(0).cast(np.int32)
    x = x - _spread(call, 2).cast(np.int32) if call.optional(2) else x
    scale = _spread(call, 1).widened()
    return (x.cast(scale.dtype) * scale).cast(dtype)


@converts("DynamicQuantizeLinear")
def _quantize_by_range(call: OperatorCall) -> list[Term]:
    x = call.term(0)
    low, high = (x.reduce(end, None, keep=False).apply(end, 0) for end in ("minimum", "maximum"))
    scale = high.apply("equal", low).choose(1, (high - low) / 255)
    zero = _saturated(-low / scale, Term.number(call.graph, 0, np.uint8))
    return [_saturated(x / scale, zero), scale, zero]


@converts("MatMulInteger")
def _integer_matmul(call: OperatorCall) -> Term:
    return _centred(call, 0, 2, trailing=1) @ _centred(call, 1, 3, trailing=0)


@converts("QLinearMatMul")
def _quantized_matmul(call: OperatorCall) -> Term:
    product = _centred(call, 0, 2, trailing=1) @ _centred(call, 3, 5, trailing=0)
    scale = _aligned(call.term(1), 1) * _aligned(call.term(4), 0) / _aligned(call.term(6), 0)
    return _saturated(product.cast(scale.dtype) * scale, _aligned(call.term(7), 0))


@converts("ConvInteger")
def _integer_convolution(call: OperatorCall) -> Term:
    x, weights = _centred(call, 0, 2, trailing=0), _centred(call, 1, 3, call[1].rank - 1)
    return only_result(call.with_inputs(x.value, weights.value), "Conv")


@converts("QLinearConv")
def _quantized_convolution(call: OperatorCall) -> Term:
    x, weights = _centred(call, 0, 2, trailing=0), _centred(call, 3, 5, call[3].rank - 1)
    total = only_result(call.with_inputs(x.value, weights.value, call.optional(8)), "Conv")
    scale = call.term(1).reshape() * _aligned(call.term(4), x.rank - 2) / call.term(6).reshape()
    return _saturated(total.cast(scale.dtype) * scale, call.term(7).reshape())


def _saturated(steps: Term, zero: Term) -> Term:
    """The nearest whole number of `steps` from `zero`, within the range of its dtype."""
    zero.graph.require(int(zero.dtype.kind in "iu"), f"cannot quantise to {zero.dtype}")
    limits = np.iinfo(zero.dtype)
    level = steps.apply("rint") + zero.cast(steps.dtype)
    return level.clip(limits.min, limits.max).cast(zero.dtype)


def _aligned(parameter: Term, trailing: int) -> Term:
    """A scale or zero point whose one axis, if it has just one, has `trailing` others behind it."""
    if parameter.value.size == 1:
        return parameter.reshape()
    return (
        parameter.reshape(*parameter.shape, *[1] * trailing) if parameter.rank == 1 else parameter
    )


def _centred(call: OperatorCall, position: int, zero_position: int, trailing: int) -> Term:
    x, zero = call.term(position).cast(np.int32), call.optional_term(zero_position)
    return x - _aligned(zero, trailing).cast(np.int32) if zero else x


def _spread(call: OperatorCall, position: int) -> Term:
    """A scale or zero point of the tensor, of an axis or of blocks, for the first input."""
    graph, x, parameter = call.graph, call[0], call.term(position)
    block = call.attribute("block_size", 0)
    if not block and (parameter.value.size == 1 or x.rank < 2):
        return parameter.reshape() if x.rank == 0 else _aligned(parameter, 0)
    axis = call.axis(1)
    if not block:
        return _aligned(parameter, x.rank - axis - 1)
    count, message = sym.ceil_divide(x.shape[axis], block), "expected {} blocks along axis {}"
    graph.require(sym.equal(parameter.shape[axis], count), message, count, axis)
    before, after = parameter.shape[:axis], parameter.shape[axis + 1 :]
    repeated = parameter.reshape(*before, count, 1, *after).expand(*before, count, block, *after)
    return repeated.reshape(*before, count * block, *after).narrow(axis, 0, x.shape[axis])
