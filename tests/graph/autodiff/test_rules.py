"""Each rule agrees with finite differences, and with its own transpose."""

import warnings
import zlib

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.special

import thunkline as tl
from support import assert_same, catalogue, floats
from support.derivatives import check_derivatives, floats_in
from support.graphs import make_model, node
from thunkline.graph.autodiff import elementwise
from thunkline.graph.numpy_api.dispatch import OWN_OPS
from thunkline.graph.ops import FUNCTIONS

#: These round to float32, have no floats among their bits, or choose a basis among many. The tests
#: below have them in other ways.
APART = {
    "np.asarray(v, np.complex64)": ("float64", "complex128"),
    "np.linalg.svd(m)": ("float64", "complex128"),
    'np.linalg.qr(m.T, "complete")': ("float64", "complex128"),
    "np.linalg.svd(t, False)": ("complex128",),
    "np.linalg.eigh(p)": ("complex128",),
}
V, M = floats(4, dtype=float), floats(4, 4, dtype=float) + 4 * np.eye(4)


def catalogue_cases():
    """All in float64. Complex numbers mostly move as floats do, so those are a sample."""
    for expression, dtypes in catalogue.CASES.items():
        is_sampled = expression in catalogue.SOLVING or zlib.crc32(expression.encode()) % 8 == 0
        for dtype in {"float64", *["complex128"] * is_sampled}.intersection(dtypes):
            function, names = catalogue.function_of(expression)
            arguments = catalogue.operands(names, dtype, "dense")
            try:
                with warnings.catch_warnings(action="ignore"):
                    has_floats = floats_in(arguments) and floats_in(function(*arguments))
            except TypeError:
                continue
            if has_floats and dtype not in APART.get(expression, ()):
                yield expression, dtype


@pytest.mark.parametrize(("expression", "dtype"), sorted(catalogue_cases()))
def test_a_function_of_the_catalogue(expression, dtype):
    function, names = catalogue.function_of(expression)
    check_derivatives(function, *catalogue.operands(names, dtype, "dense"), optimize=False)


def ufunc_of(name):
    found = getattr(np, name, None)
    return found if isinstance(found, np.ufunc) else getattr(scipy.special._ufuncs, name, None)


@pytest.mark.parametrize("name", sorted(set(filter(ufunc_of, elementwise.SLOPES)) - {"ldexp"}))
def test_a_ufunc(name):
    ufunc, start = ufunc_of(name), 1 if name in ("arccosh", "_zeta") else 0
    x, y = np.linspace(0.11, 0.93, 5) + start, np.linspace(0.71, 0.23, 5)
    if elementwise.SLOPES[name][0] is None:
        check_derivatives(lambda y: ufunc(2.5, y), y, optimize=False)
    else:
        check_derivatives(ufunc, *[x, y][: ufunc.nin], optimize=False)
    if "D->D" in ufunc.types and name in vars(np):
        check_derivatives(ufunc, x - 1j * y, optimize=False)


@pytest.mark.parametrize("name", sorted(OWN_OPS.keys() & elementwise.SLOPES.keys()))
def test_an_elementwise_op_that_numpy_lacks(name):
    check_derivatives(getattr(tl.ops, name), np.linspace(-2, 3, 5), optimize=False)


def test_every_function_of_floats_has_slopes_or_is_a_step():
    functions = {name for name, x in FUNCTIONS.items() if "f" in x.kinds and not x.gives_bool}
    steps = {"ceil", "floor", "floor_divide", "rint", "sign", "trunc"}
    # `saturate` is for quantising, whose results are integers.
    assert functions - elementwise.SLOPES.keys() - steps == {"where", "saturate"}


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_what_does_not_depend_on_the_choice_of_a_basis(imaginary):
    def projections(a):
        (u, _, vh), q = np.linalg.svd(a[:, :2]), np.linalg.qr(a[:, :2], "complete")[0]
        vectors, wide = np.linalg.eigh(a + a.conj().T, "U")[1], np.linalg.svd(a[:2])[2]
        spans = u[:, 2:], q[:, 2:], vectors[:, :1], wide[2:].T
        return u[:, :1] @ vh[:1], [x @ x.conj().T for x in spans]

    check_derivatives(projections, M + imaginary * M[::-1], optimize=False)


def test_repeated_singular_values_do_not_harm_pinv_and_lstsq():
    check_derivatives(lambda a: (np.linalg.pinv(a), np.linalg.lstsq(a, V)[0]), np.eye(4, 3))


def test_the_determinant_of_a_singular_matrix():
    assert_same(
        tl.grad(np.linalg.det)(np.array([[1.0, 2], [2, 4]])), np.array([[4.0, -2], [-2, 1]])
    )


@pytest.mark.parametrize("imaginary", [0, 1j])
@pytest.mark.parametrize("way", range(3))
def test_scipys_solvers(imaginary, way):
    def solutions(a, b):
        positive, la = a @ a.conj().T, scipy.linalg
        return (
            la.lu_solve(la.lu_factor(a[[1, 2, 0, 3]]), b, way),
            la.solve_triangular(a, b, way, lower=way == 1, unit_diagonal=way == 2),
            la.cho_solve(factor := la.cho_factor(positive, lower=way == 1), b),
            [factor[0], la.solve(a, b), la.inv(a)][way],
        )

    a = M + imaginary * M[::-1]
    check_derivatives(solutions, a, a[:, :2] ** 2, optimize=False)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_sparse_product(layout):
    matrix = scipy.sparse.coo_array(np.triu(M)[:3]).asformat(layout)
    check_derivatives(lambda x, a: ((matrix * a) @ x, x[:3, 0] @ matrix), M[:, :2].copy(), 2.0)


def test_the_other_native_functions():
    def functions(x):
        special, ops = scipy.special, tl.ops
        softmaxes = special.softmax(x), special.log_softmax(x), ops.softmax(x), ops.log_softmax(x)
        layers = ops.layer_norm(x), ops.gelu(x), ops.sigmoid(x), ops.top_k(x, 2)[0], tl.copy(x)
        return softmaxes, layers, special.logsumexp(x, 0), scipy.fft.dct(x)

    check_derivatives(functions, M, optimize=False)


def test_scatters_whose_indices_repeat():
    def scattered(x, y):
        i = np.array([0, 1, 0])
        np.multiply.at(x, i, y[:3])
        np.maximum.at(x, i, y[1:])
        np.add.at(x, i, y[1:] * x[i])
        x[i + 1] = y[1:] * x[0]
        return x

    check_derivatives(scattered, V, V[::-1] * 2, optimize=False)


def test_a_model_with_a_convolution_and_a_pool():
    feeds = {"x": floats(1, 2, 5, 5, dtype=float), "w": floats(3, 2, 2, 2, dtype=float)}
    nodes = [node("Conv", "x w", "y"), node("MaxPool", "y", "z", kernel_shape=[2, 2])]
    model = tl.load(make_model(nodes, feeds, "z"))
    check_derivatives(lambda x, w: model(x, w), *feeds.values(), optimize=False)


def test_a_draw_moves_with_its_location_and_scale():
    def sample(s, generator):
        located = generator.normal(s, s * s, 3).sum() + generator.uniform(-s, s)
        return located + generator.lognormal(s, s) + generator.exponential(s)

    def seeded(s):
        return sample(s, np.random.default_rng(0))

    value, slope = tl.value_and_grad(sample)(0.5, np.random.default_rng(0))
    assert value == pytest.approx(seeded(0.5))
    assert slope == pytest.approx((seeded(0.5 + 1e-6) - seeded(0.5 - 1e-6)) / 2e-6)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: abs(x).sum(), [0, -2], [0, -1]),
        (lambda x: np.maximum(x, 1).sum(), [1, 2], [0.5, 1]),
        (lambda x: np.clip(x, 0, 1).sum(), [0, 0.5, 2], [0.5, 1, 0]),
        (np.max, [3, 3, 1, 3, 3], [0.25, 0.25, 0, 0.25, 0.25]),
        (lambda x: np.sort(x)[0], [1, 2, 1], [0.5, 0, 0.5]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (lambda x: (x ** np.array([0.0, 1, 2])).sum(), [0, 0, 0], [0, 1, 0]),
        (lambda x: np.floor(x).sum(), [1, 1.5], [0, 0]),
    ],
)
def test_kinks_and_ties(function, point, expected):
    assert tl.grad(function, optimize=False)(np.array(point, float)).tolist() == expected


def by_a_branch(x):
    total = 0.0
    for y in x:
        root = np.sqrt(y) * np.log(y)
        total += root if y > 0 else 0
    return total


def by_an_assignment(x):
    y = np.sqrt(x) * np.log(x)
    y[:2] = 0
    return y.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x > 0, np.sqrt(x) * np.log(x), 0).sum(),
        lambda x: (np.sqrt(x) * np.log(x))[x > 0].sum(),
        lambda x: np.where(x > 0, np.diag(np.sqrt(x) * np.log(x)) @ np.ones(3), 0).sum(),
        by_a_branch,
        by_an_assignment,
    ],
)
def test_what_is_dropped_puts_no_nan_in_a_derivative(function):
    x = np.array([-1.0, 0, 4])
    assert_same(tl.grad(function)(x), np.array([0, 0, np.log(4) / 4 + 0.5]))
    assert_same(tl.hessian(function, optimize=False)(x), np.diag([0, 0, -np.log(4) / 32]))


def test_rows_with_gaps_that_are_dropped_after_a_product():
    data = np.array([[1, 2], [np.nan, 1]])
    assert tl.grad(lambda w: np.nansum(data @ w))(np.ones(2)).tolist() == [1, 2]


def test_smooth_functions_that_are_computed_in_cases_have_their_curvature():
    assert tl.hessian(lambda x: np.logaddexp(0, x))(0.0) == pytest.approx(0.25)
    assert tl.hessian(np.sinc)(0.0) == pytest.approx(-(np.pi**2) / 3)
    assert_same(tl.hessian(scipy.special.logsumexp)(np.zeros(2)), np.eye(2) / 2 - 0.25)
