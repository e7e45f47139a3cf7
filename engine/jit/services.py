"""The engine's services to the tracer. This module implements `conversion.context.Engine`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from ...base.libraries import is_own
from ...graph.conversion.context import Hook
from ..api.executable import Executable
from ..api.frontends import as_array as as_leaf
from ..native.ffi import built_in_function
from ..native.routines import built_in
from ..store.weights import keep
from .numba_ops import as_op, draws

__all__ = [
    "as_leaf",
    "as_op",
    "draws",
    "is_traceable",
    "keep",
    "keeps_functions",
    "plain_function",
    "unboxed",
]

#: The engine's modules whose functions and classes only add to a trace.
_TRACEABLE = (
    *("descriptors", "graph.", "engine.pickling"),
    *("engine.jit.eager", "engine.jit.gradients", "engine.jit.user_ops"),
)


def _module_of(function: Any) -> str:
    """Returns a callable's module within the package, "public" for its root, or "" outside it."""
    if type(function) is FunctionType:
        module = function.__globals__.get("__name__", "")
    else:
        module = (function if isinstance(function, type) else type(function)).__module__
    return (module.partition(".")[2] or "public") if is_own(module) else ""


def is_op(function: Any) -> bool:
    """Whether a callable is a kernel, a host task or one of `tl.ops`, which have no plain form."""
    module = "" if type(function) is Hook else _module_of(function)
    is_kernel = module == "public" and not isinstance(function, Executable | type)
    return is_kernel or module.startswith(_TRACEABLE)


def is_traceable(function: Any) -> bool:
    module, name = _module_of(function), getattr(function, "__name__", "")
    is_maker = (module, name) in (("engine.jit.decorators", "jit"), ("public", "Tiling"))
    return (
        is_op(function)
        or is_maker
        or isinstance(function, Executable)
        or function is Executable.run
    )


def keeps_functions(function: Any) -> bool:
    return _module_of(function) in ("engine.jit.user_ops", "public")


def plain_function(item: object) -> Callable[..., Any] | None:
    return getattr(item, "_plain_function", None) if issubclass(type(item), Executable) else None


def unboxed(kind: type, items: list[Any]) -> np.ndarray:
    is_integer = kind in (bool, int)
    array: np.ndarray = np.empty(len(items), np.int64 if is_integer else kind)
    if not _unbox()(items, kind, array, is_integer):
        raise TypeError(f"expected a list of {kind.__name__}")
    return array


@functools.cache
def _unbox() -> Callable[..., bool]:
    return built_in_function(built_in("runtime.unboxing", "unbox"), np.zeros(1))
