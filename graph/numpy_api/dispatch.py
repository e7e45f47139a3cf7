"""Finds the traced form of a NumPy function by its identity."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from ..ir import Value
from ..tracing.mixed import with_one_type
from ..tracing.operands import as_target, as_tensor, as_written
from ..tracing.promotion import cast
from ..tracing.recorder import NotNativeError, graph, recorder, require_native, users_line
from ..tracing.storage import Order, Storage, next_serial
from ..tracing.tensor import Tensor
from . import vectorized
from .arguments import Casting

_P = ParamSpec("_P")
_R = TypeVar("_R")
#: An array, a number or a stand-in, in code that computes with it as NumPy code would. Stand-ins
#: get their operators and methods at run time, so no static type describes them.
Array: TypeAlias = Any

#: The traced form of each NumPy function. Under `np.ufunc` is that of any other ufunc.
TRACED: dict[Any, Callable[..., Any]] = {}
#: The functions that `tl.ops` has besides NumPy's.
OWN_OPS: dict[str, Callable[..., Any]] = {}


def traced(
    *functions: object, order: Order = Order.PLAIN
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Registers the traced form of NumPy's `functions`, and makes its errors say where.

    Its parameters are NumPy's first ones, with their names. `order` is that of its new arrays.
    """

    def register(function: Callable[_P, _R]) -> Callable[_P, _R]:
        name, signature = function.__name__, inspect.signature(function)

        @functools.wraps(function)
        def record(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            trace = recorder()
            operands = [] if trace.depth else list(_operands([*args, *kwargs.values()]))
            with trace.call(name, list(map(_described, operands))):
                try:
                    signature.bind(*args, **kwargs)
                except TypeError as error:
                    require_native(False, f"for this call ({error})")
                if trace.depth > 1:
                    return function(*args, **kwargs)
                return finished(functools.partial(function, *args, **kwargs), operands, order)

        TRACED.update(dict.fromkeys(functions, record))
        return record

    return register


def own_op(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Registers a function of `tl.ops` that NumPy lacks, as `traced` does one of NumPy's."""
    record = traced()(function)
    TRACED[record] = OWN_OPS[function.__name__] = record
    return record


def finished(
    compute: Callable[[], Any], operands: Sequence[Tensor | np.ndarray], order: Order
) -> Any:
    """Runs `compute`, and gives each new array its own storage and NumPy's memory order."""
    serial, result = next_serial(), compute()
    many = isinstance(result, tuple | list)
    items = list(result) if many else [result]
    sources = [x.storage.source for x in items if isinstance(x, Tensor)]
    if viewed := [source for source in sources if source is not None]:
        for source in viewed:
            as_target(source)
        return finished(compute, operands, order)
    for position, item in enumerate(items):
        if isinstance(item, Tensor) and item.ndim and _is_fresh(item, serial):
            items[position] = made = Tensor(Storage(item.value))
            if made.ndim > 1 and order is not Order.C:
                made.storage.order = order
                made.storage.operands = tuple(as_tensor(x).elements for x in operands if x.ndim > 1)
    if not many:
        return items[0]
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)


def _is_fresh(tensor: Tensor, serial: int) -> bool:
    storage = tensor.storage
    is_laid_out = storage.strides is not None or storage.overlaps
    return storage.serial > serial and not storage.frozen and not is_laid_out


def _operands(items: Sequence[object]) -> Iterator[Tensor | np.ndarray]:
    for item in items:
        if isinstance(item, np.ndarray) or (isinstance(item, Tensor) and not item.is_number):
            yield item
        elif isinstance(item, list | tuple):
            yield from _operands(item)


def _described(item: Tensor | np.ndarray) -> Value:
    return item.value if isinstance(item, Tensor) else Value(item.dtype, item.shape)


def call_numpy(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of NumPy or SciPy, of whose arguments some are traced."""
    operands = with_one_type([*args, *kwargs.values()])
    args, kwargs = (*operands[: len(args)],), dict(zip(kwargs, operands[len(args) :], strict=True))
    if is_vectorized(function) and not isinstance(function, np.ufunc):
        # Numba compiles a loop when it is first called with these dtypes.
        if getattr(function, "is_dynamic", True) and not getattr(function, "_frozen", False):
            function(*map(_without_elements, args))
        if type(function).__name__ == "DUFunc":
            vectorized.OWNERS[id(function.ufunc)] = function
        function = function.ufunc
    try:
        if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
            native = TRACED.get(getattr(np.ufunc, function.__name__))
            return _with_out(native and functools.partial(native, owner), args, kwargs)
        if isinstance(function, np.ufunc) and function not in TRACED:
            return TRACED[np.ufunc](function, *args, **kwargs)
        position = _position_of_out(function)
        if position is not None and len(args) == position + 1:
            return _with_out(TRACED.get(function), args[:-1], kwargs | {"out": args[-1]})
        return _with_out(TRACED.get(function), args, kwargs)
    except NotNativeError as error:
        if recorder().depth:
            raise
        reason = str(error).rpartition(": it ")[2]
    raise NotNativeError(f"{users_line()}: {name_of(function)} {reason}")


def name_of(function: object) -> str:
    """Returns a function's name as a user would write it."""
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(owner, np.ufunc):
        return f"{owner.__name__}.{name}"
    parts = str(getattr(function, "__module__", None) or "builtins").split(".")
    return ".".join([*(p for p in parts if not p.startswith("_") and p != "builtins"), name])


def is_vectorized(function: object) -> bool:
    """Whether `function` is a ufunc, or comes from Numba's `@vectorize` or `@guvectorize`."""
    return isinstance(function, np.ufunc) or type(function).__name__ in ("DUFunc", "GUFunc")


def _without_elements(item: object) -> object:
    x = as_tensor(item)
    return x.plain_type(1) if x.is_number else np.ones((0, *[1] * x.ndim), x.dtype)


def _with_out(
    native: Callable[..., Array] | None, args: Sequence[object], kwargs: dict[str, Any]
) -> Any:
    if native is None:
        raise NotNativeError("has no native form")
    # NumPy's own wrappers pass on a marker for each keyword that they were not given.
    options = {k: v for k, v in kwargs.items() if k != "out" and v is not np._NoValue}
    result, out = native(*args, **options), kwargs.get("out")
    if (out := out[0] if isinstance(out, tuple) else out) is None:
        return result
    target = as_written(out)
    with recorder().call(getattr(native, "__name__", "out="), [result.value, target.value]):
        # With another dtype, NumPy computes some functions in that of `out`.
        is_product = native is TRACED[np.matmul]
        require_native(is_product or result.dtype == target.dtype, "for out= of another dtype")
        write_out(target, result.value, "same_kind")
    return target


def write_out(target: Tensor, value: Value, casting: Casting) -> None:
    message = f"cannot write {value.dtype} into {target.dtype}"
    graph().require(int(np.can_cast(value.dtype, target.dtype, casting)), message)
    target.write(cast(value, target.dtype))


@functools.lru_cache(1024)
def _position_of_out(function: Callable[..., object]) -> int | None:
    if isinstance(function, np.ufunc):
        return function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 2 if function in (np.dot, np.concatenate) else None
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names.index("out") if "out" in names else None


def as_array(item: object) -> Array:
    """Returns the stand-in for `numpy.asarray(item)`: a Python number gets its default dtype."""
    tensor = as_tensor(item)
    return Tensor.of(tensor.value) if tensor.is_number else tensor


def new_array(value: Value) -> Array:
    return Tensor(Storage(value))


def new_result(value: Value) -> Array:
    """Returns a stand-in for `value`: an array, or a NumPy scalar if it has no axes."""
    return Tensor.of(value)
