"""Writes random Python source, and compares `tl.jit` of it with plain Python.

A program is grown a statement at a time. Each candidate is run, and kept if Python takes it, so
the writer knows nothing of what the tracer can do. Numbers stay small and whole, so that no
comparison depends on rounding. Run it with `python -m support.source_fuzzing`.
"""

import argparse
import collections
import concurrent.futures
import os
import random
import re
import sys
import warnings

import numpy as np

import thunkline as tl

from . import defined

PARAMETERS = "A, B, v, n, k, h, z, box"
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
PRELUDE = """
import copy, math
TABLE = np.array([3.0, -1.0, 4.0, 1.0, -5.0, 2.0, 6.0, 0.0])

def helper(x, limit):
    if x.sum() > limit:
        return x
    return x - 1

def bump(x):
    x += 1
"""
# float32 holds whole numbers, and halves of them, exactly up to here.
MOST = 1e5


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
    if isinstance(value, np.ndarray):
        return {1: "au", 2: "am"}.get(value.ndim, "")
    if isinstance(value, int | np.integer):
        return "" if isinstance(value, bool) else "i"
    return "s" if isinstance(value, float | np.floating) else "l" if isinstance(value, list) else ""


def _leaves(item):
    parts = item.values() if isinstance(item, dict) else item
    is_nested = isinstance(item, dict | list | tuple)
    return [leaf for part in parts for leaf in _leaves(part)] if is_nested else [item]


def run_plainly(function, given):
    """The result, or None where Python raises or warns, or the numbers grow too large."""
    try:
        with warnings.catch_warnings(action="error"):
            result = function(*given)
            is_small = all(np.all(np.abs(leaf) < MOST) for leaf in _leaves([result, given]))
            return [result] if is_small else None
    except Exception:
        return None


class Program:
    def __init__(self, seed):
        self._seed, self._choose, self._counters = seed, random.Random(seed), 0
        self._lines, self._names = [], defined(PRELUDE)
        self._variables = self._run([])
        self._controls = self._choose.random() < 0.6
        for _ in range(self._choose.randint(3, 9)):
            for _ in range(8):
                lines = self._block(0, False) if self._is_due(0) else [self._fill(STATEMENTS)]
                if (variables := self._run(lines)) is not None:
                    self._lines, self._variables = self._lines + lines, variables
                    break
        names = [name for name in self._variables if name != "box"]
        self.result = ", ".join(self._choose.sample(names, self._choose.randint(1, 4)))
        self.source = self._source([], f"return {self.result},").replace(
            "RESULT", f"{self.result},"
        )
        self.function = defined(self.source, **self._names)["program"]

    def _source(self, lines, ending):
        return "\n    ".join([f"def program({PARAMETERS}):", *self._lines, *lines, ending])

    def _run(self, lines):
        namespace = dict(self._names)
        exec(self._source(lines, "return locals()").replace("return RESULT", "pass"), namespace)
        found = run_plainly(namespace["program"], arguments(self._seed, 0))
        return found and found[0]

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
            body += (
                self._block(depth + 1, is_in_loop or is_loop)
                if is_block
                else [self._fill(STATEMENTS)]
            )
        if not is_loop and self._choose.random() < (0.4 if is_in_loop else 0.1):
            body.append(self._choose.choice(["break", "continue"] * is_in_loop + ["return RESULT"]))
        lines = [*start, header, *(f"    {line}" for line in body)]
        if not is_loop and self._choose.random() < 0.4:
            lines += ["else:", f"    {self._fill(STATEMENTS)}"]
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


def _same(ours, theirs):
    """A scalar that a branch or a loop has made may have the wider of the types that it can have."""
    if isinstance(theirs, dict):
        return list(ours) == list(theirs) and _same(list(ours.values()), list(theirs.values()))
    if isinstance(theirs, list | tuple):
        return (
            type(ours) is type(theirs)
            and len(ours) == len(theirs)
            and all(map(_same, ours, theirs))
        )
    has_dtype = not np.ndim(theirs) or np.asarray(ours).dtype == theirs.dtype
    return has_dtype and np.array_equal(ours, theirs)


def outcome(seed):
    """ "agrees", "refused" or "wrong", and what a reader needs to see why."""
    program, worst = Program(seed), ("agrees", "")
    executable = tl.jit(program.function, optimize=seed % 50 == 0, debug=seed % 3 == 0)
    for number in range(3):
        ours, theirs = arguments(seed, number), arguments(seed, number)
        if (expected := run_plainly(program.function, theirs)) is None:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                actual = executable(*ours)
        except tl.ThunklineError as error:
            kind = "wrong" if type(error).__name__ == "InternalError" else "refused"
            worst = kind, f"{program.source}\ncall {number}: {error}"
            if kind == "wrong":
                return worst
            continue
        except Exception as error:
            return "wrong", f"{program.source}\ncall {number}: {error!r}"
        if not _same([actual, ours], [expected[0], theirs]):
            return (
                "wrong",
                f"{program.source}\ncall {number}: {actual, ours}\nnot {expected[0], theirs}",
            )
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--refusals", action="store_true", help="print those too")
    options, counts = parser.parse_args(), collections.Counter()
    seeds = range(options.first, options.first + options.count)
    # Code is never unloaded, so each process takes only so many programs.
    for start in range(0, len(seeds), 2000):
        with concurrent.futures.ProcessPoolExecutor(options.processes) as pool:
            batch = seeds[start : start + 2000]
            for seed, (kind, text) in zip(
                batch, pool.map(outcome, batch, chunksize=10), strict=True
            ):
                counts[kind] += 1
                if kind == "wrong" or (kind == "refused" and options.refusals):
                    print(f"seed {seed}: {kind}\n{text}\n", flush=True)
        print(dict(counts), flush=True)
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
