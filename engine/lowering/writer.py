"""Appends steps to the program: a kernel's own, copy thunks and cleaning."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...base.abi import Opcode
from ...base.device_names import CPU
from ...graph import symbolic as sym
from ...graph.ir import Graph
from ...graph.symbolic import Int, Shape
from ..targets.interface import target_of
from ..tasks.axes import StridedAxis, axes_of, lengthened, merged
from ..tasks.buffers import BufferSlice
from ..tasks.program import LoweredProgram
from ..tasks.steps import Step


def copy_thunk(
    source: BufferSlice,
    target: BufferSlice,
    reason: str,
    *,
    only_if: Int = 1,
    strides: tuple[Shape, Shape] | None = None,
) -> Step:
    """Returns a step that broadcasts `source` into `target`, on one device.

    `strides` override those of both.
    """
    width = target.dtype.itemsize
    strides = strides or (source.broadcast_to(target.shape).strides, target.strides)
    axes = lengthened(merged(axes_of(target.shape, strides))) or [StridedAxis(1, (width, width))]
    step = target_of(target.device).copy(source, target, axes, only_if)
    step.name, step.reason, step.device = f"copy ({reason})", reason, target.device
    step.reads, step.writes = [source], [target]
    return step


def _lies_within_buffer(end: BufferSlice) -> Int:
    """Whether every byte of one end of a copy is inside its buffer."""
    if end.fills_buffer or end.buffer.data is not None:
        return 1
    low, high = end.extent
    inside = sym.every(sym.at_most(0, low), sym.at_most(high, end.buffer.size))
    return sym.either(sym.equal(end.count, 0), inside)


class StepWriter:
    """Appends steps at the graph's present location. Their conditions become its checks."""

    def __init__(self, graph: Graph, program: LoweredProgram) -> None:
        self.graph, self.program = graph, program
        self._checked_shapes = {source.value.shape for source in graph.inputs}

    def emit(self, step: Step) -> None:
        step.location = self.graph.location
        self.program.sections[-1].steps.append(step)

    def copy(
        self, source: BufferSlice, reason: str, target: BufferSlice | None = None
    ) -> BufferSlice:
        """Emits a copy thunk, by default to a new buffer."""
        target = target or BufferSlice.new(source.type, source.device)
        inside = sym.every(_lies_within_buffer(source), _lies_within_buffer(target))
        self.graph.require(inside, "a copy would pass the end of its buffer")
        self.emit(copy_thunk(source, target, reason))
        return target

    def dense(self, operand: BufferSlice, reason: str) -> BufferSlice:
        """Returns `operand`, or a copy if it is strided. A constant is copied at compile time."""
        if operand.layout.is_dense:
            return operand
        data = operand.buffer.data
        if data is not None and operand.device == CPU:
            whole = BufferSlice.of_array(data)
            if (operand.dtype, operand.layout) == (whole.dtype, whole.layout):
                return BufferSlice.of_array(np.ascontiguousarray(data))
        return self.copy(operand, reason)

    def clean(self, slices: Sequence[BufferSlice], only_if: Int = 1) -> None:
        """Emits one `AtomicAddrClean` task, which zeroes dense slices of one device on each run."""
        if not slices:
            return
        ranges = [word for x in slices for word in (x, x.size)]
        size = only_if * sum(x.size for x in slices)
        device = slices[0].device
        step = target_of(device).clean(device, ranges, size)
        step.name, step.category, step.writes = "AtomicAddrClean", "clean", slices
        self.emit(step)

    def check_size(self, shape: Shape) -> None:
        """Adds a check that a tensor's bytes cannot overflow, in floats since integers wrap."""
        if shape in self._checked_shapes:
            return
        self._checked_shapes.add(shape)
        count: sym.Number = 1.0
        for size in shape:
            count = sym.apply(
                Opcode.FLOAT_MULTIPLY, count, sym.apply(Opcode.TO_FLOAT, sym.maximum(size, 1))
            )
        # Room for the widest element, and for a sum of many buffers.
        fits = sym.apply(Opcode.FLOAT_LESS, count, float(sym.SIZE_LIMIT >> 8))
        self.graph.require(fits, "a result of {:.3g} elements is too large", count)
