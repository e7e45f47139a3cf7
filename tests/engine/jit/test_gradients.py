"""`tl.grad` and its relatives, as a user calls them."""

import copy
import dataclasses
import math
import pickle

import numba
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import thunkline as tl
from support import assert_same, floats
from support.derivatives import check_derivatives
from support.devices import to_device
from thunkline.errors import InputError, TraceError, UnsupportedError

V = floats(4, dtype=float)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_derivatives_fit_scipys_optimisers(forbid_compiling):
    gradient, hessian = tl.value_and_grad(rosenbrock), tl.hessian(rosenbrock)

    def product(x, p):
        return tl.jvp(tl.grad(rosenbrock), (x,), (p,))[1]

    for x in V, floats(9, dtype=float):
        assert_same(gradient(x), (rosenbrock(x), scipy.optimize.rosen_der(x)), 1e-12)
        assert_same(hessian(x), scipy.optimize.rosen_hess(x), 1e-12)
        assert_same(product(x, x + 1), scipy.optimize.rosen_hess_prod(x, x + 1), 1e-12)
        forbid_compiling()
    for second in {"hess": hessian}, {"hessp": product}:
        found = scipy.optimize.minimize(
            gradient, np.zeros(5), jac=True, method="trust-ncg", **second
        )
        assert_same(found.x, np.ones(5), 1e-4)


@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    bias: float
    repeats: int
    name: str = "first"

    def loss(self, x):
        self.weights *= 2
        x += 1
        return self.repeats * (x @ self.weights + self.bias)


def test_a_gradient_has_the_structure_and_the_types_of_its_argument_which_stays_unchanged():
    layer, x = Layer(V.astype("f4"), 1.0, 3), V.copy()
    found = tl.grad(Layer.loss)(layer, x)
    assert_same(found.weights, (6 * (V + 1)).astype("f4"))
    assert (type(found), found.bias, type(found.bias), found.repeats) == (Layer, 3, float, None)
    assert_same(tl.grad(Layer.loss, 1)(layer, x), 6 * V, 1e-6)
    assert_same((layer.weights, x), (V.astype("f4"), V))


def test_several_arguments_keywords_and_a_second_result():
    def function(parts, x, scale=1.0):
        return (parts["a"][0] * x).sum() * parts["b"] * scale, {"twice": 2 * x}

    executable = tl.value_and_grad(function, (0, 1), has_aux=True)
    (value, aux), (of_parts, of_x) = executable({"a": [V], "b": 2.0}, x=V, scale=3.0)
    assert_same((value, aux), (6 * V @ V, {"twice": 2 * V}))
    assert_same((of_parts, of_x), ({"a": [6 * V], "b": 3 * V @ V}, 6 * V))


def test_a_long_list_is_an_argument_of_any_length(forbid_compiling):
    gradient = tl.grad(lambda items: sum(x * x for x in items))
    assert gradient([1.5] * 20) == [3.0] * 20
    forbid_compiling()
    assert gradient([2.5] * 30) == [5.0] * 30


def test_an_array_that_is_also_read_elsewhere_counts_only_as_the_argument():
    assert_same(tl.grad(lambda x, y: (x * y * V).sum())(V, V), V * V)


def test_what_the_function_does_outside_happens_once():
    history, counts = [], np.zeros(1)

    def logged(x):
        counts[0] += 1
        history.append(x.sum())
        return x @ x

    assert_same(tl.grad(logged)(V), 2 * V)
    assert (history, counts.tolist()) == ([pytest.approx(V.sum())], [1])


def test_derivatives_compose_and_do_not_confuse_their_variables():
    assert tl.grad(tl.grad(tl.grad(math.sin)))(1.0) == pytest.approx(-math.cos(1))
    assert tl.grad(lambda x: x * tl.grad(lambda y: x * y * y)(x))(2.0) == pytest.approx(24)
    assert_same(tl.jit(tl.grad(tl.jit(rosenbrock)), strict=True)(V), scipy.optimize.rosen_der(V))


def test_a_whole_optimisation_is_one_native_call():
    outer = tl.grad(lambda y: (y * y).sum())

    @tl.jit(strict=True)
    def descend(target, steps):
        def loss(y):
            for _ in range(steps // 100):
                y = y + 0.1 * np.sin(y)
            return ((y - target) ** 2).sum()

        y = np.zeros_like(target)
        for _ in range(steps):
            y -= 0.1 * tl.grad(loss)(y) + 0 * outer(y)
        return loss(y)

    assert descend(V, 300) < 1e-20


@pytest.mark.parametrize("count", [2, 9])
def test_a_jacobian_by_rows_or_by_columns(count):
    matrix = floats(count, 4, dtype=float)
    found = tl.jacobian(lambda x, a: {"y": np.sin(matrix @ x) * a}, (0, 1))(V, 2.0)
    assert_same(found, {"y": (2 * np.cos(matrix @ V)[:, None] * matrix, np.sin(matrix @ V))}, 1e-12)


def test_vjp_outside_a_trace_keeps_its_primals():
    x = V.copy()
    result, pull_back = tl.vjp(lambda x, a: (a * x[1:] ** 2, a), x, 3.0)
    x[:] = 0
    assert_same(result, (3 * V[1:] ** 2, 3.0))
    assert_same(pull_back((np.ones(3), 1.0)), (np.r_[0, 6 * V[1:]], V[1:] @ V[1:] + 1))


def test_vjp_outside_a_trace_refuses_a_function_that_cannot_run_again():
    generator = np.random.default_rng(0)
    with pytest.raises(InputError, match="another result when it ran again"):
        tl.vjp(lambda x: x * generator.normal(), 2.0)[1](1.0)


def test_stop_gradient():
    gradient = tl.grad(lambda x: (x * tl.stop_gradient({"a": scipy.special.airy(x)[0]})["a"]).sum())
    assert_same(gradient(V), scipy.special.airy(V)[0])
    assert tl.hessian(lambda x: x * x * tl.stop_gradient(x))(3.0) == 6
    assert_same(tl.stop_gradient([V]), [V])


def test_a_complex_argument_has_jaxs_convention():
    assert tl.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)


def cube(x, out):
    for i in range(len(x)):
        out[i] = x[i] ** 3


def scale_square(x, a):
    x *= a * x


def test_kernels_and_host_tasks_that_give_a_rule():
    cubed = tl.kernel(cube, outputs=tl.like, vjp=lambda g, y, x: 3 * g * y / x)
    squared = tl.kernel(
        scale_square, inplace="x", vjp=lambda g, y, x, a: (2 * a * x * g, g @ y / a)
    )
    slope = tl.host_task(lambda x: scipy.special.airy(x)[1], outputs=tl.like)
    airy = tl.host_task(
        lambda x: scipy.special.airy(x)[0], outputs=tl.like, vjp=lambda g, y, x: g * slope(x)
    )

    def function(x, a):
        for _ in range(3):
            squared(x, a)
        return airy(cubed(x + 1))

    check_derivatives(function, V / 2, 0.7)
    cubed = pickle.loads(pickle.dumps(cubed))
    assert_same(tl.hessian(lambda x: cubed(x).sum())(V), np.diag(6 * V))


def prints(x):
    y = 2 * x
    print(y)
    return y.sum()


def calls(function):
    def caller(x):
        y = 2 * x
        return function(y).sum()

    return caller


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (prints, TraceError, "print has no native form"),
        (calls(scipy.special.spence), UnsupportedError, "ufunc spence, which has no derivative"),
        (calls(tl.kernel(cube, outputs=tl.like)), UnsupportedError, "give it vjp="),
        (calls(numba.njit(lambda x: x.copy())), UnsupportedError, "give it vjp="),
        (calls(tl.host_task(np.sin, outputs=tl.like)), UnsupportedError, "give it vjp="),
        (
            calls(tl.kernel(cube, outputs=tl.like, vjp=lambda *_: None)),
            UnsupportedError,
            "gives None",
        ),
    ],
)
def test_a_derivative_without_a_rule_is_an_error_that_names_the_line(function, error, message):
    line = function.__code__.co_firstlineno + 2
    for derivative in tl.grad(function), lambda x: tl.jvp(function, (x,), (x,)):
        with pytest.raises(error, match=f"test_gradients.py:{line}.*{message}"):
            derivative(V)


def test_floats_that_pass_as_integers_are_an_error():
    with pytest.raises(UnsupportedError, match="a view of float64 as int64"):
        tl.grad(lambda x: x.view(np.int64).view(float).sum())(V)


def test_a_rule_of_the_wrong_shape_is_an_error():
    cubed = tl.kernel(cube, outputs=tl.like, vjp=lambda g, y, x: g[1:])
    with pytest.raises(InputError, match="a cotangent of its argument's shape"):
        tl.grad(lambda x: cubed(x).sum())(V)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tl.grad(3), "expected a function"),
        (lambda: tl.grad(np.sum, "x"), "expected integers"),
        (lambda: tl.grad(np.sum, 1)(V), "argnums=1, but it got 1"),
        (lambda: tl.grad(np.sum, (0, 0))(V), "an argument twice"),
        (lambda: tl.grad(np.sin)(3), "argument 0 has no floats"),
        (lambda: tl.grad(np.sin)(V), "to return one real float"),
        (lambda: tl.grad(np.argmax)(V), "to return one real float"),
        (lambda: tl.grad(np.sum, has_aux=True)(V), "must return a pair"),
        (lambda: tl.jacobian(np.sin)(V + 1j), "expected real arguments"),
        (lambda: tl.jvp(np.sin, V, V), "expected a tuple or a list as primals"),
        (lambda: tl.jvp(np.sin, (V,), (V[1:],)), r"tangents\[0\]: expected the shape"),
        (lambda: tl.jvp(lambda x: x["a"], ({"a": V},), ({"b": V},)), "expected the structure"),
    ],
)
def test_a_wrong_call_is_an_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_wrong_call_names_its_line():
    with pytest.raises(InputError, match=r"test_gradients.py:\d+: grad: argument 0 has no floats"):
        tl.grad(np.sin)(3)


def test_a_raise_statement_keeps_its_type():
    def checked(x):
        if x.min() < 0:
            raise ValueError("negative")
        return np.sqrt(x).sum()

    gradient = tl.grad(checked)
    with pytest.raises(ValueError, match="negative"):
        gradient(-np.ones(2))
    assert gradient(np.ones(2)).tolist() == [0.5, 0.5]


def test_a_gradient_is_an_executable_like_any_other():
    gradient, expected = tl.grad(tl.jit(rosenbrock, threads=1)), scipy.optimize.rosen_der(V)
    assert gradient._options.threads == 1
    assert_same(gradient(V, out=(out := np.empty(4))), expected)
    assert_same((out, gradient.run({"x": V})), (expected, {"output": expected}))
    for again in pickle.loads(pickle.dumps(gradient)), copy.deepcopy(gradient):
        assert_same(again(V), expected)
    with np.errstate(all="raise"):
        assert_same(gradient(V), expected)


def test_a_gradient_through_a_loop_on_a_gpu():
    def function(x):
        for _ in range(3):
            x = np.tanh(x) * x[::-1]
        return x.sum()

    found = tl.grad(function)(to_device(V))
    assert_same(found.copy_to_host(), tl.grad(function)(V), 1e-12)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, k: x[k] * x[0],
        lambda x, k: x[:k].sum() * x[0],
        lambda x, k: [x[0], x[1], x[2]][k] * x[0],
        lambda x, k: sum(x[i] for i in range(k)) * x[0],
    ],
)
def test_a_variable_that_a_loop_may_make_a_float_serves_as_an_integer_while_it_is_one(use):
    def function(x):
        k = 2
        for item in x:
            if item > 100:
                k = k * 0.5
        return use(x, k)

    x = np.array([0.5, 1.5, 2.0, 3.0])
    assert_same(tl.grad(function)(x), tl.grad(lambda x: use(x, 2))(x))
    with pytest.raises((IndexError, TypeError)):
        tl.jit(function)(x * 100)


def test_a_type_that_the_data_decide_and_that_matters_is_a_graph_break():
    def function(x):
        scale = 1
        if x[0] > 0:
            scale = x[1]
        return (np.array([scale, scale]) * x).sum()

    gradient = tl.grad(function)
    for _ in range(4):  # The later calls do not pass through Python.
        with pytest.raises(TraceError, match=r"test_gradients.py:\d+: .*give it one type"):
            gradient(np.array([-1.0, 2.0]))
        assert_same(gradient(np.array([1.0, 2.0])), np.array([2.0, 5.0]))


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_an_error_that_only_the_float_would_cause_is_a_graph_break():
    def function(x):
        k = 0.5 if x[0] > 100 else 2
        return np.ones(k).sum() * x[0]

    assert tl.jit(function)(V) == 2 * V[0]
    with pytest.raises(TraceError, match=r"test_gradients.py:\d+: a variable is float or int"):
        tl.grad(function)(V)
