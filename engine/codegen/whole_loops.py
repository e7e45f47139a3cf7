"""Writes a loop, with all the loops and branches in it, as one kernel.

Small buffers of fixed size are on the stack, where LLVM turns them into registers. The others are
in the arena, each as large as any trip can need, and once for each thread.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence

from ...base.abi import ALIGNMENT, PARALLEL_WORK, WORD, Opcode, record
from ...graph import symbolic as sym
from ...graph.shapes import Check, Evaluator
from ...graph.symbolic import Int, Sym, Symbol
from ...jit_kernels.layouts.sequential import SHARED_TRIPS, WHOLE_LOOP
from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Expression, Operand, Variable
from ..loop_ir.statements import Body, LoopJump, Set, StoreLanes
from ..native.routines import Routine, built_in
from ..plan.failures import FailedCall, FailedCheck, LoopFailure, interruption, size_out_of_bounds
from ..tasks.assembler import FaultWriter
from ..tasks.blocks import Word
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.steps import Step, Task
from .bounds import Bounds
from .cpu_loops import CpuLoops, work_of
from .kernels import Cause
from .nests import nest_of
from .numbers import LoopKernel
from .statements import BranchStep, Compute, Read, Repeat, Require

STACK_BYTES = 128
_MOST_SCRATCH_BYTES = 64 << 20
# Where sizes change, a loop of tasks binds on each trip, so its threads pay only later.
_REBINDING_WORK = 4 * PARALLEL_WORK
_TRIPS_PER_POLL, _LONG_COLUMNS = 4096, 16
# The cycles from which a loop's trips are worth sharing.
_SHARED_WORK = PARALLEL_WORK
# The chunks that each thread claims. More of them even out trips of different lengths.
_CHUNKS = 16
# To judge the work: the cycles of the smallest step, and the trips of a loop that may end early.
_LEAST_WORK, _LIKELY_TRIPS = 2, 16.0
_HEAD = {name: number for number, name in enumerate(WHOLE_LOOP.names or ())}


def loop_task(
    steps: Sequence[Step],
    given: Collection[BufferSlice],
    state: Sequence[BufferSlice],
    threads: Int,
    example: Evaluator,
    is_forced: bool = False,
) -> Task:
    """Returns one task that runs `steps`, which hold exactly one `Repeat`.

    Without `is_forced`, the task has no blocks if a step is large enough for threads.
    """
    [loop] = (step for step in steps if isinstance(step, Repeat))
    writer = _WholeLoopWriter({x.buffer for x in given}, loop, threads, example)
    writer.most_scratch = sym.SIZE_LIMIT if is_forced else _MOST_SCRATCH_BYTES
    kernel, after = writer.kernel, steps.index(loop) + 1
    writer.steps(steps[:after])
    # What the loop leaves is that of its last trip.
    with kernel.when(
        ir.equal(writer.span[1], kernel.number(loop.most)) if loop.is_independent != 0 else 1
    ):
        writer.steps(steps[after:])
    is_small = 1 if is_forced else sym.every(*writer.conditions)
    blocks = sym.select(writer.is_shared, sym.clamp(loop.most, 1, threads), 1)
    for buffer, size in writer.scratch.items():
        buffer.size = sym.select(is_small, size * blocks, 0)
    task = Task(
        name="whole loop",
        routine=kernel.routine("whole loop", *writer.span),
        arguments=kernel.arguments,
        reads=list(given),
        writes=[*state, *(BufferSlice.of_bytes(buffer, buffer.size) for buffer in writer.scratch)],
        blocks=is_small * blocks,
        work=sym.select(writer.is_shared, PARALLEL_WORK, _TRIPS_PER_POLL),
        failure=kernel.failure,
        owner=writer.owners or None,
    )
    if loop.is_independent != 0:
        chunk = sym.maximum(loop.most // (blocks * _CHUNKS), 1)
        share_trips(task, kernel.causes, loop.most, chunk, blocks)
    return task


def loop_head() -> list[Word]:
    return record(
        WHOLE_LOOP, **dict.fromkeys(_HEAD, 0) | {"poll": built_in("runtime.trips", "poll")}
    )


def share_trips(task: Task, causes: list[Cause], trips: Int, chunk: Int, blocks: Int) -> None:
    """Wraps the kernel of `task` in one that hands chunks of its trips to `blocks` threads."""
    assert isinstance(task.routine, Routine)
    size = len(task.arguments) * WORD
    room = sym.less(1, blocks) * blocks * _aligned(size)
    copies = BufferSlice.of_bytes(Buffer(room), room)
    head = dict.fromkeys(SHARED_TRIPS.names or (), 0) | {"kernel": task.routine, "copies": copies}
    head |= {
        "trips": trips,
        "chunk": chunk,
        "blocks": blocks,
        "size": size,
        "pitch": _aligned(size),
    }
    task.routine = built_in("runtime.trips", "share")
    task.failure = LoopFailure(causes, SHARED_TRIPS.itemsize // WORD)
    task.arguments = [*record(SHARED_TRIPS, **head), *task.arguments]
    task.writes = [*task.writes, copies]


def _aligned(size: Int) -> Int:
    return sym.ceil_divide(size, ALIGNMENT) * ALIGNMENT


class _WholeLoopWriter:
    def __init__(
        self, given: Collection[Buffer], outermost: Repeat, threads: Int, example: Evaluator
    ) -> None:
        self.kernel = kernel = LoopKernel(loop_head())
        kernel.causes.append(interruption)
        self._given, self._outermost, self._threads = given, outermost, threads
        self._example = example
        #: The trips that a call of the kernel makes, if they are independent.
        self.span = Variable("begin"), Variable("end")
        self.owners: list[object] = []
        #: What must hold for the kernel to be used, and the arena's buffers with their sizes then.
        self.conditions: dict[Int, None] = {}
        self.scratch: dict[Buffer, Int] = {}
        self.most_scratch = _MOST_SCRATCH_BYTES
        #: Whether the threads share the trips.
        self.is_shared: Int = 0
        self._rooms: dict[Buffer, Operand] = {}
        self._reports: dict[tuple[Sym, bool], int] = {}
        # To judge the work, what depends on data is taken to be small.
        self._worst, self._likely = Bounds(kernel.scope), Bounds(kernel.scope)
        self._works: list[sym.Number] = []
        kernel.set(self._head("polled"), 0)
        self._fuel = kernel.let(_TRIPS_PER_POLL, "fuel", is_mutable=True)

    def steps(self, steps: Sequence[Step]) -> None:
        kernel = self.kernel
        for step in steps:
            match step:
                case Compute():
                    self._compute(step)
                case Read(symbol=symbol, reads=[x]):
                    element = ir.LoadLanes(self._address(x), ir.element(x.dtype))
                    kernel.define(symbol, kernel.let(ir.word(element), "n"))
                    self._likely.limit(symbol, 0.0, 0.0)
                case Require(check=check):
                    self._require(check)
                case BranchStep(condition=condition, sides=[then, otherwise]):
                    with kernel.when(kernel.number(condition)):
                        self.steps(then)
                    with kernel.otherwise():
                        self.steps(otherwise)
                case Repeat():
                    self._repeat(step)
                case _:
                    assert isinstance(step, Task)
                    self._call(step)

    def _head(self, name: str) -> Expression:
        return ir.item(self.kernel.block, _HEAD[name])

    def _compute(self, step: Compute) -> None:
        arrays = [*step.reads, *step.writes]
        nest = nest_of(step.formula, arrays, self._example, joins_late=False)
        addresses = list(map(self._address, arrays))
        self._takes(work_of(step.formula, nest))
        # Most such loops are short, and leave less to their scalar rest with narrow vectors.
        width = min(32 // max(term.dtype.itemsize for term in step.formula.terms), 8)
        size = nest.columns.size
        is_long = not self.kernel.scope.is_inner(size) and self._example(size) >= _LONG_COLUMNS
        with self.kernel.aside(self.kernel.body):
            CpuLoops(
                self.kernel, step.formula, nest, addresses, None if is_long else width
            ).inline()

    def _repeat(self, step: Repeat) -> None:
        kernel, outer_works, self._works = self.kernel, self._works, []
        for bounds in self._worst, self._likely:
            most = bounds.high(step.most)
            bounds.limit(step.index, 0.0, sym.apply(Opcode.FLOAT_ADD, most, -1.0))
        is_shared = step is self._outermost and step.is_independent != 0
        begin, end = self.span if is_shared else (0, kernel.number(step.most))
        if step.goes_on != 1 or _has_loop(step.steps):
            with kernel.loop(begin, end, counter="trip") as index:
                self._spend(1)
                self._trip(step, index)
        else:
            # With no call in it, an innermost loop can keep elements in registers between trips.
            with kernel.loop(begin, end, _TRIPS_PER_POLL, "first") as first:
                trips = kernel.let(ir.minimum(end - first, _TRIPS_PER_POLL), "n")
                self._spend(trips)
                with kernel.loop(first, first + trips, counter="trip") as index:
                    self._trip(step, index)
        work: sym.Number = 0.0
        for part in self._works:
            work = sym.apply(Opcode.FLOAT_ADD, work, part)
        work = sym.apply(Opcode.FLOAT_MULTIPLY, work, most if step.goes_on == 1 else _LIKELY_TRIPS)
        self._works = [*outer_works, work]
        self._plan_threads(step, work)

    def _plan_threads(self, step: Repeat, work: sym.Number) -> None:
        """Decides whether threads share the trips of `step`.

        An inner loop gets threads only as a kernel of its own, in a loop of tasks.
        """
        if step.is_independent == 0 or self.kernel.scope.is_inner(step.is_independent):
            return
        least = _SHARED_WORK if step is self._outermost else 4 * _SHARED_WORK
        is_large = sym.apply(Opcode.FLOAT_LESS, float(least), work)
        pays = sym.every(step.is_independent, sym.less(1, self._threads), is_large)
        if step is self._outermost:
            self.is_shared = pays
        # Threads for an inner loop take more kernels, so only a call that gains compiles them.
        elif self._outermost.is_independent == 0 and self._example(pays):
            self.conditions[1 - pays] = None

    def _trip(self, step: Repeat, index: Variable) -> None:
        kernel = self.kernel
        kernel.define(step.index, index)
        self.steps(step.steps)
        if step.goes_on != 1:
            with kernel.when(ir.equal(kernel.number(step.goes_on), 0)):
                kernel.emit(LoopJump("break"))

    def _spend(self, trips: Operand) -> None:
        kernel, fuel = self.kernel, self._fuel
        kernel.set(fuel, fuel - trips)
        with kernel.when(ir.Call("unlikely", (fuel <= 0,))):
            kernel.set(fuel, _TRIPS_PER_POLL)
            must_stop = ir.Call("call", (self._head("poll"), kernel.block, 0, 0))
            kernel.check(ir.equal(must_stop, 0), interruption)

    def _require(self, check: Check) -> None:
        """Emits `check`. On failure, it leaves in the block the symbols that its message shows."""
        assert check.message is not None
        parts: dict[Sym, None] = {}
        for number in check.message.numbers():
            for part in sym.in_dependency_order(number, parts):
                parts[part] = None
        test, report = self.kernel.number(check.condition), list[Set]()
        formulas = FaultWriter(
            {x: self._reported(x, report) for x in parts if isinstance(x, Symbol)}
        )
        self.kernel.check(test, FailedCheck(formulas.fault(check), formulas.finish()), [*report])

    def _reported(self, symbol: Sym, report: list[Set]) -> int:
        """Returns the word of the block that holds `symbol` after a failure here."""
        kernel, is_inner = self.kernel, symbol in self.kernel.names
        if (symbol, is_inner) not in self._reports:
            self._reports[symbol, is_inner] = len(kernel.arguments)
            kernel.append(0 if is_inner else symbol)
        if is_inner:
            report.append(
                Set(ir.item(kernel.block, self._reports[symbol, True]), kernel.names[symbol])
            )
        return self._reports[symbol, is_inner]

    def _call(self, task: Task) -> None:
        """Emits a call of another kernel, whose block is a part of this one's.

        Bind fills in the words that it knows, and each trip the rest.
        """
        assert isinstance(task.routine, Routine)
        kernel, words = self.kernel, list[Word]()
        self._takes(task.work)
        with kernel.when(ir.infix(">", blocks := kernel.number(task.blocks), 0)):
            late = {}
            for position, word in enumerate(task.arguments):
                if isinstance(word, BufferSlice):
                    late[position] = self._address(word, is_passed=True)
                elif isinstance(word, Sym) and kernel.scope.is_inner(word):
                    late[position] = kernel.number(word)
                words.append(0 if position in late else word)
            function, first = kernel.append(task.routine), len(kernel.arguments)
            kernel.arguments += words
            for position, value in late.items():
                kernel.set(ir.item(kernel.block, first + position), value)
            arguments = function, kernel.block + first * WORD, 0, blocks
            status = kernel.let(ir.Call("call", arguments), "status")
            report: Body = [Set(self._head("status"), status)]
            kernel.check(
                ir.equal(status, 0), FailedCall(task.failure, task.location, first), report
            )
        if task.owner is not None:
            self.owners.append(task.owner)

    def _takes(self, work: Int) -> None:
        limit = _REBINDING_WORK if self.kernel.scope.is_inner(work) else PARALLEL_WORK
        self.conditions[self._likely.is_below(work, limit)] = None
        self._works.append(self._likely.high(work + _LEAST_WORK))

    def _address(self, x: BufferSlice, is_passed: bool = False) -> Operand:
        kernel, buffer = self.kernel, x.buffer
        if (buffer, is_passed) not in kernel.names:
            kernel.names[buffer, is_passed] = self._start(buffer, is_passed)
        start = kernel.names[buffer, is_passed]
        return start if x.offset == 0 else kernel.let(start + kernel.number(x.offset), "p")

    def _start(self, buffer: Buffer, is_passed: bool) -> Operand:
        kernel, data, numbers = self.kernel, buffer.data, buffer.numbers
        if data is not None and data.size == 1 and data.itemsize <= WORD and not is_passed:
            # As a literal, a divisor or a shift costs much less.
            numbers = (int.from_bytes(data.tobytes(), sys.byteorder),)
        if numbers is not None:
            start = kernel.let(ir.stack(WORD * len(numbers)), "p")
            for position, number in enumerate(numbers):
                kernel.emit(StoreLanes(start + WORD * position, ir.number(kernel.number(number))))
            return start
        if buffer in self._given or not buffer.is_scratch:
            return kernel.once(buffer, lambda: kernel.address(BufferSlice.of_bytes(buffer, 0)))
        if isinstance(size := buffer.size, int) and size <= STACK_BYTES:
            return kernel.once(buffer, lambda: kernel.at_start(ir.stack(size), "p"))
        return self._in_arena(buffer)

    def _in_arena(self, buffer: Buffer) -> Operand:
        kernel = self.kernel
        if buffer in self._rooms:
            return self._rooms[buffer]
        most, room = sym.apply(Opcode.TO_INT, self._worst.high(buffer.size)), Buffer(0)
        self.conditions[self._worst.is_below(buffer.size, _MOST_SCRATCH_BYTES)] = None
        self.scratch[room] = size = sym.clamp(most, 0, self.most_scratch)
        if kernel.scope.is_inner(buffer.size):
            # The bounds assume that no number has wrapped around.
            fits = ir.infix("<=", kernel.number(buffer.size), kernel.number(size))
            kernel.check(fits, size_out_of_bounds)
        start = kernel.address(BufferSlice.of_bytes(room, 0))
        if self._outermost.is_independent != 0:
            self.scratch[room] = size = _aligned(size)
            own = ir.Call("+", (start, self._head("thread") * kernel.number(size)), ir.ADDRESS)
            start = kernel.at_start(own, "x")
        return self._rooms.setdefault(buffer, start)


def _has_loop(steps: Sequence[Step]) -> bool:
    sides = (side for step in steps if isinstance(step, BranchStep) for side in step.sides)
    return any(isinstance(step, Repeat) for step in steps) or any(map(_has_loop, sides))
