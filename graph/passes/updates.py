"""Shortens the chains of updates that an assignment through views makes."""

from __future__ import annotations

from .. import ops
from ..builders import build
from ..builders.rewriting import dropped_axes, node_pass
from ..ir import Graph, Node, Value
from ..shapes import with_rank


@node_pass
def compose_updates(graph: Graph, node: Node) -> Value | None:
    """Makes `x[i][j] = y` one update, which then needs no copy of the row."""
    if not isinstance(node.op, ops.Update):
        return None
    (whole, part), outer = node.inputs, node.op.region
    changed = _behind_reshape(part)
    # A scatter can then work in place, and an array that is about to be filled need not be made.
    is_whole = outer == build.region(whole.shape, {})
    if is_whole and (isinstance(changed.op, ops.Scatter) or isinstance(whole.op, ops.Expand)):
        return build.expand(graph, part, whole.shape)
    if not isinstance(changed.op, ops.Update) or part.shape != outer.shape:
        return None
    (row, new), inner = changed.operands, changed.op.region
    source, dropped = _behind_reshape(row), dropped_axes(outer.shape, row.shape)
    if (
        source.op != outer
        or source.operands != (whole,)
        or not (dropped or row.shape == outer.shape)
    ):
        return None
    kept = [axis for axis in range(whole.rank) if axis not in dropped]
    ranges = dict.fromkeys(dropped, (0, 1, 1)) | dict(
        zip(kept, zip(inner.starts, inner.steps, inner.shape, strict=True), strict=True)
    )
    for axis, (start, step, count) in ranges.items():
        ranges[axis] = (
            outer.starts[axis] + start * outer.steps[axis],
            step * outer.steps[axis],
            count,
        )
    shape = build.with_axes(graph, with_rank(new.shape, row.rank), dropped)
    region = build.region(whole.shape, ranges)
    return graph.add(ops.Update(region), whole, build.reshape(graph, new, shape))


def _behind_reshape(value: Value) -> Value:
    return value.operands[0] if isinstance(value.op, ops.Reshape) else value
