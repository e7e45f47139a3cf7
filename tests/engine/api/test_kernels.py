"""Users' own Numba kernels."""

import numba
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64, task_names

X = floats(10)


def raises(message):
    return pytest.raises(tl.ThunklineError, match=message)


@tl.kernel(outputs=lambda x, factor=2.0: tl.like(x))
def scale(x, factor, out):
    for i in range(x.size):
        out.flat[i] = x.flat[i] * factor


@tl.kernel(inplace="x")
def shift(x, amount=1.0):
    x += amount


def test_declared_outputs_and_scalar_arguments(options, forbid_compiling):
    step = tl.jit(lambda x, factor: scale(scale(x, factor), x.sum()) + scale(x, x.size), **options)
    for size, factor in (10, 0.5), (0, 2.0), (1, -1.0), (333, 3.0):
        x = floats(size)
        assert_same(step(x, factor), x * factor * x.sum() + x * size, 1e-4)
        forbid_compiling()


def test_a_shape_rule_computes_with_sizes_and_integer_arguments(forbid_compiling):
    def rule(x, width):
        count = np.maximum(x.shape[0] - width + 1, 0)
        return tl.desc((count, width), x.dtype), tl.desc((), np.int64)

    @tl.kernel(outputs=rule)
    def windows(x, width, rows, count):
        for i in range(len(rows)):
            rows[i] = x[i : i + width]
        count[()] = len(rows)

    for width in 3, 10, 12:
        expected = f32([X[i : i + width] for i in range(11 - width)]).reshape(-1, width)
        assert_same(windows(X, width), (expected, i64(len(expected))))
        forbid_compiling()
    with raises("kernel windows at .*size of at least 0, got -1"):
        windows(X, -1)


def test_updates_happen_in_program_order_and_through_views(options):
    def step(x):
        before = x * 1
        shift(x)
        shift(x.T[1], amount=10.0)
        middle = scale(x, 1)
        shift(x[:1])
        shift(before)
        return before, middle, x

    x = np.zeros((2, 3), np.float32)
    before, middle, same = tl.jit(step, **options)(x)
    assert same is x
    assert_same(
        (before, middle, x), (np.ones_like(x), f32([[1, 11, 1]] * 2), f32([[2, 12, 2], [1, 11, 1]]))
    )


def test_an_update_of_a_whole_argument_copies_nothing():
    assert task_names(lambda x: [shift(x), shift(x)][0], X) == ["kernel shift"] * 2


def test_one_array_passed_twice_is_one_array_in_the_kernel():
    @tl.kernel(inplace=[1])
    def running(source, target):
        for i in range(1, len(target)):
            target[i] += source[i - 1]

    x = np.ones(4)
    tl.jit(lambda x: running(x, x))(x)
    assert x.tolist() == [1, 2, 3, 4]


def test_strided_operands_arrive_contiguous():
    @tl.kernel(outputs=lambda x: tl.desc(x.size, x.dtype))
    def flatten(x, out):
        out[:] = x.reshape(-1)

    matrix = floats(3, 4)
    assert_same(tl.jit(lambda x: flatten(x.T))(matrix), matrix.T.ravel())
    assert_same(tl.jit(lambda: flatten(tl.ops.transpose(matrix)))(), matrix.T.ravel())


def test_strings_none_booleans_and_complex_numbers_are_arguments():
    @tl.kernel(outputs=lambda x, *rest: tl.like(x))
    def pick(x, mode, bias, conjugate, out):
        out[:] = x.conjugate() if conjugate else x
        if mode == "double":
            out *= 2
        if bias is not None:
            out += bias

    z = np.complex64([1 + 2j])
    assert_same(pick(z, "double", None, True), np.complex64([2 - 4j]))
    assert_same(pick(z, "same", 1j, False), np.complex64([1 + 3j]))


@numba.njit("float32(float32[:])")
def total(x):
    return x.sum()


def plain(x, factor, out):
    temporary = x * factor
    for i in numba.prange(len(x)):
        out[i] = temporary[i]
    return temporary


@pytest.mark.parametrize(
    "existing",
    [
        numba.njit(plain),
        numba.njit(fastmath=True, nogil=True)(plain),
        numba.njit(parallel=True)(plain),
        numba.njit("(float32[:], float32, float32[::1])")(plain),
    ],
    ids=["njit", "fastmath", "parallel", "signature"],
)
def test_an_existing_njit_function_works_unchanged(existing):
    assert_same(tl.kernel(existing, outputs=lambda x, factor: tl.like(x))(X, 3.0), X * 3)


def test_a_helper_may_have_a_declared_signature():
    @tl.kernel(outputs=lambda x: tl.desc(1, x.dtype))
    def wrapper(x, out):
        out[0] = total(x)

    assert_same(wrapper(X), X.sum(keepdims=True))


def test_a_kernel_keeps_its_own_options():
    def invert(x, out):
        out[0] = 1 / x[0]

    lenient = tl.kernel(numba.njit(error_model="numpy")(invert), outputs=tl.like)
    assert lenient(f32([0]))[0] == np.inf
    with raises("ZeroDivisionError"):
        tl.kernel(invert, outputs=tl.like)(f32([0]))


def test_kernels_that_draw_random_numbers_are_neither_merged_nor_folded():
    @tl.kernel(outputs=lambda: tl.desc(1, float))
    def draw(out):
        out[0] = np.random.random()

    pair = tl.jit(lambda: (draw(), draw()))
    assert len({value.item() for _ in range(2) for value in pair()}) == 4


def test_a_kernel_may_print(capfd):
    tl.kernel(lambda x: print("got", x))(i64([1, 2]))
    assert capfd.readouterr().out == "got [1 2]\n"


class DomainError(Exception):
    pass


def test_an_exception_comes_out_whole_and_the_executable_goes_on(options):
    @tl.kernel
    def validate(x):
        if x[0] < 0:
            raise DomainError("negative", x[0])
        if x[0] == 0:
            raise AssertionError("zero")

    step = tl.jit(lambda x: [validate(x), x + 1][1], **options)
    with raises(r"kernel validate at test_kernels.py:\d+ raised DomainError") as caught:
        step(f32([-2]))
    assert isinstance(caught.value.__cause__, DomainError)
    assert caught.value.__cause__.args == ("negative", -2)
    with raises("AssertionError: zero"):
        step(f32([0]))
    assert_same(step(f32([1])), f32([2]))


def test_debug_checks_bounds():
    @tl.kernel(outputs=tl.like)
    def overrun(x, out):
        out[len(x)] = 1

    with raises("kernel overrun .* raised IndexError"):
        tl.jit(overrun, debug=True)(X)


def by_index(x):
    x[0] = 1


def by_operator(x):
    x += 1


def by_ufunc(x):
    np.negative(x, x)


def by_view(x):
    x[2:][::2] = 0


def by_fill(x):
    x.fill(0)


def by_sort(x):
    x.sort()


def by_flat(x):
    x.flat[0] = 1


@pytest.mark.parametrize(
    "writer",
    [
        by_index,
        by_operator,
        by_ufunc,
        by_view,
        by_fill,
        by_sort,
        by_flat,
        numba.njit("(float32[:],)")(by_index),
    ],
)
def test_an_undeclared_write_is_an_error(writer):
    x = X.copy()
    with raises("writes to an argument; expected that argument in inplace="):
        tl.kernel(writer)(x)
    assert_same(x, X)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tl.kernel(3), "expected a Python or @njit function"),
        (lambda: tl.kernel(plain, inplace="y"), r"inplace= expected some of .*got \['y'\]"),
        (lambda: tl.kernel(plain)(X, 1), "takes 3 parameters .* got 2 arguments and 0 declared"),
        (
            lambda: tl.kernel(plain, outputs=lambda x, f: x.shape)(X, 1),
            "must give tl.like or tl.desc",
        ),
        (lambda: tl.kernel(plain, outputs=lambda x, f: x.shape[3])(X, 1), "rule raised IndexError"),
        (lambda: tl.kernel(lambda x: x.nothing)(X), "Numba cannot compile it"),
        (lambda: tl.kernel(lambda x: [x.size])(X), "it returns list"),
        (lambda: tl.kernel(total)(i64([1])), "expected arguments"),
        (lambda: shift(X.astype(np.float16)), "Numba has no float16"),
        (lambda: shift(X, size=2), r"shift\(x, amount\): .* keyword argument 'size'"),
        (lambda: shift(tl.constant(X)), "read-only"),
    ],
)
def test_misuse_is_explained(use, message):
    with raises(message):
        use()
