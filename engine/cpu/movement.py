"""Copies, gathers and scatters. They take every dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import InputError
from ...graph import build, ops
from ...graph import symbolic as sym
from ...graph.shapes import TensorType
from ...jit_kernels.arguments import GATHER, IOTA, SCATTER
from ..lowering import Lowering
from ..registry import Format, kernel_for
from ..routines import built_in
from ..tasks import Slice, Task, record

_BLOCK_BYTES = 32 << 10


@kernel_for(ops.Copy, device="cpu")
def lower_copy(lowering: Lowering, node: Any, x: Slice) -> Slice:
    return lowering.copy(x, node.op.name)


@kernel_for(ops.Concat, device="cpu")
def lower_concat(lowering: Lowering, node: Any, *parts: Slice) -> Slice:
    result, axis = Slice.new(node.output.type), node.op.axis
    start: sym.Int = 0
    for part in parts:
        region = build.region(part.shape, {axis: (start, 1, part.shape[axis])})
        lowering.copy(part, "Concat", result.with_layout(region.layout(result.layout)))
        start += part.shape[axis]
    return result


@kernel_for(ops.Update, device="cpu")
def lower_update(lowering: Lowering, node: Any, *operands: Slice) -> Slice:
    whole, part = lowering.writable(operands, [0])
    lowering.copy(part, "Update", whole.with_layout(node.op.region.layout(whole.layout)))
    return whole


@kernel_for(ops.Iota, device="cpu", dtypes=[np.int64])
def lower_iota(lowering: Lowering, node: Any) -> Slice:
    out = Slice.new(node.output.type)
    arguments = record(IOTA, out=out, count=out.count)
    blocks = sym.minimum(out.count, 1)
    lowering.emit(Task("Iota", built_in("memcpy", "iota"), arguments, [], [out], blocks, out.count))
    return out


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

    return Task(
        op.name,
        built_in("memcpy", op.name.lower()),
        arguments,
        reads=[table, indices] if gathers else [table, indices, rows],
        writes=[rows if gathers else table],
        blocks=sym.ceil_divide(moves, chunk),
        work=moves * (2 + width // 16),
        failure=failure,
    )
