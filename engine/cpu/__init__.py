"""The CPU's kernels, as the registry sees them: each turns a node into tasks."""

from . import loops, movement, products, user

__all__ = ["loops", "movement", "products", "user"]
