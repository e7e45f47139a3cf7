"""Lowers the calls of libraries' compiled routines: ufuncs' inner loops, and SciPy's LAPACK."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...base.abi import record
from ...errors import InputError, also
from ...graph import symbolic as sym
from ...graph.builders import build
from ...graph.layout import Layout
from ...graph.ops.linalg import LapackCall
from ...graph.ops.ufuncs import InnerLoop, UfuncAccumulate, UfuncCall
from ...graph.shapes import TensorType
from ...graph.symbolic import SIZE_LIMIT, Int, Shape
from ...jit_kernels.layouts.linalg import MOST_LAPACK_ARGUMENTS
from ...jit_kernels.layouts.ufuncs import (
    FOURIER,
    FOURIER_LANES,
    MOST_POINTS,
    ODD_RADICES,
    SMALL_SIDE,
    UFUNC,
)
from ..lowering.emitter import Emitter, lowers
from ..native.numpy_functions import lapack_routine, loop_data, loop_function
from ..native.routines import built_in
from ..plan.failures import Fault
from ..targets.kernels import Format
from ..tasks.axes import StridedAxis, axes_of, lengthened, merged, traded
from ..tasks.blocks import Address, Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# The elements of a block, which is then long beside the cost of claiming it.
_BLOCK_ELEMENTS = 4096
# A ufunc's cost is unknown, but those without a kernel of the engine's own are not the cheap ones.
_ELEMENT_CYCLES = 10
_LEAST_ROW = 16
# The counts of points that the engine's own transform takes divide this.
_SMOOTH = MOST_POINTS * math.prod(
    radix ** int(math.log(MOST_POINTS / 4, radix)) for radix in ODD_RADICES
)


def _addresses(loop: InnerLoop) -> tuple[Int, Int]:
    """Returns the addresses of a ufunc loop's function, and of the data that it takes."""
    function, data = (partial(find, *loop) for find in (loop_function, loop_data))
    return Address(function), Address(data)


@lowers(UfuncCall)
def lower_ufunc(emitter: Emitter, op: UfuncCall, *given: BufferSlice) -> list[BufferSlice]:
    count = op.loops[0].ufunc.nin
    slices = emitter.writable(given, [0] if op.overwrites else range(count, len(given)))
    operands = slices[:count]
    results = slices[count:] or [emitter.new_result(index) for index in range(len(op.types))]
    rank = len(results[0].shape) - op.cores[len(operands)]
    shape, strides, core_strides = results[0].shape[:rank], [], list[Int]()
    for x, core in zip((*operands, *results), op.cores, strict=True):
        split = len(x.shape) - core
        strides.append(Layout(x.shape[:split], x.strides[:split]).broadcast_to(shape).strides)
        core_strides += x.strides[split:]
    function: Int
    data: Int
    function, data = _addresses(op.loops[0])
    for number, (other, others_data) in enumerate(map(_addresses, op.loops[1:]), 1):
        is_chosen = sym.equal(op.choice, number)
        function = sym.select(is_chosen, other, function)
        data = sym.select(is_chosen, others_data, data)
    if op.small:
        own = Address(built_in("cpu.linalg.small_matrices", op.small))
        function = sym.select(sym.at_most(op.sizes[0], SMALL_SIDE), own, function)
    axes = lengthened(merged(axes_of(shape, strides)))
    task = _task([*operands, *results], axes, function, data, op.sizes, core_strides, op.failure)
    task.name, task.reads = op.name, slices
    task.writes = [*results, operands[0]] if op.overwrites else results
    # LAPACK has threads of its own, and a user's loop may raise, which a worker cannot.
    if op.deterministic:
        task.work = results[0].count * _ELEMENT_CYCLES
    # As in NumPy, a loop is not called for results that have no elements.
    task.blocks *= sym.either(*(sym.less(0, x.count) for x in task.writes))
    if op.transform:
        task.blocks *= 1 - _in_lanes(emitter, op, axes, *operands, *results)
    emitter.emit(task)
    return list(task.writes)


def _in_lanes(
    emitter: Emitter,
    op: UfuncCall,
    axes: Sequence[StridedAxis],
    x: BufferSlice,
    scale: BufferSlice,
    out: BufferSlice,
) -> Int:
    """Emits the engine's own Fourier transform, and returns whether Bind chooses that."""
    assert op.transform is not None
    (name, points), single = op.transform, StridedAxis(1, (0, 0, 0))
    *others, outer, across = single, single, *axes
    is_short = sym.every(sym.less(1, points), sym.at_most(points, MOST_POINTS))
    is_flat = sym.equal(sym.product(axis.size for axis in others), 1)
    is_smooth = sym.equal(sym.remainder(_SMOOTH, sym.maximum(points, 1)), 0)
    is_chosen = sym.every(
        is_short, is_flat, is_smooth, sym.at_most(FOURIER_LANES // 2, across.size)
    )
    if is_chosen == 0:
        return 0
    roots = BufferSlice.new(TensorType(scale.dtype, (is_chosen * points, 2)))
    places = BufferSlice.new(TensorType(build.INT64, (is_chosen * points,)))
    words: dict[str, Word] = {"x": x, "out": out, "scale": scale, "roots": roots, "places": places}
    words |= {"count": across.size, "given": x.shape[-1], "points": points, "wanted": out.shape[-1]}
    for stem, array, position in ("x", x, 0), ("out", out, 2):
        strides = outer.strides[position], across.strides[position], array.strides[-1]
        words |= zip(
            (f"{stem}_{way}" for way in ("outer", "across", "along")), strides, strict=True
        )
    words |= {"is_inverse": int(name[0] == "i"), "takes_reals": int(name == "rfft")}
    arguments = record(FOURIER, **words, gives_reals=int(name == "irfft"))
    groups = outer.size * sym.ceil_divide(across.size, FOURIER_LANES)
    for kernel, blocks, work, reads, writes in (
        ("tables", 1, 0, [], [roots, places]),
        ("transform", groups, out.count * _ELEMENT_CYCLES, [x, scale, roots, places], [out]),
    ):
        routine = built_in("cpu.fourier", kernel, scale.dtype.name)
        task = Task(routine=routine, arguments=arguments, blocks=is_chosen * blocks, work=work)
        task.name, task.reads, task.writes = f"{name} {kernel}", reads, writes
        emitter.emit(task)
    return is_chosen


@lowers(UfuncAccumulate)
def lower_accumulate(emitter: Emitter, op: UfuncAccumulate, x: BufferSlice) -> BufferSlice:
    """Lowers `ufunc.accumulate` and `reduce` by the ufunc's inner loop.

    As in NumPy, the loop's first operand is the result itself, or the result one step behind.
    """
    out, count = emitter.new_result(), sym.maximum(x.shape[0] - 1, 0)

    def rows(whole: BufferSlice, start: int, count: Int) -> BufferSlice:
        region = build.region(whole.shape, {0: (start, 1, count)})
        return whole.with_layout(region.layout(whole.layout))

    first = sym.minimum(x.shape[0], 1)
    emitter.copy(rows(x, 0, first), "the start of a running result", rows(out, 0, first))
    terms = rows(x, 1, count)
    before, after = (
        out.broadcast_to(terms.shape) if op.only_last else rows(out, start, count)
        for start in (0, 1)
    )
    slices = before, terms, after
    steps, *others = axes_of(terms.shape, [part.strides for part in slices])
    *outer, across = merged(others) or [StridedAxis(1, (0, 0, 0))]
    # Short rows go outside, so that each call has much to do.
    axes = [*outer, *traded(steps, across, sym.less(across.size, _LEAST_ROW))]
    task = _task(slices, axes, *_addresses(op.loop))
    task.name, task.reads, task.writes = op.name, [x, out], [out]
    emitter.emit(task)
    return out


def _task(
    slices: Sequence[BufferSlice],
    axes: Sequence[StridedAxis],
    function: Int,
    data: Int,
    core_sizes: Shape = (),
    core_strides: Sequence[Int] = (),
    failure: str = "",
) -> Task:
    """Returns a task that calls a ufunc loop. Its blocks run in order unless it gets `work`."""
    *outer, inner = axes or [StridedAxis(1, (0,) * len(slices))]
    chunk = SIZE_LIMIT if core_sizes else _BLOCK_ELEMENTS
    sizes, steps = (inner.size, *core_sizes), (*inner.strides, *core_strides)
    arguments: list[Word] = record(
        UFUNC,
        function=function,
        data=data,
        operands=len(slices),
        size_count=len(sizes),
        step_count=len(steps),
        rank=len(outer),
        chunk=chunk,
        reports_invalid=int(bool(failure)),
    )
    arguments += [*slices, *sizes, *steps]
    arguments += (word for axis in outer for word in (axis.size, *axis.strides))
    return Task(
        routine=built_in("cpu.ufuncs", "run_loop"),
        arguments=arguments,
        blocks=sym.product(axis.size for axis in outer) * sym.ceil_divide(inner.size, chunk),
        work=0,
        failure=Fault(also(InputError, np.linalg.LinAlgError), "{}", (failure,)),
    )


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
        work=0,  # LAPACK has threads of its own.
    )
    emitter.emit(task)
    return results
