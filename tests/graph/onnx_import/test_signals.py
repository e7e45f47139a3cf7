"""Fourier transforms beside NumPy, and mel filters beside ONNX Runtime."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats
from support.graphs import Fixed, assert_like_peer, one_node, run_node
from thunkline.errors import InputError


def pairs(z):
    return np.stack([z.real, z.imag], axis=-1)


def numbers(x):
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("parts", "attributes", "reference"),
    [
        (1, {}, lambda *x: pairs(np.fft.fft(*x))),
        (2, {}, lambda *x: pairs(np.fft.fft(*x))),
        (1, {"onesided": 1}, lambda *x: pairs(np.fft.rfft(*x))),
        (1, {"inverse": 1}, lambda *x: pairs(np.fft.ifft(*x))),
        (2, {"inverse": 1}, lambda *x: pairs(np.fft.ifft(*x))),
        (2, {"inverse": 1, "onesided": 1}, lambda *x: np.fft.irfft(*x)[..., None]),
    ],
)
def test_a_transform_is_numpys_at_any_length(parts, attributes, reference, dtype):
    x = floats(2, 8, 3, parts, dtype=dtype)
    model, _ = one_node("DFT", x, np.array(8), Fixed(1), **attributes)
    transform = tl.load(model, debug=True)
    for length in 8, 1, 2, 5, 13:
        assert_same(transform(x, length), reference(numbers(x), length, 1))
    with pytest.raises(InputError, match="at least one point"):
        transform(x, 0)


def test_a_long_transform_takes_little_memory():
    x = floats(1, 48000, 1)
    transform = tl.load(one_node("DFT", x, onesided=1)[0])
    assert_same(transform(x), pairs(np.fft.rfft(x[..., 0])), 2e-4)  # The bins are about 200.
    assert transform.explain(x).arena_bytes < 1 << 20


def test_the_weak_bins_of_a_smooth_signal_are_accurate():
    signal, window = f32(np.sin(np.arange(400) / 100)), f32(np.hanning(21)[:20])
    frames = np.lib.stride_tricks.sliding_window_view(np.float64(signal), 20)[::5] * window
    spectra = run_node("STFT", signal.reshape(1, -1, 1), Fixed(5), window)
    np.testing.assert_allclose(numbers(spectra)[0], np.fft.rfft(frames), rtol=1e-5)


def test_a_signal_has_one_part_or_two():
    with pytest.raises(InputError, match="1 or 2 parts, got 3"):
        run_node("DFT", floats(1, 8, 3))


@pytest.mark.parametrize(("bands", "length"), [(80, 400), (13, 2048)])
def test_mel_filters(bands, length):
    sizes = map(Fixed, (bands, length, 16000))
    assert_like_peer(*one_node("MelWeightMatrix", *sizes, f32(20), f32(7600)))
