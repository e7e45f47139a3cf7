"""Seeded valid programs, run with and without the rewriter beside NumPy, at several sizes.

A program grows by steps that NumPy accepts at all of its sizes. Values stay small integers, so
every result is exact in any order of operations. `make fuzz` runs this module.
"""

import argparse
import concurrent.futures
import inspect
import os
import random
import sys
import traceback

import numpy as np

import thunkline as tl
from support import check

DTYPES = ["f4"] * 5 + ["i8"] * 2 + ["f8", "i4", "i1", "u1", "?", "f2"]
SHAPES = ["ab", "ab", "ba", "b", "a1", "aab", "bb", "1b", ""]
SIZES = [2, 3, 5, 17, 33]
# Up to here even float16 holds every integer.
LARGEST = 2000


def _bump(x):
    x += 1


def _with_kernel(x, kernel=tl.kernel(_bump, inplace="x")):  # noqa: B008
    if not x.ndim or x.dtype.name not in ("float32", "int64"):
        raise TypeError
    (_bump if isinstance(x, np.ndarray) else kernel)(x)


def _assign(x, index, y):
    x[index] = y


def _add_into(x, y):
    if x.ndim == 0:
        raise TypeError
    x += y


def _cast(r, x):
    dtype = np.dtype(r.choice(DTYPES))
    # A float outside an integer's range has no defined cast.
    return (
        x.astype("i4").astype(dtype)
        if x.dtype.kind == "f" and dtype.kind in "iu"
        else x.astype(dtype)
    )


def _index(r, x):
    parts = [
        slice(None),
        slice(1, None),
        slice(None, -1),
        slice(None, None, -1),
        slice(None, None, 2),
    ]
    return tuple(r.choice([*parts, 0, -1, None]) for _ in range(r.randint(1, max(x.ndim, 1))))


def _axis(r, x):
    return r.randrange(x.ndim)


def _scaled(x, y):
    return (x * 2 - y).astype(x.dtype)


def _looped(r, x, y):
    # A body must be valid even if it makes no trip, and cannot change the rank of its state.
    if isinstance(x, np.ndarray | np.generic) and _scaled(x, y).ndim > x.ndim:
        raise TypeError
    return tl.repeat(y.size % 3, lambda state: _scaled(state, y), x).copy()


#: Each takes a source of choices and some earlier values.
STEPS = [
    *[lambda r, x, y: r.choice([np.add, np.subtract, np.multiply, np.maximum])(x, y)] * 3,
    lambda r, x, y: r.choice([np.less, np.equal, np.minimum, np.floor_divide])(x, y),
    lambda r, x: r.choice([np.negative, np.abs, np.sign, np.square])(x),
    lambda r, x: r.choice(
        [lambda: x * 1, lambda: x * 2, lambda: x + 1, lambda: np.power(x, 2), lambda: x / 1]
    )(),
    lambda r, x, y, z: np.where(x > 0, y, z),
    _cast,
    *[lambda r, x: x[_index(r, x)]] * 2,
    lambda r, x: x.transpose(r.sample(range(x.ndim), x.ndim)),
    lambda r, x: x.reshape(r.choice([(x.size,), (x.size, 1), x.shape[::-1], (1, *x.shape)])),
    lambda r, x, y: np.broadcast_to(x, y.shape),
    lambda r, x: r.choice([np.sum, np.max, np.min])(x, _axis(r, x), keepdims=r.random() < 0.5),
    lambda r, x: r.choice([np.sum, np.any, np.argmax])(x),
    lambda r, x, y: x @ y,
    lambda r, x, y: np.concatenate([x, y], _axis(r, x)),
    lambda r, x, y: np.stack([x, y], r.choice([0, -1])),
    lambda r, x: np.pad(x, 1, r.choice(["constant", "edge"])),
    lambda r, x, y: np.take(x, (y > 0).astype("i8") - 1, _axis(r, x)),
    lambda r, x: x.copy(),
    lambda r, x: r.choice([lambda: x[x > 0], lambda: np.sort(x), lambda: np.unique(x)])(),
    lambda r, x, y: tl.cond((y > 0).sum() % 2, lambda: _scaled(x, x), lambda: np.flip(x).copy()),
    _looped,
]
UPDATES = [
    lambda r, x, y: _assign(x, _index(r, x), y.astype("i4").astype(x.dtype)),
    lambda r, x, y: _add_into(x[_index(r, x)], y),
    lambda r, x: _with_kernel(x),
]


class Choices:
    """Like `random.Random`, but in Python, so that a trace takes each choice as a constant."""

    def __init__(self, seed):
        self._state = int(seed * 2**31)

    def random(self):
        self._state = (self._state * 48271 + 1) % (2**31 - 1)
        return self._state / 2**31

    def randrange(self, count):
        return int(self.random() * count)

    def randint(self, low, high):
        return low + self.randrange(high + 1 - low)

    def choice(self, items):
        return items[self.randrange(len(items))]

    def sample(self, items, count):
        rest = list(items)
        return [rest.pop(self.randrange(len(rest))) for _ in range(count)]


class Program:
    def __init__(self, seed):
        r = random.Random(seed)
        self._updates, self._steps = r.random() < 0.4, []
        specs = [(r.choice(SHAPES), r.choice(DTYPES)) for _ in range(r.randint(1, 3))]
        numbers, odd = np.random.default_rng(seed), r.choice([0, 1, 1])
        self.calls = [
            [
                np.asarray(
                    numbers.integers(-3, 4, [{"a": a, "b": b}.get(c, 1) for c in shape])
                ).astype(dtype)
                for shape, dtype in specs
            ]
            for a, b in (
                r.sample(SIZES, 2),
                r.sample(SIZES, 2),
                r.sample([odd, r.choice(SIZES)], 2),
            )
        ]
        count, length = len(specs), r.randint(2, 9)
        for _ in range(8 * length):
            step = r.choice(UPDATES if self._updates and r.random() < 0.3 else STEPS)
            arity = len(inspect.signature(step).parameters) - 1
            operands = [max(r.randrange(count), r.randrange(count)) for _ in range(arity)]
            self._steps.append((step, operands, r.random(), "reshape" in step.__code__.co_names))
            if (made := self._trial()) is None:
                self._steps.pop()
            count = made or count
            if len(self._steps) == length:
                break
        self._results = [count - 1, *r.choices(range(count), k=r.randint(0, 2))]

    def __call__(self, *inputs):
        values = self._values(inputs)
        return [values[position] for position in self._results]

    def _values(self, inputs):
        values = list(inputs)
        for step, operands, seed, reshapes in self._steps:
            made = step(Choices(seed), *(values[position] for position in operands))
            if made is not None:
                # Whether NumPy's reshape is a view depends on an order in memory that no one chose.
                values.append(made.copy() if self._updates and reshapes else made)
        return values

    def _trial(self):
        """The number of values, if the program is valid and exact at each size."""
        try:
            with np.errstate(all="raise"):
                runs = [self._values([x.copy() for x in call]) for call in self.calls]
        except (ArithmeticError, IndexError, TypeError, ValueError):
            return None
        for values in runs:
            for value, first in zip(values, runs[0], strict=True):
                is_large = value.dtype.kind == "f" and (abs(value) > LARGEST).any()
                if is_large or value.size > 100_000 or value.ndim != first.ndim or value.ndim > 5:
                    return None
        return len(runs[0])


def check_program(seed):
    program = Program(seed)
    for optimize in True, False:
        executable = tl.jit(program, strict=True, optimize=optimize, debug=seed % 2 == 0)
        for inputs in program.calls:
            check(program, *inputs, executable=executable)


def _failure(seed):
    try:
        check_program(seed)
    except Exception as error:
        return f"seed {seed}: {' '.join(traceback.format_exception_only(error)[0].split())[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments, failures = parser.parse_args(), 0
    seeds = range(arguments.first, arguments.first + arguments.count)
    # Code is never unloaded, so each process takes only so many programs.
    for start in range(0, len(seeds), 500):
        with concurrent.futures.ProcessPoolExecutor(arguments.processes) as pool:
            for failure in filter(
                None, pool.map(_failure, seeds[start : start + 500], chunksize=5)
            ):
                failures += 1
                print(failure, flush=True)
        print(f"{min(start + 500, len(seeds)):,} done", flush=True)
    print(f"{failures} of {len(seeds):,} programs failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
