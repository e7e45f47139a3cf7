"""Elementwise ops and reductions: the loop nest over their operands, and its tiling."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Graph, Op
from ...graph.shapes import TensorType
from ...jit_kernels.layouts.host import host
from ..codegen.loop_writer import reduces
from ..codegen.nests import LOOP_OPS, Nest, nests_of, with_longer_columns
from ..codegen.source import Source
from ..codegen.vector_loops import TILE_COLUMNS, VectorLoops, can_split, is_costly, work_of
from ..lowering.emitter import Emitter, lowers
from ..native.routines import Routine, generated
from ..targets.kernels import REAL
from ..tasks.axes import axes_of, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# Long beside the cost of claiming a block, and short enough to even out between threads.
_BLOCK_ELEMENTS = 4096
# Threads that wrote neighbouring columns of a reduction would read the same cache lines.
_LEAST_BLOCK_COLUMNS = 64
# Of a reduction to one value. It does not depend on the threads, and so neither does the result.
_PART_ELEMENTS = 32768


@lowers(*LOOP_OPS, dtypes=[*REAL, "bfloat16"])
def lower_loop(emitter: Emitter, op: Op, *operands: BufferSlice) -> list[BufferSlice]:
    return emitter.fuse(operands, functools.partial(_emit_loop, emitter))


def _emit_loop(
    emitter: Emitter, op: ops.Fused, reads: Sequence[BufferSlice], writes: Sequence[BufferSlice]
) -> None:
    for found, is_chosen in nests_of(op.body, [*reads, *writes], host().lanes):
        nest = with_longer_columns(found, host().lanes) if is_costly(op.body) else found
        is_whole = nest.along and not nest.rows and can_split(op.body, nest)
        tasks = (_in_parts if is_whole else _in_tiles)(op, nest, reads, writes)
        tasks[0].work = work_of(op.body, nest)
        for task in tasks:
            task.blocks *= is_chosen
            emitter.emit(task)


def _in_tiles(
    op: ops.Fused, nest: Nest, reads: Sequence[BufferSlice], writes: Sequence[BufferSlice]
) -> list[Task]:
    depth, columns = sym.maximum(nest.depth, 1), nest.columns.size
    across = sym.maximum(_BLOCK_ELEMENTS // depth // _LEAST_BLOCK_COLUMNS, 1) * _LEAST_BLOCK_COLUMNS
    if not nest.along and can_split(op.body, nest):
        # Long rows stream best, but a single tile would leave the other threads nothing.
        halves = sym.ceil_divide(columns, 2 * _LEAST_BLOCK_COLUMNS) * _LEAST_BLOCK_COLUMNS
        across = sym.clamp(halves, 4 * _LEAST_BLOCK_COLUMNS, TILE_COLUMNS)
    down = sym.maximum(_BLOCK_ELEMENTS // (depth * sym.clamp(columns, 1, across)), 1)
    writer = VectorLoops(Source(), op.body, nest)
    task = Task(
        name=op.name,
        routine=generated(op.name, writer.kernel(down, across)),
        arguments=[*reads, *writes, *writer.source.numbers.values()],
        reads=reads,
        writes=writes,
        blocks=sym.ceil_divide(nest.row_count, down) * sym.ceil_divide(columns, across),
        work=0,
    )
    return [task]


def _in_parts(
    op: ops.Fused, nest: Nest, reads: Sequence[BufferSlice], writes: Sequence[BufferSlice]
) -> list[Task]:
    outer, *inner = nest.reduced
    chunk = sym.maximum(_PART_ELEMENTS // sym.maximum(sym.product(x.size for x in inner), 1), 1)
    parts, writer = sym.ceil_divide(outer.size, chunk), VectorLoops(Source(), op.body, nest)
    shape = parts, sum(map(reduces, op.body.nodes))
    totals = BufferSlice.new(TensorType(np.dtype(np.int64), shape))
    routine = generated(op.name, writer.split_kernel(chunk))
    first, last = (
        Task(
            routine=routine,
            arguments=[*reads, *writes, totals, is_last, *writer.source.numbers.values()],
            blocks=1 if is_last else parts,
            work=parts,
        )
        for is_last in (0, 1)
    )
    first.name, first.reads, first.writes = op.name, reads, [totals]
    last.name, last.reads, last.writes = "join parts", [*reads, totals], writes
    return [first, last]


def epilogue_of(
    op: ops.Fused, inputs: Sequence[BufferSlice], out: BufferSlice
) -> tuple[Routine, list[Word]]:
    """A function that applies `op` to some rows and columns of a product, and its block."""
    *rows, columns = axes_of(out.shape, [s.broadcast_to(out.shape).strides for s in (*inputs, out)])
    writer = VectorLoops(Source(), op.body, Nest(merged(rows), columns, [], along=False))
    return generated(op.name, writer.epilogue()), [*inputs, out, *writer.source.numbers.values()]


def epilogue_of_sums(
    body: Graph, others: Sequence[BufferSlice], position: int, out: BufferSlice
) -> tuple[Routine, list[Word]]:
    """Like `epilogue_of`, where each call is told where to find operand number `position`."""
    strides = [operand.broadcast_to(out.shape).strides for operand in (*others, out)]
    along = body.inputs[position].value.dtype.itemsize
    strides.insert(position, (*[0] * (len(out.shape) - 1), along))
    *rows, columns = axes_of(out.shape, strides)
    writer = VectorLoops(Source(), body, Nest(merged(rows), columns, [], along=False))
    routine = generated("epilogue", writer.epilogue_of_sums(position))
    addresses: list[Word] = [*others[:position], 0, *others[position:], out]
    return routine, [*addresses, *writer.source.numbers.values()]
