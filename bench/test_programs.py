"""Public programs under a bare `tl.jit`, and what they use most: objects, lists and draws."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
from threadpoolctl import threadpool_limits

import thunkline as tl
from support import WARM_UP, assert_same, floats, public_programs, run_python


@pytest.fixture(scope="module")
def folder(request):
    given = request.config.getoption("--programs") or pytest.skip("it needs PROGRAMS=FOLDER")
    return os.path.abspath(given)


@pytest.fixture(scope="module")
def new_cache(tmp_path_factory):
    """Makes caches that have only the engine's own routines."""
    run_python(WARM_UP, THUNKLINE_CACHE_DIR=(engine := tmp_path_factory.mktemp("engine")))
    return lambda: shutil.copytree(engine, tmp_path_factory.mktemp("cache"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def report(folder, new_cache):
    def measured(name):
        done = subprocess.run(
            [sys.executable, "-m", public_programs.__name__, folder, name],
            cwd=Path(public_programs.__file__).parents[1],
            env=os.environ | {"THUNKLINE_CACHE_DIR": str(new_cache())},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return measured


@pytest.fixture(scope="module")
def reports(report):
    return {name: report(name) for name in public_programs.PROGRAMS}


@pytest.mark.slow
def test_public_programs_agree(gate, reports):
    """Public functions whose results or effects differ from plain Python's."""
    wrong = [f"{name}: {found['problem']}" for name, found in reports.items() if found["problem"]]
    gate.require(len(wrong), at_most=0, note=f"of {len(reports)} {'; '.join(wrong)}")


@pytest.mark.slow
def test_public_programs_speed(gate, reports):
    """Public functions beside plain Python: geometric mean."""
    gate.require_mean({name: found["ratio"] for name, found in reports.items()}, at_most=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("figure", "limit"), [("ratio", 1.1), ("first", 5)], ids=["ratio", "first call"]
)
def test_public_programs_worst(gate, reports, figure, limit):
    """The slowest public function, and the longest first call in seconds."""
    gate.require_each({name: found[figure] for name, found in reports.items()}, at_most=limit)


@pytest.mark.slow
def test_a_kalman_filter_on_10000_rows(gate, reports):
    """filterpy's `batch_filter` on 10,000 rows, beside plain Python."""
    found = reports["filterpy.KalmanFilter.batch_filter"]
    assert found["variants"] == 1
    gate.require(found["ratio"], at_most=0.1)


def metropolis(steps, rng):
    x, accepted, chain = 0.0, 0, np.empty(steps)
    for step in range(steps):
        proposal = x + rng.normal()
        if rng.random() < np.exp(0.5 * (x * x - proposal * proposal)):
            x, accepted = proposal, accepted + 1
        chain[step] = x
    return chain, accepted / steps


def test_a_metropolis_loop(gate):
    """A scalar Metropolis loop, beside the same under `@njit`."""
    sides = tl.jit(metropolis, threads=1, strict=True), numba.njit(metropolis)
    assert_same(*(f(1000, np.random.default_rng(0)) for f in (sides[0], metropolis)))
    gate.compare(*(partial(f, 100_000, np.random.default_rng(0)) for f in sides), at_most=2)


def test_a_call_with_a_numpy_scalar(gate):
    """A call with a `np.float64`, beside one with a `float`."""
    scaled, x = tl.jit(lambda x, a: x * a + 1, threads=1), floats(4, dtype=float)
    calls = partial(scaled, x, np.float64(0.5)), partial(scaled, x, 0.5)
    gate.compare(*calls, at_most=1.2, calls=2000)


class Body:
    def __init__(self, position, velocity, force):
        self.position, self.velocity, self.force = position, velocity, force

    def move(self):
        self.position = self.position + 0.1 * self.velocity + 0.005 * self.force


def test_a_call_with_an_object(gate):
    """A method that reads three arrays and rebinds one, beside the arrays by position."""
    arrays = [floats(4, dtype=float, seed=seed) for seed in range(3)]
    by_position = tl.jit(lambda x, v, f: x + 0.1 * v + 0.005 * f, threads=1)
    (method := tl.jit(Body.move, threads=1, strict=True))(body := Body(*arrays))
    assert_same(body.position, by_position(*arrays))
    gate.compare(partial(method, body), partial(by_position, *arrays), at_most=3, calls=2000)


def lorenz(t, state, sigma=10.0, rho=28.0, beta=8 / 3):
    x, y, z = state
    return np.array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])


def test_solve_ivp_on_the_lorenz_system(gate):
    """`solve_ivp` on the Lorenz system, beside the plain function."""
    sides = tl.jit(lorenz, threads=1), lorenz
    ours, plain = (partial(scipy.integrate.solve_ivp, f, (0, 5), [1.0, 1.0, 1.0]) for f in sides)
    assert_same(ours().y, plain().y, 1e-6)
    gate.compare(ours, plain, at_most=1, calls=3, rounds=41)


def conjugate_gradients(a, b, steps):
    x, r = np.zeros_like(b), b.copy()
    p, norm = r.copy(), r @ r
    for _ in range(steps):
        q = a @ p
        alpha = norm / (p @ q)
        x += alpha * p
        r -= alpha * q
        norm, before = r @ r, norm
        if np.sqrt(norm) < 1e-10:
            break
        p = r + norm / before * p
    return x


@pytest.mark.parametrize("side", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_conjugate_gradients(gate, side):
    """40 conjugate-gradient steps on a square grid's Laplacian, beside SciPy."""
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], (-1, 0, 1), (side, side))
    given = scipy.sparse.kronsum(line, line, "csr"), floats(side * side, dtype=float), 40
    ours = tl.jit(conjugate_gradients, threads=1, strict=True)
    assert_same(ours(*given), conjugate_gradients(*given), 1e-8)
    with threadpool_limits(1):
        gate.compare(partial(ours, *given), partial(conjugate_gradients, *given), at_most=0.7)


def nested(x):
    total = 0.0
    for i in range(8):
        for j in range(8):
            for k in range(8):
                for m in range(8):
                    for n in range(8):
                        total += x[i + j] * x[k + m + n]
    return total


def squares(x):
    return sum(v * v for v in x)


def sliding_maxima(x):
    return np.array([x[i : i + 5].max() for i in range(len(x) - 4)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "size"),
    [(nested, 32), (squares, 100_000), (sliding_maxima, 20_000)],
    ids=["five nested `range(8)`", "a generator's sum of 100,000", "a comprehension of 20,000"],
)
def test_first_call_of_a_long_loop(gate, new_cache, function, size):
    """The first call of a long loop, in seconds."""
    script = (
        f"import time, numpy as np, thunkline as tl\n{inspect.getsource(function)}"
        f"x, start = np.linspace(-1, 1, {size}), time.perf_counter()\n"
        f"result = tl.jit({function.__name__}, threads=1, strict=True)(x)\n"
        "print(time.perf_counter() - start)\n"
        f"np.testing.assert_allclose(result, {function.__name__}(x), 1e-9)"
    )
    gate.require(float(run_python(script, THUNKLINE_CACHE_DIR=new_cache())), at_most=1)
