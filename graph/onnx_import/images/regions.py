"""ONNX's RoiAlign, as a loop over the regions. Each is sampled as densely as its own size asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders import control
from ...builders.terms import Term
from ...contents import integers
from ...ir import Value
from ...symbolic import Int
from ..operators.checks import within
from ..operators.conversion import OperatorCall, converts


class _Taps(NamedTuple):
    """The pixels on either side of each sample along one axis, as [bins, 2 * samples]."""

    indices: Term
    weights: Term


@converts("RoiAlign")
def _align(call: OperatorCall) -> Term:
    graph, x, boxes, numbers = call.graph, call.term(0), call.term(1), call.term(2)
    are_ranks = (x.rank, boxes.rank, numbers.rank) == (4, 2, 1)
    graph.require(int(are_ranks), "expected inputs of 4, 2 and 1 axes")
    (batch, channels, height, width), count = x.shape, boxes.shape[0]
    fits = sym.every(sym.equal(boxes.shape[1], 4), sym.equal(numbers.shape[0], count))
    graph.require(fits, "expected 4 coordinates and a batch index for each region")
    bins = [call.attribute(f"output_{side}", 1) for side in ("height", "width")]
    graph.require(int(min(bins) > 0), "expected a positive output size")
    images = within(numbers, batch)
    pixels = x.move_axis(1, 3).then(ops.Copy()).reshape(batch * height * width, channels)
    boxes = boxes.reshape(count, 4) * call.attribute("spatial_scale", 1.0)

    def trip(state: Sequence[Value]) -> tuple[Value, list[Value]]:
        index, done = map(x.like, state)
        left, top, right, bottom = (boxes.take(index, 0).entry(0, corner) for corner in range(4))
        rows, columns = (
            _taps(call, top, bottom, bins[0], height),
            _taps(call, left, right, bins[1], width),
        )
        first_row = images.take(index, 0) * height
        pooled = _pooled(
            call, pixels, rows._replace(indices=(rows.indices + first_row) * width), columns
        )
        return control.TRUE, [(index + 1).value, done.then(ops.Scatter(0), index, pooled).value]

    trips, first = (Term.number(graph, number, np.int64).value for number in (count, 0))
    blank = x.like(0).expand(count, *bins, channels)
    _, result = control.loop(graph, trips, control.TRUE, [first, blank.value], trip)
    return x.like(result).move_axis(3, 1)


def _taps(call: OperatorCall, start: Term, end: Term, bins: int, size: Int) -> _Taps:
    graph, modes = call.graph, ("half_pixel", "output_half_pixel")
    if call.opset >= 16 and call.choice("coordinate_transformation_mode", *modes) == "half_pixel":
        start, end = start - 0.5, end - 0.5
        step = (end - start) / bins
    else:
        step = (end - start).apply("maximum", 1) / bins
    wanted = call.attribute("sampling_ratio", 0)
    graph.require(int(wanted >= 0), "expected a sampling_ratio of at least 0")
    wanted = wanted or integers(graph, step.apply("ceil").cast(np.int64).value, "the samples")[0]
    samples = sym.clamp(wanted, 1, sym.SIZE_LIMIT)
    bin_, sample = (
        Term.positions(graph, n, a, 2).cast(step.dtype) for a, n in enumerate((bins, samples))
    )
    position = start + bin_ * step + (sample + 0.5) * step / samples
    counts = (position >= -1) & (position <= size) & (Term.number(graph, wanted, np.int64) > 0)
    inside = counts.choose(position, 0).clip(0, size - 1)
    below = inside.apply("floor")
    indices = below.join(1, below + 1).cast(np.int64).clip(0, size - 1)
    near, far = (counts.choose(weight, 0) for weight in (1 - (inside - below), inside - below))
    return _Taps(indices, near.join(1, far))


def _pooled(call: OperatorCall, pixels: Term, rows: _Taps, columns: _Taps) -> Term:
    """Pools one region to [bins, bins, channels].

    As in ONNX's test cases, "max" is of the weighted pixels.
    """
    (down, tall), (across, wide) = rows.indices.shape, columns.indices.shape
    row_indices, row_weights = (x.reshape(down, 1, tall, 1) for x in rows)
    column_indices, column_weights = (x.reshape(1, across, 1, wide) for x in columns)
    weights = (row_weights * column_weights).reshape(down, across, tall * wide, 1)
    offsets = (row_indices + column_indices).reshape(down, across, tall * wide)
    terms = pixels.take(offsets, 0) * weights
    if call.choice("mode", "avg", "max") == "max":
        return terms.reduce("maximum", [2], keep=False)
    return terms.reduce("add", [2], keep=False) / (tall * wide // 4)
