"""Seeded programs of nested branches and loops over vectors of integers, beside plain Python."""

import random

import numpy as np

import thunkline as tl
from support import check


@tl.kernel(outputs=lambda x: tl.desc(tl.at_most(x.size), x.dtype))
def odd_ones(x, out):
    kept = x[x % 2 == 1]
    out[: kept.size] = kept
    return kept.size


@tl.kernel
def doubled_up(x):
    return np.repeat(x[:3], 2)


def updated(a, b):
    a = a.copy()
    a[::2] = b.size
    return a


STEPS = [
    *(lambda a, b: a + b.sum(), lambda a, b: a[::-1], lambda a, b: a[1:], lambda a, b: a, updated),
    *(lambda a, b: np.concatenate([a[:4], b[:2]]), lambda a, b: a[a % 3 != 0]),
    *(lambda a, b: odd_ones(a), lambda a, b: doubled_up(b), lambda a, b: a[: b.sum() % 5]),
]


def random_body(generator, depth):
    """A function from the vectors in scope, and a tally that it may update, to two of them."""
    count = generator.randint(1, 3)
    kinds = [generator.randrange(4) if depth else 0 for _ in range(count)]
    parts = [[random_body(generator, depth - 1) for _ in "ab"] if kind else None for kind in kinds]
    draws = [[generator.randrange(1000) for _ in range(4)] for _ in kinds]
    last = [generator.randrange(1000) for _ in "ab"]

    def body(values, tally):
        values = list(values)
        for (first, second, step, tallied), kind, inner in zip(draws, kinds, parts, strict=True):
            a, b = values[first % len(values)], values[second % len(values)]
            if kind == 0:
                values.append(STEPS[step % len(STEPS)](a, b))
                if tallied < 300:
                    tally[1:] += values[-1].sum()
            else:
                values += _control(kind, *inner, tuple(values), a, b, tally)
        return tuple(values[-1 - back % min(4, len(values))] for back in last)

    return body
    return body


def _control(kind, first, second, values, a, b, tally):
    if kind == 1:
        return tl.cond(a.sum() % 2, lambda: first(values, tally), lambda: second(values, tally))
    if kind == 2:
        return tl.repeat(a.size % 3, lambda *state: first([*values, *state], tally), a, b)
    return tl.while_loop(
        lambda i, s, t: (i < 2) & (s.sum() % 4 != 0),
        lambda i, *state: (i + 1, *first([*values, *state], tally)),
        *(0, a, b),
    )[1:]


def check_random_program(seed, devices=("cpu",)):
    generator = random.Random(seed)
    body = random_body(generator, 2)
    options = {name: generator.random() < 0.5 for name in ("optimize", "debug")}

    def function(x, y, tally):
        return body([x, y], tally)

    executable = tl.jit(function, device=generator.choice(devices), **options)
    for sizes in (5, 4), (0, 7), (8, 2):
        x, y = (np.random.default_rng([seed, size]).integers(0, 9, size) for size in sizes)
        check(function, x, y, np.zeros(3, np.int64), executable=executable)
