"""Attention and rotary embeddings, in the form that the rewriter fuses into one kernel."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..shapes import with_rank
from ..symbolic import Int
from .terms import Term


class Stages(NamedTuple):
    """Attention's scores after each step, and its result, each as [batch, heads, queries, any]."""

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
    """Adds scaled dot-product attention on operands of [batch, heads, length, depth].

    The stages have the queries' dtype. `sinks` has a score for each head, which takes a share of
    the softmax and has no value. If the bias `may_hide_all` keys from a query, its result is then
    0. `in_float64` is for the softmax.
    """
    graph = queries.graph
    (batch, heads, length, depth), (_, shared, total, _) = queries.shape, keys.shape
    group, wide = sym.exact_divide(heads, shared), queries.widened().dtype
    message = "{} heads of keys do not divide {} of queries"
    graph.require(sym.equal(group * shared, heads), message, shared, heads)

    def grouped(x: Term) -> Term:
        """Gives the heads that share their keys an axis, along which those are broadcast."""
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
    """Adds a rotary embedding: turns each head's first pairs by angles of [batch, length, pairs].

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
    """Reshapes [batch, length, heads * depth] to [batch, length, heads, depth]."""
    x.graph.require(int(x.rank == 3), "expected 3 axes, got {}", x.rank)
    width = x.shape[2]
    x.graph.require(sym.less(0, heads), "expected a positive number of heads, got {}", heads)
    x.graph.require(sym.equal(width % heads, 0), "{} heads do not divide {}", heads, width)
    return x.reshape(*x.shape[:2], heads, width // heads)


def grouped_heads(x: Term, rank: int, heads: Int, shared: Int, repeats: Int) -> Term:
    """Splits the heads of [..., heads, rows, columns] into [shared, repeats]; one into [1, 1]."""
    *batch, count, rows, columns = with_rank(x.shape, rank)
    if count == 1:
        return x.reshape(*batch, 1, 1, rows, columns)
    return x.expand(*batch, heads, rows, columns).reshape(*batch, shared, repeats, rows, columns)
