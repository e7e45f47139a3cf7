"""Local rewrites that shorten chains, and move views out of the way of fusion."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import dropped_axes, joined_axes, node_pass, pairs_of, scalar_of
from ..ir import Graph, Node, Op, Value
from ..layout import Layout
from ..ops.quantized import QuantizedProduct
from ..shapes import with_rank

_Computed = ops.Reduce | ops.MatMul | QuantizedProduct | ops.Elementwise | ops.Cast
_MOST_EXPONENT = 8


@node_pass
def simplify_arithmetic(graph: Graph, node: Node) -> Value | None:
    result = node.output
    if isinstance(node.op, ops.Reduce) and node.inputs[0].shape == result.shape:
        return node.inputs[0]
    if result.dtype.kind in "iu":
        for x, number in (*pairs_of(result, "add"), *pairs_of(result, "subtract")):
            if x.shape == result.shape and scalar_of(number) == 0:
                return x
        for x, number in pairs_of(result, "subtract"):
            for first, other in pairs_of(x, "subtract"):
                if number.data is not None and other.data is not None and other.rank == 0:
                    both = build.apply(graph, "add", other, number)
                    return build.apply(graph, "subtract", first, both)
    for function in ("multiply", "divide", "power"):
        for x, number in pairs_of(result, function):
            if x.shape != result.shape:
                continue
            if scalar_of(number) == 1:
                return x
            if function == "power" and (power := _small_power(graph, x, scalar_of(number))):
                return power
    return None


def _small_power(graph: Graph, x: Value, exponent: float | None) -> Value | None:
    """Rewrites a whole or half power as products and a root, within a few roundings."""
    if exponent is None or not (exponent in (2, 3) or x.dtype in (np.float32, np.float64)):
        return None
    if not 0 < abs(exponent) <= _MOST_EXPONENT or exponent * 2 % 1:
        return None
    apply, factors = functools.partial(build.apply, graph), []
    if exponent % 1:
        # Unlike sqrt, such a power of -0.0 or of minus infinity is that of the absolute value.
        x = apply("where", apply("equal", x, -np.inf), np.inf, apply("add", x, 0))
        factors.append(apply("sqrt", x))
    square = x
    for bit in range((whole := int(abs(exponent))).bit_length()):
        square = apply("multiply", square, square) if bit else x
        factors += [square] * (whole >> bit & 1)
    product = functools.reduce(functools.partial(apply, "multiply"), factors[::-1])
    return apply("divide", 1, product) if exponent < 0 else product


@node_pass
def simplify_views(graph: Graph, node: Node) -> Value | None:
    """Merges views, and sinks them below the ops that read them."""
    op = node.op
    if isinstance(op, ops.View):
        return _merge_view(graph, op, node.inputs[0])
    if isinstance(op, ops.Elementwise | ops.Cast):
        return _sink_transposes(graph, node) or _sink_reshapes(graph, node)
    if op == ops.MatMul() and node.output.shape[1:] == (1,):
        matrix, column = node.inputs
        if matrix.op == ops.Transpose((1, 0)) and matrix.shape[0] != 1:
            # A row times the matrix as it is stored reads that in order.
            row = graph.add(op, build.transpose(graph, column, (1, 0)), *matrix.operands)
            return build.transpose(graph, row, (1, 0))
    if isinstance(op, ops.Reduce | ops.LayerNorm) and isinstance(
        view := node.inputs[0].op, ops.Transpose
    ):
        moved = replace(op, axes=tuple(sorted(view.order[axis] for axis in op.axes)))
        return _below_view(graph, moved, [*node.inputs[0].operands], view)
    if (
        op == ops.Gather(0)
        and node.inputs[0].rank == 1
        and isinstance(node.inputs[1].op, ops.Expand)
    ):
        return _gather_once(graph, *node.inputs)
    if isinstance(op, ops.Concat | ops.Gather | ops.Update):
        return _sink_past_movement(graph, op, node.inputs)
    return None


def _gather_once(graph: Graph, table: Value, indices: Value) -> Value | None:
    """Moves a gather ahead of the broadcast of its indices, unless that may be empty."""
    is_used = sym.less(0, indices.size)
    if sym.is_data_dependent(is_used) or not graph.shapes.example(is_used):
        return None
    if not isinstance(table.op, ops.Iota) and table.data is None:
        return None
    graph.shapes.guard(is_used)
    return build.expand(graph, graph.add(ops.Gather(0), table, *indices.operands), indices.shape)


def _sink_past_movement(
    graph: Graph, op: ops.Concat | ops.Gather | ops.Update, inputs: tuple[Value, ...]
) -> Value | None:
    """Sinks a transpose below a concatenation, gather or pad, which then works on stored data."""
    view = inputs[-1 if isinstance(op, ops.Update) else 0].op
    if not isinstance(view, ops.Transpose):
        return None
    if isinstance(op, ops.Concat) and all(value.op == view for value in inputs):
        parts = [value.operands[0] for value in inputs]
        return _below_view(graph, replace(op, axis=view.order[op.axis]), parts, view)
    if isinstance(op, ops.Gather) and inputs[1].rank == 1:
        operands = [*inputs[0].operands, inputs[1]]
        return _below_view(graph, replace(op, axis=view.order[op.axis]), operands, view)
    if isinstance(op, ops.Update) and isinstance(inputs[0].op, ops.Expand):
        (whole, part), region = inputs, op.region
        if whole.rank == part.rank:
            moved = ops.Slice(
                *map(view.inverse.permute, (region.starts, region.steps, region.shape))
            )
            operands = [graph.add(view.inverse, whole), *part.operands]
            return _below_view(graph, replace(op, region=moved), operands, view)
    return None


def _merge_view(graph: Graph, op: ops.View, x: Value) -> Value | None:
    dense = Layout.dense(x.shape)
    layout = op.layout(dense)
    if layout and layout.shape == x.shape and layout.offset == 0 and layout.is_dense:
        return x
    if isinstance(op, ops.Reshape) and isinstance(x.op, ops.Reshape):
        return build.reshape(graph, x.operands[0], op.shape)
    if isinstance(before := x.op, ops.Transpose):
        if isinstance(op, ops.Transpose):
            return build.transpose(graph, x.operands[0], [before.order[axis] for axis in op.order])
        if isinstance(op, ops.Slice):
            moved = map(before.inverse.permute, (op.starts, op.steps, op.shape))
            return graph.add(before, graph.add(ops.Slice(*moved), *x.operands))
        if isinstance(op, ops.Reshape):
            return _reshape_first(graph, op, before, *x.operands)
    if isinstance(op, ops.Transpose) and op.order[-1:] == (1,) and isinstance(x.op, ops.Reshape):
        return _copy_in_order(graph, op, x)
    return None


def _copy_in_order(graph: Graph, op: ops.Transpose, x: Value) -> Value | None:
    """Merges the transposes around a channel or pixel shuffle, so its copy is channels last."""
    [source] = x.operands
    if not isinstance(before := source.op, ops.Transpose):
        return None
    layout = before.layout(Layout.dense(source.operands[0].shape))
    if layout.reshape(x.shape) is not None or not (groups := joined_axes(source.shape, x.shape)):
        return None
    order = [before.order[axis] for group in op.order for axis in groups[group]]
    moved = build.transpose(graph, source.operands[0], order)
    return build.reshape(graph, moved, op.permute(x.shape))


def _reshape_first(graph: Graph, op: ops.Reshape, before: ops.Transpose, x: Value) -> Value | None:
    """Swaps a transpose and the reshape after it, so that it can meet the next transpose."""
    layout = op.layout(before.layout(Layout.dense(x.shape)))
    if layout is None or (order := layout.storage_order()) is None:
        return None
    stored = ops.Transpose(order)
    return graph.add(stored.inverse, build.reshape(graph, x, stored.permute(op.shape)))


def _below_view(graph: Graph, op: Op, inputs: list[Value], view: ops.View) -> Value:
    return graph.add(view, graph.add(op, *inputs))


def _is_scalar(value: Value) -> bool:
    return all(size == 1 for size in value.shape)


def _is_broadcast(value: Value, result: Value) -> bool:
    pairs = zip(with_rank(value.shape, result.rank), result.shape, strict=True)
    return any(size == 1 and wanted != 1 for size, wanted in pairs)


def _sink_transposes(graph: Graph, node: Node) -> Value | None:
    tensors = [value for value in node.inputs if value.data is None and not _is_scalar(value)]
    # What is broadcast is read many times whichever way it lies, so the others decide.
    tensors = [value for value in tensors if not _is_broadcast(value, node.output)] or tensors
    view = tensors[0].op if tensors else None
    if not isinstance(view, ops.Transpose) or len(view.order) != node.output.rank:
        return None
    if any(value.op != view for value in tensors):
        return None
    inputs = []
    for value in node.inputs:
        if value.op == view:
            inputs.append(value.operands[0])
        elif _is_scalar(value):
            inputs.append(value)
        else:
            aligned = build.reshape(graph, value, with_rank(value.shape, len(view.order)))
            inputs.append(graph.add(view.inverse, aligned))
    return _below_view(graph, node.op, inputs, view)


def _sink_reshapes(graph: Graph, node: Node) -> Value | None:
    result = node.output
    for value in node.inputs:
        if not isinstance(value.op, ops.Reshape):
            continue
        [source] = value.operands
        if source.rank <= result.rank and source.shape == with_rank(value.shape, source.rank):
            # Broadcasting puts the same leading axes back.
            return graph.add(node.op, *(source if v is value else v for v in node.inputs))
        if value.rank != result.rank:
            continue
        alike = (x for x in node.inputs if x.op == value.op and x.operands[0].shape == source.shape)
        sources = {x: x.operands[0] for x in alike}
        if value.shape == result.shape and all(x.rank == 0 or x in sources for x in node.inputs):
            inputs = [sources.get(x, x) for x in node.inputs]
        elif isinstance(source.op, _Computed) and (axes := dropped_axes(source.shape, value.shape)):
            inputs = [
                build.reshape(
                    graph, v, build.with_axes(graph, with_rank(v.shape, value.rank), axes)
                )
                if v.rank or v is value
                else v
                for v in node.inputs
            ]
        else:
            continue
        return _below_view(graph, node.op, inputs, ops.Reshape(result.shape))
    return None
