"""ONNX's matrix products, and its determinant."""

from __future__ import annotations

import numpy as np

from ... import symbolic as sym
from ...builders import build
from ...builders.einsum import einsum
from ...builders.numpy_loops import determinant
from ...builders.terms import Term
from ...ir import Value
from ...shapes import require_broadcast_to
from .conversion import OperatorCall, converts


@converts("MatMul")
def _matmul(call: OperatorCall) -> Value:
    return build.matmul(call.graph, call[0], call[1], call.stored)


@converts("Gemm")
def _gemm(call: OperatorCall) -> Term:
    a, b = call.term(0), call.term(1)
    alpha, beta = call.attribute("alpha", 1), call.attribute("beta", 1)
    call.graph.require(int(b.rank == 2), "expected a matrix as input 1")
    a = a.move_axis(-1, -2) if call.attribute("transA", 0) and a.rank > 1 else a
    b = b.transpose(1, 0) if call.attribute("transB", 0) else b
    result = a.like(build.matmul(call.graph, a.value, b.value, call.stored))
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):
        result = result.cast(np.float64)
    result = result if alpha == 1 else result * alpha
    if (bias := call.optional_term(2)) and beta != 0:
        require_broadcast_to(call.graph.require, bias.shape, result.shape)
        bias = bias.cast(result.dtype)
        result = result + (bias if beta == 1 else bias * beta)
    return result.cast(a.dtype)


@converts("Einsum")
def _einsum(call: OperatorCall) -> Term:
    operands = [Term(call.graph, value) for value in call.inputs]
    return einsum(call.graph, call.attribute("equation"), operands)


@converts("Det")
def _determinant(call: OperatorCall) -> Term:
    x = call.term(0)
    call.graph.require(x.rank > 1 and sym.equal(*x.shape[-2:]), "expected square matrices")
    return x.like(determinant(call.graph, x.cast(np.float64).value)).cast(x.dtype)
