"""The loops of a fusion on a GPU. A thread takes a *run* of elements, in one load if dense."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...abi import WORD
from ...descriptors import is_narrow_float
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Graph, Node, Value
from ...graph.symbolic import Int
from ...jit_kernels.layouts.gpu import VECTOR_BYTES
from ..tasks.axes import Axis
from .loop_writer import Level, LoopWriter, cost_of, reduces, sum_dtype
from .nests import Nest
from .source import Source
from .teams import Grid, Teams, teams_for

_LONGEST_RUN = 8
# A loop that costs more cycles than this waits for no load, and runs would only cost registers.
_MOST_COST_IN_RUNS = 256
# A row of at least this many runs starts with a short one, so that the others are aligned.
_LEAST_RUNS_TO_SKEW = 8


class Stage(NamedTuple):
    """A launch of a kernel: its blocks, and its words after the address of the totals."""

    blocks: Int
    words: Sequence[Int]


class _Writer(LoopWriter):
    """A thread with one element at a time."""

    def _definition(self, name: str, parameters: str, preamble: Sequence[str] = ()) -> list[str]:
        numbers = (*self.operands, *self.source.numbers)
        return [
            *preamble,
            f"    def {name}({parameters}):",
            *(f"        {number} = args.{number}" for number in numbers),
            *self.source.lines,
        ]

    def _load(self, position: int, level: Level) -> str:
        return f'simd.load("{self._values[position].dtype}", {self._address(position, level)})'

    def _store(self, name: str, position: int, level: Level) -> None:
        dtype, address = self._values[position].dtype, self._address(position, level)
        self.source.line(f'simd.store("{dtype}", {name}, {address})')

    def _applied(self, function: str, operands: Sequence[str], result: Value) -> str:
        code = super()._applied(function, operands, result)
        return f'simd.cast("{result.dtype}", {code})' if is_narrow_float(result.dtype) else code

    def _value_to_store(self) -> None:
        """A GPU computes a value again in less time than it stores it."""


class Epilogue(_Writer):
    """`body` of a product's sums, which are its input number `position`."""

    def __init__(self, body: Graph, nest: Nest, position: int) -> None:
        super().__init__(Source(indent=2), body, nest)
        self._position = position

    def kernel(self, dtype: str, side: int) -> str:
        """Numba source for the whole product."""
        self._indices[-1] = "column"
        self._enter_row(self._row_indices("row"))
        self._store_results(Level.COLUMN)
        preamble = "from .cuda.products import matmul\n\n", "def kernel(simd, device):"
        lines = self._definition("finish", "args, total, row, column", preamble)
        return "\n".join(
            [*lines, f'\n    return matmul(simd, device, "{dtype}", {side}, device(finish))\n']
        )

    def _load(self, position: int, level: Level) -> str:
        return "total" if position == self._position else super()._load(position, level)


class ThreadLoops(_Writer):
    """A reduction that is cut into parts has a stage of its own, which leaves their totals.

    Each stage computes the reductions before it from their totals.
    """

    def __init__(self, body: Graph, nest: Nest, grid: Grid) -> None:
        super().__init__(Source(indent=2), body, nest)
        self._grid, self._reductions = grid, list(filter(reduces, body.nodes))
        axis = nest.reduced[-1] if nest.along else nest.columns
        widest = max(value.dtype.itemsize for value in self._values)
        is_plain = axis.size == 1 or sum(map(cost_of, body.nodes)) > _MOST_COST_IN_RUNS
        self._length = 1 if is_plain else min(VECTOR_BYTES // widest, _LONGEST_RUN)
        self._runs = sym.ceil_divide(axis.size, self._length)
        self._teams = Teams(1, 1, 1)
        self.stages: list[Stage] = []
        self.totals_bytes: Int = 0

    def kernel(self) -> str:
        """Numba source. Its arguments are the operands' addresses, and the source's numbers."""
        self._hoist(Level.KERNEL)
        if self._nest.reduced:
            self._reduce()
        else:
            self._map()
        names = {node.op.function for node in self._reductions if isinstance(node.op, ops.Reduce)}
        preamble = [
            "from .cuda.cooperative import reducer\n\n",
            "def kernel(simd, device):",
            *(f'    across_{name} = reducer(simd, device, "{name}")' for name in sorted(names)),
        ]
        lines = self._definition("body", "block, blocks, lane, lanes, args, rest", preamble)
        return "\n".join([*lines, "\n    return body\n"])

    def _map(self) -> None:
        source, nest, length = self.source, self._nest, self._length
        columns, out = source.number("columns", nest.columns.size), len(self._values) - 1
        skew = sym.at_most(_LEAST_RUNS_TO_SKEW * length, nest.columns.size) * (length - 1)
        runs = sym.ceil_divide(nest.columns.size + skew, length)
        self.stages = [Stage(blocks := self._grid.blocks_for(nest.row_count * runs), [])]
        sizes, step = [*(axis.size for axis in nest.rows), runs], blocks * self._grid.threads
        with self._stepping("i", sizes, "block * lanes + lane", step) as (*indices, run):
            self._enter_row(indices)
            self._indices[-1] = "column"
            if length == 1:
                source.line(f"column = {run}")
                self._passes()
                return
            shift = self._values[out].dtype.itemsize.bit_length() - 1
            source.line(f"end = ({run} + 1) * {length}")
            source.line(f"end -= {self._row[out]} >> {shift} & {source.number('skew', skew)}")
            source.line(f"column = end - {length} if end > {length} else 0")
            source.line(f"count = (end if end < {columns} else {columns}) - column")
            with source.block("if count > 0"):
                self._passes()

    def _reduce(self) -> None:
        source, nest = self.source, self._nest
        items = nest.row_count * (1 if nest.along else self._runs)
        steps = sym.product(self._steps_by_axis)
        team, groups, parts = self._teams = teams_for(self._grid, items, steps, int(nest.along))
        self._stage_launches(items)
        source.numbers |= {"items": items, "team": team, "groups": groups, "parts": parts}
        source.line("totals, stage, units, width = rest[0], rest[1], rest[2], lanes // team")
        seat = (
            "lane % team, lane // team, 1" if nest.along else "lane // width, lane % width, width"
        )
        source.line(f"member, slot, gap = {seat}")
        with source.block("for unit in range(block, units, blocks)"):
            source.line("part, item = unit // groups, unit % groups * width + slot")
            source.line("is_live = item < items")
            source.line("row = item = item if is_live else items - 1")
            if not nest.along:
                source.numbers |= {"runs": self._runs, "columns": nest.columns.size}
                source.line(f"row, column = item // runs, item % runs * {self._length}")
                source.line("count = columns - column")
                self._indices[-1] = "column"
            self._enter_row(self._row_indices("row"))
            self._passes()

    def _stage_launches(self, items: Int) -> None:
        _, groups, parts = self._teams
        is_split, count = sym.less(1, parts), len(self._reductions)
        units = dict.fromkeys(range(count if parts != 1 else 0), is_split * groups * parts)
        units[count] = groups * parts if self._writes_elements else groups
        self.stages = [
            Stage(sym.minimum(number, self._grid.most_blocks), [stage, number])
            for stage, number in units.items()
        ]
        self.totals_bytes = is_split * count * parts * items * self._total_lanes * WORD

    @property
    def _steps_by_axis(self) -> list[Int]:
        *outer, last = (axis.size for axis in self._nest.reduced)
        return [*outer, self._runs if self._nest.along else last]

    @property
    def _total_lanes(self) -> int:
        return 1 if self._nest.along else self._length

    @contextlib.contextmanager
    def _stepping(
        self, stem: str, sizes: Sequence[Int], start: str, step: Int, only_if: str = ""
    ) -> Iterator[list[str]]:
        """A loop over every `step`-th point of a box. Its indices move by carries, not division."""
        source, names = self.source, [f"{stem}{axis}" for axis in range(len(sizes))]
        end = source.number(f"{stem}_count", sym.product(sizes))
        end = f"{end} if {only_if} else 0" if only_if else end
        bounds = f"{start}, {end}, {source.number(f'{stem}_step', step)}"
        if len(sizes) == 1:
            with source.block(f"for {names[0]} in range({bounds})"):
                yield names
            return
        source.line(f"{names[0]} = {start}")
        for name, size in zip(names[:0:-1], sizes[:0:-1], strict=True):
            radix = sym.maximum(size, 1)
            source.numbers |= {f"{name}_radix": radix, f"{name}_step": step % radix}
            source.line(
                f"{names[0]}, {name} = {names[0]} // {name}_radix, {names[0]} % {name}_radix"
            )
            step //= radix
        source.number(f"{names[0]}_step", step)
        with source.block(f"for _ in range({bounds})"):
            with source.nested_names():
                yield names
            for axis, name in reversed(list(enumerate(names))):
                source.line(f"{name} += {name}_step")
                if axis:
                    with source.block(f"if {name} >= {name}_radix"):
                        source.line(f"{name} -= {name}_radix")
                        source.line(f"{names[axis - 1]} += 1")

    def _run_stride(self, position: int, level: Level) -> str | None:
        """Between the elements of an operand's run. None if it has one number for all of them."""
        nest = self._nest
        axis: Axis = nest.reduced[-1] if nest.along else nest.columns
        varies = level is Level.ELEMENT if nest.along else level is not Level.KERNEL
        if self._length == 1 or not varies or axis.strides[position] == 0:
            return None
        return self._stride(position, f"r{len(nest.reduced) - 1}" if nest.along else "c0", axis)

    def _load(self, position: int, level: Level) -> str:
        if (stride := self._run_stride(position, level)) is None:
            return super()._load(position, level)
        run = f'"{self._values[position].dtype}", {self._length}'
        return f"simd.load_run({run}, {self._address(position, level)}, {stride}, count)"

    def _store(self, name: str, position: int, level: Level) -> None:
        with contextlib.ExitStack() as blocks:
            if self._nest.reduced and level is Level.COLUMN:
                blocks.enter_context(self.source.block("if is_live and member == 0"))
            if (stride := self._run_stride(position, level)) is None:
                super()._store(name, position, level)
            else:
                run = f'"{self._values[position].dtype}", {self._length}, {name}'
                address = self._address(position, level)
                self.source.line(f"simd.store_run({run}, {address}, {stride}, count)")

    def _elements(self, trip: Callable[[], None]) -> None:
        source, nest, (team, _, parts) = self.source, self._nest, self._teams
        if not nest.reduced:
            trip()
            return
        start = "part * team + member"
        with self._stepping("r", self._steps_by_axis, start, parts * team, "is_live") as indices:
            self._indices |= enumerate(indices)
            if nest.along and self._length > 1:
                source.line(f"first = {indices[-1]} * {self._length}")
                source.line(f"count = {source.number('length', nest.reduced[-1].size)} - first")
                self._indices[len(indices) - 1] = "first"
            trip()

    def _term(self, node: Node) -> str:
        """A run is combined before it is widened, since most GPUs are slow in float64."""
        assert isinstance(node.op, ops.Reduce)
        term = self._vector(node.inputs[0])
        if self._nest.along and self._length > 1:
            term = f'simd.fold("{node.op.function}", {self._length}, {term}, count)'
        return f'simd.cast("{sum_dtype(node)}", {term})'

    def _total(self, node: Node) -> str:
        assert isinstance(node.op, ops.Reduce)
        source, function, lanes = self.source, node.op.function, self._total_lanes
        neutral = source.let(f'simd.neutral("{sum_dtype(node)}", "{function}")')
        total = source.let(_run_of([neutral] * lanes))

        def add(term: str) -> None:
            source.line(f"{total} = simd.{function}({total}, {term})")

        members = [total] if lanes == 1 else [f"{total}[{n}]" for n in range(lanes)]

        def combine_members() -> None:
            shared = [f"across_{function}({member}, lane, gap, team)" for member in members]
            source.line(f"{total} = {_run_of(shared)}")

        if self._teams.parts == 1:
            self._elements(lambda: add(self._term(node)))
            if self._nest.reduced:
                combine_members()
            return total
        stage, dtype = self._reductions.index(node), f'"{sum_dtype(node)}"'

        def addresses(part: str) -> list[str]:
            first = f"totals + (({stage} * parts + {part}) * items + item) * {lanes * WORD}"
            name = source.let(first, "address")
            return [f"{name} + {lane * WORD}" for lane in range(lanes)]

        with source.block(f"if parts == 1 or stage == {stage}"):
            self._elements(lambda: add(self._term(node)))
        with source.block("else"), source.block("for other in range(member, parts, team)"):
            add(_run_of([f"simd.load({dtype}, {address})" for address in addresses("other")]))
        combine_members()
        with source.block(f"if stage == {stage}"):
            with source.block("if is_live and member == 0"):
                for member, address in zip(members, addresses("part"), strict=True):
                    source.line(f"simd.store({dtype}, {member}, {address})")
            source.line("continue")
        return total


def _run_of(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"simd.run_of(({', '.join(values)}))"
