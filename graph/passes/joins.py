"""Sinks a reshape that would copy below the ops that can work on the unmerged axes.

Exporters join the batch with the heads of attention, and a group's channels with space for a norm.
A later reshape parts them again, and then neither is left.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import remove_dead_nodes, rewrite
from ..ir import Graph, Node, Value
from ..layout import Layout
from ..symbolic import Int, Shape

_Passing = ops.Transpose | ops.Elementwise | ops.Reduce | ops.Composite


class _Joined(NamedTuple):
    """A value that is `source` with neighbouring axes merged: `counts[i]` of them in axis `i`."""

    source: Value
    counts: tuple[int, ...]
    #: The condition on sizes under which that holds.
    condition: Int = 1

    @property
    def groups(self) -> list[range]:
        ends = [sum(self.counts[: axis + 1]) for axis in range(len(self.counts))]
        return [range(end - count, end) for end, count in zip(ends, self.counts, strict=True)]


def sink_joins(graph: Graph) -> bool:
    joined: dict[Value, _Joined] = {}
    # The values that something needs joined, so that a copy would stay in any case.
    needed = set(graph.results)
    for node in reversed(graph.nodes):
        is_passed_on = isinstance(node.op, _Passing) and needed.isdisjoint(node.outputs)
        if not (is_passed_on or isinstance(node.op, ops.Reshape) or _is_batched(node)):
            needed.update(node.inputs)

    def rule(graph: Graph, node: Node) -> Value | None:
        if isinstance(node.op, ops.Reshape):
            is_new = node.inputs[0] not in joined and node.output not in needed
            if is_new and (found := _as_join(graph, node)):
                joined[node.output] = found
            return None
        candidates = (x for x in node.inputs if x in joined)
        model = max(candidates, key=lambda x: graph.shapes.example(x.size), default=None)
        if model is None or not (found := _sunk(graph, node, model, joined)):
            return None
        result = graph.add(ops.Reshape(node.output.shape), found.source)
        joined[result] = found
        return result

    changed = rewrite(graph, rule)
    remove_dead_nodes(graph)  # The splits that no op has taken.
    return changed


def _is_batched(node: Node) -> bool:
    return node.op == ops.MatMul() and all(x.rank > 2 for x in node.inputs)


def _as_join(graph: Graph, node: Node) -> _Joined | None:
    """Returns a reshape that strides cannot express as a merge of axes, or else None.

    The reshape may first split an axis by a constant.
    """
    [x], shape, example = node.inputs, node.output.shape, graph.shapes.example
    if not isinstance(x.op, ops.Transpose) or sym.is_data_dependent(*shape, *x.shape):
        return None
    if x.op.layout(Layout.dense(x.operands[0].shape)).reshape(shape) is not None:
        return None
    rest, parts, counts, conditions = list(x.shape), list[Int](), [], []
    for size in shape:
        first, wanted = len(parts), example(size)
        # A size that varies must get a part that does, even where both are 1 in this call.
        while rest and (
            example(sym.product(parts[first:])) < wanted
            or (len(parts) == first and not isinstance(size, int) and not isinstance(rest[0], int))
        ):
            missing, part = wanted // max(example(sym.product(parts[first:])), 1), rest.pop(0)
            if isinstance(part, int) and missing < part and missing and part % missing == 0:
                rest.insert(0, part // missing)
                part = missing
            parts.append(part)
        parts += [1] * (len(parts) == first)
        counts.append(len(parts) - first)
        conditions.append(sym.equal(sym.product(parts[first:]), size))
    condition = sym.every(*conditions)
    if any(size != 1 for size in rest) or not example(condition):
        return None
    return _Joined(build.reshape(graph, x, parts), tuple(counts), condition)


def _sunk(graph: Graph, node: Node, model: Value, joined: dict[Value, _Joined]) -> _Joined | None:
    """Adds the op of `node` on the unmerged axes of `model`. Returns None if it cannot."""
    op, (source, counts, condition), groups = node.op, joined[model], joined[model].groups
    shapes = [source.shape]
    if isinstance(op, ops.Transpose):
        counts = tuple(counts[group] for group in op.order)
        op = ops.Transpose(tuple(axis for group in op.order for axis in groups[group]))
    elif isinstance(op, ops.Composite | ops.Reduce):
        op = replace(op, axes=tuple(axis for group in op.axes for axis in groups[group]))
    elif _is_spread(graph, node, model):  # A broadcast operand is cheap to copy.
        return None
    elif isinstance(op, ops.Elementwise) or (_is_batched(node) and counts[-2:] == (1, 1)):
        parted = [_apart(x, model, joined[model]) for x in node.inputs]
        shapes, others = (
            [x for x, _ in parted],
            (joined[x].condition for x in node.inputs if x in joined),
        )
        condition = sym.every(*others, *(fits for _, fits in parted))
    else:
        return None
    if sym.is_data_dependent(condition) or not graph.shapes.example(condition):
        return None
    graph.shapes.guard(condition)
    sources = (joined[x].source if x in joined else x for x in node.inputs)
    inputs = (build.reshape(graph, x, shape) for x, shape in zip(sources, shapes, strict=True))
    return _Joined(graph.add(op, *inputs), counts)


def _is_spread(graph: Graph, node: Node, operand: Value) -> bool:
    example = graph.shapes.example
    return isinstance(node.op, ops.Elementwise) and example(operand.size) < example(
        node.output.size
    )


def _apart(x: Value, model: Value, joined: _Joined) -> tuple[Shape, Int]:
    """Returns the shape of `x` with its axes split like `model`'s, and the condition for that."""
    if not x.rank or x.rank > model.rank:
        return x.shape, int(not x.rank)
    shape, fits = list[Int](), list[Int]()
    for size, group in zip((1,) * (model.rank - x.rank) + x.shape, joined.groups, strict=True):
        parts = [joined.source.shape[axis] for axis in group]
        if len(group) == 1 or size == 1:
            shape += [size] * len(group)
        else:
            shape += parts
            fits.append(sym.equal(size, sym.product(parts)))
    return tuple(shape), sym.every(*fits)
