"""ONNX's branches and loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ....base.dtypes import STRING_CODE
from ... import ops
from ... import symbolic as sym
from ...builders import build, control
from ...builders.control import TRUE
from ...builders.terms import Term
from ...contents import host_contents, integers
from ...ir import Graph, Value, constant
from ...symbolic import Int
from ..values import control as carrying
from ..values.containers import Item
from .conversion import OperatorCall, converts

#: Adds one trip, given its number and the state. It gives whether to go on, the next state, and
#: then a row of each scan output.
_Body = Callable[[Value, Sequence[Item]], list[Item]]


@converts("If", as_stored=True)
def _if(call: OperatorCall) -> list[Item]:
    graph = call.graph
    condition = control.as_condition(graph, call[0])
    known = host_contents(graph, condition)
    # A variant for each branch lets their ranks differ, as exporters expect of a test on shapes.
    if known is not None and not sym.is_data_dependent(known.item()):
        return call.subgraph("then_branch" if graph.shapes.guard(known.item()) else "else_branch")
    arms = (functools.partial(call.subgraph, name) for name in ("then_branch", "else_branch"))
    return carrying.branch(graph, condition, *arms)


@converts("Loop", as_stored=True)
def _loop(call: OperatorCall) -> list[Item]:
    graph, most, start = call.graph, call.optional(0), call.optional(1)
    state = [call.item(position) for position in range(2, len(call.node.inputs))]

    def body(index: Value, state: Sequence[Item]) -> list[Item]:
        goes_on, *rest = call.subgraph("body", [index, TRUE, *state])
        if not start:
            return [TRUE, *rest]
        goes_on = carrying.as_tensor(graph, goes_on, "the condition")
        graph.require(int(goes_on.dtype != STRING_CODE), "expected a condition, got strings")
        return [control.as_condition(graph, goes_on), *rest]

    if most is not None:
        most = build.cast(graph, build.reshape(graph, most, ()), np.int64)
    started = control.as_condition(graph, start) if start else TRUE
    return _collecting(graph, most, started, state, body, len(call.node.outputs) > len(state))


@converts("Scan")
def _scan(call: OperatorCall) -> list[Value]:
    if call.opset < 9:
        return _batched_scan(call)
    graph, carried = call.graph, len(call.node.inputs) - call.attribute("num_scan_inputs")

    def ordered(x: Value, role: str, number: int) -> Value:
        directions = call.attribute(f"scan_{role}_directions", None)
        if not (directions and directions[number]):
            return x
        return graph.add(build.region(x.shape, {0: (x.shape[0] - 1, -1, x.shape[0])}), x)

    def axis_of(x: Value, role: str, number: int) -> int:
        axes = call.attribute(f"scan_{role}_axes", None)
        return graph.axis(axes[number] if axes else 0, x.rank)

    sequences = []
    for number, x in enumerate(call.inputs[carried:]):
        axis = axis_of(x, "input", number)
        order = (axis, *range(axis), *range(axis + 1, x.rank))
        moved = build.transpose(graph, x, order) if axis else x
        sequences.append(ordered(moved, "input", number))
        lengths = sequences[0].shape[0], x.shape[axis]
        graph.require(sym.equal(*lengths), "scanned lengths {} and {} differ", *lengths)
    # Each trip takes one row, which a strided sequence would have to be copied whole for.
    sequences = [x if x in call.inputs else graph.add(ops.Copy(), x) for x in sequences]

    def body(index: Value, state: Sequence[Item]) -> list[Item]:
        rows = (build.take(graph, x, index, 0) for x in sequences)
        return [TRUE, *call.subgraph("body", [*state, *rows])]

    length = build.scalars(graph, [sequences[0].shape[0]])
    items = _collecting(graph, length, TRUE, call.inputs[:carried], body, True)
    results = [carrying.as_tensor(graph, item, "the state") for item in items]
    for number, x in enumerate(results[carried:]):
        axis = axis_of(x, "output", number)
        order = (*range(1, axis + 1), 0, *range(axis + 1, x.rank))
        results[carried + number] = build.transpose(graph, ordered(x, "output", number), order)
    return results


def _batched_scan(call: OperatorCall) -> list[Value]:
    """Converts opset 8's Scan, which scans each sequence of a batch by itself.

    Zeros follow the outputs of a short one.
    """
    graph, count = call.graph, call.attribute("num_scan_inputs")
    operands = list(map(call.term, range(1, len(call.node.inputs))))
    graph.require(int(0 < count <= len(operands)), f"expected {count} scan inputs")
    firsts, sequences = operands[:-count], operands[-count:]
    directions, lengths = call.attribute("directions", [0] * count), call.optional_term(0)
    batch, longest = sequences[0].shape[:2]
    for x in [*operands, lengths] if lengths else operands:
        graph.require(sym.equal(x.shape[0], batch), "batches {} and {} differ", batch, x.shape[0])
    for size in (x.shape[1] for x in sequences):
        graph.require(sym.equal(size, longest), "scanned lengths {} and {} differ", longest, size)

    def scan_one(number: Value, _: Sequence[Item]) -> list[Item]:
        entry, length = Term(graph, number), longest
        if lengths:
            [length] = integers(graph, lengths.take(entry, 0).value, "sequence_lens")
            fits = sym.every(sym.less(0, length), sym.at_most(length, longest))
            graph.require(fits, "expected sequence_lens from 1 to {}, got {}", longest, length)
            length = sym.clamp(length, 0, longest)
        own = [x.take(entry, 0) for x in sequences]

        def body(index: Value, state: Sequence[Item]) -> list[Item]:
            position = Term(graph, index)
            rows = (
                x.take(position.like(length - 1) - position if is_reversed else position, 0).value
                for x, is_reversed in zip(own, directions, strict=True)
            )
            return [TRUE, *call.subgraph("body", [*state, *rows])]

        state = [x.take(entry, 0).value for x in firsts]
        items = _collecting(graph, build.scalars(graph, [length]), TRUE, state, body, True)
        results = [Term(graph, carrying.as_tensor(graph, item, "the state")) for item in items]
        padded = (x.pad(0, 0, longest - x.shape[0]) for x in results[len(state) :])
        return [TRUE, *(x.value for x in (*results[: len(state)], *padded))]

    items = _collecting(graph, build.scalars(graph, [batch]), TRUE, [], scan_one, True)
    return [carrying.as_tensor(graph, item, "a scan output") for item in items]


def _collecting(
    graph: Graph, most: Value | None, start: Value, state: Sequence[Item], body: _Body, scans: bool
) -> list[Item]:
    """Adds a loop. Returns its last state, and then each scan output with the rows of all trips."""

    def tensors(*items: Item) -> list[Value]:
        return [carrying.as_tensor(graph, item, "a scan output") for item in items]

    first, carried = constant(0, np.int64), len(state)
    samples: list[Value] = []
    count: Int | None = None
    if scans:
        with graph.region():  # Only the types are kept.
            loose = [carrying.loosened(graph, item) for item in state]
            goes_on, *results = body(Value(first.dtype, ()), loose)
        [goes_on], samples = tensors(goes_on), tensors(*results[carried:])
        is_steady = all(
            isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape
            for a, b in zip(state, results, strict=False)
        )
        if most and is_steady and control.settled(graph, start) and control.settled(graph, goes_on):
            count = sym.maximum(integers(graph, most, "the trip count")[0], 0)
    stacks = [control.new_rows(graph, sample, count) for sample in samples]

    def trip(items: Sequence[Item]) -> tuple[Value, list[Item]]:
        index, *old_stacks = tensors(items[0], *items[1 + carried :])
        goes_on, *results = body(index, items[1 : 1 + carried])
        goes_on, *new_rows = tensors(goes_on, *results[carried:])
        grown = (
            control.with_row(graph, rows, index, row, may_grow=stack.shape[0] != count)
            for rows, row, stack in zip(old_stacks, new_rows, stacks, strict=False)
        )
        return goes_on, [build.apply(graph, "add", index, 1), *results[:carried], *grown]

    results = carrying.loop(graph, most, start, [first, *state, *stacks], trip)
    trips, *stacks = tensors(results[0], *results[1 + carried :])
    if stacks and count is None:
        count = sym.clamp(integers(graph, trips, "the trip count")[0], 0, sym.SIZE_LIMIT)
    filled = (build.narrow(graph, x, 0, 0, 0 if count is None else count) for x in stacks)
    return [*results[1 : 1 + carried], *filled]
