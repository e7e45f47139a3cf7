"""Lets a built-in op be called outside a trace, where it runs as a graph of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph.tracing.recorder import is_tracing
from ..graph.tracing.tensor import call_traced
from ..graph.tracing.tree import Static
from .api import jit


def callable_anywhere(traced: Callable[..., Any]) -> Callable[..., Any]:
    alone = jit(traced)

    @functools.wraps(traced)
    def op(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if is_tracing():
            return call_traced(traced.__name__, *args, out=out, **kwargs)
        return alone(*map(_marked, args), out=out, **{k: _marked(v) for k, v in kwargs.items()})

    return op


def _marked(item: Any) -> Any:
    """Dtypes and flags choose what is traced, so they specialise by value."""
    return Static(item) if isinstance(item, bool | np.dtype) or inspect.isclass(item) else item
