"""The loops of a fusion on a GPU: a thread for each lane. A block shares a row to reduce it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ...graph import ops
from ...graph.ir import Node
from .loop_writer import Level, LoopWriter, sum_dtype


class ThreadLoops(LoopWriter):
    def kernel(self) -> str:
        """Numba source. Its arguments are the operands' addresses, and the source's numbers."""
        source, nest = self.source, self._nest
        self._hoist(Level.KERNEL)
        source.numbers |= {"rows": nest.row_count, "columns": nest.columns.size}
        if nest.along:
            header = "for row in range(block, rows, blocks)"
        else:
            header = "for index in range(block * lanes + lane, rows * columns, blocks * lanes)"
        with source.block(header):
            if not nest.along:
                source.line("row, column = index // columns, index % columns")
                self._indices[-1] = "column"
            self._enter_row(self._row_indices("row"))
            self._passes()
        reducers = {n.op.function for n in self._body.nodes if isinstance(n.op, ops.Reduce)}
        lines = [
            "from .cuda.cooperative import reducer\n\n",
            "def kernel(simd, device):",
            *(f'    across_{name} = reducer(simd, device, "{name}")' for name in sorted(reducers)),
            "\n    def body(block, blocks, lane, lanes, args, unused):",
            *(f"        {name} = args.{name}" for name in (*self.operands, *source.numbers)),
            *source.lines,
            "\n    return body\n",
        ]
        return "\n".join(lines)

    def _load(self, position: int, level: Level) -> str:
        return f'simd.load("{self._values[position].dtype}", {self._address(position, level)})'

    def _store(self, name: str, position: int, level: Level) -> None:
        self.source.line(f"simd.store({name}, {self._address(position, level)})")

    def _elements(self, trip: Callable[[], None]) -> None:
        source, nest = self.source, self._nest
        with contextlib.ExitStack() as loops:
            for number, axis in enumerate(nest.reduced):
                size, index = source.number(f"r{number}_size", axis.size), f"r{number}"
                is_shared = nest.along and number == len(nest.reduced) - 1
                bounds = f"lane, {size}, lanes" if is_shared else size
                loops.enter_context(source.block(f"for {index} in range({bounds})"))
                self._indices[number] = index
            trip()

    def _total(self, node: Node) -> str:
        assert isinstance(node.op, ops.Reduce)
        source, function = self.source, node.op.function
        total = source.let(f'simd.neutral("{sum_dtype(node)}", "{function}")')
        self._elements(
            lambda: source.line(f"{total} = simd.{function}({total}, {self._term(node)})")
        )
        return source.let(f"across_{function}({total}, lane, lanes)") if self._nest.along else total
