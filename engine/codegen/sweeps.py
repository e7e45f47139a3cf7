"""Tiles a loop of stencils in time: several sweeps pass over rows that are in the cache.

Each step of a trip is a kernel over a range of rows. `jit_kernels/runtime/sweeps.py` runs them as a
wavefront, in which every step lags behind the one before by as many rows as any of them reaches.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence, Set
from typing import NamedTuple

from ...base.abi import ALIGNMENT, PARALLEL_WORK, WORD, record
from ...graph import symbolic as sym
from ...graph.shapes import Evaluator
from ...graph.symbolic import Int
from ...jit_kernels.layouts.sequential import SWEEP_STEP, SWEEPS, WHOLE_LOOP
from ..loop_ir.expressions import Variable
from ..native.routines import Routine, built_in
from ..plan.failures import interruption
from ..tasks.blocks import Word
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.steps import Step, Task
from .cpu_loops import CpuLoops
from .kernels import KernelBuilder
from .nests import access_of, nest_of
from .numbers import InnerNumbers
from .statements import Compute, Repeat, Require
from .whole_loops import loop_head, share_trips

# Smaller arrays stay in the last level of the cache from sweep to sweep.
_LEAST_BYTES = 8 << 20
# The bytes that a wavefront spans as a rule, and at most if that lets several trips run together.
_NEAR_BYTES, _FAR_BYTES = 3 << 20, 16 << 20
_LEAST_TRIPS_TOGETHER = 4
# A step takes this many bytes at a time, which is long beside the cost of a call.
_CHUNK_BYTES = 32 << 10


class _Footprint(NamedTuple):
    """The bytes of a buffer that a step uses for its first row, and how far the next row's lie."""

    buffer: Buffer
    low: Int
    high: Int
    stride: Int | None
    is_read: bool


def sweep_tasks(
    loop: Repeat, state: Collection[BufferSlice], threads: Int, example: Evaluator
) -> list[Task]:
    """Returns time-tiled tasks for all trips of `loop`.

    They have no blocks unless Bind finds that tiling pays. The list is empty if it does not pay in
    the call being compiled.
    """
    steps = [step for step in loop.steps if isinstance(step, Compute)]
    checks = [step.check.condition for step in loop.steps if isinstance(step, Require)]
    if loop.goes_on != 1 or len(steps) + len(checks) < len(loop.steps):
        return []
    scope = InnerNumbers()
    scope.declare(loop.index)
    if any(map(scope.is_inner, (*checks, *_numbers_of(steps)))):
        return []
    changing = _changing_buffers(steps, set(kept := {x.buffer for x in state}))
    once = [step for step in steps if step.writes[0].buffer not in changing]
    swept = [step for step in steps if step not in once]
    if not (swept and _can_hoist(steps, once) and all(map(_goes_by_rows, swept))):
        return []
    written = {x.buffer for step in swept for x in step.writes}
    plan = _Wavefront([[x for x in _reaches(s) if x.buffer in written] for s in swept], swept)
    is_chosen = sym.every(*checks, plan.pays)
    if not example(is_chosen) or example(loop.most) < 2:
        return []
    for buffer in {x.buffer for step in steps for x in step.writes} - kept:
        buffer.size *= is_chosen
    ahead = [_task_of(step, example, is_chosen) for step in once]
    return [*ahead, *_wavefront_tasks(swept, kept, plan, loop.most, threads, example, is_chosen)]


class _Wavefront:
    """The schedule of a time-tiled loop: each step's lag, and how many trips run together.

    A step's row `r` stands at the position `base + r`, that of the row which it writes.
    """

    def __init__(self, reaches: Sequence[Sequence[_Footprint]], steps: Sequence[Compute]) -> None:
        moving = [(x.buffer, x.stride) for own in reaches for x in own if x.stride is not None]
        pitches = {buffer: sym.maximum(stride, 1) for buffer, stride in moving}
        conditions = [sym.equal(stride, pitches[buffer]) for buffer, stride in moving]
        # A buffer that only steps of one row use stands where the first of them does.
        places: dict[Buffer, Int] = {}

        def rows_of(x: _Footprint) -> tuple[Int, Int]:
            if x.buffer not in pitches:
                return places[x.buffer], places[x.buffer]
            return x.low // pitches[x.buffer], (x.high - 1) // pitches[x.buffer]

        self.bases: list[Int] = []
        # The farthest that any write, and any read, lies from its step's position.
        lag: list[Int] = [0, 0]
        for own in reaches:
            placed = (rows_of(x)[0] for x in own if x.buffer in pitches or x.buffer in places)
            self.bases.append(base := sym.maximum(next(placed, 0), 0))
            for x in own:
                places.setdefault(x.buffer, base)
                low, high = rows_of(x)
                lag[x.is_read] = sym.maximum(lag[x.is_read], sym.maximum(base - low, high - base))
        self.lag = lag[0] + sym.maximum(*lag)
        ends = (base + _rows_of(step) for base, step in zip(self.bases, steps, strict=True))
        self.rows = functools.reduce(sym.maximum, ends)
        arrays = {x.buffer for step in steps for x in step.reads} | set(pitches)
        size = sum(buffer.size for buffer in arrays)
        row_bytes = sym.maximum(size // sym.maximum(self.rows, 1), 1)
        self.chunk = sym.maximum(_CHUNK_BYTES * len(pitches) // row_bytes, 1)
        per_trip = sym.maximum(len(steps) * self.lag, 1) * row_bytes
        fitting = sym.minimum(_FAR_BYTES // per_trip, _LEAST_TRIPS_TOGETHER)
        self.together = sym.maximum(sym.maximum(_NEAR_BYTES // per_trip, fitting), 1)
        self.pays = sym.every(*conditions, sym.less(_LEAST_BYTES, size), sym.less(0, fitting))
        self.pays = sym.every(self.pays, sym.less(4 * len(steps) * self.lag, self.rows))


def _wavefront_tasks(
    steps: Sequence[Compute],
    kept: Set[Buffer],
    plan: _Wavefront,
    trips: Int,
    threads: Int,
    example: Evaluator,
    is_chosen: Int,
) -> list[Task]:
    together = sym.clamp(sym.ceil_divide(trips, threads), 1, plan.together)
    bands = sym.ceil_divide(trips, together)
    blocks = sym.clamp(bands, 1, threads)
    progress = BufferSlice.of_bytes(Buffer(blocks * ALIGNMENT), blocks * ALIGNMENT)
    sizes = {"rows": plan.rows, "chunk": plan.chunk, "lag": plan.lag, "count": len(steps)}
    words = record(SWEEPS, trips=trips, together=together, progress=progress, slots=blocks, **sizes)
    start = WHOLE_LOOP.itemsize + SWEEPS.itemsize + len(steps) * SWEEP_STEP.itemsize
    own: list[Word] = []
    for step, base in zip(steps, plan.bases, strict=True):
        routine, arguments = _kernel_of(step, example, by_rows=_has_rows(step))
        place = start + len(own) * WORD
        words += record(SWEEP_STEP, kernel=routine, block=place, base=base, rows=_rows_of(step))
        own += arguments
    made = {x.buffer for step in steps for x in step.writes} - kept
    task = Task(
        name="sweeps in time tiles",
        routine=built_in("runtime.sweeps", "sweep"),
        arguments=[*loop_head(), *words, *own],
        reads=[x for step in steps for x in step.reads if x.buffer not in made],
        writes=[*(x for step in steps for x in step.writes), progress],
        blocks=is_chosen * blocks,
        work=PARALLEL_WORK,
    )
    share_trips(task, [interruption], bands, 1, blocks)
    clean = built_in("runtime.control", "clean")
    reset = Task(routine=clean, arguments=[1, progress, progress.size], blocks=is_chosen, work=0)
    reset.name, reset.category, reset.writes = "AtomicAddrClean", "clean", [progress]
    return [reset, task]


def _kernel_of(step: Compute, example: Evaluator, by_rows: bool) -> tuple[Routine, list[Word]]:
    kernel, arrays = KernelBuilder(), [*step.reads, *step.writes]
    span = Variable("begin"), Variable("end")
    nest = nest_of(step.formula, arrays, example, keeps_first=by_rows)
    loops = CpuLoops(kernel, step.formula, nest, list(map(kernel.address, arrays)))
    loops.inline(span if by_rows else None)
    return kernel.routine("sweep", *span), kernel.arguments


def _task_of(step: Compute, example: Evaluator, blocks: Int) -> Task:
    routine, arguments = _kernel_of(step, example, by_rows=False)
    task = Task(routine=routine, arguments=arguments, blocks=blocks, work=0)
    task.name, task.reads, task.writes = "ahead of the sweeps", step.reads, step.writes
    return task


def _numbers_of(steps: Sequence[Compute]) -> Iterator[sym.Number]:
    for step in steps:
        formula = step.formula
        for x in (*step.reads, *step.writes):
            yield from (*x.shape, *x.strides, x.offset, x.buffer.size, *(x.buffer.numbers or ()))
        yield from (axis.size for x in formula.reductions for axis in x.over)
        for index in formula.indices:
            yield from (index.offset, *(step for _, step in index.steps))


def _changing_buffers(steps: Sequence[Step], changing: set[Buffer]) -> set[Buffer]:
    """Extends `changing`, a loop's state, with all buffers that are computed from it."""
    count = 0
    while count < (count := len(changing)):
        for step in steps:
            if any(x.buffer in changing for x in (*step.reads, *step.writes)):
                changing |= {x.buffer for x in step.writes}
    return changing


def _can_hoist(steps: Sequence[Compute], once: Collection[Compute]) -> bool:
    """Whether the steps `once` may move ahead of the loop.

    They must not fail, nor change what an earlier step reads on every trip.
    """
    read: set[Buffer] = set()
    for step in steps:
        if step not in once:
            read |= {x.buffer for x in step.reads}
        elif step.formula.can_fail or any(x.buffer in read for x in step.writes):
            return False
    return True


def _has_rows(step: Compute) -> bool:
    shape = step.writes[0].shape
    return bool(shape and step.formula.axes) and shape[0] != 1


def _rows_of(step: Compute) -> Int:
    return step.formula.axes[0].size if _has_rows(step) else 1


def _goes_by_rows(step: Compute) -> bool:
    formula = step.formula
    return not formula.can_fail and (not _has_rows(step) or formula.axes[0] in formula.parallel)


def _reaches(step: Compute) -> Iterator[_Footprint]:
    """Yields the bytes that `step` uses of each array, results first."""
    formula, first = step.formula, step.formula.axes[0] if _has_rows(step) else None
    written = [(x, step.writes[x.array], False) for x, *_ in formula.stores]
    read = [(x, step.reads[x.array], True) for x in formula.elements]
    for element, array, is_read in written + read:
        offset, strides, _ = access_of(element, array)
        spans = [stride * (axis.size - 1) for axis, stride in strides.items() if axis != first]
        low = array.offset + offset + sum(sym.minimum(span, 0) for span in spans)
        high = array.offset + offset + sum(sym.maximum(span, 0) for span in spans)
        stride = None if first is None else strides.get(first, 0)
        yield _Footprint(array.buffer, low, high + array.dtype.itemsize, stride, is_read)
