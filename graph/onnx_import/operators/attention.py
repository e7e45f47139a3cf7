"""ONNX's Attention and RotaryEmbedding."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from ... import symbolic as sym
from ...builders.attention import attend, rotate, split_heads
from ...builders.terms import Term
from ...shapes import require_broadcast_to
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
    """Returns what is added to scores of `shape`, and whether it may hide all a query's keys."""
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
    """Returns an input as [batch, heads, length, depth]."""
    x = call.term(position)
    return split_heads(x, call.attribute(attribute)).transpose(0, 2, 1, 3) if x.rank == 3 else x
