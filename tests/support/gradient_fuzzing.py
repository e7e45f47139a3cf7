"""Differentiates random programs, and compares with finite differences of plain Python.

The programs are those of `source_fuzzing`, with more statements that are not linear, and every
twentieth is one of `loop_fuzzing`. Their numbers are moved off the whole ones, where the kinks are.
Run it with `python -m support.gradient_fuzzing`.
"""

import argparse
import collections
import concurrent.futures
import functools
import gc
import re
import sys
import traceback
import warnings
from unittest import mock

import numpy as np

import thunkline as tl
from thunkline.errors import InputError, TraceError
from thunkline.graph.autodiff import checkpoints
from thunkline.graph.tracing.recorder import NeedsPythonError

from . import defined, loop_fuzzing, source_fuzzing
from .derivatives import inner, moved, random_like
from .fuzzed_world import KINDS, World

#: In the templates of `source_fuzzing`.
CURVES = """
{A}[{j}] *= np.cos({s}); {A} *= np.sin({a}); {A} = np.tanh({A} * {s}); {S} = np.sin({S} * {s}); {x} = {a} / (2 + np.cos({a}))
{A}[1:] = np.sin({A}[:-1] * {A}[1:]); {x} = np.sqrt({a} * {a} + 1); {x} = np.where({A} > 0, np.sqrt(abs({A})), {s}); {x} = {m} @ {u}
for y in range(1, len({U})): {U}[y] += np.sin({U}[:y] @ {U}[1 : y + 1]); for y in {u}: {S} = np.cos({S} * y + {s})
for y in range(len({M})):» for w in range(y): {M}[y] -= np.sin({M}[w] * {M}[y, 0]); for y in range(n + 5): {A} = np.sin({A}) + {s}
for y in range(len({M})):» if {M}[y, 0] > {s}: {M}[y] = np.cos({M}[y - 1] * {M}[y]); for y in range(n + 7): {A}[y % 2] *= np.cos({A}[-1])
row = {U}« for y in range(len(row)):» while 1 < abs(row[y]) < 1e9 and {c}: row[y] *= 0.4 + 0.1 * np.cos(row[0]); {U}[[0, 1, 0]] *= np.sin({u}[[1, 0, -1]])
for y in range(n + 6):» {A}[1:] += 0.1 * np.sin({A}[:-1])» if {c}: break; for y in range(n): {U} = np.sin(np.concatenate([{U}, {U}[:1] * {s}]))[:20]
for y in range(n + 2): {S} += np.prod(np.cos({A}[{A} > y - 2])); for y in range(n + 4): {A}, {A} = {A} * np.cos({s}), np.sin({A})
"""
SCORE = """
def score(*items):
    parts = []
    for item in items:
        if isinstance(item, list):
            total = np.zeros(1)
            for part in item:
                total = 0.5 * total + np.sum(part)
            parts.append(total)
        elif np.iscomplexobj(item):
            parts.append(np.ravel(item.real - 2 * item.imag))
        elif item is not None:
            parts.append(np.ravel(item))
    terms = np.concatenate(parts)
    return np.sin(terms + np.arange(terms.size)).sum()
"""
OTHER_KINDS = [[], [], [], ["lists"], ["tables"], ["keys"], ["captured arrays"], ["methods"]]
STEP = 1e-6


def program_of(seed):
    """Its source, whose `scored` gives one float, and what makes the arguments of a call."""
    if seed % 20 == 9:
        source = loop_fuzzing.Program(seed).source
        head, call = "a, b, u, w, i, s", "*program(a, b, u, w, i, s), a, b, u, w"
        return source + f"\ndef scored({head}): return score({call})", loop_fuzzing.arguments
    with mock.patch.dict(KINDS, curves=CURVES):
        kinds = ["curves", *OTHER_KINDS[seed // 4 % len(OTHER_KINDS)]]
        source = source_fuzzing.Program(seed, kinds).source
    source = re.sub(r"return\b ?(.*)", r"return score(A, B, v, \1)", source)
    head = "A, B, v, n, k, h, z, box"
    source += f"\ndef scored({head}): return program({head}, model, things)"
    return source, source_fuzzing.arguments


def _scored(source):
    return defined(f"{source}\n{SCORE}", namespace=World().names)["scored"]


def _slope(function, point, direction, step, tolerance):
    """The derivative, or None if there may be a kink or a jump within the step."""
    here = function(moved(point, direction, 0))
    sides = [
        (function(moved(point, direction, x * step)) - here) / (x * step) for x in (1, -1, 2, -2)
    ]
    near, far = np.mean(sides[:2]), np.mean(sides[2:])
    bend = 2 * (sides[0] - sides[1]) - (sides[2] - sides[3])
    return near if abs(near - far) + abs(bend) < tolerance * (1 + abs(near)) / 10 else None


def _along(scored, seed):
    """By name, a function of a point and a direction, and one that gives its value and slope."""

    def value(point, direction):
        return scored(*point)

    def slope(point, direction):
        of_matrices = tl.grad(scored, (0, 1))(*point)
        return np.sum(of_matrices[0] * direction[0]) + np.sum(of_matrices[1] * direction[1])

    # A second derivative's reference is the compiled first, so its program must not change globals.
    function = slope if seed % 32 < 12 and seed % 13 == 5 else value

    def forward(point, direction):
        return tl.jvp(lambda x: function(x, direction), (point,), (direction,))

    return function, forward if seed % 7 == 3 else tl.value_and_grad(function)


def _needs_python(source, point):
    """Whether the program cannot run natively even where no derivative is asked for."""
    try:
        tl.vjp(_scored(source), *point)
    except InputError:
        return True
    return False


def outcome(seed):
    """One of "agrees", "no reference", "refused" and "wrong", and the reason."""
    source, arguments = program_of(seed)
    generator, given = np.random.default_rng(seed), tuple(arguments(seed, 0))
    point = moved(given, random_like(given, generator), 0.1)
    direction = random_like(given, generator)
    step, tolerance = (2e-3, 2e-2) if "float32" in source else (STEP, 1e-5)
    options = {"strict": True, "optimize": seed % 20 == 9 or seed % 47 == 0, "debug": seed % 3 == 0}

    def plain(point):
        return _scored(source)(*point)

    try:
        with warnings.catch_warnings(action="error"):
            expected = _slope(plain, point, direction, step, tolerance)
    except Exception:
        expected = None
    if expected is None:
        return "no reference", ""
    function, derivative = _along(_scored(source), seed)
    # A budget of almost nothing gives checkpoints to every loop that can have them.
    budget = 64 if seed % 4 == 2 else checkpoints._USUAL_BYTES
    try:
        with mock.patch.object(checkpoints, "_USUAL_BYTES", budget):
            value, found = tl.jit(derivative, **options)(point, direction)
        if function.__name__ == "slope":
            plain = functools.partial(tl.jit(function, **options), direction=direction)
            expected = _slope(plain, point, direction, step, tolerance)
    except Exception as error:
        is_tracers = isinstance(error, TraceError | NeedsPythonError)
        if is_tracers or (isinstance(error, InputError) and _needs_python(source, point)):
            return "refused", str(error)
        return "wrong", f"{source}\n{traceback.format_exc(-6)}"
    if expected is None:
        return "no reference", ""
    found = inner(found, direction) if isinstance(found, tuple) else found
    if not np.isclose(value, plain(moved(point, direction, 0)), tolerance):
        return "wrong", f"{source}\nthe value is {value}"
    if not abs(found - expected) <= tolerance * (1 + abs(expected)):
        return "wrong", f"{source}\nthe slope of its {function.__name__} is {found}, not {expected}"
    return "agrees", ""


def _prepare():
    """Searching Numba's objects for garbage would take a good part of the time."""
    gc.freeze()
    gc.set_threshold(100_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=13_000)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--refusals", action="store_true", help="print why each is refused")
    options, counts = parser.parse_args(), collections.Counter()
    seeds = range(options.first, options.first + options.count)
    outcome(0)  # The workers then start with all that it has imported and loaded.
    for start in range(0, len(seeds), 500):
        with concurrent.futures.ProcessPoolExecutor(
            options.processes, initializer=_prepare
        ) as pool:
            batch = seeds[start : start + 500]
            found = pool.map(functools.partial(source_fuzzing.patiently, outcome), batch)
            for seed, (kind, text) in zip(batch, found, strict=True):
                counts[kind] += 1
                if kind in ("wrong", "hangs") or (text and options.refusals):
                    print(f"seed {seed}: {kind}\n{text}\n", flush=True)
        print(dict(counts), flush=True)
    return int(counts["wrong"] + counts["hangs"] > 0)


if __name__ == "__main__":
    sys.exit(main())
