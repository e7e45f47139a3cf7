"""Rewrites of convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...base.device_names import CPU
from .. import ops
from ..builders.rewriting import behind_views, node_pass, pairs_of, rewrite, scalar_of
from ..ir import Graph, Node, Value, constant
from ..ops.sliding import Convolution, Interleave


@node_pass
def sink_interleaves(graph: Graph, node: Node) -> Value | None:
    """Moves what follows a transposed convolution before its interleaving, where it can fuse."""
    op = next((value.op for value in node.inputs if isinstance(value.op, Interleave)), None)
    if op is None or not isinstance(node.op, ops.Elementwise):
        return None
    inputs = []
    for value in node.inputs:
        if value.op == op and value.shape == node.output.shape:
            inputs.append(value.operands[0])
        elif (numbers := _per_channel(value, node.output)) is None:
            return None
        elif numbers.size == 1:
            inputs.append(constant(numbers.reshape(())))
        else:
            phases = np.tile(numbers.reshape(op.groups, -1), math.prod(op.steps))
            inputs.append(constant(phases.ravel()))
    return graph.add(op, graph.add(node.op, *inputs))


@node_pass
def fold_padding(graph: Graph, node: Node) -> Value | None:
    """Folds zero padding of an image into the convolution's own padding."""
    if not isinstance(op := node.op, Convolution):
        return None
    image = node.inputs[0]
    view = image.op if isinstance(image.op, ops.Transpose) else ops.Transpose((*range(image.rank),))
    padded = image.operands[0] if view is image.op else image
    if not isinstance(padded.op, ops.Update):
        return None
    (whole, part), region = padded.operands, padded.op.region
    if part.shape != region.shape or set(region.steps) != {1} or not _is_zeros(whole):
        return None
    axes = zip(view.permute(region.starts), view.permute(part.shape), image.shape, strict=True)
    batch, *space, channels = ((start, total - start - size) for start, size, total in axes)
    if not batch == channels == (0, 0):
        return None
    widths = tuple((a + c, b + d) for (a, b), (c, d) in zip(space, op.motion.widths, strict=True))
    part = graph.add(view, part) if view is image.op else part
    return graph.add(replace(op, motion=replace(op.motion, widths=widths)), part, *node.inputs[1:])


def _is_zeros(value: Value) -> bool:
    if (data := behind_views(value).data) is None:
        return False
    return not data[*(slice(None if stride else 1) for stride in data.strides), ...].any()


def fold_into_convolutions(graph: Graph) -> bool:
    """Folds scales, shifts, residuals and clamps into the convolution that they follow."""
    uses = graph.use_counts()

    def fold(graph: Graph, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Elementwise) or len(node.inputs) != 2 or node.device != CPU:
            return None
        function = node.op.function
        for value, other in pairs_of(node.output, function):
            op, source = value.op, value.node
            if not isinstance(op, Convolution) or uses[value] != 1:
                continue
            if value.shape == node.output.shape and (new := _absorb(op, function, value, other)):
                assert source is not None
                with graph.at(source.location):
                    result = graph.add(new[0], *new[1])
                uses[result] = uses[node.output]
                return result
        return None

    return rewrite(graph, fold)


def _absorb(
    op: Convolution, function: str, value: Value, other: Value
) -> tuple[Convolution, tuple[Value, ...]] | None:
    """Returns the op and operands that compute `function(value, other)`, if `op` can absorb it."""
    (low, high), number = op.limits, scalar_of(other)
    if function in ("maximum", "minimum") and number is not None and low <= number <= high:
        limits = (number, high) if function == "maximum" else (low, number)
        return replace(op, limits=limits), value.operands
    if op.has_residual or op.limits != (-math.inf, math.inf):
        return None
    image, weights, bias = value.operands
    numbers = _per_channel(other, value)
    if numbers is None:
        is_residual = function == "add" and other.shape == value.shape
        return (replace(op, has_residual=True), (*value.operands, other)) if is_residual else None
    if bias.data is None or function not in ("add", "subtract", "multiply", "divide"):
        return None
    combine = getattr(np, function)
    with np.errstate(all="ignore"):
        bias = constant(combine(bias.data, numbers))
        if function in ("multiply", "divide"):
            if weights.data is None:
                return None
            by_filter = numbers.reshape(-1, *[1] * (weights.rank - 1))
            scaled = combine(weights.data, by_filter, order="C")
            # An infinite factor would make NaN of a sum whose terms differ in sign.
            if not np.isfinite(scaled.sum()):
                return None
            weights = constant(scaled)
    return op, (image, weights, bias)


def _per_channel(value: Value, image: Value) -> np.ndarray | None:
    """Returns the elements of `value` if it is a constant that varies only by channel."""
    if value.data is None or any(size != 1 for size in value.shape[:-1]):
        return None
    return value.data.ravel() if value.size in (1, image.shape[-1]) else None


@node_pass
def allow_winograd(graph: Graph, node: Node) -> Value | None:
    if not isinstance(node.op, Convolution) or node.op.may_transform:
        return None
    return graph.add(replace(node.op, may_transform=True), *node.inputs)
