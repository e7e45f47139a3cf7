"""ONNX's Resize and Upsample: one axis at a time, as gathers and weighted sums.

Coordinates are small float64 tensors. Arithmetic on single numbers folds into the shape program.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from ...contents import numbers
from ...ir import Graph
from ...shapes import integer_range
from ...symbolic import Int, Number
from ..operators.conversion import OperatorCall, converts

_COORDINATE_MODES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
#: How far each filter reaches to either side, in pixels.
_RADII = {"linear": 1, "cubic": 2}
# Up to here a float32 holds each whole number.
_FLOAT32_WHOLE = 2**24
# Far above the rounding errors of interpolating in float64, and too little to carry a whole int32.
_RELATIVE_SLACK = 2.0**-40


@dataclass(frozen=True)
class _Axis:
    """One axis to resize.

    Its scale is the ratio `gain / loss`, so that whole coordinates stay exact.
    """

    number: int
    length: Int
    size: Int
    gain: Term
    loss: Term
    #: The region's ends, as fractions of the axis.
    region: tuple[Term, Term] | None
    #: Whether the scale is a float32, such as 0.2, that only stands for what was meant.
    is_rounded: bool


@converts("Resize", "Upsample")
def _resize(call: OperatorCall) -> Term:
    graph, x = call.graph, call.term(0)
    mode = "linear" if call.attribute("mode", "") == "bilinear" else None
    mode = mode or call.choice("mode", "nearest", *_RADII)
    rounds = mode != "nearest" and x.dtype.kind in "iu"
    # ONNX leaves the rounding open. ONNX Runtime truncates a plain linear result, and rounds any
    # other after each axis, as Pillow does.
    truncates = mode == "linear" and not call.attribute("antialias", 0)
    x, outside = x.cast(np.float64) if rounds else x, []
    # From the back, where a gather's pieces are shortest, while the tensor has not yet grown.
    for axis in sorted(_axes(call), key=lambda axis: -axis.number):
        if _is_unchanged(graph, axis):
            continue
        fits = sym.either(sym.less(0, axis.length), sym.equal(axis.size, 0))
        graph.require(fits, "cannot resize empty axis {}", axis.number)
        position = _coordinates(call, axis)
        if mode == "nearest":
            x = x.take(_indices(_nearest(call, axis, position), axis), axis.number)
        else:
            x = _interpolate(call, x, axis, position, _RADII[mode])
            x = _whole(call, x, 0.5) if rounds and not truncates else x
        if axis.region:
            outside.append(
                _along((position < 0).apply("logical_or", position > axis.length - 1), axis, x)
            )
    for is_outside in outside:
        x = is_outside.choose(call.attribute("extrapolation_value", 0.0), x)
    return _whole(call, x, 0).cast(call[0].dtype) if rounds else x


def _whole(call: OperatorCall, x: Term, added: float) -> Term:
    """Truncates `x` after adding to its magnitude, and clips it to the input dtype's range."""
    size = (abs(x) * (1 + _RELATIVE_SLACK) + added).apply("floor")
    return size.apply("copysign", x).clip(*integer_range(call[0].dtype))


def _real(graph: Graph, number: Number) -> Term:
    return Term.number(graph, number, np.float64)


def _number(single: Term) -> Any:
    """Returns the one element of a term, as a number of the shape program."""
    [only] = numbers(single.graph, single.value, "the result's size")
    return only


def _is_early(call: OperatorCall) -> bool:
    return call.node.operator == "Upsample" or call.opset < 11


def _axes(call: OperatorCall) -> list[_Axis]:
    graph, shape = call.graph, call[0].shape
    axes = graph.axes(call.attribute("axes", range(len(shape))), len(shape))
    lengths = [shape[axis] for axis in axes]
    scales = call.optional(position := 1 if _is_early(call) else 2)
    factors = (
        call.attribute("scales", [])
        if scales is None
        else call.numbers(position, "scales", len(axes))
    )
    sizes = call.sizes("sizes", 3, [], len(axes))
    is_clear = sorted([len(factors), len(sizes)]) == [0, len(axes)]
    graph.require(int(is_clear), f"expected either {len(axes)} scales or {len(axes)} sizes")
    rows = _by_sizes(call, lengths, sizes) if sizes else _by_scales(graph, lengths, factors)
    for size, _, _ in rows:
        graph.require(sym.at_most(0, size), "expected a size of at least 0, got {}", size)
    regions = _regions(call, len(axes))
    return [
        _Axis(axis, length, *row, region, is_rounded=not sizes)
        for axis, length, row, region in zip(axes, lengths, rows, regions, strict=True)
    ]


def _by_scales(graph: Graph, lengths: list[Int], scales: list[Any]) -> list[tuple[Int, Term, Term]]:
    rows = []
    for length, scale in zip(lengths, scales, strict=True):
        gain = _real(graph, scale)
        graph.require(_number(gain > 0), "expected positive scales, got {}", scale)
        if isinstance(scale, float) and scale.is_integer():
            size = length * int(scale)
        else:  # In float32, as the scale is: 10 times 0.7 is then 7.
            size = _number((gain * length).cast(np.float32).cast(np.int64))
        rows.append((size, gain, gain.like(1)))
    return rows


def _by_sizes(
    call: OperatorCall, lengths: list[Int], sizes: list[Int]
) -> list[tuple[Int, Term, Term]]:
    real = functools.partial(_real, call.graph)
    pairs = list(zip(sizes, lengths, strict=True))
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [(size, real(size), real(length)) for size, length in pairs]
    gain, loss = pairs[0]
    for size, length in pairs[1:]:
        sides = size * loss, gain * length
        wins = sym.less(*(sides if policy == "not_larger" else sides[::-1]))
        gain, loss = sym.select(wins, size, gain), sym.select(wins, length, loss)
    return [((2 * gain * n + loss) // (2 * loss), real(gain), real(loss)) for n in lengths]


def _coordinate_mode(call: OperatorCall) -> str:
    if _is_early(call):
        return "asymmetric"
    return call.choice("coordinate_transformation_mode", *_COORDINATE_MODES)


def _regions(call: OperatorCall, count: int) -> list[tuple[Term, Term] | None]:
    if _coordinate_mode(call) != "tf_crop_and_resize":
        return [None] * count
    ends = call.term(1).cast(np.float64).reshape(2 * count)
    reals = [ends.entry(0, position) for position in range(2 * count)]
    return list(zip(reals[:count], reals[count:], strict=True))


def _is_unchanged(graph: Graph, axis: _Axis) -> bool:
    if axis.region:
        return False
    is_unit = _number(axis.gain) == _number(axis.loss)
    if is_unit or axis.number > 1:
        return bool(is_unit)
    # Whether the batch and the channels are resized says which axes the op has, so it may guard.
    return bool(graph.shapes.guard(_number(axis.gain.apply("equal", axis.loss))))


def _coordinates(call: OperatorCall, axis: _Axis) -> Term:
    """Returns where each pixel of the result lies in the source."""
    graph, mode = call.graph, _coordinate_mode(call)
    index, size = Term.positions(graph, axis.size).cast(np.float64), _real(graph, axis.size)
    last, intervals = axis.length - 1, sym.maximum(axis.size - 1, 1)
    if axis.region:
        start, end = axis.region
        offset = (size > 1).choose(
            index * (end - start) * last / intervals, (end - start) * last / 2
        )
        return offset + start * last
    if mode == "align_corners":
        return index * last / intervals
    if mode == "asymmetric":
        return _scaled_back(call, axis, index)
    centre = _scaled_back(call, axis, index + 0.5)
    if mode == "tf_half_pixel_for_nn":
        return centre
    if mode == "half_pixel_symmetric":
        centre -= (size * axis.loss / axis.gain - axis.length) / 2
    return (size > 1).choose(centre - 0.5, 0) if mode == "pytorch_half_pixel" else centre - 0.5


def _scaled_back(call: OperatorCall, axis: _Axis, place: Term) -> Term:
    """Divides coordinates by the scale.

    For nearest pixels the quotient is rounded as the scale was, so that 1 / 0.2 is exactly 5.
    """
    exact = place * axis.loss / axis.gain
    if not axis.is_rounded or call.attribute("mode", "nearest") != "nearest":
        return exact
    is_short = exact.apply("maximum", place) < _FLOAT32_WHOLE
    return is_short.choose(exact.cast(np.float32).cast(np.float64), exact)


def _nearest(call: OperatorCall, axis: _Axis, position: Term) -> Term:
    if _is_early(call):
        return (axis.gain < axis.loss).choose(position.apply("ceil"), position.apply("floor"))
    mode = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "round_prefer_floor":
        return (position - 0.5).apply("ceil")
    return (position + 0.5).apply("floor") if mode == "round_prefer_ceil" else position.apply(mode)


def _interpolate(call: OperatorCall, x: Term, axis: _Axis, position: Term, radius: int) -> Term:
    smooths, excludes = call.attribute("antialias", 0), call.attribute("exclude_outside", 0)
    stretch, reach = position.like(1), radius
    if smooths:  # The filter is stretched as much as the image shrinks.
        stretch = (axis.gain < axis.loss).choose(axis.loss / axis.gain, 1)
        reach = sym.minimum(axis.size, 1) * _number((stretch * radius).apply("ceil").cast(np.int64))
    offsets = Term.positions(call.graph, 2 * reach, 0, 2).cast(np.float64) + (1 - reach)
    sources = position.apply("floor") + offsets
    weights = _filter(call, abs(sources - position) / stretch, radius)
    if excludes:
        weights = (sources < 0).choose(0, (sources > axis.length - 1).choose(0, weights))
    if smooths or excludes:
        total = weights.reduce("add", [0])
        weights /= total.apply("equal", 0).choose(1, total)
    indices, weights = _indices(sources, axis), weights.cast(x.dtype)
    if smooths:
        terms = x.take(indices, axis.number) * _along(weights, axis, x)
        return terms.reduce("add", [axis.number], keep=False)
    taps = (
        x.take(indices.entry(0, tap), axis.number) * _along(weights.entry(0, tap), axis, x)
        for tap in range(2 * radius)
    )
    return functools.reduce(operator.add, taps)


def _filter(call: OperatorCall, distance: Term, radius: int) -> Term:
    if radius == 1:
        return (1 - distance).apply("maximum", 0)
    a, d = call.attribute("cubic_coeff_a", -0.75), distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return (d < 1).choose(near, (d < 2).choose(far, 0))


def _indices(positions: Term, axis: _Axis) -> Term:
    """Returns `positions` as indices, clamped to the image's edges."""
    return positions.clip(0, axis.length - 1).cast(np.int64)


def _along(term: Term, axis: _Axis, x: Term) -> Term:
    """Reshapes `term` so that its last axis broadcasts along `axis` of `x`."""
    return term.reshape(*term.shape, *[1] * (x.rank - axis.number - 1))
