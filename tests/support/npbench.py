"""Runs one of NPBench's NumPy programs under a bare `tl.jit`, and prints how it went as JSON."""

import copy
import importlib.util
import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import thunkline as tl

ROUNDS = 7


def names_in(folder):
    return sorted(path.stem for path in Path(folder, "bench_info").glob("*.json"))


class Program:
    def __init__(self, folder, name):
        self._info = json.loads(Path(folder, "bench_info", f"{name}.json").read_text())["benchmark"]
        self._folder = Path(folder, "npbench", "benchmarks", self._info["relative_path"])
        self.function = getattr(self._module("_numpy"), self._info["func_name"])

    def under_numba(self):
        """NPBench's own version for Numba's nopython mode, if it has one."""
        if (self._folder / f"{self._info['module_name']}_numba_n.py").exists():
            return getattr(self._module("_numba_n"), self._info["func_name"])
        return None

    def under_jax(self):
        if (self._folder / f"{self._info['module_name']}_jax.py").exists():
            return getattr(self._module("_jax"), self._info["func_name"])
        return None

    def _module(self, suffix):
        name = self._info["module_name"] + suffix
        spec = importlib.util.spec_from_file_location(name, self._folder / f"{name}.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def arguments(self, preset):
        values = dict(self._info["parameters"][preset])
        if init := self._info.get("init"):
            made = getattr(self._module(""), init["func_name"])(
                *map(values.get, init["input_args"])
            )
            names = init["output_args"]
            values |= dict(zip(names, made if len(names) > 1 else [made], strict=True))
        return [values[name] for name in self._info["input_args"]]

    def agrees(self, ours, theirs):
        """By NPBench's own tolerances, and also in dtype and shape."""
        if isinstance(theirs, tuple | list):
            return len(ours) == len(theirs) and all(map(self.agrees, ours, theirs))
        if theirs is None:
            return ours is None
        a, b, limits = np.asarray(ours), np.asarray(theirs), self._info
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        is_close = np.allclose(a, b, limits.get("rtol", 1e-5), limits.get("atol", 1e-8), True)
        return bool(
            is_close or np.linalg.norm(a - b) < limits.get("norm_error", 1e-5) * np.linalg.norm(b)
        )


def timed(function, arguments):
    arguments, start = copy.deepcopy(arguments), time.perf_counter()
    return (function(*arguments), arguments), time.perf_counter() - start


def speeds(folder, name, threads):
    """The least seconds of each side, in alternating rounds. Peers run beside one thread only."""
    from numba.core.errors import NumbaError  # A timed start must not find Numba imported.

    program = Program(folder, name)
    arguments = program.arguments("S")
    sides = {f"ours_{n}": tl.jit(program.function, threads=n) for n in {1, threads}}
    if threads == 1:
        sides |= {"numpy": program.function, "numba": program.under_numba()}
    with threadpool_limits(1):
        if sides.get("numba"):
            try:
                timed(sides["numba"], arguments)
            except NumbaError:  # Some of them are written for an older Numba.
                del sides["numba"]
        rounds = [
            {side: timed(function, arguments)[1] for side, function in sides.items() if function}
            for _ in range(ROUNDS)
        ]
    return {side: min(times[side] for times in rounds) for side in rounds[0]}


def beside_jax(folder, name):
    """Our least time over that of NPBench's version for JAX, on one core. None if that fails."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX sizes its threads by this.
    import jax

    jax.config.update("jax_enable_x64", True)
    program = Program(folder, name)
    ours, arguments = tl.jit(program.function, threads=1), program.arguments("S")
    resident = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in arguments]

    def theirs():
        start = time.perf_counter()
        jax.block_until_ready(peer(*resident))
        return time.perf_counter() - start

    try:
        peer = program.under_jax()
        theirs()
    except Exception:  # It has no such version, or one for another release of JAX.
        return None
    with threadpool_limits(1):
        rounds = [(timed(ours, arguments)[1], theirs()) for _ in range(ROUNDS)]
    return min(x for x, _ in rounds) / min(x for _, x in rounds)


def measure(folder, name, is_thorough):
    program = Program(folder, name)
    ours, arguments = tl.jit(program.function, strict=True), program.arguments("S")
    try:
        result, first = timed(ours, arguments)
    except tl.ThunklineError as error:
        return {"outcome": "refused", "error": str(error)}
    if not is_thorough:
        return {"first": first}
    expected, count = timed(program.function, arguments)[0], len(ours._plans.loaded)
    # `explain` finds the variant as a call does, and spares the time that the larger run takes.
    ours.explain(*program.arguments("M"))
    return {
        "outcome": "agrees" if program.agrees(result, expected) else "wrong",
        "first": first,
        "recompiles": len(ours._plans.loaded) > count,
        "guards": ours.explain(*arguments).guards,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, name, *mode = sys.argv[1:]
    found = beside_jax(folder, name) if mode == ["jax"] else measure(folder, name, not mode)
    print(json.dumps(found))
