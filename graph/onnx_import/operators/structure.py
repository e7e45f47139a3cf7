"""ONNX's operators on shapes and constants, and those that cut and join."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...builders.terms import Term
from ...ir import Value, constant
from ...shapes import broadcast_shapes
from ..values.containers import Item
from .conversion import OperatorCall, converts
from .counts import note_usual_length, usually_single

_CONSTANT_DTYPES = {
    **dict.fromkeys(("value", "sparse_value")),
    "value_int": np.int64,
    "value_float": np.float32,
    "value_string": object,
}


@converts("Identity", as_stored=True)
def _identity(call: OperatorCall) -> Item:
    return call.item(0)


@converts("Constant")
def _constant(call: OperatorCall) -> Value:
    [(name, value)] = call.node.attributes.items()
    if (kind := name.removesuffix("s")) not in _CONSTANT_DTYPES:
        raise call.unsupported(name)
    return call.constant(np.asarray(value, _CONSTANT_DTYPES[kind]))


@converts("ConstantOfShape")
def _constant_of_shape(call: OperatorCall) -> Value:
    value = call.attribute("value", np.float32(0)).reshape(())
    return build.expand(call.graph, constant(value), call.sizes("shape", 0))


@converts("Shape", as_stored=True)
def _shape(call: OperatorCall) -> Value:
    sizes = call[0].shape[call.attribute("start", 0) : call.attribute("end", None)]
    return build.scalars(call.graph, sizes, (len(sizes),))


@converts("Size", as_stored=True)
def _size(call: OperatorCall) -> Value:
    return build.scalars(call.graph, [call[0].size])


@converts("Range")
def _range(call: OperatorCall) -> Value:
    start, stop, step = (call.numbers(position, "a range", 1)[0] for position in range(3))
    return build.arange(call.graph, start, stop, step, call[0].dtype)


@converts("Reshape", as_stored=True)
def _reshape(call: OperatorCall) -> Value:
    x, shape = call[0], call.sizes("shape", 1)
    if not call.attribute("allowzero", 0):
        for axis, (size, old) in enumerate(zip(shape, x.shape, strict=False)):
            shape[axis] = sym.select(sym.equal(size, 0), old, size)
    return build.reshape(call.graph, x, build.infer_size(call.graph, x, shape))


@converts("Flatten", as_stored=True)
def _flatten(call: OperatorCall) -> Value:
    x = call[0]
    axis = x.rank if call.attribute("axis", 1) == x.rank else call.axis(1)
    return build.reshape(call.graph, x, (sym.product(x.shape[:axis]), sym.product(x.shape[axis:])))


@converts("Squeeze", as_stored=True)
def _squeeze(call: OperatorCall) -> Value:
    graph, shape, axes = call.graph, call[0].shape, call.axes(1)
    shape = build.without_axes(graph, shape, axes or usually_single(graph, call[0]))
    shape = shape if axes else build.without_axes(graph, shape, None)
    return build.reshape(call.graph, call[0], shape)


@converts("Unsqueeze", as_stored=True)
def _unsqueeze(call: OperatorCall) -> Value:
    shape = build.with_axes(call.graph, call[0].shape, call.axes(1) or ())
    return build.reshape(call.graph, call[0], shape)


@converts("Transpose", as_stored=True)
def _transpose(call: OperatorCall) -> Value:
    return build.transpose(call.graph, call[0], call.attribute("perm", range(call[0].rank)[::-1]))


@converts("Expand", as_stored=True)
def _expand(call: OperatorCall) -> Value:
    shape = tuple(call.sizes("shape", 1))
    return build.expand(
        call.graph, call[0], broadcast_shapes(call.graph.require, call[0].shape, shape)
    )


@converts("Tile", as_stored=True)
def _tile(call: OperatorCall) -> Value:
    return build.tile(call.graph, call[0], call.sizes("repeats", 1, count=call[0].rank))


@converts("Concat", as_stored=True)
def _concat(call: OperatorCall) -> Value:
    return call.graph.add(ops.Concat(call.axis()), *call.inputs)


@converts("Split", as_stored=True)
def _split(call: OperatorCall) -> list[Term]:
    x, axis, count = call.term(0), call.axis(0), len(call.node.outputs)
    if not (sizes := call.sizes("split", 1, None, count)):
        each = sym.ceil_divide(x.shape[axis], count)
        sizes = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    return split_by_sizes(x, axis, sizes)


def split_by_sizes(x: Term, axis: int, sizes: Sequence[sym.Int]) -> list[Term]:
    total = x.shape[axis]
    fits = sym.every(sym.equal(sum(sizes), total), *(sym.at_most(0, size) for size in sizes))
    x.graph.require(fits, "the parts do not add up to the size {} of axis {}", total, axis)
    parts = zip(itertools.accumulate([0, *sizes]), sizes, strict=False)
    return [x.narrow(axis, start, size) for start, size in parts]


@converts("Slice", as_stored=True)
def _slice(call: OperatorCall) -> Value:
    graph, x = call.graph, call[0]
    # The bounds, the axes and the steps are as many, so any of them may tell the count.
    given = filter(None, map(call.optional, range(1, 5)))
    count = next((x.size for x in given if isinstance(x.size, int)), None)
    starts, stops = call.sizes("starts", 1, count=count), call.sizes("ends", 2, count=count)
    axes = graph.axes(call.axes(3) or range(len(starts)), x.rank)
    steps = call.sizes("steps", 4, [1] * len(starts), len(starts))
    ranges = {}
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = x.shape[axis]
        # Unlike Python, ONNX goes backwards from the first element when the start lies before it.
        start = sym.select(sym.less(step, 0), sym.maximum(start, -size), start)
        ranges[axis] = build.slice_range(graph, size, start, stop, step)
        if len(starts) == 1 and call.has(2):
            note_usual_length(graph, ranges[axis][2], call[1], call[2], step)
    return graph.add(build.region(x.shape, ranges), x)


@converts("DepthToSpace", "SpaceToDepth", as_stored=True)
def _rearrange_blocks(call: OperatorCall) -> Term:
    x, side = call.term(0), call.attribute("blocksize")
    batch, channels, height, width = x.shape
    # Where the axes of [batch, depth, height, side, width, side] go, with the block in the depth.
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    if call.node.operator == "SpaceToDepth":
        blocks = x.reshape(batch, channels, height // side, side, width // side, side)
        return blocks.transpose(*order).reshape(batch, channels * side * side, *blocks.shape[2::2])
    move, depth = ops.Transpose(order), channels // side**2
    blocks = x.reshape(*move.permute((batch, depth, height, side, width, side)))
    return blocks.then(move.inverse).reshape(batch, depth, height * side, width * side)


@converts("EyeLike", as_stored=True)
def _eye(call: OperatorCall) -> Term:
    height, width = call[0].shape
    rows, columns = (
        Term.positions(call.graph, height, 0, 2),
        Term.positions(call.graph, width, 1, 2),
    )
    ones = (columns - rows).apply("equal", call.attribute("k", 0))
    return ones.cast(call.dtype("dtype", call[0].dtype))


@converts("Trilu")
def _trilu(call: OperatorCall) -> Value:
    diagonal = build.reshape(call.graph, call.optional(1) or constant(0, np.int64), ())
    return build.triangle(call.graph, call[0], diagonal, call.attribute("upper", 1))


@converts("Pad", as_stored=True)
def _pad(call: OperatorCall) -> Value:
    graph, x = call.graph, call[0]
    axes = graph.axes(call.axes(3) or range(x.rank), x.rank)
    pads = call.sizes("pads", 1, count=2 * len(axes))
    graph.require(
        int(len(pads) == 2 * len(axes)), f"expected {2 * len(axes)} pads, got {len(pads)}"
    )
    widths: list[tuple[sym.Int, sym.Int]] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size, skipped, cut = x.shape[axis], sym.maximum(-before, 0), sym.maximum(-after, 0)
        message = "negative pads remove more than axis {} has"
        graph.require(sym.at_most(0, size + before + after), message, axis)
        # What one side removes beyond the data comes off the other side's padding.
        excess = 0 if skipped + cut == 0 else sym.maximum(skipped + cut - size, 0)
        x = build.narrow(graph, x, axis, skipped, size - skipped - cut + excess)
        widths[axis] = sym.maximum(before - excess, 0), sym.maximum(after - excess, 0)
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    fill = call.optional(2) or constant(call.attribute("value", 0), x.dtype)
    return build.pad(graph, x, widths, fill if mode == "constant" else mode)
