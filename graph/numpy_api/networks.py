"""The functions of neural networks that `tl.ops` has beyond NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import ops
from ..builders import build
from ..builders import softmax as softmaxes
from ..builders.terms import Term
from ..tracing.operands import as_tensor
from ..tracing.recorder import graph, refusal
from .dispatch import OWN_OPS, Array, new_result, own_op
from .ufunc_methods import reduced_axes
from .ufuncs import apply, as_floats, call_ufunc


@own_op
def erf(x: Any) -> Array:
    """The error function."""
    return new_result(apply("erf", as_floats(x)))


@own_op
def sigmoid(x: Any) -> Array:
    """`1 / (1 + exp(-x))`."""
    return new_result(apply("sigmoid", as_floats(x)))


OWN_OPS["expit"] = sigmoid


@own_op
def relu(x: Any) -> Array:
    """`maximum(x, 0)`."""
    return call_ufunc(np.maximum, x, 0)


@own_op
def gelu(x: Any, approximate: str = "none") -> Array:
    """The Gaussian error linear unit. `approximate` is "none" or "tanh"."""
    if approximate not in ("none", "tanh"):
        raise refusal(f'expected approximate="none" or "tanh", got {approximate!r}')
    value = as_floats(x)
    return new_result(
        build.gelu_tanh(graph(), value) if approximate == "tanh" else apply("gelu", value)
    )


@own_op
def softmax(x: Any, axis: Any = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    x = as_tensor(x)
    return new_result(graph().add(ops.Softmax(reduced_axes(x, axis)), as_floats(x)))


@own_op
def log_softmax(x: Any, axis: Any = -1) -> Array:
    """The logarithm of `softmax`, without underflow."""
    x = as_tensor(x)
    return new_result(
        softmaxes.log_softmax(Term(graph(), as_floats(x)), reduced_axes(x, axis)).value
    )


@own_op
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = -1, epsilon: float = 1e-5
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, along `axis`."""
    x = as_tensor(x)
    op = ops.LayerNorm(reduced_axes(x, axis), float(epsilon))
    result = new_result(graph().add(op, as_floats(x)))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias
