"""Every elementwise function beside NumPy, edge values included."""

import math

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check
from thunkline.graph.numpy_api.ufuncs import FUSED
from thunkline.graph.ops import FUNCTIONS
from thunkline.jit_kernels.compiler import functions

DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            info.smallest_subnormal,
            info.tiny,
            1e-4,
            0.3,
            0.5,
            1,
            2.5,
            3,
            7,
            88,
            100,
            info.max,
            np.inf,
        ]
        return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    ends = [] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.concatenate(
        [np.array([0, 1, 2, 5, 70, -1, -2, -7]).astype(dtype), np.array(ends, dtype)]
    )


def test_the_graph_and_the_kernels_know_the_same_functions():
    assert FUNCTIONS.keys() <= functions.ARITHMETIC.keys() | functions.COMPARISONS.keys()


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "uint32", "float32", "float64"])
@pytest.mark.parametrize("name", FUSED)
def test_ufuncs_match_numpy(name, dtype):
    ufunc, values = getattr(np, name), edge_values(dtype)
    if (
        values.dtype.kind != "f"
        and "d->d" in ufunc.types
        and "l->l" not in ufunc.types
        and name != "exp"
    ):
        values = values.astype(np.float32)  # Only a cast would be new, and exp covers that.
    operands = [grid.ravel() for grid in np.meshgrid(*[values] * ufunc.nin)]
    if name in ("power", "reciprocal") and values.dtype.kind != "f":
        operands[-1] = operands[-1] % 64 + 1  # NumPy refuses, or leaves undefined, the others.
    try:
        with np.errstate(all="ignore"):
            expected = ufunc(*operands)
    except TypeError:
        with pytest.raises(tl.ThunklineError, match="does not define"):
            getattr(tl.ops, name)(*operands)
        return
    actual = getattr(tl.ops, name)(*operands)
    if expected.dtype.kind != "f":
        assert_same(actual, expected)
        return
    info = np.finfo(expected.dtype)
    np.testing.assert_allclose(
        actual, expected, 4 * info.eps, 2 * info.smallest_subnormal, strict=True
    )
    if name not in ("maximum", "minimum", "fmax", "fmin"):
        zeros = (expected == 0) & (actual == 0)
        assert_same(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


REFERENCES = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_transcendental_functions_are_good_to_a_few_units(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 80, 20000), np.linspace(1e-3, 6, 50000)])
    x = (sizes if name == "log" else np.concatenate([sizes, -sizes])).astype(dtype)
    exact = REFERENCES[name](x.astype(np.longdouble))
    errors = np.abs(getattr(tl.ops, name)(x) - exact) / np.spacing(np.abs(exact).astype(dtype))
    assert errors.max() <= 6


def test_erf_saturates_and_keeps_nan():
    x = np.float32([np.inf, -1e30, 4, -0.0, np.nan])
    np.testing.assert_array_equal(tl.ops.erf(x), [1, -1, 1, -0.0, np.nan])


@pytest.mark.parametrize("source", DTYPES)
def test_casts_match_numpy(source):
    values = edge_values(source)
    if values.dtype.kind == "f":
        check(lambda x: [x.astype(d) for d in ("bool", "float16", "float32", "float64")], values)
        values = values[(values >= 0) & (values <= 100)]
    check(lambda x: [x.astype(dtype) for dtype in DTYPES], values)


def test_narrowing_casts_survive_fusion_and_round_once():
    check(lambda x: x.astype(np.int8).astype(np.int64) + 1, np.int64([300, -200]))
    just_above_a_tie = np.float64([1 + 2**-11 + 2**-40, -1 - 2**-11 - 2**-40])
    round_trip = tl.jit(lambda x: x.astype(np.float16).astype(np.float64))
    np.testing.assert_array_equal(round_trip(just_above_a_tie), [1 + 2**-10, -1 - 2**-10])
    check(lambda x: x.astype(np.uint64), np.float64([2**63 + 2**20, 5]))
