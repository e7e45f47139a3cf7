"""Differentiates one of NPBench's programs, and prints each figure as a line of JSON.

The function is the sum of the program's float results: those that it returns, and the arguments
that it changes. The gradient is in every argument that is an array of floats.
"""

import copy
import functools
import json
import math
import os
import resource
import signal
import sys
import time
import warnings

import numpy as np
from threadpoolctl import threadpool_limits

import thunkline as tl

from .derivatives import floats_in, inner, moved, random_like
from .npbench import ROUNDS, Program, timed

# JAX's tapes for some loops would fill any memory, and it unrolls others for minutes.
MOST_BYTES, MOST_SECONDS = 8 << 30, 15


def _total(results):
    total = 0.0
    for x in results:
        if isinstance(x, tuple | list):
            total = total + _total(x)
        elif x is not None and np.asarray(x).dtype.kind in "fc":
            total = total + np.sum(x).real
    return total


class Objective:
    def __init__(self, folder, name):
        self.program = Program(folder, name)
        self.arguments, kernel = self.program.arguments("S"), self.program.function
        arrays = (n for n, x in enumerate(self.arguments) if np.ndim(x) and floats_in(x))
        self.positions = tuple(arrays)
        # Some start at a fixed point, so a program is asked what it writes to, and not compared.
        changed = tuple(n for n in self.positions if self._writes_to(n))
        self.function = lambda *given: _total([kernel(*given), [given[n] for n in changed]])

    def _writes_to(self, position):
        given = copy.deepcopy(self.arguments)
        given[position].flags.writeable = False
        try:
            self._compiled(*given)
        except ValueError:
            return True
        return False

    @functools.cached_property
    def _compiled(self):
        return tl.jit(self.program.function)

    def disagreement(self, gradient):
        """The least error beside central differences of the compiled function, at several steps.

        The arguments are widened to float64. The unit is the usual size of such a slope.
        """
        wide = list(self.arguments)
        for n in self.positions:
            wide[n] = wide[n].astype(np.result_type(wide[n], float))
        point, compiled = [wide[n] for n in self.positions], tl.jit(self.function)
        # Each element moves by its own size, since some programs have a kink or a jump at 0.
        sizes = [abs(x) if x.any() else 1 for x in point]
        direction = list(map(np.multiply, random_like(point, np.random.default_rng(0)), sizes))

        def at(step):
            given = dict(zip(self.positions, moved(point, direction, step), strict=True))
            try:
                return compiled(*(given.get(n, copy.deepcopy(x)) for n, x in enumerate(wide)))
            except np.linalg.LinAlgError:
                return np.nan

        found = gradient(*wide)
        ours = inner(found, direction)
        usual = math.hypot(*(np.linalg.norm(x * y) for x, y in zip(found, direction, strict=True)))
        slopes = np.array(
            [(at(step) - at(-step)) / (2 * step) for step in 10.0 ** -np.arange(3, 14)]
        )
        return float(np.nanmin(abs(ours - slopes)) / (usual + 1e-6 * abs(at(0))))


def _beside_jax(objective):
    """What times `jax.grad` of NPBench's version for JAX, or None if that fails."""
    import jax

    jax.config.update("jax_enable_x64", True)
    given = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in objective.arguments]
    positions = objective.positions

    def total(*arrays):
        chosen = dict(zip(positions, arrays, strict=True))
        results = jax.tree.leaves(peer(*(chosen.get(n, x) for n, x in enumerate(given))))
        return sum(x.sum().real for x in results if x.dtype.kind in "fc")

    def seconds():
        start = time.perf_counter()
        jax.block_until_ready(gradient(*(given[n] for n in positions)))
        return time.perf_counter() - start

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.alarm(MOST_SECONDS)  # It ends the process.
    try:
        # Under its own `jax.jit` a count would be traced, and JAX reverses no such loop.
        peer = getattr(peer := objective.program.under_jax(), "__wrapped__", peer)
        gradient = jax.jit(jax.grad(total, range(len(positions))))
        seconds()
    except Exception:  # It has no such version, or one that JAX cannot reverse.
        return None
    signal.alarm(0)
    return seconds


def measure(folder, name, kinds=("error", "forward", "jax")):
    """Yields the error of the gradient, and its least time over the function's and over JAX's."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX sizes its threads by this.
    objective = Objective(folder, name)
    if not objective.positions:
        return
    gradient, arguments = (
        tl.grad(objective.function, objective.positions, threads=1),
        objective.arguments,
    )
    forward = tl.jit(objective.function, threads=1, strict=True)

    def beside(peer):
        with threadpool_limits(1):
            rounds = [(timed(gradient, arguments)[1], peer()) for _ in range(ROUNDS)]
        return min(x for x, _ in rounds) / min(x for _, x in rounds)

    if "error" in kinds:
        yield "error", objective.disagreement(gradient)
    if "forward" in kinds:
        yield "forward", beside(lambda: timed(forward, arguments)[1])
    if "jax" in kinds and (peer := _beside_jax(objective)):
        yield "jax", beside(peer)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for found in measure(*sys.argv[1:]):
        print(json.dumps(found), flush=True)
