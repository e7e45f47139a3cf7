"""ONNX's attention and rotary embedding, in the form that the rewriter fuses into one kernel."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.heads import grouped_heads
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ...symbolic import Int
from .conversion import OperatorCall, converts


class Stages(NamedTuple):
    """The scores after each step, and the result, each as [batch, heads, queries, any]."""

    scaled: Term
    capped: Term
    biased: Term
    weights: Term
    result: Term
    #: The result as [batch, queries, heads * depth].
    joined: Term


def attend(
    queries: Term,
    keys: Term,
    values: Term,
    *,
    scale: float | None,
    bias: Term | None,
    cap: float = 0,
    sinks: Term | None = None,
    may_hide_all: bool = False,
    in_float64: bool = False,
) -> Stages:
    """The operands are [batch, heads, length, depth], and the stages have the queries' dtype.

    `sinks` has a score for each head, which takes a share of the softmax and has no value. If the
    bias `may_hide_all` keys from a query, its result is then 0. `in_float64` is for the softmax.
    """
    graph = queries.graph
    (batch, heads, length, depth), (_, shared, total, _) = queries.shape, keys.shape
    group, wide = sym.exact_divide(heads, shared), queries.widened().dtype
    message = "{} heads of keys do not divide {} of queries"
    graph.require(sym.equal(group * shared, heads), message, shared, heads)

    def grouped(x: Term) -> Term:
        """Heads that share their keys get an axis, along which those are broadcast."""
        return grouped_heads(x, 4, heads, shared, group)

    def common(x: Term) -> Term:
        return x.widened().cast(wide).reshape(*x.shape[:2], 1, *x.shape[2:])

    factor = 1 / Term.number(graph, depth, wide).apply("sqrt") if scale is None else scale
    scaled = grouped(queries.widened()) @ common(keys).move_axis(-1, -2) * factor
    capped = (scaled / cap).apply("tanh") * cap if cap > 0 else scaled
    biased = capped + grouped(bias) if bias else capped
    scores = biased
    if sinks:
        column = grouped(sinks.cast(wide).reshape(heads, 1, 1))
        scores = scores.join(4, column.expand(*scores.shape[:4], 1))
    weights = scores.cast(np.float64 if in_float64 else wide).then(ops.Softmax((4,))).cast(wide)
    weights = weights.narrow(4, 0, total) if sinks else weights
    result = weights @ common(values)
    if bias and may_hide_all:
        is_blind = grouped(bias.reduce("maximum", [-1])).apply("equal", -math.inf)
        weights, result = is_blind.choose(0, weights), is_blind.choose(0, result)
    shown = (
        x.cast(queries.dtype).reshape(batch, heads, length, total)
        for x in (scaled, capped, biased, weights)
    )
    result, width = result.stored(queries.dtype), values.shape[3]
    joined = result.transpose(0, 3, 1, 2, 4).reshape(batch, length, heads * width)
    return Stages._make((*shown, result.reshape(batch, heads, length, width), joined))


def rotate(x: Term, cosines: Term, sines: Term, *, heads_axis: int, is_interleaved: bool) -> Term:
    """Turns the first pairs of each head by angles that are [batch, length, pairs].

    `x` has 4 axes: the batch, then the heads and the length in either order, and the depth.
    """
    depth, (batch, length, half) = x.shape[3], cosines.shape
    fits = sym.at_most(2 * half, depth)
    x.graph.require(fits, "{} angles are too many for heads of size {}", half, depth)
    # The two elements of each pair lie along an axis, so that one loop turns both.
    pairs, angles = ((half, 2), (half, 1)) if is_interleaved else ((2, half), (1, half))
    rows = (batch, length, 1) if heads_axis == 2 else (batch, 1, length)
    cosines, sines = cosines.reshape(*rows, *angles), sines.reshape(*rows, *angles)
    axis = 4 if is_interleaved else 3
    turning = x.narrow(3, 0, 2 * half).reshape(*x.shape[:3], *pairs)
    signs = Term.positions(x.graph, 2, axis, 5).cast(x.dtype) * 2 - 1
    turned = turning * cosines + turning.narrow(axis, 1, 2, -1) * (sines * signs)
    result = turned.reshape(*x.shape[:3], 2 * half)
    return result if depth == 2 * half else result.join(3, x.narrow(3, 2 * half, depth - 2 * half))


def split_heads(x: Term, heads: Int) -> Term:
    """[batch, length, heads * depth] as [batch, length, heads, depth]."""
    x.graph.require(int(x.rank == 3), "expected 3 axes, got {}", x.rank)
    width = x.shape[2]
    x.graph.require(sym.less(0, heads), "expected a positive number of heads, got {}", heads)
    x.graph.require(sym.equal(width % heads, 0), "{} heads do not divide {}", heads, width)
    return x.reshape(*x.shape[:2], heads, width // heads)


@converts("Attention", as_stored=True)
def _attention(call: OperatorCall) -> list[Term]:
    queries = _by_head(call, 0, "q_num_heads")
    keys, values = (_by_head(call, position, "kv_num_heads") for position in (1, 2))
    past: Int = 0
    if call.optional(4) or call.optional(5):
        past = call[4].shape[2]
        keys, values = call.term(4).join(2, keys), call.term(5).join(2, values)
    wide = queries.widened().dtype
    bias, may_hide_all = _bias(call, (*queries.shape[:3], keys.shape[2]), past, wide)
    *scores, result, joined = attend(
        queries,
        keys,
        values,
        scale=call.attribute("scale", None),
        bias=bias,
        cap=call.attribute("softcap", 0),
        may_hide_all=may_hide_all,
        in_float64=call.dtype("softmax_precision", wide).itemsize > 4,
    )
    shown = scores[call.attribute("qk_matmul_output_mode", 0)]
    return [joined if call[0].rank == 3 else result, keys, values, shown]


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
    heads_axis = 2 if x.rank == 3 else 1
    x = split_heads(x, call.attribute("num_heads")) if x.rank == 3 else x
    if positions := call.optional_term(3):
        cosines, sines = cosines.take(positions, 0), sines.take(positions, 0)
    depth = x.shape[3]
    half = (call.attribute("rotary_embedding_dim", 0) or depth) // 2
    fits = sym.equal(cosines.shape[-1], half)
    call.graph.require(fits, "expected {} angles for heads of size {}", half, depth)
    cosines, sines = (table.reshape(*cosines.shape[:2], half) for table in (cosines, sines))
    is_interleaved = bool(call.attribute("interleaved", 0))
    turned = rotate(x, cosines, sines, heads_axis=heads_axis, is_interleaved=is_interleaved)
    return turned.reshape(*call[0].shape)


def _by_head(call: OperatorCall, position: int, attribute: str) -> Term:
    """An input as [batch, heads, length, depth]."""
    x = call.term(position)
    return split_heads(x, call.attribute(attribute)).transpose(0, 2, 1, 3) if x.rank == 3 else x
