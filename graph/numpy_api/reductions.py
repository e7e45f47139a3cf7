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
from .dispatch import Array, as_array, new_result, traced
from .ufunc_methods import accumulate, reduce, reduced_axes
from .ufuncs import as_floats
from .views import along, diagonal, flattened


def count_along(x: Array, axis: Any, where: Any = True, keepdims: bool = False) -> Array:
    if where is not True:
        return sum(np.broadcast_to(as_array(where), x.value.shape), axis, keepdims=keepdims)
    return size_number(sym.product(x.value.shape[a] for a in reduced_axes(x, axis)))


@traced(np.sum)
def sum(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
    return reduce(np.add, a, axis, dtype, **options)


@traced(np.prod)
def prod(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
    return reduce(np.multiply, a, axis, dtype, **options)


@traced(np.max, np.amax)
def max(a: Any, axis: Any = None, **options: Any) -> Array:
    return reduce(np.maximum, a, axis, **options)


@traced(np.min, np.amin)
def min(a: Any, axis: Any = None, **options: Any) -> Array:
    return reduce(np.minimum, a, axis, **options)


@traced(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@traced(np.all)
def all(a: Any, axis: Any = None, **options: Any) -> Array:
    return reduce(np.logical_and, a, axis, bool, **options)


@traced(np.any)
def any(a: Any, axis: Any = None, **options: Any) -> Array:
    return reduce(np.logical_or, a, axis, bool, **options)


@traced(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum(as_array(a).astype(bool), axis, keepdims=keepdims)


@traced(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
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
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: Any = None,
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
def std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
    return np.sqrt(var(a, axis, dtype, **options))


def _find(function: str, a: Any, axis: Any, keepdims: bool) -> Array:
    x = as_array(a)
    require_native(x.dtype.kind not in "cmM", f"for {x.dtype}")
    if axis is not None and x.ndim:
        return new_result(build.find_extreme(graph(), function, x.value, as_axis(axis), keepdims))
    position = build.find_extreme(graph(), function, flattened(x).value, 0, keep=False)
    return new_result(build.reshape(graph(), position, (1,) * x.ndim if keepdims else ()))


@traced(np.argmax)
def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _find("maximum", a, axis, keepdims)


@traced(np.argmin)
def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _find("minimum", a, axis, keepdims)


@traced(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    return accumulate(np.add, *along(np.atleast_1d(as_array(a)), axis), dtype)


@traced(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    return accumulate(np.multiply, *along(np.atleast_1d(as_array(a)), axis), dtype)


def _cumulative(ufunc: np.ufunc, a: Any, axis: Any, dtype: Any, include_initial: bool) -> Array:
    x = np.atleast_1d(as_array(a))
    graph().require(int(axis is not None or x.ndim == 1), "expected an axis")
    x, axis = along(x, axis)
    totals, widths = accumulate(ufunc, x, axis, dtype), [(0, 0)] * x.ndim
    widths[axis] = int(include_initial), 0
    return np.pad(totals, widths, constant_values=ufunc.identity)


@traced(np.cumulative_sum)
def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _cumulative(np.add, x, axis, dtype, include_initial)


@traced(np.cumulative_prod)
def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _cumulative(np.multiply, x, axis, dtype, include_initial)


@traced(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Array:
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@traced(np.linalg.trace)
def last_trace(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Array:
    return trace(x, offset, -2, -1, dtype)
