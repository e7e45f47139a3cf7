"""ONNX Runtime's convolutions with a fused residual and activation, and channels-last layers."""

from __future__ import annotations

from ... import symbolic as sym
from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts
from .activations import activated
from .standard import standard


def fused_convolution(
    call: OperatorCall,
    image: Term,
    weights: Term,
    bias: Term | None,
    residual: Term | None,
    **changes: int,
) -> Term:
    """Adds a channels-first convolution, residual and activation.

    It has the node's attributes, but for `changes`.
    """
    result = standard(call, "Conv", image, weights, bias, **call.node.attributes | changes)
    if residual:
        sizes = map(sym.equal, residual.shape, result.shape)
        fits = sym.every(int(residual.rank == result.rank), *sizes)
        call.graph.require(fits, "expected input 3 to have the result's shape")
        result = result + residual.reshape(*result.shape)
    return activated(call, result)


@converts("com.microsoft::FusedConv")
def _convolution(call: OperatorCall) -> Term:
    return fused_convolution(call, call.term(0), call.term(1), *map(call.optional_term, (2, 3)))


@converts("com.microsoft::NhwcFusedConv")
def _fused_with_channels_last(call: OperatorCall) -> Term:
    residual = _channels_first(call, 3) if call.optional(3) else None
    image, bias = _channels_first(call, 0), call.optional_term(2)
    return fused_convolution(call, image, call.term(1), bias, residual).move_axis(1, -1)


@converts("com.microsoft::NhwcConv")
def _with_channels_last(call: OperatorCall) -> Term:
    """Converts NhwcConv, whose weights have their channels last too."""
    image, weights = _channels_first(call, 0), _channels_first(call, 1)
    return fused_convolution(call, image, weights, call.optional_term(2), None).move_axis(1, -1)


@converts("com.microsoft::NhwcMaxPool")
def _max_pool(call: OperatorCall) -> Term:
    result = standard(call, "MaxPool", _channels_first(call, 0), **call.node.attributes)
    return result.move_axis(1, -1)


def _channels_first(call: OperatorCall, position: int) -> Term:
    x = call.term(position)
    call.graph.require(int(x.rank > 2), f"expected at least 3 axes as input {position}")
    return x.move_axis(-1, 1)
