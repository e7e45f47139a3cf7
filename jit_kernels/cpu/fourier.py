"""Fourier transforms of many short signals, one in each lane of a vector.

Some signals are copied to the stack in digit-reversed order, transformed there in place by
decimation in time, and copied out. An inverse transform is the same with the two parts swapped.
"""

from __future__ import annotations

import math

import numpy as np

from ..compiler import simd
from ..compiler.aliases import Kernel, Record, SimdVector
from ..compiler.compiling import njit
from ..compiler.intrinsics import pointer, row, stack_bytes, words
from ..layouts.ufuncs import FOURIER, FOURIER_LANES, MOST_POINTS, ODD_RADICES

#: The real and imaginary parts of one point of each signal.
_Complex = tuple[SimdVector, SimdVector]
_LANES, _MOST_RADIX = FOURIER_LANES, max(ODD_RADICES)


@njit
def _radix(rest: int) -> int:
    """Returns the radix of the next pass, where the remaining radices multiply to `rest`."""
    if rest % 2 == 0:
        return 2 if rest % 4 else 4
    radix = 3
    while rest % radix:
        radix += 2
    return radix


def tables(dtype: str) -> Kernel:
    """Returns the kernel that fills the twiddle factors and the digit-reversal permutation."""

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(FOURIER, block, 0)
        points, roots, places = args.points, pointer(dtype, args.roots), words(args.places)
        for k in range(points // 2 + 1):
            # From the nearer axis, so that the roots on an axis are exact.
            cosine = math.sin(math.pi * (points - 4 * k) / (2 * points))
            sine = math.sin(math.pi * min(2 * k, points - 2 * k) / points)
            mirror = (points - k) % points
            roots[2 * mirror], roots[2 * mirror + 1] = cosine, sine
            roots[2 * k], roots[2 * k + 1] = cosine, -sine
        places[0], span = 0, 1
        while span < points:
            radix = _radix(points // span)
            for k in range(span * radix - 1, 0, -1):
                places[k] = places[k // radix] + k % radix * span
            span *= radix
        return 0

    return kernel


def transform(dtype: str) -> Kernel:
    size = np.dtype(dtype).itemsize
    half, pitch = _LANES * size, 2 * _LANES * size
    signal_bytes, group_bytes = MOST_POINTS * pitch, _MOST_RADIX * pitch

    @njit
    def read(at: int) -> _Complex:
        return simd.read(dtype, _LANES, at), simd.read(dtype, _LANES, at + half)

    @njit
    def write(x: _Complex, at: int) -> None:
        simd.write(x[0], at)
        simd.write(x[1], at + half)

    @njit
    def plus(x: _Complex, y: _Complex) -> _Complex:
        return simd.add(x[0], y[0]), simd.add(x[1], y[1])

    @njit
    def minus(x: _Complex, y: _Complex) -> _Complex:
        return simd.subtract(x[0], y[0]), simd.subtract(x[1], y[1])

    @njit
    def turned(x: _Complex, roots: int, k: int) -> _Complex:
        if k == 0:
            return x
        cosine = simd.read(dtype, 1, roots + 2 * k * size)
        sine = simd.read(dtype, 1, roots + (2 * k + 1) * size)
        real = simd.multiply_add(x[0], cosine, simd.negative(simd.multiply(x[1], sine)))
        return real, simd.multiply_add(x[0], sine, simd.multiply(x[1], cosine))

    @njit
    def butterfly_of_four(at: int, gap: int, roots: int, k: int) -> None:
        a, b = read(at), turned(read(at + gap), roots, k)
        c, d = turned(read(at + 2 * gap), roots, 2 * k), turned(read(at + 3 * gap), roots, 3 * k)
        even, odd, low, high = plus(a, c), plus(b, d), minus(a, c), minus(b, d)
        write(plus(even, odd), at)
        write((simd.add(low[0], high[1]), simd.subtract(low[1], high[0])), at + gap)
        write(minus(even, odd), at + 2 * gap)
        write((simd.subtract(low[0], high[1]), simd.add(low[1], high[0])), at + 3 * gap)

    @njit
    def odd_butterfly(at: int, gap: int, roots: int, k: int, radix: int, unit: int) -> None:
        """Runs a butterfly of odd radix. Mirrored points share their cosines and sines."""
        group, pairs = stack_bytes(group_bytes), radix // 2
        first = total = read(at)
        for q in range(1, pairs + 1):
            a = turned(read(at + q * gap), roots, q * k)
            b = turned(read(at + (radix - q) * gap), roots, (radix - q) * k)
            write(plus(a, b), group + q * pitch)
            write(minus(a, b), group + (radix - q) * pitch)
            total = plus(total, plus(a, b))
        write(total, at)
        zero = simd.start(dtype, "add", _LANES)
        for r in range(1, pairs + 1):
            even, odd, angle = first, (zero, zero), 0
            for q in range(1, pairs + 1):
                angle += r - radix if angle + r >= radix else r
                cosine = simd.read(dtype, 1, roots + 2 * angle * unit * size)
                sine = simd.read(dtype, 1, roots + (2 * angle * unit + 1) * size)
                s, d = read(group + q * pitch), read(group + (radix - q) * pitch)
                even = (
                    simd.multiply_add(s[0], cosine, even[0]),
                    simd.multiply_add(s[1], cosine, even[1]),
                )
                odd = simd.multiply_add(d[1], sine, odd[0]), simd.multiply_add(d[0], sine, odd[1])
            write((simd.subtract(even[0], odd[0]), simd.add(even[1], odd[1])), at + r * gap)
            write(
                (simd.add(even[0], odd[0]), simd.subtract(even[1], odd[1])), at + (radix - r) * gap
            )

    @njit
    def run_passes(signals: int, points: int, roots: int) -> None:
        span = 1
        while span < points:
            radix = _radix(points // span)
            gap, stride, unit = span * pitch, points // (span * radix), points // radix
            for group in range(stride):
                for j in range(span):
                    at = signals + group * radix * gap + j * pitch
                    if radix == 4:
                        butterfly_of_four(at, gap, roots, j * stride)
                    elif radix == 2:
                        a, b = read(at), turned(read(at + gap), roots, j * stride)
                        write(plus(a, b), at)
                        write(minus(a, b), at + gap)
                    else:
                        odd_butterfly(at, gap, roots, j * stride, radix, unit)
            span *= radix

    @njit
    def gathered(at: int, offsets: SimdVector, is_real: int) -> _Complex:
        real = simd.read_at(dtype, at, offsets)
        return real, simd.start(dtype, "add", _LANES) if is_real else simd.read_at(
            dtype, at + size, offsets
        )

    @njit
    def copy_in(args: Record, x: int, lanes: SimdVector, signals: int) -> None:
        """Copies signals to the stack, truncated or zero-padded to `points`.

        For a real result, the input is one half of a Hermitian spectrum.
        """
        points, zero = args.points, simd.start(dtype, "add", _LANES)
        offsets = simd.multiply(lanes, simd.number("int64", args.x_across))
        for k in range(points):
            source = points - k if args.gives_reals and 2 * k > points else k
            real = imaginary = zero
            if source < args.given:
                real, imaginary = gathered(x + source * args.x_along, offsets, args.takes_reals)
            if source != k:
                imaginary = simd.negative(imaginary)
            elif args.gives_reals and (k == 0 or 2 * k == points):
                imaginary = zero
            at = signals + words(args.places)[k] * pitch
            write((imaginary, real) if args.is_inverse else (real, imaginary), at)

    @njit
    def copy_out(args: Record, signals: int, lanes: SimdVector, out: int) -> None:
        scale = simd.read(dtype, 1, args.scale)
        offsets = simd.multiply(lanes, simd.number("int64", args.out_across))
        for k in range(args.wanted):
            a, b = read(signals + k * pitch)
            real, imaginary = (b, a) if args.is_inverse else (a, b)
            if args.takes_reals and (k == 0 or 2 * k == args.points):
                imaginary = simd.start(dtype, "add", _LANES)  # Exactly, as in NumPy
            at = out + k * args.out_along
            simd.write_at("", simd.multiply(real, scale), at, offsets)
            if not args.gives_reals:
                simd.write_at("", simd.multiply(imaginary, scale), at + size, offsets)

    def kernel(block: int, begin: int, end: int) -> int:
        args, signals = row(FOURIER, block, 0), stack_bytes(signal_bytes)
        groups = (args.count + _LANES - 1) // _LANES
        for index in range(begin, end):
            outer, first = index // groups, index % groups * _LANES
            # Lanes past the last signal repeat it.
            lanes = simd.minimum(simd.ramp(_LANES), simd.number("int64", args.count - 1 - first))
            copy_in(args, args.x + outer * args.x_outer + first * args.x_across, lanes, signals)
            run_passes(signals, args.points, args.roots)
            out = args.out + outer * args.out_outer + first * args.out_across
            copy_out(args, signals, lanes, out)
        return 0

    return kernel
