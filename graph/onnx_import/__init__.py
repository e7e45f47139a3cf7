"""The front end for ONNX."""

from .model import Model

__all__ = ["Model"]
