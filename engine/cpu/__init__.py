"""The CPU's kernels, as the registry sees them: each turns a node into tasks."""

from . import convolution, loops, movement, products, recurrent, selection, sequential, user

__all__ = [
    "convolution",
    "loops",
    "movement",
    "products",
    "recurrent",
    "selection",
    "sequential",
    "user",
]
