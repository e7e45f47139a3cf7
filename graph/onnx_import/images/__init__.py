"""Converters for ONNX's operators on images: convolutions, pools, and those that resample.

May import: graph, ops, builders, operators.
"""

# Importing them registers their operators.
from . import regions, resizing, sliding, warping  # noqa: F401
