"""The traced forms of `scipy.special` and `scipy.fft`, and the registration of all of SciPy's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import symbolic as sym
from ..builders import softmax as softmaxes
from ..builders.terms import Term
from ..numpy_api.creation import arange
from ..numpy_api.dispatch import TRACED, Array, as_array, new_array, traced
from ..numpy_api.ufunc_methods import reduced_axes
from ..tracing.operands import as_axes
from ..tracing.recorder import graph, recorder, require_native
from ..tracing.storage import Order
from . import scipy_linalg

# Beyond this many elements, SciPy's own transforms win back the cost of calling them.
_MOST_ELEMENTS = 512


def _floats(item: Any) -> Array:
    x = as_array(item)
    require_native(x.dtype.char in "fdlq" and x.ndim, f"for a scalar or {x.dtype}")
    graph().require(sym.less(0, x.value.size), "expected at least one element")
    return x.astype(float) if x.dtype.kind == "i" else x


def logsumexp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    """Traces `scipy.special.logsumexp`.

    The largest terms are counted apart, so that small ones are not lost beside them.
    """
    x = _floats(a)
    peak = x.max(axis, keepdims=True)
    count = (x == peak).astype(x.dtype).sum(axis, keepdims=True)
    rest = np.where(x == peak, 0, np.exp(x - peak)).sum(axis, keepdims=True)
    total = np.where(np.isfinite(peak), np.log1p(rest / count) + np.log(count) + peak, peak)
    total = new_array(*recorder().differentiated_as([x.value], [total.value], "logsumexp"))
    return total if keepdims else total.squeeze(tuple(as_axes(axis) or range(x.ndim)))[()]


def softmax(x: Any, axis: Any = None) -> Array:
    weights = np.exp((x := _floats(x)) - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Array:
    logits = Term(graph(), (x := _floats(x)).value)
    return new_array(softmaxes.log_softmax(logits, reduced_axes(x, axis), as_scipy=True).value)


def _transform(name: str) -> Callable[..., Array]:
    def native(x: Any, *args: Any, workers: Any = None, **options: Any) -> Array:
        signal = as_array(x)
        require_native(len(args) <= 3 and not options.pop("overwrite_x", False), "for this call")
        require_native(signal.dtype.char not in "egG", f"for {signal.dtype}")
        signal = signal.astype(float) if signal.dtype.kind in "biu" else signal
        return getattr(np.fft, name)(signal, *args, **options)

    native.__name__ = name
    return native


def _cosine(x: Any, type: int, n: Any, axis: Any, norm: str | None, is_inverse: bool) -> Array:
    """Traces a discrete cosine transform of type 2 or 3, by Makhoul's method.

    That is a Fourier transform of the even samples followed by the odd ones reversed.
    """
    require_native(type in (2, 3) and n is None, "but for types 2 and 3 of the whole length")
    require_native(norm in (None, "backward", "ortho", "forward"), f"with {norm=}")
    signal = np.moveaxis(_floats(x), axis, -1)
    recorder().prefer_python(sym.less(_MOST_ELEMENTS, signal.value.size))
    count, k = as_array(signal.shape[-1]), arange(signal.value.shape[-1])
    turns = np.exp(k * (-0.5j * np.pi / count))
    scale: Array = np.where(k == 0, np.sqrt(0.5), 1.0) if norm == "ortho" else 1.0
    divisor = {"ortho": np.sqrt(2.0 * count), "backward" if is_inverse else "forward": 2.0 * count}
    scale = scale / divisor.get(norm or "backward", 1.0)
    places = np.where(k % 2 == 0, k // 2, count - 1 - k // 2)
    if (type == 2) != is_inverse:
        folded = np.concatenate([signal[..., ::2], signal[..., 1::2][..., ::-1]], -1)
        result = 2 * scale * (np.fft.fft(folded) * turns).real
    else:
        weights = np.where(k == 0, 2.0 if norm == "ortho" else 1.0, 2.0) * scale
        result = np.fft.fft(signal * weights * turns).real[..., places]
    return np.moveaxis(result.astype(signal.dtype), -1, axis)


def dct(x: Any, type: int = 2, n: Any = None, axis: Any = -1, norm: str | None = None) -> Array:
    return _cosine(x, type, n, axis, norm, is_inverse=False)


def idct(x: Any, type: int = 2, n: Any = None, axis: Any = -1, norm: str | None = None) -> Array:
    return _cosine(x, type, n, axis, norm, is_inverse=True)


_FOURIER = [f"{x}fft{axes}" for x in ("", "i", "r", "ir") for axes in ("", "2", "n")]
_UNREGISTERED: dict[str, tuple[Callable[..., Any], ...]] = {
    "scipy.linalg": scipy_linalg.FUNCTIONS,
    "scipy.special": (log_softmax, logsumexp, softmax),
    "scipy.fft": (dct, idct, *map(_transform, [*_FOURIER, "hfft", "ihfft"])),
}


def register() -> None:
    """Registers the traced forms for those of SciPy's modules that have been imported."""
    for name in _UNREGISTERED.keys() & sys.modules.keys():
        module = sys.modules[name]
        for native in _UNREGISTERED[name]:
            traced(getattr(module, native.__name__), order=Order.LIKE)(native)
        for helper in ("fftfreq", "rfftfreq", "fftshift", "ifftshift") * (name == "scipy.fft"):
            TRACED[getattr(module, helper)] = TRACED[getattr(np.fft, helper)]
        del _UNREGISTERED[name]
