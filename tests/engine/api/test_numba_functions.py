"""Numba functions with no wrapper, and with all the arguments that they take."""

import collections
import pickle

import numba
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, run_python
from support.programs import agrees

X = floats(4, 5, dtype=float)
Settings = collections.namedtuple("Settings", "scale table")
RECORDS = np.array(
    [(1, 2.5, [1, 2]), (3, 4.5, [3, 4])], [("id", "i2"), ("mass", "f8"), ("at", "f4", 2)]
)
DAYS = np.array(["2024-02-28", "2024-03-01"], "datetime64[D]")


@numba.njit
def relax(x, source, rate=0.5):
    for i in range(len(x)):
        x[i] += rate * (source[i] - x[i])
    return x.sum()


@numba.vectorize
def leaky(x, slope):
    return x if x > 0 else slope * x


@numba.guvectorize(["(f8[:], f8, f8[:])"], "(n),()->(n)")
def running(x, start, out):
    for i in range(len(x)):
        out[i] = (out[i - 1] if i else start) + x[i]


@numba.guvectorize("(n),(m)")
def bucket(x, out):
    for value in x:
        out[int(abs(value)) % len(out)] += 1


@numba.stencil
def blur(x):
    return (x[0, 1] + x[0, -1] + x[1, 0] + x[-1, 0]) / 4


def test_numba_functions_need_no_wrapper():
    def step(x):
        totals = np.zeros(3)
        for i in range(1, len(x)):
            totals[0] += relax(x[i], x[0])
        relax(totals, np.ones(3), rate=x[0, 0])
        return totals, leaky(x, 0.1), running(x, 1.0)

    agrees(step, (X,), (X.T,), variants=1)


@pytest.mark.parametrize(("function", "more"), [(leaky, (0.1,)), (running, (2.0,)), (blur, ())])
def test_kernel_takes_each_kind_of_numba_function(function, more):
    kernel = tl.kernel(function)
    assert_same(kernel(X, *more), function(X, *more))
    assert_same(tl.jit(lambda x: kernel(x, *more) + function(x, *more))(X), 2 * function(X, *more))


def test_a_generalised_ufunc_gets_its_output_as_it_was():
    @numba.guvectorize("(n)->(n)")
    def count(x, out):
        out[0] += x[0]

    def twice(x, out):
        count(x, out)
        count(x, out)

    agrees(twice, (X, np.ones_like(X)))
    assert_same(pickle.loads(pickle.dumps(tl.kernel(count, outputs=tl.like)))(X)[:, 0], X[:, 0])


@numba.njit
def double(x):
    return 2 * x


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda p: (p[0] % 1000, p[1]), (2**53 + 1, 0.5)),
        (lambda p: p.scale * p.table[1][0] + p.table[0], Settings(2, (X[0], np.int8([3])))),
        (lambda shape: np.ones(shape).sum(0), (2, 3)),
        (lambda items: items.sum() * items.shape[0], [1.0, 2.0]),
        (lambda r: r[1].mass * r[0].id + r[1].at[1], RECORDS),
        (lambda r: r[::-1].copy(), RECORDS),
        (lambda days: (days[1] - days[0], days[::-1].copy()), DAYS),
        (lambda f: f(3.0), double),
    ],
)
def test_a_kernel_takes_what_numbas_functions_do(function, argument):
    expected = numba.njit(function)(np.array(argument) if type(argument) is list else argument)
    kernel = tl.kernel(function)
    assert_same(kernel(argument), expected)
    assert_same(tl.jit(lambda: kernel(argument))(), expected)


def test_dtypes_of_one_width_are_told_apart():
    hours, spread = DAYS.astype("datetime64[h]"), tl.kernel(lambda days: days[1] - days[0])
    assert_same([spread(DAYS), spread(hours)], [np.diff(DAYS)[0], np.diff(hours)[0]])
    with pytest.raises(tl.ThunklineError, match=r"expected datetime64\[D\]"):
        tl.copy(DAYS, out=hours)


def test_the_fields_of_records_are_views():
    def weigh(records):
        records["mass"] *= records["id"]
        records["at"][0] = 0
        return records[1]["mass"]

    agrees(weigh, (RECORDS,))


def test_a_kernel_updates_the_arrays_of_a_tuple_and_draws_from_a_generator():
    def jitter(pair, rng):
        pair[0][:] += rng.normal(0.0, pair[1], len(pair[0]))

    kernel = tl.kernel(jitter, inplace="pair")

    def step(x, rng, jitter):
        jitter((x, 2.0), rng)
        jitter((x, 0.5), np.random.default_rng(5))
        return rng.random()

    ours, theirs = ((np.zeros(3), np.random.default_rng(1)) for _ in range(2))
    executable = tl.jit(step)
    for _ in range(2):
        assert_same([executable(*ours, kernel), ours[0]], [step(*theirs, jitter), theirs[0]])


def test_a_host_task_gets_a_tuple_as_one():
    task = tl.host_task(lambda p: p[0] % 1000, outputs=lambda p: tl.desc((), int))
    assert task((2**53 + 1, 0.5)) == 993


def test_a_helper_in_a_file_with_a_standard_modules_name_is_seen_to_change(tmp_path):
    script = """
        import wave, numpy as np, thunkline as tl
        print(tl.kernel(lambda x: wave.height(x))(1.0))
    """
    for factor in 2, 30:
        (tmp_path / "wave.py").write_text(
            f"import numba\n@numba.njit\ndef height(x): return {factor} * x"
        )
        assert run_python(script, cwd=tmp_path) == f"{factor}.0"
