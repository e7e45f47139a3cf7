"""Lets ops and control flow be called outside a trace. An op then runs as a graph of its own."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ...base.tree import Static
from ...errors import PythonTaskWarning
from ...graph.numpy_api.dispatch import OWN_OPS, TRACED, call_numpy
from ...graph.tracing import control
from ...graph.tracing.active import is_tracing
from ...graph.tracing.recorder import NotNativeError
from .decorators import jit

_F = TypeVar("_F", bound=Callable[..., Any])


def callable_anywhere(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the op `tl.ops.<name>`, for a function of NumPy's or of `numpy_api`.

    In a trace it adds nodes, and outside one it runs as a graph of its own.
    """

    def traced(*args: Any, **kwargs: Any) -> Any:
        return call_numpy(function, *args, **kwargs)

    def op(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if is_tracing():
            return traced(*args, **kwargs, **({} if out is None else {"out": out}))
        try:
            return alone(*map(_marked, args), out=out, **{k: _marked(v) for k, v in kwargs.items()})
        except NotNativeError as error:
            if name in OWN_OPS:
                raise
            warnings.warn(f"this runs in NumPy, since {error}", PythonTaskWarning, stacklevel=2)
        return function(*args, **kwargs, **({} if out is None else {"out": out}))

    native = TRACED.get(function)
    op.__name__ = traced.__name__ = name
    op.__doc__ = (native and native.__doc__) or f"`numpy.{name}`."
    if native:
        op.__signature__ = inspect.signature(native)  # type: ignore[attr-defined]
    alone = jit(traced)
    return op


def _marked(item: object) -> Any:
    """Marks a bool argument as static, since flags choose what is traced."""
    return Static(item) if isinstance(item, bool) else item


def _control_anywhere(traced: _F, plain: Callable[..., Any]) -> _F:
    """Returns a function that calls `traced` in a trace, and `plain` outside one."""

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
