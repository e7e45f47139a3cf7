"""Fusions with several results, and those that write into slices or read through views."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, task_names


def into_a_slice(x, y):
    x[1:, ::2] = np.abs(y[1:, ::2]) + 1


def into_a_row_of_a_row(x, y):
    x[2][1:] *= y[0, 1:]


def shifted_producer(x, y):
    z = x * 2
    return z[1:] - z[:-1]


def shifted_costly_producer(x, y):
    z = np.exp(x)
    return z[1:] - z[:-1]


def onto_its_own_operand(x, y):
    x[1:] = x[:-1] + 1


def scattered(x, y):
    x[[0, 2]] = y[[1, 4]]


def results_of_two_sizes(x, y):
    z = np.exp(x[0])
    return z, z + y


#: With the number of tasks that each takes.
PROGRAMS = {
    into_a_slice: 1,
    into_a_row_of_a_row: 1,
    shifted_producer: 1,
    shifted_costly_producer: 2,
    onto_its_own_operand: 2,
    scattered: 1,
    results_of_two_sizes: 2,
}


@pytest.mark.parametrize("function", PROGRAMS)
def test_tasks_and_results(function):
    arguments = floats(6, 20), floats(6, 20, seed=1)
    check(function, *arguments, debug=True)
    assert len(task_names(function, *arguments)) == PROGRAMS[function]


def test_a_roll_is_read_where_it_lies():
    def function(x, shift):
        return np.roll(x, shift, 0) + np.roll(x, -1, 1) * x

    executable = tl.jit(function, debug=True)
    for shape, shift in ((6, 20), 2), ((1, 1), -1), ((0, 3), 5), ((3, 40), 7):
        check(function, floats(*shape), shift, executable=executable)
    assert not any("copy" in task for task in task_names(function, floats(6, 20), 2))


def test_a_scatter_that_fails_has_written_nothing():
    @tl.jit
    def assign(x, positions):
        x[positions] = 1

    with pytest.raises(tl.ThunklineError, match="index 9"):
        assign(x := np.zeros(3), np.array([0, 9]))
    assert_same(x, np.zeros(3))


def test_one_mask_is_searched_once_but_again_after_a_branch():
    def function(x, y):
        mask = x > 0
        if y.sum() > 0:
            y = y + x[mask].sum()
        y[mask] = x[mask] * y[mask]
        return y

    for sign in 1, -1:
        executable = check(function, floats(6, 20), np.full((6, 20), sign, np.float32))
    assert task_names(executable, floats(6, 20), floats(6, 20)).count("NonZero") == 2
