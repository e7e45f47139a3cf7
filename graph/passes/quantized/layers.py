"""Keeps activations in bytes from one quantised layer to the next."""

from __future__ import annotations

import numpy as np

from ....base.device_names import CPU
from ... import ops
from ... import symbolic as sym
from ...builders import build, spatial
from ...builders.rewriting import behind_views, node_pass, operands_of, pairs_of, rewrite, scalar_of
from ...builders.terms import Term
from ...ir import Graph, Node, Value, constant
from ...ops.sliding import Pooling
from .operands import Activations, activations_of, rounding_of


def make_unsigned(graph: Graph) -> bool:
    """Turns int8 activations into uint8 by adding 128, since the CPU multiplies unsigned ones."""
    unsigned: dict[Value, Value] = {}

    def rule(graph: Graph, node: Node) -> Value | None:
        if node.op != ops.Cast(np.dtype(np.int32)) or node.device != CPU:
            return None
        views, source = list[ops.View](), node.inputs[0]
        while isinstance(source.op, ops.View):
            views.insert(0, source.op)
            [source] = source.operands
        if source.dtype != np.int8 or not (rounding := rounding_of(source)):
            return None
        if source not in unsigned:
            unsigned[source] = rounding._replace(zero=rounding.zero + 128).levels(graph, np.uint8)
        levels = Activations(source, views).seen(graph, unsigned[source])
        return (Term(graph, levels).cast(np.int32) - 128).value

    return rewrite(graph, rule)


@node_pass
def pool_levels(graph: Graph, node: Node) -> Value | None:
    """Max-pools the quantised levels, and dequantises afterwards."""
    op = node.op
    if not isinstance(op, Pooling) or op.function != "maximum":
        return None
    found = activations_of(node.inputs[0])
    if not found or not found.scale or not 0 < (scalar_of(found.scale) or 0) < np.inf:
        return None
    spans = op.motion.windows(op.sizes).spans
    # A window of padding alone would give the lowest level, and not the lowest float.
    if any(
        sym.less(width, span) != 1 or dilation > 1
        for pair, span, dilation in zip(op.motion.widths, spans, op.motion.dilations, strict=True)
        for width in pair
    ):
        return None
    levels = spatial.pool_by_reduction(graph, op, found.seen(graph, found.levels))
    result = Term(graph, levels).cast(np.int32)
    for zero in found.zeros:
        result -= result.like(zero).reshape()
    return (result.cast(np.float32) * result.like(found.scale).reshape()).value


@node_pass
def merge_scales(graph: Graph, node: Node) -> Value | None:
    """Merges the scales of a dequantise and the next quantise, as ONNX's `QLinearConv` does."""
    if not isinstance(op := node.op, ops.Elementwise) or not op.quantizes:
        return None
    x, step = node.inputs
    if step.data is None or step.shape != () or not 0 < step.data < np.inf:
        return None
    with np.errstate(all="ignore"):
        result = _in_steps_of(graph, x, step.data)
    return result.value if result else None


def _in_steps_of(graph: Graph, x: Value, step: np.ndarray, depth: int = 8) -> Term | None:
    """Returns `x / step` if `x` is made of constants and scaled integers, or else None."""
    if x.data is not None:
        quotient = x.data / step
        is_sound = np.array_equal(np.isfinite(quotient), np.isfinite(x.data))
        return Term(graph, constant(quotient)) if is_sound else None
    for whole, scale in pairs_of(x, "multiply"):
        source = behind_views(whole)
        is_whole = isinstance(source.op, ops.Cast) and source.operands[0].dtype.kind in "iu"
        if is_whole and scale.data is not None and (factor := _in_steps_of(graph, scale, step)):
            return Term(graph, whole) * factor
    is_linear = any(operands_of(x, function) for function in ("add", "maximum", "minimum"))
    if not depth or not (is_linear or isinstance(x.op, ops.View)):
        return None
    parts = [_in_steps_of(graph, operand, step, depth - 1) for operand in x.operands]
    if x.op is None or not all(parts):
        return None
    return Term(graph, graph.add(x.op, *(part.value for part in parts if part)))


def quantize_parts(graph: Graph) -> bool:
    """Quantises the parts of a concatenation instead of its result, so no floats are stored."""
    uses = graph.use_counts()

    def rule(graph: Graph, node: Node) -> Value | None:
        rounding = rounding_of(node.output) if node.device == CPU else None
        if not rounding or not (operands := operands_of(rounding.steps, "divide")):
            return None
        whole, step = operands
        if not isinstance(whole.op, ops.Concat) or uses[whole] != 1 or step.shape != ():
            return None
        steps = (build.apply(graph, "divide", part, step) for part in whole.operands)
        parts = (rounding._replace(steps=x).levels(graph, node.output.dtype) for x in steps)
        return graph.add(whole.op, *parts)

    return rewrite(graph, rule)


def keep_levels_in_floats(graph: Graph) -> bool:
    """Skips the cast to bytes of levels whose only reader dequantises them at once."""
    uses = graph.use_counts()

    def rule(graph: Graph, node: Node) -> Value | None:
        if node.op != ops.Cast(np.dtype(np.float32)) or node.device != CPU:
            return None
        found = activations_of(node.output)
        if not found or found.views or uses[found.levels] != 1 or not rounding_of(found.levels):
            return None
        zeros = [zero for zero in map(scalar_of, found.zeros) if zero in range(-256, 256)]
        if len(zeros) < len(found.zeros) or found.levels.shape != node.output.shape:
            return None
        level = Term(graph, *found.levels.operands)
        return (level - sum(filter(None, zeros)) if any(zeros) else level).value

    return rewrite(graph, rule)


@node_pass
def skip_requantizing(graph: Graph, node: Node) -> Value | None:
    """Removes a dequantise and quantise that give back the same bytes."""
    rounding = rounding_of(node.output)
    if not rounding or not (found := activations_of(rounding.steps)):
        return None
    zeros = list(map(scalar_of, found.zeros))
    if found.levels.dtype != node.output.dtype or None in zeros:
        return None
    is_unscaled = not found.scale or scalar_of(found.scale) == 1
    is_same = is_unscaled and sum(filter(None, zeros)) == rounding.zero
    return found.seen(graph, found.levels) if is_same else None
