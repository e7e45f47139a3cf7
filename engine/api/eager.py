"""Lets ops and control flow be called outside a trace. An op then runs as a graph of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ...graph.tracing import control
from ...graph.tracing.recorder import is_tracing
from ...graph.tracing.tensor import call_traced
from ...graph.tracing.tree import Static
from .constructors import jit

_F = TypeVar("_F", bound=Callable[..., Any])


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


def _control_anywhere(traced: _F, plain: Callable[..., Any]) -> _F:
    """Outside a trace, control flow is Python's own."""

    @functools.wraps(traced)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (traced if is_tracing() else plain)(*args, **kwargs)

    return cast(_F, either)


def _cond(pred: Any, if_true: Any, if_false: Any, *operands: Any) -> Any:
    return (if_true if pred else if_false)(*operands)


def _while_loop(cond: Any, body: Any, *state: Any) -> Any:
    is_bare = len(state) == 1
    while cond(*state):
        state = (body(*state),) if is_bare else tuple(body(*state) or ())
    return state[0] if is_bare else state


def _repeat(count: Any, body: Any, *state: Any) -> Any:
    trips = iter(range(count))
    return _while_loop(lambda *_: next(trips, None) is not None, body, *state)


cond = _control_anywhere(control.cond, _cond)
while_loop = _control_anywhere(control.while_loop, _while_loop)
repeat = _control_anywhere(control.repeat, _repeat)
