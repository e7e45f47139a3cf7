"""Elementwise ops and reductions: the loop nest over their operands, and its tiling."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Node, Op
from ...jit_kernels.layouts.host import host
from ..devices.kernels import REAL
from ..lowering.emitter import Emitter, lowers
from ..lowering.loop_nests import LOOP_OPS, nest_of
from ..lowering.loop_source import LoopWriter, Nest
from ..native.routines import Routine, generated
from ..tasks.axes import axes_of, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# Long beside the cost of claiming a block, and short enough to even out between threads.
_BLOCK_ELEMENTS = 4096
# Threads that wrote neighbouring columns of a reduction would read the same cache lines.
_LEAST_BLOCK_COLUMNS = 64


@lowers(*LOOP_OPS, dtypes=[*REAL, "bfloat16"])
def lower_loop(emitter: Emitter, op: Op, *operands: BufferSlice) -> BufferSlice:
    op, inputs = emitter.as_fusion(operands)
    part = emitter.result_in_concatenation()
    out = part or emitter.new_result()
    nest = nest_of(op, [*inputs, out])
    writer = LoopWriter(op.body, nest)
    depth = sym.maximum(sym.product(axis.size for axis in nest.reduced), 1)
    rows, columns = sym.product(axis.size for axis in nest.rows), nest.columns.size
    across = sym.maximum(_BLOCK_ELEMENTS // depth // _LEAST_BLOCK_COLUMNS, 1) * _LEAST_BLOCK_COLUMNS
    down = sym.maximum(_BLOCK_ELEMENTS // (depth * sym.clamp(columns, 1, across)), 1)
    source, numbers = writer.kernel(rows, down, across)
    if not (part or writer.uses_output_as_scratch):
        out = emitter.result_over(inputs)

    cycles = len(inputs) + sum(map(_cost, op.body.nodes))
    task = Task(
        name=op.name,
        routine=generated(op.name, source),
        arguments=[*inputs, out, *numbers],
        reads=inputs,
        writes=[out],
        blocks=sym.ceil_divide(rows, down) * sym.ceil_divide(columns, across),
        work=rows * columns * depth * cycles // host().lanes,
    )
    emitter.emit(task)
    return out


def epilogue_of(
    op: ops.Fused, inputs: Sequence[BufferSlice], out: BufferSlice
) -> tuple[Routine, list[Word]]:
    """A function that applies `op` to some rows and columns of a product, and its block."""
    *rows, columns = axes_of(out.shape, [s.broadcast_to(out.shape).strides for s in (*inputs, out)])
    source, numbers = LoopWriter(op.body, Nest(merged(rows), columns, [], along=False)).epilogue()
    return generated(op.name, source), [*inputs, out, *numbers]


def _cost(node: Node) -> int:
    return ops.FUNCTIONS[node.op.function].cost if isinstance(node.op, ops.Elementwise) else 1
