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
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "arctan", "exp2")},
    **{name: getattr(np, name) for name in ("log2", "log10", "log1p")},
}


def own(name):
    """Where NumPy's loop is the faster, the rewriter would call that."""
    return tl.jit(lambda *operands: getattr(tl.ops, name)(*operands), optimize=False)


def units_off(actual, exact):
    return np.abs(actual - exact) / np.spacing(np.abs(exact).astype(actual.dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_transcendental_functions_are_good_to_a_few_units(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 80, 20000), np.linspace(1e-3, 6, 50000)])
    x = (sizes if name.startswith("log") else np.concatenate([sizes, -sizes])).astype(dtype)
    assert units_off(own(name)(x), REFERENCES[name](x.astype(np.longdouble))).max() <= 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_that_are_large_or_near_a_zero(name, dtype):
    multiples = np.arange(1, 10**6, 37) * (np.pi / 2)
    x = np.concatenate([multiples, np.geomspace(1, 1e37, 20000)]).astype(dtype)
    assert units_off(own(name)(x), REFERENCES[name](x.astype(np.longdouble))).max() <= 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["power", "arctan2", "hypot", "fmod", "remainder", "floor_divide"])
def test_functions_of_two_operands(name, dtype):
    ufunc, generator = getattr(np, name), np.random.default_rng(0)
    x, y = (
        generator.standard_normal((2, 10**5)) * 10 ** generator.uniform(-6, 6, (2, 10**5))
    ).astype(dtype)
    edges = [grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * 2)]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(own(name)(*edges), ufunc(*edges), 1e-6, 1e-44)
    if name == "power":
        x, y = abs(x), generator.uniform(-3, 3, x.size).astype(dtype)
    if name in ("fmod", "remainder", "floor_divide"):
        np.testing.assert_array_equal(own(name)(x, y), ufunc(x, y))
    else:
        assert units_off(own(name)(x, y), ufunc(x.astype(np.longdouble), y)).max() <= 4


def test_powers_and_logarithms_that_are_whole_come_out_whole():
    n = np.arange(-20.0, 21)
    np.testing.assert_array_equal(own("log2")(2**n), n)
    np.testing.assert_array_equal(own("exp2")(n), 2**n)
    np.testing.assert_array_equal(own("log10")(10 ** n[20:]), n[20:])
    np.testing.assert_array_equal(own("power")(n[:, None], n[20:30]), n[:, None] ** n[20:30])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_integer_division_of_any_magnitude(dtype):
    generator, info = np.random.default_rng(0), np.iinfo(dtype)
    x, y = generator.integers(info.min, info.max, (2, 10**5), dtype)
    x, y = (z >> generator.integers(0, info.bits, z.size, dtype) for z in (x, y))
    check(lambda x, y: (x // y, x % y, np.fmod(x, y), x // 7), x, y)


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
