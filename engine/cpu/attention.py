"""Attention: Bind chooses between the kernels for few queries and for many."""

from __future__ import annotations

from typing import cast

from ...base.abi import record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import (
    ATTENTION,
    ATTENTION_AXIS,
    MOST_BLOCK_QUERIES,
    QUERY_VECTORS,
)
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..tasks.attention import MATRICES, attention_fields
from ..tasks.axes import StridedAxis
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .panel_products import multiply_adds_per_cycle

# Reading keys and values from memory takes as long as this many multiply-adds with each.
_READING = 8


@lowers(ops.Attention, dtypes=["float16", "bfloat16", "float32", "float64"])
def lower_attention(
    emitter: Emitter,
    op: ops.Attention,
    queries: BufferSlice,
    keys: BufferSlice,
    values: BufferSlice,
    scale: BufferSlice,
    mask: BufferSlice,
) -> BufferSlice:
    out = emitter.result_as_read()
    query_count, value_depth = out.shape[-2:]
    depth, key_count, size = queries.shape[-1], values.shape[-2], out.dtype.itemsize
    fields, axes = attention_fields(queries, keys, values, mask, out)
    if not axes or axes[-1].strides[1:3] != (0, 0):
        axes.append(StridedAxis(1, (0,) * len(MATRICES)))
    arguments = record(
        ATTENTION,
        scale=scale,
        zeroes_nan=int(op.zeroes_nan),
        mask_replaces=int(op.mask_replaces),
        batch_rank=len(axes),
        **fields,
    )
    for axis in axes:
        arguments += record(
            ATTENTION_AXIS, size=axis.size, **dict(zip(MATRICES, axis.strides, strict=True))
        )

    width, sharing = QUERY_VECTORS * host().vector_bytes // size, axes[-1].size
    along_depth = {"queries_across": queries, "keys_down": keys, "values_across": values}
    are_few = sym.every(
        sym.at_most(4 * query_count, width),
        sym.less(0, key_count),
        *(
            sym.equal(cast("Int", fields[name]), x.dtype.itemsize)
            for name, x in along_depth.items()
        ),
        *(sym.equal(length % host().lanes, 0) for length in (depth, value_depth)),
    )
    outer, rows = sym.product(axis.size for axis in axes[:-1]), sharing * query_count
    tiles = sharing * sym.ceil_divide(query_count, width)
    for name, is_chosen, count, passes in (
        ("few_queries", are_few, sym.ceil_divide(rows, MOST_BLOCK_QUERIES), 4 * rows + _READING),
        ("many_queries", 1 - are_few, tiles, tiles * width),
    ):
        if is_chosen == 0:
            continue
        products = outer * passes * key_count * (depth + value_depth)
        task = Task(
            name=f"{op.name} of few queries" if name == "few_queries" else op.name,
            routine=built_in(f"cpu.attention.{name}", "attention", out.dtype.name, keys.dtype.name),
            arguments=arguments,
            reads=[queries, keys, values, scale, mask],
            writes=[out],
            blocks=is_chosen * outer * count,
            work=products // multiply_adds_per_cycle(size),
        )
        emitter.emit(task)
    return out
