"""Recognises attention, in the forms that exporters and users write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base.device_names import CPU
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.attention import grouped_heads
from ..builders.rewriting import (
    behind_views,
    in_dtype,
    is_widened,
    joined_axes,
    node_pass,
    operands_of,
    pairs_of,
    rewrite,
    scalar_of,
)
from ..builders.terms import Term
from ..ir import Graph, Node, Value, constant
from ..symbolic import Int
from .heads import Heads, heads_of

#: An elementwise function of the scores so far and another operand.
_Step = tuple[str, Value]
_MOST_TERMS = 6


def find_attention(graph: Graph) -> bool:
    """Replaces `softmax(queries @ keys * scale + mask) @ values` by an `Attention` node.

    The scale is optional, and the mask is any number of terms, or a `where` that hides keys.
    """
    uses = graph.use_counts()

    def plain(value: Value) -> Value:
        """Skips the reshapes that change no size in this call, and notes guards for that."""
        while isinstance(value.op, ops.Reshape) and uses[value] == 1:
            [source] = value.operands
            is_same = source.rank == value.rank and sym.every(
                *map(sym.equal, source.shape, value.shape)
            )
            if sym.is_data_dependent(is_same) or not graph.shapes.example(is_same):
                break
            conditions.append(is_same)
            value = source
        return value

    def product_of(scores: Value, depth: int = _MOST_TERMS) -> tuple[Value, list[_Step]] | None:
        """Returns the matmul behind `scores`, and the scales and masks applied to it."""
        scores = plain(scores)
        if uses[scores] != 1 or not depth:
            return None
        if isinstance(scores.op, ops.MatMul):
            return scores, []
        readings = [(x, "add", y) for x, y in pairs_of(scores, "add")]
        readings += [
            (x, f, y) for f in ("multiply", "divide") for x, y in pairs_of(scores, f) if y.size == 1
        ]
        for x, function, operand in readings:
            if found := product_of(x, depth - 1):
                return found[0], [*found[1], (function, operand)]
        return None

    def rule(graph: Graph, node: Node) -> Value | None:
        if not isinstance(node.op, ops.MatMul) or uses[node.inputs[0]] != 1:
            return None
        conditions.clear()
        weights, values = plain(node.inputs[0]), node.inputs[1]
        if uses[weights] != 1:
            return None
        unguarded = _without_nan_guard(weights) if node.device == CPU else None
        if unguarded and uses[unguarded] == 2 and uses[weights.operands[0]] == 1:
            weights = unguarded
        if weights.op != ops.Softmax((weights.rank - 1,)) or uses[weights.operands[0]] != 1:
            return None
        scores, hidden = plain(weights.operands[0]), None
        if node.device == CPU and uses[scores] == 1 and (hidden := _hidden_by(scores)):
            scores = hidden.scores
        if not (found := product_of(scores)):
            return None
        graph.shapes.guard(sym.every(*conditions))
        product, steps = found
        scale, mask = _scale_and_mask(graph, steps, scores.dtype)
        op = ops.Attention(node.output.shape, None, weights is unguarded, hidden is not None)
        mask = hidden.applied(graph, mask) if hidden else mask
        return _attend(graph, op, *product.operands, values, scale, mask)

    conditions: list[Int] = []
    return rewrite(graph, rule)


def _scale_and_mask(graph: Graph, steps: Sequence[_Step], dtype: np.dtype) -> tuple[Value, Value]:
    scale = mask = None
    for function, operand in steps:
        if function != "add":
            scale = (
                operand
                if scale is None and function == "multiply"
                else build.apply(graph, function, scale or 1, operand)
            )
        if mask or function == "add":
            mask = build.apply(graph, function, mask, operand) if mask else operand
    return scale or constant(1, dtype), mask or constant(0, dtype)


class _Hidden(NamedTuple):
    """A `where` that picks `scores`, its operand at `position`, or a key-hiding constant."""

    scores: Value
    operands: tuple[Value, ...]
    position: int

    def applied(self, graph: Graph, mask: Value) -> Value:
        operands = (mask if n == self.position else x for n, x in enumerate(self.operands))
        return build.apply(graph, "where", *operands)


def _hidden_by(value: Value) -> _Hidden | None:
    operands = operands_of(value, "where")
    for position in (1, 2) if operands else ():
        fill = scalar_of(operands[3 - position])
        if fill is not None and fill < ops.Attention.HIDING:
            return _Hidden(operands[position], operands, position)
    return None


def _without_nan_guard(weights: Value) -> Value | None:
    """Returns `x` if `weights` is `where(isnan(x), 0, x)`, or else None."""
    if not (operands := operands_of(weights, "where")):
        return None
    is_nan, zero, x = operands
    is_guard = operands_of(is_nan, "isnan") == (x,) and scalar_of(zero) == 0
    return x if is_guard and x.shape == weights.shape else None


def _attend(graph: Graph, op: ops.Attention, *operands: Value) -> Value:
    queries, scale, mask = (Term(graph, operands[position]) for position in (0, 3, 4))
    keys, values = heads_of(graph, operands[1], True), heads_of(graph, operands[2], False)
    repeats, rank = keys.repeats, len(op.shape)
    if repeats != values.repeats or (repeats > 1 and not isinstance(op.shape[-3], int)):
        keys, values, repeats = Heads(operands[1]), Heads(operands[2]), 1
    if keys.factor:
        queries *= queries.like(keys.factor).reshape()
    matrices = list(map(queries.like, _as_stored(graph, keys.matrices, values.matrices)))
    if repeats == 1:
        return queries.then(op, *matrices, scale, mask).value
    *batch, heads, length, depth = op.shape
    shared = heads // repeats
    queries, mask = (grouped_heads(x, rank, heads, shared, repeats) for x in (queries, mask))
    matrices = [x.reshape(*x.shape[:-2], 1, *x.shape[-2:]) for x in matrices]
    split = replace(op, shape=(*batch, shared, repeats, length, depth))
    return queries.then(split, *matrices, scale, mask).reshape(*op.shape).value


def _as_stored(graph: Graph, *matrices: Value) -> Sequence[Value]:
    """Returns keys and values in their stored 16 bits, if they were only widened.

    The CPU's kernels read that form, so a 16-bit KV cache needs no float32 copy.
    """
    sources = list(map(behind_views, matrices))
    if graph.device != CPU or not all(map(is_widened, sources)):
        return matrices
    dtype, *others = {source.operands[0].dtype for source in sources}
    return matrices if others else [in_dtype(graph, x, dtype) for x in matrices]


@node_pass
def transpose_heads_first(graph: Graph, node: Node) -> Value | None:
    """Swaps a reshape and a transpose that follow attention.

    Attention can write its result in the order that a transpose wants, but not across a reshape.
    """
    op = node.op
    if not isinstance(op, ops.Transpose) or not isinstance(node.inputs[0].op, ops.Reshape):
        return None
    [joined] = node.inputs
    [source] = joined.operands
    groups = joined_axes(source.shape, joined.shape)
    if not isinstance(source.op, ops.Attention) or not groups:
        return None
    moved = build.transpose(graph, source, [axis for group in op.order for axis in groups[group]])
    return build.reshape(graph, moved, node.output.shape)
