"""Writes a loop, with all the loops and branches in it, as one kernel.

Small buffers of fixed size are on the stack, where LLVM turns them into registers. The others are
in the arena, each as large as any trip can need.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ...abi import PARALLEL_WORK, WORD, Opcode, record
from ...graph import symbolic as sym
from ...graph.shapes import Check
from ...graph.symbolic import Int, Sym, Symbol
from ...jit_kernels.layouts.sequential import WHOLE_LOOP
from ..native.routines import Routine, built_in, generated
from ..plan.failures import FailedCall, FailedCheck, LoopFailure, interruption, size_out_of_bounds
from ..tasks.assembler import FormulaWriter
from ..tasks.blocks import Word
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.steps import Step, Task
from .bounds import Bounds
from .nests import nest_of
from .numbers import LoopSource
from .statements import Branch, Compute, Read, Repeat, Require
from .vector_loops import VectorLoops, work_of

STACK_BYTES = 128
_MOST_SCRATCH_BYTES = 64 << 20
# Where sizes change, a loop of tasks binds on each trip, so its threads pay only later.
_REBINDING_WORK = 4 * PARALLEL_WORK
_TRIPS_PER_POLL = 4096
_HEAD = {name: number for number, name in enumerate(WHOLE_LOOP.names or ())}

_Failure = Callable[[np.ndarray], BaseException]


def loop_task(
    steps: Sequence[Step], given: Collection[BufferSlice], state: Sequence[BufferSlice]
) -> Task:
    """It has one block if all steps are too small for threads, and otherwise none."""
    writer = _Writer({x.buffer for x in given})
    writer.steps(steps)
    source = writer.source
    is_small = sym.every(*writer.conditions)
    for buffer, size in writer.scratch.items():
        buffer.size = sym.select(is_small, size, 0)
    start = [f"    block[{_HEAD['polled']}] = 0", f"    fuel = {_TRIPS_PER_POLL}"]
    lines = [
        "def kernel(block, begin, end):",
        *start,
        *source.prologue,
        *source.lines,
        "    return 0",
    ]
    return Task(
        name="whole loop",
        routine=generated("whole loop", "\n".join(lines)),
        arguments=source.arguments,
        reads=list(given),
        writes=[*state, *(BufferSlice.of_bytes(buffer, buffer.size) for buffer in writer.scratch)],
        blocks=is_small,
        work=_TRIPS_PER_POLL,
        failure=LoopFailure(writer.failures),
        owner=writer.owners or None,
    )


class _Writer:
    def __init__(self, given: Collection[Buffer]) -> None:
        head = dict.fromkeys(_HEAD, 0) | {"poll": built_in("runtime.signals", "poll")}
        self.source = LoopSource(record(WHOLE_LOOP, **head))
        #: By status, from 1.
        self.failures: list[_Failure] = [interruption]
        self.owners: list[object] = []
        #: What must hold for the kernel to be used, and the arena's buffers with their sizes then.
        self.conditions: dict[Int, None] = {}
        self.scratch: dict[Buffer, Int] = {}
        self._given, self._rooms = given, dict[Buffer, Buffer]()
        self._reports: dict[tuple[Sym, bool], int] = {}
        # To judge the work, what depends on data is taken to be small.
        self._worst, self._likely = Bounds(self.source.scope), Bounds(self.source.scope)

    def steps(self, steps: Sequence[Step]) -> None:
        source = self.source
        for step in steps:
            match step:
                case Compute():
                    self._compute(step)
                case Read(symbol=symbol, reads=[x]):
                    element = f'simd.read("{x.dtype}", 1, {self._address(x)})'
                    source.define(symbol, source.let(f"simd.word({element})", "n"))
                    self._likely.limit(symbol, 0.0, 0.0)
                case Require(check=check):
                    self._require(check)
                case Branch(condition=condition, sides=sides):
                    for header, side in zip(
                        (f"if {source.word(condition)}", "else"), sides, strict=True
                    ):
                        with source.block(header):
                            self.steps(side)
                case Repeat():
                    self._repeat(step)
                case _:
                    assert isinstance(step, Task)
                    self._call(step)

    def _compute(self, step: Compute) -> None:
        source, operands = self.source, [*step.reads, *step.writes]
        nest = nest_of(step.body, operands, joins_late=False)
        addresses = list(map(self._address, operands))
        self._takes(work_of(step.body, nest))
        with source.nested_names():
            VectorLoops(source, step.body, nest, addresses).inline()

    def _repeat(self, step: Repeat) -> None:
        source, index = self.source, self.source.new_name("trip")
        for bounds in self._worst, self._likely:
            most = bounds.high(step.most)
            bounds.limit(step.index, 0.0, sym.apply(Opcode.FLOAT_ADD, most, -1.0))
        count = source.word(step.most)
        if step.goes_on != 1 or _has_loop(step.steps):
            with source.block(f"for {index} in range({count})"):
                self._spend("1")
                self._trip(step, index)
            return
        # With no call in it, an innermost loop can keep elements in registers from trip to trip.
        first = source.new_name("first")
        with source.block(f"for {first} in range(0, {count}, {_TRIPS_PER_POLL})"):
            trips = source.let(f"min({count} - {first}, {_TRIPS_PER_POLL})", "n")
            self._spend(trips)
            with source.block(f"for {index} in range({first}, {first} + {trips})"):
                self._trip(step, index)

    def _trip(self, step: Repeat, index: str) -> None:
        source = self.source
        source.define(step.index, index)
        self.steps(step.steps)
        if step.goes_on != 1:
            with source.block(f"if {source.word(step.goes_on)} == 0"):
                source.line("break")

    def _spend(self, trips: str) -> None:
        source = self.source
        source.line(f"fuel = fuel - {trips}")
        with source.block("if unlikely(fuel <= 0)"):
            source.line(f"fuel = {_TRIPS_PER_POLL}")
            with source.block(f"if call(block[{_HEAD['poll']}], block, 0, 0)"):
                source.line("return 1")

    def _require(self, check: Check) -> None:
        """On failure, the block gets the symbols that the message shows."""
        assert check.message is not None
        source = self.source
        parts: dict[Sym, None] = {}
        for number in check.message.numbers():
            for part in sym.in_dependency_order(number, parts):
                parts[part] = None
        symbols: list[Sym] = [x for x in parts if isinstance(x, Symbol)]
        with source.block(f"if unlikely({source.word(check.condition)} == 0)"):
            formulas = FormulaWriter({symbol: self._reported(symbol) for symbol in symbols})
            self._fail(FailedCheck(formulas.fault(check), formulas.finish()))

    def _reported(self, symbol: Sym) -> int:
        """The word of the block that holds `symbol` after a failure here."""
        source, is_inner = self.source, symbol in self.source.names
        if (symbol, is_inner) not in self._reports:
            self._reports[symbol, is_inner] = len(source.arguments)
            source.append(0 if is_inner else symbol)
        if is_inner:
            source.line(f"block[{self._reports[symbol, True]}] = {source.names[symbol]}")
        return self._reports[symbol, is_inner]

    def _call(self, task: Task) -> None:
        """Its block is a part of the kernel's, where Bind has filled in what it knows."""
        assert isinstance(task.routine, Routine)
        source, words = self.source, list[Word]()
        self._takes(task.work)
        with source.block(f"if {(blocks := source.word(task.blocks))} > 0"):
            late = {}
            for position, word in enumerate(task.arguments):
                if isinstance(word, BufferSlice):
                    late[position] = self._address(word, is_passed=True)
                elif isinstance(word, Sym) and source.scope.is_inner(word):
                    late[position] = source.word(word)
                words.append(0 if position in late else word)
            function, first = source.append(task.routine), len(source.arguments)
            source.arguments += words
            for position, code in late.items():
                source.line(f"block[{first + position}] = {code}")
            status = source.let(f"call({function}, block + {first * WORD}, 0, {blocks})")
            with source.block(f"if unlikely({status})"):
                source.line(f"block[{_HEAD['status']}] = {status}")
                self._fail(FailedCall(task.failure, task.location, first))
        if task.owner is not None:
            self.owners.append(task.owner)

    def _fail(self, failure: _Failure) -> None:
        self.failures.append(failure)
        self.source.line(f"return {len(self.failures)}")

    def _takes(self, work: Int) -> None:
        limit = _REBINDING_WORK if self.source.scope.is_inner(work) else PARALLEL_WORK
        self.conditions[self._likely.is_below(work, limit)] = None

    def _address(self, x: BufferSlice, is_passed: bool = False) -> str:
        source, buffer = self.source, x.buffer
        if (buffer, is_passed) not in source.names:
            source.names[buffer, is_passed] = self._start(buffer, is_passed)
        start = source.names[buffer, is_passed]
        return start if x.offset == 0 else source.let(f"{start} + {source.word(x.offset)}", "p")

    def _start(self, buffer: Buffer, is_passed: bool) -> str:
        source, data, numbers = self.source, buffer.data, buffer.numbers
        if data is not None and data.size == 1 and data.itemsize <= WORD and not is_passed:
            # As a literal, a divisor or a shift costs much less.
            numbers = (int.from_bytes(data.tobytes(), sys.byteorder),)
        if numbers is not None:
            start = source.let(f"stack({WORD * len(numbers)})", "p")
            for position, number in enumerate(numbers):
                word = f'simd.number("int64", {source.word(number)})'
                source.line(f"simd.write({word}, {start} + {WORD * position})")
            return start
        if buffer in self._given or not buffer.is_scratch:
            return self._argument(buffer, buffer)
        if isinstance(size := buffer.size, int) and size <= STACK_BYTES:
            return source.early(buffer, lambda: f"stack({size})")
        return self._in_arena(buffer)

    def _argument(self, key: Buffer, buffer: Buffer) -> str:
        source = self.source
        return source.early(
            key, lambda: f"address({source.append(BufferSlice.of_bytes(buffer, 0))})"
        )

    def _in_arena(self, buffer: Buffer) -> str:
        source = self.source
        if buffer not in self._rooms:
            room = sym.apply(Opcode.TO_INT, self._worst.high(buffer.size))
            self.conditions[self._worst.is_below(buffer.size, _MOST_SCRATCH_BYTES)] = None
            self._rooms[buffer] = Buffer(0)
            self.scratch[self._rooms[buffer]] = room = sym.clamp(room, 0, _MOST_SCRATCH_BYTES)
            if source.scope.is_inner(buffer.size):
                # The bounds assume that no number has wrapped around.
                with source.block(f"if unlikely({source.word(room)} < {source.word(buffer.size)})"):
                    self._fail(size_out_of_bounds)
        return self._argument(buffer, self._rooms[buffer])


def _has_loop(steps: Sequence[Step]) -> bool:
    sides = (side for step in steps if isinstance(step, Branch) for side in step.sides)
    return any(isinstance(step, Repeat) for step in steps) or any(map(_has_loop, sides))
