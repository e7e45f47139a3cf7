"""ONNX's convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ops
from ... import symbolic as sym
from ...builders import build, spatial
from ...ir import Value, constant
from ...ops.elementwise import require_kernel
from ...ops.sliding import Motion, Pooling
from ...symbolic import Int, Shape
from ..operators.conversion import OperatorCall, converts


def _per_axis(call: OperatorCall, name: str, default: int, count: int = 1) -> tuple[int, ...]:
    """Returns an attribute that has `count` numbers for each spatial axis."""
    call.graph.require(int(call[0].rank > 2), "expected an image of at least 3 axes")
    count *= call[0].rank - 2
    numbers = tuple(call.attribute(name, None) or [default] * count)
    call.graph.require(int(len(numbers) == count), f"expected {count} {name}, got {len(numbers)}")
    call.graph.require(int(min(numbers) >= default), f"expected {name} of at least {default}")
    return numbers


def _explicit_motion(call: OperatorCall) -> Motion:
    pads = _per_axis(call, "pads", 0, count=2)
    call.graph.require(int(max(pads) <= sym.SIZE_LIMIT), "the pads make a size that overflows")
    widths = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    return Motion(_per_axis(call, "strides", 1), _per_axis(call, "dilations", 1), tuple(widths))


def _auto_pad(call: OperatorCall) -> str:
    given = call.attribute("auto_pad", "")
    return (
        call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if given
        else "NOTSET"
    )


def _halves(total: Int, more_before: bool) -> tuple[Int, Int]:
    before = (total + more_before) // 2
    return before, total - before


def motion_of(call: OperatorCall, window: Shape) -> Motion:
    motion, mode = _explicit_motion(call), _auto_pad(call)
    if mode == "NOTSET":
        return motion
    widths = []
    spans = motion.windows(window).spans
    for size, span, step in zip(call[0].shape[2:], spans, motion.steps, strict=True):
        total = sym.maximum((sym.ceil_divide(size, step) - 1) * step + span - size, 0)
        widths.append((0, 0) if mode == "VALID" else _halves(total, mode == "SAME_LOWER"))
    return replace(motion, widths=tuple(widths))


def window_and_groups(call: OperatorCall) -> tuple[Shape, int]:
    ranks_fit, groups = call[1].rank == call[0].rank > 2, call.attribute("group", 1)
    call.graph.require(int(ranks_fit), "expected equal ranks of 3 or more")
    call.graph.require(int(groups > 0), "expected a positive group, got {}", groups)
    return call[1].shape[2:], groups


@converts("Conv")
def _convolve(call: OperatorCall) -> Value:
    window, groups = window_and_groups(call)
    motion = motion_of(call, window)
    return spatial.convolve(call.graph, call[0], call[1], call.optional(2), motion, groups)


@converts("ConvTranspose")
def _convolve_transposed(call: OperatorCall) -> Value:
    (window, groups), motion, mode = (
        window_and_groups(call),
        _explicit_motion(call),
        _auto_pad(call),
    )
    spans, extras = motion.windows(window).spans, _per_axis(call, "output_padding", 0)
    # Some exporters write the batch and the channels into it too.
    wanted = call.attribute("output_shape", [])[-len(window) :]
    widths = []
    for axis, (length, step) in enumerate(zip(call[0].shape[2:], motion.steps, strict=True)):
        before, after = (0, 0) if mode == "VALID" else motion.widths[axis]
        if wanted or mode.startswith("SAME"):
            whole = (length - 1) * step + spans[axis] + extras[axis]
            excess = whole - (wanted[axis] if wanted else length * step)
            before, _ = _halves(sym.maximum(excess, 0), mode != "SAME_UPPER")
            after = excess - before
        widths.append((before, after - extras[axis]))
    motion = replace(motion, widths=tuple(widths))
    bias = call.optional(2)
    return spatial.convolve_transposed(call.graph, call[0], call[1], bias, motion, groups)


def pool_op(call: OperatorCall, function: str) -> Pooling:
    """Returns the node's pooling op.

    With `ceil_mode`, the padding grows to hold a last window that starts before it.
    """
    require_kernel(call.graph.require, function, call[0].dtype)
    call.attribute("kernel_shape")
    window = _per_axis(call, "kernel_shape", 1)
    motion = motion_of(call, window)
    if not call.attribute("ceil_mode", 0) or _auto_pad(call) != "NOTSET":
        return Pooling(function, window, motion)
    widths = []
    for size, span, step, (before, after) in zip(
        call[0].shape[2:], motion.windows(window).spans, motion.steps, motion.widths, strict=True
    ):
        steps = sym.ceil_divide(before + size + after - span, step)
        steps = sym.minimum(steps, (before + size - 1) // step)
        widths.append((before, sym.maximum(steps * step + span - before - size, 0)))
    return Pooling(function, window, replace(motion, widths=tuple(widths)))


@converts("MaxPool")
def _max_pool(call: OperatorCall) -> list[Value]:
    graph, x, op = call.graph, call[0], pool_op(call, "maximum")
    maxima = spatial.pool(graph, op, x)
    if not any(call.node.outputs[1:]):
        return [maxima]
    indices = spatial.positions_of_maxima(graph, op, x, maxima)
    if call.attribute("storage_order", 0):
        order = ops.Transpose((0, 1, *reversed(range(2, x.rank))))
        by_columns = build.reshape(graph, build.positions(graph, x.size), order.permute(x.shape))
        table = build.reshape(graph, graph.add(order, by_columns), [x.size])
        indices = build.take(graph, table, indices, 0)
    return [maxima, indices]


@converts("AveragePool")
def _average_pool(call: OperatorCall) -> Value:
    graph, x, op = call.graph, call[0], pool_op(call, "add")
    sums, counted, uncounted = spatial.pool(graph, op, x), x.shape[2:], op.motion.widths
    if call.attribute("count_include_pad", 0):
        # PyTorch and ONNX Runtime do not count what `ceil_mode` adds to the padding. ONNX's own
        # cases do, for dilated windows, which PyTorch lacks.
        declared = op.motion if max(op.motion.dilations) > 1 else motion_of(call, op.sizes)
        pairs = list(zip(op.motion.widths, declared.widths, strict=True))
        counted = tuple(map(sym.minimum, op.motion.padded(counted), declared.padded(counted)))
        uncounted = tuple((0, sym.maximum(used[1] - given[1], 0)) for used, given in pairs)
    counts: Value | int = math.prod(op.sizes)
    if any(pair != (0, 0) for pair in uncounted):
        ones = build.expand(graph, constant(1, x.dtype), (1, 1, *counted))
        counts = spatial.pool(graph, replace(op, motion=replace(op.motion, widths=uncounted)), ones)
        counts = build.reshape(graph, counts, (1, 1, *sums.shape[2:]))
    return call.apply("divide", sums, counts)


@converts("LpPool", "GlobalLpPool")
def _norm_pool(call: OperatorCall) -> Value:
    graph, x, order = call.graph, call[0], call.attribute("p", 2)
    powers = call.apply("power", call.apply("absolute", x), order)
    if call.node.operator == "LpPool":
        sums = spatial.pool(graph, pool_op(call, "add"), powers)
    else:
        sums = build.reduce(graph, "add", powers, range(2, x.rank))
    return call.apply("sqrt", sums) if order == 2 else call.apply("power", sums, 1 / order)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: OperatorCall) -> Value:
    function = "maximum" if call.node.operator == "GlobalMaxPool" else "mean"
    return build.reduce(call.graph, function, call[0], range(2, call[0].rank))


@converts("MaxUnpool")
def _unpool(call: OperatorCall) -> Value:
    graph, x, indices, motion = call.graph, call[0], call[1], _explicit_motion(call)
    if call.optional(2) is None:
        sizes = zip(x.shape[2:], call.attribute("kernel_shape"), motion.steps, strict=True)
        whole = ((length - 1) * step + size for length, size, step in sizes)
        space = (size - sum(pair) for size, pair in zip(whole, motion.widths, strict=True))
        shape = [*x.shape[:2], *space]
    else:
        shape = call.sizes("output_shape", 2)
    zeros = build.expand(graph, constant(0, x.dtype), shape)
    flat = (build.reshape(graph, value, [x.size]) for value in (indices, x))
    result = graph.add(ops.Scatter(0), build.reshape(graph, zeros, [zeros.size]), *flat)
    return build.reshape(graph, result, shape)
