"""ONNX's sequences inside a graph, as exporters write for `split` and `unbind`.

A sequence is a tuple of values while the graph is built, so its length guards the variant.
"""

from __future__ import annotations

from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...contents import integers
from ...ir import Value
from ..format.limits import MOST_ITEMS, require_at_most
from .conversion import OperatorCall, Tensors, converts
from .structure import split_by_sizes


def _position(call: OperatorCall, index: int, count: int, last: int) -> int:
    """Input `index` as a position of at most `last`, which is also its default."""
    found = call.graph.shapes.guard(call.size(index, "position")) if call.optional(index) else last
    message = "position {} is out of range for a sequence of {}"
    call.graph.require(int(-count <= found <= last and last >= 0), message, found, count)
    return found + count if found < 0 else found


@converts("SequenceEmpty", "SequenceConstruct", as_stored=True)
def _construct(call: OperatorCall) -> Tensors:
    return Tensors(call.inputs)


@converts("SequenceLength", as_stored=True)
def _length(call: OperatorCall) -> Value:
    return build.scalars(call.graph, [len(call.sequence(0))])


@converts("SequenceAt", as_stored=True)
def _at(call: OperatorCall) -> Value:
    items = call.sequence(0)
    return items[_position(call, 1, len(items), len(items) - 1)]


@converts("SequenceInsert", as_stored=True)
def _insert(call: OperatorCall) -> Tensors:
    items = call.sequence(0)
    items.insert(_position(call, 2, len(items), len(items)), call[1])
    return Tensors(items)


@converts("SequenceErase", as_stored=True)
def _erase(call: OperatorCall) -> Tensors:
    items = call.sequence(0)
    del items[_position(call, 1, len(items), len(items) - 1)]
    return Tensors(items)


@converts("SplitToSequence", as_stored=True)
def _split(call: OperatorCall) -> Tensors:
    graph, x, axis, split = call.graph, call.term(0), call.axis(0), call.optional(1)
    total, sizes = x.shape[axis], integers(graph, split, "split") if split else [1]
    if split is None or split.rank == 0:
        [each] = sizes
        graph.require(sym.less(0, each), "expected a positive split, got {}", each)
        count = graph.shapes.guard(sym.ceil_divide(total, each))
        require_at_most(call.node.location, count, MOST_ITEMS, "tensors in a sequence")
        sizes = [sym.minimum(each, total - each * part) for part in range(count)]
    parts = split_by_sizes(x, axis, sizes)
    if split is None and not call.attribute("keepdims", 1):
        parts = [part.reshape(*x.shape[:axis], *x.shape[axis + 1 :]) for part in parts]
    return Tensors([part.value for part in parts])


@converts("ConcatFromSequence", as_stored=True)
def _concat(call: OperatorCall) -> Value:
    graph, items, axis = call.graph, call.sequence(0), call.attribute("axis")
    graph.require(int(bool(items)), "the sequence is empty")
    if call.attribute("new_axis", 0):
        items = [build.reshape(graph, x, build.with_axes(graph, x.shape, [axis])) for x in items]
    return graph.add(ops.Concat(graph.axis(axis, items[0].rank)), *items)
