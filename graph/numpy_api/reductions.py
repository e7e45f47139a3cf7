"""Traced reductions and running totals."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import symbolic as sym
from ..builders import build
from ..tracing.operands import as_axis
from ..tracing.promotion import converted
from ..tracing.recorder import graph, require_native
from ..tracing.tensor import size_number
from .arguments import ArrayLike, AxesLike, DTypeLike, IntLike
from .dispatch import Array, as_array, new_result, traced
from .ufunc_methods import accumulate, reduce, reduced_axes
from .ufuncs import as_floats
from .views import along, diagonal, flattened


def count_along(x: Array, axis: AxesLike, where: ArrayLike = True, keepdims: bool = False) -> Array:
    if where is not True:
        return sum(np.broadcast_to(as_array(where), x.value.shape), axis, keepdims=keepdims)
    return size_number(sym.product(x.value.shape[a] for a in reduced_axes(x, axis)))


@traced(np.sum)
def sum(a: ArrayLike, axis: AxesLike = None, dtype: DTypeLike = None, **options: Any) -> Array:
    return reduce(np.add, a, axis, dtype, **options)


@traced(np.prod)
def prod(a: ArrayLike, axis: AxesLike = None, dtype: DTypeLike = None, **options: Any) -> Array:
    return reduce(np.multiply, a, axis, dtype, **options)


@traced(np.max, np.amax)
def max(a: ArrayLike, axis: AxesLike = None, **options: Any) -> Array:
    return reduce(np.maximum, a, axis, **options)


@traced(np.min, np.amin)
def min(a: ArrayLike, axis: AxesLike = None, **options: Any) -> Array:
    return reduce(np.minimum, a, axis, **options)


@traced(np.ptp)
def ptp(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@traced(np.all)
def all(a: ArrayLike, axis: AxesLike = None, **options: Any) -> Array:
    return reduce(np.logical_and, a, axis, bool, **options)


@traced(np.any)
def any(a: ArrayLike, axis: AxesLike = None, **options: Any) -> Array:
    return reduce(np.logical_or, a, axis, bool, **options)


@traced(np.count_nonzero)
def count_nonzero(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return sum(as_array(a).astype(bool), axis, keepdims=keepdims)


@traced(np.mean)
def mean(
    a: ArrayLike,
    axis: AxesLike = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    x = new_result(as_floats(a))
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    require_native(dtype.kind in "fcV", f"into {dtype}")
    if where is True and dtype.kind != "c":
        value, axes = converted(x, dtype), reduced_axes(x, axis)
        return new_result(build.reduce(graph(), "mean", value, axes, bool(keepdims)))
    total = sum(x, axis, np.result_type(dtype, np.float32), keepdims=keepdims, where=where)
    return (total / count_along(x, axis, where, keepdims)).astype(dtype)


@traced(np.var)
def var(
    a: ArrayLike,
    axis: AxesLike = None,
    dtype: DTypeLike = None,
    *,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
    correction: ArrayLike | None = None,
) -> Array:
    x, ddof = as_array(a), ddof if correction is None else correction
    require_native(dtype is None or x.dtype.kind != "c", "for complex numbers with dtype=")
    centred = x - mean(x, axis, dtype, keepdims=True, where=where)
    squares = np.square(abs(centred) if centred.dtype.kind == "c" else centred)
    if type(ddof) is int and ddof == 0:
        return mean(squares, axis, dtype, keepdims=keepdims, where=where)
    total = sum(squares, axis, dtype, keepdims=keepdims, where=where)
    freedom = np.maximum(as_array(count_along(x, axis, where, keepdims)) - ddof, 0)
    return (total / freedom).astype(total.dtype)


@traced(np.std)
def std(a: ArrayLike, axis: AxesLike = None, dtype: DTypeLike = None, **options: Any) -> Array:
    return np.sqrt(var(a, axis, dtype, **options))


def _find(function: str, a: ArrayLike, axis: AxesLike, keepdims: bool) -> Array:
    x = as_array(a)
    require_native(x.dtype.kind not in "cmM", f"for {x.dtype}")
    if axis is not None and x.ndim:
        return new_result(build.find_extreme(graph(), function, x.value, as_axis(axis), keepdims))
    position = build.find_extreme(graph(), function, flattened(x).value, 0, keep=False)
    return new_result(build.reshape(graph(), position, (1,) * x.ndim if keepdims else ()))


@traced(np.argmax)
def argmax(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return _find("maximum", a, axis, keepdims)


@traced(np.argmin)
def argmin(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return _find("minimum", a, axis, keepdims)


@traced(np.cumsum)
def cumsum(a: ArrayLike, axis: AxesLike = None, dtype: DTypeLike = None) -> Array:
    return accumulate(np.add, *along(np.atleast_1d(as_array(a)), axis), dtype)


@traced(np.cumprod)
def cumprod(a: ArrayLike, axis: AxesLike = None, dtype: DTypeLike = None) -> Array:
    return accumulate(np.multiply, *along(np.atleast_1d(as_array(a)), axis), dtype)


def _cumulative(
    ufunc: np.ufunc, a: ArrayLike, axis: AxesLike, dtype: DTypeLike, include_initial: bool
) -> Array:
    x = np.atleast_1d(as_array(a))
    graph().require(int(axis is not None or x.ndim == 1), "expected an axis")
    x, axis = along(x, axis)
    totals, widths = accumulate(ufunc, x, axis, dtype), [(0, 0)] * x.ndim
    widths[axis] = int(include_initial), 0
    return np.pad(totals, widths, constant_values=ufunc.identity)


@traced(np.cumulative_sum)
def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: AxesLike = None,
    dtype: DTypeLike = None,
    include_initial: bool = False,
) -> Array:
    return _cumulative(np.add, x, axis, dtype, include_initial)


@traced(np.cumulative_prod)
def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: AxesLike = None,
    dtype: DTypeLike = None,
    include_initial: bool = False,
) -> Array:
    return _cumulative(np.multiply, x, axis, dtype, include_initial)


@traced(np.trace)
def trace(
    a: ArrayLike,
    offset: IntLike = 0,
    axis1: IntLike = 0,
    axis2: IntLike = 1,
    dtype: DTypeLike = None,
) -> Array:
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@traced(np.linalg.trace)
def last_trace(x: ArrayLike, /, *, offset: IntLike = 0, dtype: DTypeLike = None) -> Array:
    return trace(x, offset, -2, -1, dtype)
