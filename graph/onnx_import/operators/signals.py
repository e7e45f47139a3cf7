"""ONNX's Fourier transforms, as matrix products. That suits frames, and not long signals."""

from __future__ import annotations

import math

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from ...symbolic import Int
from .conversion import OperatorCall, converts


@converts("DFT")
def _transform(call: OperatorCall) -> Term:
    graph, x = call.graph, call.term(0)
    axis = call.attribute("axis", 1 if call.opset < 20 else -2)
    axis = graph.axis(
        graph.shapes.guard(call.size(2, "axis")) if call.optional(2) else axis, x.rank
    )
    graph.require(int(axis < x.rank - 1), "the last axis holds the real and imaginary parts")
    inverse, one_sided = call.attribute("inverse", 0), call.attribute("onesided", 0)
    # ONNX's cases of this expect the rounding errors of NumPy's FFT where the exact result is 0.
    if inverse and not one_sided:
        raise call.unsupported("a two-sided inverse")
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
    frames = frames * window.reshape(length, 1) if window else frames
    return _fourier(frames, length, inverse=False, one_sided=call.attribute("onesided", 1))


def _fourier(x: Term, length: Int, inverse: bool, one_sided: bool) -> Term:
    """The transform of [..., samples, parts], cut or padded to `length`. Sums are in float64."""
    graph, (*batch, samples, parts) = x.graph, x.shape
    graph.require(sym.less(0, length), "expected a positive length, got {}", length)
    is_valid = sym.either(sym.equal(parts, 1), sym.equal(parts, 2))
    graph.require(is_valid, "expected a last axis of size 1 or 2, got {}", parts)
    half, gives_real = length // 2 + 1, inverse and one_sided
    taken = sym.minimum(samples, half if gives_real else length)
    bins, given = half if one_sided and not inverse else length, 1 if gives_real else 2
    sample, part, bin_, share = (
        Term.positions(graph, size, axis, 4)
        for axis, size in enumerate((taken, parts, bins, given))
    )
    # In quarters of `length`, so that an imaginary part on either side is a turn by one.
    phase = (sample * bin_ * (4 if inverse else -4) + (part - share) * length) % (4 * length)
    # The cosine as a sine about its nearest zero, so that what must be real has no imaginary part.
    from_zero = abs(Term.positions(graph, 4 * length) - 2 * length) - length
    matrix = (from_zero.cast(np.float64) * (math.tau / 4) / length).apply("sin").take(phase, 0)
    if gives_real:  # All but the ends stand for their mirror images too.
        matrix = (sample * 2 % length).apply("equal", 0).choose(matrix, matrix * 2)
    matrix = matrix / length if inverse else matrix
    rows = x.narrow(-2, 0, taken).cast(np.float64).reshape(*batch, taken * parts)
    result = rows @ matrix.reshape(taken * parts, bins * given)
    return result.cast(x.dtype).reshape(*batch, bins, given)
