"""Runs tasks at once, without a plan: for constants, whose sizes are all known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...base.device_names import CPU
from ...graph.ir import Graph, Node
from ..native.allocation import allocate
from ..native.ffi import native
from ..native.routines import Routine
from ..tasks.blocks import as_array
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.program import LoweredProgram
from ..tasks.steps import Step, Task
from .context import LoweringContext
from .lowering import Lowering


def run_now(tasks: Sequence[Step]) -> None:
    """Runs `tasks` on this thread. Each buffer that has no data yet gets its own."""
    for task in tasks:
        assert isinstance(task, Task) and isinstance(task.routine, Routine)
        for word in task.arguments:
            if isinstance(word, BufferSlice):
                _memory_of(word.buffer)
        block, kernel = as_array(task.arguments), native(task.routine)
        if task.blocks and (status := kernel(block.ctypes.data, 0, task.blocks)):
            assert task.failure is not None
            raise task.failure(task.location, status, block)


def evaluate_constant(graph: Graph, node: Node, context: LoweringContext) -> np.ndarray:
    """Computes a node whose operands are constants, with the kernel that a run would use."""
    program = LoweredProgram()
    lowering = Lowering(
        Graph(graph.shapes, location=node.location), replace(context, probes=(), threads=1), program
    )
    [result] = lowering.lower(replace(node, device=CPU))
    result = result if result.fills_buffer else lowering.writer.copy(result, "a constant")
    run_now(program.sections[0].steps)
    return np.ndarray(result.shape, result.dtype, _memory_of(result.buffer))  # type: ignore[arg-type]


def _memory_of(buffer: Buffer) -> np.ndarray:
    if buffer.data is None:
        assert isinstance(buffer.size, int)
        buffer.data = allocate(buffer.size)
        buffer.address = buffer.data.ctypes.data
    return buffer.data
