"""ONNX's sequences and optionals."""

from __future__ import annotations

import numpy as np

from ....base.abi import MOST_READ_ELEMENTS
from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...builders.terms import Term
from ...contents import integers, read_by_task, reported_sizes
from ...ir import Value
from ...symbolic import Int
from ..format.limits import MOST_ITEMS, require_at_most
from ..values.containers import Item, OptionalItem, as_optional, flag_of, unwrapped
from ..values.control import as_tensor
from ..values.iteration import Pieces, collected, concatenated
from ..values.sequences import ListedSequence, TensorSequence
from .conversion import OperatorCall, converts
from .structure import split_by_sizes


@converts("Optional", as_stored=True)
def _optional(call: OperatorCall) -> OptionalItem:
    return as_optional(call.item(0)) if call.has(0) else OptionalItem(0, None)


@converts("OptionalHasElement", as_stored=True)
def _has_element(call: OperatorCall) -> Value:
    return flag_of(call.graph, _optional(call))


@converts("OptionalGetElement", as_stored=True)
def _get_element(call: OperatorCall) -> Item:
    return unwrapped(call.graph, call.item(0))


def _position(call: OperatorCall, index: int, sequence: TensorSequence, last: Int) -> Int:
    """Returns input `index` as a checked position of at most `last`, which is also its default."""
    found, length = call.size(index, "position") if call.has(index) else last, sequence.length
    # Each variant then reads one tensor, and needs no copy of the rest.
    if isinstance(sequence, ListedSequence) and not sym.is_data_dependent(found):
        found = call.graph.shapes.guard(found)
    inside = sym.every(sym.at_most(-length, found), sym.at_most(found, last), sym.at_most(0, last))
    call.graph.require(inside, "position {} is out of range for a sequence of {}", found, length)
    return sym.select(sym.less(found, 0), found + length, found) if call.has(index) else last


@converts("SequenceEmpty", "SequenceConstruct", as_stored=True)
def _construct(call: OperatorCall) -> ListedSequence:
    return ListedSequence.of(call.graph, list(map(call.tensor, range(len(call.node.inputs)))))


@converts("SequenceLength", as_stored=True)
def _length(call: OperatorCall) -> Value:
    return build.scalars(call.graph, [call.sequence(0).length])


@converts("SequenceAt", as_stored=True)
def _at(call: OperatorCall) -> Value:
    sequence = call.sequence(0)
    return sequence.at(call.graph, _position(call, 1, sequence, sequence.length - 1))


@converts("SequenceInsert", as_stored=True)
def _insert(call: OperatorCall) -> TensorSequence:
    sequence = call.sequence(0)
    position = _position(call, 2, sequence, sequence.length)
    return sequence.inserted(call.graph, position, call.tensor(1))


@converts("SequenceErase", as_stored=True)
def _erase(call: OperatorCall) -> TensorSequence:
    sequence = call.sequence(0)
    return sequence.erased(call.graph, _position(call, 1, sequence, sequence.length - 1))


@converts("SplitToSequence", as_stored=True)
def _split(call: OperatorCall) -> TensorSequence:
    graph, x, split = call.graph, call.tensor(0), call.optional(1)
    axis = graph.axis(call.attribute("axis", 0), x.rank)
    if split and split.rank:
        return _split_by_sizes(Term(graph, x), axis, Term(graph, split))
    total, each = x.shape[axis], call.size(1, "split") if split else 1
    graph.require(sym.less(0, each), "expected a positive split, got {}", each)

    def span(position: Int) -> tuple[Int, Int]:
        return each * position, 1 if each == 1 else sym.minimum(each, total - each * position)

    if isinstance(count := sym.ceil_divide(total, each), int):
        require_at_most(call.node.location, count, MOST_ITEMS, "tensors in a sequence")
    # ONNX ignores keepdims beside a split. ONNX Runtime heeds it, and PyTorch's unbind needs that.
    drops_axis = not call.attribute("keepdims", 1) and graph.shapes.guard(sym.equal(each, 1))
    return Pieces(x, axis, count, span, keeps_axis=not drops_axis)


def _repeated(vector: Value) -> int | None:
    """Returns the number that fills a constant or a broadcast of one, or None if there is none."""
    while isinstance(vector.op, ops.Expand | ops.Reshape):
        [vector] = vector.operands
    distinct = [] if vector.data is None else np.unique(vector.data).tolist()
    return distinct[0] if len(distinct) == 1 else None


def _split_by_sizes(x: Term, axis: int, sizes: Term) -> TensorSequence:
    graph, total, [count] = x.graph, x.shape[axis], sizes.shape
    if isinstance(count, int) and count <= MOST_READ_ELEMENTS:
        parts = split_by_sizes(x, axis, integers(graph, sizes.value, "split"))
        return ListedSequence(tuple(part.value for part in parts))
    sizes = sizes.like(build.as_indices(graph, sizes.value))
    message = "the parts do not add up to the size {} of axis {}"
    # PyTorch's repeat_interleave makes shapes of such pieces, so their size must stay known.
    if (each := _repeated(sizes.value)) and each > 0:
        graph.require(sym.equal(each * count, total), message, total, axis)
        return Pieces(x.value, axis, count, lambda position: (each * position, each))
    # A size that is out of range spoils the sum, and cannot make it wrap around.
    spoilt = (sizes < 0).choose(total + 1, sizes.apply("minimum", total + 1))
    [sum_] = read_by_task(graph, spoilt.reduce("add", [0]).value, "split")
    graph.require(sym.equal(sum_, total), message, total, axis)
    starts = sizes.then(ops.Accumulate("add", 0, exclusive=True))
    spans = starts.reshape(count, 1).join(1, sizes.reshape(count, 1))

    def span(position: Int) -> tuple[Int, Int]:
        start, size = reported_sizes(graph, spans.narrow(0, position, 1).reshape(2).value)
        return start, size

    return Pieces(x.value, axis, count, span)


@converts("ConcatFromSequence", as_stored=True)
def _concat(call: OperatorCall) -> Value:
    graph, sequence, axis = call.graph, call.sequence(0), call.attribute("axis")
    stacks = bool(call.attribute("new_axis", 0))
    graph.require(sym.less(0, sequence.length), "the sequence is empty")
    if (items := sequence.listed(graph)) is None:
        return concatenated(graph, sequence.packed(graph), axis, stacks)
    if stacks:
        items = [build.reshape(graph, x, build.with_axes(graph, x.shape, [axis])) for x in items]
    return graph.add(ops.Concat(graph.axis(axis, items[0].rank)), *items)


@converts("SequenceMap", as_stored=True)
def _map(call: OperatorCall) -> list[TensorSequence]:
    graph, first = call.graph, call.sequence(0)
    inputs = [unwrapped(graph, call.item(position)) for position in range(len(call.node.inputs))]
    for other in inputs:
        if isinstance(other, TensorSequence):
            lengths = first.length, other.length
            graph.require(sym.equal(*lengths), "the lengths {} and {} differ", *lengths)

    def tensors_at(position: Int) -> list[Value]:
        tensors = [x.at(graph, position) if isinstance(x, TensorSequence) else x for x in inputs]
        return [as_tensor(graph, x, "a result") for x in call.subgraph("body", tensors)]

    count = len(call.attribute("body").outputs)
    if not isinstance(first, ListedSequence):
        return collected(graph, first.length, count, tensors_at)
    rows = list(map(tensors_at, range(first.length)))
    return [ListedSequence.of(graph, [row[column] for row in rows]) for column in range(count)]
