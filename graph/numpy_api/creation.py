"""Traced functions that make and copy arrays, and those that only look at one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.device_names import device_name
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..contents import numbers
from ..ir import Value
from ..layout import Layout
from ..ops.elementwise import convert
from ..tracing.operands import as_shape, as_size, as_tensor
from ..tracing.promotion import converted, result_dtype
from ..tracing.recorder import graph, require_native
from ..tracing.storage import Order, Storage
from ..tracing.tensor import Tensor
from .arguments import ArrayLike, DTypeLike, IntLike, ShapeLike
from .dispatch import TRACED, Array, as_array, new_array, new_result, own_op, traced
from .views import at_least, broadcast_arrays, diagonal, diagonal_of, flattened, moveaxis


def exemplar(item: object) -> Array:
    """Returns a real object of the type, dtype and rank that plain Python would have for `item`."""
    if not isinstance(item, Tensor):
        return item
    return item.plain_type(1) if item.is_scalar else np.ones((1,) * item.ndim, item.dtype)


def _by_exemplars(function: Callable[..., Any]) -> None:
    TRACED[function] = lambda *args, **kwargs: function(*map(exemplar, args), **kwargs)


for _function in (
    *(np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj),
    *(np.isscalar, np.iterable, np.finfo, np.iinfo),
):
    _by_exemplars(_function)
TRACED[np.shape] = lambda a: as_tensor(a).shape
TRACED[np.ndim] = lambda a: as_tensor(a).ndim
TRACED[np.size] = lambda a, axis=None: as_tensor(a).size if axis is None else np.shape(a)[axis]


def _laid_out(value: Value, order: str | None) -> Array:
    """Returns a new array in memory order "C" or "F". For "K", `traced(order=...)` decides."""
    if (order := (order or "K").upper()) == "K":
        return new_array(value)
    require_native(order in ("C", "F"), f"with order={order!r}")
    step = 1 if order == "C" else -1
    dense = Layout.dense(value.shape[::step]).strides[::step]
    return Tensor(Storage(value, strides=tuple(s * value.dtype.itemsize for s in dense)))


@traced(np.copy, order=Order.LIKE)
def copy(a: ArrayLike, order: str = "K", subok: bool = False) -> Array:
    """Copies an array to a buffer of its own, as `numpy.copy` does.

    No optimisation removes the copy.

    Parameters
    ----------
    a : array_like
        The input, of any dtype.
    order : {"K", "C", "F"}, default "K"
        The memory order of the copy. "K" keeps that of `a`.
    subok : bool, default False
        Ignored: the result is always a plain array.

    Returns
    -------
    ndarray
        The copy.

    Examples
    --------
    >>> a = np.arange(3)
    >>> b = tl.ops.copy(a)
    >>> b, np.shares_memory(a, b)
    (array([0, 1, 2]), False)
    """
    return _laid_out(graph().add(ops.Copy(), as_tensor(a).value), order)


@traced(np.array, order=Order.LIKE)
def array(
    object: ArrayLike,
    dtype: DTypeLike = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Array:
    x = as_tensor(object)
    if not copy and x is object and not x.is_scalar and (dtype is None or x.dtype == dtype):
        if order == "C":
            return at_least(x.reshaped(x.value.shape, needs_contiguous=True), ndmin)
        if order == "F":
            return at_least(array(x.T, copy=None, order="C").T, ndmin)
        return at_least(x, ndmin)
    made = _laid_out(converted(x, x.dtype if dtype is None else dtype), order)
    return at_least(made, ndmin)


@traced(np.asarray, np.asanyarray, order=Order.LIKE)
def asarray(
    a: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
) -> Array:
    """`numpy.asarray`. The result for a constant is a copy, which may be written to."""
    return array(a, dtype, copy=copy, order=order)


@traced(np.ascontiguousarray)
def ascontiguousarray(a: ArrayLike, dtype: DTypeLike = None) -> Array:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@traced(np.asfortranarray)
def asfortranarray(a: ArrayLike, dtype: DTypeLike = None) -> Array:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@traced(np.from_dlpack, order=Order.LIKE)
def from_dlpack(x: ArrayLike, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    return array(x, copy=copy)


@traced(np.astype, order=Order.LIKE)
def astype(
    x: ArrayLike, dtype: DTypeLike, *, copy: bool = True, device: str | None = None
) -> Array:
    return as_array(x).astype(dtype, copy=copy)


@traced(np.full, order=Order.C)
def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = "C",
    *,
    device: str | None = None,
) -> Array:
    return _laid_out(build.expand(graph(), array(fill_value, dtype).value, as_shape(shape)), order)


@traced(np.zeros, np.empty, order=Order.C)
def zeros(
    shape: ShapeLike, dtype: DTypeLike = None, order: str | None = "C", *, device: str | None = None
) -> Array:
    return full(shape, 0, np.dtype(dtype), order)


@traced(np.ndarray, order=Order.C)
def ndarray(shape: ShapeLike, dtype: DTypeLike = None, *, order: str | None = None) -> Array:
    return zeros(shape, dtype, order)


@traced(np.ones, order=Order.C)
def ones(
    shape: ShapeLike, dtype: DTypeLike = None, order: str = "C", *, device: str | None = None
) -> Array:
    return full(shape, 1, np.dtype(dtype), order)


@traced(np.full_like, order=Order.LIKE)
def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    x = as_tensor(a)
    sizes = x.value.shape if shape is None else as_shape(shape)
    order = "C" if order == "K" and len(sizes) != x.ndim else order
    return full(sizes, fill_value, x.dtype if dtype is None else dtype, order)


@traced(np.zeros_like, np.empty_like, order=Order.LIKE)
def zeros_like(a: ArrayLike, dtype: DTypeLike = None, *args: Any, **options: Any) -> Array:
    return full_like(a, 0, dtype, *args, **options)


@traced(np.ones_like, order=Order.LIKE)
def ones_like(a: ArrayLike, dtype: DTypeLike = None, *args: Any, **options: Any) -> Array:
    return full_like(a, 1, dtype, *args, **options)


@traced(np.arange)
def arange(
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    step: ArrayLike | None = None,
    dtype: DTypeLike = None,
    *,
    device: str | None = None,
) -> Array:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    ends = [as_tensor(end) for end in (start, stop, 1 if step is None else step)]
    kind = result_dtype(ends).kind
    require_native(not any(end.ndim for end in ends), "for ends that are arrays")
    require_native(
        all(end.dtype.kind != "c" and end.dtype != np.uint64 for end in ends),
        "for complex or uint64 ends",
    )
    wide = np.dtype(np.float64 if kind == "f" else np.int64)
    dtype = wide if dtype is None else np.dtype(dtype)
    require_native(dtype.kind in ("f" if kind == "f" else "iuf"), f"for {wide} into {dtype}")
    first, last, stride = (convert(numbers(graph(), end.value, "a range")[0], wide) for end in ends)
    if kind != "f":
        return new_array(build.arange(graph(), first, last, stride, dtype))
    # NumPy steps by the difference of its first two elements, once those are rounded.
    count = build.range_length(graph(), first, last, stride)
    head, rise = (new_result(converted(end, wide)) for end in (ends[0], ends[2]))
    delta = (head + rise).astype(dtype) - head.astype(dtype)
    return arange(count).astype(dtype) * delta + head.astype(dtype)


@traced(np.linspace)
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: IntLike = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike = None,
    axis: IntLike = 0,
    *,
    device: str | None = None,
) -> Array:
    count, ends = as_size(num, "num"), [as_tensor(start), as_tensor(stop)]
    graph().require(sym.at_most(0, count), "expected a count of at least 0, got {}", count)
    wide = result_dtype([*ends, as_tensor(1.0)])
    first, last = (new_result(converted(end, wide)) for end in ends)
    gaps = as_array(count - bool(endpoint))
    step = (last - first) / np.maximum(gaps, 1).astype(wide)
    index = arange(count).reshape(count, *[1] * step.ndim)
    points = index.astype(wide) * step + first
    if endpoint:
        points = np.where((index == gaps) & (gaps > 0), last, points)
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
    points = moveaxis(points, 0, axis)
    return (points, np.where(gaps > 0, step, np.nan)[()]) if retstep else points


@traced(np.logspace)
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: IntLike = 50,
    endpoint: bool = True,
    base: Array = 10.0,
    dtype: DTypeLike = None,
) -> Array:
    require_native(not as_tensor(base).ndim, "for an array of bases")
    powers = np.power(base, linspace(start, stop, num, endpoint))
    return powers if dtype is None else powers.astype(dtype)


@traced(np.meshgrid, order=Order.C)
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    require_native(copy and indexing in ("xy", "ij"), f"with copy={copy} and {indexing=}")
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    grids = [
        flattened(x).reshape([-1 if other == axis else 1 for other in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(new_array(grid.value) for grid in (grids if sparse else broadcast_arrays(*grids)))


def grid(index: slice | tuple[slice, ...], sparse: bool) -> Array:
    """Returns `np.ogrid[index]` if `sparse`, and otherwise `np.mgrid[index]`."""
    lines = [line_of(part) for part in (index if isinstance(index, tuple) else [index])]
    if not isinstance(index, tuple):
        return lines[0]
    dtype = result_dtype(lines)
    grids = meshgrid(*(line.astype(dtype) for line in lines), sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)


def line_of(part: slice) -> Array:
    """Returns the points that a slice means in `np.mgrid` or `np.r_`. A complex step is a count."""
    start = 0 if part.start is None else part.start
    if part.step is not None and as_tensor(part.step).dtype.kind == "c":
        return linspace(start, part.stop, as_array(abs(part.step)).astype(int))
    return arange(start, part.stop, part.step)


@traced(np.indices, order=Order.C)
def indices(dimensions: ShapeLike, dtype: DTypeLike = int, sparse: bool = False) -> Array:
    lines = (arange(size, dtype=dtype) for size in as_shape(dimensions))
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)


@traced(np.eye, order=Order.C)
def eye(
    N: IntLike,  # noqa: N803
    M: IntLike | None = None,  # noqa: N803
    k: IntLike = 0,
    dtype: DTypeLike = float,
    *,
    device: str | None = None,
) -> Array:
    return (arange(N)[:, None] + k == arange(N if M is None else M)).astype(dtype)


@traced(np.identity, order=Order.C)
def identity(n: IntLike, dtype: DTypeLike = None) -> Array:
    return eye(n, dtype=np.dtype(dtype))


@traced(np.tri, order=Order.C)
def tri(N: IntLike, M: IntLike | None = None, k: IntLike = 0, dtype: DTypeLike = float) -> Array:  # noqa: N803
    return (arange(N)[:, None] + k >= arange(N if M is None else M)).astype(dtype)


def _below(x: Array, k: IntLike) -> Array:
    sizes = x.value.shape[-2:]
    return tri(sizes[0], sizes[-1], k, bool)


@traced(np.tril)
def tril(m: ArrayLike, k: IntLike = 0) -> Array:
    x = as_array(m)
    return np.where(_below(x, k), x, np.zeros((), x.dtype))


@traced(np.triu)
def triu(m: ArrayLike, k: Array = 0) -> Array:
    x = as_array(m)
    return np.where(_below(x, k - 1), np.zeros((), x.dtype), x)


@traced(np.diag)
def diag(v: ArrayLike, k: IntLike = 0) -> Array:
    x, offset = as_array(v), as_size(k, "k")
    graph().require(int(x.ndim in (1, 2)), "expected a vector or a matrix")
    if x.ndim == 2:
        return diagonal(x, k)
    side = x.value.size + sym.maximum(offset, -offset)
    matrix = zeros((side, side), x.dtype)
    diagonal_of(matrix, offset)[...] = x
    return matrix


@own_op
def on_device(x: ArrayLike, device: str) -> Array:
    """Asks that the operation which makes `x` run on a device.

    Parameters
    ----------
    x : array_like
        A value in a function under `tl.jit`.
    device : str
        "cpu", "cuda" or "cuda:N".

    Returns
    -------
    ndarray
        The elements of `x`.

    Examples
    --------
    >>> @tl.jit
    ... def f(x):
    ...     return tl.ops.on_device(x * 2, "cpu") + 1
    >>> f(np.arange(3))
    array([1, 3, 5])
    """
    return _placed(ops.OnDevice(device_name(device, graph().location)), x)


@own_op
def device_copy(x: ArrayLike, device: str, *, source: str | None = None) -> Array:
    """Copies an array to a device, where the operations that read the copy then run.

    Parameters
    ----------
    x : array_like
        A value in a function under `tl.jit`.
    device : str
        "cpu", "cuda" or "cuda:N".
    source : str, optional
        The device on which `x` is to be computed.

    Returns
    -------
    ndarray
        The elements of `x`, on `device`.

    Examples
    --------
    >>> @tl.jit
    ... def f(x):
    ...     return tl.ops.device_copy(x * 2, "cpu") + 1
    >>> f(np.arange(3))
    array([1, 3, 5])
    """
    origin = None if source is None else device_name(source, graph().location)
    return _placed(ops.DeviceCopy(device_name(device, graph().location), origin), x)


def _placed(op: ops.OnDevice | ops.DeviceCopy, item: object) -> Tensor:
    x = as_tensor(item)
    return Tensor(Storage(graph().add(op, x.value)), is_scalar=x.is_scalar, is_number=x.is_number)
