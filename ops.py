"""The built-in ops, with NumPy's names and signatures where it has them.

Inside `tl.jit` they add to the graph. Outside, each call runs as a graph of its own.
"""

from collections.abc import Callable
from typing import Any

from .engine.api.eager import callable_anywhere
from .graph.tracing.tensor import OPS

__all__ = [*sorted(OPS)]  # noqa: PLE0604


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    op = callable_anywhere(OPS[name])
    op.__module__, op.__qualname__ = __name__, name  # By which pickles name it
    return globals().setdefault(name, op)


def __dir__() -> list[str]:
    return __all__
