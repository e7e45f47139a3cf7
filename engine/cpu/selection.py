"""Sorting, and the ops whose results have sizes that depend on the data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...abi import WORD
from ...graph import symbolic as sym
from ...graph.ir import Op
from ...graph.ops import FindExtreme
from ...graph.ops.selection import INT64, NonZero, Rank, Runs, Search, Suppress
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.selection import EXTREME, NONZERO, RANK, RUNS, SEARCH, SUPPRESS
from ..devices.kernels import REAL, Format
from ..lowering.emitter import Emitter, lowers
from ..native.routines import Routine, built_in
from ..tasks.blocks import Word, record
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

_ORDERED = [dtype for dtype in REAL if dtype.kind in "iuf" and dtype != np.float16]
# Of an item's way through a heap.
_SIFT_CYCLES = 50
# Long beside the cost of claiming a block.
_BLOCK_KEYS, _BLOCK_ELEMENTS = 1024, 16384


def _emit(
    emitter: Emitter,
    op: Op,
    routine: Routine,
    arguments: Sequence[Word],
    writes: Sequence[BufferSlice],
    work: Int,
    blocks: Int = 1,
) -> None:
    reads = [word for word in arguments if isinstance(word, BufferSlice) and word not in writes]
    task = Task(routine=routine, arguments=arguments, blocks=blocks, work=work)
    task.name, task.reads, task.writes = op.name, reads, writes
    emitter.emit(task)


@lowers(NonZero, formats=[Format.DENSE])
def lower_nonzero(emitter: Emitter, op: NonZero, mask: BufferSlice) -> list[BufferSlice]:
    positions, count = results = emitter.new_results()
    arguments = record(NONZERO, mask=mask, positions=positions, count=count, size=mask.count)
    _emit(emitter, op, built_in("cpu.selection", "nonzero"), arguments, results, mask.count)
    return results


@lowers(Rank, dtypes=_ORDERED, formats=[Format.DENSE])
def lower_rank(emitter: Emitter, op: Rank, lists: BufferSlice) -> list[BufferSlice]:
    [out], (number, items, width), count = emitter.new_results(), lists.shape, op.count
    arguments = record(
        RANK,
        lists=lists,
        out=out,
        list_stride=items * width * lists.dtype.itemsize,
        out_stride=count * WORD,
        items=items,
        width=width,
        count=count,
        sign=-1 if op.descending else 1,
    )
    routine, work = (
        built_in("cpu.selection", "rank", lists.dtype.name),
        lists.count + out.count * _SIFT_CYCLES,
    )
    _emit(emitter, op, routine, arguments, [out], work, number * sym.minimum(count, 1))
    return [out]


@lowers(FindExtreme, dtypes=_ORDERED, formats=[Format.DENSE])
def lower_extreme(emitter: Emitter, op: FindExtreme, x: BufferSlice) -> BufferSlice:
    out, length = emitter.new_result(), x.shape[op.axis]
    chunk = sym.maximum(_BLOCK_ELEMENTS // sym.maximum(length, 1), 1)
    arguments = record(
        EXTREME,
        x=x,
        out=out,
        length=length,
        inner=sym.product(x.shape[op.axis + 1 :]),
        count=out.count,
        chunk=chunk,
        last=int(op.last),
    )
    routine = built_in("cpu.selection", "find_extreme", x.dtype.name, op.function)
    _emit(emitter, op, routine, arguments, [out], x.count, sym.ceil_divide(out.count, chunk))
    return out


@lowers(Search, dtypes=_ORDERED, formats=[Format.DENSE])
def lower_search(
    emitter: Emitter, op: Search, items: BufferSlice, keys: BufferSlice
) -> BufferSlice:
    out = emitter.new_result()
    arguments = record(
        SEARCH,
        items=items,
        keys=keys,
        out=out,
        size=items.count,
        count=keys.count,
        chunk=_BLOCK_KEYS,
        right=int(op.right),
    )
    routine = built_in("cpu.selection", "search", items.dtype.name)
    blocks = sym.ceil_divide(keys.count, _BLOCK_KEYS)
    _emit(emitter, op, routine, arguments, [out], keys.count * _SIFT_CYCLES, blocks)
    return out


@lowers(Runs, dtypes=_ORDERED, formats=[Format.DENSE])
def lower_runs(
    emitter: Emitter, op: Runs, rows: BufferSlice, order: BufferSlice
) -> list[BufferSlice]:
    results, (size, width) = emitter.new_results(), rows.shape
    named = dict(zip(("firsts", "counts", "inverse", "count"), results, strict=True))
    arguments = record(RUNS, rows=rows, order=order, size=size, width=width, **named)
    emitter.clean([named["counts"]])
    routine = built_in("cpu.selection", "runs", rows.dtype.name)
    _emit(emitter, op, routine, arguments, results, rows.count)
    return results


@lowers(Suppress, formats=[Format.DENSE])
def lower_suppress(emitter: Emitter, op: Suppress, *operands: BufferSlice) -> list[BufferSlice]:
    named = dict(zip(("boxes", "scores", "overlap", "least"), operands, strict=True))
    images, classes, size = named["scores"].shape
    (out, count), scratch = emitter.new_results(), BufferSlice.new(TensorType(INT64, (size,)))
    arguments = record(
        SUPPRESS,
        out=out,
        count=count,
        scratch=scratch,
        images=images,
        classes=classes,
        size=size,
        most=op.most,
        centred=int(op.centred),
        **named,
    )
    work = named["scores"].count * _SIFT_CYCLES
    _emit(
        emitter,
        op,
        built_in("cpu.selection", "suppress"),
        arguments,
        [out, count, scratch],
        work,
    )
    return [out, count]
