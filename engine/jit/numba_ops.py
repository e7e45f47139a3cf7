"""Graph ops of the Numba functions that need no declarations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...graph.calls.kernels import KernelSpec
from ..lowering.return_types import returns_of, writes_of
from ..native.fingerprint import draws_random_numbers


def is_stencil(function: Any) -> bool:
    return type(function).__name__ == "StencilFunc"


def as_op(function: Any) -> Callable[..., Any]:
    """Returns a callable that records a plain, `@njit` or `@stencil` function as a graph op.

    Numba infers what it returns and which arguments it writes.
    """
    if is_stencil(function):
        return lambda *args, out=None: as_op(_applying(function, len(args), out is not None))(
            *args, *([] if out is None else [out])
        )
    return KernelSpec(bodies=[function], returns_of=returns_of, writes_of=writes_of).record


@functools.lru_cache(64)
def _applying(stencil: Any, count: int, has_out: bool) -> Callable[..., Any]:
    """Returns a function of `count` arguments that calls a stencil.

    Numba compiles a stencil only inside a function that has named parameters.
    """
    names = ", ".join(f"x{position}" for position in range(count))
    ending = (", out", ", out=out") if has_out else ("", "")
    namespace = {"apply": stencil, "__name__": __name__}
    exec(f"def stencil({names}{ending[0]}): return apply({names}{ending[1]})", namespace)
    return namespace["stencil"]


def draws(function: Any) -> bool:
    """Whether a Numba function may draw random numbers."""
    source = getattr(function, "_dispatcher", function)
    return hasattr(source, "py_func") and draws_random_numbers(source)
