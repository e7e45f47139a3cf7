"""Python's statements work on traced values and sizes, inside the native call."""

import itertools
import math
import traceback

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, defined, floats, i64
from support.programs import agrees, behaves
from thunkline.errors import InputError, TraceError

TABLE = np.array([3.0, 1, 4, 1, 5, 9, 2, 6])
WEIGHTS = [0.5, 0.25, 0.125]
#: Each program takes a matrix, a vector as long as its rows, and a count.
CALLS = [
    (floats(rows, columns, dtype=float), floats(columns, dtype=float), count)
    for rows, columns, count in ((4, 5, 3), (6, 3, 0), (2, 7, 9), (5, 4, 1))
]
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def triangular_update(a, v, n):
    for i in range(min(a.shape)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ v[:j]
        a[i, i:] *= 2


@program
def returns_what_it_updates(a, v, n):
    x = np.zeros(len(v))
    for sweep in range(1000):
        for i in range(len(v)):
            x[i] += (v[i] - x[i]) / 2
            if x[i] > n:
                return x[:i], -1
        if np.abs(x - v).max() < 1e-3:
            return x, sweep
    return v, n


@program
def over_arrays(a, v, n):
    total = 0.0
    for row in a:
        row -= row.mean()
    for i, x in enumerate(v, 1):
        total += i * x
    for x, y in zip(v, a[0], strict=True):
        total -= x * y
    for x in reversed(v[:2]):
        total = total / 2 + x
    return total


@program
def strided_ranges(a, v, n):
    out = np.zeros(len(v) + n)
    for i in range(len(out) - 1, -1, -2):
        out[i] = i
    for i, j in np.ndindex(a.shape):
        out[j] += a[i, j] * i
    for i, j in itertools.product(range(n), range(2)):
        out[i] -= j
    return out


@program
def newton(a, v, n):
    x, steps = np.abs(v) + 1, 0
    while np.abs(x * x - np.abs(v)).max() > 1e-9 and steps < 40 + n:
        x = (x + np.abs(v) / x) / 2
        steps += 1
    return x, steps


@program
def jumps(a, v, n):
    count = 0
    for i in range(len(a)):
        if a[i, 0] < -1:
            continue
        for x in a[i]:
            if x > 1:
                break
            count += 1
        else:
            count += 100
        if count > 205:
            break
    return count, i


@program
def early_returns(a, v, n):
    for i in range(len(a)):
        for j in range(len(v)):
            if a[i, j] > v[j] + 2:
                return i, j
    if n > 5:
        return -2, n
    return -1, -1


@program
def endless(a, v, n):
    for k in itertools.count():
        v *= 0.5
        if abs(v).sum() < 0.01:
            break
    while True:
        k += n + 1
        if k > 30:
            return k


@program
def boolean_operators(a, v, n):
    inside = n < len(v) and bool(v[n] > 0)
    either = v[1] < 0 or v[0] > 0
    return (
        inside,
        either,
        n or 7,
        n and 5,
        -1 < v[0] < v[1],
        1 <= n < 5,
        n in (1, 9),
        2 not in range(n),
    )


@program
def choices(a, v, n):
    sign = 1.0 if v[0] > 0 else -1.0
    if v.sum() > 1:
        y = v * 2
    elif v.sum() > 0:
        y = a[0]
    else:
        y = np.zeros_like(v)
    y += sign
    return y


def _clamp(x, limit):
    if x > limit:
        return limit
    return x


@program
def helpers_and_closures(a, v, n):
    calls = 0

    def scaled(x):
        nonlocal calls
        calls += 1
        return _clamp(x, v[0]) * n

    for i in range(len(v)):
        v[i] = scaled(v[i])
    return calls, (lambda x: x if x > 0 else -x)(v[1])


@program
def builtins(a, v, n):
    numbers = (
        len(a),
        min(n, 4),
        max(n, 2, len(v)),
        abs(-n),
        int(v[0] * 9),
        round(v[1] * 9),
        divmod(n, 4),
    )
    return (
        numbers,
        sum(v),
        sum(a),
        max(v),
        min(v[0], v[1]),
        float(n),
        all(v > -9),
        round(float(v[0]), 2),
    )


@program
def mathematics(a, v, n):
    x = abs(float(v[0])) + 0.1
    return (
        (math.sqrt(x), math.log(x, 2), math.sin(n), math.hypot(x, n, 1), math.atan2(x, -1)),
        (math.floor(v[1]), math.ceil(x), math.isnan(x), math.gamma(x), math.erfc(x)),
        (math.factorial(n), math.gcd(n, 6), math.lcm(n, 6), math.isqrt(n), math.prod(v)),
    )


@program
def unpacking(a, v, n):
    p, q, r = v[:3]
    (rows, columns), (first, second) = a.shape, a[:2]
    return np.array([q, -p]) * r, rows * columns, np.asarray([first, second])


@program
def lookups(a, v, n):
    total = TABLE[n % 8] + TABLE[np.argsort(v)].sum() + TABLE.take(n % 3)
    for i in range(n):
        total += TABLE[i % 8] * WEIGHTS[i % 3]
    return total


@program
def double_buffers(a, v, n):
    old, new = v, np.zeros_like(v)
    for _ in range(n):
        new[1:-1] = (old[2:] + old[:-2]) / 2
        old, new = new, old
    old[0] = 7
    return old, new


@program
def arrays_of_constants(a, v, n):
    counts, window = np.zeros(3), np.hanning(5)
    tail = window[2:]
    for x in v:
        if x > 0:
            counts[0] += 1
        counts[int(abs(x)) % 3] += x
    tail += counts
    return counts, window


@program
def state_in_containers(a, v, n):
    state = {"x": v * 1, "t": 0.0, "pair": [0, 1]}
    for _ in range(n):
        state["x"] = state["x"] * 0.5
        state["t"] += 0.25
        state["pair"][0], state["pair"][1] = state["pair"][1], sum(state["pair"])
    return state


@program
def best_so_far(a, v, n):
    best, where = -math.inf, None
    for i in range(len(a)):
        if (score := a[i] @ v) > best:
            best, where = score, i
    return best, -1 if where is None else where


@program
def growing(a, v, n):
    kept = np.empty(0)
    for x in a.flat:
        if x > 0:
            kept = np.append(kept, x)
    return kept


@program
def assertions(a, v, n):
    assert a.shape[1] == len(v), f"{a.shape} does not fit"
    assert np.isfinite(v).all()
    if n < 0:
        raise ValueError(f"negative: {n}")
    return v + n


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_agrees_with_python_and_compiles_once(function):
    executable = agrees(function, *CALLS, variants=1, optimize=function in PROGRAMS[::3])
    # The sum or product of no items is an int, so whether there are any decides a type.
    guards = executable.explain(*CALLS[0]).guards
    assert len(guards) == {builtins: 2, mathematics: 1}.get(function, 0)


def total_of_rows(a, v, n):
    total = 0
    for i in range(n):
        total = total + a[i % 2]
    return total


def previous_is_none(a, v, n):
    previous, rise = None, 0.0
    for x in v[:n]:
        if previous is not None:
            rise += x - previous
        previous = x
    return rise


def first_trip_writes_the_argument(a, v, n):
    for _ in range(n):
        v += 1
        v = v * 2
    v -= 3
    return v


def another_structure(a, v, n):
    return None if n == 0 else v if n < 5 else (a, "many")


def recursion(a, v, n):
    return v if n == 0 else recursion(a, v + 1, n - 1)


def hashing(a, v, n):
    state = 5381
    for byte in (v[:n] * 40).astype(np.int8).astype(np.uint32):
        state = (state * 33 ^ byte) & 0xFFFF
    return state


@pytest.mark.parametrize(
    "function",
    [
        *(total_of_rows, previous_is_none, first_trip_writes_the_argument),
        *(another_structure, recursion),
    ],
)
def test_where_python_needs_the_number_a_guard_says_so(function):
    with np.errstate(over="ignore"):
        executable = agrees(function, *CALLS, optimize=False)
    assert "guard: test_statements.py:" in str(executable.explain(*CALLS[0]))


def test_a_number_whose_type_a_loop_changes_needs_no_guard():
    with np.errstate(over="ignore"):
        assert agrees(hashing, *CALLS, optimize=False).explain(*CALLS[0]).guards == ()


def test_a_first_trip_that_differs_needs_no_guard_where_data_decide():
    def shrink(x):
        scale = 1
        while abs(x).max() > 1:
            scale = scale * abs(x)
            x = x / 2
        return scale

    executable = agrees(shrink, (floats(4) * 9,), (floats(3) * 30,), variants=1)
    with pytest.raises(InputError, match="another type"):
        executable(floats(3) / 9)


def test_a_long_loop_is_not_unrolled_unless_it_has_effects():
    def integrate(x):
        for step in range(800):
            x = x + 0.01 * np.cos(x + step)
        return x

    def tabulate(x):
        table, terms, factorial = np.zeros(400), [], 1
        for i in range(400):
            table[i] = math.comb(i, 2)
        for i in range(1, 100):
            factorial *= i
            terms.append(x**2 * i / factorial)
        return sum(terms) + table.sum()

    x = floats(3, dtype=float)
    assert len(agrees(integrate, (x,), tolerance=1e-9).explain(x).tasks) < 30
    agrees(tabulate, (x,), optimize=False)


def test_an_integer_that_outgrows_64_bits_in_a_loop_is_still_right():
    def series(x, n):
        total, factorial = 0.0, 1
        for k in range(1, n):
            factorial *= k
            total += x**k / factorial
        return total

    with pytest.warns(tl.errors.PythonTaskWarning, match="64 bits"):
        agrees(series, (0.5, 10), (0.5, 25), (2.0, 4), optimize=False, strict=False)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((floats(2, 3), floats(4), 1), AssertionError, r"\(2, 3\)|does not fit"),
        ((floats(2, 3), floats(3) * np.inf, 1), AssertionError, None),
        ((floats(2, 3), floats(3), -4), ValueError, "negative: -4"),
    ],
)
def test_what_a_program_raises_reaches_the_caller(arguments, kind, message):
    executable = agrees(assertions, (floats(2, 3), floats(3), 1))
    with pytest.raises(kind, match=message) as caught:
        executable(*arguments)
    assert caught.type is kind


def test_a_handler_takes_the_programs_errors_and_no_refusal():
    def careful(x, n):
        try:
            if n < 0:
                raise ValueError
            return x * n
        except ValueError:
            return x

    def careless(x):
        try:
            return x.tobytes()
        except Exception:
            return x

    agrees(careful, (floats(3), 2), (floats(3), -2))
    with pytest.raises(TraceError, match="tobytes"):
        tl.jit(careless, strict=True)(floats(3))


def appends_by_data(x):
    kept = []
    for item in x:
        if item > 0:
            kept.append(item)
            kept.append(x)
    return kept


def test_a_nest_of_short_loops_is_not_unrolled():
    def nest(x):
        total = 0.0
        for i in range(8):
            for j in range(8):
                for k in range(8):
                    for m in range(8):
                        total += x[i + j] * x[k + m]
        return total

    executable = agrees(nest, (np.arange(16.0),))
    assert executable.dot(np.arange(16.0), after="import").count("multiply") <= 64


def types_by_data(x):
    y = x if x[0] > 0 else x[0]
    return y


def unbound(x):
    if x[0] > 100:
        y = x
    return y


def draws_from_an_iterator(x):
    steps = iter([1, 2, 3])
    while x.sum() < 100:
        x = x + next(steps)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (appends_by_data, "must hold like numbers or arrays"),
        (types_by_data, "give both one type and rank"),
        (unbound, "has no value"),
        (draws_from_an_iterator, "iterator made before it"),
        (
            lambda x: {0: x, 1: -x}[x.argmax()],
            "a lookup in a list.*make the table an array",
        ),
        (lambda x: [*range(x.argmax())], "a range outside a for.*np.arange"),
        (lambda x: len([*x[x > 0]]), "loop over the array with a for"),
        (lambda x: f"{x[0]:.2f}", "formatting a computed value"),
        (lambda x: {x.argmax(): 1}, "a key is known only while the call runs"),
        (lambda x: 1 / float(x[0] * 0), "by zero"),
        (lambda x: math.sqrt(-abs(x[0])), "math domain"),
        (lambda x: int(x[0] * np.inf), "NaN, of infinity"),
    ],
)
def test_an_error_names_the_line_and_a_remedy(function, message):
    with pytest.raises(tl.ThunklineError, match=rf"test_statements.py:\d+.*{message}"):
        tl.jit(function, strict=True)(floats(4))


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_a_variable_that_this_path_has_not_bound_raises_wherever_it_is_read():
    def copied(x):
        if x[0] > 100:
            y = x
        z = y
        return x, z is None

    for function in unbound, copied:
        behaves(function, (np.full(3, 200.0),), (np.ones(3),))


def test_a_traceback_has_the_users_lines():
    def faulty(x):
        for i in range(len(x)):
            x[i] = x.nothing

    with pytest.raises(AttributeError) as caught:
        tl.jit(faulty)(floats(3))
    assert "x[i] = x.nothing" in "".join(traceback.format_exception(caught.value))


SOURCE = "def halve(x):\n    while x.max() > 1:\n        x = x / 2\n    return x\n"


def test_source_may_be_a_notebooks_and_without_any_a_branch_on_data_is_pythons():
    agrees(defined(SOURCE)["halve"], (floats(3) * 9,))
    exec(SOURCE, namespace := {})
    with pytest.warns(tl.errors.PythonTaskWarning, match="source is at hand"):
        agrees(namespace["halve"], (floats(3) * 9,), strict=False)
    plain = eval("lambda x, n: [x * len(x) for _ in range(n)] if isinstance(x, np.ndarray) else 0")
    agrees(plain, (floats(3), 2), (floats(4), 1))


def test_a_file_that_has_changed_is_not_taken_for_the_source(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def scale(x):\n    return x * 2\n")
    exec(compile(path.read_text(), str(path), "exec"), namespace := {})
    path.write_text("def scale(x):\n    return x * 3\n")
    agrees(namespace["scale"], (floats(3),))


def test_print_happens_on_each_trip(capsys):
    def report(x):
        for i in range(len(x)):
            if x[i] > 0:
                print(f"{i}: {x[i]:.1f}", len(x))

    tl.jit(report)(np.array([1.25, -1, 3]))
    assert capsys.readouterr().out == "0: 1.2 3\n2: 3.0 3\n"


def test_statements_run_on_a_gpu(simulator):
    a, v, n = CALLS[0]
    assert_same(tl.jit(newton, device="cuda")(a, v, n), newton(a, v, n))
    assert_same(
        tl.jit(lambda i: i.argmax(), device="cuda", strict=True)(i64([1, 5, 2])), np.int64(1)
    )
    with pytest.raises(tl.ThunklineError, match="strict=True refuses the CPU"):
        tl.jit(lambda x: np.sort(x), device="cuda", strict=True)(v)
