"""The group norms of diffusion models, which may have channels last and end in SiLU."""

from __future__ import annotations

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ..operators.checks import ranked_input, shaped_input
from ..operators.conversion import OperatorCall, converts
from .activations import biased


@converts("com.microsoft::GroupNorm")
def _group_norm(call: OperatorCall) -> Term:
    return _restored(call, _normalized(call, _channels_last(call, 0)))


@converts("com.microsoft::SkipGroupNorm")
def _skip_group_norm(call: OperatorCall) -> list[Term]:
    x, skip = _channels_last(call, 0), call.term(3)
    skip = (
        skip.reshape(skip.shape[0], 1, 1, skip.shape[1])
        if skip.rank == 2
        else _channels_last(call, 3)
    )
    require_broadcast_to(call.graph.require, skip.shape, x.shape)
    total = biased(call, (x + skip).reshape(*x.shape), 4)
    return [_restored(call, _normalized(call, total)), _restored(call, total)]


def _normalized(call: OperatorCall, x: Term) -> Term:
    (batch, height, width, channels), groups = x.shape, call.attribute("groups")
    message = "{} groups do not divide the channels"
    call.graph.require(sym.equal(channels % groups, 0), message, groups)
    grouped = x.reshape(batch, height * width, groups, channels // groups)
    normal = grouped.then(ops.LayerNorm((1, 3), call.attribute("epsilon", 1e-5))).reshape(*x.shape)
    result = normal * shaped_input(call, 1, channels) + shaped_input(call, 2, channels)
    return result * result.apply("sigmoid") if call.attribute("activation") else result


def _channels_last(call: OperatorCall, position: int) -> Term:
    x = ranked_input(call, position, 4)
    return x if call.attribute("channels_last", 1) else x.move_axis(1, -1)


def _restored(call: OperatorCall, x: Term) -> Term:
    return x if call.attribute("channels_last", 1) else x.move_axis(-1, 1)
