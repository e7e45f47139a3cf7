"""The front end for ONNX."""

from .model import Model

# Importing them registers their operators.
from . import spatial, spatial_resize  # noqa: F401  # isort: skip

__all__ = ["Model"]
