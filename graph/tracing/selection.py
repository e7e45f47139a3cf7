"""Traced functions that sort, and those whose results have sizes that depend on the data."""

from __future__ import annotations

from typing import Any

from .. import ops
from ..builders import build, selection
from .arrays import along, new_array
from .recorder import graph, refusal
from .tensor import Tensor, as_size, as_tensor, traced


@traced()
def nonzero(a: Any) -> tuple[Tensor, ...]:
    """`numpy.nonzero`."""
    x = as_tensor(a).value
    graph().require(int(x.rank > 0), "expected an array with at least one axis")
    return tuple(map(new_array, selection.nonzero(graph(), x)))


@traced()
def flatnonzero(a: Any) -> Tensor:
    """`numpy.flatnonzero`."""
    return new_array(selection.flat_nonzero(graph(), as_tensor(a).value))


@traced()
def argwhere(a: Any) -> Tensor:
    """`numpy.argwhere`."""
    columns = (index.reshape(index.size, 1).value for index in nonzero(a))
    return new_array(graph().add(ops.Concat(1), *columns))


@traced()
def compress(condition: Any, a: Any, axis: Any = None) -> Tensor:
    """`numpy.compress`."""
    x, axis = along(a, axis)
    return new_array(selection.compress(graph(), x.value, as_tensor(condition).value, axis))


@traced()
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """`numpy.argsort`, which is always stable."""
    x, axis = along(a, axis)
    return new_array(selection.argsort(graph(), x.value, axis, x.value.shape[axis]))


@traced()
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """`numpy.sort`."""
    x, axis = along(a, axis)
    return top_k(x, x.shape[axis], axis, largest=False)[0]


@traced()
def top_k(a: Any, k: Any, axis: Any = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis` in order, and their positions."""
    x, axis = along(a, axis)
    indices = selection.argsort(graph(), x.value, axis, as_size(k, "k"), bool(largest))
    values = build.take_along_axis(graph(), x.value, indices, axis, indices.shape)
    return new_array(values), new_array(indices)


@traced()
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
) -> Any:
    """`numpy.unique`."""
    x, position = along(ar, axis)
    values, firsts, inverse, counts = map(new_array, selection.unique(graph(), x.value, position))
    if axis is None:
        inverse = inverse.reshape(as_tensor(ar).shape)
    pairs = (firsts, return_index), (inverse, return_inverse), (counts, return_counts)
    extras = [result for result, is_wanted in pairs if is_wanted]
    return (values, *extras) if extras else values


@traced()
def non_max_suppression(
    boxes: Any, scores: Any, iou_threshold: Any, *, score_threshold: Any = None, limit: Any = None
) -> Tensor:
    """The positions of the best `boxes`, [n, 4] by two corners, that overlap no better one more."""
    corners, ranks = as_tensor(boxes), as_tensor(scores)
    if (corners.ndim, ranks.ndim) != (2, 1):
        raise refusal(f"expected boxes of [n, 4] and n scores, got {corners} and {ranks}")
    most = ranks.value.size if limit is None else as_size(limit, "limit")
    least = as_tensor(-float("inf") if score_threshold is None else score_threshold)
    operands = corners[None].value, ranks[None, None].value, most, as_tensor(iou_threshold).value
    return new_array(selection.suppress(graph(), *operands, least.value, centred=False))[:, 2]
