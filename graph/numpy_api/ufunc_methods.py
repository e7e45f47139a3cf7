"""`reduce`, `accumulate`, `outer` and `at` of any ufunc."""

from __future__ import annotations

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..ir import Value
from ..ops.ufuncs import InnerLoop, UfuncAccumulate
from ..tracing.operands import as_axes, as_axis, as_tensor, as_written
from ..tracing.promotion import converted, from_parts, is_arithmetic, parts_of
from ..tracing.recorder import graph, refusal, require_native
from ..tracing.tensor import Tensor
from .arguments import ArrayLike, AxesLike, DTypeLike
from .dispatch import Array, as_array, new_array, new_result, traced
from .indexing import scatter
from .ufuncs import ON_BOOLEANS, call_ufunc, resolve, select

#: The ufuncs that built-in kernels reduce and accumulate: the function for numbers, and for
#: booleans.
_COMBINED: dict[np.ufunc, tuple[str | None, str]] = {
    np.add: ("add", "maximum"),
    np.multiply: ("multiply", "minimum"),
    np.maximum: ("maximum", "maximum"),
    np.minimum: ("minimum", "minimum"),
    np.logical_or: (None, "maximum"),
    np.logical_and: (None, "minimum"),
}


def reduced_axes(x: Tensor, axis: AxesLike) -> tuple[int, ...]:
    # NumPy lets a scalar be reduced along its first or last axis.
    axes = None if x.ndim == 0 and type(axis) is int and axis in (0, -1) else as_axes(axis)
    return tuple(range(x.ndim) if axes is None else sorted(graph().axes(axes, x.ndim)))


def _own_function(ufunc: np.ufunc, dtype: np.dtype) -> str | None:
    is_real = dtype.kind != "c" and is_arithmetic(dtype)
    return _COMBINED[ufunc][dtype.kind == "b"] if is_real and ufunc in _COMBINED else None


def _running_dtype(ufunc: np.ufunc, x: Tensor, dtype: DTypeLike) -> np.dtype:
    require_native(ufunc.nin == 2 and ufunc.nout == 1 and not ufunc.signature, "for this ufunc")
    require_native(is_arithmetic(x.dtype), f"for {x.dtype}")
    if x.dtype.kind == "V" and dtype is None:
        return x.dtype
    try:
        return ufunc.accumulate(np.ones(1, x.dtype), dtype=dtype).dtype
    except TypeError:
        raise refusal(f"NumPy does not reduce {x.dtype} by {ufunc.__name__}") from None


@traced(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: AxesLike = 0,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    x = as_array(array)
    dtype, axes = _running_dtype(ufunc, x, dtype), reduced_axes(x, axis)
    value, start = converted(x, dtype), initial
    if ufunc.identity is None and initial is None:
        graph().require(int(where is True), f"{ufunc.__name__} with where= needs initial=")
        for reduced in axes:
            graph().require(sym.less(0, value.shape[reduced]), "axis {} is empty", reduced)
    function = _own_function(ufunc, dtype)
    is_complex_sum = ufunc is np.add and dtype.kind == "c"
    if where is not True:
        require_native(function or is_complex_sum, "with where=")
        blank = build.neutral(function or "add", dtype)
        value = select(converted(as_tensor(where), bool), value, blank)
    if function:
        value = build.reduce(graph(), function, value, axes)
    elif is_complex_sum:
        value = from_parts(build.reduce(graph(), "add", parts_of(value), axes))
    else:
        # Only a ufunc that NumPy may reorder takes several axes.
        ufunc.reduce(np.ones((1,) * value.rank, dtype), axis=axes)
        if initial is None and ufunc.identity is not None:
            initial = np.array(ufunc.identity).astype(dtype)
        first = None if initial is None else converted(as_tensor(initial), dtype)
        value, start = _reduce_by_loop(ufunc, value, axes, first), None
    if start is not None:
        start = new_result(converted(as_tensor(start), dtype))
        value = call_ufunc(ufunc, start, new_result(value)).value
    shape = value.shape if keepdims else build.without_axes(graph(), value.shape, axes)
    return new_result(build.reshape(graph(), value, shape))


def _reduce_by_loop(
    ufunc: np.ufunc, value: Value, axes: tuple[int, ...], first: Value | None
) -> Value:
    others = [axis for axis in range(value.rank) if axis not in axes]
    rest = [value.shape[axis] for axis in others]
    moved = build.transpose(graph(), value, [*axes, *others])
    rows = build.reshape(graph(), moved, (sym.product(moved.shape[: len(axes)]), *rest))
    if first is not None:
        rows = graph().add(ops.Concat(0), build.expand(graph(), first, (1, *rest)), rows)
    last = _accumulate_by_loop(ufunc, rows, only_last=True)
    return build.reshape(graph(), last, [1 if a in axes else n for a, n in enumerate(value.shape)])


def _accumulate_by_loop(ufunc: np.ufunc, rows: Value, only_last: bool = False) -> Value:
    loop = InnerLoop.find(ufunc, (rows.dtype,) * 3)
    require_native(loop, f"for {rows.dtype}")
    assert loop is not None
    return graph().add(UfuncAccumulate(loop, only_last), rows)


@traced(np.ufunc.accumulate)
def accumulate(
    ufunc: np.ufunc, array: ArrayLike, axis: AxesLike = 0, dtype: DTypeLike = None
) -> Array:
    x = as_array(array)
    value = converted(x, _running_dtype(ufunc, x, dtype))
    axis = graph().axis(as_axis(axis), x.ndim)
    if function := _own_function(ufunc, value.dtype):
        return new_array(graph().add(ops.Accumulate(function, axis), value))
    first = ops.Transpose((axis, *(other for other in range(x.ndim) if other != axis)))
    rows = _accumulate_by_loop(ufunc, graph().add(first, value))
    return new_array(graph().add(first.inverse, rows))


@traced(np.ufunc.outer)
def outer(ufunc: np.ufunc, A: ArrayLike, B: ArrayLike, /, *, dtype: DTypeLike = None) -> Array:  # noqa: N803
    a, b = as_array(A).value, as_array(B)
    rows = new_result(build.reshape(graph(), a, (*a.shape, *[1] * b.ndim)))
    return call_ufunc(ufunc, rows, b, dtype=dtype)


@traced(np.ufunc.at)
def at(ufunc: np.ufunc, a: ArrayLike, indices: ArrayLike, b: ArrayLike | None = None, /) -> None:
    x, name = as_written(a), ufunc.__name__
    require_native(b is not None and ufunc is getattr(np, name, None), "for this ufunc")
    new, name = as_tensor(b), ON_BOOLEANS.get(name, name) if x.dtype == bool else name
    is_own = name in ops.FUNCTIONS and x.dtype.kind in ops.FUNCTIONS[name].kinds
    same = set(resolve(ufunc, [x, new], casting="unsafe")) == {x.dtype}
    require_native(is_own and same, f"for {x.dtype} and {new.dtype}")
    scatter(x, indices, converted(new, x.dtype), name)
