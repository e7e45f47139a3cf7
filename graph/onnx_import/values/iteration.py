"""Sequences that a loop makes or walks, since their length is not known before the call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ....descriptors import TABLE_HEAD
from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...builders.control import TRUE
from ...builders.terms import Term
from ...contents import reported_sizes
from ...ir import Graph, Value, constant
from ...symbolic import Int
from . import control
from .containers import Item, zeros
from .sequences import ListedSequence, PackedSequence, TensorSequence


def _for_each(
    graph: Graph, count: Int, state: Sequence[Item], step: Callable[..., Sequence[Item]]
) -> list[Item]:
    """Adds a loop of `count` trips. `step` maps a position and the state to the next state."""
    index = graph.shapes.new_index(sym.SIZE_LIMIT)
    most = build.scalars(graph, [count])
    return control.loop(graph, most, TRUE, state, lambda old: (TRUE, step(index, *old)), index)


def collected(
    graph: Graph, length: Int, count: int, tensors_at: Callable[[Int], Sequence[Value]]
) -> list[TensorSequence]:
    """Builds `count` sequences of one `length`.

    At each position `tensors_at` gives their tensors.
    """

    def step(position: Int, *sequences: TensorSequence) -> list[Item]:
        pairs = zip(sequences, tensors_at(position), strict=True)
        return [sequence.inserted(graph, sequence.length, x) for sequence, x in pairs]

    return cast(list[TensorSequence], _for_each(graph, length, [ListedSequence()] * count, step))


def concatenated(graph: Graph, sequence: PackedSequence, axis: int, stacks: bool) -> Value:
    """Joins a sequence's tensors along `axis`, which is a new axis if it `stacks`."""
    shape = list(sequence.at(graph, 0).shape)
    axis = graph.axis(axis, len(shape) + stacks)
    if stacks:
        shape.insert(axis, sequence.count)
    else:
        sizes = Term(graph, sequence.table).narrow(0, 0, sequence.count).entry(1, TABLE_HEAD + axis)
        [shape[axis]] = reported_sizes(graph, sizes.reduce("add", [0]).value)

    def step(position: Int, whole: Value, filled: Value) -> list[Item]:
        x = sequence.at(graph, position)
        x = build.reshape(graph, x, build.with_axes(graph, x.shape, [axis])) if stacks else x
        [start], size = [position] if stacks else reported_sizes(graph, filled), x.shape[axis]
        region = build.region(whole.shape, {axis: (start, 1, size)})
        is_alike = sym.every(*map(sym.equal, x.shape, region.shape))
        graph.require(is_alike, "the sizes of tensor {} differ from those of the first", position)
        whole = graph.add(ops.Update(region), whole, build.reshape(graph, x, region.shape))
        return [whole, filled if stacks else build.scalars(graph, [start + size], (1,))]

    state = [zeros(graph, tuple(shape), sequence.elements.dtype), constant([0], np.int64)]
    return cast(Value, _for_each(graph, sequence.count, state, step)[0])


@dataclass(frozen=True, eq=False)
class Pieces(TensorSequence):
    """A sequence made by cutting one tensor along `axis`. Each piece is a view."""

    whole: Value
    axis: int
    count: Int
    #: Adds what it takes to know the start and the size of the piece at a position.
    span: Callable[[Int], tuple[Int, Int]]
    #: Whether the pieces keep `axis`. If not, each has size 1 there.
    keeps_axis: bool = True

    @property
    def length(self) -> Int:
        return self.count

    def at(self, graph: Graph, position: Int) -> Value:
        x = build.narrow(graph, self.whole, self.axis, *self.span(position))
        if self.keeps_axis:
            return x
        return build.reshape(graph, x, (*x.shape[: self.axis], *x.shape[self.axis + 1 :]))

    def packed(self, graph: Graph) -> PackedSequence:
        [sequence] = collected(graph, self.count, 1, lambda position: [self.at(graph, position)])
        return sequence.packed(graph)
