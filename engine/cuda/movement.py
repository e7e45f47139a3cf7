"""Lowers copies, zero fills, gathers and scatters of any dtype to CUDA kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ...base.abi import WORD, record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ops.user import Collect
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import TILE_BYTES
from ...jit_kernels.layouts.gpu import CLEAN, COPY, GATHER, RANGES, SCATTER, VECTOR_BYTES
from ..lowering.emitter import Emitter, lowers
from ..lowering.transfers import pinned
from ..native.routines import built_in
from ..targets.kernels import Format
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.commands import Launch
from ..tasks.steps import Task
from . import images
from .launches import emit, grid_of, launch_of, scratch, words_of
from .ranges import RANGES_IMAGE
from .state import fault_words

_IN_ANY_ORDER = "add", "multiply", "maximum", "minimum"
_POSITION = np.dtype(np.int32)


def copy(
    source: BufferSlice, target: BufferSlice, axes: Sequence[StridedAxis], only_if: Int
) -> Launch:
    head = record(
        COPY, source=source, target=target, width=target.dtype.itemsize, count=target.count
    )
    image = images.built_in("memcpy", "copy", COPY, 3 * len(axes))
    blocks = grid_of(target.device).blocks_for(only_if * target.count)
    return launch_of(image, target.device, head + words_of(axes), blocks)


def clean(device: str, ranges: Sequence[Word], size: Int) -> Launch:
    image = images.built_in("memcpy", "clean", CLEAN, len(ranges))
    blocks = grid_of(device).blocks_for(sym.ceil_divide(size, VECTOR_BYTES))
    return launch_of(image, device, [len(ranges) // 2, *ranges], blocks)


@lowers(Collect)
def lower_collect(emitter: Emitter, op: Collect, summary: BufferSlice) -> list[BufferSlice]:
    """Moves the arrays that a user's CPU code returned to the GPU, in one transfer.

    The host packs them behind a table of ranges and releases them. After the upload, one launch
    copies each range to its result.
    """
    results = emitter.new_results()
    sizes = [result.size for result in results]
    rooms = (sym.ceil_divide(size, VECTOR_BYTES) * VECTOR_BYTES for size in sizes)
    *offsets, total = itertools.accumulate(rooms, initial=4 * len(results) * WORD)
    *firsts, tiles = itertools.accumulate(
        (sym.ceil_divide(x, TILE_BYTES) for x in sizes), initial=0
    )
    packed = pinned(TensorType(np.dtype(np.int64), (total // WORD,)))
    parts = [
        BufferSlice.of_bytes(packed.buffer, *pair) for pair in zip(sizes, offsets, strict=True)
    ]
    task = Task(
        name="collect",
        category="copy",
        routine=built_in("runtime.control", "collect_with_table"),
        arguments=[packed, summary, len(parts), *parts, *results, *offsets, *sizes, *firsts],
        reads=[summary],
        writes=[packed],
        blocks=1,
        work=0,
    )
    emitter.emit(task)
    arrived = emitter.upload(packed)
    words = record(RANGES, target=0, source=arrived, table=arrived, count=len(parts), tiles=tiles)
    emit(emitter, "batched copy", RANGES_IMAGE, [*words, 0], tiles, [arrived], results)
    return results


@lowers(ops.Gather, formats=[Format.DENSE])
def lower_gather(
    emitter: Emitter, op: ops.Gather, table: BufferSlice, indices: BufferSlice
) -> BufferSlice:
    rows = emitter.new_result()
    arguments = [*record(GATHER, **_indexed(emitter, op.axis, table, indices, rows)), 0]
    image = images.built_in("indexing", "gather", GATHER, 1, table.dtype.itemsize)
    blocks = grid_of(emitter.device).blocks_for(sym.maximum(rows.count, indices.count))
    emit(emitter, op.name, image, arguments, blocks, [table, indices], [rows])
    return rows


@lowers(ops.Scatter, formats=[Format.STRIDED, Format.DENSE, Format.STRIDED])
def lower_scatter(emitter: Emitter, op: ops.Scatter, *operands: BufferSlice) -> BufferSlice:
    table, indices, rows = emitter.writable(operands, [0])
    device, dtype, grid = emitter.device, table.dtype, grid_of(emitter.device)
    shape = (*table.shape[: op.axis], *indices.shape, *table.shape[op.axis + 1 :])
    if rows.shape != shape or not rows.layout.is_dense:
        dense = BufferSlice.new(TensorType(dtype, shape), device)
        rows = emitter.copy(rows, "Scatter takes dense arrays", dense)
    may_repeat = op.function is None and indices.count != 1
    alarm = scratch(device, WORD)
    winners = [scratch(device, table.shape[op.axis] * _POSITION.itemsize)] if may_repeat else []
    fields = _indexed(emitter, op.axis, table, indices, rows)
    owners = grid.threads
    arguments = record(SCATTER, alarm=alarm, winners=[*winners, 0][0], owners=owners, **fields)

    def run(
        name: str,
        kernel: Sequence[object],
        count: Int,
        reads: Sequence[BufferSlice],
        writes: Sequence[BufferSlice],
    ) -> None:
        image = images.built_in("indexing", str(kernel[0]), SCATTER, 1, *kernel[1:])
        emit(emitter, name, image, [*arguments, 0], grid.blocks_for(count), reads, writes)

    emitter.clean([alarm], sym.less(0, indices.count))
    run("check indices", ["check"], indices.count, [indices, alarm], [alarm, *winners])
    if winners:
        most = np.iinfo(_POSITION).max
        emitter.require(
            sym.at_most(indices.count, most),
            "a scatter on a GPU takes fewer than 2**31 indices; split it, or run it on the CPU",
        )
        run("find last indices", ["claim"], indices.count, [indices, alarm, *winners], winners)
    kernel: list[object] = ["scatter", dtype.itemsize]
    count = rows.count
    if op.function in _IN_ANY_ORDER and dtype.itemsize >= 4:
        kernel = ["scatter_atomically", dtype.name, op.function]
    elif op.function:
        kernel = ["scatter_in_order", dtype.name, op.function]
        count = owners * sym.minimum(indices.count, 1) * (count // sym.maximum(indices.count, 1))
    run(op.name, kernel, count, [table, indices, rows, alarm, *winners], [table])
    return table


def _indexed(
    emitter: Emitter, axis: int, table: BufferSlice, indices: BufferSlice, rows: BufferSlice
) -> dict[str, Word]:
    fault, location = fault_words(emitter.device, emitter.location)
    return {
        "table": table,
        "indices": indices,
        "rows": rows,
        "fault": fault,
        "location": location,
        "outer": sym.product(table.shape[:axis]),
        "count": indices.count,
        "limit": table.shape[axis],
        "units": sym.product(table.shape[axis + 1 :]),
    }
