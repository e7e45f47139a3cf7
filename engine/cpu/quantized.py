"""Products with narrow weights: the width of panels, tiling, and the epilogue that ends them."""

from __future__ import annotations

from ...abi import WORD, record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders.fusions import identity
from ...graph.ops.quantized import LookUp, QuantizedProduct, RoundBlocks
from ...jit_kernels.layouts import quantized as blocks
from ...jit_kernels.layouts.arguments import WALK
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..targets.kernels import Format
from ..tasks.axes import Axis, axes_of, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .loops import epilogue_of_sums
from .products import multiply_adds_per_cycle, packed
from .sliding import with_dense_channels
from .window_products import block_of, panel_vectors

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
        runs, run = merged(axes[rank:]), Axis(4, (1,))
        vectors = next(n for n in range(most, 0, -1) if -(-columns // lanes) % n == 0)
    else:
        *runs, run = merged([*axes[rank:], Axis(run_bytes, (1,))])
        vectors = panel_vectors(columns // op.groups, lanes, most)
    run_count = sym.product(axis.size for axis in runs)
    walks = [nest or [Axis(1, (0,))] for nest in (merged(axes[:rank]), runs)]

    width, rows = vectors * lanes, sym.product(out.shape[:-1])
    panels = op.groups * sym.ceil_divide(columns // op.groups, width)
    tile = blocks.tile_rows(vectors, op.format.name, x.dtype.name)
    block_rows, block_panels = block_of(rows, panels, depth, width, tile, 4)
    matrices = words.layout.reshape((op.groups, columns // op.groups, depth))
    assert matrices is not None
    filters = packed(emitter, words.with_layout(ops.Transpose((0, 2, 1)).layout(matrices)), width)

    tail: list[Word] = []
    for size, [stride] in (axis for nest in walks for axis in nest):
        tail += record(WALK, size=size, stride=stride)
    finish = op.epilogue or identity(out.type)
    epilogue, its_block = epilogue_of_sums(finish, others, op.position, out)
    kernel = *op.format, x.dtype.name, vectors
    arguments = record(
        blocks.QUANTIZED_PRODUCT,
        image=x,
        words=filters,
        multiply=built_in("cpu.quantized.product", "panel_sums", *kernel),
        width=width,
        rows=rows,
        columns=columns,
        depth=depth,
        runs=run_count,
        run_bytes=run.size,
        groups=op.groups,
        group_stride=run_bytes,
        panel_stride=width if is_depthwise else 0,
        row_rank=len(walks[0]),
        run_rank=len(walks[1]),
        block_rows=block_rows,
        block_panels=block_panels,
        # Of the weights and the rows, the larger is read only once.
        panels_first=sym.less(rows * run_bytes * op.groups, 4 * depth * columns),
        epilogue=epilogue,
        epilogue_offset=blocks.QUANTIZED_PRODUCT.itemsize + len(tail) * WORD,
    )
    steps = sym.maximum(rows * run_count * run.size // 4, _LEAST_ROWS * depth)
    task = Task(
        name=op.name,
        routine=built_in("cpu.quantized.product", "multiply"),
        arguments=[*arguments, *tail, *its_block],
        reads=[x, filters, *others],
        writes=[out],
        blocks=sym.ceil_divide(rows, block_rows) * sym.ceil_divide(panels, block_panels),
        work=steps * panels * width // multiply_adds_per_cycle(4) + out.count // 4,
    )
    emitter.emit(task)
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
