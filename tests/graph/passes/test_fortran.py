"""Large arguments in Fortran order are read where they lie."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, task_names

LARGE, SMALL = floats(300, 400).T, floats(3, 4).T
FUNCTIONS = {
    "elementwise": lambda x: 2 * x + 1,
    "turned back": lambda x: x.T * 2,
    "columns": lambda x: x.sum(0),
    "centred": lambda x: x - x.mean(0),
    "product": lambda x: x @ x[0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nothing_is_copied_and_results_lie_as_in_numpy(name):
    function = FUNCTIONS[name]
    executable, expected = tl.jit(function), function(LARGE)
    assert_same(result := executable(LARGE), expected, 1e-4)
    assert result.strides == expected.strides
    assert not any(task.startswith("copy") for task in task_names(executable, LARGE))


def test_every_layout_may_follow_every_other():
    def function(x):
        return x * 2, np.sort(x, 0), x[x > 1], x.reshape(-1), x

    executable = tl.jit(function)
    layouts = [LARGE, LARGE.copy(), SMALL, LARGE[::2], LARGE[:, ::2], LARGE[:0], floats(500, 300).T]
    for x in *layouts, *layouts[::-1]:
        assert_same(executable(x), function(x))


@pytest.mark.parametrize("order", "CF")
def test_out_may_lie_either_way_or_be_the_input(order):
    executable, out = tl.jit(lambda x: x[::-1] + 1), np.empty(LARGE.shape, LARGE.dtype, order)
    assert_same(executable(LARGE, out=out), LARGE[::-1] + 1)
    out[:] = LARGE
    assert_same(executable(out, out=out), LARGE[::-1] + 1)


def test_three_axes_and_updates():
    def function(x, y):
        y += x.sum(1)
        return np.abs(x)

    x, y = floats(70, 5, 1000).T, floats(70, 1000).T
    expected = y + x.sum(1)
    assert_same(result := tl.jit(function)(x, y), np.abs(x))
    assert result.flags.f_contiguous
    assert_same(y, expected)


def test_a_small_one_compiles_nothing(forbid_compiling):
    executable = tl.jit(lambda x: x + 1)
    executable(LARGE.copy())
    forbid_compiling()
    assert_same(executable(SMALL), SMALL + 1)


def test_a_result_that_python_allocates_lies_in_fortran_order_too():
    def function(x, scale):
        return x * scale, x[x > 1]

    assert_same(tl.jit(function)(LARGE, scale=2), function(LARGE, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.ascontiguousarray(x + 1),
        lambda x: np.ascontiguousarray(x.T + 1),
        lambda x: np.array(x + 1, order="C"),
        lambda x: (x + 1).astype(float, order="C"),
        lambda x: (x.T + 1).copy(),
        lambda x: x.T + x[:, 0],
        lambda x: np.where(x > 0, x, x[:1]),
        lambda x: np.zeros(x.shape) + x,
        lambda x: np.column_stack([x[:, 0], x]),
        lambda x: np.concatenate([x, x.copy()]),
    ],
)
def test_a_result_lies_as_in_numpy_whichever_way_the_argument_does(function):
    executable = tl.jit(function, strict=True)
    for x in LARGE, LARGE.copy(), LARGE:
        assert_same(result := executable(x), expected := function(x))
        assert result.strides == expected.strides
