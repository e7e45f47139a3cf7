"""Fused loops: their tiling, and their forms as epilogues."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Op
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.host import host
from ..codegen.cpu_loops import TILE_COLUMNS, CpuLoops, is_costly, streams_rows, work_of
from ..codegen.formulas import can_split, outer_reductions
from ..codegen.kernels import KernelBuilder
from ..codegen.nests import LOOP_OPS, Nest, depth_of, nests_of, pointwise_nest, with_longer_columns
from ..lowering.emitter import Emitter, lowers
from ..native.routines import Routine
from ..targets.kernels import REAL
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# The elements of a block: long beside the cost of claiming it, yet short enough to balance threads.
_BLOCK_ELEMENTS = 4096
# Threads that wrote neighbouring columns of a reduction would read the same cache lines.
_LEAST_BLOCK_COLUMNS = 64
# The elements of one part of a reduction to one value. It does not depend on the threads, and so
# neither does the result.
_PART_ELEMENTS = 32768


@lowers(*LOOP_OPS, dtypes=[*REAL, "bfloat16"])
def lower_loop(emitter: Emitter, op: Op, *operands: BufferSlice) -> list[BufferSlice]:
    return emitter.fuse(operands, functools.partial(emit_loop, emitter))


def emit_loop(
    emitter: Emitter, op: ops.Fused, reads: Sequence[BufferSlice], writes: Sequence[BufferSlice]
) -> None:
    formula, lanes = op.formula, host().lanes
    for found, is_chosen in nests_of(formula, [*reads, *writes], emitter.example, lanes):
        nest = with_longer_columns(formula, found, lanes) if is_costly(formula) else found
        is_whole = nest.along and not nest.rows and can_split(formula)
        if is_whole:
            tasks = _in_parts(op, nest, reads, writes)
        else:
            tasks = _in_tiles(op, nest, reads, writes, emitter.context.threads)
        tasks[0].work = work_of(formula, nest)
        for task in tasks:
            task.blocks *= is_chosen
            emitter.emit(task)


def _tile_of(op: ops.Fused, nest: Nest, threads: Int) -> tuple[Int, Int]:
    """Returns the rows and columns of the tile that one block computes."""
    depth, columns = depth_of(op.formula), nest.columns.size
    if op.formula.scatters:  # A scatter is one block, so that the last of several writes wins.
        return sym.maximum(nest.row_count, 1), sym.maximum(columns, 1)
    across = sym.maximum(_BLOCK_ELEMENTS // depth // _LEAST_BLOCK_COLUMNS, 1) * _LEAST_BLOCK_COLUMNS
    if streams_rows(op.formula, nest):
        # Long rows stream best, but a single tile would leave the other threads nothing.
        share = sym.ceil_divide(columns, threads * _LEAST_BLOCK_COLUMNS) * _LEAST_BLOCK_COLUMNS
        across = sym.clamp(share, 4 * _LEAST_BLOCK_COLUMNS, TILE_COLUMNS)
    return sym.maximum(_BLOCK_ELEMENTS // (depth * sym.clamp(columns, 1, across)), 1), across


def _in_tiles(
    op: ops.Fused,
    nest: Nest,
    reads: Sequence[BufferSlice],
    writes: Sequence[BufferSlice],
    threads: Int,
) -> list[Task]:
    kernel, (down, across) = KernelBuilder(), _tile_of(op, nest, threads)
    loops = CpuLoops(kernel, op.formula, nest, list(map(kernel.address, (*reads, *writes))))
    task = Task(
        name=op.name,
        routine=loops.in_tiles(op.name, down, across),
        arguments=kernel.arguments,
        reads=reads,
        writes=writes,
        blocks=sym.ceil_divide(nest.row_count, down) * sym.ceil_divide(nest.columns.size, across),
        work=0,
        failure=kernel.failure,
    )
    return [task]


def _in_parts(
    op: ops.Fused, nest: Nest, reads: Sequence[BufferSlice], writes: Sequence[BufferSlice]
) -> list[Task]:
    reductions = outer_reductions(op.formula)
    length = nest.passes[frozenset(reductions[0].over)][0].size
    chunk = sym.maximum(_PART_ELEMENTS * length // depth_of(op.formula), 1)
    if len(nest.passes) == 1:
        [[_, *inner]] = nest.passes.values()
        chunk = sym.maximum(_PART_ELEMENTS // sym.maximum(sym.product(x.size for x in inner), 1), 1)
    parts, kernel = sym.ceil_divide(length, chunk), KernelBuilder()
    totals = BufferSlice.new(TensorType(np.dtype(np.int64), (parts, len(reductions))))
    is_last, place = kernel.number(0, "is_last"), kernel.address(totals)
    loops = CpuLoops(kernel, op.formula, nest, list(map(kernel.address, (*reads, *writes))))
    routine = loops.in_parts(op.name, place, is_last, chunk)
    first, last = (
        Task(
            routine=routine,
            arguments=[stage, *kernel.arguments[1:]],
            blocks=1 if stage else parts,
            work=parts,
            failure=kernel.failure,
        )
        for stage in (0, 1)
    )
    first.name, first.reads, first.writes = op.name, reads, [totals]
    last.name, last.reads, last.writes = "join parts", [*reads, totals], writes
    return [first, last]


def epilogue_of(
    op: ops.Fused, inputs: Sequence[BufferSlice], out: BufferSlice
) -> tuple[Routine, list[Word]]:
    """Returns a routine that applies `op` to a tile of a matmul's result, and its block."""
    kernel, arrays = KernelBuilder(), [*inputs, out]
    nest = pointwise_nest(
        op.formula, out.shape, [x.broadcast_to(out.shape).strides for x in arrays]
    )
    loops = CpuLoops(kernel, op.formula, nest, list(map(kernel.address, arrays)))
    return loops.as_epilogue(op.name), kernel.arguments


def epilogue_of_sums(
    op: ops.Fused, others: Sequence[BufferSlice], position: int, out: BufferSlice
) -> tuple[Routine, list[Word]]:
    """Like `epilogue_of`, where each call is told where to find operand number `position`."""
    kernel, formula = KernelBuilder(), op.formula
    strides = [operand.broadcast_to(out.shape).strides for operand in (*others, out)]
    [sums] = (x for x in formula.elements if x.array == position)
    strides.insert(position, (*[0] * (len(out.shape) - 1), sums.dtype.itemsize))
    words: list[Word] = [*others[:position], 0, *others[position:], out]
    nest = pointwise_nest(formula, out.shape, strides)
    loops = CpuLoops(kernel, formula, nest, list(map(kernel.address, words)), host().lanes)
    return loops.as_epilogue_of_sums(position), kernel.arguments
