"""Chooses where a fused loop writes, and cuts it into pieces where it reads rolled operands."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ...device_names import CPU
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders import build
from ...graph.ir import Node
from ...graph.layout import Layout
from ...graph.symbolic import Int
from ..codegen.loop_writer import uses_output_as_scratch
from ..tasks.buffers import BufferSlice

if TYPE_CHECKING:
    from .lowering import Lowering

#: Emits the steps that compute a fusion of some slices into others.
EmitLoop = Callable[[ops.Fused, Sequence[BufferSlice], Sequence[BufferSlice]], None]


def lower_fusion(
    lowering: Lowering, node: Node, operands: Sequence[BufferSlice], emit: EmitLoop
) -> list[BufferSlice]:
    if isinstance(node.op, ops.Assign):
        return [_assign(lowering, node.op, operands, emit)]
    op, inputs = _as_fusion(lowering, node, operands)
    device, results = node.device or CPU, list[BufferSlice]()
    spared = {inputs[roll.position].buffer for roll in op.rolls}
    if uses_output_as_scratch(op.body):
        spared = {x.buffer for x in inputs}
    for value in node.outputs:
        part = lowering.concatenations.region_for(value, device)
        results.append(part or lowering.aliasing.reusing(inputs, value, device, spared))
        spared.add(results[-1].buffer)
    for reads, writes in _pieces(op, inputs, results):
        emit(op, reads, writes)
    return results


def _as_fusion(
    lowering: Lowering, node: Node, operands: Sequence[BufferSlice]
) -> tuple[ops.Fused, list[BufferSlice]]:
    """The node's op as a fusion, perhaps of itself alone, and the operands of that."""
    if isinstance(node.op, ops.Fused):
        return node.op, list(operands)
    op, values = ops.Fused.of(lowering.graph, [node])
    known = dict(zip(node.inputs, operands, strict=True))
    for value in values:
        if value not in known:  # A constant that the op's expansion has brought.
            constant = lowering.liveness.slice_of(value)
            known[value] = lowering.transfers.on_device(constant, node.device or CPU)
    return op, [known[value] for value in values]


def _assign(
    lowering: Lowering, op: ops.Assign, operands: Sequence[BufferSlice], emit: EmitLoop
) -> BufferSlice:
    [whole], inputs, fusion = (
        lowering.aliasing.writable(operands[:1], [0]),
        list(operands[1:]),
        op.fusion,
    )
    region = whole.with_layout(op.region.layout(whole.layout))
    target, rolled = _before_views(op, region), {roll.position for roll in fusion.rolls}
    for position, x in enumerate(inputs):
        if target is None or x.buffer is not whole.buffer:
            continue
        is_read_first = fusion.is_elementwise and position not in rolled and _coincide(x, target)
        if is_read_first or (target.count == 1 and not uses_output_as_scratch(fusion.body)):
            continue
        if x.count == 1:
            inputs[position] = lowering.writer.copy(x, "it overlaps an updated array")
        else:
            target = None
    result = target or BufferSlice.new(fusion.types[0], whole.device)
    for reads, writes in _pieces(fusion, inputs, [result]):
        emit(fusion, reads, writes)
    if target is None:
        for view in op.views:
            result = lowering.view(view, result)
        lowering.writer.copy(result, "the new elements depend on the old", region)
    return whole


def _before_views(op: ops.Assign, region: BufferSlice) -> BufferSlice | None:
    """`region` in the shape of the fusion's result, if strides can express that."""
    shapes = [op.fusion.types[0].shape]
    for view in op.views:
        shapes.append(view.permute(shapes[-1]) if isinstance(view, ops.Transpose) else view.shape)
    layout: Layout | None = region.layout.reshape(shapes.pop())
    for view, shape in zip(op.views[::-1], shapes[::-1], strict=True):
        inverse = view.inverse if isinstance(view, ops.Transpose) else ops.Reshape(shape)
        layout = layout and inverse.layout(layout)
    return region.with_layout(layout) if layout else None


def _coincide(x: BufferSlice, target: BufferSlice) -> bool:
    """Whether each element of `x` is read for just the element of `target` that lies there."""
    steps = zip(target.shape, x.broadcast_to(target.shape).strides, target.strides, strict=True)
    is_aligned = (x.offset, x.dtype.itemsize) == (target.offset, target.dtype.itemsize)
    return is_aligned and all(size == 1 or a == b for size, a, b in steps)


def _pieces(
    op: ops.Fused, inputs: Sequence[BufferSlice], results: Sequence[BufferSlice]
) -> Iterator[tuple[Sequence[BufferSlice], Sequence[BufferSlice]]]:
    """Boxes in which no rolled operand wraps around."""
    if not op.rolls:
        yield inputs, results
        return
    shape, ends = results[-1].shape, dict[int, list[Int]]()
    for axis, shift in dict.fromkeys(roll[1:] for roll in op.rolls):
        known, cut = ends.setdefault(axis, []), sym.minimum(shift, shape[axis])
        for number, other in enumerate(known):
            known[number], cut = sym.minimum(other, cut), sym.maximum(other, cut)
        known.append(cut)
    spans = (itertools.pairwise([0, *cuts, shape[axis]]) for axis, cuts in ends.items())
    for box in itertools.product(*spans):
        starts = [
            {axis: span[0] for axis, span in zip(ends, box, strict=True)}
            for _ in (*inputs, *results)
        ]
        counts = {
            axis: sym.maximum(stop - start, 0)
            for axis, (start, stop) in zip(ends, box, strict=True)
        }
        for position, axis, shift in op.rolls:
            start = starts[position][axis]
            starts[position][axis] = start - shift + sym.less(start, shift) * shape[axis]
        parts = []
        for x, first in zip((*inputs, *results), starts, strict=True):
            ranges = {axis % len(shape): (first[axis], 1, counts[axis]) for axis in ends}
            parts.append(
                x.with_layout(build.region(shape, ranges).layout(x.layout.broadcast_to(shape)))
            )
        yield parts[: len(inputs)], parts[len(inputs) :]
