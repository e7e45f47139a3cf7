"""Traced statistics: averages, quantiles, histograms, and the functions that skip NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError, also
from .. import symbolic as sym
from ..tracing.operands import as_size, as_tensor
from ..tracing.promotion import require_true
from ..tracing.recorder import graph, require_native
from . import reductions
from .arguments import ArrayLike, AxesLike, DTypeLike, IntLike
from .creation import exemplar, linspace, zeros
from .dispatch import Array, as_array, new_result, traced
from .ufunc_methods import reduced_axes
from .ufuncs import as_floats
from .views import at_least, broadcast_to, flattened, moveaxis

_VALUE_ERROR = also(InputError, ValueError)
#: How each method of `quantile` rounds a position that lies between two elements.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda position: position,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda position: (np.floor(position) + np.ceil(position)) / 2,
}


def _without_nan(a: ArrayLike, stand_in: float) -> Array:
    x = as_array(a)
    return np.where(np.isnan(x), stand_in, x) if x.dtype.kind in "fc" else x


def _skipping_nan(
    function: Callable[..., Array], plain: Callable[..., Array], stand_in: float
) -> None:
    def skip(a: ArrayLike, *args: Any, **options: Any) -> Array:
        return plain(_without_nan(a, stand_in), *args, **options)

    skip.__name__ = function.__name__
    traced(function)(skip)


_skipping_nan(np.nansum, reductions.sum, 0)
_skipping_nan(np.nanprod, reductions.prod, 1)
_skipping_nan(np.nancumsum, reductions.cumsum, 0)
_skipping_nan(np.nancumprod, reductions.cumprod, 1)


def _extreme(
    plain: Callable[..., Array], worst: float, a: ArrayLike, axis: AxesLike, keepdims: bool
) -> Array:
    x = as_array(a)
    found = plain(_without_nan(x, worst), axis, keepdims=keepdims)
    if x.dtype.kind not in "fc":
        return found
    return np.where(np.isnan(x).all(axis, keepdims=keepdims), np.nan, found)[()]


@traced(np.nanmax)
def nanmax(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return _extreme(reductions.max, -np.inf, a, axis, keepdims)


@traced(np.nanmin)
def nanmin(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return _extreme(reductions.min, np.inf, a, axis, keepdims)


def _position(
    plain: Callable[..., Array], worst: float, a: ArrayLike, axis: AxesLike, keepdims: bool
) -> Array:
    has_numbers = ~np.isnan(as_array(a)).all(axis).any()
    require_true(has_numbers.value, "a slice is all NaN", _VALUE_ERROR)
    return plain(_without_nan(a, worst), axis, keepdims=keepdims)


@traced(np.nanargmax)
def nanargmax(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return _position(reductions.argmax, -np.inf, a, axis, keepdims)


@traced(np.nanargmin)
def nanargmin(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
    return _position(reductions.argmin, np.inf, a, axis, keepdims)


@traced(np.nanmean)
def nanmean(
    a: ArrayLike,
    axis: AxesLike = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    x = as_array(a)
    return reductions.mean(x, axis, dtype, keepdims=keepdims, where=~np.isnan(x) & where)


@traced(np.nanvar)
def nanvar(
    a: ArrayLike,
    axis: AxesLike = None,
    dtype: DTypeLike = None,
    *,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
) -> Array:
    x = as_array(a)
    counted = ~np.isnan(x)
    spread = reductions.var(x, axis, dtype, ddof=ddof, keepdims=keepdims, where=counted)
    if x.dtype.kind not in "fc":
        return spread
    return np.where(counted.sum(axis, keepdims=keepdims) > ddof, spread, np.nan)[()]


@traced(np.nanstd)
def nanstd(a: ArrayLike, axis: AxesLike = None, dtype: DTypeLike = None, **options: Any) -> Array:
    return np.sqrt(nanvar(a, axis, dtype, **options))


def _quantiles(
    function: Callable[..., Array],
    a: ArrayLike,
    q: ArrayLike,
    axis: AxesLike,
    keepdims: bool,
    method: str = "linear",
) -> Array:
    """Computes `function`: NumPy's median, percentile or quantile, or its form that skips NaN."""
    x, name = as_array(a), function.__name__
    require_native(method in _ROUNDINGS and x.dtype.kind in "iuf", f"for {x.dtype} by {method!r}")
    is_median, fractions = "median" in name, as_array(q).astype(np.float64)
    fractions = fractions / 100 if "percentile" in name else fractions
    inside = ((fractions >= 0) & (fractions <= 1)).all()
    require_true(inside.value, f"a {name.removeprefix('nan')} is out of range", _VALUE_ERROR)
    options = {} if is_median else {"q": exemplar(as_tensor(q)), "method": method}
    dtype = function(np.ones(2, x.dtype), **options).dtype

    axes, shape = reduced_axes(x, axis), x.value.shape
    kept, size = (
        [n for a, n in enumerate(shape) if a not in axes],
        sym.product(shape[a] for a in axes),
    )
    rows = moveaxis(x, axes, range(-len(axes), 0)).reshape(sym.product(kept), size)
    counts = size if x.dtype.kind != "f" else (~np.isnan(rows)).sum(1, keepdims=True)
    counts = broadcast_to(counts, (sym.product(kept), 1))
    if not name.startswith("nan"):
        counts = np.where(counts == size, counts, 0)
    # A last column gives the rows that have no numbers something to look up.
    ordered = np.pad(np.sort(rows), [(0, 0), (0, 1)])
    position = _ROUNDINGS[method](np.maximum(counts - 1, 0) * flattened(fractions))
    low, high = (
        np.take_along_axis(ordered, rounding(position).astype(np.int64), 1).astype(dtype)
        for rounding in (np.floor, np.ceil)
    )
    found: Array = low
    if dtype.kind == "f":
        share = (position - np.floor(position)).astype(dtype)
        between = np.where(
            share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share)
        )
        found = np.where(share == 0, low, (low + high) / 2 if is_median else between)
        found = np.where(counts > 0, found, np.nan)
    else:
        graph().require(sym.less(0, size), "expected at least one element")
    sizes = [1 if a in axes else n for a, n in enumerate(shape)] if keepdims else kept
    return new_result(found.T.reshape(*fractions.value.shape, *sizes, 1)[..., 0].value)


def _define_quantiles(function: Callable[..., Array]) -> None:
    def median(a: ArrayLike, axis: AxesLike = None, *, keepdims: bool = False) -> Array:
        return _quantiles(function, a, 0.5, axis, keepdims)

    def quantile(
        a: ArrayLike,
        q: ArrayLike,
        axis: AxesLike = None,
        *,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Array:
        return _quantiles(function, a, q, axis, keepdims, method)

    native: Any = median if "median" in function.__name__ else quantile
    native.__name__ = function.__name__
    traced(function)(native)


for _function in np.median, np.percentile, np.quantile:
    _define_quantiles(_function)
    _define_quantiles(getattr(np, f"nan{_function.__name__}"))


@traced(np.average)
def average(
    a: ArrayLike,
    axis: AxesLike = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Array:
    x = as_array(a)
    if weights is None:
        result = x.mean(axis, keepdims=keepdims)
        total = as_array(reductions.count_along(x, axis)).astype(result.dtype)
    else:
        w, floats = as_array(weights), [np.float64] if x.dtype.kind in "biu" else []
        dtype = np.result_type(x.dtype, w.dtype, *floats)
        if w.ndim != x.ndim:
            require_native(w.ndim == 1 and as_tensor(axis).ndim == 0, "for these weights")
            w = moveaxis(at_least(w, x.ndim), -1, axis)
        total = w.sum(axis, dtype, keepdims=keepdims)
        error = also(InputError, ZeroDivisionError)
        require_true((total != 0).all().value, "the weights sum to zero", error)
        result = np.multiply(x, w, dtype=dtype).sum(axis, keepdims=keepdims) / total
    if not returned:
        return result
    return result, new_result(broadcast_to(total, result.value.shape).value)


@traced(np.cov)
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: ArrayLike | None = None,
    *,
    dtype: DTypeLike = None,
) -> Array:
    given = [as_array(item) for item in (m, y) if item is not None]
    graph().require(int(all(x.ndim <= 2 for x in given)), "expected at most two axes")
    dtype = np.result_type(*(x.dtype for x in given), np.float64) if dtype is None else dtype
    require_native(rowvar or len(given) == 1 or given[1].ndim < 2, "for two sets of columns")
    parts = [at_least(x if rowvar else x.T, 2).astype(dtype) for x in given]
    rows = np.concatenate(parts)
    centred = rows - rows.mean(1, keepdims=True)
    freedom = np.maximum(as_array(rows.shape[1]) - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze((centred @ centred.T.conj() * (1 / freedom)).astype(dtype), _units(rows))


def _units(rows: Array) -> tuple[int, ...]:
    """Returns the axes that `np.cov` squeezes.

    A data-dependent count of variables is taken not to be 1.
    """
    return (0, 1) if graph().shapes.guard(sym.equal(rows.value.shape[0], 1)) else ()


@traced(np.corrcoef)
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike = None
) -> Array:
    c = cov(x, y, rowvar, dtype=dtype)
    require_native(c.dtype.kind == "f", "for complex numbers")
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diag(c))
    return np.clip(c / deviations[:, None] / deviations, -1, 1)


def _tally(bins: Array, weights: ArrayLike | None, count: IntLike, dtype: DTypeLike) -> Array:
    totals = zeros(count, dtype)
    np.add.at(totals, bins, 1 if weights is None else as_array(weights).astype(dtype))
    return totals


@traced(np.bincount)
def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: Array = 0) -> Array:
    bins = as_array(x)
    graph().require(
        int(bins.ndim == 1 and bins.dtype.kind in "biu"), "expected a vector of integers"
    )
    bins = bins.astype(np.int64)
    least, most = bins.min(initial=0), bins.max(initial=-1)
    require_true((least >= 0).value, "expected no negative element", _VALUE_ERROR)
    require_true(as_tensor(minlength >= 0).value, "expected a minlength from 0", _VALUE_ERROR)
    count = np.maximum(most + 1, minlength)
    # With no elements, NumPy gives integers even for weights.
    is_empty = sym.equal(bins.value.size, 0)
    if (
        weights is not None
        and not sym.is_data_dependent(is_empty)
        and graph().shapes.guard(is_empty)
    ):
        return _tally(bins, weights, count, np.int64)
    return _tally(bins, weights, count, np.int64 if weights is None else np.float64)


@traced(np.histogram_bin_edges)
def histogram_bin_edges(
    a: ArrayLike, bins: ArrayLike = 10, range: Any = None, weights: ArrayLike | None = None
) -> Array:
    require_native(not isinstance(bins, str), f"with {bins=}")
    x = flattened(a)
    require_native(x.dtype.kind != "c", "for complex numbers")
    if as_tensor(bins).ndim:
        edges = as_array(bins)
        require_true((edges[:-1] <= edges[1:]).all().value, "the bins must rise", _VALUE_ERROR)
        return new_result(edges.value)
    count = as_size(bins, "bins")
    graph().require(sym.less(0, count), "expected at least one bin")
    floats = new_result(as_floats(x))
    if range is None:
        is_empty = as_array(x.value.size) == 0
        low = np.where(is_empty, 0, floats.min(initial=np.inf))
        high = np.where(is_empty, 1, floats.max(initial=-np.inf))
    else:
        low, high = (as_array(end) + 0.0 for end in range)
    is_valid: Array = np.isfinite(low) & np.isfinite(high) & (low <= high)
    require_true(is_valid.value, "the range must be finite, and rise", _VALUE_ERROR)
    margin = np.where(low == high, 0.5, 0).astype(low.dtype)
    ends = () if range is None else [exemplar(as_tensor(end)) for end in range]
    dtype = np.result_type(x.dtype, *ends)
    return linspace(
        low - margin, high + margin, count + 1, dtype=dtype if dtype.kind == "f" else None
    )


def _even_bins(x: Array, edges: Array, count: Array) -> Array:
    """Returns each element's bin among equal ones, from 1, or 0 if it is outside.

    As in NumPy, the estimate is corrected where rounding has put it one off.
    """
    low, high, last = edges[0], edges[-1], count - 1
    is_inside = (x >= low) & (x <= high)
    estimate = np.where(is_inside, (x - low) / (high - low) * count.astype(x.dtype), 0)
    place = np.minimum(estimate.astype(np.int64), last)
    is_above = (x >= edges[place + 1]) & (place != last)
    return np.where(is_inside, place + 1 - (x < edges[place]) + is_above, 0)


@traced(np.histogram)
def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    x, edges = flattened(a), histogram_bin_edges(a, bins, range)
    count = sym.maximum(edges.value.size - 1, 0)
    # The last bin is closed. Elements below the first and above the last get a bin of their own.
    if as_tensor(bins).ndim:
        places = np.searchsorted(edges, x, "right") - (x == edges[-1])
    else:
        places = _even_bins(x.astype(edges.dtype), edges, as_array(count))
    weights = None if weights is None else flattened(weights)
    dtype = np.dtype(np.int64) if weights is None else weights.dtype
    require_native(dtype.kind in "iuf", f"for weights of {dtype}")
    wide = np.float64 if dtype.kind == "f" else dtype
    counts = _tally(places, weights, count + 2, wide)[1:-1].astype(dtype)
    return (counts / np.diff(edges).astype(float) / counts.sum() if density else counts), edges
