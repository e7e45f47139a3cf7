"""Converters for the operators of classical machine learning, in the domain ai.onnx.ml.

May import: graph, ops, builders, format, values, operators, contrib.
"""

# Importing them registers their operators.
from . import distances, encoders, linear, maps, preprocessing, support_vectors, trees  # noqa: F401
