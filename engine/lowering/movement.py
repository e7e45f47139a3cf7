"""The ops that are copies, and so run on any device that has a copy thunk."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...graph import ops
from ..devices.registry import ANY_DEVICE, kernel_for
from ..tasks.buffers import BufferSlice
from .lowering import Lowering


@kernel_for(ops.Copy, device=ANY_DEVICE)
def lower_copy(lowering: Lowering, node: Any, x: BufferSlice) -> BufferSlice:
    return lowering.copy(x, node.op.name)


@kernel_for(ops.Concat, device=ANY_DEVICE)
def lower_concat(lowering: Lowering, node: Any, *parts: BufferSlice) -> BufferSlice:
    places = lowering.concatenations.of(node)
    uses = Counter(part.buffer for part in parts)
    for part, region in zip(parts, places.regions, strict=True):
        if part != region and not (uses[part.buffer] == 1 and lowering.embed(part, region, node)):
            lowering.copy(part, "Concat", region)
    return places.result


@kernel_for(ops.Update, device=ANY_DEVICE)
def lower_update(lowering: Lowering, node: Any, *operands: BufferSlice) -> BufferSlice:
    whole, part = lowering.writable(operands, [0])
    lowering.copy(part, "Update", whole.with_layout(node.op.region.layout(whole.layout)))
    return whole
