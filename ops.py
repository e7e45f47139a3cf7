"""The built-in ops, with NumPy's names and signatures where it has them.

Inside `tl.jit` they add to the graph. Outside, each call runs as a graph of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .engine.jit.eager import callable_anywhere
from .graph.numpy_api.dispatch import OWN_OPS, TRACED

_FUNCTIONS = OWN_OPS | {
    name: item
    for name, item in vars(np).items()
    if isinstance(item, np.ufunc)
    or (callable(item) and not isinstance(item, type) and item in TRACED)
}
__all__ = [*sorted(_FUNCTIONS)]  # noqa: PLE0604


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    op = callable_anywhere(name, _FUNCTIONS[name])
    op.__module__, op.__qualname__ = __name__, name  # By which pickles name it
    return globals().setdefault(name, op)


def __dir__() -> list[str]:
    return __all__
