"""The ops that must run in order: running totals, random draws, heaps and assertions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...base.abi import record
from ...errors import InputError, also
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ops.control import Assert
from ...graph.ops.heaps import CloseHeap, HeapAccess, Load, OpenHeap, Store
from ...graph.ops.sequential import Sample
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts.host import host
from ...jit_kernels.layouts.sequential import (
    ACCUMULATE,
    ACCUMULATE_PARTS,
    DRAW,
    HEAP_ACCESS,
    NO_MEMORY,
    SAMPLE,
)
from ..lowering.emitter import Emitter, lowers
from ..native.numpy_functions import random_function
from ..native.routines import Routine, built_in
from ..plan.failures import Fault
from ..targets.kernels import REAL, Format
from ..tasks.blocks import Address, Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# The vectors of a block, which is then long beside the cost of claiming it.
_BLOCK_VECTORS = 1024
# Each step waits for the one before.
_CYCLES_PER_STEP = 4
_LEAST_SHARED = 1 << 17


@lowers(ops.Accumulate, dtypes=REAL, formats=[Format.DENSE])
def lower_accumulate(emitter: Emitter, op: ops.Accumulate, x: BufferSlice) -> BufferSlice:
    out = emitter.result_over([x])
    outer, length = sym.product(x.shape[: op.axis]), x.shape[op.axis]
    inner = sym.product(x.shape[op.axis + 1 :])
    strips = outer * sym.ceil_divide(inner, host().lanes) * sym.minimum(length, 1)
    # A sum or product of floats is taken in order, since that decides how it is rounded.
    is_exact = x.dtype.kind != "f" or op.function in ("maximum", "minimum")
    if (
        is_exact
        and len(x.shape) == 1
        and not (op.exclusive or op.reverse)
        and emitter.fixed_threads() > 1
    ):
        is_long = sym.less(_LEAST_SHARED, length)
        _in_parts(emitter, op, x, out, is_long * length)
        strips *= 1 - is_long
    chunk = sym.maximum(_BLOCK_VECTORS // sym.maximum(length, 1), 1)
    arguments = record(
        ACCUMULATE,
        x=x,
        out=out,
        outer=outer,
        length=length,
        inner=inner,
        exclusive=int(op.exclusive),
        reverse=int(op.reverse),
        chunk=chunk,
    )
    task = Task(
        name=op.name,
        routine=built_in("cpu.sequential", "accumulate", x.dtype.name, op.function),
        arguments=arguments,
        reads=[x],
        writes=[out],
        blocks=sym.ceil_divide(strips, chunk),
        work=strips * length * _CYCLES_PER_STEP,
    )
    emitter.emit(task)
    return out


def _in_parts(
    emitter: Emitter, op: ops.Accumulate, x: BufferSlice, out: BufferSlice, length: Int
) -> None:
    most, lanes = 4 * emitter.fixed_threads(), host().lanes
    chunk = sym.maximum(sym.ceil_divide(length, most * lanes), 1) * lanes
    parts = sym.ceil_divide(length, chunk)
    totals = BufferSlice.new(TensorType(x.dtype, (parts,)))
    fields = {"x": x, "out": out, "totals": totals, "length": length, "chunk": chunk}
    for has_totals in 0, 1:
        task = Task(
            name=op.name if has_totals else "total parts",
            routine=built_in("cpu.sequential", "accumulate_parts", x.dtype.name, op.function),
            arguments=record(ACCUMULATE_PARTS, has_totals=has_totals, **fields),
            reads=[x, totals] if has_totals else [x],
            writes=[out if has_totals else totals],
            blocks=sym.maximum(parts - 1 + has_totals, 0),
            work=length,
        )
        emitter.emit(task)


@lowers(ops.Draw)
def lower_draw(emitter: Emitter, op: ops.Draw) -> BufferSlice:
    # The position changes atomically, so it need not count as read or written.
    out = emitter.new_result()
    task = Task(
        name=op.name,
        routine=built_in("cpu.sequential", "draw"),
        arguments=record(DRAW, position=Address(op.stream), out=out, count=op.count),
        reads=[],
        writes=[out],
        blocks=1,
        work=1,
    )
    emitter.emit(task)
    return out


@lowers(Sample, formats=[Format.DENSE])
def lower_sample(emitter: Emitter, op: Sample, *operands: BufferSlice) -> BufferSlice:
    (generator, *given), out = operands, emitter.new_result()
    scratch = [BufferSlice.new(TensorType(generator.dtype, (op.scratch,)))] * (op.scratch != 0)
    parameters: dict[str, Word] = {}
    for name, x in zip("abc", [*given, generator, generator, generator], strict=False):
        parameters |= {name: x, f"{name}_step": int(bool(x.shape))}
    arguments = record(
        SAMPLE,
        generator=generator,
        bits=op.offsets[0],
        spare=op.offsets[1],
        function=Address(partial(random_function, op.function)) if op.function else 0,
        out=out,
        count=out.count,
        scratch=scratch[0] if scratch else 0,
        **parameters,
    )
    routine = built_in("cpu.sampling", *op.kernel)
    emitter.emit(_serial(op.name, routine, arguments, operands, [out, *scratch]))
    return out


@lowers(OpenHeap)
def lower_open(emitter: Emitter, op: OpenHeap) -> BufferSlice:
    summary, handle = emitter.new_summary(1), emitter.new_result()
    routine, release = (built_in("runtime.heaps", name) for name in ("open_heap", "release"))
    emitter.emit(_serial("new list", routine, [summary, release, handle], [], [summary, handle]))
    return handle


@lowers(CloseHeap)
def lower_close(emitter: Emitter, op: CloseHeap, handle: BufferSlice) -> list[BufferSlice]:
    emitter.emit(_serial("free list", built_in("runtime.heaps", "close_heap"), [handle], [handle]))
    return []


@lowers(Load, Store, formats=[Format.DENSE])
def lower_access(emitter: Emitter, op: HeapAccess, *operands: BufferSlice) -> list[BufferSlice]:
    results, name = emitter.new_results(), op.name.lower()
    data = [*operands, *results][-1]
    arguments = record(
        HEAP_ACCESS,
        handle=operands[0],
        position=operands[1],
        count=operands[2] if op.is_checked else 0,
        data=data,
        unit=op.unit,
        size=data.count * data.dtype.itemsize,
    )
    task = _serial(f"{name} items", built_in("runtime.heaps", name), arguments, operands, results)
    task.failure = _list_failure
    emitter.emit(task)
    return results


def _list_failure(location: str, status: int, block: np.ndarray) -> Exception:
    if status == NO_MEMORY:
        return MemoryError(f"{location}: out of memory while a list grows")
    return also(InputError, IndexError)(f"{location}: list index out of range")


def _serial(
    name: str,
    routine: Routine,
    arguments: list[Word],
    reads: Sequence[BufferSlice],
    writes: Sequence[BufferSlice] = (),
) -> Task:
    return Task(
        name=name,
        routine=routine,
        arguments=arguments,
        reads=reads,
        writes=writes,
        blocks=1,
        work=1,
    )


@lowers(Assert)
def lower_assert(emitter: Emitter, op: Assert, condition: BufferSlice) -> list[BufferSlice]:
    task = _serial(op.name, built_in("runtime.control", "fail_unless"), [condition], [condition])
    task.failure = Fault(op.error, "{}", (op.message,))
    emitter.emit(task)
    return []
