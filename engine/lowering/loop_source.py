"""Writes the Numba source of a fused loop.

The source depends on the ops, the dtypes, the number of loops and on which operands are constant
or dense along them. Sizes and other strides are arguments, so one kernel serves every layer.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Graph, Node, Value
from ...graph.symbolic import Int
from ..tasks.axes import Axis

_HEADER = """\
from .compiler import simd
from .compiler.intrinsics import words
from .compiler.simd import LANES


def kernel({parameters}):
    args = words(block)
"""
# A value that costs this many cycles waits in the output between passes over a row.
_WORTH_STORING = 8


@dataclass(frozen=True)
class Nest:
    """Loops over `rows`, then `columns`, then `reduced` once for each reduction.

    Vectors lie along the last reduced axis if `along`, and otherwise along the columns. Strides
    are those of the inputs and then the output.
    """

    rows: Sequence[Axis]
    columns: Axis
    reduced: Sequence[Axis]
    along: bool


class _Level(IntEnum):
    """The innermost loop in which a value changes."""

    KERNEL = 0
    COLUMN = 1
    ELEMENT = 2


class LoopWriter:
    """Writes one kernel. Its block is the operands' addresses, then the numbers returned here."""

    _INDENT = 1

    def __init__(self, body: Graph, nest: Nest) -> None:
        self._body, self._nest = body, nest
        [self._result] = body.outputs
        self._inputs = {source.value: position for position, source in enumerate(body.inputs)}
        self._out = len(self._inputs)
        self._operands = [*(f"x{position}" for position in range(self._out)), "out"]
        self._numbers: dict[str, Int] = {}
        self._lines: list[str] = []
        self._indent = self._INDENT
        self._names: ChainMap[Value, str] = ChainMap()
        self._serials = itertools.count()
        self._levels = {value: self._input_level(i) for value, i in self._inputs.items()}
        for node in body.nodes:
            level = max(self._levels[value] for value in node.inputs)
            self._levels[node.output] = _Level.COLUMN if self._reduces(node) else level
        self._writes_elements = any(axis.strides[-1] != 0 for axis in nest.reduced)
        self._stored = self._value_to_store()
        self._is_stored = False

    @property
    def uses_output_as_scratch(self) -> bool:
        return self._stored is not None

    def kernel(self, rows: Int, block_rows: Int, block_columns: Int) -> tuple[str, list[Int]]:
        self._hoist_invariants()
        self._numbers |= {"rows": rows, "block_rows": block_rows}
        self._numbers |= {"columns": self._nest.columns.size, "block_columns": block_columns}
        self._line("across = (columns + block_columns - 1) // block_columns")
        with self._block("for index in range(begin, end)"):
            self._line("top, left = index // across * block_rows, index % across * block_columns")
            self._line("bottom, right = top + block_rows, left + block_columns")
            self._line("bottom = bottom if bottom < rows else rows")
            self._line("right = right if right < columns else columns")
            self._region()
        return self._source("block, begin, end")

    def epilogue(self) -> tuple[str, list[Int]]:
        self._hoist_invariants()
        self._region()
        return self._source("block, top, bottom, left, right")

    def _source(self, parameters: str) -> tuple[str, list[Int]]:
        names = [*self._operands, *self._numbers]
        loads = "".join(f"    {name} = args[{word}]\n" for word, name in enumerate(names))
        body = "\n".join([*self._lines, "    return 0\n"])
        return _HEADER.format(parameters=parameters) + loads + body, list(self._numbers.values())

    def _region(self) -> None:
        nest = self._nest
        with self._block("for row in range(top, bottom)"):
            self._row_addresses()
            columns = self._block("for column in range(left, right, LANES)")
            with contextlib.nullcontext() if nest.along else columns:
                self._passes()

    def _hoist_invariants(self) -> None:
        self._hoist(_Level.KERNEL)

    def _row_addresses(self) -> None:
        indices = self._row_indices()
        for position, name in enumerate(self._operands):
            if position == self._out or self._levels[self._body.inputs[position].value]:
                self._line(f"{name}_row = {name}{self._steps(position, indices, self._nest.rows)}")

    def _access(self, address: str, step: str, remaining: str) -> str:
        return f"{address}, {step}, {remaining}"

    def _across(self, function: str, total: str) -> str:
        return f'simd.across("{function}", {total})'

    @contextlib.contextmanager
    def _along(self, index: str) -> Iterator[str]:
        """The loop whose trips the lanes share. Yields how many of them are in use."""
        with self._block(f"for {index} in range(0, {index}_size, LANES)"):
            yield f"{index}_size - {index}"

    def _row_indices(self) -> list[str]:
        """Splits the row's number into an index for each axis."""
        if len(self._nest.rows) < 2:
            return ["row"] * len(self._nest.rows)
        indices = [f"i{number}" for number in range(len(self._nest.rows))]
        rest = "row"
        for index, axis in reversed(list(zip(indices, self._nest.rows, strict=True))[1:]):
            self._numbers[f"{index}_size"] = axis.size
            self._line(f"i0, {index} = {rest} // {index}_size, {rest} % {index}_size")
            rest = "i0"
        return indices

    def _passes(self) -> None:
        self._hoist(_Level.COLUMN)
        for node in filter(self._reduces, self._body.nodes):
            self._reduction(node)
            self._hoist(_Level.COLUMN)
        with self._elements() if self._writes_elements else contextlib.nullcontext():
            operand = self._operand(self._out, self._writes_elements)
            self._line(f"simd.store({self._vector(self._result)}, {operand})")

    def _reduction(self, node: Node) -> None:
        op, dtype, total = node.op, node.output.dtype, self._new_name()
        assert isinstance(op, ops.Reduce)
        # Long float sums would lose their small terms in float32.
        wide = (
            np.dtype(np.float64)
            if dtype.kind == "f" and op.function in ("add", "multiply")
            else dtype
        )
        self._line(f'{total} = simd.neutral("{wide}", "{op.function}")')
        with self._elements() as count:
            term = self._vector(node.inputs[0])
            term = term if wide == dtype else f'simd.cast("{wide}", {term})'
            combined = f"simd.{op.function}({total}, {term})"
            self._line(
                f"{total} = " + (f"simd.blend({count}, {combined}, {total})" if count else combined)
            )
            if self._stored in self._names and not self._is_stored:
                assert self._stored is not None
                self._line(
                    f"simd.store({self._names[self._stored]}, {self._operand(self._out, True)})"
                )
                self._is_stored = True
        if self._nest.along:
            self._line(f"{total} = {self._across(op.function, total)}")
        if op.mean:
            self._numbers["count"] = sym.product(axis.size for axis in self._nest.reduced)
            self._line(f'{total} = simd.divide({total}, simd.filled("{wide}", count))')
        if wide != dtype:
            self._line(f'{total} = simd.cast("{dtype}", {total})')
        self._names[node.output] = total

    @contextlib.contextmanager
    def _elements(self) -> Iterator[str]:
        """One pass over the reduced axes. Yields the lanes in use, if they lie along it."""
        count = ""
        with contextlib.ExitStack() as loops:
            for number, axis in enumerate(self._nest.reduced):
                self._numbers[f"r{number}_size"] = axis.size
                if self._nest.along and number == len(self._nest.reduced) - 1:
                    count = loops.enter_context(self._along(f"r{number}"))
                else:
                    loops.enter_context(self._block(f"for r{number} in range(r{number}_size)"))
            yield count

    def _hoist(self, level: _Level) -> None:
        """Computes each value of `level` whose reductions are done, ahead of the inner loops."""
        for value in self._inputs:
            if self._levels[value] == level:
                self._vector(value)
        for node in self._body.nodes:
            ready = all(value in self._names for value in node.inputs)
            if ready and self._levels[node.output] == level and not self._reduces(node):
                self._vector(node.output)

    def _vector(self, value: Value) -> str:
        """The variable that holds `value`, after any lines that it takes to compute it here."""
        if value in self._names:
            return self._names[value]
        level, op = self._levels[value], value.op
        if value is self._stored and self._is_stored:
            code = f'simd.load("{value.dtype}", {self._operand(self._out, True)})'
        elif value in self._inputs:
            position = self._inputs[value]
            if level is _Level.KERNEL:
                code = f'simd.broadcast("{value.dtype}", {self._operands[position]})'
            else:
                operand = self._operand(position, level is _Level.ELEMENT)
                code = f'simd.load("{value.dtype}", {operand})'
        elif isinstance(op, ops.Cast):
            code = f'simd.cast("{op.dtype}", {self._vector(value.operands[0])})'
        else:
            assert isinstance(op, ops.Elementwise)
            code = f"simd.{op.function}({', '.join(map(self._vector, value.operands))})"
        self._names[value] = name = self._new_name()
        self._line(f"{name} = {code}")
        return name

    def _operand(self, position: int, per_element: bool) -> str:
        """The address, stride and count of an operand's current vector."""
        nest = self._nest
        indices = [f"r{number}" for number in range(len(nest.reduced))] if per_element else []
        axes = list(nest.reduced) if per_element else []
        if not nest.along:
            indices, axes = [*indices, "column"], [*axes, nest.columns]
        address = f"{self._operands[position]}_row"
        if not indices:
            return self._access(address, "0", "1")
        address += self._steps(position, indices[:-1], axes[:-1])
        last, stride = indices[-1], axes[-1].strides[position]
        dtype = (self._result if position == self._out else self._body.inputs[position].value).dtype
        step = (
            str(stride) if stride in (0, dtype.itemsize) else self._stride(position, last, stride)
        )
        remaining = f"{'right' if last == 'column' else f'{last}_size'} - {last}"
        return self._access(
            address if step == "0" else f"{address} + {last} * {step}", step, remaining
        )

    def _steps(self, position: int, indices: Sequence[str], axes: Sequence[Axis]) -> str:
        return "".join(
            f" + {index} * {self._stride(position, index, axis.strides[position])}"
            for index, axis in zip(indices, axes, strict=True)
            if axis.strides[position] != 0
        )

    def _stride(self, position: int, index: str, stride: Int) -> str:
        name = f"{self._operands[position]}_per_{index}"
        self._numbers[name] = stride
        return name

    def _input_level(self, position: int) -> _Level:
        nest = self._nest
        for level, axes in (
            (_Level.ELEMENT, nest.reduced),
            (_Level.COLUMN, [*nest.rows, nest.columns]),
        ):
            if any(axis.strides[position] != 0 for axis in axes):
                return level
        return _Level.KERNEL

    def _value_to_store(self) -> Value | None:
        """The last costly value that both a reduction and the final pass need."""
        if not self._writes_elements:
            return None
        reduced = [node.inputs[0] for node in self._body.nodes if self._reduces(node)]
        shared = self._sources(reduced) & self._sources([self._result])
        for node in reversed(self._body.nodes):
            value, op = node.output, node.op
            is_costly = (
                isinstance(op, ops.Elementwise)
                and ops.FUNCTIONS[op.function].cost >= _WORTH_STORING
            )
            if is_costly and value in shared and value.dtype == self._result.dtype:
                return value
        return None

    def _sources(self, values: Sequence[Value]) -> set[Value]:
        """The per-element values that one pass must compute to get `values`."""
        needed = set(values)
        for node in reversed(self._body.nodes):
            if node.output in needed and self._levels[node.output] is _Level.ELEMENT:
                needed.update(node.inputs)
        return {value for value in needed if self._levels[value] is _Level.ELEMENT}

    @staticmethod
    def _reduces(node: Node) -> bool:
        return isinstance(node.op, ops.Reduce)

    def _new_name(self) -> str:
        return f"v{next(self._serials)}"

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._line(f"{header}:")
        self._indent, self._names = self._indent + 1, self._names.new_child()
        yield
        self._indent, self._names = self._indent - 1, self._names.parents
