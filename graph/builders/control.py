"""Builds branches and loops for both front ends, from functions that add the bodies' nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...base.messages import describe
from ...errors import UnsupportedError
from .. import ops
from .. import symbolic as sym
from ..contents import known_contents
from ..ir import Graph, Value, constant
from ..ops.control import Cond, Loop
from ..shapes import TensorType
from ..symbolic import DataDependent, Int
from . import build

#: Adds one trip. From the state it gives whether to go on, and the next state.
Trip = Callable[[Sequence[Value]], tuple[Value, Sequence[Value]]]

TRUE = constant(True)
_LEAST_ROWS = 8


def as_condition(graph: Graph, value: Value) -> Value:
    graph.require(sym.equal(value.size, 1), "expected one element as the condition")
    return build.cast(graph, build.reshape(graph, value, ()), bool)


def settled(graph: Graph, condition: Value) -> bool | None:
    """Returns the value of a condition if it is the same in every call, and otherwise None."""
    known = known_contents(graph, condition)
    return None if known is None or isinstance(known.item(), sym.Sym) else bool(known.item())


def is_light(body: Graph) -> bool:
    """Whether a region only computes a few scalars, so that it may as well run in any case."""
    return not body.shapes.checks and all(
        isinstance(node.op, ops.View | ops.Scalars)
        or (isinstance(node.op, ops.Elementwise | ops.Cast) and not node.output.rank)
        for node in body.nodes
    )


def branch(graph: Graph, condition: Value, if_true: Graph, if_false: Graph) -> Sequence[Value]:
    """Adds a conditional over two of `graph`'s regions, whose outputs are set.

    Returns its results.
    """
    if len(if_true.outputs) != len(if_false.outputs):
        raise UnsupportedError(f"{graph.location}: the branches give different numbers of results")
    sizes: dict[tuple[Int, Int], DataDependent] = {}

    def either(a: Int, b: Int) -> Int:
        return a if a == b else sizes.setdefault((a, b), graph.shapes.new_data_dependent())

    types = []
    for position, (a, b) in enumerate(zip(if_true.outputs, if_false.outputs, strict=True)):
        _require_alike(
            graph, a, b, f"result {position} is {{}} in one branch and {{}} in the other"
        )
        types.append(TensorType(a.dtype, tuple(map(either, a.shape, b.shape))))
    captured = close([if_true, if_false])
    op = Cond((if_true, if_false), tuple(types), frozenset(sizes.values()), _hosted(1, 1, captured))
    return graph.add_node(op, condition, *captured).outputs


def loop(
    graph: Graph,
    most: Value | None,
    start: Value,
    state: Sequence[Value],
    trip: Trip,
    index: DataDependent | None = None,
    may_guard: bool = False,
) -> Sequence[Value]:
    """Adds a loop of at most `most` trips, which `index` counts, and returns the last state.

    Sizes are first taken to stay as they are. `trip` is called again for each that does not. If it
    `may_guard`, sizes that Bind knows, and that are equal in this call, are so in the variant.
    """
    types = [value.type for value in state]
    sizes: set[DataDependent] = set()

    def widened(size: Int, after: Int) -> Int:
        if size == after or size in sizes:
            return size
        sizes.add(symbol := graph.shapes.new_data_dependent())
        return symbol

    while True:
        with graph.region() as body:
            inputs = [body.add_input("", type_.dtype, type_.shape) for type_ in types]
            goes_on, results = trip(inputs)
            if may_guard:
                results = [_shaped_like(graph, *pair) for pair in zip(results, inputs, strict=True)]
        count = len(sizes)
        for position, (before, after) in enumerate(zip(inputs, results, strict=True)):
            _require_alike(graph, before, after, f"state {position} is {{}}, but {{}} after a trip")
            types[position] = TensorType(
                before.dtype, tuple(map(widened, before.shape, after.shape))
            )
        if len(sizes) == count:
            break
    body.outputs = [goes_on, *results]
    captured = close([body])
    hosted = _hosted(2, 2 + len(state), captured)
    op = Loop((body,), tuple(types), frozenset(sizes), hosted, index)
    trips = constant(sym.INT_MAX, np.int64) if most is None else most
    return graph.add_node(op, trips, start, *state, *captured).outputs


def _shaped_like(graph: Graph, after: Value, before: Value) -> Value:
    if after.rank != before.rank:
        return after
    shape = list(after.shape)
    for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
        if not sym.is_data_dependent(old, new) and graph.shapes.example(
            is_same := sym.equal(old, new)
        ):
            graph.shapes.guard(is_same)
            shape[axis] = old
    return build.reshape(graph, after, shape)


def new_rows(graph: Graph, row: Value, count: Int | None) -> Value:
    """Returns the initial state that collects a `row` per trip, for `count` trips if known."""
    is_known = count is not None and not sym.is_data_dependent(*row.shape)
    shape = (
        count if is_known else 0,
        *(0 if sym.is_data_dependent(size) else size for size in row.shape),
    )
    return build.expand(graph, constant(0, row.dtype), shape)  # type: ignore[arg-type]


def with_row(graph: Graph, rows: Value, index: Value, row: Value, may_grow: bool) -> Value:
    """Returns `rows` with `row` at `index`. Room doubles when it runs out, so a trip costs O(1)."""
    room = rows.shape[0]
    pairs = zip(rows.shape[1:], row.shape, strict=True)
    is_alike = sym.either(sym.equal(room, 0), sym.every(*(sym.equal(*pair) for pair in pairs)))
    graph.require(is_alike, "expected a scan output of the same shape on each trip")
    rows = build.reshape(graph, rows, (room, *row.shape))
    if may_grow:
        with graph.region() as growing:
            more = (sym.maximum(room, _LEAST_ROWS), *row.shape)
            blank = build.expand(graph, constant(0, row.dtype), more)
            growing.outputs = [graph.add(ops.Concat(0), rows, blank)]
        with graph.region() as keeping:
            keeping.outputs = [rows]
        is_full = build.apply(graph, "equal", index, build.scalars(graph, [room]))
        [rows] = branch(graph, is_full, growing, keeping)
    return graph.add(ops.Scatter(0), rows, index, row)


def _require_alike(graph: Graph, a: Value, b: Value, problem: str) -> None:
    if (a.dtype, a.rank) != (b.dtype, b.rank):
        types = (describe(x.dtype, [None] * x.rank) for x in (a, b))
        raise UnsupportedError(
            f"{graph.location}: {problem.format(*types)}; expected one dtype and rank"
        )


def close(bodies: Sequence[Graph]) -> list[Value]:
    """Gives each body an input for every outer value that any reads. Returns those values."""
    captured: dict[Value, None] = {}
    for body in bodies:
        own = {source.value for source in body.inputs}
        own.update(value for node in body.nodes for value in node.outputs)
        captured |= {v: None for v in body.use_counts() if v not in own and v.data is None}
    for body in bodies:
        body.substitute({value: body.add_input("", value.dtype, value.shape) for value in captured})
    return list(captured)


def _hosted(tests: int, first: int, captured: Sequence[Value]) -> frozenset[int]:
    """Returns the operands that stay on the host: the conditions, and captured scalars.

    The captured operands begin at position `first`.
    """
    numbers = (
        position
        for position, value in enumerate(captured, first)
        if isinstance(value.op, ops.Scalars) or (value.rank == 0 and value.node is None)
    )
    return frozenset((*range(tests), *numbers))
