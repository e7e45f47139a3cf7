"""ONNX's neural-network layers."""

from __future__ import annotations

import numpy as np

from .. import build
from .. import symbolic as sym
from ..einsum import einsum
from ..ir import Value
from ..shapes import require_broadcast_to
from ..terms import Term
from .conversion import Call, converts


@converts("MatMul")
def _matmul(call: Call) -> Value:
    return build.matmul(call.graph, call[0], call[1])


@converts("Gemm")
def _gemm(call: Call) -> Term:
    a, b = call.term(0), call.term(1)
    alpha, beta = call.attribute("alpha", 1), call.attribute("beta", 1)
    call.graph.require(int(b.rank == 2), "expected a matrix as input 1")
    a = a.move_axis(-1, -2) if call.attribute("transA", 0) and a.rank > 1 else a
    result = a @ (b.transpose(1, 0) if call.attribute("transB", 0) else b)
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):
        result = result.cast(np.float64)
    result = result if alpha == 1 else result * alpha
    if (bias := call.optional_term(2)) and beta != 0:
        require_broadcast_to(call.graph.require, bias.shape, result.shape)
        bias = bias.cast(result.dtype)
        result = result + (bias if beta == 1 else bias * beta)
    return result.cast(a.dtype)


@converts("Einsum")
def _einsum(call: Call) -> Term:
    operands = [Term(call.graph, value) for value in call.inputs]
    return einsum(call.graph, call.attribute("equation"), operands)


@converts("Conv")
def _convolve(call: Call) -> Value:
    x, weights = call[0], call[1]
    rank = x.rank - 2
    call.graph.require(
        int(rank > 0 and weights.rank == x.rank), "expected equal ranks of 3 or more"
    )
    steps, dilations = (
        tuple(call.attribute(name, [1] * rank)) for name in ("strides", "dilations")
    )
    groups = call.attribute("group", 1)
    positive = min(groups, *steps, *dilations) > 0
    call.graph.require(int(positive), "expected positive strides, dilations and group")
    pads = call.attribute("pads", [0] * 2 * rank)
    widths = list(zip(pads[:rank], pads[rank:], strict=True))
    mode = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode.startswith("SAME"):
        for axis, (step, dilation) in enumerate(zip(steps, dilations, strict=True)):
            size, span = x.shape[axis + 2], (weights.shape[axis + 2] - 1) * dilation + 1
            total = sym.maximum((sym.ceil_divide(size, step) - 1) * step + span - size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            widths[axis] = before, total - before
    options = {"steps": steps, "dilations": dilations, "widths": widths, "groups": groups}
    return build.convolve(call.graph, x, weights, call.optional(2), **options)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    function = "maximum" if call.node.operator == "GlobalMaxPool" else "mean"
    return build.reduce(call.graph, function, call[0], range(2, call[0].rank))
