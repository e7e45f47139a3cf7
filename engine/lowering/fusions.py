"""Chooses where a fused loop writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...base.device_names import CPU
from ...graph import ops
from ...graph.builders.fusions import fused
from ...graph.formulas import Element, Formula
from ...graph.ir import Node
from ...graph.symbolic import Int
from ..codegen.formulas import stash_of
from ..codegen.nests import access_of
from ..tasks.buffers import Buffer, BufferSlice
from .scope import LoweringScope

#: Emits the steps that compute a fusion of some slices into others.
EmitLoop = Callable[[ops.Fused, Sequence[BufferSlice], Sequence[BufferSlice]], None]


def lower_fusion(
    scope: LoweringScope, node: Node, operands: Sequence[BufferSlice], emit: EmitLoop
) -> list[BufferSlice]:
    op, inputs = _as_fusion(scope, node, operands)
    if isinstance(op, ops.Assign):
        return [_assign(scope, op, inputs, emit)]
    formula, device, results = op.formula, node.device or CPU, list[BufferSlice]()
    for number, value in enumerate(node.outputs):
        spared = _read_out_of_step(formula, inputs, number) | {x.buffer for x in results}
        part = scope.concatenations.region_for(value, device)
        # A loop that may fail halfway must not have changed an argument by then.
        results.append(
            part or scope.aliasing.reusing(inputs, value, device, spared, formula.can_fail)
        )
    emit(op, inputs, results)
    return results


def _as_fusion(
    scope: LoweringScope, node: Node, operands: Sequence[BufferSlice]
) -> tuple[ops.Fused | ops.Assign, list[BufferSlice]]:
    """Returns the op of `node` as a fusion, perhaps of itself alone, with its operands."""
    if isinstance(node.op, ops.Fused | ops.Assign):
        return node.op, list(operands)
    op, values = fused(scope.graph, [node])
    known = dict(zip(node.inputs, operands, strict=True))
    for value in values:
        if value not in known:  # A constant that the op's expansion has brought.
            constant = scope.liveness.slice_of(value)
            known[value] = scope.transfers.on_device(constant, node.device or CPU)
    return op, [known[value] for value in values]


def _read_out_of_step(formula: Formula, inputs: Sequence[BufferSlice], result: int) -> set[Buffer]:
    """Returns the buffers that a result cannot reuse, even if they have its shape."""
    if stash_of(formula):
        return {x.buffer for x in inputs}
    written = {x.index for x, *_ in formula.stores if x.array == result}
    return {inputs[x.array].buffer for x in formula.elements if x.index not in written}


def _assign(
    scope: LoweringScope, op: ops.Assign, operands: Sequence[BufferSlice], emit: EmitLoop
) -> BufferSlice:
    [whole], inputs = scope.aliasing.writable(operands[:1], [0]), list(operands[1:])
    formula, change = op.fusion.formula, op.change
    result = target = whole
    if isinstance(change, ops.Update):
        result = target = whole.with_layout(change.region.layout(whole.layout))
    for position, x in enumerate(inputs):
        if x.buffer is not whole.buffer or _is_read_first(formula, position, x, target):
            continue
        if x.count == 1 or formula.scatters or _long_axes(x) < _long_axes(target):
            inputs[position] = scope.writer.copy(x, "it overlaps an updated array")
        elif result is target:
            result = BufferSlice.new(target.type, whole.device)
    emit(op.fusion, inputs, [result])
    if result is not target:
        scope.writer.copy(result, "the new elements depend on the old", target)
    return whole


def _long_axes(x: BufferSlice) -> int:
    """Counts the axes that may pass 1. A row of a matrix is cheaper to copy than the matrix."""
    return sum(size != 1 for size in x.shape)


def _is_read_first(formula: Formula, position: int, x: BufferSlice, target: BufferSlice) -> bool:
    """Whether each element of operand `x` is read only for the one of `target` that it aliases."""
    if formula.scatters or stash_of(formula):
        return False
    if not formula.axes:
        return True

    def place(element: Element, array: BufferSlice) -> tuple[Int, ...]:
        offset, strides, lookup = access_of(element, array)
        steps = (strides.get(axis, 0) for axis in formula.axes)
        return array.dtype.itemsize, array.offset + offset, lookup, *steps

    written = {place(element, target) for element, *_ in formula.stores}
    read = (place(element, x) for element in formula.elements if element.array == position)
    return not formula.reductions and written.issuperset(read)
