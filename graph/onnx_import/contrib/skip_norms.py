"""ONNX Runtime's layer norms of a sum, which join a transformer's residual stream."""

from __future__ import annotations

import numpy as np

from ... import ops
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ..operators.checks import shaped_input
from ..operators.conversion import OperatorCall, converts
from ..operators.normalization import inverse_rms, statistics


@converts("com.microsoft::SkipLayerNormalization", as_stored=True)
def _skip_layer_norm(call: OperatorCall) -> list[Term]:
    total = _total(call, bias_position=4)
    axes = (total.rank - 1,)
    result = total.then(ops.LayerNorm(axes, _epsilon(call))) * _vector(call, 2)
    result = result + _vector(call, 3) if call.optional(3) else result
    return _outputs(call, result, *statistics(total, axes, _epsilon(call)), total)


@converts("com.microsoft::SkipSimplifiedLayerNormalization", as_stored=True)
def _skip_rms_norm(call: OperatorCall) -> list[Term]:
    total = _total(call, bias_position=3)
    factor = inverse_rms(total, (total.rank - 1,), _epsilon(call))
    mean = factor.like(0).expand(*factor.shape)
    return _outputs(call, total * factor * _vector(call, 2), mean, factor, total)


def _epsilon(call: OperatorCall) -> float:
    return call.attribute("epsilon", 1e-12)


def _vector(call: OperatorCall, position: int) -> Term:
    return shaped_input(call, position, call[0].shape[-1]).widened()


def _total(call: OperatorCall, bias_position: int) -> Term:
    x, skip = call.term(0), call.term(1)
    call.graph.require(int(x.rank in (2, 3)), "expected 2 or 3 axes, got {}", x.rank)
    require_broadcast_to(call.graph.require, skip.shape, x.shape)
    total = x.widened() + skip.widened().expand(*x.shape)
    return total + _vector(call, bias_position) if call.optional(bias_position) else total


def _outputs(call: OperatorCall, result: Term, mean: Term, factor: Term, total: Term) -> list[Term]:
    dtype = call[0].dtype
    return [
        result.stored(dtype),
        mean.cast(np.float32),
        factor.cast(np.float32),
        total.stored(dtype),
    ]
