"""Everyday NumPy idioms, beside the one-pass loops that an expert would write under Numba."""

import numba
import numpy as np
import pytest
import scipy.fft

import thunkline as tl

pytestmark = pytest.mark.slow

generator = np.random.default_rng(0)
N = 2_000_000
V, W = generator.random((2, N)).copy()
M, POINTS = generator.random((1400, 1400)), generator.random((1000, 3))
NEAR = np.clip(np.arange(N) + generator.integers(-8, 8, N), 0, N - 1)

# The peers may reorder their sums, as ours do, so that LLVM vectorises them.
careful = numba.njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@careful
def gathered_by_hand(v, w, i):
    total = 0.0
    for k in range(len(v)):
        total += (v[i[k]] - v[k]) ** 2 * w[k]
    return total


@careful
def moment_by_hand(v):
    total = 0.0
    for k in range(len(v)):
        total += v[k] * k
    return total


def laplacian(m):
    p = np.pad(m, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * m


@careful
def laplacian_by_hand(m):
    (rows, columns), out, zeros = m.shape, np.empty_like(m), np.zeros(m.shape[1])
    for i in range(rows):
        up, row, down = m[i - 1] if i else zeros, m[i], m[i + 1] if i + 1 < rows else zeros
        out[i, 0] = up[0] + down[0] + row[1] - 4 * row[0]
        for j in range(1, columns - 1):
            out[i, j] = up[j] + down[j] + row[j - 1] + row[j + 1] - 4 * row[j]
        out[i, -1] = up[-1] + down[-1] + row[-2] - 4 * row[-1]
    return out


@careful
def sums_by_hand(v, w):
    a = b = c = d = 0.0
    for k in range(len(v)):
        a, b, c, d = a + v[k], b + v[k] * w[k], c + w[k] * w[k], d + w[k]
    return a, b, c, d


@careful
def masked_sum_by_hand(v, w):
    total = 0.0
    for k in range(len(v)):
        x = w[k]
        total += x if v[k] > 0.5 else 0.0
    return total


def masked_update(a):
    mask = a > 0.5
    a[mask] = np.sqrt(a[mask])


@careful
def masked_update_by_hand(a):
    for k in range(len(a)):
        a[k] = np.sqrt(a[k]) if a[k] > 0.5 else a[k]


@careful
def histogram_by_hand(v, w):
    totals = np.zeros(500)
    for k in range(len(v)):
        totals[int(v[k] * 499)] += w[k] * w[k]
    return totals


def forces(p):
    d = p[None] - p[:, None]
    return (d * (((d * d).sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)


@careful
def forces_by_hand(p):
    out = np.empty_like(p)
    for i in range(len(p)):
        x = y = z = 0.0
        for j in range(len(p)):
            a, b, c = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            square = a * a + b * b + c * c + 0.01
            scale = 1 / (square * np.sqrt(square))
            x, y, z = x + a * scale, y + b * scale, z + c * scale
        out[i] = x, y, z
    return out


IDIOMS = {
    "gather": (lambda v, w, i: ((v[i] - v) ** 2 * w).sum(), gathered_by_hand, V, W, NEAR),
    "arange": (lambda v: (v * np.arange(v.size)).sum(), moment_by_hand, V),
    "pad": (laplacian, laplacian_by_hand, M),
    "siblings": (lambda v, w: (v.sum(), (v * w).sum(), (w * w).sum(), w.sum()), sums_by_hand, V, W),
    "masked sum": (lambda v, w: w[v > 0.5].sum(), masked_sum_by_hand, V, W),
    "masked update": (masked_update, masked_update_by_hand, V.copy()),
    "bincount": (
        lambda v, w: np.bincount((v * 499).astype(int), w * w, 500),
        *(histogram_by_hand, V, W),
    ),
    "forces": (forces, forces_by_hand, POINTS),
}


def require_same(functions, arguments):
    """Compares their results, or else their first arguments afterwards."""
    found = []
    for function in functions:
        copies = [np.copy(x) if np.ndim(x) else x for x in arguments]
        found.append(copies[0] if (result := function(*copies)) is None else result)
    for other in found[1:]:
        np.testing.assert_allclose(other, found[0], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(gate, name):
    """An idiom, beside a one-pass Numba loop."""
    function, peer, *arguments = IDIOMS[name]
    ours = tl.jit(function, threads=1, strict=True)
    require_same([function, ours, peer], arguments)
    assert ours.explain(*arguments).arena_bytes < arguments[0].nbytes / 4
    gate.compare(lambda: ours(*arguments), lambda: peer(*arguments), at_most=1.1, calls=5)


def sweeps(a, b):
    for _ in range(8):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.25 * (b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def swapped_sweeps(a, b):
    for _ in range(16):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a, b = b, a


@numba.njit
def sweeps_by_hand(a, b):
    for _ in range(16):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = 0.25 * (a[i, j - 1] + a[i, j + 1] + a[i + 1, j] + a[i - 1, j])
        a, b = b, a


def heat(u):
    for _ in range(16):
        middle = u[1:-1, 1:-1, 1:-1]
        sides = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        middle += 0.1 * (sides + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * middle)


@numba.njit
def heat_by_hand(u):
    a, b = u, u.copy()
    for _ in range(16):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                for k in range(1, a.shape[2] - 1):
                    sides = a[i + 1, j, k] + a[i - 1, j, k] + a[i, j + 1, k] + a[i, j - 1, k]
                    change = sides + a[i, j, k + 1] + a[i, j, k - 1] - 6 * a[i, j, k]
                    b[i, j, k] = a[i, j, k] + 0.1 * change
        a, b = b, a


@pytest.mark.parametrize(
    ("function", "peer", "shapes", "limit"),
    [
        (sweeps, sweeps_by_hand, [(4000, 4000)] * 2, 0.6),
        (swapped_sweeps, sweeps_by_hand, [(4000, 4000)] * 2, 0.6),
        (heat, heat_by_hand, [(256, 256, 256)], 0.7),
    ],
    ids=["in turns", "swapped", "in place"],
)
def test_sweeps(gate, function, peer, shapes, limit):
    """16 sweeps of a stencil over 4000 square or 256 cubed, beside Numba loops."""
    arguments, ours = list(map(generator.random, shapes)), tl.jit(function, threads=1, strict=True)
    require_same([ours, peer], arguments)
    gate.compare(lambda: ours(*arguments), lambda: peer(*arguments), at_most=limit, rounds=5)


def fractal(counts, most):
    rows, columns = counts.shape
    for i in range(rows):
        for j in range(columns):
            a, b, x, y, n = 3 * j / columns - 2, 2 * i / rows - 1, 0.0, 0.0, 0
            while n < most and x * x + y * y < 4:
                x, y, n = x * x - y * y + a, 2 * x * y + b, n + 1
            counts[i, j] = n


def smoothed(x, weight):
    y = np.empty_like(x)
    for i in range(x.shape[0]):
        level = 0.0
        for j in range(x.shape[1]):
            level += weight * (x[i, j] - level)
            y[i, j] = level
    return y


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(fractal, (np.zeros((400, 600)), 200)), (smoothed, (M, 0.1))],
    ids=["fractal", "filter"],
)
def test_independent_trips_on_two_threads(gate, function, arguments):
    """Plain nested loops on two threads, beside one."""
    one, two = (tl.jit(function, threads=count, strict=True) for count in (1, 2))
    require_same([numba.njit(function), one, two], arguments)
    gate.compare(lambda: two(*arguments), lambda: one(*arguments), at_most=0.6, calls=3)


def derivative(fft, u, waves):
    return fft.ifft2(1j * waves * fft.fft2(u)).real


@pytest.mark.parametrize(
    "function",
    [lambda fft, u, _: fft.fft2(u), lambda fft, u, w: fft.fft2(u + 1j * w), derivative],
    ids=["real", "complex", "derivative"],
)
def test_fourier(gate, function):
    """`fft2` of 256 square, and a spectral derivative, beside `scipy.fft`."""
    arguments = generator.random((256, 256)), np.fft.fftfreq(256)
    ours = tl.jit(lambda *given: function(np.fft, *given), threads=1, strict=True)
    require_same([ours, lambda *given: function(scipy.fft, *given)], arguments)
    gate.compare(
        lambda: ours(*arguments), lambda: function(scipy.fft, *arguments), at_most=1.1, calls=20
    )
