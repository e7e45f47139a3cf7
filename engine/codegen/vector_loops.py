"""The loops of a fusion on the CPU: in vectors where the operands are dense, and then the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Graph, Node
from ...graph.symbolic import Int
from ...jit_kernels.layouts.host import host
from ..tasks.axes import Axis
from .loop_writer import Level, LoopWriter, cost_of, reduces, sum_dtype
from .nests import Nest
from .source import Source

#: The most columns whose totals a block keeps on the stack.
TILE_COLUMNS = 1024
# With such an op or this many, it pays to fill the lanes even from strided elements.
_COSTLY_OP, _COSTLY_COUNT = 12, 48
# The elements that one trip takes. A reduction needs totals that do not wait for each other.
_WIDTHS, _REDUCING_WIDTHS = (8,), (32, 8)
# A loop of at most this many trips is written out, so that its elements can stay in registers.
_UNROLLED = 4
_PER_TOTAL = 8


def is_costly(body: Graph) -> bool:
    return len(body.nodes) > _COSTLY_COUNT or any(cost_of(n) >= _COSTLY_OP for n in body.nodes)


def work_of(body: Graph, nest: Nest) -> Int:
    """An estimate in cycles."""
    elements = nest.row_count * nest.columns.size * sym.maximum(nest.depth, 1)
    return elements * (len(body.inputs) + sum(map(cost_of, body.nodes))) // host().lanes


def can_split(body: Graph, nest: Nest) -> bool:
    """Whether no reduction needs another, and all that is written is their results."""
    if not nest.reduced or any(axis.strides[-1] != 0 for axis in nest.reduced):
        return False
    reduced: set[object] = set()
    for node in body.nodes:
        is_late = not reduced.isdisjoint(node.inputs)
        if is_late and reduces(node):
            return False
        if is_late or reduces(node):
            reduced.add(node.output)
    return True


class VectorLoops(LoopWriter):
    """A value that is the same in all lanes has one, and `simd` spreads it where it is used."""

    def __init__(
        self, source: Source, body: Graph, nest: Nest, operands: Sequence[str] = ()
    ) -> None:
        super().__init__(source, body, nest, operands)
        self._is_costly = is_costly(body)
        self._widths: Sequence[int] = _WIDTHS
        self._reducing_widths: Sequence[int] = _REDUCING_WIDTHS
        #: Of the present innermost loop: its lanes, how many may be used if not all, and where
        #: it finds the operands that may be broadcast at run time.
        self._lanes, self._remaining, self._spread = 1, "", dict[int, str]()
        #: The range of the outermost reduced axis, if only a part is taken.
        self._part: tuple[str, str] | None = None

    def kernel(self, block_rows: Int, block_columns: Int) -> str:
        """Its block is the operands' addresses, and then the source's numbers."""
        source, nest = self.source, self._nest
        self._hoist(Level.KERNEL)
        source.numbers |= {"rows": nest.row_count, "block_rows": block_rows}
        source.numbers |= {"columns": nest.columns.size, "block_columns": block_columns}
        source.line("across = (columns + block_columns - 1) // block_columns")
        with source.block("for index in range(begin, end)"):
            source.line("top = index // across * block_rows")
            source.line("left = index % across * block_columns")
            source.line("bottom = min(top + block_rows, rows)")
            source.line("right = min(left + block_columns, columns)")
            # Every block has all of so few columns, so their loop can be written out.
            is_short = isinstance(size := nest.columns.size, int) and size <= _UNROLLED
            self._region(*(("0", str(size)) if is_short else ()))
        return self._text("block, begin, end")

    def epilogue(self) -> str:
        self._hoist(Level.KERNEL)
        self._region()
        return self._text("block, top, bottom, left, right")

    def epilogue_of_sums(self, position: int) -> str:
        """The operand at `position` has its rows `stride` apart from `origin`."""
        source, self._widths = self.source, (host().lanes,)
        self._hoist(Level.KERNEL)
        with source.block("for row in range(top, bottom)"):
            self._enter_row(self._row_indices("row"))
            self._row[position] = source.let("address(origin + row * stride)", "row")
            self._columns("left", "right", self._passes)
        return self._text("block, top, bottom, left, right, origin, stride")

    def split_kernel(self, chunk: Int) -> str:
        """Reduces to one element. Each block leaves its totals, and the `last` task joins them.

        The totals' address and that flag follow the operands.
        """
        source, size = self.source, self._nest.reduced[0].size
        reductions = list(filter(reduces, self._body.nodes))
        source.numbers |= {"chunk": chunk, "size": size, "parts": sym.ceil_divide(size, chunk)}
        self._hoist(Level.KERNEL)

        def place(number: int) -> str:
            return f"totals + (part * {len(reductions)} + {number}) * {_PER_TOTAL}"

        with source.block("if last == 0"), source.block("for part in range(begin, end)"):
            self._part = source.let("part * chunk"), source.let("min(part * chunk + chunk, size)")
            for number, node in enumerate(reductions):
                source.line(f"simd.write({self._total(node)}, {place(number)})")
        with source.block("else"):
            for number, node in enumerate(reductions):
                total = self._neutral(node, 1)
                with source.block("for part in range(parts)"):
                    term = f'simd.read("{sum_dtype(node)}", 1, {place(number)})'
                    source.line(f"{total} = {_combined(node, total, term)}")
                self._finish_reduction(node, total)
            self._store_results(Level.COLUMN)
        return self._text("block, begin, end", "totals", "last")

    def inline(self) -> None:
        """All of it, inside another kernel. Such loops are short, so vectors are narrow."""
        widest = max(value.dtype.itemsize for value in self._levels)
        self._widths = self._reducing_widths = (min(32 // widest, 8),)
        self._hoist(Level.KERNEL)

        def rows(indices: list[str]) -> None:
            if len(indices) < len(self._nest.rows):
                size = self.source.number("", self._nest.rows[len(indices)].size)
                self._each("0", size, lambda index: rows([*indices, index]))
                return
            self._enter_row(indices)
            self._columns("0", self.source.number("", self._nest.columns.size), self._passes)

        rows([])

    def _text(self, parameters: str, *more: str) -> str:
        addresses = [f"{name} = address(block[{n}])" for n, name in enumerate(self.operands)]
        names = enumerate([*more, *self.source.numbers], len(addresses))
        loads = (f"    {line}" for line in (*addresses, *(f"{x} = block[{n}]" for n, x in names)))
        return "\n".join([f"def kernel({parameters}):", *loads, *self.source.lines, "    return 0"])

    def _region(self, left: str = "left", right: str = "right") -> None:
        with self.source.block("for row in range(top, bottom)"):
            self._enter_row(self._row_indices("row"))
            if not self._nest.along and can_split(self._body, self._nest):
                self._down_columns()
            else:
                self._columns(left, right, self._passes)

    def _columns(self, left: str, right: str, trip: Callable[[], None]) -> None:
        if self._nest.along:
            trip()
        else:
            self._sweep(-1, left, right, self._widths, trip)

    def _down_columns(self) -> None:
        """Reads each row of a tile in order, and keeps the columns' totals on the stack."""
        source, reductions = self.source, list(filter(reduces, self._body.nodes))
        tiles = {node: source.let(f"stack({TILE_COLUMNS * _PER_TOTAL})") for node in reductions}
        sweep = partial(self._sweep, -1, "left", "right", self._widths)

        def place(node: Node) -> str:
            return f"{tiles[node]} + ({self._indices[-1]} - left) * {sum_dtype(node).itemsize}"

        def total(node: Node) -> str:
            return f'simd.read("{sum_dtype(node)}", {self._lanes}, {place(node)})'

        def start() -> None:
            for node in reductions:
                source.line(f"simd.write({self._neutral(node, self._lanes)}, {place(node)})")

        def add() -> None:
            for node in reductions:
                combined = _combined(node, total(node), self._term(node))
                source.line(f"simd.write({combined}, {place(node)})")

        def finish() -> None:
            for node in reductions:
                self._finish_reduction(node, source.let(total(node)))
            self._store_results(Level.COLUMN)

        sweep(start)
        self._reduced_loops(len(self._nest.reduced), lambda: sweep(add))
        sweep(finish)

    def _elements(self, trip: Callable[[], None], widths: Sequence[int] = ()) -> None:
        last = len(self._nest.reduced) - 1
        if not self._nest.along:
            self._reduced_loops(last + 1, trip)
            return
        sweep = partial(self._sweep, last, *self._range(last), widths or self._widths, trip)
        self._reduced_loops(last, sweep)

    def _reduced_loops(self, count: int, trip: Callable[[], None], number: int = 0) -> None:
        def inner(index: str) -> None:
            self._indices[number] = index
            self._reduced_loops(count, trip, number + 1)

        if number == count:
            trip()
        else:
            self._each(*self._range(number), inner)

    def _range(self, number: int) -> tuple[str, str]:
        if self._part and not number:
            return self._part
        return "0", self.source.number(f"r{number}_size", self._nest.reduced[number].size)

    def _total(self, node: Node) -> str:
        source, along = self.source, self._nest.along
        assert isinstance(node.op, ops.Reduce)
        widths = (host().lanes,) if self._is_costly else (*self._reducing_widths, 1)
        if along and _is_short(*self._range(len(self._nest.reduced) - 1)):
            widths = (1,)
        totals = {n: self._neutral(node, n) for n in (widths if along else [self._lanes])}

        def add() -> None:
            total = totals[self._lanes]
            combined = _combined(node, total, self._term(node))
            if along and self._remaining:
                combined = f"simd.blend({self._remaining}, {combined}, {total})"
            source.line(f"{total} = {combined}")

        self._elements(add, self._reducing_widths)
        if not along:
            return totals[self._lanes]
        first, *others = (f'simd.joined("{node.op.function}", {x})' for x in totals.values())
        for other in others:
            first = _combined(node, first, other)
        return source.let(first)

    def _neutral(self, node: Node, lanes: int) -> str:
        assert isinstance(node.op, ops.Reduce)
        return self.source.let(f'simd.start("{sum_dtype(node)}", "{node.op.function}", {lanes})')

    def _filled(self, dtype: np.dtype, number: str) -> str:
        return f'simd.number("{dtype}", {number})'

    def _each(self, start: str, stop: str, trip: Callable[[str], None]) -> None:
        source = self.source
        if not _is_short(start, stop):
            with source.block(f"for {(index := source.new_name('i'))} in range({start}, {stop})"):
                trip(index)
            return
        for number in range(int(stop)):
            with source.nested_names():
                trip(str(number))

    def _sweep(
        self, number: int, start: str, stop: str, widths: Sequence[int], trip: Callable[[], None]
    ) -> None:
        """The loop whose trips the lanes share: over the columns, or the last reduced axis."""
        source = self.source

        def single(index: str) -> None:
            with self._in_lanes(number, index, 1):
                trip()

        def vectors(start: str, stop: str, lanes: int, remaining: str = "") -> None:
            index = source.new_name("i")
            with (
                source.block(f"for {index} in range({start}, {stop}, {lanes})"),
                self._in_lanes(number, index, lanes, remaining and f"{remaining} - {index}"),
            ):
                trip()

        if self._is_costly and not _is_short(start, stop):
            vectors(start, stop, host().lanes, stop)
            return
        if not _is_short(start, stop) and (tests := self._tests_of_density()) is not None:
            start = source.let(start, "start")
            with source.block(f"if {' & '.join([f'({stop} - {start} >= {widths[-1]})', *tests])}"):
                self._spread = self._spread_operands(widths[0])
                for lanes in widths:
                    end = source.let(f"{stop} - ({stop} - {start}) % {lanes}", "end")
                    vectors(start, end, lanes)
                    source.line(f"{start} = {end}")
                self._spread = {}
        self._each(start, stop, single)

    @contextlib.contextmanager
    def _in_lanes(self, number: int, index: str, lanes: int, remaining: str = "") -> Iterator[None]:
        self._indices[number], self._lanes, self._remaining = index, lanes, remaining
        yield
        self._lanes, self._remaining = 1, ""

    @property
    def _lane_axis(self) -> tuple[str, Axis]:
        nest = self._nest
        return (
            (f"r{len(nest.reduced) - 1}", nest.reduced[-1]) if nest.along else ("c0", nest.columns)
        )

    def _tests_of_density(self) -> list[str] | None:
        """What must hold for plain vector loads and stores. None if that is unlikely."""
        tests = []
        for position, stride in enumerate(self._lane_axis[1].strides):
            width = self._values[position].dtype.itemsize
            if stride in (0, width):
                continue
            if isinstance(stride, int):
                return None
            name = self._stride(position, *self._lane_axis)
            # An input that is broadcast is read from a copy in every lane.
            is_spread = self._may_be_spread(position)
            tests.append(f"({name} & {~width} == 0)" if is_spread else f"({name} == {width})")
        return tests

    def _may_be_spread(self, position: int) -> bool:
        """Only if the row's address says where its one element is."""
        nest, stride = self._nest, self._lane_axis[1].strides[position]
        others = nest.reduced[:-1] if nest.along else nest.reduced
        is_fixed = all(axis.strides[position] == 0 for axis in others)
        return is_fixed and position < len(self._inputs) and isinstance(stride, sym.Sym)

    def _spread_operands(self, lanes: int) -> dict[int, str]:
        """The totals of an empty reduction are written, but its operands cannot be read."""
        spread, depth = {}, self._nest.depth
        is_empty = self.source.number("is_empty", sym.equal(depth, 0)) if depth != 1 else "0"
        for position in filter(self._may_be_spread, range(len(self._inputs))):
            dtype, stride = self._values[position].dtype, self._stride(position, *self._lane_axis)
            has_none = is_empty if self._levels[self._values[position]] is Level.ELEMENT else "0"
            operand = f"{self._row[position]}, {stride} + {has_none}"
            spread[position] = self.source.let(f'simd.spread("{dtype}", {lanes}, {operand})', "row")
        return spread

    def _load(self, position: int, level: Level) -> str:
        dtype, address = self._values[position].dtype, self._vector_address(position, level)
        stride = self._lane_stride(position, level)
        if stride == "0":
            return f'simd.read("{dtype}", 1, {address})'
        if self._remaining:
            return f'simd.gather("{dtype}", {address}, {stride}, {self._remaining})'
        return f'simd.read("{dtype}", {self._lanes}, {address})'

    def _store(self, name: str, position: int, level: Level) -> None:
        address, stride = self._vector_address(position, level), self._lane_stride(position, level)
        name = f"simd.widened({name}, {1 if stride == '0' else self._lanes})"
        if self._remaining and stride != "0":
            self.source.line(f"simd.scatter({name}, {address}, {stride}, {self._remaining})")
        else:
            self.source.line(f"simd.write({name}, {address})")

    def _vector_address(self, position: int, level: Level) -> str:
        return self._address(position, level, self._spread.get(position, ""))

    def _lane_stride(self, position: int, level: Level) -> str:
        is_outside = level < (Level.ELEMENT if self._nest.along else Level.COLUMN)
        return "0" if is_outside else self._stride(position, *self._lane_axis)


def _combined(node: Node, total: str, term: str) -> str:
    assert isinstance(node.op, ops.Reduce)
    return f"simd.{node.op.function}({total}, {term})"


def _is_short(start: str, stop: str) -> bool:
    return start == "0" and stop.isdigit() and int(stop) <= _UNROLLED
