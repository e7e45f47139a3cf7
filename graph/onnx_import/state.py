"""Makes the graph of a model whose state stays in buffers between calls.

A state's next value comes about in one of three ways. Parts are appended to it, which are then
written behind it in its buffer. Or some of its elements are overwritten where they lie. Or it is
computed afresh, and then goes straight into a new buffer that takes the place of the old one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...base.messages import describe
from ...descriptors import Descriptor, Port
from ...errors import InputError
from .. import symbolic as sym
from ..builders import build
from ..ir import Graph, Node, Value
from ..shapes import HostRead, Message
from ..state_table import OVERWRITTEN, WHOLE, NoRoomError, StateColumn, Usage
from ..symbolic import Int, Sym, Symbol
from .model import Model
from .state_changes import Growth, overwritten


class _Table:
    """The input that says where each tensor lies in its buffer."""

    def __init__(self, graph: Graph, example: np.ndarray) -> None:
        self.example, self._shapes, self._position = example, graph.shapes, len(graph.inputs)
        graph.add_input("the state's sizes", example.dtype, example.shape, example)

    def read(self, row: int, column: int, symbol: Symbol | None = None) -> Symbol:
        """Returns a symbol, `symbol` or a new one, that Bind reads from a cell of the table."""
        if symbol is None:
            lowest = WHOLE if column == StateColumn.AXIS else 0
            symbol = self._shapes.new_variable(
                self.example.item(row, column), lowest, sym.SIZE_LIMIT
            )
        index = row * self.example.shape[1] + column
        self._shapes.reads.append(HostRead(symbol, self._position, index))
        return symbol


class _State:
    """One tensor of the state. `past` is its value when the call begins."""

    def __init__(self, graph: Graph, table: _Table, row: int, position: int) -> None:
        self._graph, self._table, self._row, self._position = graph, table, row, position
        self._input = graph.inputs[position]
        self.past = self._input.value
        #: The axis along which the buffer has room, and where the tensor begins on it.
        self._axis: int = table.example.item(row, StateColumn.AXIS)
        self._start: Int = 0
        #: How far the call writes, if it appends.
        self._end: Int | None = None
        if self._axis != WHOLE:  # Bind must not look for the tensor's elements in this input.
            self._input.value = Value(self.past.dtype, self.past.shape)

    def keep(self, present: Value, may_append: bool) -> bool:
        """Puts `present` in the state's own buffer if that saves a copy, and says if it did."""
        graph, growth = self._graph, Growth.between(self.past, present)
        if may_append and growth and self._can_take(growth):
            self._axis = growth.axis
            self._slice_from_buffer(growth.most_added)
            updated, self._start, self._end = growth.move_into(
                graph, self._input.value, self._start
            )
            self._update(updated, growth.overwrites)
            return True
        if self._axis != WHOLE:
            self._slice_from_buffer(0)
        elif changed := overwritten(graph, self.past, present):
            self._update(changed, overwrites=True)
            return True
        return present is self.past

    def next_row(self, present: Value, is_kept: bool) -> list[Int]:
        place = [0, self._axis, self._start] if is_kept else [1, WHOLE, 0]
        return [*place, *present.shape]

    def layout_holds(self) -> Int:
        """Returns the condition that a call's buffer has room only along the axis compiled for."""
        axis = self._table.read(self._row, StateColumn.AXIS)
        return sym.either(sym.equal(axis, WHOLE), sym.equal(axis, self._axis))

    def need(self) -> tuple[Int, tuple[Int, ...]] | None:
        """Returns the condition that the buffer is long enough, with its row, axis and new end.

        Returns None if the call does not append to this tensor.
        """
        if self._end is None:
            return None
        numbers = self._row, self._axis, self._end
        return sym.at_most(self._end, self._input.value.shape[self._axis]), numbers

    def _update(self, value: Value, overwrites: bool) -> None:
        self._graph.updates[self._position] = value
        if overwrites:
            self._input.name += OVERWRITTEN

    def _can_take(self, growth: Growth) -> bool:
        shapes, axis = self._graph.shapes, growth.axis
        # A window of a fixed size is short as a rule. Moving it would cost a bind in each call.
        if not isinstance(self.past.shape[axis], Sym) or self._axis not in (WHOLE, axis):
            return False
        # Bind finds an input's elements as if it were all of its array.
        if any(read.argument == self._position for read in shapes.reads):
            return False
        return bool(shapes.guard(growth.stays_in_place()))

    def _slice_from_buffer(self, room: Int) -> None:
        """Makes `past` a slice of the buffer.

        The call being compiled counts as having `room`, so that its checks pass while it compiles.
        """
        graph, past, axis, source = self._graph, self.past, self._axis, self._input
        length = past.shape[axis]
        assert isinstance(length, Symbol)
        self._table.read(self._row, StateColumn.SHAPE + axis, length)
        self._start = self._table.read(self._row, StateColumn.START)
        capacity = graph.shapes.new_size(graph.shapes.example(self._start + length + room) + 1)
        source.value = Value(past.dtype, (*past.shape[:axis], capacity, *past.shape[axis + 1 :]))
        source.example = None
        region = build.region(past.shape, {axis: (self._start, 1, length)})
        past.node = Node(region, (source.value,), f'input "{source.name}"', (past,))
        graph.nodes.insert(0, past.node)


def stateful_graph(
    model: Model, pairs: Mapping[str, str], leaves: Sequence[Any], may_append: bool
) -> tuple[Graph, list[str]]:
    """Returns the graph of a stateful call, and the names of its outputs.

    It takes the feeds in the model's order, a buffer for each of `pairs`, and the table. It gives
    the outputs that `pairs` does not name, the buffers that are replaced, and the next table.
    """
    ports = _feeds_first(model, pairs)
    *arrays, example = leaves
    first = len(ports) - len(pairs)
    for position, row in enumerate(example.tolist(), first):
        if row[StateColumn.AXIS] != WHOLE:
            buffer = arrays[position]
            arrays[position] = Descriptor(
                tuple(row[StateColumn.SHAPE :][: buffer.ndim]), buffer.dtype
            )
    graph = model.empty_graph(ports, arrays)
    given = {source.name: source.value for source in graph.inputs}
    table = _Table(graph, example)
    states = [_State(graph, table, row, first + row) for row in range(len(pairs))]
    outputs = _convert(model, graph, given)

    graph.location = "the state"
    results = [(name, value) for name, value in outputs.items() if name not in pairs.values()]
    rows = []
    for port, state in zip(ports[first:], states, strict=True):
        present = outputs[name := pairs[port.name]]
        _require_fit(graph, port, name, present)
        if not (is_kept := state.keep(present, may_append)):
            results.append((name, present))
        rows.append(state.next_row(present, is_kept))
    width = max(map(len, rows))
    numbers = [number for row in rows for number in (*row, *[0] * (width - len(row)))]
    results.append((graph.inputs[-1].name, build.scalars(graph, numbers, (len(rows), width))))
    graph.outputs = [value for _, value in results]
    _check_buffers(graph, states)
    return graph, [name for name, _ in results]


def find_usage(model: Model, pairs: Mapping[str, str], arguments: Sequence[Any]) -> list[Usage]:
    """Returns the usage of each of `pairs`. `arguments` are the feeds, then a guess for each."""
    graph = model.empty_graph(_feeds_first(model, pairs), arguments)
    given = {source.name: source.value for source in graph.inputs}
    outputs = _convert(model, graph, given)
    graph.outputs = list(outputs.values())
    uses, found = graph.use_counts(), []
    for name, output in pairs.items():
        past, present = given[name], outputs[output]
        appended = growth.axis if (growth := Growth.between(past, present)) else None
        sizes = enumerate(zip(past.shape, present.shape, strict=False))
        growing = [axis for axis, pair in sizes if axis == appended or _grows(*pair)]
        found.append(Usage(growing, is_read=bool(uses[past])))
    return found


def _feeds_first(model: Model, pairs: Mapping[str, str]) -> list[Port]:
    ports = {port.name: port for port in model.inputs}
    return [
        *(port for port in model.inputs if port.name not in pairs),
        *map(ports.__getitem__, pairs),
    ]


def _convert(model: Model, graph: Graph, given: Mapping[str, Value]) -> dict[str, Value]:
    values = model.convert(graph, [given[port.name] for port in model.inputs])
    return {port.name: value for port, value in zip(model.outputs, values, strict=True)}


def _require_fit(graph: Graph, port: Port, name: str, present: Value) -> None:
    """Requires that the output `name` fits the input `port`, which takes it in the next call."""
    problem = f'output "{name}" cannot replace input "{port.name}": expected {port}, got '
    if present.dtype != port.dtype or (port.shape and len(port.shape) != present.rank):
        shape = list(map(graph.shapes.known, present.shape))
        raise InputError(f"pairs: {problem}{describe(present.dtype, shape)}")
    sizes = zip(port.shape or (), present.shape, strict=False)
    fits = sym.every(*(sym.equal(fixed, size) for fixed, size in sizes if isinstance(fixed, int)))
    parts = Message.of(problem), Message.of_type(present.dtype, present.shape)
    graph.shapes.require(fits, Message("pairs: {}{}", parts))


def _check_buffers(graph: Graph, states: Sequence[_State]) -> None:
    """Adds the guard on the buffers' layouts, and the check that they have room.

    The guard comes first, since sizes follow from it. Room comes last, so a bad call asks for none.
    """
    shapes = graph.shapes
    later = dict(shapes.checks)
    shapes.checks.clear()
    shapes.guard(sym.every(*(state.layout_holds() for state in states)))
    shapes.checks.update(later)
    if needs := [need for state in states if (need := state.need())]:
        conditions, parts = zip(*needs, strict=True)
        template = "; ".join(
            ["tensor {} of the state needs room along axis {} for {}"] * len(parts)
        )
        message = Message(template, tuple(number for part in parts for number in part))
        shapes.require(sym.every(*conditions), message, NoRoomError)


def _grows(before: Int, after: Int) -> bool:
    """Whether the size `after` is `before` plus something that does not depend on it."""
    added, parts = after - before, set[Sym]()
    for part in sym.in_dependency_order(added, parts):
        parts.add(part)
    return isinstance(before, Sym) and added != 0 and before not in parts
