"""Calls of functions that Numba has compiled, with no wrapper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..numpy_api.dispatch import call_numpy
from ..tracing.operands import as_tensor
from .context import context

_UFUNCS = {"DUFunc", "GUFunc"}


def is_vectorized(function: Any) -> bool:
    return isinstance(function, np.ufunc) or type(function).__name__ in _UFUNCS


def is_compiled(function: Any) -> bool:
    return type(function).__name__ in {"CPUDispatcher", "StencilFunc", *_UFUNCS}


def call_compiled(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool
) -> Any:
    """With constants it runs at once, so that its result is a real array, unless it is random."""
    if not is_traced and not context().subject.draws(function):
        return function(*args, **kwargs)
    if is_vectorized(function):
        return call_vectorized(function, *args, **kwargs)
    return context().subject.as_op(function)(*args, **kwargs)


def call_vectorized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function of `@vectorize` or `@guvectorize`, which compiles a loop when first called so."""
    if not isinstance(function, np.ufunc):
        if getattr(function, "is_dynamic", True) and not getattr(function, "_frozen", False):
            function(*map(_without_elements, args))
        function = function.ufunc
    return call_numpy(function, *args, **kwargs)


def _without_elements(item: Any) -> Any:
    tensor = as_tensor(item)
    return (
        tensor.plain_type(1) if tensor.is_number else np.ones((0, *[1] * tensor.ndim), tensor.dtype)
    )
