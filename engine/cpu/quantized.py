"""Lowers matmuls with quantised weights, the rounding of their rows, and table lookups."""

from __future__ import annotations

from ...base.abi import record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ops.quantized import LookUp, QuantizedProduct, RoundBlocks
from ...jit_kernels.layouts import quantized as blocks
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..targets.kernels import Format
from ..tasks.axes import StridedAxis, axes_of, merged
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .finishing import Finish
from .packing import packed
from .panel_products import Panels, Product, multiply_adds_per_cycle, panel_vectors
from .sliding import with_dense_channels

# Reading a word from memory takes as long as multiplying it into this many rows.
_LEAST_ROWS = 8
_ROUNDED_PER_BLOCK = 8192


@lowers(QuantizedProduct)
def lower_product(
    emitter: Emitter, op: QuantizedProduct, x: BufferSlice, words: BufferSlice, *others: BufferSlice
) -> BufferSlice:
    out, x = emitter.new_result(), with_dense_channels(emitter, x)
    (columns, depth), rank = words.shape, len(x.shape) - 1
    seen = x.with_layout(op.windows.layout(x.layout)) if op.windows else x
    *axes, _ = axes_of(seen.shape, [seen.strides])
    run_bytes = x.shape[-1] // op.groups * x.dtype.itemsize
    lanes, most = host().lanes, blocks.most_vectors()
    if is_depthwise := op.format.name == "depthwise":
        runs, run = merged(axes[rank:]), StridedAxis(4, (1,))
        vectors = next(n for n in range(most, 0, -1) if -(-columns // lanes) % n == 0)
    else:
        *runs, run = merged([*axes[rank:], StridedAxis(run_bytes, (1,))])
        vectors = panel_vectors(columns // op.groups, lanes, most)
    width, kernel = vectors * lanes, (*op.format, x.dtype.name, vectors)
    multiply = built_in("cpu.quantized.product", "panel_sums", *kernel)
    matrices = words.layout.reshape((op.groups, columns // op.groups, depth))
    assert matrices is not None
    filters = packed(emitter, words.with_layout(ops.Transpose((0, 2, 1)).layout(matrices)), width)
    product = Product(
        x,
        axes[:rank],
        runs,
        filters,
        depth,
        Panels(multiply, width, blocks.tile_rows(vectors, op.format.name, x.dtype.name), 4),
        Finish(out, op=op, others=others, sums_wait=True),
        op.groups,
        group_stride=run_bytes,
        row_bytes=run_bytes * op.groups,
        words={"run_bytes": run.size, "panel_stride": width if is_depthwise else 0},
    )
    read = sym.product(out.shape[:-1]) * sym.product(axis.size for axis in (*runs, run)) // 4
    steps = sym.maximum(read, _LEAST_ROWS * depth) * filters.shape[0] * width
    emitter.emit(product.task(steps // multiply_adds_per_cycle(4)))
    return out


@lowers(RoundBlocks, formats=[Format.DENSE])
def lower_rounding(emitter: Emitter, op: RoundBlocks, x: BufferSlice) -> BufferSlice:
    out, count, chunk = emitter.new_result(), x.count // op.block, _ROUNDED_PER_BLOCK // op.block
    task = Task(
        name=op.name,
        routine=built_in("cpu.quantized.product", "round_blocks"),
        arguments=record(
            blocks.ROUND_BLOCKS, source=x, target=out, count=count, length=op.block, chunk=chunk
        ),
        reads=[x],
        writes=[out],
        blocks=sym.ceil_divide(count, chunk),
        work=x.count,
    )
    emitter.emit(task)
    return out


@lowers(LookUp, formats=[Format.DENSE])
def lower_look_up(emitter: Emitter, op: LookUp, x: BufferSlice, table: BufferSlice) -> BufferSlice:
    out = emitter.result_over([x])
    task = Task(
        name=op.name,
        routine=built_in("cpu.quantized.tables", "look_up"),
        arguments=record(blocks.LOOK_UP, source=x, table=table, target=out, count=x.count),
        reads=[x, table],
        writes=[out],
        blocks=sym.ceil_divide(x.count, blocks.LOOKED_UP_PER_BLOCK),
        work=x.count // (8 if host().permutes_bytes else 1),
    )
    emitter.emit(task)
    return out
