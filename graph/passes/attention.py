"""Recognises attention, in the forms that exporters and users write."""

from __future__ import annotations

from collections.abc import Sequence

from ...device_names import CPU
from .. import ops
from ..builders import build
from ..builders.heads import grouped_heads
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
from .heads import Heads, heads_of


def find_attention(graph: Graph) -> bool:
    """`softmax(queries @ keys * scale + mask) @ values`; the scale and the mask are optional."""
    uses = graph.use_counts()

    def scaled_product(scores: Value) -> tuple[Value, Value, bool] | None:
        """The product behind `scores`, the factor on it, and whether that divides."""
        readings = [(scores, constant(1, scores.dtype), False)]
        readings += [(*pair, False) for pair in pairs_of(scores, "multiply")]
        readings += [(*pair, True) for pair in pairs_of(scores, "divide")]
        for product, factor, divides in readings:
            is_private = uses[product] == uses[scores] == 1
            if isinstance(product.op, ops.MatMul) and factor.size == 1 and is_private:
                return product, factor, divides
        return None

    def rule(graph: Graph, node: Node) -> Value | None:
        if not isinstance(node.op, ops.MatMul) or uses[node.inputs[0]] != 1:
            return None
        weights, values = node.inputs
        unguarded = _without_nan_guard(weights) if node.device == CPU else None
        if unguarded and uses[unguarded] == 2 and uses[weights.operands[0]] == 1:
            weights = unguarded
        if weights.op != ops.Softmax((weights.rank - 1,)) or uses[weights.operands[0]] != 1:
            return None
        [scores] = weights.operands
        for unmasked, mask in [(scores, constant(0, scores.dtype)), *pairs_of(scores, "add")]:
            if found := scaled_product(unmasked):
                product, factor, divides = found
                scale = build.apply(graph, "divide", 1, factor) if divides else factor
                op = ops.Attention(node.output.shape, zeroes_nan=weights is unguarded)
                return _attend(graph, op, *product.operands, values, scale, mask)
        return None

    return rewrite(graph, rule)


def _without_nan_guard(weights: Value) -> Value | None:
    """`x` of `where(isnan(x), 0, x)`."""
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
    split = ops.Attention((*batch, shared, repeats, length, depth), zeroes_nan=op.zeroes_nan)
    return queries.then(split, *matrices, scale, mask).reshape(*op.shape).value


def _as_stored(graph: Graph, *matrices: Value) -> Sequence[Value]:
    """The CPU's kernels read keys and values of 16 bits, so a cache of those is not widened."""
    sources = list(map(behind_views, matrices))
    if graph.device != CPU or not all(map(is_widened, sources)):
        return matrices
    dtype, *others = {source.operands[0].dtype for source in sources}
    return matrices if others else [in_dtype(graph, x, dtype) for x in matrices]


@node_pass
def transpose_heads_first(graph: Graph, node: Node) -> Value | None:
    """Attention writes its result as a transpose wants it, but not across a reshape."""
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
