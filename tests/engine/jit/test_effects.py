"""A function under `tl.jit` has Python's effects on every call, and sees the world as it is now."""

import argparse
import collections
import io
import itertools
import json
import queue
import sys
import threading
import time
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.optimize
import scipy.sparse

import thunkline as tl
from support import assert_same, defined, floats
from support.programs import agrees, behaves

pytestmark = pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")


@pytest.fixture
def x():
    return np.array([1.0, 2, 3, 4])


def test_an_untaken_branch_has_no_effects(x, tmp_path):
    path = tmp_path / "checkpoint.npy"
    np.save(path, [7.0])

    @tl.jit
    def save_if_negative(x):
        if x.sum() < 0:
            np.save(path, x)
        return x * 2

    save_if_negative.compile(x)
    save_if_negative.explain(-x)
    save_if_negative(x)
    assert np.load(path).tolist() == [7]
    save_if_negative(-x)
    assert_same(np.load(path), -x)


def test_an_effect_happens_on_every_call(x, capsys):
    calls = 0

    @tl.jit
    def count(x):
        nonlocal calls
        calls += 1
        return x + calls

    @tl.jit
    def announce(x):
        print("step")
        return x + 1

    assert [count(x)[0] for _ in range(4)] == [2, 3, 4, 5]
    assert (calls, type(calls)) == (4, int)
    for _ in range(4):
        announce(x)
    assert capsys.readouterr().out == "step\n" * 4


def test_no_stand_in_escapes(x):
    losses = []
    record = tl.jit(lambda x: losses.append((x * x).sum()), strict=True)
    for scale in 1, 2, 3:
        record(x * scale)
    assert [(type(loss), loss) for loss in losses] == [(np.float64, n) for n in (30, 120, 270)]
    assert len(record._plans.loaded) == 1


def test_a_context_is_entered_on_every_call(x):
    lock = threading.Lock()

    @tl.jit
    def guarded(x):
        with lock:
            return lock.locked(), x * 2

    assert [guarded(x)[0] for _ in range(3)] + [lock.locked()] == [True, True, True, False]


def is_definite(a):
    try:
        np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return False
    return True


def unused_gather(x, indices):
    x[indices]
    return x + 1


def unused_loop(x, n):
    total = 0.0
    for i in range(n):
        total += x[i]
    return x + 1


def test_an_unused_call_keeps_its_error(x):
    behaves(is_definite, (np.eye(3),), (-np.eye(3),), strict=True)
    behaves(unused_gather, (x, np.array([1])), (x, np.array([9])), strict=True)
    behaves(unused_loop, (x, 4), (x, 5), strict=True)


def test_a_captured_array_is_read_on_every_call():
    w, seen = np.zeros(1), []
    gradient = tl.jit(lambda target: w - target, strict=True)
    for _ in range(4):
        seen.append(w[0])
        w -= 0.5 * gradient(50)
    assert seen == [0, 25, 37.5, 43.75]


class Layer:
    def __init__(self):
        self.w = np.ones(4)

    def act(self, x):
        return x * 2

    def predict(self, x):
        return self.act(x * self.w)


def test_an_objects_arrays_and_methods_are_those_of_the_moment(x, monkeypatch):
    model = Layer()
    predict = tl.jit(model.predict, strict=True)
    assert_same(predict(x), x * 2)
    model.w *= 3
    assert_same(predict(x), x * 6)
    monkeypatch.setattr(Layer, "act", lambda self, x: -x)
    assert_same(predict(x), x * -3)
    model.act = np.square
    assert_same(predict(x), x * x * 9)


def test_replaced_code_and_defaults_are_seen(x):
    names = defined("""
        def scale(x, by=2): return x * by
        def shift(x, by=2): return x + by
        def apply(x): return scale(x)
    """)
    apply = tl.jit(names["apply"], strict=True)
    assert_same(apply(x), x * 2)
    names["scale"].__defaults__ = (3,)
    assert_same(apply(x), x * 3)
    names["scale"].__code__ = names["shift"].__code__  # As a notebook's autoreload does
    assert_same(apply(x), x + 3)


def test_the_outside_is_read_on_every_call(x, tmp_path):
    path = tmp_path / "gains.txt"
    read = tl.jit(lambda x: x * np.loadtxt(path))
    for gain in 2, 5:
        path.write_text(f"{gain}")
        assert_same(read(x), x * gain)
    now = tl.jit(lambda: time.monotonic_ns())
    assert now() < now()


def test_a_key_is_not_ignored():
    def pivot(x):
        return max(range(len(x)), key=lambda i: x[i]), min(x, key=lambda v: -v)

    behaves(pivot, (np.array([3.0, 1, 4, 1, 9, 2]),))


class Percent(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) / 100


class Clipped(np.ndarray):
    def __add__(self, other):
        return np.minimum(np.asarray(self) + other, 3)


class Inches(float):
    def __rmul__(self, other):
        return other * 2.54 * float(self)


def test_a_subclass_keeps_its_rules(x):
    assert tl.jit(lambda rates: rates["tax"])(Percent(tax=50)) == 0.5
    behaves(lambda x: x + 1, (x.view(Clipped),), (x,))
    behaves(lambda n, length: n * length, (2, Inches(3)), (2, 3.0))
    behaves(lambda x: (x * 2).sum(), (np.ma.array(x, mask=[0, 0, 0, 1]),))


class Tensor:
    """Has PyTorch's `std`, which divides by one less than NumPy's."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __mul__(self, other):
        return Tensor(self._array * other)

    def std(self):
        return self._array.std(ddof=1)


@pytest.mark.parametrize("make", [pd.Series, Tensor])
@pytest.mark.parametrize("source", ["s.std()", "(s * 1).std()"])
def test_another_librarys_method_keeps_its_meaning(make, source):
    values = np.array([1.0, 2, 4])
    for function in defined(f"f = lambda s: {source}")["f"], eval(f"lambda s: {source}"):
        spread = tl.jit(function)
        assert spread(values) == pytest.approx(1.247, abs=1e-3)
        assert spread(make(values)) == pytest.approx(1.528, abs=1e-3)


def test_a_scalar_comes_back_as_a_scalar(x):
    total_of = tl.jit(lambda x: x.sum())
    best = total = total_of(x)
    total += 1
    assert (best, round(total_of(x), 1), json.dumps(total_of(x))) == (10, 10, "10.0")
    behaves(lambda x: (len(x), float(x[0]), x[0] > 0, bool(x[0]), x.sum(keepdims=True)), (x,))


def test_a_view_is_a_view(x):
    tl.jit(lambda x: x[1:3], strict=True)(x)[:] = 0
    assert x.tolist() == [1, 0, 0, 4]
    assert tl.jit(lambda x: x, strict=True)(x) is x

    @tl.jit(strict=True)
    def write(a):
        b = np.float64(a)
        b[0] = 99
        c = a * 2
        return c, c[::-1]

    whole, backwards = write(x)
    whole[3] = 7
    assert (x[0], backwards[0]) == (99, 7)


def keeps_the_best(x, n):
    best, score = x, -np.inf
    for i in range(n):
        x = np.sin(x * 3 + i)
        if x.sum() > max(score, 1):
            best, score = x, x.sum()
    return best, x


@pytest.mark.parametrize("n", range(8))
def test_arrays_that_a_loop_chooses_share_memory_as_in_python(x, n):
    def sharing(best, last):
        return [np.shares_memory(*pair) for pair in ((best, last), (best, x), (last, x))]

    ours, theirs = tl.jit(keeps_the_best, strict=True)(x, n), keeps_the_best(x, n)
    assert_same(ours, theirs, 1e-9)
    assert sharing(*ours) == sharing(*theirs)


def reciprocal(x):
    return 1 / (x - 1)


def strict_reciprocal(x):
    with np.errstate(divide="raise"):
        return 1 / (x - 1) * 2 + 1


def store(counts, values):
    counts[0] = values[0]


def test_no_error_is_skipped(x):
    executable = tl.jit(reciprocal)
    assert executable(x)[0] == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        executable(x)
    behaves(strict_reciprocal, (x + 1,), (x,))
    behaves(lambda n: 2**n, (np.array([1, 2]),), (np.array([1, -1]),), strict=True)
    calls = [(np.zeros(2, np.int8), np.array([value])) for value in (1.5, np.nan, 300.0, np.inf)]
    behaves(store, *calls, (np.zeros(2, np.int8), np.array([300])), strict=True)


def earliest(stamps):
    best = np.inf
    for stamp in stamps:
        if stamp < best:
            best = stamp
    return best


def test_an_integer_is_not_rounded():
    stamps = 1_700_000_000_000_000_000 + np.array([3, 1, 2])
    behaves(earliest, (np.array([3, 1, 2]),), (stamps,), (stamps[:0],))
    behaves(lambda n, t, x: (n == t, x + 1), (3, 3.0, stamps), (2**53 + 1, 2.0**53, stamps))


def test_an_integer_of_either_kind_is_compared_with_a_float_as_that_kind_is():
    def function(x, n):
        k = x.argmax()
        for k in range(n):  # noqa: B007
            x *= 2
        return 2**53 + k == 2.0**53

    behaves(function, *((np.arange(2.0), n) for n in (2, 0, 3)))


def test_empty_rows_are_shuffled_without_a_draw():
    def function(x, generator):
        generator.shuffle(x)
        for _ in range(20):
            x += 1
        return generator.random()

    for columns in 2, 0:
        ours, theirs = (
            call(np.zeros((5, columns)), np.random.default_rng(0))
            for call in (tl.jit(function), function)
        )
        assert ours == theirs


def test_a_range_of_floats_has_numpys_elements():
    def position(h):
        return np.searchsorted(np.arange(1, 3, h), 2, side="right")

    assert tl.jit(position, strict=True)(0.1) == position(0.1) == 10


def test_an_effect_may_depend_on_data(x):
    alarms = queue.SimpleQueue()

    @tl.jit
    def watch(x):
        if x.max() > 100:
            alarms.put("hot")
        if x.max() > 1000:
            sys.exit(1)
        return x * 2

    watch(x), watch(x * 30)
    assert alarms.qsize() == 1
    with pytest.raises(SystemExit):
        watch(x * 300)


def test_a_module_may_hold_state(x):
    names = defined(
        """
        U = np.zeros(5)
        def add(a): U[1:] += a
        def step(x): return x * next(schedule)
        """,
        schedule=itertools.count(1),
    )
    add, step = tl.jit(names["add"], strict=True), tl.jit(names["step"])
    add(x), add(x)
    assert (names["U"].tolist(), [step(x)[0] for _ in range(3)]) == ([0, 2, 4, 6, 8], [1, 2, 3])


def remember(x, recent, groups, ordered, options):
    recent.append(x.sum())
    groups["x"].append(x[0])
    ordered.move_to_end("a")
    options.cache = x * options.scale
    return options.cache + ordered["b"]


def test_ordinary_containers_are_arguments(x):
    options = argparse.Namespace(scale=2, cache=np.array([None, None]))
    containers = collections.deque([1.0], 1), collections.defaultdict(list)
    behaves(remember, (x, *containers, collections.OrderedDict(a=1, b=2), options))


def test_a_functions_own_out_comes_first(x):
    @tl.jit(strict=True)
    def accumulate(x, out, stream="none"):
        out += x
        return stream

    total = np.ones(4)
    assert accumulate(x, out=total, stream="first") == "first"
    assert_same(total, x + 1)


class Body:
    def __init__(self):
        self.state = np.arange(4.0)
        self.position = self.state[:2]

    def step(self):
        self.position += self.state[2:]
        return self.state.sum()


def test_arguments_may_overlap(x):
    @tl.jit
    def axpy(a, x, y):
        y += a * x
        return x.sum()

    assert axpy(2.0, x, x) == 30
    ours, theirs = Body(), Body()
    assert_same([tl.jit(Body.step)(ours), ours.state], [theirs.step(), theirs.state])


def test_one_object_by_two_names_is_one(x):
    def move(a, b):
        a.w = a.w + 1
        return b.w * 1

    executable, a, b = tl.jit(move, strict=True), Layer(), Layer()
    assert [executable(*pair)[0] for pair in ((a, b), (a, a), (a, b))] == [1, 3, 1]


def halving(x):
    losses = []
    while x.sum() > 0.1:
        x = x / 2
        losses.append(x.sum())
    return losses


def grouping(x):
    groups = [[], []]
    for i, v in enumerate(x - 2.5):
        groups[int(v > 0)].append(i)
    return groups


def best_pair(x):
    best = None
    for v in x:
        if v > 2:
            best = [v, v]
    best[1] = -1.0
    return best


def positive_squares(x):
    return sum(v * v for v in x - 2 if v > 0)


def converging(x):
    def iterates(y):
        while True:
            yield (y := (y + x / y) / 2)

    for y in iterates(x):
        if np.abs(y * y - x).max() < 1e-9:
            return y
    return None


def matching(x):
    match int(x[0]):
        case 1:
            return x * 2 + 1
        case other:
            return other


def bare_return(x):
    for _ in range(50):
        x *= 0.5
        if x.sum() < 0.1:
            return


def as_column(z, n=4):
    z = np.atleast_2d(z)
    if z.shape[1] == n:
        z = z.T
    if z.shape != (n, 1):
        raise ValueError(z.shape)
    return z * 1


def first_half(x):
    out = []
    for i in range(int((len(x) - 3) / 2)):
        out.append(x[i])
    return out


def refine(x):
    a = np.eye(len(x)) + np.outer(x, x)
    return a @ scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), x)


def decay(x):
    return scipy.integrate.solve_ivp(lambda t, y: -y * x, (0, 1), x * 2).y


def root(x):
    return scipy.optimize.brentq(lambda t: (x * t).sum() - 1, 0, 1)


def spline(x):
    return scipy.interpolate.CubicSpline(np.arange(len(x)), x * x)(0.5)


def sparse_product(x):
    return scipy.sparse.csr_array(np.eye(len(x)) * 2) @ x


def components(x):
    m = np.stack([x, x * x, np.sin(x)], 1)
    return np.sort(np.linalg.eig(np.cov(m.T))[0])


def text(x):
    return "peak " + str(x.max()), f"{x[0]:.1f} {x!r}", "%s" % [x[0]]


def catching(x):
    try:
        y = x[5]
    except IndexError:
        y = -1
    try:
        return x + np.ones(4) * y
    except ValueError:
        return y


@pytest.mark.parametrize(
    "function",
    [
        *(halving, grouping, best_pair, positive_squares, converging, matching, bare_return),
        *(as_column, first_half, refine, decay, root, spline, sparse_product, components, text),
        catching,
    ],
)
def test_no_valid_python_is_refused(function, x):
    behaves(function, (x,), (np.arange(2.0, 11),), (x[::-1],), tolerance=1e-9)


def test_an_error_of_numpys_is_the_engines_too(x):
    for function, kind in (lambda x: x[7] + x, IndexError), (lambda x: x + x[1:], ValueError):
        with pytest.raises(kind) as caught:
            tl.jit(function)(x)
        assert isinstance(caught.value, tl.ThunklineError)


class DivergedError(Exception):
    def __init__(self, step, value):
        self.step, self.value = step, value


def grow(x, limit):
    for step in range(1000):
        x *= 2
        if x.max() > limit:
            raise DivergedError(step, x.max())


@pytest.mark.parametrize("strict", [False, True])
def test_what_the_function_raises_is_unchanged_and_follows_its_writes(x, strict):
    executable = tl.jit(grow, strict=strict)
    for limit, step in (100.0, 4), (2000.0, 3):
        with pytest.raises(DivergedError) as caught:
            executable(x, limit)
        assert (type(caught.value), caught.value.step) == (DivergedError, step)
        assert caught.value.value == x[3]
    assert x.tolist() == [512, 1024, 1536, 2048]


def fill(x, order):
    for i in order:
        x[i] += 1


def test_a_failed_call_leaves_its_arguments_as_python_does(x):
    behaves(fill, (x, np.array([0, 0, 9, 1])), strict=True)
    behaves(lambda x, order: np.add.at(x, order, 1), (x, np.array([0, 9])), strict=True)


def test_a_loop_may_wait_for_another_thread(x):
    flags = argparse.Namespace(stop=False)

    @tl.jit
    def spin(x):
        while not flags.stop:
            x = np.sin(x)
        return x

    (timer := threading.Timer(0.3, setattr, (flags, "stop", True))).start()
    assert np.abs(spin(x)).max() <= 4
    timer.join()


def test_a_warning_names_the_functions_caller(x):
    def old(x):
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        return x * 2

    def caller(x):
        return old(x) + 1

    with pytest.warns(DeprecationWarning) as caught:
        tl.jit(caller)(x)
    assert (caught[0].filename, caught[0].lineno) == (__file__, caller.__code__.co_firstlineno + 1)


def test_a_library_finds_the_variables_that_a_string_names(x):
    def select(frame, x):
        limit = (x * x + 1).mean() - x.sum() * 0.5  # noqa: F841
        return frame.query("a > @limit")["a"].tolist()

    assert tl.jit(select)(pd.DataFrame({"a": [1, 9]}), x) == [9]


def test_generators_draw_pythons_numbers_and_end_in_pythons_state():
    def walk(x, rng, steps):
        for _ in range(steps):
            x = x + rng.normal(size=len(x)) * np.random.rand()
        fresh = np.random.default_rng(steps)
        return x * fresh.random(), rng.permutation(len(x))

    outcomes = []
    for function in walk, tl.jit(walk, strict=True):
        np.random.seed(1)
        rng = np.random.default_rng(2)
        results = [function(np.zeros(n), rng, n + 2) for n in (3, 3, 9)]
        outcomes.append([*results, np.random.rand(), rng.random()])
    assert_same(*outcomes[::-1])


def test_a_function_without_source_has_its_effects_too(x):
    log = io.StringIO()
    names = {"np": np, "log": log, "W": np.ones(4), "seen": []}
    agrees(eval("lambda x: np.tanh(x * W).sum() + np.zeros(2)", names), (x,), (floats(4),))
    noisy = tl.jit(eval("lambda x: [log.write('a'), seen.append(x[0]), x + 1][-1]", names))
    noisy(x), noisy(x)
    assert (log.getvalue(), names["seen"]) == ("aa", [1, 1])
