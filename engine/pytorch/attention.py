"""PyTorch's fused transformer layers in plain ops, since its ONNX exporter has no rule for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The `mask_type` of a mask over each sequence's keys. The others broadcast against the scores.
_PADDING_MASK = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(x: Tensor, *given: Any) -> Tensor:
    arguments: list[Any] = list(given)
    attention, (is_gelu, norms_first, epsilon) = arguments[:6], arguments[6:9]
    norm1, norm2, up, down = (arguments[i : i + 2] for i in range(9, 17, 2))
    mask, mask_type = (*arguments[17:], None, None)[:2]
    activation = functional.gelu if is_gelu else functional.relu

    def attend(y: Tensor) -> Tensor:
        operands: list[Any] = [y, y, y, *attention, mask, False, True, mask_type]
        return _attention(*operands)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return functional.linear(activation(functional.linear(y, *up)), *down)

    for (weight, bias), layer in (norm1, attend), (norm2, feed_forward):
        if norms_first:
            x = x + layer(functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + layer(x), x.shape[-1:], weight, bias, epsilon)
    return x


DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
