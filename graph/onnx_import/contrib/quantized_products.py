"""ONNX Runtime's products of bytes. Each is ONNX's exact integer product, and then a scale."""

from __future__ import annotations

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ...symbolic import Int
from ..operators.conversion import OperatorCall, all_results, converts, only_result
from .operands import (
    byte_input,
    channels_first,
    channels_restored,
    grid_at,
    quantized_input,
    scalar_input,
)


@converts("com.microsoft::QGemm", as_stored=True)
def _gemm(call: OperatorCall) -> Term:
    (a, source), b = quantized_input(call, 0), byte_input(call, 3)
    call.graph.require(int(a.rank == b.rank == 2), "expected matrices as inputs 0 and 3")
    a = a.transpose(1, 0) if call.attribute("transA", 0) else a
    b = b.transpose(1, 0) if call.attribute("transB", 0) else b
    b_scale, b_zero = (per_column(call, position, b.shape[1]) for position in (4, 5))
    total = integer_product(call, a, b, source.zero, b_zero)
    if bias := call.optional_term(6):
        require_broadcast_to(call.graph.require, bias.shape, total.shape)
        total = total + bias
    scale = source.scale * call.attribute("alpha", 1.0) * b_scale
    if not (call.optional(7) or call.optional(8)):
        return total.cast(np.float32) * scale
    target = grid_at(call, 7, call[8].dtype)
    return target.level(total.cast(np.float32) * (scale / target.scale))


@converts("com.microsoft::MatMulIntegerToFloat")
def _product_to_float(call: OperatorCall) -> Term:
    a, b = byte_input(call, 0), byte_input(call, 1)
    a_zero = scalar_input(call, 4, a.dtype) if call.optional(4) else None
    total = integer_product(call, a, b, a_zero, call.optional_term(5))
    # ONNX Runtime's optimiser may write the scales in either order, so both just broadcast.
    return _biased(call, _scaled(total, call.term(2) * call.term(3)), 6)


@converts("com.microsoft::DynamicQuantizeMatMul")
def _dynamic_product(call: OperatorCall) -> Term:
    b, zero = byte_input(call, 1), call.optional_term(3)
    return _biased(call, dynamic_product(call, call.term(0), b, call.term(2), zero), 4)


@converts("com.microsoft::QLinearConv", as_stored=True)
def _convolution(call: OperatorCall) -> Term:
    image = channels_first(call, call.term(0))
    standard = call.with_inputs(image.value, *map(call.optional, range(1, 9)))
    return channels_restored(call, only_result(standard, "QLinearConv"))


def dynamic_product(call: OperatorCall, a: Term, b: Term, scale: Term, zero: Term | None) -> Term:
    """Quantises `a` by its range, and multiplies it by the bytes `b` with their scale and zero."""
    levels, a_scale, a_zero = all_results(call.with_inputs(a.value), "DynamicQuantizeLinear")
    return _scaled(integer_product(call, levels, b, a_zero, zero), a_scale * scale)


def _scaled(total: Term, scale: Term) -> Term:
    scale = scale.reshape() if scale.value.size == 1 else scale
    require_broadcast_to(total.graph.require, scale.shape, total.shape)
    return total.cast(np.float32) * scale


def _biased(call: OperatorCall, product: Term, position: int) -> Term:
    if (bias := call.optional_term(position)) is None:
        return product
    require_broadcast_to(call.graph.require, bias.shape, product.shape)
    return product + bias


def integer_product(
    call: OperatorCall, a: Term, b: Term, a_zero: Term | None, b_zero: Term | None
) -> Term:
    operands = (term.value if term else None for term in (a, b, a_zero, b_zero))
    return only_result(call.with_inputs(*operands), "MatMulInteger")


def per_column(call: OperatorCall, position: int, columns: Int) -> Term:
    x = call.term(position)
    size = x.value.size
    fits = sym.every(int(x.rank < 2), sym.either(sym.equal(size, 1), sym.equal(size, columns)))
    message = f"expected one number or a vector of {{}} as input {position}"
    call.graph.require(fits, message, columns)
    return x
