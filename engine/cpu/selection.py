"""Sorting, and the ops whose results have sizes that depend on the data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...base.abi import WORD, record
from ...graph import symbolic as sym
from ...graph.ir import Op
from ...graph.ops import FindExtreme
from ...graph.ops.selection import INT64, NonZero, Rank, Runs, Search, Sort, Suppress
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.selection import EXTREME, NONZERO, RANK, RUNS, SEARCH, SORT, SUPPRESS
from ..lowering.emitter import Emitter, lowers
from ..native.numpy_functions import array_function
from ..native.routines import Routine, built_in
from ..targets.kernels import REAL, Format
from ..tasks.blocks import Address, Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

_ORDERED = [dtype for dtype in REAL if dtype.kind in "iuf" and dtype != np.float16]
# The cycles per item of a sift through a heap, and of a sort.
_SIFT_CYCLES, _SORT_CYCLES = 50, 16
_LEAST_SPLIT, _LEAST_COLUMNS = 1 << 15, 256
# The keys and the elements of a block, which is then long beside the cost of claiming it.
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


@lowers(Sort, dtypes=_ORDERED)
def lower_sort(emitter: Emitter, op: Sort, given: BufferSlice) -> BufferSlice:
    """Lowers a sort. A single long list is partitioned in halves until each thread has a part."""
    [x] = emitter.writable([given], [0])
    lists, items = sym.product(x.shape[:-1]), x.shape[-1]
    most = 1 << (emitter.fixed_threads() - 1).bit_length()
    is_split = sym.every(sym.equal(lists, 1), sym.less(_LEAST_SPLIT, items)) if most > 1 else 0
    ends, chunk = (
        BufferSlice.new(TensorType(INT64, (most,))),
        sym.ceil_divide(_BLOCK_KEYS, sym.maximum(items, 1)),
    )
    for span in (most >> level for level in range(most.bit_length())):
        arguments = record(
            SORT,
            x=x,
            ends=ends,
            lists=lists,
            items=items,
            chunk=chunk,
            parts=sym.select(is_split, most, 1),
            span=span,
            sort=_numpys(x.dtype, "sort"),
        )
        blocks = is_split * (most // span)
        if span == 1:
            blocks = sym.select(
                is_split, most, sym.ceil_divide(lists, chunk) * sym.minimum(items, 1)
            )
        routine = built_in("cpu.sorting", "split" if span > 1 else "sort", x.dtype.name)
        task = Task(
            routine=routine, arguments=arguments, blocks=blocks, work=x.count * _SORT_CYCLES
        )
        task.name, task.reads, task.writes = "Partition" if span > 1 else op.name, [x], [x, ends]
        emitter.emit(task)
    return x


@lowers(Rank, dtypes=_ORDERED, formats=[Format.DENSE])
def lower_rank(emitter: Emitter, op: Rank, lists: BufferSlice) -> list[BufferSlice]:
    [out], (number, items, width), count = emitter.new_results(), lists.shape, op.count
    is_whole = sym.every(sym.equal(width, 1), sym.equal(count, items))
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
        argsort=sym.select(is_whole, _numpys(lists.dtype, "argsort"), 0),
        sort_positions=_numpys(INT64, "sort"),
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
    inner, find = sym.product(x.shape[op.axis + 1 :]), _numpys(x.dtype, op.name)
    least = sym.select(sym.equal(inner, 1), 1, _LEAST_COLUMNS)
    chunk = sym.maximum(_BLOCK_ELEMENTS // sym.maximum(length, 1), least)
    arguments = record(
        EXTREME,
        x=x,
        out=out,
        length=length,
        inner=inner,
        count=out.count,
        chunk=chunk,
        last=int(op.last),
        find=0 if op.last else sym.select(sym.equal(inner, 1), find, 0),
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
    arguments = record(
        RUNS, rows=rows, order=order, size=size, width=width, equal_nan=int(op.equal_nan), **named
    )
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


def _numpys(dtype: np.dtype, function: str) -> Address:
    return Address(partial(array_function, dtype, function))
