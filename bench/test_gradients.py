"""Gradients on one thread: beside the compiled function, and beside JAX's."""

import collections
import json
import math
import os
import signal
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


@pytest.fixture(scope="module")
def reports(folder):
    """By kind of figure and by program, what `support.npbench_gradients` has measured."""
    found = collections.defaultdict(dict)
    for name in npbench.names_in(folder):
        command = [sys.executable, "-m", "support.npbench_gradients", os.path.abspath(folder), name]
        done = subprocess.run(command, cwd=Path(npbench.__file__).parents[1], capture_output=True)
        assert done.returncode in (0, -signal.SIGALRM), done.stderr
        for kind, figure in map(json.loads, done.stdout.splitlines()):
            found[kind][name] = figure
    return found


@pytest.mark.slow
def test_npbench_gradients_agree(gate, reports):
    """Gradients of NPBench's programs that differ from central differences."""
    wrong = [name for name, error in reports["error"].items() if not error <= TOLERANCE]
    assert len(reports["error"]) >= 40
    gate.require(len(wrong), at_most=0, note=f"of {len(reports['error'])} {' '.join(wrong)}")


@pytest.mark.slow
def test_npbench_gradients_beside_the_function(gate, reports):
    """Those gradients beside the compiled function: geometric mean."""
    gate.require_mean(reports["forward"], at_most=4)


@pytest.mark.slow
def test_npbench_gradients_beside_jax(gate, reports):
    """Those gradients beside `jax.grad`: geometric mean."""
    gate.require_mean(reports["jax"], at_most=0.3)


@pytest.mark.slow
def test_npbench_slowest_gradient_beside_jax(gate, reports):
    """The slowest gradient beside `jax.grad`."""
    gate.require_each(reports["jax"], at_most=1.5)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_rosenbrock_beside_jax(gate):
    """Value and gradient of a 100-dimensional Rosenbrock function, beside JAX."""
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
    """The gradient of 10,000 stencil steps on 256 square in 256 MiB, beside the function."""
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
