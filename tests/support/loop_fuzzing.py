"""Writes random programs of the idioms that fuse, and compares `tl.jit` of them with NumPy.

A program is grown a statement at a time, and keeps those that NumPy takes. Its numbers stay small
and whole, so that no order of summation changes them. It is then called at other sizes, down to
none. Run it with `python -m support.loop_fuzzing`.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import random
import re
import sys
import warnings
from unittest import mock

import numpy as np

import thunkline as tl
from thunkline.engine.codegen import sweeps, whole_loops
from thunkline.errors import TraceError

from . import defined
from .source_fuzzing import difference

#: `{a}` is any array, `{m}` a matrix and `{v}` a vector. A capital is the same one each time.
#: `{k}` is a small count, `{x}` an axis of a matrix, and `{r}` a reduction.
EXPRESSIONS = """
{a} + {a}; {a} * {a}; {a} - 1; np.maximum({a}, {a}); np.where({a} > {k}, {a}, 2); -{a}; {A} * {A}
np.rint(np.exp({a} * 0) * {a}); {a}.astype(np.float32); {a}.astype(np.int32); {a} > 0; {a} ** 2
{a}[1:]; {a}[::-1]; {a}[::2]; {m}[:, {k}:]; {m}[:, ::-1]; {m}[:, ::3]; {m}.T; {m}[{k}]; {m}[:, {k}]
{v}[:, None]; {m}[None]; {m}[:, None]; {a}[..., None]; {m}.ravel(); {A}[1:] - {A}[:-1]
{M}[:, 2:] + {M}[:, :-2]; {M}[None] - {M}[:, None]; {V}[:, None] * {v}; {v}.reshape(-1, 2)
{a}.{r}(); {a}.{r}(-1); {a}.{r}(0); {a}.{r}({x}); {a}.{r}({x}, keepdims=True); {a}.{r}((0, 1))
{A} - {A}.{r}(-1, keepdims=True); {A} * {A}.{r}(0); ({A} * {A}).sum(-1)[..., None] * {A}
np.roll({a}, {k}, 0); np.roll({a}, -{k}, -1); np.roll({m}, (1, s), (0, 1)); np.roll({v}, s)
np.pad({a}, {k}); np.pad({m}, 1)[2:, 1:-1]; np.pad({m}, ((0, 1), (2, 0)), constant_values=3)
np.pad({a}, 1, "edge"); np.pad({a}, 2, "wrap"); np.concatenate([{a}, {a}]); np.stack([{A}, {A}], -1)
np.concatenate([{m}, {m}, {m}], 1); np.triu({m}); np.tril({m}, -1); np.arange(len({A})) * {A}.T
{v}[i]; {m}[i]; {m}[:, i]; {m}[i, i]; {v}[(i + s) % 2]; {V}[{V}.astype(int) % 3]; {v}[i - {k}][1:]
{A}[{A} > {k}].{r}(); ({A}[{A} > 0] * 2).sum(); {V}[{v} > 0].sum(); np.bincount(i % 5, i * {k}, 6)
np.bincount(abs({V}).astype(int), {V}); np.histogram({a}, 4, (-4, 4))[0]; {m} @ {v}; {v} @ {m}
({M} * 2) @ {v}; ({V} - 1) @ {V}; ({A} + 1j * {a}) * ({A} - 2j); ({a} * (1 + 2j)).imag
"""
STATEMENTS = """
{A}[1:] = {A}[:-1] + {a}; {A}[...] = {e}; {A} += {e}; {M}[:, {k}] = {e}; {A}[::2] = {e}
{A}[{A} > {k}] = {A}[{A} > {k}] * 2; {A}[{A} < 0] += 1; np.add.at({a}, i, {e}); {V}[i] = {V}[i] + 1
for t in range(len({M})): {M}[t] = {M}[t] * 2 + {v}
for t in range(1, len({M})): {M}[t] -= {M}[t - 1]
for t in range(len({M})): {V}[t] = {M}[t].{r}(); for t in range(s, 3): {M}[t] += t
for t in range(len({M})): {M}[t] = np.roll({M}[t], t) + {m}[0]
for t in range(len(i)): {V}[i[t]] += t
for t in range(s + 5): {M}[1:-1] = np.minimum({M}[2:], {M}[:-2]) + 1
for t in range(7): {M}[1:, 1:] = np.maximum({M}[:-1, 1:], {N}[1:, :-1])» {N}[:-2] = {M}[2:] - s
for t in range(6): {M}[1:-1, :] = np.minimum({N}[2:], np.roll({N}, 1, 1)[:-2])» {M}, {N} = {N}, {M}
for t in range(5): {M}[2:] = {M}[:-2] - 1» {M}[0] = {M}[1]» {M}[:, 0] = {M}[:, -1]» {M}[-1] = s
"""
SIZES = [(40, 37), (9, 70), (400, 3), (33, 33), (600, 2), (5, 8), (1, 20), (20, 1), (0, 4), (3, 0)]
# float32 holds whole numbers exactly up to here, and so do its sums.
MOST = 1e6


def arguments(seed, call):
    choose, numbers = random.Random(f"{seed} {call}"), np.random.default_rng([seed, call])
    rows, columns = choose.choice(SIZES[:6] if call == 0 else SIZES)
    if (rows, columns) in ((400, 3), (600, 2)) and seed % 2:
        rows //= 10

    def array(*shape):
        shape = [1 if call and choose.random() < 0.05 else size for size in shape]
        return numbers.integers(-4, 5, shape).astype(float)

    least = max(min(rows, columns), 1)
    index = numbers.integers(-least, least + (call == 2 and choose.random() < 0.3), rows)
    given = array(rows, columns), array(rows, columns), array(columns), array(rows), index
    return [*given, choose.randint(-2, 3)]


def run(function, given):
    """The result and the arguments afterwards, or else the type of the error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*given), given
    except Exception as error:
        return error, given


class Program:
    def __init__(self, seed):
        self._seed, self._choose, self._lines = seed, random.Random(seed), []
        self._arrays = self._run([])
        for _ in range(self._choose.randint(2, 7)):
            for _ in range(20):
                is_update = self._choose.random() < 0.2
                line = self._fill(STATEMENTS) if is_update else f"x{len(self._lines)} = "
                line += "" if is_update else self._fill(EXPRESSIONS)
                if arrays := self._run([line := line.replace("»", ";")]):
                    self._lines, self._arrays = [*self._lines, line], arrays
                    break
        text = " ".join(self._lines)
        unread = [name for name in self._arrays if name[0] == "x" and text.count(name) == 1]
        results = dict.fromkeys([*unread, self._choose.choice(list(self._arrays))])
        self.source = self._source([], f"return {', '.join(results)},")

    def _source(self, lines, ending):
        return "\n    ".join(["def program(a, b, u, w, i, s):", *self._lines, *lines, ending])

    def _run(self, lines):
        exec(self._source(lines, "return locals()"), names := {"np": np})
        found, _ = run(names["program"], arguments(self._seed, 0))
        if isinstance(found, Exception):
            return None
        arrays = {name: np.asarray(x) for name, x in found.items() if name not in "ist"}
        is_small = all(x.size < 500_000 and (abs(x * 1.0).sum() < MOST) for x in arrays.values())
        return arrays if is_small else None

    def _fill(self, templates, depth=0):
        choose, same = self._choose, {}

        def part(match):
            kind = match[1]
            if kind.isupper():
                return same.setdefault(kind, self._variable(kind.lower()))
            if kind in "kxr":
                options = {"k": "012", "x": "01", "r": ["sum", "sum", "max", "min"]}
                return choose.choice(options[kind])
            if kind == "e" or (depth < 2 and choose.random() < 0.3):
                return f"({self._fill(EXPRESSIONS, depth + 1)})"
            return self._variable(kind)

        template = choose.choice([x.strip() for x in re.split(r"[;\n]", templates) if x.strip()])
        return re.sub(r"\{(\w)\}", part, template)

    def _variable(self, kind):
        ranks = {"a": (1, 2, 3), "m": (2,), "n": (2,), "v": (1,)}[kind]
        names = [name for name, x in self._arrays.items() if x.ndim in ranks]
        return self._choose.choice(names + names[-2:] * 2)


@contextlib.contextmanager
def everything_pays():
    """Small loops then take the threads, and are tiled in time."""
    with (
        mock.patch.multiple(sweeps, _LEAST_BYTES=0, _CHUNK_BYTES=600, _NEAR_BYTES=20_000),
        mock.patch.multiple(whole_loops, _SHARED_WORK=0),
    ):
        yield


def outcome(seed, device="cpu"):
    """One of "agrees", "refused" and "wrong", and what a reader needs to see why."""
    source = Program(seed).source
    function = defined(source, namespace={"np": np})["program"]
    executable = tl.jit(
        function, strict=device == "cpu", threads=2, debug=seed % 3 == 0, device=device
    )
    for call in range(3):
        expected, changed = run(function, arguments(seed, call))
        with everything_pays() if seed % 2 else contextlib.nullcontext():
            actual, ours = run(executable, arguments(seed, call))
        if isinstance(actual, TraceError) and not isinstance(expected, Exception):
            return "refused", f"{source}\ncall {call}: {actual}"
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            is_same = isinstance(expected, Exception) and isinstance(actual, tl.ThunklineError)
            is_same = (is_same or type(actual) is type(expected)) and "Internal" not in repr(actual)
            problem = None if is_same else f"it gave {actual!r:.300}, not {expected!r:.300}"
        else:
            problem = difference([actual, ours], [expected, changed], "what is seen")
        if problem:
            return "wrong", f"{source}\ncall {call}: {problem:.600}"
    return "agrees", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=5_000)
    parser.add_argument("--device", default="cpu")
    options, counts = parser.parse_args(), collections.Counter()
    seeds = range(options.first, options.first + options.count)
    with concurrent.futures.ProcessPoolExecutor() as pool:
        found = pool.map(functools.partial(outcome, device=options.device), seeds, chunksize=5)
        for seed, (kind, text) in zip(seeds, found, strict=True):
            counts[kind] += 1
            if kind == "wrong":
                print(f"seed {seed}: {kind}\n{text}\n", flush=True)
    print(dict(counts))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
