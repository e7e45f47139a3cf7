"""`x[index]` and `x[index] = y` on traced arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build, selection
from ..contents import host_contents
from ..ir import Value, constant
from ..symbolic import Int
from .recorder import graph, refusal
from .tensor import Storage, Tensor, as_size, as_tensor, traced
from .ufuncs import apply, converted


class _MaskIndex(Tensor):
    """Where a mask is true along one of its axes, which has `extent` elements."""

    def __init__(self, positions: Value, extent: Int) -> None:
        super().__init__(Storage(positions))
        self.extent = extent


@traced(public=False)
def getitem(x: Tensor, index: Any) -> Tensor:
    if isinstance(index, Tensor) and index.dtype == bool and not index.ndim:
        x, index = x[None], index[None]
    view, arrays, front = _select(x, index)
    if not arrays:
        return view if view.ndim or _has_ellipsis(index) else Tensor.of(view.value)
    data, indices, axis = _flattened(view, arrays, front)
    return Tensor.of(build.take(graph(), data.value, indices, axis))


@traced(public=False)
def setitem(x: Tensor, index: Any, value: Any) -> None:
    x.check_writable()
    source = as_tensor(value)
    if isinstance(index, Tensor) and index.dtype == bool and source.ndim == 0:
        _assign_where(x, index.value, converted(source, x.dtype))
        return
    view, arrays, front = _select(x, index)
    if not arrays:
        # After `x[i] += y`, Python assigns the view that was just updated to itself.
        if (source.storage, source.views) != (view.storage, view.views):
            view.write(_with_rank_at_most(converted(source, x.dtype), view.ndim))
        return
    data, indices, axis = _flattened(view, arrays, front)
    new = _with_rank_at_most(converted(source, x.dtype), data.ndim - 1 + indices.rank)
    scattered = graph().add(ops.Scatter(axis), data.value, indices, new)
    arranged = _arranged(view, arrays, front)[0]
    arranged.write(build.reshape(graph(), scattered, arranged.value.shape))


def _assign_where(x: Tensor, mask: Value, new: Value) -> None:
    graph().require(int(mask.rank <= x.ndim), "the mask has too many axes")
    for size, wanted in zip(mask.shape, x.value.shape, strict=False):
        _require_mask_size(size, wanted)
    shape = x.value.shape[: mask.rank] + (1,) * (x.ndim - mask.rank)
    x.write(apply("where", build.reshape(graph(), mask, shape), new, x.value))


def _require_mask_size(size: Int, wanted: Int) -> None:
    graph().require(sym.equal(size, wanted), "expected a mask size of {}, got {}", wanted, size)


def _with_rank_at_most(value: Value, rank: int) -> Value:
    extra = range(value.rank - rank)
    return build.reshape(graph(), value, build.without_axes(graph(), value.shape, extra))


def _has_ellipsis(index: Any) -> bool:
    return any(item is ... for item in (index if isinstance(index, tuple) else (index,)))


def _select(x: Tensor, index: Any) -> tuple[Tensor, dict[int, Value], bool]:
    """The view that the basic indices make, and the index arrays by that view's axes.

    The flag says that the array indices are not neighbours, so that their axes go to the front.
    """
    given = [
        part for item in (index if isinstance(index, tuple) else [index]) for part in _parts(item)
    ]
    spare = x.ndim - sum(item is not None and item is not ... for item in given)
    if spare < 0 or sum(item is ... for item in given) > 1:
        raise refusal(f"expected at most {x.ndim} indices and one ellipsis, got {index!r}")
    items = [
        part
        for item in (given if _has_ellipsis(index) else [*given, ...])
        for part in ([slice(None)] * spare if item is ... else [item])
    ]
    sizes = enumerate(x.value.shape)
    ranges: dict[int, tuple[Int, Int, Int]] = {}
    shape: list[Int] = []
    arrays: dict[int, Value] = {}
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis, size = next(sizes)
        if isinstance(item, slice):
            start, stop, step = (
                None if end is None else as_size(end, "a slice's end")
                for end in (item.start, item.stop, item.step)
            )
            ranges[axis] = build.slice_range(
                graph(), size, start, stop, 1 if step is None else step
            )
            shape.append(ranges[axis][2])
        elif item.ndim == 0 and host_contents(graph(), item.value) is not None:
            ranges[axis] = build.checked_index(graph(), as_size(item, "an index"), size), 1, 1
        else:
            if isinstance(item, _MaskIndex):
                _require_mask_size(item.extent, size)
            arrays[len(shape)] = item.value
            shape.append(size)
    view = x.view(build.region(x.value.shape, ranges))
    if view.value.shape != tuple(shape):
        view = view.view(ops.Reshape(tuple(shape)))
    advanced = [position for position, item in enumerate(given) if isinstance(item, Tensor)]
    return view, arrays, bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)


def _parts(item: Any) -> list[Any]:
    """One item of an index as a list, in which a mask has become integer arrays."""
    if item is None or item is ... or isinstance(item, slice):
        return [item]
    tensor = as_tensor(np.empty(0, np.int64) if isinstance(item, list) and not item else item)
    if tensor.dtype != bool:
        return [tensor]
    mask = tensor.value
    if not mask.rank:
        raise refusal("expected a mask with at least one axis; use tl.cond or np.where")
    if mask.data is None:
        indices = selection.nonzero(graph(), mask)
    else:
        indices = list(map(constant, mask.data.nonzero()))
    return list(map(_MaskIndex, indices, mask.shape))


def _arranged(view: Tensor, arrays: dict[int, Value], front: bool) -> tuple[Tensor, int]:
    """`view` with the indexed axes side by side where the result has them, and the first one."""
    if not front:
        return view, min(arrays)
    others = (axis for axis in range(view.ndim) if axis not in arrays)
    return view.view(ops.Transpose((*arrays, *others))), 0


def _flattened(view: Tensor, arrays: dict[int, Value], front: bool) -> tuple[Tensor, Value, int]:
    """`view` with the indexed axes merged into one, the indices into that axis, and its number."""
    view, first = _arranged(view, arrays, front)
    shape, stop = view.value.shape, first + len(arrays)
    indices = build.flat_indices(graph(), list(arrays.values()), shape[first:stop])
    merged = (*shape[:first], sym.product(shape[first:stop]), *shape[stop:])
    return view.view(ops.Reshape(merged)), indices, first
