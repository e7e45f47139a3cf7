"""ONNX's Resize and Upsample: one axis at a time, as gathers and weighted sums.

Coordinates are small float64 tensors. Arithmetic on single numbers folds into the shape program.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import build, spatial
from .. import symbolic as sym
from ..contents import numbers
from ..ir import Graph, Value, constant
from ..symbolic import Int, Number
from .conversion import Call, converts

_COORDINATE_MODES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
#: How far each filter reaches to either side, in pixels.
_RADII = {"linear": 1, "cubic": 2}


def _operator(function: str, reflected: bool = False) -> Any:
    return lambda self, other: (
        self.like(other).apply(function, self) if reflected else self.apply(function, other)
    )


@dataclass(frozen=True)
class _Real:
    """A float64 tensor with Python's operators, so that the formulas read as they are specified."""

    graph: Graph
    value: Value

    @staticmethod
    def of(graph: Graph, source: Value | Number) -> _Real:
        value = source if isinstance(source, Value) else build.scalars(graph, [source])
        return _Real(graph, build.cast(graph, value, np.float64))

    def like(self, other: _Real | Number) -> _Real:
        return other if isinstance(other, _Real) else _Real.of(self.graph, other)

    def apply(self, function: str, *others: _Real | Number) -> _Real:
        values = (self.like(other).value for other in others)
        return _Real(self.graph, build.apply(self.graph, function, self.value, *values))

    def choose(self, chosen: _Real | Number, other: _Real | Number) -> _Real:
        return self.apply("where", chosen, other)

    def cast(self, dtype: Any) -> Value:
        return build.cast(self.graph, self.value, dtype)

    def size(self) -> Int:
        """This single number, rounded down, for the shape program."""
        [size] = numbers(self.graph, self.apply("floor").cast(np.int64), "the result's size")
        return size

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)


@dataclass(frozen=True)
class _Axis:
    """The scale is `gain / loss`: two numbers, so that a coordinate that is whole comes out so."""

    number: int
    length: Int
    size: Int
    gain: _Real
    loss: _Real
    #: The region's ends, as fractions of the axis.
    region: tuple[_Real, _Real] | None = None


@converts("Resize", "Upsample")
def _resize(call: Call) -> Value:
    graph, x = call.graph, call[0]
    mode = "linear" if call.attribute("mode", "") == "bilinear" else None
    mode = mode or call.choice("mode", "nearest", *_RADII)
    if mode != "nearest":
        x = build.cast(graph, x, np.float64) if x.dtype.kind in "biu" else spatial.widened(graph, x)
    outside = []
    # From the back, where a gather's pieces are shortest, while the tensor has not yet grown.
    for axis in sorted(_axes(call), key=lambda axis: -axis.number):
        if _is_unchanged(graph, axis):
            continue
        fits = sym.either(sym.less(0, axis.length), sym.equal(axis.size, 0))
        graph.require(fits, "cannot resize empty axis {}", axis.number)
        place = _coordinates(call, axis)
        if mode == "nearest":
            x = _take(x, _nearest(call, axis, place), axis)
        else:
            x = _interpolate(call, x, axis, place, _RADII[mode])
        if axis.region:
            is_outside = (place < 0).apply("logical_or", place > axis.length - 1)
            outside.append(_along(graph, is_outside.value, axis, x.rank))
    for is_outside in outside:
        x = call.apply("where", is_outside, call.attribute("extrapolation_value", 0.0), x)
    if x.dtype != call[0].dtype and call[0].dtype.kind in "iu":
        limits = np.iinfo(call[0].dtype)
        x = call.apply(
            "minimum", call.apply("maximum", call.apply("rint", x), limits.min), limits.max
        )
    return build.cast(graph, x, call[0].dtype)


def _is_early(call: Call) -> bool:
    return call.node.operator == "Upsample" or call.opset < 11


def _axes(call: Call) -> list[_Axis]:
    graph, shape = call.graph, call[0].shape
    axes = graph.axes(call.attribute("axes", range(len(shape))), len(shape))
    lengths = [shape[axis] for axis in axes]
    scales = call.optional(1 if _is_early(call) else 2)
    factors = call.attribute("scales", []) if scales is None else numbers(graph, scales, "scales")
    sizes = call.sizes("sizes", 3, [])
    is_clear = sorted([len(factors), len(sizes)]) == [0, len(axes)]
    graph.require(int(is_clear), f"expected either {len(axes)} scales or {len(axes)} sizes")
    rows = _by_sizes(call, lengths, sizes) if sizes else _by_scales(graph, lengths, factors)
    for size, _, _ in rows:
        graph.require(sym.at_most(0, size), "expected a size of at least 0, got {}", size)
    regions = _regions(call, len(axes))
    return [
        _Axis(axis, length, *row, region)
        for axis, length, row, region in zip(axes, lengths, rows, regions, strict=True)
    ]


def _by_scales(
    graph: Graph, lengths: list[Int], scales: list[Any]
) -> list[tuple[Int, _Real, _Real]]:
    rows = []
    for length, scale in zip(lengths, scales, strict=True):
        gain = _Real.of(graph, scale)
        [is_positive] = numbers(graph, (gain > 0).value, "scales")
        graph.require(is_positive, "expected positive scales, got {}", scale)
        if isinstance(scale, float) and scale.is_integer():
            size = length * int(scale)
        else:  # In float32, as the scale is: 10 times 0.7 is then 7.
            size = _Real.of(graph, (gain * length).cast(np.float32)).size()
        rows.append((size, gain, gain.like(1)))
    return rows


def _by_sizes(call: Call, lengths: list[Int], sizes: list[Int]) -> list[tuple[Int, _Real, _Real]]:
    real = functools.partial(_Real.of, call.graph)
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


def _coordinate_mode(call: Call) -> str:
    if _is_early(call):
        return "asymmetric"
    return call.choice("coordinate_transformation_mode", *_COORDINATE_MODES)


def _regions(call: Call, count: int) -> list[tuple[_Real, _Real] | None]:
    if _coordinate_mode(call) != "tf_crop_and_resize":
        return [None] * count
    graph, ends = call.graph, call[1]
    graph.require(sym.equal(ends.size, 2 * count), "expected a roi of {} numbers", 2 * count)
    ends = build.reshape(graph, ends, [2 * count])
    reals = [_Real.of(graph, build.take(graph, ends, constant(i), 0)) for i in range(2 * count)]
    return list(zip(reals[:count], reals[count:], strict=True))


def _is_unchanged(graph: Graph, axis: _Axis) -> bool:
    if axis.region:
        return False
    gain, loss = (numbers(graph, real.value, "scales")[0] for real in (axis.gain, axis.loss))
    if gain == loss or axis.number > 1:
        return bool(gain == loss)
    # Whether the batch and the channels are resized says which axes the op has, so it may guard.
    [is_unit] = numbers(graph, axis.gain.apply("equal", axis.loss).value, "scales")
    return bool(graph.shapes.guard(is_unit))


def _coordinates(call: Call, axis: _Axis) -> _Real:
    """Where each pixel of the result lies in the source."""
    graph, mode = call.graph, _coordinate_mode(call)
    index, size = _Real.of(graph, build.positions(graph, axis.size)), _Real.of(graph, axis.size)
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
        return index * axis.loss / axis.gain
    centre = (index + 0.5) * axis.loss / axis.gain
    if mode == "tf_half_pixel_for_nn":
        return centre
    if mode == "half_pixel_symmetric":
        centre -= (size * axis.loss / axis.gain - axis.length) / 2
    return (size > 1).choose(centre - 0.5, 0) if mode == "pytorch_half_pixel" else centre - 0.5


def _nearest(call: Call, axis: _Axis, place: _Real) -> _Real:
    if _is_early(call):
        return (axis.gain < axis.loss).choose(place.apply("ceil"), place.apply("floor"))
    mode = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "round_prefer_floor":
        return (place - 0.5).apply("ceil")
    return (place + 0.5).apply("floor") if mode == "round_prefer_ceil" else place.apply(mode)


def _interpolate(call: Call, x: Value, axis: _Axis, place: _Real, radius: int) -> Value:
    graph, smooths = call.graph, call.attribute("antialias", 0)
    # Against aliasing, the filter is stretched as much as the image shrinks.
    stretch = place.like(1)
    if smooths:
        stretch = (axis.gain < axis.loss).choose(axis.loss / axis.gain, 1)
    reach = sym.minimum(axis.size, 1) * -(stretch * -radius).size() if smooths else radius
    offsets = _Real.of(graph, build.positions(graph, 2 * reach, 0, 2)) + (1 - reach)
    sources = place.apply("floor") + offsets
    weights = _filter(call, (sources - place).apply("absolute") / stretch, radius)
    if excludes := call.attribute("exclude_outside", 0):
        weights = (sources < 0).choose(0, (sources > axis.length - 1).choose(0, weights))
    if smooths or excludes:
        total = _Real(graph, build.reduce(graph, "add", weights.value, [0]))
        weights /= total.apply("equal", 0).choose(1, total)
    factors = weights.cast(x.dtype)
    if smooths:
        terms = call.apply(
            "multiply", _take(x, sources, axis), _along(graph, factors, axis, x.rank)
        )
        return build.reduce(graph, "add", terms, [axis.number], keep=False)

    def term(tap: int) -> Value:
        source, factor = (build.take(graph, v, constant(tap), 0) for v in (indices, factors))
        taken = build.take(graph, x, source, axis.number)
        return call.apply("multiply", taken, _along(graph, factor, axis, x.rank))

    indices = _indices(sources, axis)
    return functools.reduce(functools.partial(call.apply, "add"), map(term, range(2 * radius)))


def _filter(call: Call, distance: _Real, radius: int) -> _Real:
    if radius == 1:
        return (1 - distance).apply("maximum", 0)
    a, d = call.attribute("cubic_coeff_a", -0.75), distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return (d < 1).choose(near, (d < 2).choose(far, 0))


def _indices(places: _Real, axis: _Axis) -> Value:
    """The edge continues outside."""
    return places.apply("maximum", 0).apply("minimum", axis.length - 1).cast(np.int64)


def _take(x: Value, places: _Real, axis: _Axis) -> Value:
    return build.take(places.graph, x, _indices(places, axis), axis.number)


def _along(graph: Graph, value: Value, axis: _Axis, rank: int) -> Value:
    """`value`, shaped so that its last axis broadcasts along `axis`."""
    return build.reshape(graph, value, (*value.shape, *[1] * (rank - axis.number - 1)))
