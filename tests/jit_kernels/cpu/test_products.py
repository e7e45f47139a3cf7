"""Matrix products and reductions, at the sizes where tiles and blocks end."""

import itertools

import numpy as np
import pytest

import thunkline as tl
from support import check, floats, softmax, task_names

ROWS = [0, 1, 2, 3, 4, 5, 8, 9, 23, 270]
LAYOUTS = {
    "rows": lambda a, b: a @ b,
    "b transposed": lambda a, b: a @ b.T,
    "a transposed": lambda a, b: a.T @ b,
    "stepped": lambda a, b: a[:, ::-1] @ b[::-1, ::2],
}


def small_integers(*shape, dtype=np.float32):
    """Their products are exact, so any order of summing gives the same bits."""
    return np.round(floats(*shape) * 2).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_of_arguments(layout, dtype, forbid_compiling):
    executable = tl.jit(LAYOUTS[layout], threads=2, debug=True)
    for rows, depth, columns in itertools.product(ROWS, [0, 1, 17, 70, 800], [0, 1, 2, 3, 48, 101]):
        a = small_integers(*(rows, depth)[:: -1 if layout == "a transposed" else 1], dtype=dtype)
        b = small_integers(*(depth, columns)[:: -1 if layout == "b transposed" else 1], dtype=dtype)
        check(LAYOUTS[layout], a, b, executable=executable)
        forbid_compiling()


@pytest.mark.vector_width
@pytest.mark.parametrize(("depth", "columns"), [(0, 5), (1, 3), (33, 1), (33, 48), (1700, 130)])
def test_packed_weights_with_an_epilogue(depth, columns):
    weights, bias = small_integers(columns, depth), small_integers(columns)

    def layer(x):
        return np.maximum(x @ weights.T + bias, 0) - x.sum(-1, keepdims=True)

    executable = tl.jit(layer, threads=2, debug=True)
    for rows in ROWS:
        check(layer, small_integers(2, rows, depth), executable=executable)


def test_integers_that_pass_a_byte_are_not_taken_for_bytes():
    weights = np.int8([[3, -128], [127, 1]])
    x = np.uint16([[65535, 40000]])
    check(lambda x: x.astype(np.int32) @ weights.astype(np.int32), x)
    check(lambda x: x.astype(np.uint8).astype(np.int32) @ np.int32([[32768], [1]]), x)
    check(lambda x: (x.astype(np.uint8).astype(np.int32) - 99999) @ weights.astype(np.int32), x)


def test_an_epilogue_operand_may_widen_a_single_column():
    def affine(x, w, b):
        return x @ w + b

    executable = tl.jit(affine)
    for columns, biases in (70, 70), (1, 70), (70, 1):
        arguments = small_integers(9, 5), small_integers(5, columns), small_integers(biases)
        check(affine, *arguments, executable=executable)
    assert task_names(executable, *arguments) == ["MatMul + add"]


def test_batch_axes_broadcast():
    def product(a, b):
        return a @ b * 2

    executable = tl.jit(product)
    for left, right in ((2, 3), (2, 3)), ((1, 3), (2, 1)), ((2, 3), (1, 1)), ((0, 1), (1, 3)):
        check(
            product,
            small_integers(*left, 5, 7),
            small_integers(*right, 7, 6),
            executable=executable,
        )


def test_weights_are_packed_once_for_all_variants():
    weights = tl.constant(floats(40, 100))
    executable = tl.jit(lambda x: x @ weights)
    executable(floats(3, 40))
    executable(floats(2, 3, 40))
    assert len(executable._plans._compiler.constants.packed) == 1


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), (1, 2), None])
def test_reductions_on_any_axes(axis, forbid_compiling):
    def reductions(x):
        return x.sum(axis), x.max(axis), softmax(x, axis), (x - x.mean(axis, keepdims=True)) * 2

    executable = tl.jit(reductions, threads=2, debug=True)
    for shape in (1, 1, 1), (3, 1, 17), (2, 33, 16), (70, 40, 130):
        check(reductions, small_integers(*shape), executable=executable, tolerance=1e-5)
        forbid_compiling()


def test_a_long_float32_sum_keeps_its_small_terms():
    x = np.full(5_000_000, 0.1, np.float32)
    assert tl.ops.sum(x) == np.float32(x.sum(dtype=np.float64))


NARROW = {
    "symmetric": lambda a, x, y: (a.T @ a, a @ a.T),
    "symmetric, with an epilogue that is not": lambda a, x, y: a.T @ a * 2 + x,
    "not symmetric": lambda a, x, y: (a[1:].T @ a[:-1], a[:, 1:].T @ a[:, :-1]),
    "symmetric in a batch": lambda a, x, y: (z := np.stack([a, a + 1])).mT @ z,
    "vectors": lambda a, x, y: (a @ x, y @ a, a.T @ y, x @ a.T, y[::-1] @ a[:, 1:] + 1),
    "strided vectors": lambda a, x, y: (
        a[:, 0] @ y,
        a[:, ::2] @ x[::2],
        y @ a[:, ::3],
        a @ x[::-1],
    ),
    "repeated elements": lambda a, x, y: (
        np.broadcast_to(x[0], y.shape) @ np.broadcast_to(x[-1], y.shape)
    ),
}


@pytest.mark.parametrize("name", NARROW)
def test_symmetric_and_narrow_products(name):
    executable = tl.jit(NARROW[name], threads=2, debug=True)
    for rows, columns in (1, 1), (7, 97), (16, 144), (131, 250), (300, 33):
        operands = small_integers(rows, columns), small_integers(columns), small_integers(rows)
        check(NARROW[name], *operands, executable=executable)


def test_few_long_rows():
    check(lambda a, b: a @ b.T, small_integers(3, 40_001), small_integers(4, 40_001))


def test_batches_of_small_matrices():
    def function(a, b):
        return a @ b + a[..., :1], a[:, :1].mT @ a

    executable = tl.jit(function, threads=2, debug=True)
    for count, rows, depth, columns in (0, 2, 2, 2), (700, 3, 3, 3), (300, 8, 8, 16), (9, 1, 5, 1):
        a, b = small_integers(count, 2, rows, depth), small_integers(count, 1, depth, columns)
        check(function, a, b, executable=executable)
