"""Products of arguments beside NumPy's BLAS."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import thunkline as tl

PRODUCTS = {
    "square": (lambda a, b: a @ b, (1000, 1000), (1000, 1000)),
    "transposed": (lambda a, b: a.T @ b.T, (1000, 1000), (1000, 1000)),
    "symmetric": (lambda a: a.T @ a, (1000, 1000)),
    "8_rows": (lambda a, b: a @ b, (8, 2000), (2000, 2000)),
    "8_long_rows": (lambda a, b: a @ b, (8, 30_000), (30_000, 2000)),
    "vector_matrix": (lambda a, b: a @ b, (2000,), (2000, 2000)),
    "matrix_vector": (lambda a, b: a @ b, (2000, 2000), (2000,)),
    "tiny_matrices": (lambda a, b: a @ b, (100_000, 3, 3), (100_000, 3, 3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(gate, name, dtype, threads):
    """A matrix product of arguments, beside NumPy's OpenBLAS."""
    function, *shapes = PRODUCTS[name]
    operands = [np.random.default_rng(0).random(shape, dtype) for shape in shapes]
    ours = tl.jit(function, threads=threads)
    np.testing.assert_allclose(ours(*operands), function(*operands), rtol=1e-4)
    with threadpool_limits(threads):
        gate.compare(
            lambda: ours(*operands), lambda: function(*operands), at_most=1.1, threaded=threads > 1
        )
