"""The engine's own transform of many short signals, beside NumPy's."""

import numpy as np
import pytest

import thunkline as tl
from support import check, floats, task_names


@pytest.mark.vector_width
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 4e-15)])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_every_radix_and_length(name, dtype, tolerance):
    def function(x, points):
        return getattr(np.fft, name)(x, points, axis=1, norm="ortho")

    executable = tl.jit(function, strict=True, threads=2)
    for given, points in (2, 2), (9, 30), (64, 7), (300, 143), (70, 75), (2048, 2048), (17, 17):
        x = floats(2, given, 11, dtype=dtype)
        x = x if name == "rfft" else x + 1j * x[::-1, ::-1]
        expected = function(x.astype(np.result_type(x, np.float64)), points)
        assert abs(executable(x, points) - expected).max() <= tolerance * abs(expected).max()
        assert (f"{name} transform" in task_names(executable, x, points)) == (points != 17)


def test_few_or_long_signals_are_left_to_numpy():
    executable = tl.jit(np.fft.fft, strict=True)
    for shape in (3, 64), (8, 4096), (0, 8):
        check(np.fft.fft, x := floats(*shape), executable=executable, tolerance=1e-5)
        assert "fft transform" not in task_names(executable, x)


def test_the_first_and_last_bins_of_real_signals_are_real():
    bins = tl.jit(np.fft.rfft, strict=True)(floats(32, 10))
    assert not bins[:, [0, -1]].imag.any()
