"""Sequences of tensors: listed while the graph is built, or packed for the run to decide."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ....descriptors import TABLE_HEAD
from ....errors import UnsupportedError
from ... import ops
from ... import symbolic as sym
from ...builders import build, control
from ...contents import reported_sizes
from ...ir import Graph, Value
from ...symbolic import Int, Shape
from .containers import Container, zeros

#: What is known of a shape before the run. The other sizes are None.
Pattern: TypeAlias = tuple["Int | None", ...]
#: The shapes in a sequence: one pattern for each rank that occurs.
Patterns: TypeAlias = frozenset[Pattern]


def merged(shapes: Iterable[Pattern]) -> Patterns:
    """Returns a pattern for each rank, with the sizes that all `shapes` of that rank share."""

    def shared(first: Int | None, *others: Int | None) -> Int | None:
        is_known = first is not None and not sym.is_data_dependent(first)
        return first if is_known and all(other == first for other in others) else None

    groups = itertools.groupby(sorted(shapes, key=len), len)
    return frozenset(tuple(map(shared, *group)) for _, group in groups)


class TensorSequence(Container, ABC):
    """An ONNX sequence of tensors.

    Its methods take positions that are in range and not negative.
    """

    noun = "a sequence"

    @property
    @abstractmethod
    def length(self) -> Int: ...

    @abstractmethod
    def at(self, graph: Graph, position: Int) -> Value: ...

    @abstractmethod
    def packed(self, graph: Graph) -> PackedSequence: ...

    def listed(self, graph: Graph) -> list[Value] | None:
        """Returns all the tensors if their count is known while the graph is built, or None."""
        length = self.length
        return [self.at(graph, i) for i in range(length)] if isinstance(length, int) else None

    def inserted(self, graph: Graph, position: Int, x: Value) -> TensorSequence:
        if not isinstance(position, int) or (items := self.listed(graph)) is None:
            return self.packed(graph).inserted(graph, position, x)
        return ListedSequence.of(graph, [*items[:position], x, *items[position:]])

    def erased(self, graph: Graph, position: Int) -> TensorSequence:
        if not isinstance(position, int) or (items := self.listed(graph)) is None:
            return self.packed(graph).erased(graph, position)
        return ListedSequence((*items[:position], *items[position + 1 :]))


@dataclass(frozen=True, eq=False)
class ListedSequence(TensorSequence):
    """A sequence whose tensors are known while the graph is built. It costs nothing at run time."""

    items: tuple[Value, ...] = ()

    @staticmethod
    def of(graph: Graph, items: Sequence[Value]) -> ListedSequence:
        if items:
            ops.elementwise.require_one_dtype(graph.require, items)
        return ListedSequence(tuple(items))

    @property
    def length(self) -> int:
        return len(self.items)

    def at(self, graph: Graph, position: Int) -> Value:
        if isinstance(position, int):
            return self.items[position]
        return self.packed(graph).at(graph, position)

    def packed(self, graph: Graph) -> PackedSequence:
        if not self.items:
            return PackedSequence.empty(graph, np.dtype(np.float32))
        patterns = merged(x.shape for x in self.items)
        sizes: list[Int] = [0, *(x.size for x in self.items)]
        *offsets, used = itertools.accumulate(sizes, sym.running_total)
        rows = map(functools.partial(_row, _width(patterns)), offsets, self.items)
        table = build.scalars(graph, [*itertools.chain(*rows)], (self.length, _width(patterns)))
        flat = (build.reshape(graph, x, (x.size,)) for x in self.items)
        return PackedSequence(graph.add(ops.Concat(0), *flat), used, table, self.length, patterns)


@dataclass(frozen=True, eq=False)
class PackedSequence(TensorSequence):
    """A sequence as one vector of all its elements, and a table with a row for each tensor.

    `descriptors.TABLE_HEAD` describes a row. Both may have room beyond what is used.
    """

    elements: Value
    used: Int
    table: Value
    count: Int
    #: Without any pattern, the sequence is empty in every call.
    patterns: Patterns

    @staticmethod
    def empty(graph: Graph, dtype: np.dtype) -> PackedSequence:
        table = zeros(graph, (0, TABLE_HEAD), np.int64)
        return PackedSequence(zeros(graph, (0,), dtype), 0, table, 0, frozenset())

    @property
    def length(self) -> Int:
        return self.count

    def pattern(self, graph: Graph) -> Pattern:
        """Returns the shape pattern that all the tensors share. Refuses several ranks."""
        if len(ranks := sorted(map(len, self.patterns))) > 1:
            raise UnsupportedError(
                f"{graph.location}: the sequence holds tensors of ranks {ranks}, and only the run "
                "tells which is where; expected one rank"
            )
        unknown = (None,) * graph.shapes.guard(self.table.shape[1] - TABLE_HEAD)
        return next(iter(self.patterns), unknown)

    def at(self, graph: Graph, position: Int) -> Value:
        pattern, row = self.pattern(graph), build.narrow(graph, self.table, 0, position, 1)
        offset, _, *sizes = reported_sizes(graph, build.reshape(graph, row, (row.size,)))
        pairs = zip(pattern, sizes, strict=False)
        shape = [size if known is None else known for known, size in pairs]
        flat = build.narrow(graph, self.elements, 0, offset, sym.product(shape))
        return build.reshape(graph, flat, shape)

    def packed(self, graph: Graph) -> PackedSequence:
        return self

    def listed(self, graph: Graph) -> None:
        return None

    def inserted(self, graph: Graph, position: Int, x: Value) -> PackedSequence:
        old = self.admitting(graph, x.dtype, merged([*self.patterns, x.shape]))
        width = _width(old.patterns)
        row = build.scalars(graph, _row(width, old.used, x), (1, width))
        if position == old.count:
            table = _appended(graph, old.table, old.count, row)
        else:
            table = old._spliced(graph, position, position, row)
        elements = _appended(graph, old.elements, old.used, build.reshape(graph, x, (x.size,)))
        return PackedSequence(elements, old.used + x.size, table, old.count + 1, old.patterns)

    def erased(self, graph: Graph, position: Int) -> PackedSequence:
        """Returns the sequence without one tensor. Only the table changes; the elements stay."""
        table = self._spliced(graph, position, position + 1)
        return replace(self, table=table, count=self.count - 1)

    def admitting(self, graph: Graph, dtype: np.dtype, patterns: Patterns) -> PackedSequence:
        """Returns the same tensors, in a sequence that may also hold those of other `patterns`."""
        old = self if self.patterns else PackedSequence.empty(graph, dtype)
        graph.require(int(old.elements.dtype == dtype), "dtypes differ")
        table, (room, width) = old.table, old.table.shape
        if width != _width(patterns):
            blank = zeros(graph, (room, _width(patterns) - width), np.int64)
            table = graph.add(ops.Concat(1), table, blank)
        return replace(old, table=table, patterns=patterns)

    def _spliced(self, graph: Graph, start: Int, stop: Int, *rows: Value) -> Value:
        """Returns the table with `rows` in place of those from `start` to `stop`."""
        before = build.narrow(graph, self.table, 0, 0, start)
        after = build.narrow(graph, self.table, 0, stop, self.count - stop)
        return graph.add(ops.Concat(0), before, *rows, after)


def _width(patterns: Patterns) -> int:
    return TABLE_HEAD + max(map(len, patterns), default=0)


def _row(width: int, offset: Int, x: Value) -> Shape:
    return offset, x.rank, *x.shape, *[0] * (width - TABLE_HEAD - x.rank)


def _appended(graph: Graph, buffer: Value, used: Int, new: Value) -> Value:
    """Returns `buffer` with `new` after the rows in use. Room doubles, so a row costs O(1)."""
    room, *inner = buffer.shape
    count = new.shape[0]

    if room == used:
        return graph.add(ops.Concat(0), buffer, new)
    with graph.region() as growing:
        blank = zeros(graph, (sym.maximum(room, count), *inner), buffer.dtype)
        growing.outputs = [graph.add(ops.Concat(0), buffer, blank)]
    with graph.region() as keeping:
        keeping.outputs = [buffer]
    is_full = build.cast(graph, build.scalars(graph, [sym.less(room, used + count)]), bool)
    [roomy] = control.branch(graph, is_full, growing, keeping)
    return graph.add(ops.Update(build.region(roomy.shape, {0: (used, 1, count)})), roomy, new)
