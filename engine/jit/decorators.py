"""`tl.jit` and `tl.constant`. They import the tracer only when they are called."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, overload

import numpy as np

from ...base.dtypes import is_storable
from ...errors import InputError, PythonTaskWarning, TraceError
from ..api.executable import Executable
from ..models.sources import is_pytorchs
from ..native.interrupts import uninterrupted
from ..store import weights
from ..variants import Options

Names = str | int | Iterable[str | int]
_Function = Callable[..., Any]


def listed(names: Names) -> list[str | int]:
    return [names] if isinstance(names, str | int) else list(names)


@overload
def jit(fn: _Function, *, static: Names = (), **options: Any) -> Executable: ...
@overload
def jit(*, static: Names = (), **options: Any) -> Callable[[_Function], Executable]: ...
def jit(fn: _Function | None = None, *, static: Names = (), **options: Any) -> Any:
    """Makes an `Executable` that behaves as `fn` does, and runs its numerical work natively.

    What cannot be native runs in Python, between compiled regions; `explain` shows which is which.
    It is also a decorator, bare or with options.

    Parameters
    ----------
    fn : callable
        Any function, method or other callable.
    static : str, int or an iterable of those
        The names or positions of the parameters whose numbers specialise by value.
    **options
        `device`, `threads`, `optimize`, `precision`, `memory_limit`, `strict`, `debug`,
        `check_finite`, `dump` and `dump_only`.

    Examples
    --------
    >>> tl.jit(lambda x: (x * x).sum())(np.arange(3.0))
    np.float64(5.0)
    """
    with uninterrupted():
        from .functions import new_function

    parsed = Options.parse(options)
    if fn is None:
        return functools.partial(jit, static=static, **options)
    if is_pytorchs(fn):
        message = (
            f"jit: PyTorch runs {type(fn).__name__} itself; to compile it, use "
            'tl.load(module, example=inputs) or torch.compile(module, backend="thunkline")'
        )
        if parsed.strict:
            raise TraceError(message)
        warnings.warn(message, PythonTaskWarning, stacklevel=2)
    return functools.update_wrapper(new_function(fn, listed(static), parsed), fn, updated=())


def constant(array: Any) -> np.ndarray:
    """Returns a read-only copy of an array, which `tl.jit` can fold, pack and upload just once.

    Any other array that a function reads from a global, a closure or an attribute is read again in
    each call.

    Raises
    ------
    InputError
        If it is no array of numbers.

    Examples
    --------
    >>> weights = tl.constant(np.ones((3, 2)))
    >>> layer = tl.jit(lambda x: x @ weights)
    """
    from ...base.arrays import new_constant

    plain = np.asarray(array)
    if not is_storable(plain.dtype) or isinstance(array, np.ma.MaskedArray):
        came = type(array).__name__ if is_storable(plain.dtype) else f"an array of {plain.dtype}"
        raise InputError(f"constant: expected a plain array of numbers, got {came}")
    return new_constant(plain, weights.keep)
