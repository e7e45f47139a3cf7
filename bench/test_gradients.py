"""Gradients on one thread: beside the compiled function, and beside JAX's."""

import json
import math
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, npbench

# Some of the programs round to float32 inside, or have kinks all over.
TOLERANCE = 1e-2


@pytest.fixture(scope="module")
def folder(request):
    return request.config.getoption("--npbench") or pytest.skip("it needs NPBENCH=FOLDER")


def figures(folder, mode):
    """By program, what `support.npbench_gradients` measures, where it has a figure."""
    found = {}
    for name in npbench.names_in(folder):
        command = [sys.executable, "-m", "support.npbench_gradients", os.path.abspath(folder)]
        tests = Path(npbench.__file__).parents[1]
        done = subprocess.run([*command, name, mode], cwd=tests, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        if (figure := json.loads(done.stdout)) is not None:
            found[name] = figure
            print(f"{name:<26}{figure:.3g}")
    return found


@pytest.mark.slow
def test_npbench_gradients_agree(gate, folder):
    errors = figures(folder, "agrees")
    wrong = [name for name, error in errors.items() if not error <= TOLERANCE]
    assert len(errors) >= 40
    gate.require(len(wrong), at_most=0, note=f"of {len(errors)} do not agree {' '.join(wrong)}")


@pytest.mark.slow
def test_npbench_gradients_beside_the_function(gate, folder):
    ratios = figures(folder, "forward").values()
    note = f"geometric mean of {len(ratios)}"
    gate.require(statistics.geometric_mean(ratios), at_most=4, note=note)


@pytest.fixture(scope="module")
def beside_jax(folder):
    return figures(folder, "jax")


@pytest.mark.slow
def test_npbench_gradients_beside_jax(gate, beside_jax):
    note = f"geometric mean of {len(beside_jax)}"
    gate.require(statistics.geometric_mean(beside_jax.values()), at_most=0.3, note=note)


@pytest.mark.slow
def test_npbench_slowest_gradient_beside_jax(gate, beside_jax):
    slow = sorted((name for name, x in beside_jax.items() if x > 1.5), key=beside_jax.get)
    gate.require(max(beside_jax.values()), at_most=1.5, note=" ".join(slow[::-1]))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_rosenbrock_beside_jax(gate):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # JAX sizes its thread pool by this, and keeps to it.
    try:
        import jax

        jax.config.update("jax_enable_x64", True)
        x, ours = floats(100, dtype=float), tl.value_and_grad(rosenbrock, threads=1)
        peer, resident = jax.jit(jax.value_and_grad(rosenbrock)), jax.device_put(x)
        assert_same(ours(x), peer(resident), 1e-12)
        gate.compare(
            partial(ours, x), lambda: peer(resident)[1].block_until_ready(), at_most=0.3, calls=1000
        )
    finally:
        os.sched_setaffinity(0, cores)


def allen_cahn(u, steps):
    for _ in range(steps):
        inner = u[1:-1, 1:-1]
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        inner += 0.1 * (around - 4 * inner) + 0.001 * (inner - inner**3)
    return (u * u).sum()


def test_10000_steps_of_a_stencil_within_256_mib(gate):
    limit, u, steps = 256 << 20, floats(256, 256, dtype=float) / 2, 10_000
    forward = tl.jit(allen_cahn, threads=1)
    gradient = tl.grad(forward, memory_limit=limit)
    assert gradient.memory(u, steps)["cpu"] <= limit
    direction = floats(256, 256, dtype=float, seed=1) * 1e-6
    ahead, behind = (forward(u + sign * direction, steps) for sign in (1, -1))
    assert math.isclose(np.vdot(gradient(u, steps), direction), (ahead - behind) / 2, rel_tol=1e-4)
    gate.compare(
        partial(gradient, u, steps),
        lambda: forward(u.copy(), steps),
        at_most=8,
        rounds=3,
        warm=False,
    )
