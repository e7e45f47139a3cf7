"""Native random draws give the very numbers, types and final state that Python gives."""

import copy
import os
import random
import threading

import numpy as np
import pytest

import thunkline as tl
from support import defined, task_names
from support.programs import assert_same_types

# So that a difference in the last bit shows.
EXACT = 1e-300
BOTH = """
    g.random(), g.random(n), g.uniform(), g.uniform(-2, s, (n, 2)), g.uniform(x - 9, 1), g.normal(size=())
    g.standard_normal(), g.standard_normal(n), g.normal(1, s), g.normal(x, s, (2, n)), g.lognormal(0, s)
    g.exponential(s), g.standard_exponential(n), g.laplace(1, s, n), g.gumbel(), g.logistic(size=3)
    g.gamma(x, s), g.gamma(1), g.beta(x, 0.7), g.beta(2, s), g.chisquare(n), g.poisson(x * 9), g.poisson()
    g.binomial(1, 0.3, (n, 2)), g.binomial(n, 0.8), g.permutation(n), g.permutation(x), g.shuffle(x)
    g.choice(n), g.choice(x), g.choice(x, (2, 2)), g.choice(n, 3, replace=False), g.choice([-1, 1])
    g.choice(n, p=x / x.sum()), g.choice(x, 5, p=x / x.sum()), g.choice(x, replace=False)
"""
GENERATOR = """
    g.integers(n), g.integers(-3, n, (2, n)), g.integers(1, 2**40, 3, endpoint=True), g.random(3, np.float32)
    g.standard_normal(dtype=np.float32), g.geometric(0.2, n), g.binomial(900, x / 9), g.standard_t(s), g.pareto(x)
    g.choice(20_000, 50 * n, replace=False), g.choice(20_000, n, replace=False), g.weibull(s), g.rayleigh(), g.standard_cauchy()
"""
LEGACY = """
    g.rand(), g.rand(n, 2), g.randn(), g.randn(n), g.randint(n), g.randint(-3, 2**40, n, np.int64), g.random_sample(2)
    g.randint(-(2**31), 2**31, n), g.randint(n, size=2), g.permutation(np.int64(4)), g.permutation(4)
"""
PYTHON = """
    g.random(), g.uniform(-1, s), g.gauss(1, s), g.gauss(), g.gauss(), g.normalvariate(s, 2), g.expovariate(s)
    g.randrange(n), g.randint(-n, n), g.randrange(n, -9, -2), g.randint(0, 2**50), g.lognormvariate(0, s)
    g.choice([-1, 1]), g.choice(x), g.choice(range(n)), g.choices(range(n), k=4), g.choices(x.tolist(), x, k=n)
    g.sample(range(n), 3), g.sample(range(100 * n), n), g.sample(range(5 * n), n), g.shuffle(x), g.shuffle(items)
"""
MAKERS = {
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Random": random.Random,
}
CASES = [
    pytest.param(kind, line.strip(), id=f"{kind} {number}")
    for kind, text in zip(MAKERS, (BOTH + GENERATOR, BOTH + LEGACY, PYTHON), strict=True)
    for number, line in enumerate(filter(str.strip, text.splitlines()))
]


def state_of(generator):
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return [np.asarray(part).tolist() for part in generator.get_state()]


def compare(function, executable, ours, *arguments):
    theirs, given = copy.deepcopy((ours, arguments))
    assert_same_types(
        [executable(ours, *arguments), arguments], [function(theirs, *given), given], EXACT
    )
    assert state_of(ours) == state_of(theirs)


@pytest.mark.parametrize(("kind", "draws"), CASES)
def test_a_draw_is_pythons(kind, draws):
    function = defined(f"def f(g, x, n, s, items): return {draws}")["f"]
    executable, generator = tl.jit(function, strict=True, optimize=False), MAKERS[kind](5)
    for n in [9, 12, 21] * 8:
        compare(function, executable, generator, np.linspace(0.1, 3, n), n, n / 7, list(range(n)))
    assert len(executable._plans.loaded) == 1


def metropolis(g, steps):
    x, total = 0.0, 0.0
    for _ in range(steps):
        y = x + (g.random() - 0.5)
        if g.random() < np.exp(x * x - y * y):
            x = y
        total += x
    return total


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_a_loop_of_draws_is_one_kernel_with_any_bit_generator(bits):
    executable, generator = (
        tl.jit(metropolis, strict=True),
        np.random.Generator(getattr(np.random, bits)(1)),
    )
    theirs = copy.deepcopy(generator)
    assert executable(generator, 2000) == pytest.approx(metropolis(theirs, 2000))
    assert state_of(generator) == state_of(theirs)
    assert "whole loop" in task_names(executable, generator, 2000)


def test_the_functions_of_the_modules_draw_from_their_global_state():
    def walk(n):
        np.random.seed(3), random.seed(4)
        return sum(np.random.randn() + random.gauss(0, 1) + random.random() for _ in range(n))

    executable = tl.jit(walk, strict=True)
    ours = executable(1001), np.random.randn(), random.gauss(0, 1)
    # Since Python 3.12, `sum` rounds less than a plain loop.
    assert ours == (pytest.approx(walk(1001), 1e-13), np.random.randn(), random.gauss(0, 1))
    assert "native" in str(executable.explain(1001))


@pytest.mark.parametrize("kind", MAKERS)
def test_a_call_that_fails_has_drawn_only_what_python_has(kind):
    def overrun(g, x):
        for i in range(1000):
            x[i] = g.uniform(0, 1)

    ours, theirs = MAKERS[kind](0), MAKERS[kind](0)
    for function, generator in (tl.jit(overrun), ours), (overrun, theirs):
        with pytest.raises(IndexError):
            function(generator, np.zeros(700))
    assert state_of(ours) == state_of(theirs)


@pytest.mark.parametrize(
    "draw", ["g.normal(0, -s)", "g.integers(n, n)", "g.choice(2, p=[s, s])", "g.random(-n)"]
)
def test_a_bad_parameter_raises_as_in_numpy(draw):
    function = defined(f"def f(g, n, s): return [{draw} for _ in range(n)]")["f"]
    with pytest.raises(ValueError):
        tl.jit(function)(np.random.default_rng(0), 99, 0.3)


def test_a_generator_of_the_users_own_class_is_left_to_python():
    class Loaded(random.Random):
        def random(self):
            return 0.5

    assert tl.jit(metropolis)(Loaded(), 100) == 0


@pytest.mark.parametrize("kind", MAKERS)
def test_threads_that_share_a_generator_get_no_number_twice(kind):
    generator, drawn = MAKERS[kind](0), []
    plain = lambda: [generator.random() for _ in range(20_000)]  # noqa: E731
    native = tl.jit(plain, strict=True)
    threads = [
        threading.Thread(target=lambda f=f: [drawn.extend(f()) for _ in range(5)])
        for f in (native, native, plain)
    ]
    native()
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert len(set(drawn)) == 300_000


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.posix
def test_a_child_can_draw_though_it_was_forked_during_a_call():
    generator, executable = np.random.default_rng(0), tl.jit(metropolis, strict=True)
    executable(generator, 10)
    (thread := threading.Thread(target=executable, args=(generator, 10**7))).start()
    while generator.bit_generator.lock.acquire(blocking=False):
        generator.bit_generator.lock.release()
        assert thread.is_alive()
    if not (child := os.fork()):
        os._exit(int(not generator.bit_generator.lock.acquire(timeout=5)))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
