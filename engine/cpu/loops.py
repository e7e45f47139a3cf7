"""Elementwise ops and reductions: the loop nest over their operands, and its tiling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.shapes import with_rank
from ...graph.symbolic import Int
from ...jit_kernels.host import host
from ..axes import Axis, axes_of, lengthened, merged
from ..lowering import Lowering
from ..registry import REAL, kernel_for
from ..routines import Routine, generated
from ..tasks import Slice, Task, Word
from .loop_source import LoopWriter, Nest

# Long beside the cost of claiming a block, and short enough to even out between threads.
_BLOCK_ELEMENTS = 4096
# Threads that wrote neighbouring columns of a reduction would read the same cache lines.
_LEAST_BLOCK_COLUMNS = 64


@kernel_for(
    ops.Fused,
    ops.Elementwise,
    ops.Cast,
    ops.Reduce,
    ops.Softmax,
    ops.LayerNorm,
    device="cpu",
    dtypes=REAL,
)
def lower_loop(lowering: Lowering, node: Any, *operands: Slice) -> Slice:
    op, inputs = node.op, list(operands)
    if not isinstance(op, ops.Fused):
        op, values = ops.Fused.of(lowering.graph, [node])
        known = dict(zip(node.inputs, operands, strict=True))
        inputs = [known.get(value) or lowering.slice_of(value) for value in values]

    out = Slice.new(node.output.type)
    nest = _nest(op, [*inputs, out])
    writer = LoopWriter(op.body, nest)
    depth = sym.maximum(sym.product(axis.size for axis in nest.reduced), 1)
    rows, columns = sym.product(axis.size for axis in nest.rows), nest.columns.size
    across = sym.maximum(_BLOCK_ELEMENTS // depth // _LEAST_BLOCK_COLUMNS, 1) * _LEAST_BLOCK_COLUMNS
    down = sym.maximum(_BLOCK_ELEMENTS // (depth * sym.clamp(columns, 1, across)), 1)
    source, numbers = writer.kernel(rows, down, across)
    if not writer.uses_output_as_scratch:
        out = lowering.reusing(inputs, node.output)

    cycles = len(inputs) + sum(map(_cost, op.body.nodes))
    task = Task(
        op.name,
        generated(op.name, source),
        [*inputs, out, *numbers],
        reads=inputs,
        writes=[out],
        blocks=sym.ceil_divide(rows, down) * sym.ceil_divide(columns, across),
        work=rows * columns * depth * cycles // host().lanes,
    )
    lowering.emit(task)
    return out


def epilogue_of(op: ops.Fused, inputs: Sequence[Slice], out: Slice) -> tuple[Routine, list[Word]]:
    """A function that applies `op` to some rows and columns of a product, and its block."""
    *rows, columns = axes_of(out.shape, [s.broadcast_to(out.shape).strides for s in (*inputs, out)])
    source, numbers = LoopWriter(op.body, Nest(merged(rows), columns, [], along=False)).epilogue()
    return generated(op.name, source), [*inputs, out, *numbers]


def _cost(node: Any) -> int:
    return ops.FUNCTIONS[node.op.function].cost if isinstance(node.op, ops.Elementwise) else 1


def _nest(op: ops.Fused, operands: Sequence[Slice]) -> Nest:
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
