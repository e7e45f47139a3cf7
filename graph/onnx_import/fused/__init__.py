"""Converters for the fused operators that ONNX Runtime's optimisers write.

May import: graph, ops, builders, format, operators, contrib.
"""

# Importing them registers their operators.
from . import (  # noqa: F401
    activations,
    attention,
    blocked,
    convolutions,
    embeddings,
    group_norms,
    position_bias,
    products,
)
