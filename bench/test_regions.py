"""What Python's statements cost a function under `tl.jit`, and NumPy's own tests under it."""

import contextlib
import io
import json
import os
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, numpys_tests

STEPS = 1000


def report(step, u, history, path):
    print(f"step {step}: {u[1, 1]:.3f}")
    history.append(u[1, 1])
    np.save(path, u)


def quiet_stencil(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def reporting_stencil(u, steps, path):
    history = []
    for step in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        if step % 100 == 0:
            print(f"step {step}: {u[1, 1]:.3f}")
            history.append(u[1, 1])
            np.save(path, u)
    return history


def test_a_stencil_loop_that_prints_appends_and_saves(gate, tmp_path):
    """A stencil that prints, appends and saves each 100th step, less those, beside a quiet one."""
    u, path = floats(256, 256, dtype=float), tmp_path / "checkpoint.npy"
    ours, quiet = tl.jit(reporting_stencil, threads=1), tl.jit(quiet_stencil, threads=1)

    def reports_alone():
        history = []
        for step in range(0, STEPS, 100):
            report(step, u, history, path)

    with contextlib.redirect_stdout(io.StringIO()):
        assert_same(ours(u.copy(), 201, path), reporting_stencil(u.copy(), 201, path), 1e-12)
        timed, peer = partial(ours, u, STEPS, path), partial(quiet, u, STEPS)
        gate.compare(timed, peer, at_most=1.2, less=reports_alone)


def parse(text):
    settings = {}
    for line in text.splitlines():
        line = line.partition("#")[0].strip()
        if not line:
            continue
        key, _, value = line.partition("=")
        settings[key.strip().lower()] = int(value) if value.strip().isdigit() else value.strip()
    return settings


def test_a_function_that_is_all_python(gate, benchmark):
    """Microseconds that the decorator adds to a function that parses text."""
    texts = [f"# run {n}\nSize = {n}\nname = a{n}  # short\n\nmode = fast" for n in range(100)]
    ours = tl.jit(parse)
    assert benchmark(lambda: list(map(ours, texts))) == list(map(parse, texts))
    if not benchmark.disabled:
        rounds = [
            [timeit.timeit(lambda f=f: list(map(f, texts)), number=20) for f in (ours, parse)]
            for _ in range(31)
        ]
        more = np.median([a - b for a, b in rounds]) / 20 / len(texts) * 1e6
        gate.require(more, at_most=2)


@pytest.mark.slow
def test_numpys_own_tests(gate, tmp_path):
    """The share of NumPy's own tests that fail with its functions under `tl.jit`."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", numpys_tests.__name__]
    folders = str(Path(numpys_tests.__file__).parents[1]), os.environ.get("PYTHONPATH", "")
    done = subprocess.run(
        [*command, "--pyargs", *numpys_tests.MODULES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
        capture_output=True,
        text=True,
    )
    found = json.loads(done.stdout.splitlines()[-1])
    failing, count = found["failing"], found["calling"]
    print(*failing, sep="\n")
    assert count > 300, done.stdout
    gate.require(len(failing) / count, at_most=0.05, note=f"{len(failing)} of {count}")
