"""Lowers copies, zeroing, gathers and scatters, for every dtype."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...base.abi import record
from ...errors import InputError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import COPY, COPY_AXIS, GATHER, SCATTER
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..plan.failures import Fault, MessageField
from ..targets.kernels import Format
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .loops import emit_loop

_BLOCK_BYTES = 32 << 10
_COPY_BLOCK_BYTES = 64 << 10
# A square of this side, and its copy, stay in the first-level cache.
_TRANSPOSED_SIDE = 64
# The rate at which one core copies.
_BYTES_PER_CYCLE = 16


def copy(
    source: BufferSlice, target: BufferSlice, axes: Sequence[StridedAxis], only_if: Int
) -> Task:
    width, count = target.dtype.itemsize, target.count
    axes = [StridedAxis(1, (width, width))] * (2 - len(axes)) + list(axes)
    routine = built_in("cpu.memcpy", "copy")
    chunk: Int = max(_COPY_BLOCK_BYTES // width, 1)
    blocks = sym.ceil_divide(count, chunk)
    if (dense := _transposed_axis(axes, width)) is not None:
        routine = built_in("cpu.memcpy", "transpose", f"f{width}")
        axes.insert(-1, axes.pop(dense))
        shorter = sym.clamp(sym.minimum(axes[-1].size, axes[-2].size), 1, _TRANSPOSED_SIDE)
        chunk = _TRANSPOSED_SIDE // shorter * _TRANSPOSED_SIDE
        squares = (sym.ceil_divide(axis.size, chunk) for axis in axes[-2:])
        blocks = sym.product([*(axis.size for axis in axes[:-2]), *squares])
    arguments = record(
        COPY, source=source, target=target, width=width, count=count, chunk=chunk, rank=len(axes)
    )
    for size, (source_stride, target_stride) in axes:
        arguments += record(COPY_AXIS, size=size, source=source_stride, target=target_stride)
    work = target.size // _BYTES_PER_CYCLE
    return Task(routine=routine, arguments=arguments, blocks=only_if * blocks, work=work)


def _transposed_axis(axes: Sequence[StridedAxis], width: int) -> int | None:
    """Returns the source's dense axis if the copy suits the transposing kernel, or else None."""
    *outer, last = axes
    if width not in (4, 8) or last.strides[1] != width or last.strides[0] in (0, width):
        return None
    dense = next((n for n, axis in enumerate(outer) if axis.strides[0] == width), None)
    side = host().vector_bytes // width
    if dense is None or 1 in (sym.less(axis.size, side) for axis in (outer[dense], last)):
        return None
    return dense


def clean(ranges: Sequence[Word], size: Int) -> Task:
    arguments = [len(ranges) // 2, *ranges]
    blocks, routine = sym.minimum(size, 1), built_in("runtime.control", "clean")
    return Task(routine=routine, arguments=arguments, blocks=blocks, work=size // 32)


@lowers(ops.Gather, formats=[Format.DENSE])
def lower_gather(
    emitter: Emitter, op: ops.Gather, table: BufferSlice, indices: BufferSlice
) -> BufferSlice:
    rows = emitter.new_result()
    emitter.emit(_indexed(op, table, indices, rows))
    return rows


@lowers(ops.Scatter, formats=[Format.STRIDED, Format.DENSE, Format.STRIDED])
def lower_scatter(emitter: Emitter, op: ops.Scatter, *operands: BufferSlice) -> BufferSlice:
    if op.function:
        return emitter.fuse(operands, functools.partial(emit_loop, emitter))[0]
    table, indices, rows = emitter.writable(operands, [0])
    shape = (*table.shape[: op.axis], *indices.shape, *table.shape[op.axis + 1 :])
    if rows.shape != shape or not rows.layout.is_dense:
        rows = emitter.copy(
            rows, "Scatter takes dense arrays", BufferSlice.new(TensorType(rows.dtype, shape))
        )
    emitter.emit(_indexed(op, table, indices, rows))
    return table


def _indexed(
    op: ops.Gather | ops.Scatter, table: BufferSlice, indices: BufferSlice, rows: BufferSlice
) -> Task:
    gathers = isinstance(op, ops.Gather)
    outer = sym.product(table.shape[: op.axis])
    width = sym.product(table.shape[op.axis + 1 :]) * table.dtype.itemsize * sym.minimum(outer, 1)
    moves = sym.maximum(outer, 1) * indices.count
    # A scatter is one block, so that the last of several writes to a row wins.
    chunk = sym.maximum(_BLOCK_BYTES // sym.maximum(width, 1) if gathers else moves, 1)
    columns = GATHER if gathers else SCATTER
    arguments = record(
        columns,
        table=table,
        indices=indices,
        rows=rows,
        outer=outer,
        count=indices.count,
        limit=table.shape[op.axis],
        width=width,
        chunk=chunk,
        culprit=0,
    )

    shown = MessageField.of(columns, "culprit"), MessageField.of(columns, "limit")
    failure = Fault(InputError, "index {} is out of range for an axis of size {}", shown)
    routine = built_in("cpu.memcpy", op.name.lower(), str(table.dtype.itemsize))
    return Task(
        name=op.name,
        routine=routine,
        arguments=arguments,
        reads=[table, indices] if gathers else [table, indices, rows],
        writes=[rows if gathers else table],
        blocks=sym.ceil_divide(moves, chunk),
        work=moves * (2 + width // _BYTES_PER_CYCLE),
        failure=failure,
    )
