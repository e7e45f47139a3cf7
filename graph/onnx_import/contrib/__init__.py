"""Converters for ONNX Runtime's own operators, which are in the domain com.microsoft.

May import: graph, ops, builders, format, operators, images.
"""

# Importing them registers their operators.
from . import (  # noqa: F401
    block_gather,
    block_products,
    group_query_attention,
    multi_head_attention,
    qlinear,
    quantized_lstm,
    quantized_products,
    rotary,
    skip_norms,
)
