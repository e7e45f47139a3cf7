"""Converters for the operators of classical machine learning, in ai.onnx.ml, and for optimisers.

May import: graph, ops, builders, format, values, operators, contrib.
"""

# Importing them registers their operators.
from . import distances, encoders, linear, maps, optimizers, preprocessing, support_vectors, trees  # noqa: F401
