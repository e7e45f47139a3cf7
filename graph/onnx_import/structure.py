"""ONNX's operators on shapes, constants and indices."""

from __future__ import annotations

import itertools

import numpy as np

from .. import build, ops
from .. import symbolic as sym
from ..contents import integers, numbers
from ..ir import Value, constant
from ..shapes import broadcast_shapes
from .conversion import Call, converts


@converts("Identity")
def _identity(call: Call) -> Value:
    return call[0]


@converts("Dropout")
def _dropout(call: Call) -> list[Value]:
    training = call.optional(2)
    if training and call.graph.shapes.guard(integers(call.graph, training, "training_mode")[0]):
        raise call.unsupported("training mode")
    kept = constant(1, bool if call.opset >= 10 else call[0].dtype)
    return [call[0], build.expand(call.graph, kept, call[0].shape)]


@converts("Constant")
def _constant(call: Call) -> Value:
    [(name, value)] = call.node.attributes.items()
    dtypes = {"value": None, "value_int": np.int64, "value_float": np.float32}
    if (kind := name.removesuffix("s")) not in dtypes:
        raise call.unsupported(name)
    return constant(value, dtypes[kind])


@converts("ConstantOfShape")
def _constant_of_shape(call: Call) -> Value:
    value = call.attribute("value", np.float32(0)).reshape(())
    return build.expand(call.graph, constant(value), call.sizes("shape", 0))


@converts("Shape")
def _shape(call: Call) -> Value:
    sizes = call[0].shape[call.attribute("start", 0) : call.attribute("end", None)]
    return build.scalars(call.graph, sizes, (len(sizes),))


@converts("Size")
def _size(call: Call) -> Value:
    return build.scalars(call.graph, [call[0].size])


@converts("Range")
def _range(call: Call) -> Value:
    start, stop, step = (numbers(call.graph, value, "a range")[0] for value in call.inputs)
    return build.arange(call.graph, start, stop, step, call[0].dtype)


@converts("Reshape")
def _reshape(call: Call) -> Value:
    x, shape = call[0], call.sizes("shape", 1)
    if not call.attribute("allowzero", 0):
        for axis, (size, old) in enumerate(zip(shape, x.shape, strict=False)):
            shape[axis] = sym.select(sym.equal(size, 0), old, size)
    return build.reshape(call.graph, x, build.infer_size(call.graph, x, shape))


@converts("Flatten")
def _flatten(call: Call) -> Value:
    x = call[0]
    axis = x.rank if call.attribute("axis", 1) == x.rank else call.axis(1)
    return build.reshape(call.graph, x, (sym.product(x.shape[:axis]), sym.product(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(call: Call) -> Value:
    shape = build.without_axes(call.graph, call[0].shape, call.axes(1))
    return build.reshape(call.graph, call[0], shape)


@converts("Unsqueeze")
def _unsqueeze(call: Call) -> Value:
    shape = build.with_axes(call.graph, call[0].shape, call.axes(1) or ())
    return build.reshape(call.graph, call[0], shape)


@converts("Transpose")
def _transpose(call: Call) -> Value:
    return build.transpose(call.graph, call[0], call.attribute("perm", range(call[0].rank)[::-1]))


@converts("Expand")
def _expand(call: Call) -> Value:
    shape = tuple(call.sizes("shape", 1))
    return build.expand(
        call.graph, call[0], broadcast_shapes(call.graph.require, call[0].shape, shape)
    )


@converts("Tile")
def _tile(call: Call) -> Value:
    return build.tile(call.graph, call[0], call.sizes("repeats", 1))


@converts("Concat")
def _concat(call: Call) -> Value:
    return call.graph.add(ops.Concat(call.axis()), *call.inputs)


@converts("Split")
def _split(call: Call) -> list[Value]:
    graph, x, axis, count = call.graph, call[0], call.axis(0), len(call.node.outputs)
    total = x.shape[axis]
    if not (sizes := call.sizes("split", 1, None)):
        each = sym.ceil_divide(total, count)
        sizes = [each] * (count - 1) + [total - each * (count - 1)]
    fits = sym.every(sym.equal(sum(sizes), total), *(sym.at_most(0, size) for size in sizes))
    graph.require(fits, "the parts do not add up to the size {} of axis {}", total, axis)
    parts = zip(itertools.accumulate([0, *sizes]), sizes, strict=False)
    return [build.narrow(graph, x, axis, start, size) for start, size in parts]


@converts("Slice")
def _slice(call: Call) -> Value:
    graph, x = call.graph, call[0]
    starts, stops = call.sizes("starts", 1), call.sizes("ends", 2)
    axes = graph.axes(call.axes(3) or range(len(starts)), x.rank)
    steps = call.sizes("steps", 4, [1] * len(starts))
    ranges = {}
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = x.shape[axis]
        # Unlike Python, ONNX goes backwards from the first element when the start lies before it.
        start = sym.select(sym.less(step, 0), sym.maximum(start, -size), start)
        ranges[axis] = build.slice_range(graph, size, start, stop, step)
    return graph.add(build.region(x.shape, ranges), x)


@converts("Gather")
def _gather(call: Call) -> Value:
    return build.take(call.graph, call[0], call[1], call.axis(0))


@converts("GatherElements")
def _gather_elements(call: Call) -> Value:
    return build.take_along_axis(call.graph, call[0], call[1], call.axis(0), call[1].shape)


@converts("Trilu")
def _trilu(call: Call) -> Value:
    diagonal = build.reshape(call.graph, call.optional(1) or constant(0, np.int64), ())
    return build.triangle(call.graph, call[0], diagonal, call.attribute("upper", 1))


@converts("Pad")
def _pad(call: Call) -> Value:
    graph, x, pads = call.graph, call[0], call.sizes("pads", 1)
    axes = graph.axes(call.axes(3) or range(x.rank), x.rank)
    graph.require(
        int(len(pads) == 2 * len(axes)), f"expected {2 * len(axes)} pads, got {len(pads)}"
    )
    widths: list[tuple[sym.Int, sym.Int]] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        skipped, cut = sym.maximum(-before, 0), sym.maximum(-after, 0)
        left = x.shape[axis] - skipped - cut
        graph.require(sym.at_most(0, left), "negative pads remove more than axis {} has", axis)
        x = build.narrow(graph, x, axis, skipped, left)
        widths[axis] = sym.maximum(before, 0), sym.maximum(after, 0)
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    fill = call.optional(2) or constant(call.attribute("value", 0), x.dtype)
    return build.pad(graph, x, widths, fill if mode == "constant" else mode)
