"""The ops that are copies, and so run on any device that has a copy thunk."""

from __future__ import annotations

from typing import Any

from ..graph import build, ops
from ..graph.symbolic import Int
from .lowering import Lowering
from .registry import ANY_DEVICE, kernel_for
from .tasks import Slice


@kernel_for(ops.Copy, device=ANY_DEVICE)
def lower_copy(lowering: Lowering, node: Any, x: Slice) -> Slice:
    return lowering.copy(x, node.op.name)


@kernel_for(ops.Concat, device=ANY_DEVICE)
def lower_concat(lowering: Lowering, node: Any, *parts: Slice) -> Slice:
    result, axis = Slice.new(node.output.type, parts[0].device), node.op.axis
    start: Int = 0
    for part in parts:
        region = build.region(part.shape, {axis: (start, 1, part.shape[axis])})
        lowering.copy(part, "Concat", result.with_layout(region.layout(result.layout)))
        start += part.shape[axis]
    return result


@kernel_for(ops.Update, device=ANY_DEVICE)
def lower_update(lowering: Lowering, node: Any, *operands: Slice) -> Slice:
    whole, part = lowering.writable(operands, [0])
    lowering.copy(part, "Update", whole.with_layout(node.op.region.layout(whole.layout)))
    return whole
