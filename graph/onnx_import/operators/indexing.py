"""ONNX's gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...builders.terms import Term
from ...ir import Value
from ...ops.elementwise import convert
from ...symbolic import Shape
from .conversion import OperatorCall, converts

_REDUCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_ON_BOOLEANS = {"add": "maximum", "multiply": "minimum"}


@converts("Gather", as_stored=True)
def _gather(call: OperatorCall) -> Value:
    return build.take(call.graph, call[0], call[1], call.axis(0))


@converts("GatherElements", as_stored=True)
def _gather_elements(call: OperatorCall) -> Value:
    return build.take_along_axis(call.graph, call[0], call[1], call.axis(0), call[1].shape)


@converts("GatherND", as_stored=True)
def _gather_tuples(call: OperatorCall) -> Term:
    table, rows = _addressed_by_tuples(call, call.attribute("batch_dims", 0))
    return table.take(rows, 0)


@converts("ScatterElements", "Scatter", as_stored=True)
def _scatter_elements(call: OperatorCall) -> Term:
    x, indices, axis = call.term(0), call.term(1), call.axis(0)
    call.graph.require(int(x.rank == indices.rank), "ranks differ")
    grid = [
        indices if other == axis else Term.positions(call.graph, size, other, x.rank)
        for other, size in enumerate(indices.shape)
    ]
    return _scatter(call, x.reshape(x.value.size), _flat(grid, x.shape))


@converts("ScatterND", as_stored=True)
def _scatter_tuples(call: OperatorCall) -> Term:
    return _scatter(call, *_addressed_by_tuples(call, 0))


@converts("TensorScatter", as_stored=True)
def _update_cache(call: OperatorCall) -> Term:
    graph, cache, new, axis = call.graph, call.term(0), call.term(1), call.axis(-2)
    graph.require(int(axis > 0), "the sequence cannot lie along the batch's axis")
    outer, (room, *inner), count = cache.shape[:axis], cache.shape[axis:], new.shape[axis]
    _require_shape(call, new, (*outer, count, *inner))
    positions = Term.positions(graph, count, axis, axis + 1)
    if starts := call.optional_term(2):
        positions = positions + starts.reshape(outer[0], *[1] * axis)
    if call.choice("mode", "linear", "circular") == "circular":
        positions = positions % room
    else:  # Looking a position up checks it, so that none reaches into the next sequence.
        positions = Term.positions(graph, room).take(positions, 0)
    sequences = sym.product(outer)
    rows = Term.positions(graph, sequences).reshape(*outer, 1) * room + positions
    table = cache.reshape(sequences * room, *inner)
    # In the very sizes that the scatter expects, the update is used where it lies.
    new = new.reshape(*rows.shape, *inner)
    return table.then(ops.Scatter(0), rows, new).reshape(*cache.shape)


@converts("ReverseSequence", as_stored=True)
def _reverse_sequences(call: OperatorCall) -> Term:
    x, axes = call.term(0), (call.attribute("time_axis", 0), call.attribute("batch_axis", 1))
    call.graph.require(int(sorted(axes) == [0, 1]), "expected time and batch on axes 0 and 1")
    time, batch = (Term.positions(call.graph, x.shape[axis], axis, 2) for axis in axes)
    lengths = call.term(1).reshape(*batch.shape)
    sources = (time < lengths).choose(lengths - 1 - time, time)
    rows = _flat([batch, sources] if axes[0] else [sources, batch], x.shape[:2])
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).take(rows, 0)


@converts("OneHot", as_stored=True)
def _one_hot(call: OperatorCall) -> Term:
    graph, indices, values = call.graph, call.term(0).cast(np.int64), call.term(2)
    [number] = call.numbers(1, "the depth", 1)
    depth, rank = convert(number, np.dtype(np.int64)), indices.rank + 1
    assert not isinstance(depth, float)
    graph.require(sym.less(0, depth), "expected a positive depth, got {}", depth)
    axis = graph.axis(call.attribute("axis", -1), rank)
    if call.opset >= 11:
        indices = (indices < 0).choose(indices + depth, indices)
    indices = indices.reshape(*build.with_axes(graph, indices.shape, [axis]))
    hot = indices.apply("equal", Term.positions(graph, depth, axis, rank))
    off, on = (values.widened().reshape(2).entry(0, index) for index in range(2))
    return hot.choose(on, off).cast(values.dtype)


def _flat(indices: Sequence[Term], sizes: Shape) -> Term:
    """Returns bounds-checked flat indices into axes of `sizes`."""
    first = indices[0]
    return first.like(build.flat_indices(first.graph, [index.value for index in indices], sizes))


def _require_shape(call: OperatorCall, x: Term, shape: Shape) -> None:
    fits = sym.every(int(x.rank == len(shape)), *map(sym.equal, x.shape, shape))
    sizes = ",".join(["{}"] * len(shape))
    call.graph.require(fits, f"expected updates of shape [{sizes}]", *shape)


def _addressed_by_tuples(call: OperatorCall, shared: int) -> tuple[Term, Term]:
    """Returns the data with the axes that index tuples address merged, and indices into that."""
    graph, x, indices = call.graph, call.term(0), call.term(1)
    *positions, length = indices.shape
    depth = shared + graph.shapes.guard(length)
    graph.require(
        int(0 <= shared <= len(positions) and depth <= x.rank), "the indices are too long"
    )
    graph.require(sym.every(*map(sym.equal, positions[:shared], x.shape)), "the batches differ")
    grid = [Term.positions(graph, positions[axis], axis, len(positions)) for axis in range(shared)]
    grid += [indices.entry(-1, column) for column in range(depth - shared)]
    rows = _flat(grid, x.shape[:depth]) if grid else Term.number(graph, 0, np.int64)
    return x.reshape(sym.product(x.shape[:depth]), *x.shape[depth:]), rows.expand(*positions)


def _scatter(call: OperatorCall, table: Term, rows: Term) -> Term:
    """Scatters the node's updates to `rows` of `table`, its data, by the node's reduction."""
    new, reduction = call.term(2), call.choice("reduction", "none", "mean", *_REDUCTIONS)
    _require_shape(call, new, (*rows.shape, *table.shape[1:]))
    if reduction == "none":
        result = table.then(ops.Scatter(0), rows, new)
    elif reduction == "mean":
        result = _scatter_mean(table, rows, new)
    else:
        function = _REDUCTIONS[reduction]
        function = _ON_BOOLEANS.get(function, function) if table.dtype == bool else function
        result = table.widened().then(ops.Scatter(0, function), rows, new.widened())
    return result.cast(table.dtype).reshape(*call[0].shape)


def _scatter_mean(table: Term, rows: Term, new: Term) -> Term:
    """Scatters by the mean, in which the old element counts as one term. Integers round down."""
    add, ones = ops.Scatter(0, "add"), [1] * (table.rank - 1)
    is_integer = table.dtype.kind in "iu"
    wide = np.dtype(f"{table.dtype.kind}8" if is_integer else np.float64)
    table, new, one = table.cast(wide), new.cast(wide), Term.number(table.graph, 1, wide)
    counts = one.expand(table.shape[0], *ones).then(add, rows, one)
    if not is_integer:
        return table.then(add, rows, new) / counts
    # Quotients and remainders are summed apart, since the whole sum might overflow.
    theirs = counts.take(rows, 0)
    quotients = (table // counts).then(add, rows, new // theirs)
    return quotients + (table % counts).then(add, rows, new % theirs) // counts
