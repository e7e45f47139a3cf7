"""T5's bias of attention scores, which is looked up by how far a key is from its query."""

from __future__ import annotations

import math

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts

# Keeps a distance that begins a bucket, such as 64, from being rounded into the one before.
_SLACK = 1e-9


@converts("com.microsoft::RelativePositionBias", as_stored=True)
def _relative_position_bias(call: OperatorCall) -> Term:
    """Converts RelativePositionBias, whose table of [buckets, heads] is in column-major order."""
    graph, table = call.graph, call.term(0)
    graph.require(int(table.rank == 2), "expected a matrix as input 0")
    count, heads = graph.shapes.guard(table.shape[0]), table.shape[1]
    queries, keys = call.size(1, "query_length"), call.size(2, "key_length")
    graph.require(sym.at_most(0, sym.minimum(queries, keys)), "expected lengths of at least 0")
    ahead = Term.positions(graph, keys) - Term.positions(graph, queries, 0, 2)
    if call.attribute("is_bidirectional", 0):
        buckets = _buckets(call, abs(ahead), count // 2) + (ahead > 0).cast(np.int64) * (count // 2)
    else:
        buckets = _buckets(call, (-ahead).apply("maximum", 0), count)
    return table.reshape(1, heads, count).take(buckets, 2)


def _buckets(call: OperatorCall, distance: Term, count: int) -> Term:
    """Returns each distance's bucket. Half hold one distance each; the rest grow geometrically."""
    near, farthest = count // 2, call.attribute("max_distance")
    message = "cannot spread {} buckets over a max_distance of {}"
    call.graph.require(int(0 < near < farthest), message, count, farthest)
    growth = (distance.apply("maximum", near).cast(np.float64) / near).apply("log")
    far = growth * ((count - near) / math.log(farthest / near)) + (near + _SLACK)
    return (distance < near).choose(distance, far.apply("minimum", count - 1).cast(np.int64))
