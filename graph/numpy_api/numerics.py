"""Traced elementwise functions that are not ufuncs, and differences, integrals and filters."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import symbolic as sym
from ..shapes import integer_range
from ..symbolic import Int
from ..tracing.operands import as_axes, as_axis, as_tensor
from ..tracing.promotion import HugeInteger, complex_of, converted
from ..tracing.recorder import graph, recorder, require_native, users_line
from ..tracing.storage import Order
from ..tracing.tensor import Tensor
from .arguments import ArrayLike, AxesLike, IntLike
from .dispatch import Array, as_array, new_array, new_result, traced
from .joining import pad
from .ufuncs import apply, as_floats, promoted, select
from .views import along, at_least, moveaxis, sliced, sliding_window_view


@traced(np.where, order=Order.LIKE)
def where(condition: ArrayLike, *choices: ArrayLike) -> Any:
    if not choices:
        return np.nonzero(as_array(condition))
    graph().require(int(len(choices) == 2), "expected both choices or neither")
    tensors = list(map(as_tensor, choices))
    dtype = np.result_type(*(t.plain_type() if t.is_number else t.dtype for t in tensors))
    a, b = (converted(tensor, dtype) for tensor in tensors)
    return new_array(select(converted(as_tensor(condition), bool), a, b))


@traced(np.select)
def select_first(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    graph().require(int(0 < len(condlist) == len(choicelist)), "expected a choice per condition")
    result, *choices = map(new_array, promoted(default, *choicelist))
    for condition, choice in zip(list(condlist)[::-1], choices[::-1], strict=True):
        require_native(as_tensor(condition).dtype == bool, "for conditions that are not boolean")
        result = where(condition, choice, result)
    return result


@traced(np.clip, order=Order.LIKE)
def clip(
    a: ArrayLike,
    a_min: Array = None,
    a_max: Array = None,
    *,
    min: Array = None,
    max: Array = None,
) -> Array:
    result = new_result(as_tensor(a).value)
    dtype = result.dtype
    require_native(dtype.kind != "c", "for complex numbers")
    for ufunc, bound in (
        (np.maximum, a_min),
        (np.maximum, min),
        (np.minimum, a_max),
        (np.minimum, max),
    ):
        if bound is None:
            continue
        if dtype.kind in "iu" and as_tensor(bound).plain_type is int:
            bound = _within(as_tensor(bound), dtype, ufunc is np.maximum)
        result = ufunc(result, bound)
    return result


def _within(bound: Array, dtype: np.dtype, is_lower: bool) -> Array:
    """Clamps a Python integer that `np.clip` has as a bound to the range of `dtype`."""
    low, high = integer_range(dtype)
    if isinstance(bound, HugeInteger):
        return builtins.max(bound.exact, low) if is_lower else builtins.min(bound.exact, high)
    least, most = integer_range(bound.dtype)
    limit = builtins.max(low, least) if is_lower else builtins.min(high, most)
    return type(bound).of(
        apply("maximum" if is_lower else "minimum", bound.value, limit), is_number=True
    )


@traced(np.round, np.around, order=Order.LIKE)
def round(a: ArrayLike, decimals: IntLike = 0) -> Array:
    """`numpy.round`: halves go to the even neighbour."""
    x, decimals = as_array(a), as_axis(decimals)
    if x.dtype.kind == "c":
        return new_result(complex_of(round(x.real, decimals).value, round(x.imag, decimals).value))
    if x.dtype.kind in "iu" and decimals >= 0:
        return new_result(x.value)
    if not decimals:
        return np.rint(x)
    there, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return new_result(apply(back, apply("rint", apply(there, as_floats(x), scale)), scale)).astype(
        x.dtype
    )


@traced(np.angle, order=Order.LIKE)
def angle(z: ArrayLike, deg: bool = False) -> Array:
    x = as_array(z)
    radians = np.arctan2(x.imag, x.real) if x.dtype.kind == "c" else np.arctan2(0, x)
    return radians * (180 / np.pi) if deg else radians


@traced(np.sinc, order=Order.LIKE)
def sinc(x: ArrayLike) -> Array:
    y = as_array(x) * np.pi
    quotient = as_array(np.where(y == 0, 1, np.sin(y) / y)).value
    return new_result(*recorder().differentiated_as([as_array(x).value], [quotient], "sinc"))


@traced(np.isposinf, order=Order.LIKE)
def isposinf(x: ArrayLike) -> Array:
    return np.isinf(as_array(x)) & ~np.signbit(as_array(x))


@traced(np.isneginf, order=Order.LIKE)
def isneginf(x: ArrayLike) -> Array:
    return np.isinf(as_array(x)) & np.signbit(as_array(x))


@traced(np.nan_to_num, order=Order.LIKE)
def nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    array = as_array(x)
    require_native(array.dtype.kind != "c" and copy, "for complex numbers, or in place")
    result = new_result(array.value)
    if array.dtype.kind == "f":
        most = np.finfo(array.dtype).max
        infinities = most if posinf is None else posinf, -most if neginf is None else neginf
        tests: Any = np.isnan, isposinf, isneginf
        for test, stand_in in zip(tests, (nan, *infinities), strict=True):
            result = np.where(test(array), as_array(stand_in).astype(array.dtype), result)
    return result[()]


@traced(np.isclose, order=Order.LIKE)
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    given: list[Array] = [as_tensor(a), as_tensor(b)]
    x, y = given[0], given[1] * 1.0
    is_near = (np.abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | np.equal(x, y)
    return is_near | np.isnan(x) & np.isnan(y) if equal_nan else is_near


@traced(np.allclose)
def allclose(a: ArrayLike, b: ArrayLike, *args: Any, **options: Any) -> Array:
    return isclose(a, b, *args, **options).all().item()


@traced(np.array_equal)
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    x, y = as_array(a1), as_array(a2)
    if x.ndim != y.ndim:
        return False
    pairs = list(zip(x.value.shape, y.value.shape, strict=True))
    shared = (..., *(slice(sym.minimum(*pair)) for pair in pairs))
    x, y = x[shared], y[shared]
    same = (x == y) | np.isnan(x) & np.isnan(y) if equal_nan else x == y
    return (same.all() & (as_array(sym.every(*(sym.equal(*pair) for pair in pairs))) != 0)).item()


@traced(np.diff)
def diff(
    a: ArrayLike,
    n: IntLike = 1,
    axis: AxesLike = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    (x, axis), count = along(a, axis), as_axis(n)
    require_native(count or isinstance(a, Tensor), "of order 0, which gives its very argument")
    graph().require(int(count >= 0), "expected an order of at least 0")
    if count and (prepend is not None or append is not None):
        edge = [1 if other == axis else size for other, size in enumerate(x.value.shape)]
        parts = [as_array(part) for part in (prepend, x, append) if part is not None]
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(count):
        later, earlier = sliced(x, axis, 1, None), sliced(x, axis, -1)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@traced(np.gradient, order=Order.LIKE)
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: AxesLike = None, edge_order: IntLike = 1
) -> Any:
    y, order = new_result(as_floats(f)), as_axis(edge_order)
    axes = graph().axes(as_axes(range(y.ndim) if axis is None else axis) or (), y.ndim)
    spacings = varargs if len(varargs) == len(axes) else list(varargs or [1.0]) * len(axes)
    is_shared = len(varargs) != 1 or len(axes) == 1 or not as_tensor(varargs[0]).ndim
    is_valid = is_shared and len(spacings) == len(axes) and order in (1, 2)
    graph().require(int(is_valid), "expected a spacing for each axis, and edge_order 1 or 2")
    slopes = [
        moveaxis(_slope(moveaxis(y, a, -1), as_tensor(spacing), order), -1, a).astype(y.dtype)
        for a, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slope(y: Array, spacing: Array, order: int) -> Array:
    """Returns `np.gradient` along the last axis, from the parabola through each three points."""
    size = y.value.shape[-1]
    graph().require(sym.less(order, size), f"expected at least {order + 1} points, got {{}}", size)

    def parabolas(heights: Array, widths: Array) -> tuple[Array, Array]:
        """Returns each parabola's slope at its middle point, and half its second derivative."""
        chords = diff(heights) / widths
        bends = diff(chords) / (widths[:-1] + widths[1:])
        return chords[..., :-1] + bends * widths[:-1], bends

    if not spacing.ndim:
        middle = (y[..., 2:] - y[..., :-2]) / (spacing * 2.0)
        gaps = np.broadcast_to(as_array(spacing), size - 1)
    else:
        graph().require(sym.equal(spacing.value.size, size), "expected a coordinate for each point")
        gaps = diff(new_result(as_floats(spacing)))
        middle = parabolas(y, gaps)[0]
    first, last = diff(y[..., :2]) / gaps[0], diff(y[..., -2:]) / gaps[-1]
    if order == 2:
        first = first - parabolas(y[..., :3], gaps[:2])[1] * gaps[0]
        last = last + parabolas(y[..., -3:], gaps[-2:])[1] * gaps[-1]
    return np.concatenate([first, middle, last], -1)


@traced(np.trapezoid)
def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: AxesLike = -1
) -> Array:
    heights, axis = along(y, axis)
    if x is not None:
        points = as_array(x)
        dx = (
            moveaxis(at_least(diff(points), heights.ndim), -1, axis)
            if points.ndim == 1
            else diff(points, 1, axis - heights.ndim)
        )
    return ((sliced(heights, axis, 1, None) + sliced(heights, axis, -1)) * dx / 2.0).sum(axis)


@traced(np.interp, order=Order.C)
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: Array = None,
    right: Array = None,
) -> Array:
    at, points, heights = (as_array(a).astype(np.float64) for a in (x, xp, fp))
    require_native(as_array(fp).dtype.kind != "c", "for complex numbers")
    size = points.value.size
    fits = points.ndim == heights.ndim == 1 and sym.equal(size, heights.value.size)
    graph().require(sym.every(fits, sym.less(0, size)), "expected xp and fp of one length above 0")
    low = np.maximum(np.searchsorted(points, at, "right") - 1, 0)
    high = np.minimum(low + 1, size - 1)
    (x0, y0), (x1, y1) = ((points[i], heights[i]) for i in (low, high))
    slope = (y1 - y0) / (x1 - x0)
    # Between infinities one end may give a number where the other does not.
    y = slope * (at - x0) + y0
    y = np.where(np.isnan(y), slope * (at - x1) + y1, y)
    y = np.where((at == x0) | np.isnan(y) & (y0 == y1), y0, y)
    y = np.where(at < points[0], heights[0] if left is None else left, y)
    y = np.where(at > points[-1], heights[-1] if right is None else right, y)
    return np.where(np.isnan(at) & (as_array(size) > 1), at, y)[()]


@traced(np.polyval)
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    at = as_array(x)
    result = np.zeros_like(at)
    for coefficient in as_array(p):
        result = result * at + coefficient
    return result


@traced(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    return _sliding_sums(at_least(a, 1), at_least(v, 1)[::-1], mode, 1)


@traced(np.correlate)
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    return _sliding_sums(as_array(a), as_array(v).conj(), mode, 0)


def _sliding_sums(a: Array, v: Array, mode: str, reverses: int) -> Array:
    """Returns the dot product of `v` with each window of `a`.

    As in NumPy, the shorter one slides.
    """
    require_native(mode in ("full", "same", "valid"), f"with {mode=}")
    graph().require(int(a.ndim == v.ndim == 1), "expected vectors")
    m, n = a.value.size, v.value.size
    shorter, longer = sym.minimum(m, n), sym.maximum(m, n)
    graph().require(sym.less(0, shorter), "expected at least one element in each")
    swaps, dtype = sym.less(m, n), np.result_type(a.dtype, v.dtype)
    # The whole result is a convolution, in which the operands may change places.
    if sym.is_data_dependent(swaps):
        both = np.concatenate([a, v[::-1]])
        signal = both[sym.select(swaps, m, 0) :][:longer]
        taps = both[sym.select(swaps, 0, m) :][:shorter][::-1]
    elif graph().shapes.guard(swaps, f"{users_line()}: the shorter operand slides"):
        signal, taps, longer, shorter = v[::-1], a[::-1], n, m
    else:
        signal, taps, longer, shorter = a, v, m, n
    inside = (sliding_window_view(signal, shorter) * taps).sum(1, dtype)
    if mode == "valid":
        return inside
    reach = sym.maximum(shorter - 1, 0)

    def overhanging(end: Array, widths: tuple[Int, Int]) -> Array:
        def windows(x: Array) -> Array:
            return sliding_window_view(pad(x, widths), shorter)

        # The padding's zeros must not meet an infinite tap.
        return np.where(windows(np.ones_like(end, bool)), windows(end) * taps, 0).sum(1, dtype)

    head = overhanging(signal[:shorter], (reach, 0))[:-1]
    tail = overhanging(signal[longer - shorter :], (0, reach))[1:]
    if mode == "same":
        start = (shorter - sym.select(swaps, reverses, 1)) // 2
        head, tail = head[start:], tail[:start]
    return np.concatenate([head, inside, tail])
