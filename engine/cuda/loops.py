"""Lowers elementwise ops, reductions and scans to CUDA kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...base.abi import WORD, record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Op
from ...jit_kernels.layouts.gpu import SCAN, SCAN_RUN
from ..codegen.gpu_loops import GpuLoops
from ..codegen.nests import LOOP_OPS, nest_of
from ..codegen.teams import Teams, teams_for
from ..lowering.emitter import Emitter, lowers
from ..targets.kernels import REAL, Format
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from . import images
from .launches import emit, grid_of, scratch


@lowers(*LOOP_OPS, dtypes=[*REAL, "bfloat16"])
def lower_loop(emitter: Emitter, op: Op, *operands: BufferSlice) -> list[BufferSlice]:
    return emitter.fuse(operands, functools.partial(emit_loop, emitter))


def emit_loop(
    emitter: Emitter, op: ops.Fused, inputs: Sequence[BufferSlice], results: Sequence[BufferSlice]
) -> None:
    arrays = [*inputs, *results]
    nest = nest_of(op.formula, arrays, emitter.example)
    writer = GpuLoops(op.formula, nest, arrays, grid_of(emitter.device))
    source, (*earlier, last) = writer.source(), writer.stages
    image = images.generated(op.name, source, (), len(writer.arguments), 1 + len(last.words))
    totals = [scratch(emitter.device, writer.totals_bytes)] if earlier else []
    head: list[Word] = [*writer.arguments, totals[0] if totals else 0]
    for number, (blocks, words) in enumerate(earlier):
        reads = [*inputs, *totals] if number else inputs
        emit(emitter, "total parts", image, [*head, *words], blocks, reads, totals)
    emit(emitter, op.name, image, [*head, *last.words], last.blocks, [*inputs, *totals], results)


@lowers(ops.Accumulate, dtypes=REAL, formats=[Format.DENSE])
def lower_accumulate(emitter: Emitter, op: ops.Accumulate, x: BufferSlice) -> BufferSlice:
    out, grid, length = emitter.result_over([x]), grid_of(emitter.device), x.shape[op.axis]
    inner = sym.product(x.shape[op.axis + 1 :])
    lines, step = sym.product(x.shape[: op.axis]) * inner, inner * x.dtype.itemsize
    # In another order a product of floats could overflow, and a sum in 16 bits be far from NumPy's.
    is_ordered = op.function == "multiply" or (op.function == "add" and x.dtype.itemsize == 2)
    if x.dtype.kind == "f" and is_ordered:
        team, groups, parts = Teams(1, sym.ceil_divide(lines, grid.threads), 1)
    else:
        steps = sym.ceil_divide(length, SCAN_RUN)
        team, groups, parts = teams_for(grid, lines, steps, sym.equal(inner, 1))
    is_split, chunk = sym.less(1, parts), team * SCAN_RUN
    totals = scratch(emitter.device, is_split * lines * parts * WORD)
    image = images.built_in("scans", "scan", SCAN, 1, x.dtype.name, op.function, op.exclusive)
    fields = {
        "x": x,
        "out": out,
        "totals": totals,
        "lines": lines,
        "length": length,
        "inner": inner,
        "first": (length - 1) * step if op.reverse else 0,
        "step": -step if op.reverse else step,
        "team": team,
        "groups": groups,
        "parts": parts,
        "part_length": sym.ceil_divide(length, parts * chunk) * chunk,
    }
    blocks = groups * parts * sym.minimum(length, 1)
    if is_split != 0:
        arguments = [*record(SCAN, writes=0, **fields), 0]
        emit(emitter, "total parts", image, arguments, is_split * blocks, [x], [totals])
    emit(
        emitter, op.name, image, [*record(SCAN, writes=1, **fields), 0], blocks, [x, totals], [out]
    )
    return out
