"""The functions that make graph ops of users' kernels and host tasks."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self, overload

from ...errors import InputError
from ...graph.calls.declarations import apply_rule, descriptors_of
from ...graph.calls.derivatives import call_with_rule
from ...graph.calls.host_tasks import HostSpec
from ...graph.calls.kernels import KernelSpec, is_cuda
from ...graph.numpy_api.creation import zeros
from ...graph.numpy_api.dispatch import call_numpy, is_vectorized
from ...graph.tracing.active import is_tracing
from ...graph.tracing.operands import as_tensor
from ...graph.tracing.recorder import recorder
from ...pickles import PublicCall
from ..api.executable import Executable
from ..lowering.return_types import returns_of
from ..native.ffi import ForeignFunction
from .decorators import Names, jit, listed
from .numba_ops import as_op, is_stencil

_Function = Callable[..., Any]
_MOST_CONFIGURATIONS = 64


class _UserOp:
    """A user's function as a graph op: in a trace it adds a node, and outside it runs by itself."""

    _spec: KernelSpec | HostSpec
    #: Gives what `__reduce__` returns.
    _reduction: Callable[[], tuple[Any, ...]]
    _vjp: _Function | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return self._alone(*args, **kwargs)
        if self._vjp and recorder().is_differentiating:
            return call_with_rule(self._spec.record, self._spec.name, self._vjp, args, kwargs)
        return self._spec.record(*args, **kwargs)

    def _with_rule(self, vjp: _Function | None) -> Self:
        if vjp is not None and not callable(vjp):
            raise InputError(f"{self._spec.name}: expected a function for vjp=, got {vjp!r}")
        self._vjp = vjp
        return self

    def __reduce__(self) -> Any:
        return self._reduction()

    def __repr__(self) -> str:
        return f"<thunkline {self._spec.name}>"

    @functools.cached_property
    def _alone(self) -> Executable:
        return jit(self)


class Kernel(_UserOp):
    """A Numba function as a graph op. `tl.kernel` makes one.

    Call it with its inputs alone; it returns its outputs. Under `tl.jit` the call becomes a node
    of the graph, and elsewhere it runs as a graph of one op.

    Examples
    --------
    >>> @tl.kernel(outputs=tl.like)
    ... def negate(x, out):
    ...     out[:] = -x
    >>> isinstance(negate, tl.Kernel), negate(np.array([1, 2]))
    (True, array([-1, -2]))
    """

    _spec: KernelSpec

    def __init__(self, spec: KernelSpec, reduction: Callable[[], tuple[Any, ...]]) -> None:
        functools.update_wrapper(self, spec.bodies[0], updated=())
        self._spec, self._reduction = spec, reduction
        self._configured = functools.lru_cache(_MOST_CONFIGURATIONS)(self._with_launch)
        # A call leaves out the outputs, whose number only the shape rule knows.
        self.__signature__ = inspect.Signature(
            [parameter.replace(default=...) for parameter in spec.free_parameters]
        )

    def __getitem__(self, configuration: Any) -> Kernel:
        """Returns a `@cuda.jit` kernel with a launch configuration, in Numba's syntax.

        Parameters
        ----------
        configuration : tuple
            `[grid, block]` or `[grid, block, 0, shared_bytes]`. A stream goes to the call of the
            executable instead.

        Returns
        -------
        Kernel
            The same op, launched with that configuration.

        Raises
        ------
        InputError
            If the kernel has no CUDA body, or the configuration has another form.
        """
        items = configuration if isinstance(configuration, tuple) else (configuration,)
        if not self._spec.cuda or not 2 <= len(items) <= 4 or items[2:3] not in ((), (0,)):
            raise InputError(
                f"{self._spec.name}: expected a @cuda.jit kernel with [grid, block] or "
                "[grid, block, 0, shared_bytes]; a stream goes to the executable's call"
            )
        launch = (*items[:2], *items[3:])
        if is_tracing():
            return self._with_launch(launch)
        return self._configured(tuple(tuple(x) if isinstance(x, list) else x for x in launch))

    def _with_launch(self, launch: tuple[Any, ...]) -> Kernel:
        configuration = (*launch[:2], 0, *launch[2:])
        spec = replace(self._spec, launch=lambda *arguments: launch)
        return Kernel(spec, lambda: (operator.getitem, (self, configuration)))._with_rule(self._vjp)


class _Declared(Kernel):
    """The op of a `@vectorize`, `@guvectorize` or `@stencil` function, with its own shapes."""

    def __init__(self, function: Any, outputs: _Function | None, call: PublicCall) -> None:
        self.__name__ = getattr(function, "__name__", "stencil")
        self._function, self._rule = function, outputs
        self._spec = SimpleNamespace(name=f"kernel {self.__name__}", record=self._record, cuda=())  # type: ignore[assignment]
        self._reduction = call.reduction

    def _record(self, *args: Any, **kwargs: Any) -> Any:
        if is_stencil(self._function):
            return as_op(self._function)(*args, **kwargs)
        declared = (
            apply_rule("outputs", self._rule, list(map(as_tensor, args))) if self._rule else ()
        )
        outputs = (zeros(item.shape, item.dtype) for item in descriptors_of(declared, "outputs"))
        return call_numpy(self._function, *args, *outputs, **kwargs)


class HostTask(_UserOp):
    """A Python callable or a C function as a graph op."""

    def __init__(self, spec: HostSpec, call: PublicCall) -> None:
        self._spec, self._reduction, self.__name__ = spec, call.reduction, spec.name


@overload
def kernel(fn: _Function | Sequence[_Function], **declarations: Any) -> Kernel: ...
@overload
def kernel(**declarations: Any) -> Callable[[_Function], Kernel]: ...
def kernel(  # type: ignore[misc]
    fn: _Function | Sequence[_Function] | None = None,
    *,
    outputs: _Function | None = None,
    inplace: Names = (),
    launch: _Function | None = None,
    tiling: _Function | None = None,
    workspace: _Function | None = None,
    zeroed: Names = (),
    cuda: Any = None,
    optional: Names = (),
    constants: Mapping[str | int, Any] | None = None,
    formats: Mapping[str | int, str] | None = None,
    vjp: _Function | None = None,
) -> Any:
    """Makes a graph op of a plain, `@njit` or `@cuda.jit` function. It is also a decorator.

    The function gets the arguments of the call, an array for each output and then each workspace,
    the tiling data, and if it is tiled, on the CPU, the number of a block. A *rule* is a function
    of the call's arguments, with a descriptor in place of each array.

    Parameters
    ----------
    fn : callable or a list of those
        The body, or variants of it that the tiling key selects from. A `@vectorize` or
        `@guvectorize` function takes only `outputs` and `vjp`, and a `@stencil` only `vjp`.
    outputs : callable, optional
        A rule that returns a `tl.like` or `tl.desc` for each output. Without it, the op returns
        what the function returns.
    inplace : str, int or an iterable of those
        The parameters that the function writes to.
    launch : callable, optional
        A rule that returns `(grid, block)` or `(grid, block, shared_bytes)` for a CUDA body.
    tiling : callable, optional
        A rule that returns a count of blocks, or a `tl.Tiling`. Blocks run in any order.
    workspace : callable, optional
        A rule that returns descriptors, or sizes in bytes, of scratch arrays.
    zeroed : str, int or an iterable of those
        The outputs and workspaces that start as zeros. The others are uninitialised.
    cuda : callable or a list of those, optional
        A `@cuda.jit` body for the same op, or variants of it.
    optional : str, int or an iterable of those
        The parameters that a call may leave out. They are then None.
    constants : dict, optional
        Arguments by parameter, which calls do not pass.
    formats : dict, optional
        By parameter, the format in which the function sees an array: "NHWC", "NC1HWC0" or "panels".
    vjp : callable, optional
        `vjp(cotangent, result, *arguments)` returns the cotangent of each argument, for `tl.grad`.

    Returns
    -------
    Kernel
        Without `fn`, the result is a decorator that makes one.

    Raises
    ------
    InputError
        If `fn` is no function with plain parameters, or a declaration does not fit it.
    KernelError
        From a call, if the function does not compile, or it or a rule raises.

    Examples
    --------
    >>> @tl.kernel(outputs=lambda x: tl.desc(x.size - 1, x.dtype))
    ... def steps(x, out):
    ...     for i in range(out.size):
    ...         out[i] = x[i + 1] - x[i]
    >>> steps(np.array([1.0, 4.0, 9.0]))
    array([3., 5.])
    """

    def make(function: Any) -> Kernel:
        if is_vectorized(function) or is_stencil(function):
            others = launch, tiling, workspace, cuda, constants, formats, inplace, zeroed, optional
            if any(others) or (outputs and is_stencil(function)):
                raise InputError(
                    "kernel: a ufunc takes no declaration but outputs= and vjp=, a stencil vjp="
                )
            call = PublicCall("kernel", (function,), {"outputs": outputs, "vjp": vjp})
            return _Declared(function, outputs, call)._with_rule(vjp)
        cpu, gpu = (list(f) if isinstance(f, list | tuple) else [f] for f in (function, cuda or []))
        if not cpu or (gpu and (not all(map(is_cuda, gpu)) or any(map(is_cuda, cpu)))):
            raise InputError("kernel: expected a function for the CPU, and @cuda.jit ones in cuda=")
        declarations: dict[str, Any] = {
            "outputs": outputs,
            "launch": launch,
            "tiling": tiling,
            "workspace": workspace,
            "inplace": listed(inplace),
            "zeroed": listed(zeroed),
            "optional": listed(optional),
            "constants": constants or {},
            "formats": formats or {},
        }
        spec = KernelSpec(bodies=cpu + gpu, returns_of=returns_of, **declarations)
        call = PublicCall("kernel", (cpu,), {"cuda": gpu, "vjp": vjp, **declarations})
        return Kernel(spec, call.reduction)._with_rule(vjp)

    return make if fn is None else make(fn)


def host_task(
    fn: _Function | str | os.PathLike[str] | None = None,
    symbol: str | None = None,
    *,
    outputs: _Function | None = None,
    inplace: Names = (),
    vjp: _Function | None = None,
) -> Any:
    """Makes a graph op of a Python callable or a C function. It is also a decorator.

    The op runs on the host in the middle of a native call, so the code around it stays compiled.

    Parameters
    ----------
    fn : callable, str or path
        A callable, which returns its outputs; or a shared library.
    symbol : str, optional
        The name of the C function in that library, which fills its outputs.
    outputs : callable, optional
        Takes the call's arguments, with a descriptor in place of each array, and returns a
        `tl.like` or `tl.desc` for each output. An op without outputs always runs.
    inplace : str, int or an iterable of those
        The parameters that the function writes to.
    vjp : callable, optional
        `vjp(cotangent, result, *arguments)` returns the cotangent of each argument, for `tl.grad`.

    Returns
    -------
    callable
        The op, which takes the function's inputs. Without `fn`, a decorator that makes one.

    Raises
    ------
    InputError
        If `fn` is neither a callable nor a library with a `symbol`, or a declaration is invalid.
    KernelError
        From a call, if the function fails, or its results are not as `outputs` declares.

    Examples
    --------
    >>> inverse = tl.host_task(np.linalg.inv, outputs=tl.like)
    >>> tl.jit(lambda x: inverse(2 * x))(np.eye(2))
    array([[0.5, 0. ],
           [0. , 0.5]])
    """
    if fn is None:
        return functools.partial(host_task, outputs=outputs, inplace=inplace, vjp=vjp)
    if symbol is None and callable(fn):
        function: Any = fn
        name = getattr(fn, "__name__", type(fn).__name__)
    elif isinstance(symbol, str) and isinstance(fn, str | os.PathLike):
        function, name = ForeignFunction(os.fspath(fn), symbol), symbol
    else:
        raise InputError(f"host_task: expected a callable, or a library and a symbol, got {fn!r}")
    updated = listed(inplace)
    call = PublicCall(
        "host_task", (fn, symbol), {"outputs": outputs, "inplace": updated, "vjp": vjp}
    )
    return HostTask(
        HostSpec(function, name, outputs, updated, symbol is not None), call
    )._with_rule(vjp)
