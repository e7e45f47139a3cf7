"""Lets loops read and write parts of arrays where they lie: slices, rolls and updates."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace

from ...device_names import CPU
from .. import ops
from ..builders import build
from ..builders.rewriting import dropped_axes, node_pass, rewrite
from ..ir import Graph, Node, Value
from ..ops.fused import Roll
from ..shapes import with_rank
from .merging import is_elementwise_loop

# Computing a value again for each of its slices pays up to this many loads and cycles in all.
_MOST_REPEATED = 16
# Each roll cuts its axis once more, and each piece is a task.
_MOST_PIECES = 27


@node_pass
def compose_updates(graph: Graph, node: Node) -> Value | None:
    """Makes `x[i][j] = y` one update, which then needs no copy of the row."""
    if not isinstance(node.op, ops.Update):
        return None
    (whole, part), outer = node.inputs, node.op.region
    changed = _behind_reshape(part)
    # A scatter can then work in place, and an array that is about to be filled need not be made.
    is_whole = outer == build.region(whole.shape, {})
    if is_whole and (isinstance(changed.op, ops.Scatter) or isinstance(whole.op, ops.Expand)):
        return build.expand(graph, part, whole.shape)
    if not isinstance(changed.op, ops.Update) or part.shape != outer.shape:
        return None
    (row, new), inner = changed.operands, changed.op.region
    source, dropped = _behind_reshape(row), dropped_axes(outer.shape, row.shape)
    if (
        source.op != outer
        or source.operands != (whole,)
        or not (dropped or row.shape == outer.shape)
    ):
        return None
    kept = [axis for axis in range(whole.rank) if axis not in dropped]
    ranges = dict.fromkeys(dropped, (0, 1, 1)) | dict(
        zip(kept, zip(inner.starts, inner.steps, inner.shape, strict=True), strict=True)
    )
    for axis, (start, step, count) in ranges.items():
        ranges[axis] = (
            outer.starts[axis] + start * outer.steps[axis],
            step * outer.steps[axis],
            count,
        )
    shape = build.with_axes(graph, with_rank(new.shape, row.rank), dropped)
    region = build.region(whole.shape, ranges)
    return graph.add(ops.Update(region), whole, build.reshape(graph, new, shape))


def _behind_reshape(value: Value) -> Value:
    return value.operands[0] if isinstance(value.op, ops.Reshape) else value


def slice_operands(graph: Graph) -> bool:
    """Computes just the slices of a cheap elementwise result, if nothing reads all of it."""
    uses, epochs = graph.use_counts(), _epochs(graph)
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Slice):
            readers[node.inputs[0]].append(node)

    def formula(root: Value) -> list[Node]:
        """The elementwise nodes that serve only `root`, readers first. Empty if it is costly."""
        nodes, pending, cost = [], [root], 0
        while pending and cost * len(readers[root]) <= _MOST_REPEATED:
            node = (value := pending.pop()).node
            is_inner = value is root or (uses[value] == 1 and value.shape != ())
            if node and is_inner and isinstance(node.op, ops.Elementwise | ops.Cast):
                nodes.append(node)
                pending += node.inputs
                cost += (
                    ops.FUNCTIONS[node.op.function].cost
                    if isinstance(node.op, ops.Elementwise)
                    else 1
                )
            else:
                cost += value.rank > 0
        return nodes if cost * len(readers[root]) <= _MOST_REPEATED else []

    formulas = {}
    for value, slices in list(readers.items()):
        nodes = formula(value) if uses[value] == len(slices) else []
        # On a GPU, an epilogue is free and each slice would be a launch.
        if any(n.device != CPU and isinstance(x.op, ops.MatMul) for n in nodes for x in n.inputs):
            continue
        if nodes and len({epochs[node] for node in (*nodes, *slices)}) == 1:
            formulas[value] = nodes

    def push(graph: Graph, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Slice) or (whole := node.inputs[0]) not in formulas:
            return None
        made: dict[Value, Value] = {}
        for part in reversed(formulas[whole]):
            for x in part.inputs:
                if x not in made and x.rank:
                    made[x] = graph.add(node.op, build.expand(graph, x, whole.shape))
            made[part.output] = graph.add(part.op, *(made.get(x, x) for x in part.inputs))
        return build.expand(graph, made[whole], node.output.shape)

    return rewrite(graph, push)


def absorb_expansions(graph: Graph) -> bool:
    """An assignment broadcasts its value. Where that changes nothing, the loop takes it over."""
    uses, example = graph.use_counts(), graph.shapes.example

    def absorb(graph: Graph, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Expand) or uses[value := node.inputs[0]] != 1:
            return None
        if not (value.node and is_elementwise_loop(value.node)):
            return None
        if example(value.size) != example(node.output.size):
            return None
        assert isinstance(value.op, ops.Fused)
        # In its place, since an update may lie between the two.
        value.node.op, value.shape = replace(value.op, types=(node.output.type,)), node.op.shape
        return value

    return rewrite(graph, absorb)


def absorb_rolls(graph: Graph) -> bool:
    """Reads the source of `np.roll` in pieces, and so makes no copy of it."""
    epochs, changed = _epochs(graph), False
    for node in filter(is_elementwise_loop, graph.nodes):
        operands, rolls = list(node.inputs), list[Roll]()
        for position in range(len(operands)):
            while found := _as_roll(operands[position], position):
                source, roll = found
                cuts = Counter(axis for axis, _ in {x[1:] for x in (*rolls, roll)})
                is_near = epochs[operands[position].node] == epochs[node]
                is_again = any(x[:2] == roll[:2] for x in rolls)
                if (
                    is_again
                    or not is_near
                    or math.prod(n + 1 for n in cuts.values()) > _MOST_PIECES
                ):
                    break
                operands[position] = source
                rolls.append(roll)
        if rolls:
            assert isinstance(node.op, ops.Fused)
            node.op, node.inputs, changed = (
                replace(node.op, rolls=tuple(rolls)),
                tuple(operands),
                True,
            )
    return changed


def _as_roll(value: Value, position: int) -> tuple[Value, Roll] | None:
    if not isinstance(value.op, ops.Concat) or len(value.operands) != 2:
        return None
    (tail, head), axis = value.operands, value.op.axis
    if not isinstance(tail.op, ops.Slice) or tail.operands != head.operands:
        return None
    [source], shift = tail.operands, tail.shape[axis]
    rest = source.shape[axis] - shift
    wanted = [build.region(source.shape, {axis: x}) for x in ((rest, 1, shift), (0, 1, rest))]
    return (
        (source, Roll(position, axis - value.rank, shift)) if [tail.op, head.op] == wanted else None
    )


def fuse_updates(graph: Graph) -> bool:
    """Has a loop write straight into the region that its result is assigned to."""
    uses, epochs = graph.use_counts(), _epochs(graph)

    def fuse(graph: Graph, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Update):
            return None
        (whole, value), views = node.inputs, list[ops.Reshape | ops.Transpose]()
        if with_rank(value.shape, whole.rank) != node.op.region.shape:
            return None
        while isinstance(value.op, ops.Reshape | ops.Transpose) and uses[value] == 1:
            views.insert(0, value.op)
            [value] = value.operands
        loop = value.node
        if not (loop and isinstance(loop.op, ops.Fused) and uses[value] == len(loop.outputs) == 1):
            return None
        if loop.device != node.device or epochs[loop] != epochs[node]:
            return None
        with graph.at(loop.location):
            return graph.add(ops.Assign(node.op.region, loop.op, tuple(views)), whole, *loop.inputs)

    return rewrite(graph, fuse)


def _epochs(graph: Graph) -> dict[Node | None, int]:
    """Counts the nodes before each that may work in place. A read cannot cheaply pass one."""
    epochs: dict[Node | None, int] = {}
    count = 0
    for node in graph.nodes:
        epochs[node] = count
        count += isinstance(node.op, ops.Update | ops.Scatter) or not node.op.deterministic
    return epochs
