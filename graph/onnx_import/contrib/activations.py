"""Activations: the GELU family, a biased softmax, and those that other operators name."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...builders.terms import Term
from ...shapes import require_broadcast_to, with_rank
from ..operators.checks import shaped_input
from ..operators.conversion import OperatorCall, converts
from .standard import standard

#: The standard operators that a node's `activation` may name, with their attributes in order.
_NAMED = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def activated(call: OperatorCall, x: Term) -> Term:
    """Applies the node's `activation` to `x`.

    Its parameters come as a list, or each with a prefix.
    """
    if not call.attribute("activation", ""):
        return x
    name, given = call.choice("activation", *_NAMED), call.node.attributes
    listed: Sequence[float] = given.get("activation_params", ())
    attributes = dict(zip(_NAMED[name], listed, strict=False))
    attributes |= {
        key: given[long] for key in _NAMED[name] if (long := f"activation_{key}") in given
    }
    return standard(call, name, x, **attributes)


def biased(call: OperatorCall, x: Term, position: int) -> Term:
    """Returns `x` plus the optional input at `position`, a vector along the last axis."""
    return x + shaped_input(call, position, x.shape[-1]) if call.optional(position) else x


def fast_gelu(x: Term) -> Term:
    return x.like(build.gelu_tanh(x.graph, x.value))


@converts("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def _gelu(call: OperatorCall) -> Term:
    return biased(call, call.term(0), 1).apply("gelu")


@converts("com.microsoft::FastGelu")
def _fast_gelu(call: OperatorCall) -> Term:
    return fast_gelu(biased(call, call.term(0), 1))


@converts("com.microsoft::QuickGelu")
def _quick_gelu(call: OperatorCall) -> Term:
    x = call.term(0)
    return x * (x * call.attribute("alpha", 1.702)).apply("sigmoid")


@converts("com.microsoft::BiasSplitGelu")
def _gated_gelu(call: OperatorCall) -> Term:
    x = biased(call, call.term(0), 1)
    width = x.shape[-1]
    call.graph.require(sym.equal(width % 2, 0), "expected an even last axis, got {}", width)
    half = width // 2
    return x.narrow(-1, 0, half) * x.narrow(-1, half, half).apply("gelu")


@converts("com.microsoft::BiasAdd")
def _bias_add(call: OperatorCall) -> Term:
    return biased(call, call.term(0), 1) + shaped_input(call, 2, *call[0].shape)


@converts("com.microsoft::BiasSoftmax")
def _bias_softmax(call: OperatorCall) -> Term:
    """Converts BiasSoftmax, whose bias broadcasts over the last or the first axes before `axis`."""
    x, bias, axis = call.term(0), call.term(1), call.axis(1)
    require_broadcast_to(call.graph.require, bias.shape, x.shape)
    sizes = with_rank(bias.shape, x.rank)
    if call.attribute("is_inner_broadcast"):
        runs = [range(split, axis) for split in range(axis + 1)]
    else:
        runs = [range(split) for split in range(axis + 1)]
    forms = ([1 if a in run else size for a, size in enumerate(x.shape)] for run in runs)
    fits = sym.either(*(sym.every(*map(sym.equal, sizes, form)) for form in forms))
    call.graph.require(fits, "the bias does not broadcast as is_inner_broadcast says")
    return (x + bias).reshape(*x.shape).then(ops.Softmax(tuple(range(axis, x.rank))))
