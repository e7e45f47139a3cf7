"""The functions that make executables."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from ...descriptors import Selection
from ...errors import InputError
from ..variants import Options
from .executable import Executable, for_model
from .models import ModelFrontend

if TYPE_CHECKING:
    from .user_ops import Kernel

Names = str | int | Iterable[str | int]
_Function = Callable[..., Any]


def listed(names: Names) -> list[str | int]:
    return [names] if isinstance(names, str | int) else list(names)


@overload
def jit(fn: _Function, *, static: Names = (), **options: Any) -> Executable: ...
@overload
def jit(*, static: Names = (), **options: Any) -> Callable[[_Function], Executable]: ...
def jit(fn: _Function | None = None, *, static: Names = (), **options: Any) -> Any:
    """Makes an `Executable` that traces `fn` on first use. Also a decorator, bare or with options.

    `static` names the parameters, or gives the positions, that specialise by value. The options
    are `device`, `threads`, `optimize`, `precision`, `memory_limit`, `strict`, `debug`,
    `check_finite`, `dump` and `dump_only`.
    """
    from .functions import FunctionFrontend

    parsed = Options.parse(options)
    if fn is None:
        return functools.partial(jit, static=static, **options)
    executable = Executable(FunctionFrontend(fn, listed(static), parsed.strict), parsed)
    return functools.update_wrapper(executable, fn, updated=())


def load(
    model: Any,
    *,
    outputs: Sequence[str] | None = None,
    ops: Mapping[str, Kernel] | None = None,
    external_data: Mapping[str, Any] | None = None,
    name: str | None = None,
    **options: Any,
) -> Executable:
    """Makes an `Executable` from an ONNX path, bytes or `ModelProto`. The options are `jit`'s.

    `outputs` names the tensors to give, intermediate ones too. Only what they need is computed.
    `ops` maps "domain::OpType" to a kernel, which gets a node's inputs by position and its
    attributes by name. `external_data` maps the names of the model's data files to their bytes.
    `name` stands for the model in messages and reports.
    """
    parsed = Options.parse(options)
    if not isinstance(name, str | None):
        raise InputError(f"name=: expected a string, got {name!r}")
    kernels, files = ({} if given is None else given for given in (ops, external_data))
    frontend = ModelFrontend(model, kernels, name, files, Selection.of(outputs))
    if frontend.header.has_blocks:
        warnings.warn(
            f"{frontend.name}: ONNX Runtime has saved it for one kind of CPU, which the file does "
            "not name, and on another its results are wrong. Load the model that it was made from, "
            "which is as fast, or save it at ORT_ENABLE_EXTENDED.",
            RuntimeWarning,
            stacklevel=2,
        )
    return for_model(frontend, parsed)
