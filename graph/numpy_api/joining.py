"""Traced functions that join, repeat, pick and overwrite elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..shapes import broadcast_shapes, with_rank
from ..symbolic import Int
from ..tracing.operands import as_axes, as_axis, as_shape, as_size, as_tensor, as_written
from ..tracing.promotion import converted, require_true, result_dtype
from ..tracing.recorder import graph, require_native
from ..tracing.storage import Order
from ..tracing.tensor import Tensor
from .arguments import ArrayLike, AxesLike, Casting, DTypeLike, ShapeLike
from .creation import arange, line_of, zeros
from .dispatch import Array, as_array, new_array, new_result, traced
from .views import (
    along,
    at_least,
    atleast_3d,
    broadcast_to,
    diagonal_of,
    expand_dims,
    flattened,
    moveaxis,
)


def _is_stacked(arrays: object) -> bool:
    """Whether `arrays` is an array or a traced list, whose number of items need not be fixed."""
    return isinstance(arrays, Tensor) or hasattr(arrays, "joined")


def _joined(arrays: Any, axis: AxesLike) -> Array | None:
    if not _is_stacked(arrays):
        return None
    if axis == 0 and not isinstance(arrays, Tensor) and (whole := arrays.joined()) is not None:
        return whole
    x = as_array(arrays)
    graph().require(sym.less(0, x.value.shape[0]), "expected at least one array")
    if axis is None:
        return x
    count, *shape = x.value.shape
    shape[axis := graph().axis(as_axis(axis), len(shape))] *= count
    return new_array(build.reshape(graph(), moveaxis(x, 0, axis).value, shape))


def _item_rank(arrays: Any) -> int:
    return arrays.ndim - 1 if isinstance(arrays, Tensor) else arrays.item_rank()


@traced(np.concatenate, order=Order.JOINED)
def concatenate(
    arrays: Sequence[ArrayLike],
    axis: AxesLike = 0,
    *,
    dtype: DTypeLike = None,
    casting: Casting = "same_kind",
) -> Array:
    if (whole := _joined(arrays, axis)) is not None:
        arrays = [whole]
    parts = [along(array, axis) for array in arrays]
    graph().require(int(bool(parts)), "expected at least one array")
    dtypes = {part.dtype for part, _ in parts}
    dtype = np.result_type(*dtypes) if dtype is None else np.dtype(dtype)
    castable = all(np.can_cast(given, dtype, casting) for given in dtypes)
    graph().require(int(castable), f"cannot cast to {dtype} by the rule {casting!r}")
    return new_array(graph().add(ops.Concat(parts[0][1]), *(converted(x, dtype) for x, _ in parts)))


@traced(np.stack)
def stack(arrays: Sequence[ArrayLike], axis: AxesLike = 0, **options: Any) -> Array:
    if _is_stacked(arrays) and not options:
        x = as_array(arrays)
        graph().require(sym.less(0, x.value.shape[0]), "expected at least one array")
        return new_array(moveaxis(x, 0, axis).value)
    return concatenate([expand_dims(array, axis) for array in arrays], axis, **options)


@traced(np.vstack, order=Order.JOINED)
def vstack(tup: Sequence[ArrayLike], **options: Any) -> Array:
    if _is_stacked(tup):
        if (rank := _item_rank(tup)) < 2:
            tup = expand_dims(tup, tuple(range(1, 3 - rank)))
        return concatenate(tup, **options)
    return concatenate([at_least(array, 2) for array in tup], **options)


@traced(np.hstack, order=Order.JOINED)
def hstack(tup: Sequence[ArrayLike], **options: Any) -> Array:
    if _is_stacked(tup):
        rank = _item_rank(tup)
        return concatenate(tup if rank else expand_dims(tup, 1), int(rank > 1), **options)
    parts = [at_least(array, 1) for array in tup]
    return concatenate(parts, int(any(part.ndim > 1 for part in parts)), **options)


@traced(np.dstack)
def dstack(tup: Sequence[ArrayLike]) -> Array:
    return concatenate(list(map(atleast_3d, tup)), 2)


@traced(np.column_stack, order=Order.JOINED)
def column_stack(tup: Sequence[ArrayLike]) -> Array:
    if _is_stacked(tup) and (rank := _item_rank(tup)):
        return concatenate(tup if rank > 1 else expand_dims(tup, 2), 1)
    parts = list(map(as_array, tup))
    return concatenate([x if x.ndim > 1 else at_least(x, 2).T for x in parts], 1)


@traced(np.block)
def block(arrays: Any) -> Array:
    def depth_of(item: object) -> int:
        require_native(not hasattr(item, "joined"), "for a list that a run fills")
        return 1 + max(map(depth_of, item)) if isinstance(item, list) else 0

    def rank_of(item: object) -> int:
        return max(map(rank_of, item)) if isinstance(item, list) else as_array(item).ndim

    def joined(item: Array, depth: int) -> Array:
        graph().require(int(isinstance(item, list) == bool(depth)), "the lists' depths differ")
        if not depth:
            return at_least(item, rank)
        return concatenate([joined(part, depth - 1) for part in item], -depth)

    rank = max(depth_of(arrays), rank_of(arrays))
    return new_array(joined(arrays, depth_of(arrays)).value)


@traced(np.append)
def append(arr: ArrayLike, values: ArrayLike, axis: AxesLike = None) -> Array:
    return concatenate([arr, values], axis)


def _split_at(arr: ArrayLike, obj: object, axis: AxesLike, more: int) -> tuple[Array, Int]:
    """Returns `arr` with `axis` first, and `obj` as a checked position on that axis.

    The position may lie `more` past the last item.
    """
    x, axis = along(arr, axis)
    require_native(
        not isinstance(obj, slice) and as_tensor(obj).ndim == 0, "for a slice or several positions"
    )
    require_native(as_tensor(obj).dtype.kind in "iu", "for a position that is not an integer")
    size, index = x.value.shape[axis], as_size(obj, "a position")
    fits = sym.every(sym.at_most(-size, index), sym.less(index, size + more))
    graph().require(fits, "index {} is out of bounds for size {}", index, size)
    return moveaxis(x, axis, 0), sym.select(sym.less(index, 0), index + size, index)


@traced(np.insert)
def insert(arr: ArrayLike, obj: object, values: ArrayLike, axis: AxesLike = None) -> Array:
    x, index = _split_at(arr, obj, axis, 1)
    given, axis = as_tensor(values), 0 if axis is None else axis
    require_native(given.ndim < max(x.ndim, 2), "for several slices")
    require_native(np.can_cast(result_dtype([x, given]), x.dtype), "for values of a wider dtype")
    new = at_least(new_result(converted(given, x.dtype)), x.ndim)
    new = broadcast_to(new, (new.shape[0], *x.shape[1:]))
    return concatenate([moveaxis(part, 0, axis) for part in (x[:index], new, x[index:])], axis)


@traced(np.delete)
def delete(arr: ArrayLike, obj: object, axis: AxesLike = None) -> Array:
    (x, index), axis = _split_at(arr, obj, axis, 0), 0 if axis is None else axis
    return concatenate([moveaxis(part, 0, axis) for part in (x[:index], x[index + 1 :])], axis)


def join_items(index: object, as_columns: bool) -> Array:
    """Returns `np.c_[index]` if `as_columns`, and otherwise `np.r_[index]`."""
    items = index if isinstance(index, tuple) else [index]
    parts = [line_of(item) if isinstance(item, slice) else as_tensor(item) for item in items]
    arrays = [at_least(new_result(converted(part, result_dtype(parts))), 1) for part in parts]
    if as_columns:
        return concatenate([x if x.ndim > 1 else x[:, None] for x in arrays], -1)
    return concatenate(arrays)


@traced(np.take, order=Order.C)
def take(a: ArrayLike, indices: ArrayLike, axis: AxesLike = None, *, mode: str = "raise") -> Array:
    (x, axis), index = along(a, axis), as_array(indices)
    size = x.value.shape[axis]
    index = index.astype(np.int64) if index.dtype == bool or mode != "raise" else index
    require_native(mode in ("raise", "wrap", "clip"), f"with {mode=}")
    if mode != "raise":
        index = index % size if mode == "wrap" else np.clip(index, 0, size - 1)
    return new_result(build.take(graph(), x.value, index.value, axis))


@traced(np.take_along_axis)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: AxesLike = -1) -> Array:
    x, axis = along(arr, axis)
    index = as_tensor(indices).value
    others = [shape[:axis] + shape[axis + 1 :] for shape in (x.value.shape, index.shape)]
    broadcast_shapes(graph().require, *others)
    return new_array(build.take_along_axis(graph(), x.value, index, axis, x.value.shape))


@traced(np.put_along_axis)
def put_along_axis(arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: AxesLike) -> None:
    require_native(axis is not None, "with axis=None")
    x, axis = along(as_written(arr), axis)
    lines = np.ix_(*map(arange, x.value.shape))
    x[(*lines[:axis], indices, *lines[axis + 1 :])] = values


@traced(np.ix_)
def ix_(*args: Any) -> tuple[Array, ...]:
    lines = [x.nonzero()[0] if x.dtype == bool else x for x in map(as_array, args)]
    graph().require(int(all(line.ndim == 1 for line in lines)), "expected vectors")
    axes = range(len(lines))
    return tuple(expand_dims(x, [a for a in axes if a != axis]) for axis, x in enumerate(lines))


@traced(np.tile)
def tile(A: ArrayLike, reps: ShapeLike) -> Array:  # noqa: N803
    repeats = as_shape(reps)
    x = at_least(A, len(repeats))
    return new_array(build.tile(graph(), x.value, with_rank(repeats, x.ndim)))


@traced(np.resize, order=Order.C)
def resize(a: ArrayLike, new_shape: ShapeLike) -> Array:
    x, shape = flattened(a), as_shape(new_shape)
    padded = concatenate([x, zeros(1, x.dtype)])
    return padded[arange(sym.product(shape)) % x.value.size].reshape(shape)


@traced(np.repeat, order=Order.C)
def repeat(a: ArrayLike, repeats: ArrayLike, axis: AxesLike = None) -> Array:
    (x, axis), given = along(a, axis), as_array(repeats)
    if given.ndim:
        counts = broadcast_to(given, x.value.shape[axis]).astype(np.int64, casting="same_kind")
        require_true((counts >= 0).all().value, "expected counts of at least 0")
        sources = np.searchsorted(counts.cumsum(), arange(counts.sum()), "right")
        return take(x, sources, axis)
    times = [as_size(repeats, "repeats") if other == axis + 1 else 1 for other in range(x.ndim + 1)]
    tiled = build.tile(graph(), expand_dims(x, axis + 1).value, times)
    shape = [size * count for size, count in zip(x.value.shape, times[1:], strict=True)]
    return new_array(build.reshape(graph(), tiled, shape))


@traced(np.roll, order=Order.LIKE)
def roll(a: ArrayLike, shift: ShapeLike, axis: AxesLike = None) -> Array:
    value = (flattened(a) if axis is None else as_array(a)).value
    shifts, axes = list(as_shape(shift)), as_axes(axis) or [0]
    count = max(len(shifts), len(axes))
    graph().require(int({len(shifts), len(axes)} <= {1, count}), "expected a shift for each axis")
    for by, given in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        size = value.shape[position := graph().axis(given, value.rank)]
        moved = sym.clamp(sym.remainder(by, size), 0, size)
        tail = build.narrow(graph(), value, position, size - moved, moved)
        head = build.narrow(graph(), value, position, 0, size - moved)
        value = graph().add(ops.Concat(position), tail, head)
    return new_array(build.reshape(graph(), value, as_tensor(a).value.shape))


@traced(np.pad)
def pad(
    array: ArrayLike,
    pad_width: ArrayLike,
    mode: str = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Array:
    x, filler = as_array(array), as_tensor(constant_values)
    require_native(mode in ("constant", "edge", "reflect", "symmetric", "wrap"), f"with {mode=}")
    require_native(
        not filler.ndim and not isinstance(pad_width, dict), "with a value for each side"
    )
    flat = as_shape(flattened(broadcast_to(pad_width, (x.ndim, 2))))
    fill = converted(filler, x.dtype) if mode == "constant" else mode
    widths = list(zip(flat[::2], flat[1::2], strict=True))
    return new_array(build.pad(graph(), x.value, widths, fill))


@traced(np.copyto)
def copyto(
    dst: ArrayLike, src: ArrayLike, casting: Casting = "same_kind", where: Array = True
) -> None:
    x, source = as_written(dst), as_tensor(src)
    given = result_dtype([x, source]) if source.is_number else source.dtype
    graph().require(
        int(np.can_cast(given, x.dtype, casting)), f"cannot write {given} into {x.dtype}"
    )
    new = new_result(converted(source, x.dtype))
    x[...] = new if where is True else np.where(where, new, x)


@traced(np.put)
def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike) -> None:
    as_written(a).flat[flattened(ind)] = v


@traced(np.putmask)
def putmask(a: ArrayLike, /, mask: ArrayLike, values: ArrayLike) -> None:
    x = as_written(a)
    chosen = as_array(mask).reshape(x.value.shape)
    x[...] = np.where(chosen, resize(values, x.value.shape).astype(x.dtype), x)


@traced(np.fill_diagonal)
def fill_diagonal(a: ArrayLike, val: ArrayLike) -> None:
    x = as_written(a)
    require_native(x.ndim == 2, "for more than two axes")
    diagonal_of(x).flat[:] = val
