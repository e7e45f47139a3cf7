"""ONNX's Fourier transforms, whose complex numbers are pairs along a last axis, and mel filters."""

from __future__ import annotations

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.numpy_loops import fourier
from ...builders.terms import Term
from ...ir import constant
from ...symbolic import Int
from .conversion import OperatorCall, converts

# The mel scale is linear well below this many hertz, and logarithmic well above.
_MEL_CORNER = 700


@converts("DFT")
def _transform(call: OperatorCall) -> Term:
    graph, x = call.graph, call.term(0)
    axis = call.attribute("axis", 1 if call.opset < 20 else -2)
    axis = graph.axis(
        graph.shapes.guard(call.size(2, "axis")) if call.optional(2) else axis, x.rank
    )
    graph.require(int(axis < x.rank - 1), "the last axis holds the real and imaginary parts")
    inverse, one_sided = call.attribute("inverse", 0), call.attribute("onesided", 0)
    length = 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]
    length = call.size(1, "dft_length") if call.optional(1) else length
    return _fourier(x.move_axis(axis, -2), length, inverse, one_sided).move_axis(-2, axis)


@converts("STFT")
def _short_time_transform(call: OperatorCall) -> Term:
    graph, signal, window = call.graph, call.term(0), call.optional_term(2)
    signal = signal.reshape(*signal.shape, 1) if signal.rank == 2 else signal
    step, samples = call.size(1, "frame_step"), signal.shape[1]
    length = window.shape[0] if window else samples
    length = call.size(3, "frame_length") if call.optional(3) else length
    fits = sym.every(sym.less(0, step), sym.at_most(length, samples))
    graph.require(fits, "cannot take frames of {} by steps of {} from {}", length, step, samples)
    starts = Term.positions(graph, (samples - length) // step + 1, 0, 2) * step
    frames = signal.take(starts + Term.positions(graph, length, 1, 2), 1)
    # In float32 a weak bin may cancel to exactly 0, whose phase some vocoders make NaN.
    frames = frames.cast(np.float64)
    frames = frames * window.reshape(length, 1).cast(np.float64) if window else frames
    spectra = _fourier(frames, length, inverse=False, one_sided=call.attribute("onesided", 1))
    return spectra.cast(signal.dtype)


def _fourier(x: Term, length: Int, inverse: bool, one_sided: bool) -> Term:
    """Returns the Fourier transform of [..., samples, parts], cut or padded to `length`."""
    graph, (*shape, parts) = x.graph, x.shape
    graph.require(int(x.dtype.kind == "f"), f"expected floats, got {x.dtype}")
    is_real = graph.shapes.guard(sym.equal(parts, 1))
    graph.require(is_real or sym.equal(parts, 2), "expected 1 or 2 parts, got {}", parts)
    scale = 1 / x.like(length) if inverse else x.like(1)

    def transform(name: str, signal: Term) -> Term:
        return x.like(fourier(graph, name, signal.value, length, scale.value))

    if is_real and not inverse:
        half = transform("rfft", x.reshape(*shape)).then(ops.Bitcast(x.dtype))
        return half if one_sided else _mirrored(half, length)
    pairs = x.pad(-1, 0, 1) if is_real else x.reshape(*shape, 2)
    signal = pairs.then(ops.Bitcast(np.result_type(x.dtype, 1j)))
    if inverse and one_sided:
        result = transform("irfft", signal)
        return result.reshape(*result.shape, 1)
    result = transform("ifft" if inverse else "fft", signal).then(ops.Bitcast(x.dtype))
    return result.narrow(-2, 0, length // 2 + 1) if one_sided else result


def _mirrored(half: Term, length: Int) -> Term:
    """Returns a real signal's whole spectrum from its `half`, by appending the conjugates."""
    count = sym.maximum(length - half.shape[-2], 0)
    return half.join(-2, half.narrow(-2, count, count, -1) * constant([1, -1], half.dtype))


@converts("MelWeightMatrix", as_stored=True)
def _mel_weights(call: OperatorCall) -> Term:
    """Converts MelWeightMatrix: a triangle per band, with corners on bins evenly spaced in mels."""
    graph, bands, length = call.graph, call.size(0, "num_mel_bins"), call.size(1, "dft_length")
    rate, lowest, highest = (call.term(at).reshape().cast(np.float64) for at in (2, 3, 4))
    graph.require(sym.at_most(0, sym.minimum(bands, length)), "expected sizes of at least 0")
    low, high = ((hertz / _MEL_CORNER).apply("log1p") for hertz in (lowest, highest))
    mels = Term.positions(graph, bands + 2).cast(np.float64) * ((high - low) / (bands + 2)) + low
    corners = (mels.apply("expm1") * _MEL_CORNER * (length + 1) / rate).apply("floor")
    left, centre, right = (corners.narrow(0, first, bands) for first in range(3))
    bins = Term.positions(graph, length // 2 + 1, 0, 2).cast(np.float64)
    slopes = (bins < centre).choose(
        (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    weights = ((bins > left) & (bins < right)).choose(slopes, 0)
    result = bins.apply("equal", centre).choose(1, weights)
    return result.cast(call.dtype("output_datatype", np.float32))
