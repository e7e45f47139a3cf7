"""Traced functions that sort and search, and those whose results' sizes depend on the data."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib import _arraysetops_impl as results

from .. import ops
from .. import symbolic as sym
from ..builders import build, selection
from ..layout import Layout
from ..tracing.operands import as_shape, as_size, as_tensor
from ..tracing.promotion import cast, is_arithmetic, require_true
from ..tracing.recorder import graph, refusal, require_native
from ..tracing.storage import Order
from .arguments import ArrayLike, AxesLike, IntLike, ShapeLike
from .dispatch import Array, as_array, new_array, new_result, own_op, traced
from .views import along, flattened


def _ordered(a: ArrayLike, axis: AxesLike) -> tuple[Array, int]:
    x, axis = along(a, axis)
    require_native(x.dtype.kind != "c" and is_arithmetic(x.dtype), f"for {x.dtype}")
    return x, axis


@traced(np.nonzero)
def nonzero(a: ArrayLike) -> tuple[Array, ...]:
    x = as_tensor(a).value
    graph().require(int(x.rank > 0), "expected an array with at least one axis")
    return tuple(map(new_array, selection.nonzero(graph(), cast(x, bool))))


@traced(np.flatnonzero)
def flatnonzero(a: ArrayLike) -> Array:
    return new_array(selection.flat_nonzero(graph(), cast(as_tensor(a).value, bool)))


@traced(np.argwhere, order=Order.UNKNOWN)
def argwhere(a: ArrayLike) -> Array:
    require_native(as_tensor(a).ndim, "for a scalar")
    return new_array(graph().add(ops.Concat(1), *(index[:, None].value for index in nonzero(a))))


@traced(np.compress)
def compress(condition: ArrayLike, a: ArrayLike, axis: AxesLike = None) -> Array:
    x, axis = along(a, axis)
    return new_array(selection.compress(graph(), x.value, as_tensor(condition).value, axis))


@traced(np.extract)
def extract(condition: ArrayLike, arr: ArrayLike) -> Array:
    return compress(flattened(condition), arr)


@traced(np.argsort)
def argsort(
    a: ArrayLike, axis: AxesLike = -1, kind: str | None = None, *, stable: bool | None = None
) -> Array:
    """`numpy.argsort`, which is always stable."""
    x, axis = _ordered(a, axis)
    return new_array(selection.argsort(graph(), x.value, axis, x.value.shape[axis]))


@traced(np.sort, order=Order.LIKE)
def sort(
    a: ArrayLike, axis: AxesLike = -1, kind: str | None = None, *, stable: bool | None = None
) -> Array:
    x, axis = _ordered(a, axis)
    # The order of equal elements shows only in the signs of zeros.
    if x.dtype.kind == "f" and (stable or kind in ("stable", "mergesort")):
        return top_k(x, x.value.shape[axis], axis, largest=False)[0]
    return new_array(selection.sort(graph(), x.value, axis))


@own_op
def top_k(
    a: ArrayLike, k: IntLike, axis: AxesLike = -1, *, largest: bool = True
) -> tuple[Array, Array]:
    """Finds the `k` largest or smallest elements along an axis, in order.

    NaN counts as the largest. Of equal elements, the earlier comes first.

    Parameters
    ----------
    a : array_like
        The input.
    k : int
        How many elements to take, from 0 to the size of the axis.
    axis : int or None, default -1
        The axis to search. None flattens `a`.
    largest : bool, default True
        Whether to take the largest in descending order, or else the smallest in ascending order.

    Returns
    -------
    values : ndarray
        The elements, with size `k` along `axis`.
    indices : ndarray of int64
        Their positions along `axis`.

    Examples
    --------
    >>> tl.ops.top_k(np.array([3, 9, 1, 7]), 2)
    (array([9, 7]), array([1, 3]))
    """
    x, axis = along(a, axis)
    indices = selection.argsort(graph(), x.value, axis, as_size(k, "k"), bool(largest))
    values = build.take_along_axis(graph(), x.value, indices, axis, indices.shape)
    return new_array(values), new_array(indices)


@traced(np.searchsorted, order=Order.C)
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None
) -> Array:
    items, keys = as_array(a), as_array(v)
    dtype = np.result_type(items.dtype, keys.dtype)
    require_native(dtype.kind in "biuf" and side in ("left", "right"), f"for {dtype} with {side=}")
    ordered = cast((items if sorter is None else items[sorter]).value, dtype)
    return new_result(selection.search(graph(), ordered, cast(keys.value, dtype), side == "right"))


@traced(np.digitize, order=Order.C)
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    edges, side = as_array(bins), "left" if right else "right"
    rises, falls = (edges[:-1] <= edges[1:]).all(), (edges[:-1] >= edges[1:]).all()
    require_true((rises | falls).value, "the bins must rise or fall")
    places = searchsorted(np.where(rises, edges, edges[::-1]), x, side)
    return np.where(rises, places, edges.size - places)[()]


@traced(np.isin, order=Order.C)
def isin(
    element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False, invert: bool = False
) -> Array:
    items, keys = sort(test_elements, None), as_array(element)
    places = searchsorted(items, keys)
    next_items = np.concatenate([items, np.zeros(1, items.dtype)])[places]
    found = (places < items.size) & (next_items == keys)
    return new_array((~found if invert else found).value)


@traced(np.unique)
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: AxesLike = None,
    *,
    equal_nan: bool = True,
) -> Any:
    x, position = _ordered(ar, axis)
    if axis is None and not (return_index or return_inverse):
        ordered = sort(x)
        is_new = ordered[1:] != ordered[:-1]
        is_new = is_new & ~np.isnan(ordered[:-1]) if equal_nan else is_new
        starts = flatnonzero(np.concatenate([np.ones_like(ordered[:1], bool), is_new]))
        return (
            (ordered[starts], np.diff(starts, append=x.size)) if return_counts else ordered[starts]
        )
    are_equal = bool(equal_nan) and (axis is None or x.ndim == 1)
    groups = selection.unique(graph(), x.value, position, equal_nan=are_equal)
    firsts, inverse, counts = map(new_array, groups[1:])
    values = np.take(x, firsts, position)
    if axis is None:
        inverse = inverse.reshape(as_tensor(ar).value.shape)
    pairs = (firsts, return_index), (inverse, return_inverse), (counts, return_counts)
    extras = [result for result, is_wanted in pairs if is_wanted]
    return (values, *extras) if extras else values


@traced(np.unique_values)
def unique_values(x: ArrayLike) -> Array:
    """`numpy.unique_values`, in ascending order. NumPy leaves the order open."""
    return unique(x, equal_nan=False)


@traced(np.unique_counts)
def unique_counts(x: ArrayLike) -> tuple[Array, ...]:
    return results.UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


@traced(np.unique_inverse)
def unique_inverse(x: ArrayLike) -> tuple[Array, ...]:
    return results.UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


@traced(np.unique_all)
def unique_all(x: ArrayLike) -> tuple[Array, ...]:
    return results.UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


@traced(np.unravel_index)
def unravel_index(indices: ArrayLike, shape: ShapeLike) -> tuple[Array, ...]:
    flat, sizes = as_array(indices).astype(np.int64, casting="same_kind"), as_shape(shape)
    inside = ((flat >= 0) & (flat < sym.product(sizes))).all()
    require_true(inside.value, "an index is out of range for the shape")
    pairs = zip(sizes, Layout.dense(sizes).strides, strict=True)
    return tuple(flat // stride % size for size, stride in pairs)


@own_op
def non_max_suppression(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    score_threshold: ArrayLike | None = None,
    limit: IntLike | None = None,
) -> Array:
    """Selects boxes by descending score, dropping each that overlaps a selected one too much.

    Parameters
    ----------
    boxes : array_like of shape (n, 4)
        Two opposite corners of each box, as `[y1, x1, y2, x2]` or `[x1, y1, x2, y2]`.
    scores : array_like of shape (n,)
        The score of each box.
    iou_threshold : float
        The largest intersection over union that a box may have with a selected one.
    score_threshold : float, optional
        Only boxes with a higher score are considered.
    limit : int, optional
        The most boxes to select.

    Returns
    -------
    ndarray of int64
        The positions of the selected boxes, best first.

    Examples
    --------
    >>> boxes = np.array([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    >>> tl.ops.non_max_suppression(boxes, np.array([0.8, 0.9, 0.3]), 0.5)
    array([1, 2])
    """
    corners, ranks = as_tensor(boxes), as_tensor(scores)
    if (corners.ndim, ranks.ndim) != (2, 1):
        raise refusal(f"expected boxes of [n, 4] and n scores, got {corners} and {ranks}")
    most = ranks.value.size if limit is None else as_size(limit, "limit")
    least = as_tensor(-float("inf") if score_threshold is None else score_threshold)
    operands = corners[None].value, ranks[None, None].value, most, as_tensor(iou_threshold).value
    return new_array(selection.suppress(graph(), *operands, least.value, centred=False))[:, 2]
