"""The domain com.microsoft.nchwc, whose images and filters have their channels in blocks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from ...ir import constant
from ..format.blocks import BLOCKED
from ..operators.checks import ranked_input
from ..operators.conversion import OperatorCall, converts
from .activations import activated
from .blocked_images import (
    blocked,
    first_channels,
    in_two_parts,
    other_channels,
    require_blocks,
    unblocked,
    used_channels,
)
from .convolutions import fused_convolution
from .standard import standard

_POOLS = "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"


@converts(f"{BLOCKED}ReorderInput")
def _reorder_input(call: OperatorCall) -> Term:
    x, block = ranked_input(call, 0, 4), _block(call)
    x = x.move_axis(3, 1) if call.attribute("channels_last", 0) else x
    missing = -call.graph.shapes.guard(x.shape[1]) % block
    return blocked(x.join(1, _zeros(x, missing)) if missing else x, block)


@converts(f"{BLOCKED}ReorderOutput")
def _reorder_output(call: OperatorCall) -> Term:
    x, channels = _image(call, 0), call.attribute("channels")
    require_blocks(call.graph, _block(call), channels, x.shape[1])
    x = first_channels(x, channels)
    return x.move_axis(1, 3) if call.attribute("channels_last", 0) else x


@converts(f"{BLOCKED}Conv")
def _convolve(call: OperatorCall) -> Term:
    (weights, bias), groups = _parameters(call), call.attribute("group", 1)
    (filters, depth), block = weights.shape[:2], _block(call)
    # A picture of less than a block of channels comes as it is.
    is_picture = groups == 1 and depth < block
    image = call.term(0) if is_picture else _image(call, 0, depth * groups)
    residual = _image(call, 3, filters) if call.optional(3) else None
    used = filters
    if groups == 1:
        used, taken = _used_filters(weights, bias, block), used_channels(image, block)
        if taken in range(depth) and not is_picture and not weights[:, taken:].any():
            image, weights = first_channels(image, taken), weights[:, :taken]
    elif (groups, depth) == (filters, 1):
        used = groups = _used_filters(weights, bias, block)
        image = first_channels(image, used)
    kept_weights, kept_bias = (image.like(constant(x[:used].copy())) for x in (weights, bias))
    added = first_channels(residual, used) if residual else None
    if groups == used > 1 and _is_scaling(call, weights) and not added:
        gain, shift = (x.reshape(used, 1, 1) for x in (kept_weights, kept_bias))
        result = activated(call, image * gain + shift)
    else:
        result = fused_convolution(call, image, kept_weights, kept_bias, added, group=groups)
    if used < filters:
        rest = other_channels(residual, used) if residual else _zeros(result, filters - used)
        result = result.join(1, activated(call, rest))
    return blocked(result, block)


def _is_scaling(call: OperatorCall, weights: np.ndarray) -> bool:
    """Whether a depthwise convolution only scales and shifts each channel.

    ONNX Runtime's optimiser writes a batch norm so. As arithmetic, it fuses.
    """
    strides, pads = call.attribute("strides", ()), call.attribute("pads", ())
    return weights.shape[1:] == (1, 1, 1) and set(strides) <= {1} and not any(pads)


def _used_filters(weights: np.ndarray, bias: np.ndarray, block: int) -> int:
    """Returns the number of filters before the zeros that pad the last block."""
    spare = range(len(bias) - 1, len(bias) - block, -1)
    return 1 + next((n for n in spare if bias[n] or weights[n].any()), spare.stop)


def _parameters(call: OperatorCall) -> tuple[np.ndarray, np.ndarray]:
    """Returns a blocked convolution's weights in their ordinary order, and its bias."""
    stored, block = ranked_input(call, 1, 4).value.data, _block(call)
    bias = call[2].data if call.optional(2) else None
    if stored is None or (call.optional(2) and bias is None):
        raise call.unsupported("blocked weights that are not constant")
    filters, depth, *window = stored.shape
    bias = np.zeros(filters, stored.dtype) if bias is None else bias
    call.graph.require(int(bias.shape == (filters,)), "expected {} biases", filters)
    inner = 1 if depth < block else block
    require_blocks(call.graph, block, filters)
    require_blocks(call.graph, block, depth if inner > 1 else 0)
    split = stored.reshape(filters // block, depth // inner, *window, inner, block)
    return split.transpose(0, 5, 1, 4, 2, 3).reshape(stored.shape), bias


@converts(*(BLOCKED + name for name in _POOLS))
def _pool(call: OperatorCall) -> Term:
    def pool(image: Term) -> Term:
        operator = call.node.operator.removeprefix(BLOCKED)
        return standard(call, operator, image, **call.node.attributes)

    return _by_channel(call, pool)


@converts(f"{BLOCKED}Upsample")
def _upsample(call: OperatorCall) -> Term:
    scales = call.attribute("scales")
    call.graph.require(int(scales[:2] == [1, 1]), "expected to scale only the axes of space")
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}

    def resize(image: Term) -> Term:
        return standard(call, "Resize", image, **attributes | call.node.attributes)

    return _by_channel(call, resize)


def _block(call: OperatorCall) -> int:
    return call.node.memory["block size"]


def _by_channel(call: OperatorCall, function: Callable[[Term], Term]) -> Term:
    return blocked(in_two_parts(function, _block(call), _image(call, 0)), _block(call))


def _image(call: OperatorCall, position: int, channels: int | None = None) -> Term:
    x = ranked_input(call, position, 4)
    if channels is not None:
        message = f"expected {channels} channels in input {position}, got {{}}"
        call.graph.require(sym.equal(x.shape[1], channels), message, x.shape[1])
    return unblocked(x, _block(call))


def _zeros(image: Term, channels: int) -> Term:
    return image.like(0).expand(image.shape[0], channels, *image.shape[2:])
