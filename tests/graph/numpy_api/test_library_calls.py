"""What has no kernel: other ufuncs, functions that stay in Python, and random numbers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.special
import scipy.stats

import thunkline as tl
from support import assert_same, floats, task_names
from support.programs import agrees, behaves
from thunkline.errors import PythonTaskWarning, TraceError

X = floats(4, 4, dtype=float)


def test_any_ufunc_runs_by_its_own_loop():
    def special(x):
        return scipy.special.j0(x.T), scipy.special.betaln(abs(x), 2), scipy.special.sici(x[0])

    executable = agrees(special, (X,), (floats(3, 5000, dtype=float),), variants=1)
    assert "ufunc j0" in task_names(executable, X)
    assert task_names(lambda x: scipy.special.erf(x) + 1, X) == ["erf + add"]


def test_another_function_runs_in_python_with_one_warning_that_names_the_line():
    def solve(a):
        return scipy.linalg.expm(a) + 1, scipy.linalg.lu(a)

    with pytest.warns(PythonTaskWarning, match=r"scipy.linalg.*expm has no native form") as caught:
        agrees(solve, (X,), (X[:3, :3],), (floats(2, 2),), strict=False)
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, solve.__code__.co_firstlineno + 1)
    ]
    with pytest.raises(TraceError, match=r"test_library_calls.py:\d+: scipy.linalg.*expm"):
        tl.jit(solve, strict=True)(X)


def test_a_table_of_constants_is_built_while_tracing():
    def smooth(x):
        taps = scipy.signal.firwin(5, 0.3)
        y = np.convolve(x, taps, "same")
        return y * scipy.linalg.norm(taps)

    agrees(smooth, (X.ravel(),))


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_a_librarys_function_may_write_change_its_type_and_fail():
    def place(x):
        np.place(x, x > 0, [7, 8])
        return np.trim_zeros(x[0] * (x[0] > 7))

    agrees(place, (X,), (-X,), strict=False)
    turn = np.array([[0.0, 1], [-1, 0]])
    agrees(lambda x: np.linalg.eigvals(x + 0), (X @ X.T,), (turn,), (turn * turn,), strict=False)
    with pytest.raises(np.linalg.LinAlgError):
        tl.jit(lambda x: scipy.linalg.cholesky(x * 1))(-np.eye(2))
    behaves(lambda x: np.rollaxis(x, 1).fill(0), (X,))
    assert tl.jit(lambda x: np.poly1d(x[0]))(X) == np.poly1d(X[0])


@pytest.mark.parametrize("side", [2, 20])
@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky])
def test_a_failure_of_linear_algebra_is_numpys(function, side):
    executable = tl.jit(lambda x: function(x))
    with pytest.raises(np.linalg.LinAlgError, match=r"Singular|not positive definite"):
        executable(np.zeros((side, side)))
    assert_same(executable(np.eye(side)), np.eye(side))


def walk(x, steps):
    for _ in range(steps):
        x = x + np.random.normal(size=len(x))
        if x[0] > 0:
            x[np.random.randint(len(x))] = np.random.choice(x)
    np.random.shuffle(x)
    return x, np.random.rand(2, 3), random.random()


def test_the_global_generators_draw_on_every_call_and_trip():
    outcomes = []
    for function in walk, tl.jit(walk, strict=True):
        np.random.seed(1)
        random.seed(1)
        outcomes.append([function(np.zeros(n), n + 2) for n in (3, 3, 50)] + [np.random.rand()])
    assert_same(*outcomes[::-1])


def test_a_passed_or_captured_generator_is_left_where_numpy_leaves_it():
    def make():
        captured = np.random.default_rng(2)

        def sample(rng, n):
            total = rng.standard_normal((n, 2), np.float32)
            for _ in range(100):
                total += captured.integers(0, 9, 2) * rng.uniform()
            return total, rng.permutation(n), rng.multivariate_normal([0, 0], np.eye(2), n)

        return sample, captured

    (plain, first), (traced, second) = make(), make()
    executable = tl.jit(traced, strict=True)
    for seed in range(3):
        theirs, ours = np.random.default_rng(seed), np.random.default_rng(seed)
        assert_same(executable(ours, seed + 1), plain(theirs, seed + 1))
        assert (ours.random(), second.random()) == (theirs.random(), first.random())


def test_a_generator_that_the_function_makes_starts_anew_in_each_call():
    def seeded(x, seed):
        np.random.seed(seed)
        fixed, varied = np.random.default_rng(0), np.random.default_rng(seed)
        x = x + fixed.normal()
        for i in range(len(x)):
            x[i] += fixed.normal() + varied.normal() + np.random.normal()
        return x, fixed.random()

    agrees(seeded, (np.zeros(3), 1), (np.zeros(5), 2), (np.zeros(3), 1))


@tl.kernel(outputs=lambda n: tl.desc(n, float))
def noise(n, out):
    out[:] = np.random.random(n)


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
@pytest.mark.parametrize(
    "source",
    [
        tl.jit(lambda n: noise(n)),
        tl.jit(tl.host_task(lambda n: np.random.random(n), outputs=lambda n: tl.desc(n, float))),
        lambda n: np.random.default_rng().random(n),
        lambda n: scipy.stats.norm.rvs(size=n),
        lambda n: time.perf_counter(),
    ],
)
def test_an_inner_call_is_made_on_every_call(source):
    executable = tl.jit(lambda x: x + source(4))
    assert (executable(np.zeros(4)) != executable(np.zeros(4))).all()


def test_code_without_source_draws_once_in_each_call():
    executable = tl.jit(eval("lambda x: x + np.random.rand()"))
    np.random.seed(0)
    drawn = [executable(0.0), executable(0.0), np.random.rand()]
    assert drawn == list(np.random.RandomState(0).rand(3))


def test_another_threads_draw_is_neither_blamed_on_the_function_nor_undone():
    with ThreadPoolExecutor(1) as pool:
        pending, drawn = [np.random.rand], []
        names = {"pool": pool, "pending": pending, "drawn": drawn}
        source = (
            "lambda x: [pending and drawn.append(pool.submit(pending.pop()).result()), x + 1][1]"
        )
        np.random.seed(0)
        assert tl.jit(eval(source, names))(1.0) == 2
        assert [*drawn, np.random.rand()] == list(np.random.RandomState(0).rand(2))
