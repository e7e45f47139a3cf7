"""Lowers matmuls: the choice of a method, and the split of a sparse one among threads."""

from __future__ import annotations

from typing import NamedTuple

from ...base.abi import PARALLEL_WORK, record
from ...errors import InputError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.layout import Layout
from ...graph.ops.linalg import SparseProduct
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import MATMUL, PANEL_VECTORS, Method
from ...jit_kernels.layouts.host import host
from ...jit_kernels.layouts.linalg import SPARSE
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..plan.failures import Fault
from ..targets.kernels import Format
from ..tasks.axes import StridedAxis, axes_of, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .finishing import Finish
from .packing import is_fixed, packed
from .panel_products import (
    BLOCK_WORK,
    LEAST_ROWS,
    Product,
    batch_words,
    multiply_adds_per_cycle,
    plain_panels,
)

_ENTRY_CYCLES = 3
# The rows of a sparse matrix differ in length, so threads take many small blocks of them.
_SPARSE_BLOCKS = 16
# With at most this many rows or columns, a product is a few dot products per row or column.
_DOT_LIMIT = 2
# Up to this many rows, a matrix that is not packed is read where it lies.
_FEW_ROWS = 24
# Such a matrix needs long runs for the hardware to prefetch. They are as long as the threads leave
# them, within these numbers of panels.
_DIRECT_PANELS = 4, 128
# The rows of a block of dot products stay in the second-level cache up to this many bytes.
_DOT_BYTES, _DOT_ROWS = 1 << 19, (48, 256)
# An operand is worth rearranging first if each of its elements is used this often.
_LEAST_USES = 96
# Rows times depth, up to which a product has too little work for register tiles.
_MOST_SMALL = 64
_BLOCK_MATRICES = 256


class _Operands(NamedTuple):
    """The operands of a matmul of `rows` rows, `a_down` bytes apart, at each `batch` position."""

    a: BufferSlice
    b: BufferSlice
    batch: list[StridedAxis]
    rows: Int
    a_down: Int

    @property
    def matrices(self) -> Int:
        return sym.product(axis.size for axis in self.batch)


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
    depth = a.shape[-1]
    a, b = a.broadcast_to((*batch, rows, depth)), b.broadcast_to((*batch, b.shape[-2], columns))
    (*a_batch, a_down, _), b_batch = a.strides, b.strides[:-2]

    # Batch axes that share `b` and continue the rows of `a` are just more rows.
    axes = merged(axes_of((*batch, rows), [(*a_batch, a_down), (*b_batch, 0)]))
    if axes and axes[-1].strides[1] == 0:
        rows, (a_down, _) = axes.pop()
    operands, finish = _Operands(a, b, axes, rows, a_down), Finish(out, op=op, others=others)

    is_packed: Int = 0
    if all(axis.strides[1] == 0 for axis in axes):
        is_packed = sym.less(_DOT_LIMIT, columns)
        if not is_fixed(_first_matrix(b, *b.shape[-2:])):
            is_packed = sym.every(is_packed, sym.at_most(_LEAST_USES, operands.matrices * rows))
    is_vector = 1 in (rows, columns) and is_packed == 0
    method = _method(operands, is_packed, is_vector)
    by_panels = 0 if is_vector else sym.either(is_packed, sym.equal(method, Method.PANELS.value))
    if by_panels != 0:
        emitter.emit(_panel_task(emitter, operands, finish, is_packed, by_panels))
    if by_panels != 1:
        task = _narrow_task(operands, finish, method, is_vector, emitter.context.threads)
        task.blocks *= 1 - by_panels
        emitter.emit(task)
    return out


def _direct_width(x: BufferSlice) -> int:
    """Returns the columns of a tile that reads its matrix in place."""
    return PANEL_VECTORS * host().vector_bytes // x.dtype.itemsize


def _method(operands: _Operands, is_packed: Int, is_vector: bool) -> Int:
    """Returns, for Bind to evaluate, the first `Method` that suits the sizes and strides."""
    (a, b, _, rows, a_down), every, at_most = operands, sym.every, sym.at_most
    (depth, columns), width = b.shape[-2:], _direct_width(a)
    a_along, a_across, b_along, b_across = (
        sym.equal(x, a.dtype.itemsize) for x in (a_down, a.strides[-1], *b.strides[-2:])
    )
    # A panel with so few columns would leave most lanes idle.
    is_narrow = sym.either(
        at_most(sym.minimum(rows, columns), _DOT_LIMIT),
        every(at_most(4 * columns, width), at_most(width, depth)),
    )
    conditions = {
        Method.PANELS: is_packed,
        Method.SMALL: every(at_most(columns, host().lanes), at_most(rows * depth, _MOST_SMALL)),
        Method.DOTS: every(is_narrow, a_across, b_along),
        Method.COLUMN: every(sym.equal(columns, 1), a_along, sym.less(1, rows)),
        Method.ROW: every(sym.equal(rows, 1), b_across, sym.less(1, columns)),
        Method.FEW_ROWS: every(at_most(rows, _FEW_ROWS), b_across, at_most(width, columns)),
    }
    method: Int = (Method.DOTS if is_vector else Method.PANELS).value
    for candidate, condition in reversed(conditions.items()):
        method = sym.select(condition, candidate.value, method)
    return method


def _panel_task(
    emitter: Emitter, operands: _Operands, finish: Finish, is_packed: Int, is_chosen: Int
) -> Task:
    """Returns the task of a matmul by panels, after emitting any packing or copy.

    Where Bind finds that rearranging an operand does not pay, its copy has no elements.
    """
    a, b, batch, rows, a_down = operands
    (depth, columns), (b_down, b_across), a_across = b.shape[-2:], b.strides[-2:], a.strides[-1]
    panels, dense_a, weights = plain_panels(b, columns), a, b
    _, width, _, size = panels
    if is_packed != 0:
        weights = packed(emitter, _first_matrix(b, depth, is_packed * columns), width)
    is_copied: Int = 0
    if not batch and rows == a.shape[-2] and a_across != size:
        is_copied = sym.every(
            is_chosen, sym.at_most(_LEAST_USES, columns), sym.less(_DOT_LIMIT, rows)
        )
    if is_copied != 0:
        dense_a = emitter.copy(_first_matrix(a, is_copied * rows, depth), "for dense rows")
    is_square = _is_transpose(a, b) and rows == columns
    product = Product(
        a,
        [StridedAxis(rows, (sym.select(is_copied, depth * size, a_down),))],
        [StridedAxis(depth, (sym.select(is_copied, size, a_across),))],
        weights,
        depth,
        panels,
        finish,
        row_bytes=depth * size,
        batch=batch,
        is_symmetric=sym.less(_LEAST_USES, rows) if is_square else 0,
        is_packed=is_packed,
        words={
            "dense_image": dense_a,
            "copied": is_copied,
            # So that the plan does not keep constants beside their panels.
            "weights": 0 if is_packed == 1 else b,
            "panel_pitch": sym.select(is_packed, depth * size, b_across) * width,
            "weight_down": sym.select(is_packed, width * size, b_down),
            "weight_across": b_across,
        },
    )
    task = product.task()
    task.blocks *= is_chosen
    return task


def _narrow_task(
    operands: _Operands, finish: Finish, method: Int, is_vector: bool, threads: Int
) -> Task:
    (a, b, batch, rows, a_down), matrices = operands, operands.matrices
    (depth, columns), width, size = b.shape[-2:], _direct_width(a), a.dtype.itemsize

    def run_of(count: Int) -> Int:
        return sym.clamp(sym.ceil_divide(count, threads * width), *_DIRECT_PANELS) * width

    most_rows = sym.clamp(_DOT_BYTES // (sym.maximum(depth, 1) * size) // 4 * 4, *_DOT_ROWS)
    block_rows = sym.select(sym.equal(method, Method.COLUMN.value), run_of(rows), most_rows)
    panel_work = sym.clamp(rows, LEAST_ROWS, block_rows) * sym.maximum(depth, 1) * width
    block_columns = sym.maximum(BLOCK_WORK // panel_work * width, run_of(columns))
    pieces = sym.ceil_divide(rows, block_rows) * sym.ceil_divide(columns, block_columns)
    words: dict[str, Word] = {
        "a": a,
        "b": b,
        "method": method,
        "matrices": matrices,
        "rows": rows,
        "depth": depth,
        "a_row_stride": a_down,
        "a_depth_stride": a.strides[-1],
        "b_depth_stride": b.strides[-2],
        "b_column_stride": b.strides[-1],
        "block_matrices": _BLOCK_MATRICES,
        "block_rows": block_rows,
        "block_columns": block_columns,
        "batch_rank": len(batch),
    }
    groups = sym.ceil_divide(matrices, _BLOCK_MATRICES)
    return finish.task(
        built_in("cpu.matmul", "matmul", a.dtype.name, "vector" if is_vector else "any"),
        MATMUL,
        words,
        batch_words(batch),
        blocks=sym.select(sym.equal(method, Method.SMALL.value), groups, matrices * pieces),
        work=matrices
        * sym.maximum(rows, LEAST_ROWS)
        * columns
        * depth
        // multiply_adds_per_cycle(size),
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
