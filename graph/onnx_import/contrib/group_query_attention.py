"""ONNX Runtime's attention for decoders, which also keeps their key-value cache.

Each sequence of a batch has its own length, and its new tokens go behind its own past. The cache
grows to `total_sequence_length`, unless it is a buffer that is already as long. Rows behind a
sequence's end are unspecified, and keep what they held.
"""

from __future__ import annotations

import math

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.attention import attend, rotate, split_heads
from ...builders.terms import Term
from ...symbolic import Int
from ..operators.checks import refuse_inputs, shaped_input, within
from ..operators.conversion import OperatorCall, converts
from .masks import given_bias
from .rotary import angles_at

_REFUSED_INPUTS = {
    12: "k_scale",
    13: "v_scale",
    14: "q_norm_weight",
    15: "k_norm_weight",
    16: "query_seqlens",
}


@converts("com.microsoft::GroupQueryAttention", as_stored=True)
def _group_query_attention(call: OperatorCall) -> list[Term]:
    _refuse_unsupported(call)
    graph, (queries, keys, values) = call.graph, _projections(call)
    batch, length, shared, depth = keys.shape
    if call.optional(3) or call.optional(4):
        past = call[3].shape[2] if call[3].rank == 4 else 0
        caches = [shaped_input(call, position, batch, shared, past, depth) for position in (3, 4)]
    else:
        past, caches = 0, [keys.like(0).expand(batch, shared, 0, depth)] * 2
    total, grows = _total_and_growth(call, past, length)
    if grows != 0:
        room = keys.like(0).expand(batch, shared, grows * length, depth)
        caches = [cache.join(2, room) for cache in caches]

    # A sequence that is shorter than the new tokens is a first prompt with padding behind it.
    counts = within(call.term(5).reshape(batch, 1), total) + 1
    positions = (counts - length).apply("maximum", 0) + Term.positions(graph, length, 1, 2)
    if call.attribute("do_rotary", 0):
        queries, keys = _rotated(call, queries, keys, positions, sym.equal(length, total))
    rows = _rows(positions, shared, sym.select(grows, total, past))
    keys, values = _written(caches[0], rows, keys), _written(caches[1], rows, values)
    queries = queries.transpose(0, 2, 1, 3)
    cap, sinks = call.attribute("softcap", 0), _sinks(call, queries)
    read = [x.narrow(2, 0, total) for x in (keys, values)]
    if cap > 0 or sinks:
        # Unlike the attention kernel, products read the unused rows too, which may hold a NaN.
        is_used = Term.positions(graph, total, 2, 4) < counts.reshape(batch, 1, 1, 1)
        read = [is_used.choose(x.widened(), 0) for x in read]
    stages = attend(
        queries,
        *read,
        scale=call.attribute("scale", 0) or None,
        bias=_bias(call, queries, positions, counts, total),
        cap=cap,
        sinks=sinks,
    )
    return [stages.joined, keys, values]


def _refuse_unsupported(call: OperatorCall) -> None:
    call.choice("k_quant_type", "NONE")
    call.choice("v_quant_type", "NONE")
    refuse_inputs(call, _REFUSED_INPUTS)
    for name in "sliding_window_cache", "qk_output":
        if value := call.attribute(name, 0):
            raise call.unsupported(f"{name}={value}")


def _projections(call: OperatorCall) -> tuple[Term, Term, Term]:
    """Returns the queries, keys and values, as [batch, length, heads, depth]."""
    heads, shared = call.attribute("num_heads"), call.attribute("kv_num_heads")
    call.graph.require(int(min(heads, shared) > 0), "expected positive numbers of heads")
    if not (call.optional(1) or call.optional(2)):
        packed = split_heads(call.term(0), heads + 2 * shared)
        keys, values = (packed.narrow(2, start, shared) for start in (heads, heads + shared))
        return packed.narrow(2, 0, heads), keys, values
    queries = split_heads(call.term(0), heads)
    batch, length, _, depth = queries.shape
    keys, values = (
        shaped_input(call, position, batch, length, shared * depth).reshape(
            batch, length, shared, depth
        )
        for position in (1, 2)
    )
    return queries, keys, values


def _rotated(
    call: OperatorCall, queries: Term, keys: Term, positions: Term, is_first_prompt: Int
) -> list[Term]:
    if call.optional(9):
        given = shaped_input(call, 9, *positions.shape)
        # A first prompt counts on from the first element, in every sequence.
        counted = positions + given.narrow(0, 0, 1).narrow(1, 0, 1)
        positions = Term.number(call.graph, is_first_prompt, bool).choose(counted, given)
    angles = angles_at(call, 7, positions)
    is_interleaved = bool(call.attribute("rotary_interleaved", 0))
    return [
        rotate(x.widened(), *angles, heads_axis=2, is_interleaved=is_interleaved).stored(x.dtype)
        for x in (queries, keys)
    ]


def _total_and_growth(call: OperatorCall, past: Int, length: Int) -> tuple[Int, Int]:
    """Returns how many of the cache's rows are in use after this call, and whether it must grow."""
    graph, total = call.graph, call.size(6, "total_sequence_length")
    grows = sym.less(past, total)
    fits = sym.select(grows, sym.equal(total, past + length), sym.at_most(length, total))
    message = "expected a total_sequence_length of {} + {}, or from {} up to the cache's {}; got {}"
    graph.require(fits, message, past, length, length, past, total)
    # With a variant of its own, a buffer is only written to, which can be done in place.
    grows = grows if sym.is_data_dependent(grows) else graph.shapes.guard(grows)
    # Each layer's past has a symbol of its own. What follows from the total alone, they share.
    return sym.clamp(total, 0, sym.SIZE_LIMIT), grows


def _rows(positions: Term, heads: Int, size: Int) -> Term:
    """Returns the new tokens' rows in a flattened cache of `size`, as [batch, length, heads]."""
    batch, length = positions.shape
    firsts = Term.positions(positions.graph, batch * heads).reshape(batch, 1, heads) * size
    return firsts + positions.reshape(batch, length, 1)


def _written(cache: Term, rows: Term, new: Term) -> Term:
    table = cache.reshape(sym.product(cache.shape[:3]), cache.shape[3])
    return table.then(ops.Scatter(0), rows, new).reshape(*cache.shape)


def _bias(call: OperatorCall, queries: Term, positions: Term, counts: Term, total: Int) -> Term:
    """Returns what is added to the scores: the model's bias, or minus infinity for a hidden key."""
    graph, (batch, heads, length, _) = call.graph, queries.shape
    wide, window = queries.widened().dtype, call.attribute("local_window_size", -1)
    is_causal = call.attribute("causal", 1)
    message = f"expected a local_window_size of -1, or a positive one if causal, got {window}"
    graph.require(int(window == -1 or (window > 0 and is_causal)), message)
    last = positions.apply("minimum", counts - 1) if is_causal else counts - 1
    last, keys = last.reshape(batch, 1, last.shape[1], 1), Term.positions(graph, total)
    seen = (keys <= last) & (keys > last - window) if window > 0 else keys <= last
    bias = given_bias(call, 10, (batch, heads, length, total), wide)
    return seen.choose(bias or Term.number(graph, 0, wide), -math.inf)


def _sinks(call: OperatorCall, queries: Term) -> Term | None:
    heads = queries.shape[1]
    if call.optional(11):
        return shaped_input(call, 11, heads)
    is_smooth = call.attribute("smooth_softmax", 0) == 1
    return Term.number(call.graph, 0, np.float32).expand(heads) if is_smooth else None
