"""Norms over the space of an image whose channels are last, which one loop would read badly."""

from __future__ import annotations

import numpy as np

from ...device_names import CPU
from .. import ops
from .. import symbolic as sym
from ..builders.rewriting import node_pass
from ..builders.terms import Term
from ..ir import Graph, Node, Value
from .fusion.costs import LONG_COLUMN


@node_pass
def split_long_norms(graph: Graph, node: Node) -> Value | None:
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
    if x.dtype != np.float32:
        return op.expand(graph, x.value)
    # Each has a cast of its own and is then stored, so that the two fuse with each other alone.
    terms = x.cast(np.float64), (wide := x.cast(np.float64)) * wide
    mean, square = moments = [term.reduce("mean", outer).then(ops.Copy()) for term in terms]
    if inner:
        mean, square = (term.reduce("mean", inner) for term in moments)
    scale = 1 / ((square - mean * mean).apply("maximum", 0) + op.epsilon).apply("sqrt")
    # With a number for each channel, the last loop runs along whole rows.
    mean, scale = (term.cast(x.dtype).expand(*moments[0].shape) for term in (mean, scale))
    if inner:
        mean, scale = mean.then(ops.Copy()), scale.then(ops.Copy())
    return ((x - mean) * scale).value
