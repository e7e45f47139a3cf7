"""ONNX's attention and rotary embedding, in the form that the rewriter fuses into one kernel."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...shapes import require_broadcast_to, with_rank
from ...symbolic import Int
from .conversion import OperatorCall, converts


@converts("Attention", as_stored=True)
def _attention(call: OperatorCall) -> list[Term]:
    queries = _by_head(call, 0, "q_num_heads")
    keys, values = (_by_head(call, position, "kv_num_heads") for position in (1, 2))
    past: Int = 0
    if call.optional(4) or call.optional(5):
        past = call[4].shape[2]
        keys, values = call.term(4).join(2, keys), call.term(5).join(2, values)
    (batch, heads, length, depth), (_, shared, total, _) = queries.shape, keys.shape
    group, wide = sym.exact_divide(heads, shared), queries.widened().dtype
    message = "{} heads of keys do not divide {} of queries"
    call.graph.require(sym.equal(group * shared, heads), message, shared, heads)

    def grouped(x: Term) -> Term:
        """Heads that share their keys get an axis, along which those are broadcast."""
        outer, count, *matrix = with_rank(x.shape, 4)
        if count == 1:
            return x.reshape(outer, 1, 1, *matrix)
        return x.expand(outer, heads, *matrix).reshape(outer, shared, group, *matrix)

    def common(x: Term) -> Term:
        return x.widened().cast(wide).reshape(*x.shape[:2], 1, *x.shape[2:])

    scale = call.attribute("scale", None)
    factor = 1 / Term.number(call.graph, depth, wide).apply("sqrt") if scale is None else scale
    capped = scores = grouped(queries.widened()) @ common(keys).move_axis(-1, -2) * factor
    if (cap := call.attribute("softcap", 0)) > 0:
        capped = (scores / cap).apply("tanh") * cap
    bias, may_hide_all = _bias(call, (batch, heads, length, total), past, wide)
    biased = capped + grouped(bias) if bias else capped
    precise = (
        biased.cast(np.float64) if call.dtype("softmax_precision", wide).itemsize > 4 else biased
    )
    weights = precise.then(ops.Softmax((4,))).cast(wide)
    result = weights @ common(values)
    if bias and may_hide_all:
        is_blind = grouped(bias.reduce("maximum", [-1])).apply("equal", -math.inf)
        weights, result = is_blind.choose(0, weights), is_blind.choose(0, result)
    shown = (scores, capped, biased, weights)[call.attribute("qk_matmul_output_mode", 0)]
    result = result.stored(queries.dtype).reshape(batch, heads, length, values.shape[3])
    shown = shown.cast(queries.dtype).reshape(batch, heads, length, total)
    return [_like_input(call, result), keys, values, shown]


def _bias(
    call: OperatorCall, shape: sym.Shape, past: Int, dtype: np.dtype
) -> tuple[Term | None, bool]:
    """What is added to scores of `shape`, and whether that may hide every key from a query."""
    graph, (batch, _, length, total) = call.graph, shape
    queries, keys = Term.positions(graph, length, 0, 2), Term.positions(graph, total, 1, 2)
    mask, counts = call.optional_term(3), call.optional_term(6)
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    visible = []
    if counts:
        counts = counts.reshape(batch, 1, 1, 1)
        visible.append(keys < counts)
    here = queries + (counts - length if counts else past)
    if call.attribute("is_causal", 0):
        visible.append(keys <= here)
    if left >= 0:
        visible.append(keys >= here - left)
    if right >= 0:
        visible.append(keys <= here + right)
    bias = None
    if mask:
        is_additive = mask.dtype != bool
        mask = mask.cast(dtype) if is_additive else mask
        # Since opset 24 a mask may stop short, which hides the keys beyond it.
        if call.opset >= 24:
            mask = mask.pad(-1, 0, total - mask.shape[-1], -math.inf if is_additive else False)
        require_broadcast_to(graph.require, mask.shape, shape)
        if is_additive:
            bias = mask
        else:
            visible.append(mask)
    if visible:
        seen = functools.reduce(operator.and_, visible)
        bias = seen.choose(bias or Term.number(graph, 0, dtype), -math.inf)
    return bias, bool(mask or counts or left >= 0)


@converts("RotaryEmbedding")
def _rotary_embedding(call: OperatorCall) -> Term:
    x, cosines, sines = call.term(0), call.term(1), call.term(2)
    x = _split_heads(call, x, "num_heads") if x.rank == 3 else x
    if positions := call.optional_term(3):
        cosines, sines = cosines.take(positions, 0), sines.take(positions, 0)
    depth = x.shape[3]
    half = (call.attribute("rotary_embedding_dim", 0) or depth) // 2
    fits = sym.every(sym.at_most(2 * half, depth), sym.equal(cosines.shape[-1], half))
    call.graph.require(fits, "expected {} angles for heads of size {}", half, depth)

    # The two elements of each pair lie along an axis, so that one loop turns both.
    is_interleaved = call.attribute("interleaved", 0)
    pairs, angles = ((half, 2), (half, 1)) if is_interleaved else ((2, half), (1, half))
    batch, length = cosines.shape[:2]
    rows = (batch, length, 1) if call[0].rank == 3 else (batch, 1, length)
    cosines, sines = cosines.reshape(*rows, *angles), sines.reshape(*rows, *angles)
    axis, turning = (
        4 if is_interleaved else 3,
        x.narrow(3, 0, 2 * half).reshape(*x.shape[:3], *pairs),
    )
    signs = Term.positions(call.graph, 2, axis, 5).cast(x.dtype) * 2 - 1
    turned = turning * cosines + turning.narrow(axis, 1, 2, -1) * (sines * signs)
    result = turned.reshape(*x.shape[:3], 2 * half)
    if depth != 2 * half:
        result = result.join(3, x.narrow(3, 2 * half, depth - 2 * half))
    return result.reshape(*call[0].shape)


def _split_heads(call: OperatorCall, x: Term, attribute: str) -> Term:
    heads = call.attribute(attribute)
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def _by_head(call: OperatorCall, position: int, attribute: str) -> Term:
    """An input as [batch, heads, length, depth]."""
    x = call.term(position)
    return _split_heads(call, x, attribute).transpose(0, 2, 1, 3) if x.rank == 3 else x


def _like_input(call: OperatorCall, x: Term) -> Term:
    batch, heads, length, depth = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * depth) if call[0].rank == 3 else x
