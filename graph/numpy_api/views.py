"""Traced functions that give another view of an array."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..ir import constant
from ..shapes import broadcast_shapes, with_rank
from ..tracing import memory_order
from ..tracing.operands import as_axes, as_axis, as_shape, as_size, as_tensor
from ..tracing.recorder import graph, refusal
from ..tracing.tensor import Tensor
from .arguments import ArrayLike, AxesLike, IntLike, ShapeLike
from .dispatch import Array, as_array, new_array, traced
from .ufuncs import part_of


def axis_of(x: Tensor, axis: AxesLike) -> int:
    return graph().axis(as_axis(axis), x.ndim)


def flattened(a: ArrayLike) -> Array:
    """Returns `a` as a vector, for reading only: a write to it does not reach `a`."""
    value = as_tensor(a).value
    return new_array(build.reshape(graph(), value, [value.size]))


def along(a: ArrayLike, axis: AxesLike) -> tuple[Array, int]:
    """Returns `a` as an array and `axis` counted from the front. None flattens the array."""
    return (flattened(a), 0) if axis is None else (x := as_array(a), axis_of(x, axis))


def sliced(x: Array, axis: int, *ends: IntLike | None) -> Array:
    return x[(*[slice(None)] * axis, slice(*ends))]


def read_only(x: Tensor) -> Array:
    return x.derive(ops.Expand(x.value.shape))


def _in_order(x: Array, order: str, allowed: str) -> Array:
    """Returns `x` transposed so that reading it in C order reads the original in `order`."""
    if (order := (order or "C").upper()) not in allowed:
        raise refusal(f"expected an order of {', '.join(allowed)}, got {order!r}")
    if order == "C" or x.ndim < 2:
        return x
    try:
        if order == "K":
            return transpose(x, memory_order.axis_order((x.elements,), x.ndim))
        is_contiguous = memory_order.is_contiguous
        if order == "A" and (is_contiguous(x.elements) or not is_contiguous(x.T.elements)):
            return x
    except memory_order.UnknownOrderError:
        problem = f"order={order!r} depends on the array's memory order, which is not known here"
        raise refusal(f'{problem}; use "C" or "F"') from None
    return transpose(x)


@traced(np.reshape)
def reshape(a: ArrayLike, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    x = as_array(a)
    sizes, ordered = build.infer_size(graph(), x.value, as_shape(shape)), _in_order(x, order, "CFA")
    is_reversed = ordered is not x or str(order).upper() == "F"
    result = ordered.reshaped(sizes[::-1] if is_reversed else sizes)
    result = new_array(result.value) if copy else result
    return transpose(result) if is_reversed else result


@traced(np.ravel)
def ravel(a: ArrayLike, order: str = "C") -> Array:
    x = _in_order(as_array(a), order, "CFAK")
    return x.reshaped((x.value.size,), needs_contiguous=True)


@traced(np.transpose)
def transpose(a: ArrayLike, axes: AxesLike = None) -> Array:
    x, order = as_array(a), as_axes(axes)
    default = range(x.ndim)[::-1]
    return x.derive(ops.Transpose(graph().axes(default if order is None else order, x.ndim)))


@traced(np.swapaxes)
def swapaxes(a: ArrayLike, axis1: IntLike, axis2: IntLike) -> Array:
    x = as_array(a)
    first, second = axis_of(x, axis1), axis_of(x, axis2)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@traced(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: ArrayLike, /) -> Array:
    return swapaxes(x, -1, -2)


@traced(np.moveaxis)
def moveaxis(a: ArrayLike, source: AxesLike, destination: AxesLike) -> Array:
    x = as_array(a)
    sources, positions = (
        graph().axes(as_axes(axes) or (), x.ndim) for axes in (source, destination)
    )
    graph().require(int(len(sources) == len(positions)), "expected as many destinations as sources")
    moved = dict(zip(positions, sources, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.ndim)])


@traced(np.expand_dims)
def expand_dims(a: ArrayLike, axis: AxesLike) -> Array:
    x = as_array(a)
    x = new_array(x.value) if x.is_scalar else x
    return x.derive(ops.Reshape(build.with_axes(graph(), x.value.shape, as_axes(axis) or ())))


@traced(np.squeeze)
def squeeze(a: ArrayLike, axis: AxesLike = None) -> Array:
    x = as_array(a)
    return x.derive(ops.Reshape(build.without_axes(graph(), x.value.shape, as_axes(axis))))


def at_least(a: ArrayLike, rank: int) -> Array:
    x = as_array(a)
    return x if x.ndim >= rank else x.derive(ops.Reshape(with_rank(x.value.shape, rank)))


def _one_or_all(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@traced(np.atleast_1d)
def atleast_1d(*arys: ArrayLike) -> Array:
    return _one_or_all([at_least(a, 1) for a in arys])


@traced(np.atleast_2d)
def atleast_2d(*arys: ArrayLike) -> Array:
    return _one_or_all([at_least(a, 2) for a in arys])


@traced(np.atleast_3d)
def atleast_3d(*arys: ArrayLike) -> Array:
    matrices = (at_least(a, 2) for a in arys)
    return _one_or_all([x if x.ndim > 2 else expand_dims(x, 2) for x in matrices])


@traced(np.broadcast_to)
def broadcast_to(array: ArrayLike, shape: ShapeLike, subok: bool = False) -> Array:
    x = as_array(array)
    return (new_array(x.value) if x.is_scalar else x).derive(ops.Expand(as_shape(shape)))


@traced(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Array, ...]:
    arrays = list(map(as_array, args))
    shape = broadcast_shapes(graph().require, *(x.value.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


@traced(np.flip)
def flip(m: ArrayLike, axis: AxesLike = None) -> Array:
    x, axes = as_array(m), as_axes(axis)
    flipped = range(x.ndim) if axes is None else graph().axes(axes, x.ndim)
    return x[tuple(slice(None, None, -1 if a in flipped else 1) for a in range(x.ndim))]


@traced(np.flipud)
def flipud(m: ArrayLike) -> Array:
    return flip(m, 0)


@traced(np.fliplr)
def fliplr(m: ArrayLike) -> Array:
    return flip(m, 1)


@traced(np.rot90)
def rot90(m: ArrayLike, k: IntLike = 1, axes: Sequence[IntLike] = (0, 1)) -> Array:
    x = as_array(m)[...]
    for _ in range(as_axis(k) % 4):
        x = swapaxes(flip(x, axes[1]), *axes)
    return x


def diagonal_of(x: Array, offset: IntLike = 0) -> Array:
    """Returns a writable view of the diagonals in the last two axes."""
    graph().require(int(x.ndim > 1), "expected at least two axes")
    (*batch, rows, columns), k = x.value.shape, as_size(offset, "an offset")
    down, across = sym.clamp(-k, 0, rows), sym.clamp(k, 0, columns)
    count = sym.minimum(rows - down, columns - across)
    flat = x.derive(ops.Reshape((*batch, rows * columns)))
    steps = down * columns + across, columns + 1, count
    return flat.derive(build.region(flat.value.shape, {len(batch): steps}))


@traced(np.diagonal)
def diagonal(a: ArrayLike, offset: IntLike = 0, axis1: IntLike = 0, axis2: IntLike = 1) -> Array:
    return read_only(diagonal_of(moveaxis(a, (axis1, axis2), (-2, -1)), offset))


@traced(np.linalg.diagonal)
def last_diagonal(x: ArrayLike, /, *, offset: IntLike = 0) -> Array:
    return diagonal(x, offset, -2, -1)


@traced(np.array_split)
def array_split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: AxesLike = 0) -> list[Array]:
    x, axis = along(ary, axis)
    size = x.value.shape[axis]
    if isinstance(indices_or_sections, list | tuple) or as_tensor(indices_or_sections).ndim:
        cuts = itertools.pairwise([None, *as_shape(indices_or_sections), None])
        ranges = [build.slice_range(graph(), size, start, stop, 1) for start, stop in cuts]
    else:
        count = as_axis(indices_or_sections)
        graph().require(int(count > 0), "expected at least one part")
        each, extra = size // count, size % count
        starts = (each * part + sym.minimum(part, extra) for part in range(count))
        ranges = [(start, 1, each + sym.less(i, extra)) for i, start in enumerate(starts)]
    return [x.derive(build.region(x.value.shape, {axis: range_})) for range_ in ranges]


@traced(np.split)
def split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: AxesLike = 0) -> list[Array]:
    x, axis = along(ary, axis)
    if isinstance(indices_or_sections, list | tuple) or as_tensor(indices_or_sections).ndim:
        return array_split(x, indices_or_sections, axis)
    size, count = x.value.shape[axis], as_axis(indices_or_sections)
    divides = sym.equal(sym.remainder(size, count), 0) if count > 0 else 0
    graph().require(divides, "cannot split a size of {} into {} equal parts", size, count)
    ranges = [(size // count * part, 1, size // count) for part in range(count)]
    return [x.derive(build.region(x.value.shape, {axis: range_})) for range_ in ranges]


@traced(np.hsplit)
def hsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    return split(ary, indices_or_sections, int(as_array(ary).ndim > 1))


@traced(np.vsplit)
def vsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    graph().require(int(as_array(ary).ndim > 1), "expected at least two axes")
    return split(ary, indices_or_sections, 0)


@traced(np.dsplit)
def dsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    return split(ary, indices_or_sections, 2)


@traced(np.unstack)
def unstack(x: ArrayLike, /, *, axis: AxesLike = 0) -> tuple[Array, ...]:
    return tuple(moveaxis(x, axis, 0))


@traced(np.real)
def real(val: ArrayLike) -> Array:
    x = as_tensor(val)
    if x.plain_type is bool:
        return +x  # type: ignore[operator]
    return part_of(x, 0) if x.dtype.kind == "c" else x


@traced(np.imag)
def imag(val: ArrayLike) -> Array:
    x = as_tensor(val)
    if x.dtype.kind == "c":
        return part_of(x, 1)
    if x.is_scalar:
        return np.imag(x.plain_type(0))
    return broadcast_to(new_array(constant(0, x.dtype)), x.value.shape)


@traced(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: ArrayLike, window_shape: ShapeLike, axis: AxesLike = None) -> Array:
    result, sizes = as_array(x), as_shape(window_shape)
    axes = range(result.ndim) if axis is None else [axis_of(result, a) for a in as_axes(axis) or ()]
    graph().require(int(len(axes) == len(sizes)), "expected a window size for each axis")
    for position, size in zip(axes, sizes, strict=True):
        shape = result.value.shape
        before, after = shape[:position], shape[position + 1 :]
        line = result.derive(
            ops.Reshape((sym.product(before), shape[position], sym.product(after)))
        )
        windows = line.derive(ops.Windows((size,), (1,), (1,)))
        split_up = windows.derive(ops.Reshape((*before, windows.value.shape[1], size, *after)))
        result = moveaxis(split_up, position + 1, -1)
    return read_only(result)
