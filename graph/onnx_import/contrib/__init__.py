"""Converters for ONNX Runtime's own operators, in com.microsoft and its other domains.

May import: graph, ops, builders, format, operators, images.
"""

# Importing them registers their operators.
from . import (  # noqa: F401
    activations,
    block_gather,
    block_products,
    blocked,
    convolutions,
    embeddings,
    fused_products,
    group_norms,
    group_query_attention,
    multi_head_attention,
    position_bias,
    qlinear,
    quantized_lstm,
    quantized_products,
    rotary,
    self_attention,
    skip_norms,
)
