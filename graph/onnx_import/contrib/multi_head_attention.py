"""ONNX Runtime's attention for encoders, and for decoders whose heads each have their own keys."""

from __future__ import annotations

from ... import symbolic as sym
from ...builders.attention import attend, split_heads
from ...builders.terms import Term
from ..operators.checks import refuse_inputs, shaped_input
from ..operators.conversion import OperatorCall, converts
from .masks import score_bias


@converts("com.microsoft::MultiHeadAttention", as_stored=True)
def _multi_head_attention(call: OperatorCall) -> list[Term]:
    refuse_inputs(call, {8: "past_sequence_length", 9: "cache_indirection"})
    queries, keys, values = _projections(_unpacked(call))
    batch, heads, length, _ = queries.shape
    if call.attribute("unidirectional", 0):
        is_aligned = sym.either(sym.equal(length, 1), sym.equal(length, keys.shape[2]))
        call.graph.require(is_aligned, "unidirectional attention expects a new key for each query")
    if call.optional(6) or call.optional(7):
        past = call[6].shape[2] if call[6].rank == 4 else 0
        keys, values = (
            shaped_input(call, position, batch, heads, past, new.shape[3]).join(2, new)
            for position, new in ((6, keys), (7, values))
        )
    shape = batch, heads, length, keys.shape[2]
    bias = score_bias(call, shape, queries.widened().dtype, mask=4, bias=5)
    stages = attend(queries, keys, values, scale=call.attribute("scale", 0) or None, bias=bias)
    return [stages.joined, keys, values, stages.biased]


def _unpacked(call: OperatorCall) -> OperatorCall:
    """Returns the call with its queries, keys and values as separate inputs.

    Input 0 or 1 may pack those after it too, as [batch, length, heads, 3 or 2, depth].
    """
    first = 0 if call[0].rank == 5 else 1
    if call[first].rank != 5:
        return call
    (batch, length, _, _, depth), heads = call[first].shape, call.attribute("num_heads")
    packed = shaped_input(call, first, batch, length, heads, 3 - first, depth)
    parts = (packed.entry(3, n).reshape(batch, length, heads * depth) for n in range(3 - first))
    return call.with_inputs(*[call[0]][:first], *(x.value for x in parts), call.optional(3))


def _projections(call: OperatorCall) -> list[Term]:
    """Returns the queries, keys and values with their biases, as [batch, heads, length, depth]."""
    heads = call.attribute("num_heads")
    batch, _, _, depth = split_heads(call.term(0), heads).shape
    # Cross attention may get the keys and values that an earlier call gave, biases included.
    is_cached = call[1].rank == 4
    count, width = call[1].shape[-2], call[2].shape[-1]

    def by_head(number: int, x: Term) -> Term:
        """Adds a bias to `x` and then splits its heads.

        In that order the bias fuses with the matmul.
        """
        if call.optional(3):
            biases = shaped_input(call, 3, 2 * heads * depth + (heads if is_cached else 1) * width)
            bias = biases.narrow(0, number * heads * depth, x.shape[2])
            x = (x.widened() + bias.widened()).stored(x.dtype)
        return split_heads(x, heads).transpose(0, 2, 1, 3)

    if is_cached:
        keys = shaped_input(call, 1, batch, heads, count, depth)
        values = shaped_input(call, 2, batch, heads, count, width)
    else:
        keys = by_head(1, shaped_input(call, 1, batch, count, heads * depth))
        values = by_head(2, shaped_input(call, 2, batch, count, width))
    return [by_head(0, call.term(0)), keys, values]
