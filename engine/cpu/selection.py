"""Sorting, and the ops whose results have sizes that depend on the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...abi import WORD
from ...graph import symbolic as sym
from ...graph.ops.selection import INT64, NonZero, Rank, Runs, Suppress
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.selection import NONZERO, RANK, RUNS, SUPPRESS
from ..devices.registry import REAL, Format, kernel_for
from ..lowering.cleaning import clean
from ..lowering.lowering import Lowering
from ..native.routines import Routine, built_in
from ..tasks.blocks import Word, record
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

_ORDERED = [dtype for dtype in REAL if dtype.kind in "iuf" and dtype != np.float16]
# Of an item's way through a heap.
_SIFT_CYCLES = 50


def _results(node: Any) -> list[BufferSlice]:
    return [BufferSlice.new(value.type) for value in node.outputs]


def _emit(
    lowering: Lowering,
    node: Any,
    routine: Routine,
    arguments: Sequence[Word],
    writes: Sequence[BufferSlice],
    work: Int,
    blocks: Int = 1,
) -> None:
    reads = [word for word in arguments if isinstance(word, BufferSlice) and word not in writes]
    task = Task(routine=routine, arguments=arguments, blocks=blocks, work=work)
    task.name, task.reads, task.writes = node.op.name, reads, writes
    lowering.emit(task)


@kernel_for(NonZero, device="cpu", formats=[Format.DENSE])
def lower_nonzero(lowering: Lowering, node: Any, mask: BufferSlice) -> list[BufferSlice]:
    positions, count = results = _results(node)
    arguments = record(NONZERO, mask=mask, positions=positions, count=count, size=mask.count)
    _emit(lowering, node, built_in("cpu.selection", "nonzero"), arguments, results, mask.count)
    return results


@kernel_for(Rank, device="cpu", dtypes=_ORDERED, formats=[Format.DENSE])
def lower_rank(lowering: Lowering, node: Any, lists: BufferSlice) -> list[BufferSlice]:
    [out], (number, items, width), count = _results(node), lists.shape, node.op.count
    arguments = record(
        RANK,
        lists=lists,
        out=out,
        list_stride=items * width * lists.dtype.itemsize,
        out_stride=count * WORD,
        items=items,
        width=width,
        count=count,
        sign=-1 if node.op.descending else 1,
    )
    routine, work = (
        built_in("cpu.selection", "rank", lists.dtype.name),
        lists.count + out.count * _SIFT_CYCLES,
    )
    _emit(lowering, node, routine, arguments, [out], work, number * sym.minimum(count, 1))
    return [out]


@kernel_for(Runs, device="cpu", dtypes=_ORDERED, formats=[Format.DENSE])
def lower_runs(
    lowering: Lowering, node: Any, rows: BufferSlice, order: BufferSlice
) -> list[BufferSlice]:
    results, (size, width) = _results(node), rows.shape
    named = dict(zip(("firsts", "counts", "inverse", "count"), results, strict=True))
    arguments = record(RUNS, rows=rows, order=order, size=size, width=width, **named)
    clean(lowering, [named["counts"]])
    routine = built_in("cpu.selection", "runs", rows.dtype.name)
    _emit(lowering, node, routine, arguments, results, rows.count)
    return results


@kernel_for(Suppress, device="cpu", formats=[Format.DENSE])
def lower_suppress(lowering: Lowering, node: Any, *operands: BufferSlice) -> list[BufferSlice]:
    named = dict(zip(("boxes", "scores", "overlap", "least"), operands, strict=True))
    images, classes, size = named["scores"].shape
    (out, count), scratch = _results(node), BufferSlice.new(TensorType(INT64, (size,)))
    arguments = record(
        SUPPRESS,
        out=out,
        count=count,
        scratch=scratch,
        images=images,
        classes=classes,
        size=size,
        most=node.op.most,
        centred=int(node.op.centred),
        **named,
    )
    work = named["scores"].count * _SIFT_CYCLES
    _emit(
        lowering,
        node,
        built_in("cpu.selection", "suppress"),
        arguments,
        [out, count, scratch],
        work,
    )
    return [out, count]
