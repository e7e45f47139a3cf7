"""Sorting and selecting, for both front ends."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..contents import reported_sizes
from ..ir import Graph, Op, Value
from ..layout import Layout
from ..ops.selection import NonZero, Rank, Runs, Search, Sort, Suppress
from ..symbolic import Int
from . import build

_MOST_DEPTH = 4


def _counted(graph: Graph, op: Op, *inputs: Value) -> tuple[Sequence[Value], Int]:
    *results, count = graph.add_node(op, *inputs).outputs
    return results, reported_sizes(graph, count)[0]


def flat_nonzero(graph: Graph, x: Value) -> Value:
    """Returns the flat positions at which `x` is not zero.

    Equal masks share one result, so what they select is known to have one size.
    """
    if (key := _recipe_of(x, _MOST_DEPTH)) not in graph.nonzeros:
        mask = build.reshape(graph, build.cast(graph, x, bool), [x.size])
        [positions], count = _counted(graph, NonZero(), mask)
        graph.nonzeros[key] = build.narrow(graph, positions, 0, 0, count)
    return graph.nonzeros[key]


def _recipe_of(x: Value, depth: int) -> Hashable:
    """Returns a key that is equal for masks computed alike, as in `a[b > 0] = c[b > 0]`."""
    if x.data is not None and x.size == 1:
        return x.dtype, x.shape, x.data.tobytes()
    if depth and isinstance(x.op, ops.Elementwise | ops.Cast | ops.View):
        return x.op, *(_recipe_of(operand, depth - 1) for operand in x.operands)
    return x


def nonzero(graph: Graph, x: Value) -> list[Value]:
    """Returns the indices of the elements that are not zero, as a vector for each axis."""
    flat, indices = flat_nonzero(graph, x), []
    for axis, (size, stride) in enumerate(zip(x.shape, Layout.dense(x.shape).strides, strict=True)):
        index = flat
        if stride != 1:
            index = build.apply(graph, "floor_divide", index, build.scalars(graph, [stride]))
        if axis:
            index = build.apply(graph, "remainder", index, build.scalars(graph, [size]))
        indices.append(index)
    return indices


def compress(graph: Graph, x: Value, condition: Value, axis: int) -> Value:
    graph.require(int(condition.rank == 1), "expected a vector as the condition")
    return build.take(graph, x, flat_nonzero(graph, condition), axis)


def _moved_last(rank: int, axis: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


def sort(graph: Graph, x: Value, axis: int) -> Value:
    order = _moved_last(x.rank, axis)
    moved = graph.add(Sort(), build.transpose(graph, build.comparable(graph, x), order))
    back = [order.index(other) for other in range(x.rank)]
    return build.cast(graph, build.transpose(graph, moved, back), x.dtype)


def argsort(graph: Graph, x: Value, axis: int, count: Int, descending: bool = False) -> Value:
    """Returns the positions of the first `count` elements along `axis`, in a stable sort."""
    size = x.shape[axis]
    inside = sym.every(sym.at_most(0, count), sym.at_most(count, size))
    graph.require(inside, "expected k from 0 to {}, got {}", size, count)
    count = sym.clamp(count, 0, sym.SIZE_LIMIT)
    order = _moved_last(x.rank, axis)
    moved = build.transpose(graph, build.comparable(graph, x), order)
    lists = build.reshape(graph, moved, (sym.product(moved.shape[:-1]), size, 1))
    ranked = build.reshape(
        graph, graph.add(Rank(count, descending), lists), (*moved.shape[:-1], count)
    )
    return build.transpose(graph, ranked, [order.index(other) for other in range(x.rank)])


def search(graph: Graph, items: Value, keys: Value, right: bool) -> Value:
    return graph.add(Search(right), build.comparable(graph, items), build.comparable(graph, keys))


class Groups(NamedTuple):
    values: Value
    firsts: Value
    inverse: Value
    counts: Value


def unique(
    graph: Graph, x: Value, axis: int, in_order: bool = True, equal_nan: bool = True
) -> Groups:
    """Returns the distinct slices along `axis`: sorted if `in_order`, else as they first appear."""
    size, others = x.shape[axis], _moved_last(x.rank, axis)[:-1]
    width = sym.product(x.shape[other] for other in others)
    rows = build.transpose(graph, build.comparable(graph, x), [axis, *others])
    rows = build.reshape(graph, rows, (1, size, width))
    order = graph.add(Rank(size, descending=False), rows)
    rows = build.reshape(graph, rows, (size, width))
    (firsts, counts, inverse), count = _counted(graph, Runs(equal_nan), rows, order)
    firsts, counts = (build.narrow(graph, value, 0, 0, count) for value in (firsts, counts))
    if not in_order:
        appearance = argsort(graph, firsts, 0, count)
        firsts, counts = (build.take(graph, value, appearance, 0) for value in (firsts, counts))
        inverse = build.take(graph, argsort(graph, appearance, 0, count), inverse, 0)
    return Groups(build.take(graph, x, firsts, axis), firsts, inverse, counts)


def suppress(
    graph: Graph,
    boxes: Value,
    scores: Value,
    most: Int,
    overlap: Value,
    least: Value,
    centred: bool,
) -> Value:
    fits = boxes.rank == scores.rank == 3 and sym.every(
        sym.equal(boxes.shape[0], scores.shape[0]),
        sym.equal(boxes.shape[1], scores.shape[2]),
        sym.equal(boxes.shape[2], 4),
    )
    graph.require(
        fits, "expected boxes of [images, boxes, 4] and scores of [images, classes, boxes]"
    )
    thresholds = (build.reshape(graph, value, ()) for value in (overlap, least))
    operands = (build.cast(graph, value, np.float32) for value in (boxes, scores, *thresholds))
    op = Suppress(sym.minimum(sym.maximum(most, 0), scores.shape[2]), centred)
    [rows], count = _counted(graph, op, *operands)
    return build.narrow(graph, rows, 0, 0, count)
