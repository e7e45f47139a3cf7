"""Runs a graph of tensor kernels as one native call."""

from . import ops
from .engine.api import Kernel, jit, kernel, load
from .engine.executable import Executable
from .errors import ThunklineError
from .graph.tracing.kernels import desc, like
from .ops import copy

__version__ = "0.1.0"

__all__ = [
    "Executable",
    "Kernel",
    "ThunklineError",
    "copy",
    "desc",
    "jit",
    "kernel",
    "like",
    "load",
    "ops",
]
