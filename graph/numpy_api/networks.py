"""The functions of neural networks that `tl.ops` has beyond NumPy."""

from __future__ import annotations

import numpy as np

from .. import ops
from ..builders import build
from ..builders import softmax as softmaxes
from ..builders.terms import Term
from ..tracing.operands import as_tensor
from ..tracing.recorder import graph, refusal
from .arguments import ArrayLike, AxesLike
from .dispatch import OWN_OPS, Array, new_result, own_op
from .ufunc_methods import reduced_axes
from .ufuncs import apply, as_floats, call_ufunc


@own_op
def erf(x: ArrayLike) -> Array:
    """Computes the error function of each element.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.

    Returns
    -------
    ndarray
        An array of the shape of `x`.

    Examples
    --------
    >>> tl.ops.erf(np.array([0.0, 1.0])).round(4)
    array([0.    , 0.8427])
    """
    return new_result(apply("erf", as_floats(x)))


@own_op
def sigmoid(x: ArrayLike) -> Array:
    """Computes the logistic function, `1 / (1 + exp(-x))`, of each element.

    `tl.ops.sigmoid` and `tl.ops.expit` are the same function.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.

    Returns
    -------
    ndarray
        An array of the shape of `x`.

    Examples
    --------
    >>> tl.ops.sigmoid(np.array([0.0, 2.0])).round(4)
    array([0.5   , 0.8808])
    """
    return new_result(apply("sigmoid", as_floats(x)))


OWN_OPS["expit"] = sigmoid


@own_op
def relu(x: ArrayLike) -> Array:
    """Computes the rectified linear unit, `maximum(x, 0)`, of each element.

    Parameters
    ----------
    x : array_like
        The input. A NaN stays NaN.

    Returns
    -------
    ndarray
        An array of the shape of `x`.

    Examples
    --------
    >>> tl.ops.relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    return call_ufunc(np.maximum, x, 0)


@own_op
def gelu(x: ArrayLike, approximate: str = "none") -> Array:
    """Computes the Gaussian error linear unit, `x * (1 + erf(x / sqrt(2))) / 2`, of each element.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.
    approximate : {"none", "tanh"}, default "none"
        With "tanh", the approximation by the hyperbolic tangent is used.

    Returns
    -------
    ndarray
        An array of the shape of `x`.

    Examples
    --------
    >>> tl.ops.gelu(np.array([-1.0, 1.0])).round(4)
    array([-0.1587,  0.8413])
    """
    if approximate not in ("none", "tanh"):
        raise refusal(f'expected approximate="none" or "tanh", got {approximate!r}')
    value = as_floats(x)
    return new_result(
        build.gelu_tanh(graph(), value) if approximate == "tanh" else apply("gelu", value)
    )


@own_op
def softmax(x: ArrayLike, axis: AxesLike = -1) -> Array:
    """Computes `exp(x) / sum(exp(x))` along an axis, without overflow.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.
    axis : int, tuple of ints or None, default -1
        The axes to normalise over. None means all.

    Returns
    -------
    ndarray
        Probabilities in the shape of `x`, which sum to 1 along `axis`.

    Examples
    --------
    >>> tl.ops.softmax(np.array([1000.0, 1000.0]))
    array([0.5, 0.5])
    """
    x = as_tensor(x)
    return new_result(graph().add(ops.Softmax(reduced_axes(x, axis)), as_floats(x)))


@own_op
def log_softmax(x: ArrayLike, axis: AxesLike = -1) -> Array:
    """Computes the logarithm of `softmax` along an axis, without overflow or underflow.

    As in ONNX's LogSoftmax, a row gives only NaN if it has a NaN or +inf, or is all -inf.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.
    axis : int, tuple of ints or None, default -1
        The axes to normalise over. None means all.

    Returns
    -------
    ndarray
        Log-probabilities in the shape of `x`.

    Examples
    --------
    >>> tl.ops.log_softmax(np.array([0.0, -1000.0]))
    array([    0., -1000.])
    """
    x = as_tensor(x)
    return new_result(
        softmaxes.log_softmax(Term(graph(), as_floats(x)), reduced_axes(x, axis)).value
    )


@own_op
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    epsilon: float = 1e-5,
) -> Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * weight + bias` along an axis.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.
    weight, bias : array_like, optional
        A scale and a shift, which broadcast against `x`.
    axis : int, tuple of ints or None, default -1
        The axes to normalise over. None means all.
    epsilon : float, default 1e-5
        What is added to the variance, to avoid a division by zero.

    Returns
    -------
    ndarray
        The normalised array.

    Examples
    --------
    >>> tl.ops.layer_norm(np.array([1.0, 3.0]), bias=10.0).round(3)
    array([ 9., 11.])
    """
    x = as_tensor(x)
    op = ops.LayerNorm(reduced_axes(x, axis), float(epsilon))
    result = new_result(graph().add(op, as_floats(x)))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias
