"""ONNX's operators whose results have sizes that depend on the data."""

from __future__ import annotations

import numpy as np

from ... import ops
from ...builders import build, selection
from ...ir import Value, constant
from .conversion import OperatorCall, converts


def _along(call: OperatorCall) -> tuple[Value, int]:
    """Returns the first input and the attribute `axis`. Without that, the input is flattened."""
    if call.attribute("axis", None) is None:
        return build.reshape(call.graph, call[0], [call[0].size]), 0
    return call[0], call.axis()


@converts("NonZero")
def _nonzero(call: OperatorCall) -> Value:
    graph, x = call.graph, call[0]
    if not x.rank:
        return build.expand(
            graph, constant(0, np.int64), (0, selection.flat_nonzero(graph, x).size)
        )
    rows = [build.reshape(graph, index, (1, index.size)) for index in selection.nonzero(graph, x)]
    return rows[0] if x.rank == 1 else graph.add(ops.Concat(0), *rows)


@converts("Compress")
def _compress(call: OperatorCall) -> Value:
    x, axis = _along(call)
    return selection.compress(call.graph, x, call[1], axis)


@converts("Unique")
def _unique(call: OperatorCall) -> selection.Groups:
    return selection.unique(call.graph, *_along(call), bool(call.attribute("sorted", 1)))


@converts("TopK")
def _top_k(call: OperatorCall) -> list[Value]:
    graph, x, axis = call.graph, call[0], call.axis(-1)
    count = call.size(1, "k") if call.opset >= 10 else call.attribute("k")
    indices = selection.argsort(graph, x, axis, count, bool(call.attribute("largest", 1)))
    return [build.take_along_axis(graph, x, indices, axis, indices.shape), indices]


@converts("NonMaxSuppression")
def _suppress(call: OperatorCall) -> Value:
    most = call.size(2, "max_output_boxes_per_class") if call.has(2) else 0
    overlap, least = call.optional(3) or constant(0.0), call.optional(4) or constant(-np.inf)
    centred = bool(call.attribute("center_point_box", 0))
    return selection.suppress(call.graph, call[0], call[1], most, overlap, least, centred)
