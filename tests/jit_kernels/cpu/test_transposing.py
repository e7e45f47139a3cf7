"""The copy that transposes in registers."""

import numpy as np
import pytest

import thunkline as tl


@pytest.mark.vector_width
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0), (2, 0, 1)])
def test_every_bit_arrives_at_any_size(dtype, order):
    transposed = tl.jit(lambda x: x[:, 1:].transpose(order), debug=True, threads=2)
    random = np.random.default_rng(0)
    for shape in (3, 131, 70), (65, 17, 16), (1, 2, 1), (2, 1, 40), (0, 9, 9), (3, 300, 260):
        # Random bytes hold every kind of NaN.
        x = np.frombuffer(random.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)
        expected = x.reshape(shape)[:, 1:].transpose(order)
        actual = transposed(x.reshape(shape))
        assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())
