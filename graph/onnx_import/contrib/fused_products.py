"""ONNX Runtime's matrix products with fused transposes, a scale or an activation."""

from __future__ import annotations

from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts, only_result
from .activations import activated, biased, fast_gelu
from .standard import standard


@converts("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def _matmul(call: OperatorCall) -> Term:
    product = standard(call, "MatMul", _operand(call, 0, "A"), _operand(call, 1, "B"))
    alpha = call.attribute("alpha", 1)
    return product if alpha == 1 else product * alpha


def _operand(call: OperatorCall, position: int, letter: str) -> Term:
    x = call.term(position)
    if call.attribute(f"transBatch{letter}", 0):
        call.graph.require(int(x.rank > 2), f"transBatch{letter} expects at least 3 axes")
        x = x.move_axis(0, -2)
    return x.move_axis(-1, -2) if call.attribute(f"trans{letter}", 0) and x.rank > 1 else x


@converts("com.microsoft::FusedGemm")
def _gemm(call: OperatorCall) -> Term:
    return activated(call, only_result(call, "Gemm"))


@converts("com.microsoft::GemmFastGelu")
def _gelu_of_product(call: OperatorCall) -> Term:
    return fast_gelu(biased(call, standard(call, "MatMul", call.term(0), call.term(1)), 2))
