"""`tl.grad` and its relatives. In a trace they add to the graph, and outside they compile one."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base import tree
from ...errors import InputError
from ...graph.autodiff import transforms
from ...graph.autodiff.transforms import Derivative
from ...graph.conversion.context import Hook
from ...graph.tracing.active import is_tracing
from ...pickles import PublicCall
from ..api.executable import Executable
from ..variants import Options
from .decorators import listed
from .functions import JitFunction, new_native_function, signature_of

_Function = Callable[..., Any]
_Positions = int | Sequence[int]
# This many of the latest derivatives stay the same objects, so that `jvp` need not trace them
# again.
_REMEMBERED = 64
_remembered = functools.lru_cache(_REMEMBERED)(Derivative)


def grad(fn: _Function, argnums: _Positions = 0, has_aux: bool = False, **options: Any) -> Any:
    """Makes an `Executable` that returns the gradient of a function.

    Parameters
    ----------
    fn : callable
        A function or an executable that returns one real float.
        All of it must be native. It runs on copies, so no argument is changed.
    argnums : int or a sequence of those, default 0
        The position of the argument to differentiate in. A sequence gives a tuple of derivatives.
    has_aux : bool, default False
        Whether `fn` returns a pair `(value, aux)`, of which only `value` is differentiated. The
        result is then `(gradient, aux)`.
    **options
        The options of `jit`. If `fn` is an executable, its own are the defaults.

    Returns
    -------
    Executable
        It takes the arguments of `fn`. A gradient has the structure and the dtypes of its argument,
        with None for each leaf that is no float.

    Raises
    ------
    InputError
        If `fn` is not callable, or `argnums` is not made of integers.
    TraceError, UnsupportedError
        From a call, if a line needs Python, or an operation has no derivative. Both name the line.

    Examples
    --------
    >>> tl.grad(lambda x: (x * x).sum())(np.arange(3.0))
    array([0., 2., 4.])
    """
    return _derived("grad", fn, argnums, has_aux, options)


def value_and_grad(
    fn: _Function, argnums: _Positions = 0, has_aux: bool = False, **options: Any
) -> Any:
    """Makes an `Executable` that returns both the value of a function and its gradient.

    Parameters
    ----------
    fn : callable
        A function or an executable that returns one real float.
        All of it must be native. It runs on copies, so no argument is changed.
    argnums : int or a sequence of those, default 0
        The position of the argument to differentiate in. A sequence gives a tuple of derivatives.
    has_aux : bool, default False
        Whether `fn` returns a pair `(value, aux)`, of which only `value` is differentiated. The
        result is then `((value, aux), gradient)`.
    **options
        The options of `jit`. If `fn` is an executable, its own are the defaults.

    Returns
    -------
    Executable
        It takes the arguments of `fn`, and returns `(value, gradient)`, as SciPy's `minimize`
        expects with `jac=True`.

    Raises
    ------
    InputError
        If `fn` is not callable, or `argnums` is not made of integers.
    TraceError, UnsupportedError
        From a call, if a line needs Python, or an operation has no derivative. Both name the line.

    Examples
    --------
    >>> tl.value_and_grad(lambda x: (x * x).sum())(np.arange(3.0))
    (np.float64(5.0), array([0., 2., 4.]))
    """
    return _derived("value_and_grad", fn, argnums, has_aux, options)


def jacobian(fn: _Function, argnums: _Positions = 0, has_aux: bool = False, **options: Any) -> Any:
    """Makes an `Executable` that returns the Jacobian of a function.

    Parameters
    ----------
    fn : callable
        A function or an executable that returns real arrays, or structures of those.
        All of it must be native. It runs on copies, so no argument is changed.
    argnums : int or a sequence of those, default 0
        The position of the argument to differentiate in. A sequence gives a tuple of derivatives.
    has_aux : bool, default False
        Whether `fn` returns a pair `(value, aux)`, of which only `value` is differentiated. The
        result is then `(jacobian, aux)`.
    **options
        The options of `jit`. If `fn` is an executable, its own are the defaults.

    Returns
    -------
    Executable
        It takes the arguments of `fn`. In place of each result `y` it returns the structure of the
        argument, and there in place of each `x` an array of the shape `y.shape + x.shape`.

    Raises
    ------
    InputError
        If `fn` is not callable, or `argnums` is not made of integers.
    TraceError, UnsupportedError
        From a call, if a line needs Python, or an operation has no derivative. Both name the line.

    Examples
    --------
    >>> tl.jacobian(lambda x: x * x)(np.array([1.0, 2.0]))
    array([[2., 0.],
           [0., 4.]])
    """
    return _derived("jacobian", fn, argnums, has_aux, options)


def hessian(fn: _Function, argnums: _Positions = 0, has_aux: bool = False, **options: Any) -> Any:
    """Makes an `Executable` that returns the second derivatives: the `jacobian` of the `jacobian`.

    Parameters
    ----------
    fn : callable
        A function or an executable that returns real arrays, or structures of those.
        All of it must be native. It runs on copies, so no argument is changed.
    argnums : int or a sequence of those, default 0
        The position of the argument to differentiate in. A sequence gives a tuple of derivatives.
    has_aux : bool, default False
        Whether `fn` returns a pair `(value, aux)`, of which only `value` is differentiated. The
        result is then `(hessian, aux)`.
    **options
        The options of `jit`. If `fn` is an executable, its own are the defaults.

    Returns
    -------
    Executable
        It takes the arguments of `fn`. For a float of an array `x`, it returns an array of the
        shape `x.shape + x.shape`.

    Raises
    ------
    InputError
        If `fn` is not callable, or `argnums` is not made of integers.
    TraceError, UnsupportedError
        From a call, if a line needs Python, or an operation has no derivative. Both name the line.

    Examples
    --------
    >>> tl.hessian(lambda x: x[0] * x[0] * x[1])(np.array([1.0, 2.0]))
    array([[4., 2.],
           [2., 0.]])
    """
    return _derived("hessian", fn, argnums, has_aux, options)


def jvp(
    fn: _Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `fn(*primals)` and its derivative in the direction `tangents`, by forward mode.

    Parameters
    ----------
    fn : callable
        A function or an executable. All of it must be native.
    primals : tuple or list
        The arguments of `fn`.
    tangents : tuple or list
        The direction, with the structure and the shapes of `primals`.
    has_aux : bool, default False
        Whether `fn` returns a pair `(value, aux)`, of which only `value` is differentiated.

    Returns
    -------
    tuple
        `(value, derivative)`, and with `has_aux` a third item, `aux`.

    Raises
    ------
    InputError
        If `tangents` does not match `primals`.
    TraceError, UnsupportedError
        If a line needs Python, or an operation has no derivative. Both name the line.

    Examples
    --------
    >>> tl.jvp(np.sin, (0.0,), (2.0,))
    (np.float64(0.0), np.float64(2.0))
    """
    if is_tracing():
        return transforms.jvp(fn, primals, tangents, has_aux)
    return _runner(_jvp, _options_of(fn))(_unwrapped(fn), primals, tangents, bool(has_aux))


def vjp(fn: _Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `fn(*primals)` and a function that pulls a cotangent back, by reverse mode.

    Parameters
    ----------
    fn : callable
        A function or an executable. All of it must be native.
    *primals
        The arguments of `fn`.
    has_aux : bool, default False
        Whether `fn` returns a pair `(value, aux)`, of which only `value` is differentiated.

    Returns
    -------
    tuple
        `(value, pull_back)`, and with `has_aux` a third item, `aux`. `pull_back` takes a cotangent
        with the structure of `value`, and returns a tuple with one for each primal. Outside
        `tl.jit`, each call of it runs `fn` again, on copies of the primals.

    Raises
    ------
    InputError
        From `pull_back`, if the cotangent does not match `value`, or `fn` gives another value when
        it runs again.
    TraceError, UnsupportedError
        If a line needs Python, or an operation has no derivative. Both name the line.

    Examples
    --------
    >>> y, pull_back = tl.vjp(lambda x: 3 * x[1:], np.ones(3))
    >>> pull_back(np.array([1.0, 2.0]))
    (array([0., 3., 6.]),)
    """
    if is_tracing():
        return transforms.vjp(fn, primals, has_aux)
    run = functools.partial(_runner(_vjp, _options_of(fn)), _unwrapped(fn), copy.deepcopy(primals))
    result, *aux = run(None, bool(has_aux))
    expected = copy.deepcopy(_leaves(result))

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        again, found = run((cotangent,), bool(has_aux))
        if not all(map(_is_close, _leaves(again), expected)):
            raise InputError(
                "vjp: the function gave another result when it ran again, since it draws random "
                "numbers or what it reads has changed; call vjp inside tl.jit"
            )
        return found

    return result, pull_back, *aux


def stop_gradient(x: Any) -> Any:
    """Returns a copy of a value, which derivatives take as a constant.

    Parameters
    ----------
    x : object
        An array, a number, or a structure of those.

    Returns
    -------
    object
        A copy with the same structure.

    Examples
    --------
    >>> tl.grad(lambda x: (x * tl.stop_gradient(x)).sum())(np.arange(3.0))
    array([0., 1., 2.])
    """
    return transforms.stop_gradient(x) if is_tracing() else copy.deepcopy(x)


def _derived(name: str, fn: Any, argnums: Any, has_aux: bool, options: dict[str, Any]) -> Any:
    """Returns the derivative `name` of `fn`: an executable, or in a trace a function to trace."""
    if not callable(fn):
        raise InputError(f"{name}: expected a function, got {type(fn).__name__}")
    try:
        is_bare = not isinstance(argnums, tuple | list | range)
        positions = operator.index(argnums) if is_bare else tuple(map(operator.index, argnums))
    except TypeError:
        raise InputError(f"{name}: argnums= expected integers, got {argnums!r}") from None
    steps = ["jacobian"] * 2 if name == "hessian" else [name]
    function = fn if is_tracing() else _unwrapped(fn)
    for step in steps:
        is_kept = not is_tracing() and (
            inspect.isfunction(function) or type(function) is Derivative
        )
        make = _remembered if is_kept else Derivative
        function = make(step, function, positions, bool(has_aux), not is_tracing())
    if is_tracing():
        return Hook(function)
    static = listed(options.pop("static", fn._static if isinstance(fn, JitFunction) else ()))
    call = PublicCall(name, (fn, positions, has_aux), {"static": static})
    title = f"{name} of {getattr(fn, '__name__', type(fn).__name__)}"
    parsed = Options.parse(_options_of(fn).given | options)
    return new_native_function(title, function, signature_of(fn), static, parsed, call)


def _unwrapped(fn: Any) -> Any:
    """Returns the function or the `Derivative` behind an executable."""
    while isinstance(fn, JitFunction | Hook):
        fn = fn._plain_function if isinstance(fn, JitFunction) else fn.function
    return fn


def _options_of(fn: Any) -> Options:
    return fn._options if isinstance(fn, Executable) else Options()


@functools.lru_cache(_REMEMBERED)
def _runner(program: _Function, options: Options) -> Executable:
    """Returns an executable of `_jvp` or `_vjp`, which takes the user's function as an argument."""
    return new_native_function(
        program.__name__[1:], program, signature_of(program), ["has_aux"], options
    )


def _jvp(fn: Any, primals: Any, tangents: Any, has_aux: bool) -> Any:
    return transforms.jvp(fn, primals, tangents, has_aux)


def _vjp(fn: Any, primals: Any, cotangents: tuple[Any] | None, has_aux: bool) -> Any:
    result, pull_back, *aux = transforms.vjp(fn, primals, has_aux)
    return (result, *aux) if cotangents is None else (result, pull_back(*cotangents))


def _leaves(item: Any) -> list[Any]:
    tree.flatten(item, leaves := list[Any]())
    return [x for x in leaves if isinstance(x, np.ndarray | np.generic | int | float | complex)]


def _is_close(a: Any, b: Any) -> bool:
    """Whether two results agree, apart from the rounding in which two programs may differ."""
    dtype = np.result_type(a, 1.0)
    tolerance = float(np.finfo(dtype).eps) ** 0.5 if dtype.kind in "fc" else 0.1
    scale = np.abs(np.nan_to_num(b, posinf=0, neginf=0) * 1.0).max(initial=1)
    return np.shape(a) == np.shape(b) and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)
