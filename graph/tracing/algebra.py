"""Traced reductions, products and normalisations."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from .arrays import expand_dims, moveaxis, ravel
from .recorder import graph, refusal
from .tensor import Tensor, as_axes, as_axis, as_tensor, size_number, traced
from .ufuncs import UFUNCS, as_floats, converted, promoted


def _axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    # NumPy lets a scalar be reduced along its first or last axis.
    axes = None if x.ndim == 0 and type(axis) is int and axis in (0, -1) else as_axes(axis)
    return tuple(range(x.ndim) if axes is None else sorted(graph().axes(axes, x.ndim)))


def _reduce(function: str, x: Tensor, axis: Any, dtype: Any, keepdims: bool) -> Tensor:
    value = converted(x, dtype)
    return Tensor.of(build.reduce(graph(), function, value, _axes(x, axis), bool(keepdims)))


def _accumulate(function: str, a: Any, axis: Any, dtype: Any, keepdims: bool) -> Tensor:
    x = as_tensor(a)
    return _reduce(function, x, axis, np.empty(0, x.dtype).sum(dtype=dtype).dtype, keepdims)


def _extreme(function: str, a: Any, axis: Any, keepdims: bool) -> Tensor:
    x = as_tensor(a)
    for reduced in _axes(x, axis):
        graph().require(sym.less(0, x.value.shape[reduced]), "axis {} is empty", reduced)
    return _reduce(function, x, axis, x.dtype, keepdims)


def _find(function: str, a: Any, axis: Any, keepdims: bool) -> Tensor:
    x = as_tensor(a)
    if axis is not None:
        return Tensor.of(build.find_extreme(graph(), function, x.value, as_axis(axis), keepdims))
    position = build.find_extreme(graph(), function, ravel(x).value, 0, keep=False)
    return Tensor.of(build.reshape(graph(), position, (1,) * x.ndim if keepdims else ()))


@traced()
def sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.sum`."""
    return _accumulate("add", a, axis, dtype, keepdims)


@traced()
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.prod`."""
    return _accumulate("multiply", a, axis, dtype, keepdims)


@traced()
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.mean`."""
    x = Tensor.of(as_floats(a))
    return _reduce("mean", x, axis, x.dtype if dtype is None else dtype, keepdims)


@traced()
def var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
    """`numpy.var`."""
    x = as_tensor(a)
    squares = UFUNCS["square"](UFUNCS["subtract"](x, mean(x, axis, keepdims=True)))
    if isinstance(ddof, int) and ddof == 0:
        return mean(squares, axis, keepdims=keepdims)
    count = size_number(sym.product(x.value.shape[reduced] for reduced in _axes(x, axis)))
    freedom = UFUNCS["maximum"](count - ddof, 0).astype(squares.dtype)
    return UFUNCS["divide"](sum(squares, axis, keepdims=keepdims), freedom)


@traced()
def std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
    """`numpy.std`."""
    return UFUNCS["sqrt"](var(a, axis, ddof=ddof, keepdims=keepdims))


@traced("amax")
def max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.max`."""
    return _extreme("maximum", a, axis, keepdims)


@traced("amin")
def min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.min`."""
    return _extreme("minimum", a, axis, keepdims)


@traced()
def all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.all`."""
    return _reduce("minimum", as_tensor(a), axis, bool, keepdims)


@traced()
def any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.any`."""
    return _reduce("maximum", as_tensor(a), axis, bool, keepdims)


@traced()
def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.argmax`."""
    return _find("maximum", a, axis, keepdims)


@traced()
def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`numpy.argmin`."""
    return _find("minimum", a, axis, keepdims)


@traced()
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`numpy.linalg.norm`: the Euclidean norm, and for vectors also orders 1 and infinity."""
    x = Tensor.of(as_floats(x))
    is_vector = len(_axes(x, axis)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        return UFUNCS["sqrt"](sum(UFUNCS["square"](x), axis, keepdims=keepdims))
    if not is_vector or ord not in (1, np.inf):
        raise refusal(
            f"traced norm has no order {ord!r} for {'vectors' if is_vector else 'matrices'}"
        )
    return (sum if ord == 1 else max)(UFUNCS["absolute"](x), axis, keepdims=keepdims)


@traced()
def matmul(x1: Any, x2: Any) -> Tensor:
    """`numpy.matmul`."""
    return Tensor.of(build.matmul(graph(), *promoted(x1, x2)))


@traced()
def dot(a: Any, b: Any) -> Tensor:
    """`numpy.dot`."""
    x, y = as_tensor(a), as_tensor(b)
    if not x.ndim or not y.ndim:
        return UFUNCS["multiply"](x, y)
    if y.ndim <= 2:
        return matmul(x, y)
    y = moveaxis(y, -2, 0)
    columns = y.value.shape[1:]
    flat = Tensor.of(build.reshape(graph(), y.value, (y.value.shape[0], sym.product(columns))))
    return Tensor.of(build.reshape(graph(), matmul(x, flat).value, x.value.shape[:-1] + columns))


@traced()
def outer(a: Any, b: Any) -> Tensor:
    """`numpy.outer`."""
    return UFUNCS["multiply"](expand_dims(ravel(a), 1), ravel(b))


@traced()
def softmax(x: Any, axis: Any = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    x = as_tensor(x)
    return Tensor.of(graph().add(ops.Softmax(_axes(x, axis)), as_floats(x)))


@traced()
def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    x = as_tensor(x)
    return Tensor.of(build.log_softmax(graph(), as_floats(x), _axes(x, axis)))


@traced()
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = -1, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, along `axis`."""
    x = as_tensor(x)
    result = Tensor.of(graph().add(ops.LayerNorm(_axes(x, axis), float(epsilon)), as_floats(x)))
    for function, operand in ("multiply", weight), ("add", bias):
        if operand is not None:
            result = UFUNCS[function](result, operand)
    return result
