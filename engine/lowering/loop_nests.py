"""The loop nest of elementwise ops and reductions, on any device."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import ops
from ...graph.shapes import with_rank
from ...graph.symbolic import Int
from ..tasks.axes import Axis, axes_of, lengthened, merged
from ..tasks.buffers import BufferSlice
from .loop_source import Nest

LOOP_OPS = ops.Fused, ops.Elementwise, ops.Cast, ops.Reduce, ops.Softmax, ops.LayerNorm


def nest_of(op: ops.Fused, operands: Sequence[BufferSlice]) -> Nest:
    shape = list(operands[-1].shape)
    reduced: dict[int, Int] = {}
    for node in op.body.nodes:
        if isinstance(node.op, ops.Reduce):
            sizes = with_rank(node.inputs[0].shape, len(shape))
            added = len(shape) - node.inputs[0].rank
            reduced = {axis + added: sizes[axis + added] for axis in node.op.axes}
    domain = tuple(reduced.get(axis, size) for axis, size in enumerate(shape))
    axes = axes_of(domain, [operand.broadcast_to(domain).strides for operand in operands])
    kept = merged(axis for number, axis in enumerate(axes) if number not in reduced)
    inner = merged(axes[number] for number in sorted(reduced))
    single = Axis(1, (0,) * len(operands))
    longer = [number for number, size in enumerate(domain) if size != 1]
    if longer and longer[-1] in reduced:
        return Nest(kept, single, inner, along=True)
    *rows, columns = lengthened(kept) or [single]
    return Nest(rows, columns, inner, along=False)
