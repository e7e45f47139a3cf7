"""Writes the passes of a fused loop over one row or column. Each device adds the loops around.

The source depends on the ops, the dtypes, the number of loops and on which operands are constant
or dense along them. Sizes and other strides are arguments, so one kernel serves every layer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node, Value
from ..tasks.axes import Axis
from .nests import Nest
from .source import Source

# A value that costs this many cycles waits in the output between passes over a row.
_WORTH_STORING = 8


class Level(IntEnum):
    """The innermost loop in which a value changes."""

    KERNEL = 0
    COLUMN = 1
    ELEMENT = 2


def cost_of(node: Node) -> int:
    return ops.FUNCTIONS[node.op.function].cost if isinstance(node.op, ops.Elementwise) else 1


def reduces(node: Node) -> bool:
    return isinstance(node.op, ops.Reduce)


def sum_dtype(node: Node) -> np.dtype:
    """Of a reduction's total. Long float sums would lose their small terms in float32."""
    assert isinstance(node.op, ops.Reduce)
    is_long = node.output.dtype.kind == "f" and node.op.function in ("add", "multiply")
    return np.dtype(np.float64) if is_long else node.output.dtype


class LoopWriter:
    """`operands` name the addresses of the inputs and then the outputs."""

    def __init__(
        self, source: Source, body: Graph, nest: Nest, operands: Sequence[str] = ()
    ) -> None:
        self.source, self._body, self._nest = source, body, nest
        self._inputs = {given.value: position for position, given in enumerate(body.inputs)}
        self._values = [*self._inputs, *body.outputs]
        self.operands = list(operands) or [f"x{n}" for n in range(len(self._values))]
        #: The addresses in the present row, and the indices of the loops inside it.
        self._row, self._indices = self.operands, dict[int, str]()
        self._levels = {value: self._input_level(i) for value, i in self._inputs.items()}
        for node in body.nodes:
            level = max(self._levels[value] for value in node.inputs)
            self._levels[node.output] = Level.COLUMN if reduces(node) else level
        self._writes_elements = any(axis.strides[-1] != 0 for axis in nest.reduced)
        self._stored, self._is_stored = self._value_to_store(), False

    def _load(self, position: int, level: Level) -> str:
        """An expression for an operand's present elements."""
        raise NotImplementedError

    def _store(self, name: str, position: int, level: Level) -> None:
        raise NotImplementedError

    def _elements(self, trip: Callable[[], None]) -> None:
        """One pass over the reduced axes."""
        raise NotImplementedError

    def _total(self, node: Node) -> str:
        """A variable with the result of a reduction, in its `sum_dtype`."""
        raise NotImplementedError

    def _enter_row(self, indices: Sequence[str]) -> None:
        axes = self._nest.rows
        self._row = [
            self.source.let(name + steps, "row")
            if (steps := self._steps(position, "i", indices, axes))
            else name
            for position, name in enumerate(self.operands)
        ]

    def _row_indices(self, row: str) -> list[str]:
        """Splits a row's number into an index for each axis."""
        source, indices = self.source, list[str]()
        for number, axis in reversed(list(enumerate(self._nest.rows))[1:]):
            size = source.number(f"i{number}_size", axis.size)
            indices.insert(0, source.let(f"{row} % {size}", "index"))
            row = source.let(f"{row} // {size}", "index")
        return [row, *indices] if self._nest.rows else []

    def _passes(self) -> None:
        self._hoist(Level.COLUMN)
        self._is_stored = False
        for node in filter(reduces, self._body.nodes):
            self._finish_reduction(node, self._total(node))
        if self._writes_elements:
            self._elements(lambda: self._store_results(Level.ELEMENT))
        else:
            self._store_results(Level.COLUMN)

    def _store_results(self, level: Level) -> None:
        """After all loads, since a result may have the memory of any operand."""
        if not self._nest.reduced:  # In order, since a long formula would recurse too deeply.
            for node in self._body.nodes:
                self._vector(node.output)
        names = list(map(self._vector, self._body.outputs))
        for position, name in enumerate(names, len(self._inputs)):
            self._store(name, position, level)

    def _term(self, node: Node) -> str:
        """What the present elements add to a reduction."""
        term, names = self._vector(node.inputs[0]), self.source.names
        if self._stored in names and not self._is_stored:
            self._store(names[self._stored], len(self._inputs), Level.ELEMENT)
        wide = sum_dtype(node)
        return term if wide == node.output.dtype else f'simd.cast("{wide}", {term})'

    def _finish_reduction(self, node: Node, total: str) -> None:
        source, wide, dtype = self.source, sum_dtype(node), node.output.dtype
        assert isinstance(node.op, ops.Reduce)
        self._is_stored |= self._stored in self._sources(node.inputs)
        if node.op.mean:
            count = source.number("terms", self._nest.depth)
            total = source.let(f"simd.divide({total}, {self._filled(wide, count)})")
        cast = f'simd.cast("{dtype}", {total})'
        source.names[node.output] = total if wide == dtype else source.let(cast)
        self._hoist(Level.COLUMN)

    def _filled(self, dtype: np.dtype, number: str) -> str:
        return f'simd.filled("{dtype}", {number})'

    def _hoist(self, level: Level) -> None:
        """Computes each value of `level` whose reductions are done, ahead of the inner loops."""
        for value in self._inputs:
            if self._levels[value] == level:
                self._vector(value)
        for node in self._body.nodes:
            ready = all(value in self.source.names for value in node.inputs)
            if ready and self._levels[node.output] == level and not reduces(node):
                self._vector(node.output)

    def _vector(self, value: Value) -> str:
        """The variable that holds `value`, after any lines that it takes to compute it here."""
        names = self.source.names
        if value in names:
            return names[value]
        op = value.op
        if value is self._stored and self._is_stored:
            code = self._load(len(self._inputs), Level.ELEMENT)
        elif value in self._inputs:
            code = self._load(self._inputs[value], self._levels[value])
        elif isinstance(op, ops.Cast):
            code = f'simd.cast("{op.dtype}", {self._vector(value.operands[0])})'
        else:
            assert isinstance(op, ops.Elementwise)
            code = self._applied(op.function, list(map(self._vector, value.operands)), value)
        names[value] = self.source.let(code)
        return names[value]

    def _applied(self, function: str, operands: Sequence[str], result: Value) -> str:
        return f"simd.{function}({', '.join(operands)})"

    def _address(self, position: int, level: Level, start: str = "") -> str:
        """Of an operand's present element. `_indices` has the columns' as number -1."""
        if level is Level.KERNEL:
            return self.operands[position]
        reduced = self._nest.reduced if level is Level.ELEMENT else ()
        indices = [self._indices[number] for number in range(len(reduced))]
        address = (start or self._row[position]) + self._steps(position, "r", indices, reduced)
        if self._nest.along:
            return address
        return address + self._steps(position, "c", [self._indices[-1]], [self._nest.columns])

    def _steps(self, position: int, kind: str, indices: Sequence[str], axes: Sequence[Axis]) -> str:
        return "".join(
            f" + {index} * {self._stride(position, f'{kind}{number}', axis)}"
            for number, (index, axis) in enumerate(zip(indices, axes, strict=True))
            if axis.strides[position] != 0
        )

    def _stride(self, position: int, loop: str, axis: Axis) -> str:
        stride = axis.strides[position]
        if stride in (0, self._values[position].dtype.itemsize):
            return str(stride)
        return self.source.number(f"x{position}_per_{loop}", stride)

    def _input_level(self, position: int) -> Level:
        nest = self._nest
        for level, axes in (
            (Level.ELEMENT, nest.reduced),
            (Level.COLUMN, [*nest.rows, nest.columns]),
        ):
            if any(axis.strides[position] != 0 for axis in axes):
                return level
        return Level.KERNEL

    def _value_to_store(self) -> Value | None:
        """The last costly value that both a reduction and the final pass need."""
        if not self._writes_elements:
            return None
        [result] = self._body.outputs
        reduced = [node.inputs[0] for node in self._body.nodes if reduces(node)]
        shared = self._sources(reduced) & self._sources([result])
        costly = (n.output for n in reversed(self._body.nodes) if cost_of(n) >= _WORTH_STORING)
        return next((x for x in costly if x in shared and x.dtype == result.dtype), None)

    def _sources(self, values: Sequence[Value]) -> set[Value]:
        """The per-element values that one pass must compute to get `values`."""
        needed = set(values)
        for node in reversed(self._body.nodes):
            if node.output in needed and self._levels[node.output] is Level.ELEMENT:
                needed.update(node.inputs)
        return {value for value in needed if self._levels[value] is Level.ELEMENT}


def uses_output_as_scratch(body: Graph) -> bool:
    """Whether a writer may keep a value there between two passes."""
    return any(map(reduces, body.nodes)) and max(map(cost_of, body.nodes)) >= _WORTH_STORING
