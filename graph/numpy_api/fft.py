"""`numpy.fft`, by the loops through which NumPy itself calls pocketfft: n log n at any length."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import symbolic as sym
from ..builders.numpy_loops import fourier
from ..symbolic import Int
from ..tracing.operands import as_axes, as_shape, as_size
from ..tracing.promotion import converted
from ..tracing.recorder import graph, require_native
from ..tracing.storage import Order
from .arguments import ArrayLike, AxesLike, IntLike, ShapeLike
from .creation import arange
from .dispatch import Array, as_array, new_array, traced
from .views import moveaxis

#: The norm under which the other direction scales as this one would.
_SWAPPED = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform(
    name: str, a: ArrayLike, n: IntLike | None, axis: IntLike, norm: str | None
) -> Array:
    require_native(norm in _SWAPPED, f"with {norm=}")
    x = moveaxis(a, axis, -1)
    real = np.result_type(x.real.dtype, 1.0)
    require_native(real in (np.float32, np.float64), f"for {x.dtype}")
    graph().require(int(name != "rfft" or x.dtype.kind != "c"), "expected real numbers")
    whole, size = np.result_type(real, 1j), x.value.shape[-1]
    points: Int = as_size(n, "n") if n is not None else 2 * size - 2 if name == "irfft" else size
    count = as_array(sym.maximum(points, 1)).astype(real)
    divides = _SWAPPED[norm] if name[0] == "i" else norm
    scale = {"ortho": 1 / np.sqrt(count), "forward": 1 / count}.get(divides or "", 1)
    signal = converted(x, real if name == "rfft" else whole)
    result = fourier(graph(), name, signal, points, converted(as_array(scale), real))
    return moveaxis(new_array(result), -1, axis)


def _many(name: str, a: ArrayLike, s: ShapeLike | None, axes: AxesLike, norm: str | None) -> Array:
    """Transforms along several axes. A real transform is along the last of `axes`."""
    x = as_array(a)
    sizes = None if s is None else as_shape(s)
    chosen = (
        as_axes(range(-(x.ndim if sizes is None else len(sizes)), 0) if axes is None else axes)
        or []
    )
    graph().require(
        int(sizes is None or len(sizes) == len(chosen)), "expected a size for each axis"
    )
    names = [name.replace("r", "")] * (len(chosen) - 1) + [name]
    steps = list(zip(names, sizes or [None] * len(chosen), chosen, strict=False))
    for step, n, axis in steps if name == "irfft" else steps[::-1]:
        n = None if n is None else sym.select(sym.equal(n, -1), x.value.shape[axis], n)
        x = _transform(step, x, n, axis, norm)
    return x


def _define(name: str) -> None:
    def one(
        a: ArrayLike, n: IntLike | None = None, axis: IntLike = -1, norm: str | None = None
    ) -> Array:
        return _transform(name, a, n, axis, norm)

    def two(
        a: ArrayLike, s: ShapeLike | None = None, axes: AxesLike = (-2, -1), norm: str | None = None
    ) -> Array:
        return _many(name, a, s, axes, norm)

    def every(
        a: ArrayLike, s: ShapeLike | None = None, axes: AxesLike = None, norm: str | None = None
    ) -> Array:
        return _many(name, a, s, axes, norm)

    natives: dict[str, Any] = {name: one, f"{name}2": two, f"{name}n": every}
    for title, native in natives.items():
        native.__name__ = title
        traced(getattr(np.fft, title), order=Order.LIKE)(native)


for _name in "fft", "ifft", "rfft", "irfft":
    _define(_name)


@traced(np.fft.hfft, order=Order.LIKE)
def hfft(
    a: ArrayLike, n: IntLike | None = None, axis: IntLike = -1, norm: str | None = None
) -> Array:
    return _transform("irfft", as_array(a).conj(), n, axis, _SWAPPED.get(norm, norm))


@traced(np.fft.ihfft, order=Order.LIKE)
def ihfft(
    a: ArrayLike, n: IntLike | None = None, axis: IntLike = -1, norm: str | None = None
) -> Array:
    return _transform("rfft", a, n, axis, _SWAPPED.get(norm, norm)).conj()


@traced(np.fft.fftfreq)
def fftfreq(n: IntLike, d: ArrayLike = 1.0, device: str | None = None) -> Array:
    count, index = as_size(n, "n"), arange(n)
    return np.where(index < (count + 1) // 2, index, index - count) * (1 / (as_array(count) * d))


@traced(np.fft.rfftfreq)
def rfftfreq(n: IntLike, d: ArrayLike = 1.0, device: str | None = None) -> Array:
    count = as_size(n, "n")
    return arange(count // 2 + 1) * (1 / (as_array(count) * d))


def _shifted(a: ArrayLike, axes: AxesLike, sign: int) -> Array:
    x = as_array(a)
    chosen = as_axes(range(x.ndim) if axes is None else axes) or []
    return np.roll(x, [x.value.shape[axis] // 2 * sign for axis in chosen], chosen)


@traced(np.fft.fftshift, order=Order.LIKE)
def fftshift(x: ArrayLike, axes: AxesLike = None) -> Array:
    return _shifted(x, axes, 1)


@traced(np.fft.ifftshift, order=Order.LIKE)
def ifftshift(x: ArrayLike, axes: AxesLike = None) -> Array:
    return _shifted(x, axes, -1)
