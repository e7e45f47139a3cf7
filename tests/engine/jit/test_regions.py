"""What stays native around Python's statements, and how the user sees that."""

import dataclasses
import pickle
import re
import sys

import numpy as np
import pytest
import scipy.linalg

import thunkline as tl
from support import assert_same, defined, floats, task_names
from support.programs import behaves
from thunkline.engine.jit import regions
from thunkline.errors import PythonTaskWarning, TraceError

X = floats(64, 64, dtype=float)


@pytest.fixture
def native_calls(monkeypatch):
    """The name of the region of each native call that goes through guards."""
    names, run = [], regions.Region._run

    def counted(self, *arguments):
        names.append(self._frontend.name)
        return run(self, *arguments)

    monkeypatch.setattr(regions.Region, "_run", counted)
    return names


def places(executable, *arguments):
    """The first letter of each line's mark, for each function that is listed."""
    listings = executable.explain(*arguments).listings
    return {x.function: "".join(line.place[:1] for line in x.lines) for x in listings}


def simulate(u, steps, path):
    history = []
    for step in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        if step % 100 == 0:
            print(step)
            history.append(u.max())
            np.save(path, u)
        u *= 0.999
    return history, step


def test_a_loop_stays_native_around_a_print_and_a_checkpoint(native_calls, tmp_path, capsys):
    executable, path = tl.jit(simulate), tmp_path / "u.npy"
    assert places(executable, X, 250, path) == {"simulate": "nnnnPnPnn"}
    assert (capsys.readouterr().out, path.exists()) == ("", False)
    ours, theirs = X.copy(), X.copy()
    result, saved = executable(ours, 250, path), np.load(path)
    assert_same([result, ours, saved], [simulate(theirs, 250, path), theirs, np.load(path)], 1e-12)
    assert capsys.readouterr().out == "0\n100\n200\n" * 2
    # One for each run of trips between two reports, and perhaps one for the rest of each trip.
    assert 4 <= len(native_calls) <= 7
    assert places(executable, X, 250, path) == {"simulate": "PnnnPPPnn"}


def relax(x, log):
    sweeps = 0
    while np.abs(x).max() > 1e-3:
        x = x * 0.9
        sweeps += 1
        if sweeps % 20 == 0:
            log.write(f"{sweeps} ")
            if sweeps >= 60:
                break
            x = x * 2
        elif sweeps == 7:
            log.write("seven ")
            continue
        x = x - 1e-6
    return x, sweeps


def test_python_may_change_or_end_a_native_loop(native_calls, tmp_path):
    outcomes = []
    for function in relax, tl.jit(relax):
        with open(tmp_path / "log", "w+") as log:
            outcomes.append([function(X, log), log.seek(0), log.read()])
    assert_same(*outcomes[::-1], 1e-12)
    assert outcomes[1][2] == "seven 20 40 60 "
    assert 4 <= len(native_calls) <= 12


def normalised(u):
    print("normalising")
    return np.sqrt(u * u + 1) - u.mean() * 2


def fit(a, b):
    gram = a.T @ a + np.eye(len(a)) * 10
    x = scipy.linalg.solve_sylvester(gram * 2 + gram.T, gram, gram)[0] + b
    with np.errstate(all="ignore"):
        y = np.exp(x) / (x - 1) + x.sum()
    return normalised(a), y


def test_arithmetic_around_a_solver_and_in_a_callee_is_native_and_one_warning_names_the_line():
    with pytest.warns(
        PythonTaskWarning, match="scipy.linalg.solve_sylvester has no native form"
    ) as caught:
        executable = behaves(fit, (X, X[0]), (X[:9, :9], X[0, :9]), tolerance=1e-9)
    line = fit.__code__.co_firstlineno + 2
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert places(executable, X, X[0]) == {"fit": "nPPnP", "normalised": "Pn"}
    text = str(executable.explain(X, X[0]))
    assert "scipy.linalg.solve_sylvester has no native form; native: gram * 2 + gram.T" in text
    assert "print has no native form" in executable.explain(X, X[0]).html()
    with pytest.raises(TraceError, match=rf"test_regions.py:{line}: scipy.linalg.solve"):
        tl.jit(fit, strict=True)(X, X[0])


def test_a_function_that_is_one_region_is_listed_too():
    def scale(x, is_loud=False):
        if is_loud:
            print("scaling")
        return x * 2

    assert places(tl.jit(scale), X) == {scale.__qualname__: "npn"}
    with pytest.raises(TraceError, match="print has no native form"):
        tl.jit(scale, strict=True)(X, True)


@pytest.mark.filterwarnings("ignore:.*overlaps input")
def test_the_variables_that_regions_hand_on_share_memory_and_keep_their_order():
    def staged(x):
        u = np.sin(x.T) * 2 + x.T
        inner, same = u[1:-1], u
        print(u.flags.f_contiguous, same is u, np.shares_memory(inner, u))
        inner += np.cos(inner) * 2 - 1
        u.ravel()[0] = 7
        return u

    executable = behaves(staged, (X,), (X.T,))
    assert places(executable, X)[staged.__qualname__][:3] == "nnP"


def words(text):
    counts = {}
    for word in re.split(" ", text):
        counts[word] = counts.get(word, 0) + 1
    return counts


def test_a_function_that_is_all_python_ends_as_itself(native_calls):
    executable = tl.jit(words)
    for n in range(40):
        assert executable(f"a b{n} a") == {"a": 2, f"b{n}": 1}
    assert (native_calls, executable._program.split(words)) == ([], words)


def test_a_small_write_to_a_large_array_is_pythons_if_the_region_may_fail_after_it(native_calls):
    def record(history, step, x, order):
        x = np.tanh(x * 2 + 1) - x.mean()
        history[step] = x
        return np.exp(x[order]) * 2 + x.sum()

    given = np.zeros((4000, 50)), 3, X[0, :1].repeat(50), np.arange(50)
    executable = behaves(record, given)
    assert places(executable, *given) == {record.__qualname__: "nPn"}
    assert "it would have to copy history" in str(executable.explain(*given))


def test_a_region_that_does_not_pay_stays_in_python(native_calls):
    executable = tl.jit(lambda a, b: a * b + 1)
    assert (executable(2, 3), native_calls) == (7, [])
    assert "too little work" in str(executable.explain(2, 3))


def test_a_region_that_keeps_compiling_stays_in_python():
    executable = tl.jit(lambda x, name: x * len(name))
    with pytest.warns(PythonTaskWarning, match="need a new compilation"):
        for n in range(30):
            assert_same(executable(X, "a" * n), X * n)
    assert len(executable._plans.loaded) <= 10
    assert "need a new compilation" in str(executable.explain(X, "new"))


def test_a_loop_whose_trips_mostly_need_python_goes_on_there(native_calls):
    def positives(x):
        kept = []
        for v in x:
            if v > 0:
                kept.append(v)
        return kept

    behaves(positives, (X.ravel(),))
    assert len(native_calls) < 50


@pytest.mark.filterwarnings("ignore:.*too long to trace")
def test_recursion_in_python_takes_no_more_frames():
    def depth(x, n):
        if n == 0:
            print("bottom")
            return x
        return depth(x, n - 1)

    assert tl.jit(depth)(X, sys.getrecursionlimit() - 300) is X


def test_a_generator_function_has_regions(native_calls):
    def iterates(x):
        while True:
            x = np.sin(x) * 0.5 + np.cos(x) * x
            yield x

    ours, theirs = tl.jit(iterates)(X), iterates(X)
    assert_same([next(ours) for _ in range(3)], [next(theirs) for _ in range(3)], 1e-12)
    assert len(native_calls) == 3


def accumulate(x, n):
    total, peak, count = 0, -np.inf, 0
    for i in range(n):
        total = total + x[i]
        peak = max(peak, x[i])
        count += x[i] > 0
    return total, peak, count, total * 2, max(0, peak) + 1, isinstance(total, int)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_a_scalar_has_the_type_that_its_path_gives_it(dtype):
    x = np.array([-3, -1, 2, 5], dtype)
    executable = behaves(accumulate, *((x, n) for n in range(5)), strict=True)
    assert len(executable._plans.loaded) == 1


@dataclasses.dataclass(frozen=True)
class Vector:
    x: float
    y: float = 0.0

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __len__(self):
        return 2


class Shape:
    __slots__ = ("origin",)
    count = 0

    def __init__(self, origin):
        self.origin = origin
        Shape.count += 1

    @classmethod
    def at(cls, x):
        return cls(Vector(x))


class Circle(Shape):
    def __init__(self, origin, *, radius=1):
        super().__init__(origin + Vector(0, len(origin)))
        self.radius = radius


def test_objects_are_made_natively_with_their_classes_rules():
    make = tl.jit(lambda x: Circle.at(x.sum()), strict=True)
    before, circles = Shape.count, [make(np.ones(n)) for n in (2, 3)]
    assert [(type(c), c.origin, c.radius) for c in circles] == [
        (Circle, Vector(n, 2), 1) for n in (2, 3)
    ]
    assert Shape.count == before + 2


def test_a_constant_is_folded_and_cannot_change():
    source = floats(8, 8)
    names = defined("def layer(x): return x @ (W * 2)", W=tl.constant(source))
    layer, x, expected = tl.jit(names["layer"]), floats(3, 8), floats(3, 8) @ (source * 2)
    source[:] = 0
    assert task_names(layer, x) == ["MatMul"]
    arrived = pickle.loads(pickle.dumps(layer))
    assert_same([layer(x), arrived(x)], [expected] * 2, 1e-5)
    assert task_names(arrived, x) == ["MatMul"]
    with pytest.raises(ValueError, match="WRITEABLE"):
        names["W"].setflags(write=True)
    with pytest.raises(tl.ThunklineError, match="plain array of numbers"):
        tl.constant(["a"])


def test_numpys_error_state_is_where_the_engine_looks_for_it():
    with np.errstate(over="raise"):
        assert regions.raises_float_errors()
    assert not regions.raises_float_errors()


def ends_with_itself(number):
    square = number * number
    while number:
        if square % 10 != number % 10:
            return False
        number, square = number // 10, square // 10
    return True


def pair_that_sums(items, target):
    low, high = 0, len(items) - 1
    while low < high:
        if items[low] + items[high] == target:
            return [low, high]
        if items[low] + items[high] < target:
            low += 1
        else:
            high -= 1
    return []


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_a_loop_carries_no_value_that_the_graph_cannot_hold():
    behaves(ends_with_itself, (259918212890625,), (259918212890626,), (76,))
    behaves(pair_that_sums, ([2, 7, 11, 15], 9), ([2, 7, 11, 15], 26), ([2, 7, 11, 15], 8))


def test_a_function_calls_itself_by_its_decorated_name_as_deep_as_python_would():
    @tl.jit
    def depth(n):
        return depth(n - 1) + 1 if n else 0

    limit = sys.getrecursionlimit()
    assert depth(limit - 200) == limit - 200
    with pytest.raises(RecursionError):
        depth(limit)
    assert sys.getrecursionlimit() == limit


def test_python_that_would_take_long_to_trace_is_given_up():
    def by_bits(numbers, bit):
        if bit < 0 or len(numbers) < 2:
            return numbers
        low, high = [], []
        for number in numbers:
            (high if number >> bit & 1 else low).append(number)
        return by_bits(low, bit - 1) + by_bits(high, bit - 1)

    def table(n):
        return [list(range(i, i + 70)) for i in range(70)]

    behaves(by_bits, ([45, 2, 32, 17, 9, 60], 5))
    assert "too long to trace" in str(behaves(table, (1,)).explain(1))


def test_a_type_error_among_pythons_own_objects_passes_through_unchanged():
    with pytest.raises(TypeError) as caught:
        tl.jit(lambda a, b: a - b)([1], 2.0)
    assert caught.type is TypeError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("line", ["x[0] = v", "x.flat[0] = v", "x[0, ...] = v", "x[0].flat = 1"])
def test_an_assignment_that_numpy_refuses_raises(line):
    function = defined(f"def assign(x, v):\n    x *= 2\n    {line}")["assign"]
    behaves(function, (np.ones(3), np.full(1, 5.0)))


def test_a_type_that_nothing_asks_for_is_not_carried_through_a_loop():
    def product(x, start):
        total = 1.0 if start is None else start
        for item in x:
            total *= item
        return x / total

    mixed, plain = (task_names(product, X[0], start) for start in (None, np.float64(1)))
    assert len(mixed) <= len(plain)
    behaves(product, (X[0], None), (X[0, :0], None), strict=True, debug=True)


def test_a_region_copies_what_it_updates_only_if_it_may_fail_after_a_write():
    def after(a):
        a[:] = np.linalg.cholesky(a) + np.triu(a, 1)

    def before(a):
        a[0] *= 2
        a[:] = np.linalg.cholesky(a) + 1

    def in_scratch(a):
        a *= 2
        a[:] = np.linalg.cholesky(a) + 1

    for function, saved in (after, ()), (before, (0,)), (in_scratch, ()):
        behaves(function, (-np.eye(30),), optimize=False)
        executable = behaves(function, (np.eye(30),), (-np.eye(30),), debug=True)
        assert [entry.saved for entry in executable._entries[0]] == [saved]


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: np.select([x.astype(int)], [x]),
        lambda x, n: np.gradient(x, x[0]),
        lambda x, n: np.bincount(x[0].astype(int), minlength=n),
        lambda x, n: np.diff([n, 2], 0),
    ],
)
def test_arguments_that_numpy_treats_apart_are_left_to_it(function):
    behaves(function, (np.ones((3, 3)), -1))


def test_closures_of_one_function_each_keep_their_numbers_as_constants():
    def layer(kind):
        return lambda x: np.sin(x) if kind == 0 else np.cos(x)

    layers = [layer(0), layer(1), layer(0)]
    names = task_names(lambda x: layers[2](layers[1](layers[0](x))), floats(9))
    assert not any(name.startswith("control") for name in names)


def test_an_update_of_a_number_takes_the_type_that_its_operand_has_in_this_call():
    def grow(x, h):
        h += min(x[0], h)
        return h

    behaves(grow, (np.zeros(2), 1.0), (np.full(2, 2.0), 1.0), strict=True)
