"""The classes that ONNX Runtime defines in Python."""

from ..binding import IOBinding
from ..session import InferenceSession
from ..values import OrtDevice, OrtValue, copy_tensors

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session", "copy_tensors"]

Session = InferenceSession
