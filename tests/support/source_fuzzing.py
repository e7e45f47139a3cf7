"""Writes random Python source, and compares `tl.jit` of it with plain Python.

A program is grown a statement at a time. Each candidate is run, and kept if Python takes it, so
the writer knows nothing of what the tracer can do. Numbers stay small and whole, so that no
comparison depends on rounding. Each program is called three times, and the world around it changes
between the calls. Run it with `python -m support.source_fuzzing`.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import itertools
import os
import random
import re
import signal
import sys
import traceback
import warnings
from unittest import mock

import numpy as np

import thunkline as tl
from thunkline.engine.jit import regions

from . import defined
from .fuzzed_world import KINDS, World

PARAMETERS = "A, B, v, n, k, h, z, box, model, things"
#: In a template, `{a}` is any array, `{m}` a matrix, `{u}` a vector, `{s}` a scalar, `{i}` an integer,
#: `{j}` an index, `{c}` a condition, `{l}` a list, `{e}` any of these, and `{x}` a variable to bind.
ARRAYS = """
{a}; {a}.T; {a}[::-1]; {a}[1:]; {a}[:{i}]; {m}[:, :{i}]; {m}[:, ::2]; {m}[{j}]; {m}[:, {j}]; {a}[None][0]
{a}.ravel(); {a}.reshape(-1); {m}.T.reshape(-1); {a}.flatten(); {a}.ravel("F"); {a}.ravel("K"); {u}.reshape(1, -1)
{a}.copy(); copy.copy({a}); np.array({a}); np.asarray({a}); np.ascontiguousarray({a}); np.asfortranarray({a})
{a}.astype(float); {a}.astype(float, copy=False); np.zeros_like({a}); np.flip({a}); {a}.real; {a}[...]
{a} + {s}; {a} * 2; -{a}; {s} - {a}; np.maximum({a}, {s}); np.where({a} > {s}, 1.0, 0.0); {m} + {m}[0]; abs({a})
{a}[{a} > {s}]; {u}[[0, -1]]; {m}[np.argmax({m}[:, 0])]; {m}.sum(0); {u}.cumsum(); np.concatenate([{u}, {u}])
np.zeros(3); np.arange(4.0); np.ones((2, 3)); np.zeros({i} % 4 + 1); np.arange({i} % 5 + 1); np.array([{s}, {s}])
TABLE[{j}] + np.zeros(2); box["u"]; box["w"]; {l}[0]; {l}[-1]; ({a} if {c} else {a}); helper({a}, {s})
"""
SCALARS = """
{s}; {i}; 0.5; 2.0; h; z; {u}[{j}]; {m}[{j}, {j}]; {a}.sum(); {a}.max(); {a}.flat[1]; float({s}); {s} + {s}; {s} * 2
{s} - {i}; -{s}; abs({s}); min({s}, {s}); max({s}, {s}); TABLE[{j}]; np.float32({s}); 2 ** -({i} % 3); box["t"]
({s} if {c} else {s}); {u}[0].item(); sum({u}); math.floor({s}); {s} // 2; ({c}) * 1.0; 1 / 2 ** ({i} % 3 * 40) * 2.0 ** 80 > 0.5
"""
INTEGERS = """
{i}; n; k; 0; 1; 2; -1; len({a}); {a}.size; {m}.shape[1]; int({s}); {i} + {i}; {i} - 1; {i} * {i} % 7; {i} // 2
int({u}.argmin()); {u}.argmax(); min({i}, 3); {i} & 3; ({i} << 62) % 5; {i} ** 2 % 5; round({s}); -{i}; {i} >> 1
"""
CONDITIONS = """
{s} > {s}; {i} < {i}; {i} % 2 == 0; {i}; not {c}; {c} and {c}; {c} or {c}; ({a} > {s}).any(); 0 <= {i} < 3
isinstance({e}, np.ndarray); np.isscalar({e}); {i} in (1, 2); {s} in {a}
"""
STATEMENTS = """
{x} = {a}; {x} = {a}; {x} = {a}; {x} = {s}; {x} = {i}; {x} = [{a}, {a}]; {x}, {x} = {e}, {e}; {x}, {x} = {u}[:2]
{A} += {s}; {A} *= 2; {A} -= {A}.max(); {A}[{j}] = {s}; {A}[{j}] += 1; {A}[1:] = {A}[:-1]; {A}[...] = {s}
{A}[{A} > {s}] = 0; {M}[{j}][0] = {s}; {M}[:, {j}] *= -1; {a}.flat[0] = {s}; {A}.flat = {s}; {A}.fill({s})
np.add({a}, 1, out={a}); ({a})[0] = {s}; np.multiply({A}, -1, out={A}); bump({a}); np.add.at({U}, [0, 0], 1)
{S} += {s}; {S} *= 2; {I} += 1; {S} = {s}; {I} = {i}; {A} = {A} + 1; {A} = {a}; {A}, {A} = {A}, {A}
box["u"] += 1; box["w"] = {a}; box["t"] = box["t"] + {s}; box["new"] = {e}; {l}[0] = {a}; {l}.append({a})
"""
HEADERS = """
if {c}:; if {c}:; if {c}:; for {x} in range({i} % 4):; for {x} in range(min(n, 9)):; for {x} in range(2):; for {x} in {a}:
for {x}, {x} in enumerate({u}):; for {x}, {x} in zip({u}, {a}):; for {x} in range(12):; while {w} < {i} % 4:
"""
ENDINGS = ["return RESULT", "return RESULT", "return", "raise KeyError(k)"]
# float32 holds whole numbers, and halves of them, exactly up to here.
MOST = 1e5
# Programs between two reports. Each batch has new processes.
BATCH = 1000
# Of a core's time, after which a program counts as hanging.
MOST_SECONDS = 90
# Some programs double a list until no memory is left, also in plain Python.
MOST_BYTES = 2 << 30


def _templates(text):
    return [part.strip() for part in re.split(r"[;\n]", text) if part.strip()]


def arguments(seed, number):
    """Each call has other sizes, numbers and memory orders."""
    choose = random.Random(f"{seed} {number}")
    rows, columns = choose.randint(2, 4), choose.randint(2, 4)

    def array(*shape):
        made = np.array([float(choose.randint(-4, 4)) for _ in range(np.prod(shape))]).reshape(
            shape
        )
        layout = choose.choice(["C", "C", "F", "strided", "reversed"])
        if layout == "strided":
            return np.repeat(made, 2, -1)[..., ::2]
        return made[::-1] if layout == "reversed" else np.array(made, order=layout)

    numbers = choose.randint(0, 4), choose.randint(-2, 3), choose.randint(-4, 4) / 2
    box = {"u": array(columns), "w": array(columns), "t": 1.0}
    matrices = array(rows, columns), array(rows, columns)
    return [*matrices, array(columns), *numbers, np.float64(choose.randint(-2, 2)), box]


def _kinds(value):
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        return {1: "au", 2: "am"}.get(value.ndim, "")
    if isinstance(value, int | np.integer):
        return "" if isinstance(value, bool) else "i"
    return "s" if isinstance(value, float | np.floating) else "l" if isinstance(value, list) else ""


def _leaves(item, seen):
    """A list may hold itself, so each container is visited once."""
    if not isinstance(item, dict | list | tuple):
        yield item
    elif id(item) not in seen:
        seen.add(id(item))
        for part in item.values() if isinstance(item, dict) else item:
            yield from _leaves(part, seen)


Run = collections.namedtuple("Run", "result error")


def run_plainly(function, given):
    """What Python gives or raises. None where it warns, or its numbers or lists grow too large."""
    try:
        with warnings.catch_warnings(action="error"):
            run = Run(function(*given), None)
    except (Warning, MemoryError):
        return None
    except Exception as error:
        run = Run(None, error)
    numbers = (x for x in _leaves([run.result, given], set()) if _kinds(x))
    with contextlib.suppress(MemoryError):
        if all(np.all(np.abs(leaf) < MOST) for leaf in numbers):
            return run
    return None


class Program:
    """`kinds` are those of `KINDS` that it may draw on. By default it takes up to three."""

    def __init__(self, seed, kinds=None):
        self._seed, self._choose, self._counters = seed, random.Random(seed), 0
        choose = self._choose
        self.kinds = choose.sample(sorted(KINDS), choose.randint(0, 3)) if kinds is None else kinds
        self._lines, self._variables = [], {}
        self._variables = self._run([])
        self._controls = choose.random() < 0.6
        for _ in range(choose.randint(3, 9)):
            for _ in range(8):
                lines = self._block(0, False) if self._is_due(0) else self._statement()
                if (variables := self._run(lines)) is not None:
                    self._lines, self._variables = self._lines + lines, variables
                    break
        names = [name for name in self._variables if name not in ("box", "model", "things")]
        result = ", ".join(choose.sample(names, choose.randint(1, 4)))
        self.source = self._source([], "return RESULT").replace("RESULT", f"{result},")

    def _source(self, lines, ending):
        start = [f"def program({PARAMETERS}):", "global COUNT, LAST, TOTAL"]
        return "\n    ".join([*start, *self._lines, *lines, ending])

    def _run(self, lines):
        """The variables at the end, unless Python raises or warns, or the numbers grow too large."""
        world = World()
        try:
            exec(
                self._source(lines, "return locals()").replace("return RESULT", "pass"), world.names
            )
        except SyntaxError:
            return None
        given = arguments(self._seed, 0)
        found = run_plainly(world.names["program"], given + world.arguments)
        return found.result if found and not found.error else None

    def _statement(self):
        is_special = self.kinds and self._choose.random() < 0.4
        templates = KINDS[self._choose.choice(self.kinds)] if is_special else STATEMENTS
        return self._fill(templates).replace("» ", "\n    ").replace("« ", "\n").split("\n")

    def _is_due(self, depth):
        return self._controls and self._choose.random() < 0.4 / (1 + depth)

    def _block(self, depth, is_in_loop):
        header, start = self._fill(HEADERS), []
        is_loop, body = not header.startswith("if"), []
        if counter := re.match(r"while (\w+)", header):
            start, body = [f"{counter[1]} = 0"], [f"{counter[1]} += 1"]
        outer = dict(self._variables)
        targets = re.match(r"for ([\w, ]+) in (range|enumerate)?", header)
        if targets and targets[2]:
            self._variables[targets[1].split(",")[0]] = 0
        for _ in range(self._choose.randint(1, 3)):
            is_block = depth < 2 and self._is_due(depth + 1)
            body += self._block(depth + 1, is_in_loop or is_loop) if is_block else self._statement()
        if not is_loop and self._choose.random() < (0.4 if is_in_loop else 0.1):
            body.append(self._choose.choice(["break", "continue"] * 2 * is_in_loop + ENDINGS))
        lines = [*start, header, *(f"    {line}" for line in body)]
        if not is_loop and self._choose.random() < 0.4:
            lines += ["else:", *(f"    {line}" for line in self._statement())]
        self._variables = outer
        return lines

    def _fill(self, templates, depth=0):
        template, same = self._choose.choice(_templates(templates)), {}

        def part(match):
            # A capital letter is a variable, which is mostly the same one each time it stands.
            if match[1].isupper() and (match[1] not in same or self._choose.random() < 0.3):
                same[match[1]] = self._variable(match[1].lower())
            return same.get(match[1]) or self._part(match[1], depth)

        return re.sub(r"\{(\w)\}", part, template)

    def _variable(self, kind):
        names = [
            name
            for name, value in self._variables.items()
            if kind in _kinds(value) and name[0] != "c"
        ]
        return self._choose.choice(names or ["missing"])

    def _part(self, kind, depth):
        choose = self._choose
        if kind == "x":
            return f"x{choose.randrange(5)}"
        if kind == "w":
            self._counters += 1
            return f"count{self._counters}"
        if kind == "j":
            return choose.choice(["0", "-1", "1", f"{self._part('i', depth)} % 2"])
        kind = choose.choice("asi") if kind == "e" else kind
        templates = {"a": ARRAYS, "s": SCALARS, "i": INTEGERS, "c": CONDITIONS}.get(kind)
        if kind != "c" and (not templates or choose.random() < 0.25 + 0.3 * depth):
            return self._variable(kind)
        if depth > 3:
            return "n > 1"
        text = self._fill(templates, depth + 1)
        return text if re.fullmatch(r"\w+", text) else f"({text})"


def difference(ours, theirs, where):
    """Where two values differ in type, structure or elements, or else None."""
    if type(ours) is not type(theirs):
        return f"{where} is a {type(ours).__name__}, not a {type(theirs).__name__}"
    if isinstance(theirs, dict):
        return difference(list(ours.items()), list(theirs.items()), where)
    if isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        found = (
            difference(a, b, f"{where}[{i}]")
            for i, (a, b) in enumerate(zip(ours, theirs, strict=True))
        )
        return next(filter(None, found), None)
    if isinstance(theirs, np.ndarray):
        is_same = ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=True)
    else:
        is_same = not isinstance(theirs, list | tuple) and (
            ours == theirs or theirs != theirs != ours != ours
        )
    if not is_same and getattr(theirs, "dtype", type(theirs)) in (float, np.float64):
        is_same = _is_only_rounded(np.asarray(ours), np.asarray(theirs))
    return None if is_same else f"{where} is {ours!r}, not {theirs!r}"


def _is_only_rounded(ours, theirs):
    """A few programs leave the whole numbers, as by a float for an exponent."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    is_near = np.isclose(ours, theirs, rtol=1e-15, atol=0) & (theirs * 1024 % 1 != 0)
    return bool(np.all((ours == theirs) | is_near))


def _observed(run, given, world):
    """All that a caller can see after a call, with which arrays share memory."""
    seen = [run.result, given, world.state()]
    arrays = [leaf for leaf in _leaves(seen, set()) if isinstance(leaf, np.ndarray)]
    pairs = itertools.combinations(enumerate(arrays), 2)
    shared = [(i, j) for (i, a), (j, b) in pairs if np.shares_memory(a, b)]
    return {"result": run.result, "arguments": given, "world": seen[2], "shared": shared}


@contextlib.contextmanager
def _every_region_pays(is_raced):
    """The programs are tiny, and would otherwise mostly be left to Python.

    If it `is_raced`, Python has the turn after a region's first run.
    """
    race = functools.partial(regions.Race, to_beat=int(is_raced))
    with mock.patch.multiple(regions, _CROSSING_TIME=0, _OPERAND_TIME=0, Race=race):
        yield


def outcome(seed, kinds=None):
    """One of "agrees", "refused" and "wrong", and what a reader needs to see why."""
    program, worlds = Program(seed, kinds), [World(), World()]
    plain, function = (
        defined(program.source, namespace=world.names)["program"] for world in worlds
    )
    executable = tl.jit(function, optimize=seed % 50 == 0, debug=seed % 3 == 0)
    for number in range(3):
        theirs, ours = arguments(seed, number), arguments(seed, number)
        if (expected := run_plainly(plain, theirs + worlds[0].arguments)) is None:
            break
        try:
            with warnings.catch_warnings(action="ignore"), _every_region_pays(seed % 4 == 1):
                actual = Run(executable(*ours, *worlds[1].arguments), None)
        except Exception as error:
            actual = Run(None, error)
        if not isinstance(actual.error, type(expected.error)):
            is_refusal = type(actual.error).__name__ in ("TraceError", "InputError")
            problem = f"it raised {actual.error!r}, not {expected.error!r}"
            return (
                "refused" if is_refusal else "wrong",
                f"{program.source}\ncall {number}: {problem}",
            )
        observed = _observed(actual, ours, worlds[1]), _observed(expected, theirs, worlds[0])
        if problem := difference(*observed, "what is seen"):
            return "wrong", f"{program.source}\ncall {number}: {problem}"
        for world in worlds:
            world.change(number)
    return "agrees", ""


def patiently(judge, *arguments):
    """The outcome that `judge` gives, within bounds of time and memory."""
    import resource  # Windows has none, and runs only the sample.

    def give_up(*_):
        raise KeyboardInterrupt

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        return judge(*arguments)
    except KeyboardInterrupt:
        return "hangs", traceback.format_exc(-8)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--kind", action="append", choices=KINDS, help="the only ones to draw on")
    options, counts = parser.parse_args(), collections.Counter()
    seeds = range(options.first, options.first + options.count)
    for start in range(0, len(seeds), BATCH):
        with concurrent.futures.ProcessPoolExecutor(options.processes) as pool:
            batch = seeds[start : start + BATCH]
            for seed, (kind, text) in zip(
                batch,
                pool.map(
                    functools.partial(patiently, outcome),
                    batch,
                    itertools.repeat(options.kind),
                    chunksize=10,
                ),
                strict=True,
            ):
                counts[kind] += 1
                if kind != "agrees":
                    print(f"seed {seed}: {kind}\n{text}\n", flush=True)
        print(dict(counts), flush=True)
    return int(counts["agrees"] < len(seeds))


if __name__ == "__main__":
    sys.exit(main())
