"""The kernels of a formula on the CPU: by tiles, in parts, as an epilogue, or inside another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...base.abi import WORD
from ...graph import symbolic as sym
from ...graph.formulas import Element, Formula, Reduction
from ...graph.symbolic import Int
from ...jit_kernels.layouts.host import host
from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Linear, LoadLanes, Operand, Variable
from ..loop_ir.rewriter import Rewriter
from ..loop_ir.statements import Body, For, StoreLanes, UpdateTotal, statements_in
from ..native.routines import Routine
from .formulas import (
    FormulaWriter,
    NestLoop,
    Pass,
    can_split,
    cost_of,
    neutral_of,
    outer_reductions,
)
from .joins import cut_at_joins
from .kernels import KernelBuilder
from .nests import Nest, depth_of
from .vectors import UNROLLED, Vectorizer, is_short, unrolled

#: The most columns whose totals a block keeps on the stack.
TILE_COLUMNS = 1024
# With an op of this cost, or this many ops, it pays to fill the lanes even from strided elements.
_COSTLY_OP, _COSTLY_COUNT = 12, 48
# The elements that one trip takes. A reduction needs totals that do not wait for each other.
_WIDTH, _MOST_TOTAL_LANES = 8, 64


def is_costly(formula: Formula) -> bool:
    """Whether `formula` is costly enough for masked vector loops.

    One that can fail never is: lanes past the end would hold indices that fail its checks.
    """
    costs = [cost_of(term) for term in formula.terms if not isinstance(term, Element)]
    is_long = len(costs) > _COSTLY_COUNT and not formula.unrolled
    return (is_long or max(costs, default=0) >= _COSTLY_OP) and not formula.can_fail


def _width_for(formula: Formula) -> int:
    """Returns the lanes per trip: a full register, unless a total would then need several."""
    widest = max(term.dtype.itemsize for term in formula.terms)
    filling = min(max(host().vector_bytes // widest, _WIDTH), 2 * _WIDTH)
    return _WIDTH if formula.reductions else filling


def work_of(formula: Formula, nest: Nest) -> Int:
    """Estimates the cycles that `formula` takes over `nest`."""
    elements = nest.row_count * nest.columns.size * depth_of(formula)
    return elements * sum(map(cost_of, formula.terms)) // host().lanes


def streams_rows(formula: Formula, nest: Nest) -> bool:
    """Whether `formula` reduces a matrix down its columns, and so should read it row by row."""
    if nest.along or not can_split(formula) or len(nest.passes) > 1:
        return False
    [loops] = nest.passes.values()
    return any(
        across != 0 and any(loop.strides[position] != 0 for loop in loops)
        for position, across in enumerate(nest.columns.strides)
    )


class CpuLoops:
    """Writes the CPU's loops around a formula.

    `addresses` are those of the operands and then the results. A `width` narrows the vectors.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        formula: Formula,
        nest: Nest,
        addresses: Sequence[Operand],
        width: int | None = None,
    ) -> None:
        self._kernel, self._formula, self._nest = kernel, formula, nest
        self._writer = FormulaWriter(kernel, formula, nest, addresses, self._pass)
        is_masked = is_costly(formula)
        widths = (host().lanes if is_masked else width or _width_for(formula),)
        may_repeat = nest.is_apart and not (width or formula.scatters or formula.reductions)
        self._vectors = Vectorizer(kernel, widths, is_masked, may_repeat)
        self._has_long_totals = not width
        # Lanes are scattered one by one, so only a long formula gains from vectors.
        is_cheap = sum(map(cost_of, formula.terms)) < _COSTLY_OP
        target = list(nest.accesses).index(formula.stores[0].target)
        self._is_scalar = is_cheap and formula.scatters and nest.columns.strides[target] == 0
        #: The ranges of the loops that a block takes only a part of.
        self._parts: dict[Variable, tuple[Operand, Operand]] = {}

    def in_tiles(self, name: str, block_rows: Int, block_columns: Int) -> Routine:
        """Returns a kernel in which each block computes one tile of rows and columns."""
        kernel, writer, (begin, end) = self._kernel, self._writer, map(Variable, ("begin", "end"))
        writer.hoist()
        rows, columns = kernel.number(self._nest.row_count, "rows"), writer.columns.size
        height, width = kernel.number(block_rows, "height"), kernel.number(block_columns, "width")
        across = kernel.let((columns + width - 1) // width, "across")
        with kernel.loop(begin, end, counter="tile") as tile:
            top = kernel.let(tile // across * height, "top")
            bottom = kernel.let(ir.minimum(top + height, rows), "bottom")
            # Every block has all of these few columns, so their loop can be unrolled.
            if isinstance(size := self._nest.columns.size, int) and size <= UNROLLED:
                self._tile(top, bottom, 0, size)
            else:
                left = kernel.let(tile % across * width, "left")
                right = kernel.let(ir.minimum(left + width, columns), "right")
                self._tile(top, bottom, left, right)
        return kernel.routine(name, begin, end)

    def in_parts(self, name: str, totals: Operand, is_last: Operand, chunk: Int) -> Routine:
        """Returns a kernel that reduces to one element, in two tasks.

        Each block of the first leaves its `totals`, and the one that `is_last` combines them.
        """
        kernel, writer, (begin, end) = self._kernel, self._writer, map(Variable, ("begin", "end"))
        reductions = outer_reductions(self._formula)
        outer = writer.passes[frozenset(reductions[0].over)][0]
        length = kernel.number(chunk, "chunk")
        writer.hoist()

        def place(part: Operand, number: int) -> Linear:
            return Linear(totals + number * WORD, ((part, len(reductions) * WORD),), ir.ADDRESS)

        with kernel.when(ir.equal(is_last, 0)), kernel.loop(begin, end, counter="part") as part:
            first = kernel.let(part * length, "first")
            last = kernel.let(ir.minimum(first + length, outer.size), "last")
            self._parts[outer.counter] = first, last
            for number, total in enumerate(writer.reduce(reductions)):
                kernel.emit(StoreLanes(place(part, number), total))
        with kernel.otherwise():
            sums = [kernel.let(neutral_of(x), "total", is_mutable=True) for x in reductions]
            parts = kernel.number(sym.ceil_divide(outer.axis.size, chunk), "parts")
            with kernel.loop(0, parts, counter="part") as part:
                for number, (x, total) in enumerate(zip(reductions, sums, strict=True)):
                    term = LoadLanes(place(part, number), total.type)
                    kernel.emit(UpdateTotal(total, x.function, term))
            writer.finish(reductions, sums)
            writer.column()
        return kernel.routine(name, begin, end)

    def as_epilogue(self, name: str) -> Routine:
        """Returns a kernel that computes the tile whose edges its caller passes."""
        edges = list(map(Variable, ("top", "bottom", "left", "right")))
        self._writer.hoist()
        self._tile(*edges)
        return self._kernel.routine(name, *edges)

    def as_epilogue_of_sums(self, position: int) -> Routine:
        """Like `as_epilogue`, but the caller also passes the operand at `position`.

        It comes as an origin and the stride of its rows.
        """
        kernel, writer = self._kernel, self._writer
        names = "top", "bottom", "left", "right", "origin", "stride"
        top, bottom, left, right, origin, stride = parameters = list(map(Variable, names))
        sums = [x for x in self._formula.elements if x.array == position]
        writer.hoist(late=sums)
        with kernel.loop(top, bottom, counter="row") as row:
            writer.enter_row(row)
            start = kernel.let(ir.Call("address", (origin + row * stride,), ir.ADDRESS), "row")
            moved = Rewriter({writer.address(x).base: start for x in sums})
            self._across(left, right, moved.body(self._statements(writer.column)))
        return kernel.routine("epilogue", *parameters)

    def inline(self, span: tuple[Operand, Operand] | None = None) -> None:
        """Emits the loops inside another kernel: all, or only a `span` of the outermost."""
        writer = self._writer
        if span:
            self._parts[[*writer.rows, writer.columns][0].counter] = span
        writer.hoist()
        for trip in self._stages():

            def rows(columns: For) -> None:
                with self._kernel.aside() as body:
                    self._sweep_columns(columns)
                self._kernel.emit(*self._nested(writer.rows, body))

            cut_at_joins(self._kernel, self._loop(writer.columns, self._statements(trip)), rows)

    def _stages(self) -> list[Callable[[], None]]:
        return [self._writer.check_indices, self._writer.column][not self._formula.checks_first :]

    def _statements(self, write: Callable[[], None]) -> Body:
        with self._kernel.aside() as body:
            write()
        return body

    def _tile(self, top: Operand, bottom: Operand, left: Operand, right: Operand) -> None:
        kernel, writer = self._kernel, self._writer
        if streams_rows(self._formula, self._nest):
            with kernel.loop(top, bottom, counter="row") as row:
                writer.enter_row(row)
                self._down_columns(outer_reductions(self._formula), left, right)
            return

        def rows(columns: For) -> None:
            with kernel.loop(top, bottom, counter="row") as row:
                writer.enter_row(row)
                self._sweep_columns(columns)

        for trip in self._stages():
            columns = For(writer.columns.counter, left, right, self._statements(trip))
            cut_at_joins(kernel, columns, rows)

    def _sweep_columns(self, columns: For) -> None:
        if self._nest.along:
            self._kernel.emit(*columns.body)
        elif self._is_scalar:
            self._kernel.emit(columns)
        else:
            self._vectors.sweep(columns)

    def _across(self, left: Operand, right: Operand, body: Body) -> None:
        columns = For(self._writer.columns.counter, left, right, body)
        cut_at_joins(self._kernel, columns, self._vectors.sweep)

    def _down_columns(self, reductions: Sequence[Reduction], left: Operand, right: Operand) -> None:
        """Reads each row of a tile in order, and keeps the columns' totals on the stack."""
        kernel, writer, over = self._kernel, self._writer, frozenset(reductions[0].over)
        loads = []
        for reduction in reductions:
            type_, tile = ir.element(reduction.sum_dtype), ir.stack(TILE_COLUMNS * WORD)
            origin = kernel.let(kernel.at_start(tile, "tile") + left * -type_.itemsize, "row")
            step = writer.columns.counter, type_.itemsize
            loads.append(LoadLanes(Linear(origin, (step,), ir.ADDRESS), type_))

        def add() -> None:
            totals = [kernel.let(load, "total", is_mutable=True) for load in loads]
            with writer.inside(over):
                writer.accumulate(reductions, totals)
            kernel.emit(
                *(StoreLanes(load.address, x) for load, x in zip(loads, totals, strict=True))
            )

        def finish() -> None:
            writer.finish(reductions, list(map(kernel.let, loads)))
            writer.column()

        pairs = zip(loads, map(neutral_of, reductions), strict=True)
        self._across(left, right, [StoreLanes(load.address, start) for load, start in pairs])
        with kernel.aside() as body:
            self._across(left, right, self._statements(add))
        kernel.emit(*self._nested(writer.passes[over], body))
        self._across(left, right, self._statements(finish))

    def _pass(self, pass_: Pass) -> None:
        """Emits a pass, vectorised along its last loop unless vectors lie across or it nests."""
        kernel, (loops, body, totals) = self._kernel, pass_
        is_innermost = not any(isinstance(x, For) for x in statements_in(body))
        if not (loops and self._nest.along and is_innermost):
            kernel.emit(*self._nested(loops, body))
            return
        vectors, last = self._vectors, self._loop(loops[-1], body)
        # Four registers for each total, as long as all of them take at most half of the registers.
        widest = max((total.type.itemsize for total in totals), default=WORD)
        spare = 16 if host().vector_bytes == 64 else 8
        registers = min(spare >> (len(totals) - 1).bit_length(), 4)
        lanes = min(registers * host().vector_bytes // widest, _MOST_TOTAL_LANES)
        if totals and self._has_long_totals and not vectors.is_masked and lanes > _WIDTH:
            vectors = replace(vectors, widths=(lanes, _WIDTH))
        is_written_out = is_short(last) and not self._formula.choices
        partial = vectors.partial_totals({} if is_written_out else totals)
        with kernel.aside() as sweep:
            cut_at_joins(kernel, last, lambda segment: vectors.sweep(segment, partial))
        kernel.emit(*self._nested(loops[:-1], sweep))
        for total, wide in (pair for sums in partial.values() for pair in sums.items()):
            kernel.emit(UpdateTotal(total, totals[total], ir.joined(totals[total], wide)))

    def _loop(self, loop: NestLoop, body: Body) -> For:
        start, stop = self._parts.get(loop.counter, (0, loop.size))
        return For(loop.counter, start, stop, body)

    def _nested(self, loops: Sequence[NestLoop], body: Body) -> Body:
        for loop in reversed(loops):
            body = unrolled(self._loop(loop, body))
        return body
