"""ONNX's normalisations."""

from __future__ import annotations

import functools
import operator

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from .conversion import OperatorCall, converts


def _epsilon(call: OperatorCall) -> float:
    return call.attribute("epsilon", 1e-5)


def _stashed(call: OperatorCall) -> Term:
    """Returns the input, cast to `stash_type` if that is wider."""
    x, stash = call.term(0).widened(), call.dtype("stash_type", np.float32)
    return x.cast(stash) if stash.itemsize > x.dtype.itemsize else x


def _per_channel(call: OperatorCall, position: int, x: Term) -> Term:
    return call.term(position).cast(x.dtype).reshape(x.shape[1], *[1] * (x.rank - 2))


def _moments(x: Term, axes: tuple[int, ...]) -> tuple[Term, Term]:
    mean = x.reduce("mean", axes)
    centred = x - mean
    return mean, (centred * centred).reduce("mean", axes)


def statistics(x: Term, axes: tuple[int, ...], epsilon: float) -> tuple[Term, Term]:
    """Returns the mean, and the inverse of the standard deviation."""
    mean, variance = _moments(x, axes)
    return mean, 1 / (variance + epsilon).apply("sqrt")


def inverse_rms(x: Term, axes: tuple[int, ...], epsilon: float) -> Term:
    return 1 / ((x * x).reduce("mean", axes) + epsilon).apply("sqrt")


@converts("LayerNormalization", as_stored=True)
def _layer_norm(call: OperatorCall) -> list[Term]:
    x, stash = _stashed(call), call.dtype("stash_type", np.float32)
    axes = tuple(range(call.axis(-1), x.rank))
    result = x.then(ops.LayerNorm(axes, _epsilon(call))) * call.term(1).cast(x.dtype)
    if bias := call.optional_term(2):
        result = result + bias.cast(x.dtype)
    mean, inverse_deviation = statistics(x, axes, _epsilon(call))
    return [result.stored(call[0].dtype), mean.cast(stash), inverse_deviation.cast(stash)]


# The second is ONNX Runtime's, in the default domain. It has the factor as a second output.
@converts("RMSNormalization", "SimplifiedLayerNormalization", as_stored=True)
def _rms_norm(call: OperatorCall) -> list[Term]:
    x, scale = _stashed(call), call.term(1)
    factor = inverse_rms(x, tuple(range(call.axis(-1), x.rank)), _epsilon(call))
    result = (x * factor * scale.cast(x.dtype)).stored(scale.dtype)
    return [result, factor.cast(call.dtype("stash_type", np.float32))]


@converts("InstanceNormalization")
def _instance_norm(call: OperatorCall) -> Term:
    x = call.term(0)
    call.graph.require(int(x.rank >= 3), "expected 3 axes or more")
    normal = x.then(ops.LayerNorm(tuple(range(2, x.rank)), _epsilon(call)))
    return normal * _per_channel(call, 1, x) + _per_channel(call, 2, x)


@converts("GroupNormalization")
def _group_norm(call: OperatorCall) -> Term:
    x, groups = _stashed(call), call.attribute("num_groups")
    batch, channels, *space = x.shape
    call.graph.require(
        sym.equal(channels % groups, 0), "{} groups do not divide the channels", groups
    )
    grouped = x.reshape(batch, groups, channels // groups, sym.product(space))
    # At first the scale and the bias were per group, and not per channel.
    share = channels // groups if call.opset >= 21 else 1
    scale, bias = (call.term(i).cast(x.dtype).reshape(groups, share, 1) for i in (1, 2))
    result = grouped.then(ops.LayerNorm((2, 3), _epsilon(call))) * scale + bias
    return result.cast(call[0].dtype).reshape(*x.shape)


@converts("BatchNormalization", as_stored=True)
def _batch_norm(call: OperatorCall) -> list[Term]:
    x = call.term(0).widened()
    x = x.reshape(*x.shape, 1) if x.rank == 1 else x
    is_spatial = call.attribute("spatial", 1)
    scale, bias, mean, variance = (
        _per_channel(call, i, x) if is_spatial else call.term(i).cast(x.dtype).reshape(*x.shape[1:])
        for i in range(1, 5)
    )
    updates = []
    if call.attribute("training_mode", 0) if call.opset >= 14 else any(call.node.outputs[1:]):
        kept, momentum = (mean, variance), call.attribute("momentum", 0.9)
        mean, variance = now = _moments(x, (0, *range(2, x.rank)) if is_spatial else (0,))
        running = (a * momentum + b * (1 - momentum) for a, b in zip(kept, now, strict=True))
        updates = [s.cast(call[3].dtype).reshape(*call[3].shape) for s in (*running, *now)]
    result = (x - mean) * (scale / (variance + _epsilon(call)).apply("sqrt")) + bias
    return [result.stored(call[0].dtype).reshape(*call[0].shape), *updates]


@converts("LpNormalization")
def _lp_norm(call: OperatorCall) -> Term:
    x, axes, order = call.term(0), [call.axis(-1)], call.attribute("p", 2)
    if order not in (1, 2):
        raise call.unsupported(f"p={order}; expected 1 or 2")
    norm = abs(x).reduce("add", axes) if order == 1 else (x * x).reduce("add", axes).apply("sqrt")
    return norm.apply("equal", 0).choose(0, x / norm)


@converts("LRN")
def _local_response_norm(call: OperatorCall) -> Term:
    x, size = call.term(0), call.attribute("size")
    squares = (x * x).pad(1, (size - 1) // 2, size // 2)
    total = functools.reduce(operator.add, (squares.narrow(1, i, x.shape[1]) for i in range(size)))
    base = total * (call.attribute("alpha", 1e-4) / size) + call.attribute("bias", 1.0)
    if (exponent := call.attribute("beta", 0.75)) != 0.75:
        return x / base.apply("power", exponent)
    # Nearly every model has this power, and roots are vector instructions.
    root = base.apply("sqrt")
    return x / (root * root.apply("sqrt"))
