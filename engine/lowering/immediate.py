"""Launches tasks at once, without a plan: for constants, whose sizes are all known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.ir import CPU, Graph, Node
from ..native import routines
from ..native.allocation import allocate
from ..native.ffi import native
from ..tasks.program import Program
from ..tasks.steps import BufferSlice, Word
from .lowering import Lowering, LoweringOptions


def launch(tasks: Sequence[Any]) -> None:
    """Runs `tasks` on this thread. Each buffer that has no data yet gets its own."""
    for task in tasks:
        block = np.array(list(map(_word, task.arguments)), np.int64)
        kernel = native(task.routine)
        if task.blocks and (status := kernel(block.ctypes.data, 0, task.blocks)):
            assert task.failure is not None
            raise task.failure(task.location, status, block)


def evaluate_constant(graph: Graph, node: Node, target: LoweringOptions) -> np.ndarray:
    """The result of a node whose operands are constants, from the kernel that a run would use."""
    program = Program()
    lowering = Lowering(
        Graph(graph.shapes, location=node.location), replace(target, probes=()), program
    )
    [result] = lowering.lower(replace(node, device=CPU))
    result = result if result.fills_buffer else lowering.copy(result, "a constant")
    launch(program.sections[0].steps)
    return np.ndarray(result.shape, result.dtype, _data(result))  # type: ignore[arg-type]


def _data(slice_: BufferSlice) -> np.ndarray:
    buffer = slice_.buffer
    if buffer.data is None:
        assert isinstance(buffer.size, int)
        buffer.data = allocate(buffer.size)
    return buffer.data


def _word(word: Word) -> object:
    if isinstance(word, BufferSlice):
        return _data(word).ctypes.data + word.offset
    return routines.address_of(word) if isinstance(word, routines.Routine) else word
