"""Loops and long formulas, beside the same under Numba and JAX, on one thread."""

import os

import numba
import numpy as np
import pytest

import thunkline as tl

pytestmark = pytest.mark.slow

generator = np.random.default_rng(0)


def triangle(c, a, scale):
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            c[i, : i + 1] += scale * a[i, k] * a[: i + 1, k]


def sweep(a):
    for i in range(a.shape[0]):
        for j in range(1, a.shape[1]):
            a[i, j] += a[i, j - 1]
            a[i, j] /= 9


def sliced_stencil(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (
            a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1]
        )
        a[1:-1, 1:-1] = 0.2 * (
            b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1]
        )


def rolled_stencil(a, b, steps):
    def mean(x):
        return 0.2 * (
            x + np.roll(x, 1, 1) + np.roll(x, -1, 1) + np.roll(x, -1, 0) + np.roll(x, 1, 0)
        )

    for _ in range(steps):
        b[:] = mean(a)
        a[:] = mean(b)


@numba.njit
def explicit_stencil(a, b, steps):
    for _ in range(2 * steps):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = 0.2 * (a[i, j] + a[i, j - 1] + a[i, j + 1] + a[i + 1, j] + a[i - 1, j])
        a, b = b, a


def agrees(ours, function, *arguments):
    mine, theirs = ([np.copy(x) if np.ndim(x) else x for x in arguments] for _ in range(2))
    ours(*mine)
    function(*theirs)
    return all(map(np.allclose, mine, theirs))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (triangle, (generator.random((70, 70)), generator.random((70, 50)), 1.5)),
        (sweep, (generator.random((130, 130)),)),
    ],
    ids=["triangle", "sweep"],
)
def test_scalar_loop(gate, function, arguments):
    """A loop over parts of rows or single elements, beside the same under `@njit`."""
    ours, peer = tl.jit(function, threads=1), numba.njit(function)
    assert agrees(ours, function, *arguments)
    first, *rest = arguments
    gate.compare(
        lambda: ours(first.copy(), *rest), lambda: peer(first.copy(), *rest), at_most=1.5, calls=20
    )


@pytest.mark.parametrize(
    ("function", "limit"), [(sliced_stencil, 1.0), (rolled_stencil, 1.3)], ids=["slices", "roll"]
)
def test_stencil(gate, function, limit):
    """A five-point stencil on 150 square, beside explicit Numba loops."""
    arguments = generator.random((150, 150)), generator.random((150, 150)), 50
    ours = tl.jit(function, threads=1)
    assert agrees(ours, function, *arguments)
    gate.compare(
        lambda: ours(*arguments), lambda: explicit_stencil(*arguments), at_most=limit, calls=5
    )


def formula(xp, salt, heat, depth):
    """300 operations in the manner of an equation of state, whose terms are all shared."""
    root = xp.sqrt(salt)
    terms = [salt * 0.025, heat * 0.025, depth * 0.0001, root * 0.1, 1 / (heat + 9)]
    for number in range(48):
        a, b, c = terms[-1], terms[-3], terms[number // 2]
        terms.append((a * (0.3 + number / 100) + b) * 0.2 - c * a + 0.1)
    return terms[-1], terms[-2] * terms[7], terms[-3] / root, terms[-4] + terms[20] * salt


@pytest.mark.parametrize("size", [4096, 1_000_000])
def test_long_formula(gate, size):
    """A formula of 300 operations with four results, beside JAX."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # JAX sizes its thread pool by this, and keeps to it.
    try:
        import jax

        jax.config.update("jax_enable_x64", True)
        arrays = [generator.uniform(1, 30, size) for _ in range(3)]
        ours = tl.jit(lambda *given: formula(np, *given), threads=1)
        peer = jax.jit(lambda *given: formula(jax.numpy, *given))
        resident = list(map(jax.device_put, arrays))
        np.testing.assert_allclose(ours(*arrays), formula(np, *arrays), rtol=1e-12)
        arena = ours.explain(*arrays).arena_bytes / arrays[0].nbytes
        gate.require(arena, at_most=4, label="arrays in the arena")
        gate.compare(
            lambda: ours(*arrays),
            lambda: jax.block_until_ready(peer(*resident)),
            at_most=1.0,
            calls=max(200_000 // size, 1),
        )
    finally:
        os.sched_setaffinity(0, cores)
