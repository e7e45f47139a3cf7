"""The functions that make executables and kernels."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from ..errors import InputError, UnsupportedError
from ..graph.tracing.kernels import KernelSpec
from ..graph.tracing.recorder import is_tracing
from .compiler import Options
from .executable import Executable
from .frontends import FunctionFrontend, ModelFrontend

_Names = str | int | Iterable[str | int]
_Function = Callable[..., Any]


def _listed(names: _Names) -> list[str | int]:
    return [names] if isinstance(names, str | int) else list(names)


@overload
def jit(fn: _Function, *, static: _Names = (), **options: Any) -> Executable: ...
@overload
def jit(*, static: _Names = (), **options: Any) -> Callable[[_Function], Executable]: ...
def jit(fn: _Function | None = None, *, static: _Names = (), **options: Any) -> Any:
    """Makes an `Executable` that traces `fn` on first use. Also a decorator, bare or with options.

    `static` names the parameters, or gives the positions, that specialise by value. The options
    are `device`, `threads`, `optimize`, `memory_limit` and `debug`.
    """
    parsed = Options.parse(options)
    if fn is None:
        return functools.partial(jit, static=static, **options)
    executable = Executable(FunctionFrontend(fn, _listed(static)), parsed)
    return functools.update_wrapper(executable, fn, updated=())


def load(model: Any, *, ops: Mapping[str, Kernel] | None = None, **options: Any) -> Executable:
    """Makes an `Executable` from an ONNX path, bytes or `ModelProto`. The options are `jit`'s.

    `ops` maps "domain::OpType" to a kernel, which gets a node's inputs by position and its
    attributes by name.
    """
    parsed = Options.parse(options)
    return Executable(ModelFrontend(model, {} if ops is None else ops), parsed)


class Kernel:
    """A user's Numba function as a graph op. Called on arrays, it runs as a graph of one op."""

    def __init__(self, spec: KernelSpec) -> None:
        functools.update_wrapper(self, spec.function, updated=())
        self._spec = spec
        self._configured: dict[str, Kernel] = {}
        # A call leaves out the outputs, whose number only the shape rule knows.
        self.__signature__ = inspect.Signature(
            [parameter.replace(default=...) for parameter in spec.parameters.values()]
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._spec.record if is_tracing() else self._alone)(*args, **kwargs)

    def __getitem__(self, configuration: Any) -> Kernel:
        """Numba's `kernel[grid, block]` or `kernel[grid, block, 0, shared_bytes]`."""
        items = configuration if isinstance(configuration, tuple) else (configuration,)
        if not self._spec.is_cuda or not 2 <= len(items) <= 4 or items[2:3] not in ((), (0,)):
            raise InputError(
                f"{self._spec.name}: expected a @cuda.jit kernel with [grid, block] or "
                "[grid, block, 0, shared_bytes]; a stream goes to the executable's call"
            )
        spec = copy.copy(self._spec)
        spec.launch = lambda *arguments: (*items[:2], *items[3:])
        if is_tracing():
            return Kernel(spec)
        return self._configured.setdefault(repr(items), Kernel(spec))

    def __repr__(self) -> str:
        return f"<thunkline {self._spec.name}>"

    @functools.cached_property
    def _alone(self) -> Executable:
        return jit(self)


@overload
def kernel(fn: _Function, **declarations: Any) -> Kernel: ...
@overload
def kernel(**declarations: Any) -> Callable[[_Function], Kernel]: ...
def kernel(  # type: ignore[misc]
    fn: _Function | None = None,
    *,
    outputs: _Function | None = None,
    inplace: _Names = (),
    launch: Any = None,
    tiling: Any = None,
    workspace: Any = None,
    zeroed: _Names = (),
    cuda: Any = None,
) -> Any:
    """Makes a graph op of a plain, `@njit` or `@cuda.jit` function. Also a decorator.

    The function gets the arguments of the call, then an array for each descriptor that the rule
    `outputs` gives for them. It may write to those, and to the parameters that `inplace` names.
    For `@cuda.jit`, the rule `launch` gives `(grid, block[, shared_bytes])`.
    """
    given = {
        "tiling": tiling,
        "workspace": workspace,
        "zeroed": zeroed,
        "cuda": cuda,
    }
    if lacking := [f"{name}=" for name, value in given.items() if value not in (None, ())]:
        raise UnsupportedError(f"kernel: this version does not support {', '.join(lacking)}")
    if fn is None:
        return functools.partial(kernel, outputs=outputs, inplace=inplace, launch=launch)
    return Kernel(KernelSpec(fn, outputs, _listed(inplace), launch))
