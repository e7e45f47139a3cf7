"""Convolution and pooling of [N, C, *space], in terms of the ops that work channels last.

Each stores its image as NHWC and loads its result from that. Between layers the two cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..ir import Graph, Value, constant
from ..ops.sliding import Convolution, Interleave, Motion, Pooling
from ..symbolic import Int
from . import build
from .formats import NHWC


def convolve(
    graph: Graph, x: Value, weights: Value, bias: Value | None, motion: Motion, groups: int
) -> Value:
    """Convolves [N, C, *space] with `weights` of [F, C / groups, *window]."""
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
    """Convolves by a matrix product, for the dtypes and devices without a convolution kernel."""
    return build.convolve(graph, x, weights, bias, groups=groups, **vars(motion))


def convolve_transposed(
    graph: Graph,
    x: Value,
    weights: Value,
    bias: Value | None,
    motion: Motion,
    groups: int,
) -> Value:
    """Adds a transposed convolution with `weights` of [C, F / groups, *window].

    The motion's widths are cut off the result.

    A result's pixel takes the taps whose position matches its own, modulo the step. So this is a
    convolution with a set of filters for each such phase, whose results are then interleaved.
    Phases with different taps are convolved apart, since filling up with zeros would spread a NaN.
    """
    channels, share, *sizes = weights.shape
    message = "expected {} channels, got {}"
    graph.require(sym.equal(x.shape[1], channels), message, channels, x.shape[1])
    graph.require(sym.equal(channels % groups, 0), "{} groups do not divide the channels", groups)
    window = list(map(graph.shapes.guard, sizes))
    graph.require(int(min(window) > 0), "expected a window of at least 1, got {}", min(window))
    steps, spans = motion.steps, motion.windows(tuple(window)).spans
    phases = list(map(_phases, window, steps, motion.dilations))
    ranges, starts, space = [], [], []
    for length, span, runs, step, (before, after) in zip(
        x.shape[2:], spans, phases, steps, motion.widths, strict=True
    ):
        size = (length - 1) * step + span - before - after
        # The pixels that each phase gives. No convolution's padding may be negative.
        first = sym.minimum(before // step, min(run.shifts[-1] for run in runs if run.shifts))
        reach = max(run.shifts[0] for run in runs if run.shifts)
        ranges.append((first, sym.maximum(sym.ceil_divide(before + size, step), length + reach)))
        starts.append(before - first * step)
        space.append(size)

    def joined(*chosen: _Phases) -> Value:
        if len(chosen) == len(phases):
            return _convolve_phases(graph, x, weights, bias, groups, chosen, ranges)
        parts = [joined(*chosen, run) for run in phases[len(chosen)]]
        axis = len(phases) + 2 + len(chosen)
        return graph.add(ops.Concat(axis), *parts) if len(parts) > 1 else parts[0]

    boxes = joined()
    pixels = (*boxes.shape[: len(phases) + 1], groups * math.prod(steps) * share)
    interleave = Interleave(groups, steps, (*starts,), (*space,))
    return loaded(graph, graph.add(interleave, build.reshape(graph, boxes, pixels)))


class _Phases(NamedTuple):
    """Neighbouring phases on one axis of a transposed convolution, which read the same pixels."""

    number: int
    #: How many pixels before its own each tap of a phase reads, rising. Some phases have no tap.
    shifts: tuple[int, ...] = ()
    #: For each phase, the positions of those taps in the window.
    taps: tuple[tuple[int, ...], ...] = ()


def _phases(size: int, step: int, dilation: int) -> list[_Phases]:
    """Returns all `step` phases of one axis in order, for a window of `size`."""
    period = step // math.gcd(step, dilation)
    runs: list[_Phases] = []
    done = 0
    for phase, first in sorted((tap * dilation % step, tap) for tap in range(min(size, period))):
        taps = tuple(range(first, size, period))
        shifts = tuple(tap * dilation // step for tap in taps)
        if phase > done:
            runs.append(_Phases(phase - done))
        earlier = runs.pop().taps if runs and runs[-1].shifts == shifts else ()
        runs.append(_Phases(len(earlier) + 1, shifts, (*earlier, taps)))
        done = phase + 1
    return [*runs, _Phases(step - done)] if done < step else runs


def _convolve_phases(
    graph: Graph,
    x: Value,
    weights: Value,
    bias: Value | None,
    groups: int,
    runs: Sequence[_Phases],
    ranges: Sequence[tuple[Int, Int]],
) -> Value:
    """Returns some phases' pixels in `ranges`, as [N, *pixels, groups, *phases, F / groups]."""
    (channels, share, *_), rank = weights.shape, len(runs)
    box = (groups, *(run.number for run in runs), share)
    shape = (x.shape[0], *(last - first for first, last in ranges), *box)
    if bias is not None:
        bias = build.reshape(graph, bias, (groups, *[1] * rank, share))
    if not all(run.shifts for run in runs):
        return build.expand(graph, constant(0, x.dtype) if bias is None else bias, shape)

    filters = build.reshape(graph, weights, (groups, channels // groups, *weights.shape[1:]))
    for axis in reversed(range(rank)):
        # A convolution's first tap reads the earliest pixel.
        backwards = constant([taps[::-1] for taps in runs[axis].taps], np.int64)
        filters = build.take(graph, filters, backwards, 3 + axis)
    phase_axes, tap_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    filters = build.transpose(graph, filters, (0, *phase_axes, 2, 1, *tap_axes))
    filters = build.reshape(graph, filters, (sym.product(box), *filters.shape[rank + 2 :]))
    if bias is not None:
        bias = build.reshape(graph, build.expand(graph, bias, box), filters.shape[:1])
    dilations = tuple(run.shifts[1] - run.shifts[0] if run.shifts[1:] else 1 for run in runs)
    widths = tuple(
        (run.shifts[-1] - first, last - length - run.shifts[0])
        for run, (first, last), length in zip(runs, ranges, x.shape[2:], strict=True)
    )
    result = convolve(graph, x, filters, bias, Motion((1,) * rank, dilations, widths), groups)
    return build.reshape(graph, NHWC.store(graph, result), shape)


def pool(graph: Graph, op: Pooling, x: Value) -> Value:
    image = NHWC.store(graph, x)
    has_kernel = x.dtype in (np.float32, np.float64) and len(op.sizes) <= Pooling.MOST_AXES
    return loaded(
        graph, graph.add(op, image) if has_kernel else pool_by_reduction(graph, op, image)
    )


def pool_by_reduction(graph: Graph, op: Pooling, image: Value) -> Value:
    """Pools by reducing windows, for the dtypes, ranks and devices without a pooling kernel."""
    lowest = -math.inf if image.dtype.kind == "f" else np.iinfo(image.dtype).min
    windows = _windows(graph, op, image, 0 if op.function == "add" else lowest)
    return build.reduce(graph, op.function, windows, _window_axes(op), keep=False)


def positions_of_maxima(graph: Graph, op: Pooling, x: Value, maxima: Value) -> Value:
    """Returns the first position of each window's maximum, as a flat index into `x`."""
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
