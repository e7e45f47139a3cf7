"""The primitive ops. Each class holds all that the graph knows of one: its shape rule and fold.

May import: graph.
"""

from .devices import DeviceCopy, OnDevice
from .elementwise import FUNCTIONS, Cast, Elementwise
from .fused import Assign, Fused
from .linalg import Attention, MatMul
from .movement import Bitcast, Concat, Copy, Gather, Iota, Scalars, Scatter, Update
from .reductions import Composite, FindExtreme, LayerNorm, Reduce, Softmax
from .sequential import Accumulate, Activation, Draw, Recurrence
from .user import CudaKernelCall, KernelCall
from .views import Expand, Reshape, Slice, Transpose, View, Windows

__all__ = [
    "FUNCTIONS",
    "Accumulate",
    "Activation",
    "Assign",
    "Attention",
    "Bitcast",
    "Cast",
    "Composite",
    "Concat",
    "Copy",
    "CudaKernelCall",
    "DeviceCopy",
    "Draw",
    "Elementwise",
    "Expand",
    "FindExtreme",
    "Fused",
    "Gather",
    "Iota",
    "KernelCall",
    "LayerNorm",
    "MatMul",
    "OnDevice",
    "Recurrence",
    "Reduce",
    "Reshape",
    "Scalars",
    "Scatter",
    "Slice",
    "Softmax",
    "Transpose",
    "Update",
    "View",
    "Windows",
]
