"""ONNX's operators that read or write images at computed positions."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...layout import Layout
from ...symbolic import Int, Shape
from ..operators.checks import shaped_input
from ..operators.conversion import OperatorCall, converts
from .sliding import motion_of, window_and_groups

# The slope of the cubic kernel at a distance of 1.
_CUBIC_SLOPE = -0.75
# From so many channels, an image is sampled channels last, so that one index serves a vector.
_LEAST_CHANNELS_LAST = 8


def _nearest(x: Term) -> list[tuple[Term, Term]]:
    return [(x.apply("rint"), x.like(1))]


def _linear(x: Term) -> list[tuple[Term, Term]]:
    below = x.apply("floor")
    return [(below, 1 - (x - below)), (below + 1, x - below)]


def _cubic(x: Term) -> list[tuple[Term, Term]]:
    def weight(d: Term, is_near: bool) -> Term:
        if is_near:
            return (d * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * d * d + 1
        return (((d - 5) * d + 8) * d - 4) * _CUBIC_SLOPE

    below = x.apply("floor")
    return [(below + k, weight(abs(x - below - k), k in (0, 1))) for k in range(-1, 3)]


#: The pixels along one axis that a position draws on, with their weights.
_TAPS: dict[str, Callable[[Term], list[tuple[Term, Term]]]] = {
    **dict.fromkeys(("linear", "bilinear"), _linear),
    **dict.fromkeys(("cubic", "bicubic"), _cubic),
    "nearest": _nearest,
}


@converts("GridSample")
def _grid_sample(call: OperatorCall) -> Term:
    graph, x, grid = call.graph, call.term(0), call.term(1)
    (batch, channels, *space), positions = x.shape, grid.shape[1:-1]
    fits = sym.every(int(grid.rank == x.rank), sym.equal(grid.shape[-1], len(space)))
    graph.require(fits, "expected a grid with a coordinate for each of the image's axes")
    grid = grid.reshape(batch, sym.product(positions), len(space))
    # A coordinate is given for the last axis first.
    axes = [_axis_taps(call, grid.entry(2, -1 - a), size) for a, size in enumerate(space)]
    pixels = x.reshape(batch, channels, sym.product(space))
    pixels = pixels.cast(x.dtype if x.dtype.kind == "f" else np.float64)
    images, count = Term.positions(graph, batch, 0, 2), batch * sym.product(space)
    if graph.shapes.example(channels) < _LEAST_CHANNELS_LAST:
        planes = pixels.transpose(1, 0, 2).reshape(channels, count)
        result = _sampled(planes, 1, images, tuple(space), axes).transpose(1, 0, 2)
        return result.cast(x.dtype).reshape(batch, channels, *positions)
    rows = pixels.transpose(0, 2, 1).reshape(count, channels)
    result = _sampled(rows, 0, images, tuple(space), axes).cast(x.dtype)
    return result.reshape(batch, *positions, channels).move_axis(-1, 1)


def _sampled(
    pixels: Term, axis: int, image: Term, space: Shape, taps: Sequence[list[tuple[Term, Term]]]
) -> Term:
    """Returns the weighted sum of the pixels of `image` that each spatial axis's `taps` pick.

    All images lie flat along `axis` of a matrix, whose other axis has the channels.
    """
    first, terms = image * sym.product(space), []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        offset = sum(map(operator.mul, indices, Layout.dense(space).strides), first)
        weight = functools.reduce(operator.mul, weights).cast(pixels.dtype)
        weight = weight.reshape(*weight.shape, 1) if axis == 0 else weight
        terms.append(weight.apply("equal", 0).choose(0, pixels.take(offset, axis) * weight))
    return functools.reduce(operator.add, terms)


def _axis_taps(call: OperatorCall, coordinate: Term, size: Int) -> list[tuple[Term, Term]]:
    """Returns indices inside the image, and their weights, for coordinates from -1 to 1."""
    taps = _TAPS[call.choice("mode", *_TAPS)]
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    margin = 0 if call.attribute("align_corners", 0) else 0.5
    span = coordinate.like(size - 1) + 2 * margin

    def inside(x: Term) -> Term:
        if padding == "reflection":
            x = span - abs((x + margin) % (2 * span.apply("maximum", 1)) - span) - margin
        return x.clip(0, size - 1)

    position, result = (coordinate + 1) * span / 2 - margin, []
    for pixel, weight in taps(
        position if padding == "zeros" or taps is _cubic else inside(position)
    ):
        if padding == "zeros":
            weight = ((pixel >= 0) & (pixel < size)).choose(weight, 0)
        # Clipping again keeps a NaN from becoming a wild index.
        result.append((inside(pixel).cast(np.int64).clip(0, size - 1), weight))
    return result


@converts("DeformConv")
def _deformed_convolution(call: OperatorCall) -> Term:
    """Converts DeformConv: samples each element of each window, then multiplies by the filters."""
    graph, weights, (window, groups) = call.graph, call.term(1), window_and_groups(call)
    (filters, depth), (batch, channels) = weights.shape[:2], call[0].shape[:2]
    fits = sym.every(sym.equal(channels, depth * groups), sym.equal(filters % groups, 0))
    graph.require(fits, "the channels and the filters do not make {} groups", groups)
    positions, patches = _deformed_windows(call, window)
    rows, taps = batch * sym.product(positions), sym.product(window)
    patches = patches.reshape(rows, taps, groups, depth).transpose(2, 0, 1, 3)
    matrices = weights.reshape(groups, filters // groups, depth, taps).transpose(0, 3, 2, 1)
    product = patches.reshape(groups, rows, taps * depth) @ matrices.reshape(
        groups, taps * depth, filters // groups
    )
    result = product.transpose(1, 0, 2).reshape(batch, *positions, filters)
    if bias := call.optional_term(3):
        result = result + bias.reshape(filters)
    return result.move_axis(-1, 1)


def _deformed_windows(call: OperatorCall, window: Shape) -> tuple[Shape, Term]:
    """Returns the result's spatial sizes, and the sampled windows.

    Those are [batch, *sizes, *window, offset groups, their channels].
    """
    graph, x, motion = call.graph, call.term(0), motion_of(call, window)
    (batch, channels, *space), groups, rank = (
        x.shape,
        call.attribute("offset_group", 1),
        len(window),
    )
    divides = groups > 0 and sym.equal(channels % groups, 0)
    graph.require(divides, "{} offset groups do not divide the channels", groups)
    positions = motion.positions(graph.require, x.move_axis(1, -1).shape, window)[1:]
    whole = 2 * rank + 2

    def per_tap(position: int, count: int) -> Term:
        """Returns an input with `count` numbers per window element, with those numbers first."""
        numbers = groups * sym.product(window) * count
        given = shaped_input(call, position, batch, numbers, *positions)
        split = given.reshape(batch, groups, *window, count, *positions)
        return split.transpose(rank + 2, 0, *range(rank + 3, whole + 1), *range(2, rank + 2), 1)

    offsets, taps = per_tap(2, rank), []
    for axis, size in enumerate(space):
        start = Term.positions(graph, positions[axis], 1 + axis, whole) * motion.steps[axis]
        within = (
            Term.positions(graph, window[axis], 1 + rank + axis, whole) * motion.dilations[axis]
        )
        place = (start + within - motion.widths[axis][0]).cast(x.dtype) + offsets.entry(0, axis)
        taps.append([_zero_outside(*tap, size) for tap in _linear(place)])
    planes = x.reshape(batch * groups, channels // groups, sym.product(space)).transpose(0, 2, 1)
    pixels = planes.then(ops.Copy()).reshape(
        batch * groups * sym.product(space), channels // groups
    )
    images = Term.positions(graph, batch * groups).reshape(batch, *[1] * 2 * rank, groups)
    patches = _sampled(pixels, 0, images, tuple(space), taps)
    return positions, patches * per_tap(4, 1).move_axis(0, -1) if call.optional(4) else patches


def _zero_outside(pixel: Term, weight: Term, size: Int) -> tuple[Term, Term]:
    is_inside = (pixel >= 0) & (pixel < size)
    return is_inside.choose(pixel, 0).cast(np.int64), is_inside.choose(weight, 0)


@converts("Col2Im")
def _fold_columns(call: OperatorCall) -> Term:
    graph, x = call.graph, call.term(0)
    image, block = call.sizes("image_shape", 1), call.sizes("block_shape", 2)
    rank = len(image)
    steps, dilations = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * rank)
    padded = tuple(size + pads[a] + pads[rank + a] for a, size in enumerate(image))
    offsets = Term.number(graph, 0, np.int64)
    for axis, stride in enumerate(Layout.dense(padded).strides):
        room = padded[axis] - (block[axis] - 1) * dilations[axis] - 1
        graph.require(sym.at_most(0, room), "a block does not fit in the image")
        within = Term.positions(graph, block[axis], axis, 2 * rank) * dilations[axis]
        start = Term.positions(graph, room // steps[axis] + 1, rank + axis, 2 * rank) * steps[axis]
        offsets = offsets + (within + start) * stride
    planes = x.shape[0], x.shape[1] // sym.product(block)
    blank = x.like(0).expand(*planes, sym.product(padded))
    result = blank.then(ops.Scatter(2, "add"), offsets, x.reshape(*planes, *offsets.shape))
    result = result.reshape(*planes, *padded)
    for axis, size in enumerate(image):
        result = result.narrow(axis + 2, pads[axis], size)
    return result
