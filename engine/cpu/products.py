"""Matrix products: packing of weights and tiling, and the split of a sparse one among threads."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from ...abi import PARALLEL_WORK, WORD, record
from ...errors import InputError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.layout import Layout
from ...graph.ops.linalg import SparseProduct
from ...graph.shapes import TensorType, is_static
from ...graph.symbolic import Int
from ...jit_kernels.layouts import arguments as blocks
from ...jit_kernels.layouts.host import host
from ...jit_kernels.layouts.linalg import SPARSE
from ..lowering.emitter import Emitter, lowers
from ..lowering.immediate import run_now
from ..native.allocation import allocate
from ..native.routines import built_in
from ..plan.failures import Fault
from ..store import weights
from ..targets.kernels import Format
from ..tasks.axes import axes_of, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .loops import epilogue_of

# The rows of this many tiles stay in the second-level cache, from panel to panel and to epilogue,
# unless they are longer than this in all.
_MOST_BLOCK_TILES = 32
_MOST_BLOCK_BYTES = 1 << 19
_LEAST_BLOCK_TILES = 6
_ENTRY_CYCLES = 3
# The rows of a sparse matrix differ in length, so threads take many small blocks of them.
_SPARSE_BLOCKS = 16
# Multiply-adds that make a block long beside the cost of claiming it.
_BLOCK_WORK = 1 << 18
# Reading a row of `b` from memory takes as long as multiplying it into this many rows of `a`.
_LEAST_ROWS = 4
# A matrix that is read where it lies needs long runs for the hardware to prefetch. They are as long
# as the threads leave them, within these numbers of panels.
_DIRECT_PANELS = 4, 128
# An operand is worth rearranging first if each of its elements is used this often.
_LEAST_USES = 96
# Rows times depth, up to which a product has too little work for register tiles.
_MOST_SMALL = 64
_BLOCK_MATRICES = 256


class _Tiling(NamedTuple):
    """The fields of `blocks.MATMUL` that divide the work."""

    block_matrices: Int
    block_rows: Int
    block_panels: Int


def _panel_width(x: BufferSlice) -> int:
    return blocks.PANEL_VECTORS * host().vector_bytes // x.dtype.itemsize


def _tiling(
    a: BufferSlice, rows: Int, columns: Int, is_packed: Int, is_symmetric: Int, threads: Int
) -> _Tiling:
    depth, width, tile = sym.maximum(a.shape[-1], 1), _panel_width(a), host().tile_rows
    fitting = _MOST_BLOCK_BYTES // (tile * a.dtype.itemsize * depth)
    most = sym.clamp(fitting, _LEAST_BLOCK_TILES, _MOST_BLOCK_TILES) * tile
    parts = sym.maximum(sym.ceil_divide(rows, most), 1)
    block_rows = sym.maximum(sym.ceil_divide(rows, parts * tile), 1) * tile
    panel_work = sym.clamp(rows, _LEAST_ROWS, block_rows) * depth * width
    block_panels = sym.maximum(_BLOCK_WORK // panel_work, 1)

    def run_of(size: Int) -> Int:
        return sym.clamp(sym.ceil_divide(size, threads * width), *_DIRECT_PANELS)

    is_direct = sym.every(sym.at_most(rows, blocks.DIRECT_ROWS), 1 - is_packed)
    block_panels = sym.select(is_direct, sym.maximum(block_panels, run_of(columns)), block_panels)
    is_turned = sym.every(sym.equal(columns, 1), sym.equal(a.layout.strides[-2], 1))
    block_rows = sym.select(is_turned, run_of(rows) * width, block_rows)
    side = math.lcm(_LEAST_BLOCK_TILES * tile, width)
    is_small = sym.every(
        sym.at_most(columns, host().lanes), sym.at_most(rows * depth, _MOST_SMALL), 1 - is_packed
    )
    return _Tiling(
        is_small * _BLOCK_MATRICES,
        sym.select(is_symmetric, side, block_rows),
        sym.select(is_symmetric, side // width, block_panels),
    )


def _first_matrix(x: BufferSlice, rows: Int, columns: Int) -> BufferSlice:
    return x.with_layout(Layout((1, rows, columns), (0, *x.layout.strides[-2:]), x.layout.offset))


def _is_transpose(a: BufferSlice, b: BufferSlice) -> bool:
    *batch, down, across = zip(a.shape, a.strides, strict=True)
    same_start = a.buffer is b.buffer and a.offset == b.offset
    return same_start and [*batch, across, down] == [*zip(b.shape, b.strides, strict=True)]


@lowers(ops.MatMul, dtypes=["float32", "float64", "int32", "int64", "uint32", "uint64"])
def lower_matmul(
    emitter: Emitter, op: ops.MatMul, a: BufferSlice, b: BufferSlice, *others: BufferSlice
) -> BufferSlice:
    out = emitter.new_result()
    *batch, rows, columns = out.shape
    depth, size, width = a.shape[-1], out.dtype.itemsize, _panel_width(out)
    a, b = a.broadcast_to((*batch, rows, depth)), b.broadcast_to((*batch, b.shape[-2], columns))
    *a_batch, a_down, a_across = a.strides
    *b_batch, b_down, b_across = b.strides

    # Batch axes that share `b` and continue the rows of `a` are just more rows.
    axes = merged(axes_of((*batch, rows), [(*a_batch, a_down), (*b_batch, 0)]))
    if axes and axes[-1].strides[1] == 0:
        rows, (a_down, _) = axes.pop()
    matrices = sym.product(axis.size for axis in axes)

    is_square = _is_transpose(a, b) and rows == columns
    is_symmetric = sym.less(_LEAST_USES, rows) if is_square else 0

    # Where Bind finds that rearranging an operand does not pay, the copy has no elements.
    panels, dense_a = b, a
    is_packed: Int = 0
    is_copied: Int = 0
    if all(axis.strides[1] == 0 for axis in axes):
        is_packed = sym.less(blocks.DOT_LIMIT, columns)
        if not is_fixed(_first_matrix(b, *b.shape[-2:])):
            is_packed = sym.every(is_packed, sym.at_most(_LEAST_USES, matrices * rows))
    if is_packed != 0:
        panels = packed(emitter, _first_matrix(b, b.shape[-2], is_packed * columns), width)
        b_down = sym.select(is_packed, width * size, b_down)
        b_across = sym.select(is_packed, b.shape[-2] * size, b_across)
    if not axes and rows == a.shape[-2] and a_across != size:
        is_copied = sym.every(sym.at_most(_LEAST_USES, columns), sym.less(blocks.DOT_LIMIT, rows))
    if is_copied != 0:
        dense_a = emitter.copy(_first_matrix(a, is_copied * rows, depth), "for dense rows")
        a_down = sym.select(is_copied, depth * size, a_down)
        a_across = sym.select(is_copied, size, a_across)

    # So that the plan does not keep weights beside their panels.
    b = panels if is_packed == 1 else b
    tiling = _tiling(a, rows, columns, is_packed, is_symmetric, emitter.context.threads)
    pieces = sym.ceil_divide(rows, tiling.block_rows) * sym.ceil_divide(
        columns, tiling.block_panels * width
    )
    groups = sym.ceil_divide(matrices, sym.maximum(tiling.block_matrices, 1))

    tail: list[Word] = []
    for axis in axes:
        tail += record(blocks.MATMUL_AXIS, size=axis.size, a=axis.strides[0], b=axis.strides[1])
    epilogue: Word = 0
    epilogue_offset = blocks.MATMUL.itemsize + len(tail) * WORD
    if op.epilogue:
        operands = [*others[: op.position], out, *others[op.position :]]
        epilogue, its_block = epilogue_of(op.epilogue, operands, out)
        tail += its_block
    arguments = record(
        blocks.MATMUL,
        a=a,
        b=b,
        dense_a=dense_a,
        panels=panels,
        out=out,
        matrices=matrices,
        rows=rows,
        columns=columns,
        depth=depth,
        a_row_stride=a_down,
        a_depth_stride=a_across,
        b_depth_stride=b_down,
        b_column_stride=b_across,
        copied=is_copied,
        packed=is_packed,
        symmetric=is_symmetric,
        **tiling._asdict(),
        epilogue=epilogue,
        epilogue_offset=epilogue_offset,
        batch_rank=len(axes),
    )
    work = (
        matrices * sym.maximum(rows, _LEAST_ROWS) * columns * depth // multiply_adds_per_cycle(size)
    )
    shape = "vector" if 1 in (rows, columns) and is_packed == 0 else "any"
    routine = built_in("cpu.matmul", "matmul", out.dtype.name, shape)
    reads = [a, b, dense_a, panels, *others]
    emitter.emit(
        Task(
            name=op.name,
            routine=routine,
            arguments=arguments + tail,
            reads=reads,
            writes=[out],
            blocks=sym.select(sym.less(0, tiling.block_matrices), groups, matrices * pieces),
            work=work,
        )
    )
    return out


def multiply_adds_per_cycle(itemsize: int) -> int:
    return 2 * host().vector_bytes // itemsize


def packed(emitter: Emitter, matrices: BufferSlice, width: int) -> BufferSlice:
    """[count, depth, columns] as zero-padded panels [count * panels, depth, width].

    Constants are packed once, for all variants. Anything else is packed by a task.
    """
    count, depth, columns = matrices.shape
    shape = count * sym.ceil_divide(columns, width), depth, width
    if not is_fixed(matrices):
        out = BufferSlice.new(TensorType(matrices.dtype, shape))
        emitter.emit(_pack(matrices, out))
        return out
    constants, source = emitter.context.constants, matrices.buffer
    key = source.address + matrices.offset, matrices.dtype, matrices.shape, matrices.strides, width
    entries = constants.packed
    if key not in entries or entries[key][0]() is None:
        sizes: Any = shape
        size = math.prod(sizes) * matrices.dtype.itemsize
        panels = allocate(size)[:size].view(matrices.dtype).reshape(sizes)
        run_now([_pack(matrices, BufferSlice.of_array(panels))])
        # Weakly, so that weights which a pass made go once they are packed.
        entries[key] = weakref.ref(_owner(source.data)), weights.keep(panels)
    return BufferSlice.of_array(entries[key][1])


def _owner(view: Any) -> np.ndarray:
    """The array that lives as long as any view of this memory."""
    owner = view
    while (view := getattr(view, "base", None)) is not None:
        owner = view if isinstance(view, np.ndarray) else owner
    return owner


def is_fixed(operand: BufferSlice) -> bool:
    """Whether its elements are known at compile time."""
    numbers = operand.offset, *operand.shape, *operand.strides
    return operand.buffer.data is not None and is_static(numbers)


def _pack(matrices: BufferSlice, out: BufferSlice) -> Task:
    matrix_stride, down, across = matrices.strides
    arguments = record(
        blocks.PACK,
        matrix=matrices,
        out=out,
        depth=matrices.shape[1],
        columns=matrices.shape[2],
        width=out.shape[2],
        matrix_stride=matrix_stride,
        depth_stride=down,
        column_stride=across,
    )
    return Task(
        name="Pack",
        routine=built_in("cpu.matmul", "pack", out.dtype.name),
        arguments=arguments,
        reads=[matrices],
        writes=[out],
        blocks=out.shape[0],
        work=out.count,
    )


@lowers(SparseProduct, formats=[Format.DENSE])
def lower_sparse(emitter: Emitter, op: SparseProduct, *operands: BufferSlice) -> BufferSlice:
    (data, major, minor, x), out = operands, emitter.new_result()
    (columns, width), entries, threads = x.shape, data.count, emitter.context.threads
    work, is_scattered = (entries + op.rows) * width * _ENTRY_CYCLES, op.layout != "csr"
    parts = _SPARSE_BLOCKS * threads
    if is_scattered:  # Each part clears a result of its own, which must not be most of its work.
        parts = sym.clamp(entries // sym.maximum(2 * op.rows, 1), 1, threads)
    parts = sym.select(sym.less(work, PARALLEL_WORK), 1, parts)
    partials = BufferSlice.new(TensorType(out.dtype, (is_scattered * (parts - 1), *out.shape)))
    arguments = record(
        SPARSE,
        data=data,
        major=major,
        minor=minor,
        x=x,
        out=out,
        partials=partials,
        rows=op.rows,
        columns=columns,
        entries=entries,
        width=width,
        parts=parts,
    )
    dtype, module = out.dtype.name, "cpu.linalg.sparse"
    task = Task(
        name=op.name,
        routine=built_in(module, "multiply", op.layout, dtype, minor.dtype.name),
        arguments=arguments,
        reads=list(operands),
        writes=[out, partials],
        blocks=parts,
        work=work,
        failure=Fault(InputError, "an index of the sparse matrix is out of range"),
    )
    emitter.emit(task)
    if is_scattered:
        total = Task(
            name="add partial products",
            routine=built_in(module, "add_partials", dtype),
            arguments=arguments,
            reads=[out, partials],
            writes=[out],
            blocks=sym.less(1, parts) * parts,
            work=partials.count,
        )
        emitter.emit(total)
    return out
