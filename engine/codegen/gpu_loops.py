"""The kernels of a formula on a GPU. A thread takes a *run* of elements, in one load if dense."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...base.abi import WORD
from ...graph import symbolic as sym
from ...graph.formulas import Formula, Position
from ...graph.symbolic import Int
from ...jit_kernels.layouts.gpu import VECTOR_BYTES
from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Call, Linear, LoadLanes, Operand, Variable
from ..loop_ir.printer import GpuPrinter
from ..loop_ir.statements import Body, If, Let, LoopJump, Stmt, StoreLanes, UpdateTotal
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from .formulas import FormulaWriter, Pass, cost_of
from .kernels import KernelBuilder
from .nests import Nest
from .teams import LaunchGrid, teams_for
from .vectors import Widener

_LONGEST_RUN = 8
# A loop that costs more cycles than this waits for no load, and runs would only cost registers.
_MOST_COST_IN_RUNS = 256
# A row of at least this many runs starts with a short one, so that the others are aligned.
_LEAST_RUNS_TO_SKEW = 8


class Stage(NamedTuple):
    """A launch of a kernel: its blocks, and its words after the address of the totals."""

    blocks: Int
    words: Sequence[Int]


def product_source(
    formula: Formula,
    nest: Nest,
    kernel: KernelBuilder,
    arrays: Sequence[BufferSlice],
    position: int,
    product: str,
) -> str:
    """Returns Numba source for a matmul whose sums are the formula's operand at `position`.

    `product` has the arguments that make its body.
    """
    writer = FormulaWriter(kernel, formula, nest, list(map(kernel.address, arrays)))
    [sums] = (x for x in formula.elements if x.array == position)
    kernel.names[sums], row = Variable("total", ir.element(sums.dtype)), Variable("row")
    writer.enter_row(row)
    writer.column()
    printer = GpuPrinter([kernel.block, kernel.names[sums], row, writer.columns.counter])
    return "\n".join(
        [
            "from .cuda.products import matmul\n\n\ndef kernel(simd, device):",
            printer.function("finish", [*kernel.prologue, *kernel.body], depth=1),
            f"\n    return matmul(simd, device, {product}, device(finish))\n",
        ]
    )


class _RunFolder(Widener):
    """A widener that reduces a run before casting it, since most GPUs are slow in float64."""

    def accumulate(self, s: UpdateTotal) -> Stmt:
        assert self.count is not None
        arguments = s.function, self.lanes, self.expression(s.term), self.count
        return UpdateTotal(s.total, s.function, Call("simd.fold", arguments, s.term.type))


class GpuLoops:
    """Writes a GPU's loops around a formula. A *team* of threads shares one *item*'s reduction.

    All passes have the same loops.
    A pass that is cut into parts has a stage of its own, which leaves their totals. Each stage
    computes the reductions before it from their totals.
    """

    def __init__(
        self, formula: Formula, nest: Nest, arrays: Sequence[BufferSlice], grid: LaunchGrid
    ) -> None:
        self._formula, self._nest, self._grid = formula, nest, grid
        self._kernel = kernel = KernelBuilder(block="args")
        addresses = list(map(kernel.address, arrays))
        self._writer = FormulaWriter(kernel, formula, nest, addresses, self._pass, stashes=False)
        self._reduced = next(iter(nest.passes.values()), [])
        axis = self._reduced[-1] if nest.along else nest.columns
        has_indices = formula.choices or any(isinstance(x, Position) for x in formula.terms)
        is_costly = sum(map(cost_of, formula.terms)) > _MOST_COST_IN_RUNS
        longest = min(VECTOR_BYTES // max(x.dtype.itemsize for x in arrays), _LONGEST_RUN)
        self._length = 1 if axis.size == 1 or has_indices or is_costly else longest
        self._runs = sym.ceil_divide(axis.size, self._length)
        self._given = {x: Variable(x) for x in ("block", "blocks", "lane", "lanes", "rest")}
        #: What a thread knows of its place in a team, and the passes that have left totals so far.
        self._seat: dict[str, Operand] = {}
        self._passes: list[Pass] = []
        self.stages: list[Stage] = []
        self.totals_bytes: Int = 0

    @property
    def arguments(self) -> list[Word]:
        return self._kernel.arguments

    def source(self) -> str:
        """Returns the kernel's Numba source. Its words are `arguments`, then those of a stage."""
        kernel, (*given, rest) = self._kernel, self._given.values()
        self._writer.hoist()
        if self._reduced:
            self._reduce()
        else:
            self._map()
        functions = sorted({x for pass_ in self._passes for x in pass_.totals.values()})
        printer = GpuPrinter([*given, kernel.block, rest])
        return "\n".join(
            [
                "from .cuda.cooperative import reducer\n\n\ndef kernel(simd, device):",
                *(f'    across_{name} = reducer(simd, device, "{name}")' for name in functions),
                printer.function("body", [*kernel.prologue, *kernel.body], depth=1),
                "\n    return body\n",
            ]
        )

    def _map(self) -> None:
        kernel, writer, nest, length = self._kernel, self._writer, self._nest, self._length
        skew = sym.at_most(_LEAST_RUNS_TO_SKEW * length, nest.columns.size) * (length - 1)
        runs, run = sym.ceil_divide(nest.columns.size + skew, length), Variable("run")
        self.stages = [Stage(blocks := self._grid.blocks_for(nest.row_count * runs), [])]
        sizes = {loop.counter: loop.axis.size for loop in writer.rows} | {run: runs}
        start = self._given["block"] * self._given["lanes"] + self._given["lane"]
        with self._stepping(sizes, start, blocks * self._grid.threads):
            column, target = writer.columns.counter, self._formula.stores[-1].target
            if length == 1:
                kernel.emit(Let(column, run))
                writer.column()
                return
            row = writer.address(target).without(column)
            misaligned = row >> target.dtype.itemsize.bit_length() - 1
            end = kernel.let((run + 1) * length - (misaligned & kernel.number(skew, "skew")), "end")
            kernel.emit(Let(column, ir.maximum(end - length, 0)))
            count = kernel.let(ir.minimum(end, writer.columns.size) - column, "count")
            kernel.emit(If(count > 0, Widener(column, length, count).body(self._column())))

    def _column(self) -> Body:
        with self._kernel.aside() as body:
            self._writer.column()
        return body

    def _reduce(self) -> None:
        kernel, writer, nest, given = self._kernel, self._writer, self._nest, self._given
        self._items = items = nest.row_count * (1 if nest.along else self._runs)
        steps = sym.product(self._steps_by_axis)
        self._teams = teams_for(self._grid, items, steps, int(nest.along))
        count = kernel.number(items, "items")
        team, groups, parts = map(kernel.number, self._teams, ("team", "groups", "parts"))
        totals, stage, units = (kernel.let(ir.item(given["rest"], n), "n") for n in range(3))
        lane, width = given["lane"], kernel.let(given["lanes"] // team, "width")
        seat = (
            (lane % team, lane // team, 1) if nest.along else (lane // width, lane % width, width)
        )
        member, slot, gap = map(kernel.let, seat, ("member", "slot", "gap"))
        with kernel.loop(given["block"], units, given["blocks"], "unit") as unit:
            wanted = kernel.let(unit % groups * width + slot, "item")
            item = kernel.let(ir.minimum(wanted, count - 1), "item")
            self._seat = {"totals": totals, "stage": stage, "team": team, "parts": parts}
            self._seat |= {"member": member, "gap": gap, "items": count, "item": item}
            self._seat |= {"part": kernel.let(unit // groups, "part")}
            self._seat |= {"is_live": kernel.let(wanted < count, "is_live")}
            runs = 1 if nest.along else kernel.number(self._runs, "runs")
            column = writer.columns.counter
            kernel.emit(Let(column, 0 if nest.along else item % runs * self._length))
            self._seat["first"] = kernel.let(column, "first")
            writer.enter_row(kernel.let(item // runs, "row"))
            body = [
                self._by_leader([x]) if isinstance(x, StoreLanes) else x for x in self._column()
            ]
            if self._total_lanes > 1:
                rest = kernel.let(writer.columns.size - column, "count")
                body = Widener(column, self._length, rest).body(body)
            kernel.emit(*body)
        self._plan_stages()

    def _plan_stages(self) -> None:
        (_, groups, parts), formula = self._teams, self._formula
        is_split, count = sym.less(1, parts), len(self._passes)
        units = dict.fromkeys(range(count if parts != 1 else 0), is_split * groups * parts)
        units[count] = groups if formula.parallel == formula.axes else groups * parts
        self.stages = [
            Stage(sym.minimum(number, self._grid.most_blocks), [stage, number])
            for stage, number in units.items()
        ]
        totals = len(formula.reductions) * parts * self._items * self._total_lanes
        self.totals_bytes = is_split * totals * WORD

    @property
    def _steps_by_axis(self) -> list[Int]:
        *outer, last = (axis.size for axis in self._reduced)
        return [*outer, self._runs if self._nest.along else last]

    @property
    def _total_lanes(self) -> int:
        return 1 if self._nest.along else self._length

    def _by_leader(self, body: Body) -> Stmt:
        return If(ir.every(self._seat["is_live"], ir.equal(self._seat["member"], 0)), body)

    def _pass(self, pass_: Pass) -> None:
        kernel, seat, totals = self._kernel, self._seat, pass_.totals
        if not pass_.loops:
            kernel.emit(*pass_.body)
            return
        if not totals or self._teams.parts == 1:
            self._share(pass_)
            self._combine_members(pass_)
            self._passes += [pass_] if totals else []
            return
        stage, first = len(self._passes), sum(len(x.totals) for x in self._passes)
        self._passes.append(pass_)

        def places(part: Operand) -> Iterator[tuple[Variable, Linear]]:
            for number, total in enumerate(totals, first):
                unit = (number * seat["parts"] + part) * seat["items"] + seat["item"]
                base = seat["totals"] + (unit * self._total_lanes - seat["first"]) * WORD
                yield total, Linear(base, ((self._writer.columns.counter, WORD),), ir.ADDRESS)

        is_due = kernel.let(ir.equal(seat["stage"], stage), "is_due")
        with kernel.when(is_due + ir.equal(seat["parts"], 1)):
            self._share(pass_)
        with kernel.otherwise(), kernel.loop(seat["member"], seat["parts"], seat["team"]) as other:
            for total, place in places(other):
                kernel.emit(UpdateTotal(total, totals[total], LoadLanes(place, total.type)))
        self._combine_members(pass_)
        stores: Body = [StoreLanes(place, total) for total, place in places(seat["part"])]
        kernel.emit(If(is_due, [self._by_leader(stores), LoopJump("continue")]))

    def _share(self, pass_: Pass) -> None:
        """Emits a pass in which each team member of each part takes its share of the trips."""
        kernel, seat, (team, _, parts) = self._kernel, self._seat, self._teams
        *outer, last = pass_.loops
        is_in_runs = self._nest.along and self._length > 1
        run = Variable("run") if is_in_runs else last.counter
        sizes = dict(zip((*(x.counter for x in outer), run), self._steps_by_axis, strict=True))
        start, body = seat["part"] * seat["team"] + seat["member"], pass_.body
        with self._stepping(sizes, start, parts * team, seat["is_live"]):
            if is_in_runs:
                kernel.emit(Let(last.counter, run * self._length))
                count = kernel.let(last.size - last.counter, "count")
                body = _RunFolder(last.counter, self._length, count).body(body)
            kernel.emit(*body)

    def _combine_members(self, pass_: Pass) -> None:
        for total, function in pass_.totals.items():
            arguments = total, self._given["lane"], self._seat["gap"], self._seat["team"]
            self._kernel.set(total, Call(f"across_{function}", arguments, total.type, True))

    @contextlib.contextmanager
    def _stepping(
        self, sizes: dict[Variable, Int], start: Operand, step: Int, only_if: Operand = 1
    ) -> Iterator[None]:
        """Opens a loop over every `step`-th point of a box. Indices advance by carries."""
        kernel = self._kernel
        bounds = start, only_if * kernel.number(sym.product(sizes.values()), "count")
        stride = kernel.number(step, "step")
        if len(sizes) == 1:
            with kernel.loop(*bounds, stride, *sizes):
                yield
            return
        # From the last axis on: each index, with its step and the size at which it carries.
        digits, rest = list[tuple[Variable, Operand, Operand | None]](), kernel.let(start, "n")
        for size in list(sizes.values())[:0:-1]:
            radix = kernel.number(size := sym.maximum(size, 1), "radix")
            index = kernel.let(rest % radix, "index", is_mutable=True)
            digits.append((index, kernel.number(step % size, "step"), radix))
            rest, step = kernel.let(rest // radix, "n"), step // size
        digits.append((kernel.let(rest, "index", True), kernel.number(step, "step"), None))
        with kernel.loop(*bounds, stride):
            kernel.emit(*(Let(x, d[0]) for x, d in zip(sizes, digits[::-1], strict=True)))
            yield
            for number, (index, by, limit) in enumerate(digits):
                kernel.set(index, index + by)
                if limit is not None:
                    with kernel.when(index >= limit):
                        kernel.set(index, index - limit)
                        kernel.set(digits[number + 1][0], digits[number + 1][0] + 1)
