"""The front end for ONNX.

May import: graph, format, operators.
"""

from .model import Model

__all__ = ["Model"]
