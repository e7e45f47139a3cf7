"""Runs a graph of tensor kernels as one native call."""

from . import ops
from .engine.api import Kernel, jit, kernel, load
from .engine.cuda.arrays import pinned_empty
from .engine.cuda.ranges import copy_ranges
from .engine.executable import Executable
from .errors import ThunklineError
from .graph.tracing.kernels import desc, like
from .ops import copy, device_copy, on_device

__version__ = "0.1.0"

__all__ = [
    "Executable",
    "Kernel",
    "ThunklineError",
    "copy",
    "copy_ranges",
    "desc",
    "device_copy",
    "jit",
    "kernel",
    "like",
    "load",
    "on_device",
    "ops",
    "pinned_empty",
]
