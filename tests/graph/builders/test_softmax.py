"""Log-softmax through each of its three front doors."""

import numpy as np
import pytest
from scipy import special

import thunkline as tl
from support.graphs import make_model, node

INF, NAN = np.inf, np.nan
ROWS = [
    [1, 2, 3],
    [5, 5, -INF],
    [1e4, 0, -1e4],
    [INF, 1, 0],
    [INF, INF, -INF],
    [-INF, -INF, -INF],
    [NAN, 1, 0],
    [NAN, INF, 0],
]


def by_onnx(x):
    return tl.load(make_model([node("LogSoftmax", "x", "y")], {"x": x}, "y"))(x)


@tl.jit
def by_scipy(x):
    return special.log_softmax(x, -1)


def as_onnx_defines_it(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (by_onnx, as_onnx_defines_it),
        (tl.ops.log_softmax, as_onnx_defines_it),
        (by_scipy, by_scipy.__wrapped__),
    ],
    ids=["onnx", "ops", "scipy"],
)
def test_infinities_and_nan_follow_the_reference_and_small_terms_count(function, reference, dtype):
    x = np.array([*ROWS, [0, -40, -INF]], dtype)
    with np.errstate(all="ignore"):
        expected = reference(x)
    expected[-1, 0] = -np.exp(-40)  # The references round this to 0.
    np.testing.assert_allclose(function(x), expected, rtol=1e-5, strict=True)


def test_two_derivatives_are_right_where_maxima_tie():
    def first(x):
        return tl.ops.log_softmax(x)[0]

    x = np.array([2.0, 2.0, 1.0])
    p = special.softmax(x)
    np.testing.assert_allclose(tl.grad(first)(x), [1, 0, 0] - p)
    second = tl.grad(lambda x: tl.grad(first)(x)[0])(x)
    np.testing.assert_allclose(second, p[0] * (p - [1, 0, 0]))
