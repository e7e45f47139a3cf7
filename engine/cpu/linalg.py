"""Sparse products, and calls of SciPy's LAPACK."""

from __future__ import annotations

from functools import partial

from ...abi import PARALLEL_WORK, record
from ...errors import InputError
from ...graph import symbolic as sym
from ...graph.ops.linalg import LapackCall, SparseProduct
from ...graph.shapes import TensorType
from ...jit_kernels.layouts.linalg import MOST_LAPACK_ARGUMENTS, SPARSE
from ..lowering.emitter import Emitter, lowers
from ..native.numpy_functions import lapack_routine
from ..native.routines import built_in
from ..plan.failures import Fault
from ..targets.kernels import Format
from ..tasks.blocks import Address
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

_ENTRY_CYCLES = 3
# Rows differ in length, so threads take many small blocks of them.
_BLOCKS_PER_THREAD = 16


@lowers(SparseProduct, formats=[Format.DENSE])
def lower_sparse(emitter: Emitter, op: SparseProduct, *operands: BufferSlice) -> BufferSlice:
    (data, major, minor, x), out = operands, emitter.new_result()
    (columns, width), entries, threads = x.shape, data.count, emitter.context.threads
    work, is_scattered = (entries + op.rows) * width * _ENTRY_CYCLES, op.layout != "csr"
    parts = _BLOCKS_PER_THREAD * threads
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


@lowers(LapackCall, formats=[Format.DENSE])
def lower_lapack(emitter: Emitter, op: LapackCall, *given: BufferSlice) -> list[BufferSlice]:
    operands = emitter.writable(given, op.written)
    results, spare = [operands[i] for i in op.written], MOST_LAPACK_ARGUMENTS - len(operands)
    task = Task(
        name=op.name,
        routine=built_in("cpu.linalg.lapack", "call_routine"),
        arguments=[Address(partial(lapack_routine, op.routine)), *operands, *[0] * spare],
        reads=operands,
        writes=results,
        blocks=1,
        work=0,  # It has threads of its own.
    )
    emitter.emit(task)
    return results
