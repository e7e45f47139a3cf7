"""Log-softmax, as ONNX, `tl.ops` and SciPy's traced form all compute it."""

from __future__ import annotations

from collections.abc import Sequence

from .terms import Term


def log_softmax(x: Term, axes: Sequence[int], *, as_scipy: bool = False) -> Term:
    """Returns `log(softmax(x))` along `axes`, accurate also for a probability near 1.

    A row with +inf gives only NaN, as in ONNX. `as_scipy` gives SciPy's results instead: -inf for
    the rest of such a row, and 0 for a probability that rounds to 1.
    """
    peak = x.reduce("maximum", axes)
    if as_scipy:
        shifted = x - peak.apply("isinf").choose(0, peak)
        return shifted - shifted.apply("exp").reduce("add", axes).apply("log")
    shifted = x - peak
    return shifted - log_sum_exp_of_shifted(shifted, axes)


def log_sum_exp_of_shifted(shifted: Term, axes: Sequence[int]) -> Term:
    """Returns `log(sum(exp(shifted)))` along `axes`, for rows whose maximum is 0.

    The maxima are counted apart, since small terms would be lost beside their 1. Subtracting that
    1, unlike selecting 0 in its place, keeps the derivatives right where maxima tie.
    """
    ones = shifted.apply("equal", 0).cast(shifted.dtype)
    rest = (shifted.apply("exp") - ones).reduce("add", axes)
    return (rest + (ones.reduce("add", axes) - 1)).apply("log1p")
