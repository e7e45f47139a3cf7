"""Self-attention with its projections, whose weights lie side by side in one matrix."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ... import symbolic as sym
from ...builders.attention import attend, rotate, split_heads
from ...builders.terms import Term
from ...symbolic import Int
from ..operators.checks import shaped_input
from ..operators.conversion import OperatorCall, converts
from .masks import score_bias
from .operands import byte_input, scalar_input
from .quantized_products import integer_product, per_column
from .standard import standard

# The rotary embedding is GPT-NeoX's, whose longest wave has about this many radians.
_ROTARY_BASE = 10000.0

#: Multiplies the input by some columns of the weights, given the first and their count.
_Product = Callable[[Int, Int], Term]


@converts("com.microsoft::Attention")
def _attention(call: OperatorCall) -> list[Term]:
    def product(first: Int, count: Int) -> Term:
        return standard(call, "MatMul", call.term(0), call.term(1).narrow(1, first, count))

    return _attend(call, _projections(call, product), mask=3, past=4, bias=5)


@converts("com.microsoft::QAttention")
def _quantized_attention(call: OperatorCall) -> list[Term]:
    x, weights = byte_input(call, 0), byte_input(call, 1)
    x_zero = scalar_input(call, 6, x.dtype) if call.optional(6) else None

    def product(first: Int, count: Int) -> Term:
        def own(position: int) -> Term:
            numbers = per_column(call, position, weights.shape[1])
            if numbers.value.size == 1:
                return numbers.reshape()
            return numbers.expand(weights.shape[1]).narrow(0, first, count)

        columns, zero = weights.narrow(1, first, count), own(7) if call.optional(7) else None
        total = integer_product(call, x, columns, x_zero, zero)
        return total.cast(np.float32) * (scalar_input(call, 3, np.float32) * own(4))

    return _attend(call, _projections(call, product), mask=5, past=8, bias=None)


def _projections(call: OperatorCall, product: _Product) -> list[Term]:
    """Returns the queries, keys and values, as [batch, length, heads, depth]."""
    graph = call.graph
    graph.require(int(call[1].rank == 2), "expected a matrix as input 1")
    columns = call[1].shape[1]
    widths = call.attribute("qkv_hidden_sizes", None) or [columns // 3] * 3
    is_valid = sym.every(int(len(widths) == 3), *(sym.less(0, width) for width in widths))
    graph.require(is_valid, "expected positive sizes for the queries, the keys and the values")
    fits = sym.every(sym.equal(sum(widths), columns), sym.equal(widths[0], widths[1]))
    graph.require(fits, "cannot split {} columns into {}, {} and {}", columns, *widths)
    parts = []
    for number, width in enumerate(widths):
        first = sum(widths[:number])
        x = product(first, width)
        if call.optional(2):
            x = x + shaped_input(call, 2, columns).narrow(0, first, width)
        parts.append(split_heads(x, call.attribute("num_heads")))
    return parts


def _attend(
    call: OperatorCall, projections: list[Term], *, mask: int, past: int, bias: int | None
) -> list[Term]:
    """Adds the attention and its present state. `mask`, `past` and `bias` are input positions."""
    if call.attribute("past_present_share_buffer", 0):
        raise call.unsupported("past_present_share_buffer=1")
    queries, keys, values = (x.transpose(0, 2, 1, 3) for x in projections)
    batch, heads, length, depth = queries.shape
    before = call[past].shape[-2] if call.optional(past) else 0
    if call.attribute("do_rotary", 0):
        queries, keys = (_rotated(call, x, before) for x in (queries, keys))
    present = []
    if call.optional(past) or any(call.node.outputs[1:]):
        message = "past and present expect values as deep as the keys"
        call.graph.require(sym.equal(values.shape[3], depth), message)
        new_keys, new_values = (x.reshape(1, *queries.shape) for x in (keys, values))
        both = new_keys.join(0, new_values)
        if call.optional(past):
            both = shaped_input(call, past, 2, batch, heads, before, depth).join(3, both)
            keys, values = both.entry(0, 0), both.entry(0, 1)
        present = [both]
    shape = batch, heads, length, before + length
    added = score_bias(call, shape, queries.dtype, mask=mask, bias=bias)
    stages = attend(queries, keys, values, scale=call.attribute("scale", 0) or None, bias=added)
    return [stages.joined, *present]


def _rotated(call: OperatorCall, x: Term, first_position: Int) -> Term:
    graph, (_, _, length, depth) = call.graph, x.shape
    half = (call.attribute("rotary_embedding_dim", 0) or depth) // 2
    graph.require(sym.less(0, half), "expected a rotary dimension of at least 2")
    exponents = Term.positions(graph, half, 2, 3).cast(x.dtype) / half
    positions = (Term.positions(graph, length, 1, 3) + first_position).cast(x.dtype)
    angles = positions / x.like(_ROTARY_BASE).apply("power", exponents)
    return rotate(x, angles.apply("cos"), angles.apply("sin"), heads_axis=1, is_interleaved=False)
