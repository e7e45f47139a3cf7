"""Finds how a model changes a tensor of its state, and makes those changes in a buffer instead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.terms import Term
from ..ir import Graph, Node, Value
from ..symbolic import Int


class _Step(NamedTuple):
    """One change of a state tensor: `node` makes the next version of `source`.

    It does so by `op`, or by reshaping what `op` has made.
    """

    node: Node
    source: Value
    op: ops.Concat | ops.Slice | ops.Reshape | ops.Scatter


class Growth:
    """How a state tensor grows: concatenations on one axis, perhaps with slices and scatters."""

    def __init__(self, axis: int, steps: list[_Step]) -> None:
        self.axis, self._steps = axis, steps

    @staticmethod
    def between(past: Value, present: Value) -> Growth | None:
        """Returns the growth that makes `present` of `past` by sizes that Bind knows, or None."""
        steps: list[_Step] = []
        while present is not past:
            if (step := _last_step(present)) is None:
                return None
            steps.insert(0, step)
            present = step.source
        axes = {step.op.axis for step in steps if isinstance(step.op, ops.Concat)}
        if len(axes) != 1:
            return None
        [axis] = axes
        return Growth(axis, steps) if all(_is_along(axis, step) for step in steps) else None

    @property
    def overwrites(self) -> bool:
        """Whether the growth may write anywhere but past the tensor's end."""
        return any(isinstance(step.op, ops.Scatter) for step in self._steps)

    @property
    def most_added(self) -> Int:
        return sum(step.node.output.shape[self.axis] for step in self._steps)

    def stays_in_place(self) -> Int:
        """Returns the condition that no reshape changes a size and no append covers a cut."""
        axis, steps, conditions = self.axis, self._steps, list[Int]()
        last = max(n for n, step in enumerate(steps) if isinstance(step.op, ops.Concat))
        for number, (_, source, op) in enumerate(steps):
            if isinstance(op, ops.Reshape):
                conditions += map(sym.equal, source.shape, op.shape)
            elif isinstance(op, ops.Slice) and number < last:
                conditions.append(sym.at_most(source.shape[axis], op.starts[axis] + op.shape[axis]))
        return sym.every(*conditions)

    def move_into(self, graph: Graph, buffer: Value, start: Int) -> tuple[Value, Int, Int]:
        """Makes each version a slice of `buffer`, in which the first begins at `start`.

        Gives the buffer's last version, where the tensor begins then, and how far writes reach.
        """
        axis, end = self.axis, start
        for node, source, op in self._steps:
            if isinstance(op, ops.Slice):
                start += sym.minimum(op.starts[axis], source.shape[axis])
            elif isinstance(op, ops.Concat):
                end = start + source.shape[axis]
                with _before(graph, node) as later:
                    for part in node.inputs[1:]:
                        region = build.region(part.shape, {axis: (end, 1, part.shape[axis])})
                        buffer = graph.add(ops.Update(region), buffer, part)
                        end += part.shape[axis]
                    _read_from(graph, buffer, source, later)
            elif isinstance(op, ops.Scatter):
                with _before(graph, node):
                    buffer = _scatter_into(Term(graph, buffer), axis, start, node.inputs[0], source)
            shape = node.output.shape
            node.op, node.inputs = build.region(shape, {axis: (start, 1, shape[axis])}), (buffer,)
        return buffer, start, end


def overwritten(graph: Graph, past: Value, present: Value) -> Value | None:
    """Returns `present` in the shape of `past`, if it only replaces some elements. Else None."""
    value, writes = present, False
    while isinstance(value.op, ops.Reshape | ops.Scatter | ops.Update):
        value, writes = value.operands[0], writes or not isinstance(value.op, ops.Reshape)
    if value is not past or not writes or present.rank != past.rank:
        return None
    keeps_sizes = sym.every(*map(sym.equal, past.shape, present.shape))
    if sym.is_data_dependent(keeps_sizes) or not graph.shapes.guard(keeps_sizes):
        return None
    return build.reshape(graph, present, past.shape)


def _last_step(value: Value) -> _Step | None:
    if not (value.node and isinstance(value.op, ops.Concat | ops.Slice | ops.Reshape)):
        return None
    source = value.operands[0]
    if isinstance(value.op, ops.Reshape) and isinstance(source.op, ops.Scatter):
        table = source.operands[0]
        if isinstance(table.op, ops.Reshape):
            return _Step(value.node, table.operands[0], source.op)
    return _Step(value.node, source, value.op)


def _is_along(axis: int, step: _Step) -> bool:
    node, source, op = step
    if sym.is_data_dependent(*node.output.shape) or not axis < source.rank == node.output.rank:
        return False
    if isinstance(op, ops.Slice):
        cut = build.region(source.shape, {axis: (op.starts[axis], 1, op.shape[axis])})
        return op == cut and not sym.is_data_dependent(op.starts[axis])
    if isinstance(op, ops.Scatter):
        by_position = op.axis == 0 and node.inputs[0].shape == _positions_as_rows(source, axis)
        return by_position and node.output.shape == source.shape
    return True


def _positions_as_rows(x: Value, axis: int) -> sym.Shape:
    return sym.product(x.shape[: axis + 1]), *x.shape[axis + 1 :]


def _scatter_into(buffer: Term, axis: int, start: Int, scattered: Value, source: Value) -> Value:
    """Repeats a scatter into the rows of `source` in the buffer, whose sequences are longer."""
    assert scattered.op is not None
    _, rows, new = map(buffer.like, scattered.operands)
    count, length = sym.product(source.shape[:axis]), source.shape[axis]
    # A row that is out of range must stay so, and cannot overflow.
    lowest = sym.select(sym.equal(length, 0), count, -count - 1)
    sequence = (rows // length).clip(lowest, count)
    moved = sequence * buffer.shape[axis] + rows % length + start
    table = buffer.reshape(count * buffer.shape[axis], *source.shape[axis + 1 :])
    return table.then(scattered.op, moved, new).reshape(*buffer.shape).value


def _read_from(graph: Graph, buffer: Value, earlier: Value, nodes: Sequence[Node]) -> None:
    """Makes `nodes` read the slice `earlier` from `buffer`, where appending has left it.

    Lowering would otherwise save a copy of it for them.
    """
    assert earlier.op is not None
    if readers := [node for node in nodes if earlier in node.inputs]:
        same = graph.add(earlier.op, buffer)
        for node in readers:
            node.inputs = tuple(same if value is earlier else value for value in node.inputs)


@contextmanager
def _before(graph: Graph, node: Node) -> Iterator[list[Node]]:
    """Sends new nodes to just before `node`, with its location. Yields the nodes after it."""
    position = graph.nodes.index(node)
    graph.nodes, later = graph.nodes[:position], graph.nodes[position:]
    with graph.at(node.location):
        yield later[1:]
    graph.nodes += later
