"""Every call of the catalogue beside NumPy, on one thread and about a million elements."""

import functools
import math
import statistics
import time
import warnings

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import thunkline as tl
from support import catalogue
from thunkline.graph.numpy_api.ufuncs import FUSED

pytestmark = pytest.mark.slow

ELEMENTS = 1_000_000
# A call that NumPy ends sooner does not touch the elements.
LEAST_SECONDS = 30e-6
ROUNDS, ROUNDS_SECONDS = 9, 0.5

UFUNCS = [
    f"np.{name}({'v, w' if getattr(np, name).nin == 2 else 'v'})"
    for name in FUSED
    if any(loop.startswith("d") for loop in getattr(np, name).types)
]


def arrays_in(result):
    if isinstance(result, tuple | list):
        return [array for part in result for array in arrays_in(part)]
    return [result] if isinstance(result, np.ndarray) else []


def arguments_of(function, names, dtype):
    """With the length at which the largest argument or result has about `ELEMENTS`."""

    def largest(n):
        arguments = catalogue.arguments(names, dtype, n)
        return max((x.size for x in arrays_in([arguments, function(*arguments)])), default=n)

    small, large = largest(100), largest(200)
    power = max(round(math.log2(large / small)), 1)
    return catalogue.arguments(
        names, dtype, round(200 * (ELEMENTS / max(large, 200)) ** (1 / power))
    )


def materialised(function, arguments):
    """A compiled function returns new arrays, so NumPy has to copy what it returns as a view."""
    given = arrays_in(arguments)
    for x in arrays_in(function(*arguments)):
        if not x.flags.writeable or any(np.may_share_memory(x, y) for y in given):
            x.copy()


def ratio_of(expression, dtype):
    """The median of ours over NumPy's in alternating rounds, and NumPy's seconds."""
    function, names = catalogue.function_of(expression)
    arguments = arguments_of(function, names, dtype)
    ours = functools.partial(tl.jit(function, threads=1, strict=True), *arguments)
    ours()
    rounds = []
    while len(rounds) < 3 or (len(rounds) < ROUNDS and np.sum(rounds) < ROUNDS_SECONDS):
        start, _, middle = time.perf_counter(), ours(), time.perf_counter()
        del _
        materialised(function, arguments)
        rounds.append((middle - start, time.perf_counter() - middle))
    return statistics.median(a / b for a, b in rounds), min(b for _, b in rounds)


def measured(expressions):
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for expression in expressions:
            for dtype in "float32", "float64":
                if dtype in catalogue.CASES.get(expression, [dtype]):
                    ratio, seconds = ratio_of(expression, dtype)
                    if seconds >= LEAST_SECONDS:
                        yield f"{expression} in {dtype}", ratio


@pytest.fixture(scope="module")
def ratios():
    return dict(measured([*catalogue.CASES, *UFUNCS]))


def test_catalogue_mean(gate, ratios):
    """Each call of the catalogue beside NumPy: geometric mean."""
    gate.require_mean(ratios, at_most=0.55)


def test_catalogue_worst(gate, ratios):
    """The slowest call of the catalogue."""
    gate.require_each(ratios, at_most=1.2)
