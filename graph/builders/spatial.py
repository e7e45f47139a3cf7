"""Convolution and pooling of [N, C, *space], in terms of the ops that work channels last.

Each stores its image as NHWC and loads its result from that. Between layers the two cancel.
"""

from __future__ import annotations

import math

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..ir import Graph, Value, constant
from ..ops.sliding import Convolution, Interleave, Motion, Pooling
from ..symbolic import Shape
from . import build
from .formats import NHWC

# Filters that a step or a dilation spreads more than this are made by each run, under its limit.
_MOST_SPREAD = 64


def convolve(
    graph: Graph, x: Value, weights: Value, bias: Value | None, motion: Motion, groups: int
) -> Value:
    """`weights` are [F, C / groups, *window]."""
    graph.require(int(x.dtype == weights.dtype), "dtypes differ")
    if x.dtype not in (np.float32, np.float64, np.int32):
        return convolve_by_product(graph, x, weights, bias, motion, groups)
    if bias is None:
        bias = build.expand(graph, constant(0, x.dtype), weights.shape[:1])
    operands = NHWC.store(graph, x), NHWC.store(graph, weights), bias
    return loaded(graph, graph.add(Convolution(motion, groups), *operands))


def convolve_by_product(
    graph: Graph, x: Value, weights: Value, bias: Value | None, motion: Motion, groups: int
) -> Value:
    """For the dtypes and devices that have no convolution kernel."""
    return build.convolve(graph, x, weights, bias, groups=groups, **vars(motion))


def convolve_transposed(
    graph: Graph,
    x: Value,
    weights: Value,
    bias: Value | None,
    motion: Motion,
    groups: int,
) -> Value:
    """`weights` are [C, F / groups, *window]. The motion's widths are cut off the result.

    A result's pixel takes the taps whose position matches its own, modulo the step. So this is a
    convolution with a set of filters for each such phase, whose results are then interleaved.
    """
    channels, share, *window = weights.shape
    message = "expected {} channels, got {}"
    graph.require(sym.equal(x.shape[1], channels), message, channels, x.shape[1])
    graph.require(sym.equal(channels % groups, 0), "{} groups do not divide the channels", groups)
    steps, rank, spans = motion.steps, len(window), motion.windows(tuple(window)).spans
    taps = tuple(map(sym.ceil_divide, spans, steps))
    widths, starts, space = [], [], []
    for length, span, count, step, (before, after) in zip(
        x.shape[2:], spans, taps, steps, motion.widths, strict=True
    ):
        size = (length - 1) * step + span - before - after
        first = sym.minimum(before // step, count - 1)
        last = sym.maximum(sym.ceil_divide(before + size, step), length)
        widths.append((count - 1 - first, last - length))
        starts.append(before - first * step)
        space.append(size)

    filters = _phase_filters(graph, weights, motion, taps, groups)
    if bias is not None:
        spaced = build.reshape(graph, bias, (groups, 1, share))
        repeated = build.expand(graph, spaced, (groups, math.prod(steps), share))
        bias = build.reshape(graph, repeated, filters.shape[:1])
    dense = Motion((1,) * rank, (1,) * rank, tuple(widths))
    phases = NHWC.store(graph, convolve(graph, x, filters, bias, dense, groups))
    return loaded(graph, graph.add(Interleave(groups, steps, (*starts,), (*space,)), phases))


def _phase_filters(graph: Graph, weights: Value, motion: Motion, taps: Shape, groups: int) -> Value:
    """As [groups * phases * F / groups, C / groups, *taps]."""
    channels, share, *window = weights.shape
    rank, pairs = len(window), list(zip(taps, motion.steps, strict=True))
    shape = (channels, share, *(count * step for count, step in pairs))
    if shape != weights.shape:
        weights = _among_zeros(graph, weights, shape, (1, 1, *motion.dilations))
    split = (groups, channels // groups, share, *(size for pair in pairs for size in pair))
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    backwards = {axis: (split[axis] - 1, -1, split[axis]) for axis in tap_axes}
    flipped = graph.add(build.region(split, backwards), build.reshape(graph, weights, split))
    ordered = build.transpose(graph, flipped, (0, *phase_axes, 2, 1, *tap_axes))
    count = groups * math.prod(motion.steps) * share
    return build.reshape(graph, ordered, (count, channels // groups, *taps))


def _among_zeros(graph: Graph, x: Value, shape: Shape, steps: tuple[int, ...]) -> Value:
    """Zeros of `shape`, with the elements of `x` at every so many `steps`."""
    sizes = tuple(map(graph.shapes.example, shape))
    if x.data is None or math.prod(sizes) > _MOST_SPREAD * x.data.size:
        zeros = build.expand(graph, constant(0, x.dtype), shape)
        return graph.add(ops.Update(ops.Slice((0,) * x.rank, steps, x.shape)), zeros, x)
    # Constant folding leaves results that outgrow their operands, but weights must be packed once.
    data = np.zeros(sizes, x.dtype)
    data[*(slice(0, size * step, step) for size, step in zip(x.shape, steps, strict=True))] = x.data
    return constant(data)


def pool(graph: Graph, op: Pooling, x: Value) -> Value:
    image = NHWC.store(graph, x)
    has_kernel = x.dtype in (np.float32, np.float64) and len(op.sizes) <= Pooling.MOST_AXES
    return loaded(
        graph, graph.add(op, image) if has_kernel else pool_by_reduction(graph, op, image)
    )


def pool_by_reduction(graph: Graph, op: Pooling, image: Value) -> Value:
    """The op, for the dtypes, ranks and devices that have no pooling kernel."""
    lowest = -math.inf if image.dtype.kind == "f" else np.iinfo(image.dtype).min
    windows = _windows(graph, op, image, 0 if op.function == "add" else lowest)
    return build.reduce(graph, op.function, windows, _window_axes(op), keep=False)


def positions_of_maxima(graph: Graph, op: Pooling, x: Value, maxima: Value) -> Value:
    """The first position in each window that has its maximum, as an index into all of `x`."""
    positions = build.reshape(graph, build.positions(graph, x.size), x.shape)
    candidates = _windows(graph, op, NHWC.store(graph, positions), sym.INT_MAX)
    windows, axes = _windows(graph, op, NHWC.store(graph, x), 0), _window_axes(op)
    peaks = NHWC.store(graph, maxima)
    peaks = build.reshape(graph, peaks, build.with_axes(graph, peaks.shape, axes))
    is_peak = build.apply(graph, "equal", windows, peaks)
    hits = build.apply(graph, "logical_or", is_peak, build.apply(graph, "isnan", windows))
    found = build.apply(graph, "where", hits, candidates, sym.INT_MAX)
    return loaded(graph, build.reduce(graph, "minimum", found, axes, keep=False))


def loaded(graph: Graph, stored: Value) -> Value:
    return NHWC.load(graph, stored, NHWC.logical_shape(stored.shape, stored.shape))


def _windows(graph: Graph, op: Pooling, image: Value, fill: float) -> Value:
    widths = [(0, 0), *op.motion.widths, (0, 0)]
    padded = build.pad(graph, image, widths, constant(fill, image.dtype))
    return graph.add(op.motion.windows(op.sizes), padded)


def _window_axes(op: Pooling) -> range:
    return range(len(op.sizes) + 1, 2 * len(op.sizes) + 1)
