"""Log-softmax of ONNX, `tl.ops` and SciPy."""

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
def test_infinities_and_nan_follow_the_reference(function, reference, dtype):
    x = np.array(ROWS, dtype)
    with np.errstate(all="ignore"):
        expected = reference(x)
    np.testing.assert_allclose(function(x), expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("function", [by_onnx, tl.ops.log_softmax], ids=["onnx", "ops"])
def test_a_probability_near_one_is_kept(function):
    result = function(np.array([[0, -40, -INF]], np.float32))
    np.testing.assert_allclose(result, [[-np.exp(-40), -40, -INF]], rtol=1e-5)


def test_two_derivatives_are_right_where_maxima_tie():
    def first(x):
        return tl.ops.log_softmax(x)[0]

    x = np.array([2.0, 2.0, 1.0])
    p = special.softmax(x)
    np.testing.assert_allclose(tl.grad(first)(x), [1, 0, 0] - p)
    second = tl.grad(lambda x: tl.grad(first)(x)[0])(x)
    np.testing.assert_allclose(second, p[0] * (p - [1, 0, 0]))
