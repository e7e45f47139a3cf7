"""`tl.jit` and `tl.constant`. They import the tracer only when they are called."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ...base.dtypes import is_storable
from ...errors import InputError, PythonTaskWarning, TraceError
from ..api.executable import Executable
from ..models.sources import is_pytorchs
from ..native.interrupts import uninterrupted
from ..store import weights
from ..variants import Options

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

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

    It is also a decorator, bare or with options. Compiling happens in the first call for each set
    of dtypes and ranks; new sizes compile nothing. What cannot be native runs in Python, between
    compiled regions, and `explain` shows which line is which.

    Parameters
    ----------
    fn : callable
        Any function, method or other callable.
    static : str, int or an iterable of those
        The names or positions of the parameters whose numbers are constants of the compiled code.
        Each new value compiles again.
    device : str, optional
        "cpu", "cuda" or "cuda:N". By default the work runs where the inputs are.
    threads : int, optional
        The most threads on one task. By default, as many as the process may use.
    optimize : bool, default True
        False turns off every rewrite that is not needed to run.
    strict : bool, default False
        True refuses what would run in Python, or on the CPU for lack of a GPU kernel.
    precision : str, optional
        "tf32" lets a GPU's float32 matrix products use its tensor cores.
    memory_limit : int, optional
        Refuses a call that needs more bytes of working memory than this on any device.
    debug, check_finite, dump, dump_only
        Aids for debugging, which are off by default.

    Returns
    -------
    Executable
        It takes the arguments of `fn`. Without `fn`, the result is a decorator that makes one.

    Raises
    ------
    InputError
        If `fn` is not callable, `static` names no parameter, or an option is unknown or invalid.
    TraceError
        With `strict=True`, from a call in which some line needs Python. It names the line.

    Examples
    --------
    >>> @tl.jit
    ... def norm(x):
    ...     return np.sqrt((x * x).sum())
    >>> norm(np.array([3.0, 4.0]))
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


def constant(array: ArrayLike) -> np.ndarray:
    """Returns a read-only copy of an array, which `tl.jit` can fold, pack and upload just once.

    Any other array that a function reads from a global, a closure or an attribute is read again in
    each call, since it may have changed.

    Parameters
    ----------
    array : array_like
        The elements to copy.

    Returns
    -------
    numpy.ndarray
        A read-only array, which plain NumPy code can use too.

    Raises
    ------
    InputError
        If `array` is masked, or does not hold numbers.

    Examples
    --------
    >>> weights = tl.constant(np.ones((3, 2)))
    >>> tl.jit(lambda x: x @ weights)(np.arange(3.0))
    array([3., 3.])
    """
    from ...base.arrays import new_constant

    plain = np.asarray(array)
    if not is_storable(plain.dtype) or isinstance(array, np.ma.MaskedArray):
        came = type(array).__name__ if is_storable(plain.dtype) else f"an array of {plain.dtype}"
        raise InputError(f"constant: expected a plain array of numbers, got {came}")
    return new_constant(plain, weights.keep)
