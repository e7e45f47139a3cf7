"""The front end for ONNX.

May import: graph, ops, builders, format, values, operators, images, contrib, ml, text.
"""

from .model import Model

__all__ = ["Model"]
