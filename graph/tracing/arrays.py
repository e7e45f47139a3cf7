"""Traced functions that make, view and rearrange arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..contents import numbers
from ..ir import Value
from ..ops.devices import device_name
from ..ops.elementwise import convert
from ..shapes import broadcast_shapes, with_rank
from .indexing import getitem
from .recorder import graph, refusal
from .tensor import TRACED, Storage, Tensor, as_axes, as_axis, as_shape, as_size, as_tensor, traced
from .ufuncs import converted, promoted, result_dtype

TRACED["shape"] = lambda a: a.shape
TRACED["ndim"] = lambda a: a.ndim
TRACED["size"] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
TRACED["result_type"] = lambda *items: np.result_type(
    *(result_dtype([item]) if isinstance(item, Tensor) else item for item in items)
)


def new_array(value: Value) -> Tensor:
    return Tensor(Storage(value))


def _axis(x: Tensor, axis: Any) -> int:
    return graph().axis(as_axis(axis), x.ndim)


def along(a: Any, axis: Any) -> tuple[Tensor, int]:
    """An array and one of its axes, where None asks for the flattened array."""
    return (ravel(a), 0) if axis is None else (x := as_tensor(a), _axis(x, axis))


@traced()
def copy(a: Any) -> Tensor:
    """A copy in a buffer of its own, of any dtype. No optimisation removes it."""
    return new_array(graph().add(ops.Copy(), as_tensor(a).value))


@traced()
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Tensor:
    """`numpy.astype`."""
    x = as_tensor(x)
    if not copy and x.dtype == dtype:
        return x
    return Tensor(Storage(build.cast(graph(), x.value, dtype)), is_scalar=x.is_scalar)


@traced()
def asarray(a: Any, dtype: Any = None) -> Tensor:
    """A traced array. One made from a constant is a copy, which may be written to."""
    x = as_tensor(a)
    if x is a and not x.is_scalar and (dtype is None or x.dtype == dtype):
        return x
    return new_array(converted(x, x.dtype if dtype is None else dtype))


@traced()
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """`numpy.full`."""
    return new_array(build.expand(graph(), asarray(fill_value, dtype).value, as_shape(shape)))


@traced()
def zeros(shape: Any, dtype: Any = float) -> Tensor:
    """`numpy.zeros`."""
    return full(shape, 0, np.dtype(dtype))


@traced()
def ones(shape: Any, dtype: Any = float) -> Tensor:
    """`numpy.ones`."""
    return full(shape, 1, np.dtype(dtype))


@traced()
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    """`numpy.full_like`."""
    x = as_tensor(a)
    return full(
        x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


@traced("empty_like")
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    """`numpy.zeros_like`."""
    return full_like(a, 0, dtype, shape=shape)


@traced()
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    """`numpy.ones_like`."""
    return full_like(a, 1, dtype, shape=shape)


@traced()
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """`numpy.arange`."""
    ends = [as_tensor(end) for end in ((0, start, step) if stop is None else (start, stop, step))]
    wide = np.dtype(np.float64 if result_dtype(ends).kind == "f" else np.int64)
    first, last, stride = (convert(numbers(graph(), end.value, "a range")[0], wide) for end in ends)
    return new_array(
        build.arange(graph(), first, last, stride, wide if dtype is None else np.dtype(dtype))
    )


@traced()
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:  # noqa: N803
    """`numpy.eye`."""
    return astype(expand_dims(arange(N), 1) + k == arange(N if M is None else M), dtype)


@traced()
def reshape(a: Any, shape: Any, order: str = "C") -> Tensor:
    """`numpy.reshape`, in C order."""
    if order != "C":
        raise refusal(f'traced reshape takes order="C", got {order!r}')
    x = as_tensor(a)
    return x.view(ops.Reshape(build.infer_size(graph(), x.value, as_shape(shape))))


@traced()
def ravel(a: Any) -> Tensor:
    """`numpy.ravel`."""
    return reshape(a, -1)


@traced("permute_dims")
def transpose(a: Any, axes: Any = None) -> Tensor:
    """`numpy.transpose`."""
    x, order = as_tensor(a), as_axes(axes)
    return x.view(
        ops.Transpose(graph().axes(range(x.ndim)[::-1] if order is None else order, x.ndim))
    )


@traced()
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    """`numpy.swapaxes`."""
    x = as_tensor(a)
    first, second = _axis(x, axis1), _axis(x, axis2)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@traced()
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    """`numpy.moveaxis`."""
    x = as_tensor(a)
    sources, positions = (
        graph().axes(as_axes(axes) or (), x.ndim) for axes in (source, destination)
    )
    graph().require(int(len(sources) == len(positions)), "expected as many destinations as sources")
    moved = dict(zip(positions, sources, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.ndim)])


@traced()
def expand_dims(a: Any, axis: Any) -> Tensor:
    """`numpy.expand_dims`."""
    x = as_tensor(a)
    return x.view(ops.Reshape(build.with_axes(graph(), x.value.shape, as_axes(axis) or ())))


@traced()
def squeeze(a: Any, axis: Any = None) -> Tensor:
    """`numpy.squeeze`."""
    x = as_tensor(a)
    return x.view(ops.Reshape(build.without_axes(graph(), x.value.shape, as_axes(axis))))


@traced()
def broadcast_to(array: Any, shape: Any) -> Tensor:
    """`numpy.broadcast_to`."""
    return as_tensor(array).view(ops.Expand(as_shape(shape)))


@traced()
def flip(m: Any, axis: Any = None) -> Tensor:
    """`numpy.flip`."""
    x, axes = as_tensor(m), as_axes(axis)
    flipped = range(x.ndim) if axes is None else graph().axes(axes, x.ndim)
    return getitem(x, tuple(slice(None, None, -1 if a in flipped else 1) for a in range(x.ndim)))


@traced("concat")
def concatenate(arrays: Sequence[Any], axis: Any = 0) -> Tensor:
    """`numpy.concatenate`."""
    parts = [along(array, axis) for array in arrays]
    graph().require(int(bool(parts)), "expected at least one array")
    return new_array(graph().add(ops.Concat(parts[0][1]), *promoted(*(part for part, _ in parts))))


@traced()
def stack(arrays: Sequence[Any], axis: Any = 0) -> Tensor:
    """`numpy.stack`."""
    return concatenate([expand_dims(array, axis) for array in arrays], axis)


def _at_least(a: Any, rank: int) -> Tensor:
    x = as_tensor(a)
    return x.view(ops.Reshape(with_rank(x.value.shape, rank)))


@traced()
def vstack(tup: Sequence[Any]) -> Tensor:
    """`numpy.vstack`."""
    return concatenate([_at_least(array, 2) for array in tup])


@traced()
def hstack(tup: Sequence[Any]) -> Tensor:
    """`numpy.hstack`."""
    parts = [_at_least(array, 1) for array in tup]
    return concatenate(parts, int(any(part.ndim > 1 for part in parts)))


@traced()
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    """`numpy.split`."""
    x, axis = along(ary, axis)
    size = x.value.shape[axis]
    if isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections):
        cuts = itertools.pairwise([None, *as_shape(indices_or_sections), None])
        ranges = [build.slice_range(graph(), size, start, stop, 1) for start, stop in cuts]
    else:
        count = as_axis(indices_or_sections)
        divides = sym.equal(sym.remainder(size, count), 0) if count > 0 else 0
        graph().require(divides, "cannot split a size of {} into {} equal parts", size, count)
        ranges = [(size // count * part, 1, size // count) for part in range(count)]
    return [x.view(build.region(x.value.shape, {axis: range_})) for range_ in ranges]


@traced()
def take(a: Any, indices: Any, axis: Any = None) -> Tensor:
    """`numpy.take`."""
    x, axis = along(a, axis)
    return Tensor.of(build.take(graph(), x.value, as_tensor(indices).value, axis))


@traced()
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    """`numpy.take_along_axis`."""
    x, axis = along(arr, axis)
    index = as_tensor(indices).value
    others = [shape[:axis] + shape[axis + 1 :] for shape in (x.value.shape, index.shape)]
    broadcast_shapes(graph().require, *others)
    return new_array(build.take_along_axis(graph(), x.value, index, axis, x.value.shape))


@traced()
def tile(A: Any, reps: Any) -> Tensor:  # noqa: N803
    """`numpy.tile`."""
    repeats = as_shape(reps)
    x = _at_least(A, len(repeats))
    return new_array(build.tile(graph(), x.value, with_rank(repeats, x.ndim)))


@traced()
def repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    """`numpy.repeat`, with one count for all elements."""
    x, axis = along(a, axis)
    counts = [
        as_size(repeats, "repeats") if other == axis + 1 else 1 for other in range(x.ndim + 1)
    ]
    tiled = build.tile(graph(), expand_dims(x, axis + 1).value, counts)
    shape = [size * count for size, count in zip(x.value.shape, counts[1:], strict=True)]
    return new_array(build.reshape(graph(), tiled, shape))


@traced()
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    """`numpy.roll`, along one axis or over the flattened array."""
    x, axis = along(a, axis)
    size = x.value.shape[axis]
    moved = sym.clamp(sym.remainder(as_size(shift, "shift"), size), 0, size)
    tail = build.narrow(graph(), x.value, axis, size - moved, moved)
    head = build.narrow(graph(), x.value, axis, 0, size - moved)
    rolled = graph().add(ops.Concat(axis), tail, head)
    return new_array(build.reshape(graph(), rolled, as_tensor(a).value.shape))


@traced()
def diff(a: Any, n: int = 1, axis: Any = -1) -> Tensor:
    """`numpy.diff`."""
    x, axis = along(a, axis)
    for _ in range(as_axis(n)):
        later, earlier = (
            getitem(x, (*[slice(None)] * axis, s)) for s in (slice(1, None), slice(-1))
        )
        x = TRACED["not_equal" if x.dtype == bool else "subtract"](later, earlier)
    return x


@traced()
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`numpy.pad` in the modes constant, edge, reflect, symmetric and wrap."""
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise refusal(f"traced pad has no mode {mode!r}")
    x = as_tensor(array)
    flat = as_shape(ravel(broadcast_to(pad_width, (x.ndim, 2))))
    fill = converted(as_tensor(constant_values), x.dtype) if mode == "constant" else mode
    return new_array(
        build.pad(graph(), x.value, list(zip(flat[::2], flat[1::2], strict=True)), fill)
    )


@traced()
def triu(m: Any, k: Any = 0) -> Tensor:
    """`numpy.triu`."""
    return new_array(
        build.triangle(graph(), as_tensor(m).value, asarray(k, np.int64).value, upper=True)
    )


@traced()
def tril(m: Any, k: Any = 0) -> Tensor:
    """`numpy.tril`."""
    return new_array(
        build.triangle(graph(), as_tensor(m).value, asarray(k, np.int64).value, upper=False)
    )


@traced()
def on_device(x: Any, device: str) -> Tensor:
    """`x`, computed on `device`: "cpu", "cuda" or "cuda:N"."""
    return _placed(ops.OnDevice(device_name(device, graph().location)), x)


@traced()
def device_copy(x: Any, device: str, *, source: str | None = None) -> Tensor:
    """A copy of `x` on `device`, where what reads it then runs. `x` is computed on `source`."""
    origin = None if source is None else device_name(source, graph().location)
    return _placed(ops.DeviceCopy(device_name(device, graph().location), origin), x)


def _placed(op: ops.OnDevice | ops.DeviceCopy, item: Any) -> Tensor:
    x = as_tensor(item)
    return Tensor(Storage(graph().add(op, x.value)), is_scalar=x.is_scalar, is_number=x.is_number)
