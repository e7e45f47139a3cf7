"""Rewrites the spatial norms of channels-last images, which one loop would read badly."""

from __future__ import annotations

import functools

import numpy as np

from ...base.device_names import CPU
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import rewrite
from ..builders.terms import Term
from ..ir import Graph, Node, Value
from ..ops.sliding import Convolution, Pooling
from .fusion.costs import LONG_COLUMN

# A convolution is thin if it has this many times more filters than a window has elements.
_LEAST_GROWTH = 4


def split_long_norms(graph: Graph) -> bool:
    # What a later kernel reads with the channels last, itself or through elementwise ops.
    channels_last = set[Value]()
    for node in reversed(graph.nodes):
        is_passing = (
            isinstance(node.op, ops.Elementwise | ops.Cast) and node.output in channels_last
        )
        if is_passing or isinstance(node.op, Convolution | Pooling | ops.MatMul):
            channels_last.update(node.inputs)
    return rewrite(graph, functools.partial(_split, channels_last))


def _split(channels_last: set[Value], graph: Graph, node: Node) -> Value | None:
    """Sums each channel's moments row by row, in one pass, and then normalises row by row.

    The moments are in float64, so their difference keeps all that float32 can tell.
    """
    if not isinstance(op := node.op, ops.LayerNorm) or node.device != CPU:
        return None
    x = Term(graph, node.inputs[0])
    last = max((a for a, size in enumerate(x.shape) if size != 1 and a not in op.axes), default=0)
    outer, inner = [a for a in op.axes if a < last], [a for a in op.axes if a > last]
    if graph.shapes.example(sym.product(x.shape[a] for a in outer)) < LONG_COLUMN:
        return None
    is_instance = outer == [*range(1, x.rank - 1)] and not inner
    if is_instance and node.output not in channels_last and (planes := _as_planes(x)):
        normal = planes.then(ops.LayerNorm((2,), op.epsilon))
        return normal.reshape(x.shape[0], x.shape[-1], *x.shape[1:-1]).move_axis(1, -1).value
    if x.dtype != np.float32:
        return op.expand(graph, x.value)
    # Each has a cast of its own and is then stored, so that the two fuse with each other alone.
    terms = x.cast(np.float64), (wide := x.cast(np.float64)) * wide
    moments = [term.reduce("mean", outer) for term in terms]
    mean, square = moments = [term.then(ops.Copy()) for term in moments]
    if inner:
        mean, square = (term.reduce("mean", inner) for term in moments)
    scale = 1 / ((square - mean * mean).apply("maximum", 0) + op.epsilon).apply("sqrt")
    # With a number for each channel, the last loop runs along whole rows.
    mean, scale = (term.cast(x.dtype).expand(*moments[0].shape) for term in (mean, scale))
    if inner:
        mean, scale = mean.then(ops.Copy()), scale.then(ops.Copy())
    return ((x - mean) * scale).value


def _as_planes(x: Term) -> Term | None:
    """Recomputes a thin convolution as [N, F, pixels]: its filters times a copy of its windows.

    That copy is much smaller than the result, whose planes are then normalised in the cache.
    """
    op = x.value.op
    if not isinstance(op, Convolution) or op != Convolution(op.motion, 1, may_transform=True):
        return None
    image, weights, bias = map(x.like, x.value.operands)
    (filters, *window, _), depth = weights.shape, sym.product(weights.shape[1:])
    if x.graph.shapes.example(filters) < _LEAST_GROWTH * x.graph.shapes.example(depth):
        return None
    padded = build.pad(x.graph, image.value, [(0, 0), *op.motion.widths, (0, 0)], x.like(0).value)
    windows = x.like(padded).then(op.motion.windows(tuple(window)))
    patches = windows.reshape(x.shape[0], sym.product(x.shape[1:-1]), depth).transpose(0, 2, 1)
    return weights.reshape(filters, depth) @ patches + bias.reshape(filters, 1)
