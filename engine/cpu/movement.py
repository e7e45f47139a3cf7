"""Copies, gathers and scatters. They take every dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import InputError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.arguments import COPY, COPY_AXIS, GATHER, IOTA, SCATTER
from .. import thunks
from ..axes import Axis
from ..lowering import Lowering
from ..registry import ANY_DEVICE, Format, kernel_for
from ..routines import built_in
from ..tasks import Slice, Task, record

_BLOCK_BYTES = 32 << 10
_COPY_BLOCK_BYTES = 64 << 10
# What one core copies.
_BYTES_PER_CYCLE = 16


def _copy(source: Slice, target: Slice, axes: Sequence[Axis], only_if: Int) -> Task:
    width, count = target.dtype.itemsize, target.count
    axes = [Axis(1, (width, width))] * (2 - len(axes)) + list(axes)
    chunk = max(_COPY_BLOCK_BYTES // width, 1)
    arguments = record(
        COPY, source=source, target=target, width=width, count=count, chunk=chunk, rank=len(axes)
    )
    for size, (source_stride, target_stride) in axes:
        arguments += record(COPY_AXIS, size=size, source=source_stride, target=target_stride)
    blocks, work = only_if * sym.ceil_divide(count, chunk), target.size // _BYTES_PER_CYCLE
    return Task(routine=built_in("memcpy", "copy"), arguments=arguments, blocks=blocks, work=work)


thunks.COPIERS["cpu"] = _copy


@kernel_for(ops.Iota, device="cpu", dtypes=[np.int64])
def lower_iota(lowering: Lowering, node: Any) -> Slice:
    out = Slice.new(node.output.type)
    arguments = record(IOTA, out=out, count=out.count)
    blocks = sym.minimum(out.count, 1)
    lowering.emit(
        Task(
            name="Iota",
            routine=built_in("memcpy", "iota"),
            arguments=arguments,
            reads=[],
            writes=[out],
            blocks=blocks,
            work=out.count,
        )
    )
    return out


@kernel_for(ops.Bitcast, device=ANY_DEVICE)
def lower_bitcast(lowering: Lowering, node: Any, x: Slice) -> Slice:
    return replace(x, dtype=node.output.dtype)


@kernel_for(ops.Gather, device="cpu", formats=[Format.DENSE])
def lower_gather(lowering: Lowering, node: Any, table: Slice, indices: Slice) -> Slice:
    rows = Slice.new(node.output.type)
    lowering.emit(_indexed(node.op, table, indices, rows))
    return rows


@kernel_for(ops.Scatter, device="cpu", formats=[Format.STRIDED, Format.DENSE, Format.STRIDED])
def lower_scatter(lowering: Lowering, node: Any, *operands: Slice) -> Slice:
    table, indices, rows = lowering.writable(operands, [0])
    shape = (*table.shape[: node.op.axis], *indices.shape, *table.shape[node.op.axis + 1 :])
    if rows.shape != shape or not rows.layout.is_dense:
        rows = lowering.copy(
            rows, "Scatter takes dense arrays", Slice.new(TensorType(rows.dtype, shape))
        )
    lowering.emit(_indexed(node.op, table, indices, rows))
    return table


def _indexed(op: ops.Gather | ops.Scatter, table: Slice, indices: Slice, rows: Slice) -> Task:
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

    def failure(place: str, status: int, block: np.ndarray) -> Exception:
        args = block[: len(columns.names or ())].view(columns)[0]
        index, limit = args["culprit"], args["limit"]
        return InputError(f"{place}: index {index} is out of range for an axis of size {limit}")

    if isinstance(op, ops.Scatter) and op.function:
        routine = built_in("sequential", "scatter", table.dtype.name, op.function)
    else:
        routine = built_in("memcpy", op.name.lower())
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
