"""`cond`, `while_loop` and `repeat`. Outside a trace they are plain Python: the reference."""

import signal
import threading
import time

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, f32, floats
from support.random_programs import check_random_program
from thunkline.errors import InputError, TraceError, UnsupportedError

X, Y = floats(5), floats(5, seed=1)


@tl.kernel(outputs=tl.like)
def halve(x, out):
    for i in range(x.size):
        out[i] = x[i] / 2


@tl.kernel(inplace="target")
def smooth_into(source, target):
    for i in range(source.size):
        target[i] = (source[i] + source[i - 1]) / 2


def fibonacci(x, y, n):
    return tl.repeat(n, lambda a, b: (b, a + b), x, y)


def rotation(x, y, n):
    return tl.repeat(n, lambda a, b, c: (b, c, a), x, y * 2, x + y)


def one_value_twice(x, y, n):
    return tl.repeat(n, lambda a, b: (t := a + b, t), x, x)


def captured_as_state(x, y, n):
    t = x * 2
    return tl.repeat(n, lambda a, b: (b + t, t), t, y), t


def growing(x, y, n):
    return tl.repeat(n, lambda s: np.concatenate([s, s[-2:] + 1]), x) * 2


def shrinking(x, y, n):
    return tl.while_loop(lambda s: s.size > n, lambda s: s[1:] * 2, x)


def nested(x, y, n):
    def outer(s, i):
        inner = tl.repeat(i, lambda t: tl.cond(t.sum() > 0, lambda: t - y, lambda: t * t), s)
        return inner + 1, i + 1

    return tl.repeat(n, outer, x, 0)


def numbers_take_dtypes(x, y, n):
    return tl.repeat(n + 1, lambda total, k: (total + x.sum(), k + 0.5), 0, 0)


def trees(x, y, n):
    return tl.repeat(n, lambda s: {"a": s["b"][0] + 1, "b": (s["a"], "m")}, {"a": x, "b": (y, "m")})


def updated_state(x, y, n):
    def body(s):
        s += y
        return s

    return tl.repeat(n, body, x)


def updated_capture(x, y, n):
    def body(i):
        y[i] = x[i] * 2
        x[1:] += 1
        return i + 1

    return tl.repeat(n, body, 0)


def updated_in_a_branch(x, y, n):
    def negate(a):
        a[::2] *= -1

    tl.cond(n % 2 == 1, negate, lambda a: None, x)
    return x + y


def ping_pong(x, y, n):
    def body(a, b):
        smooth_into(a, b)
        return b, a

    return tl.repeat(n, body, x, y)[0] * 1


def sliced_by_the_counter(x, y, n):
    return tl.repeat(n, lambda i, s: (i + 1, s + x[i : i + 2].sum()), 0, y)


def sizes_differ(x, y, n):
    return tl.cond(n > 1, lambda a: (a[:2], 1), lambda a: (np.tile(a, 2), a[0]), x)


def filtered_on_each_trip(x, y, n):
    return tl.repeat(n, lambda s: halve(s[s > s.min()]), np.concatenate([x, y]))


def converging(x, y, n):
    return tl.while_loop(lambda s, k: np.abs(s).max() > 0.1, lambda s, k: (halve(s), k + 1), x, n)


PROGRAMS = [
    fibonacci,
    rotation,
    one_value_twice,
    captured_as_state,
    growing,
    shrinking,
    nested,
    numbers_take_dtypes,
    trees,
    updated_state,
    updated_capture,
    updated_in_a_branch,
    ping_pong,
    sliced_by_the_counter,
    sizes_differ,
    filtered_on_each_trip,
    converging,
]


def plain(result):
    """A branch's number gets the dtype of the other branch."""
    return (result[0], np.float32(result[1])) if isinstance(result[-1], int) else result


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_control_flow_means_what_it_means_in_python(function, options, forbid_compiling):
    executable = tl.jit(function, strict=True, **options)
    reference = (lambda *a: plain(function(*a))) if function is sizes_differ else function
    for count in 3, 0, 1, 4:
        check(reference, X, Y, count, executable=executable)
    forbid_compiling()
    check(reference, floats(9), floats(9, seed=2), 2, executable=executable)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_control_flow_on_a_gpu(function):
    executable = tl.jit(function, device="cuda", debug=True)
    reference = (lambda *a: plain(function(*a))) if function is sizes_differ else function
    for count in 3, 0:
        check(reference, X, Y, count, executable=executable)


def test_strided_inputs_last_through_a_loop():
    x, y = floats(10), floats(10, seed=1)
    expected = x[::2] + 3 * y[::-2]
    assert tl.jit(updated_state)(view := x[::2], y[::-2], 3) is view
    assert_same(x[::2], expected)


def test_a_loop_swaps_its_state_and_copies_nothing():
    report = tl.jit(lambda x, n: tl.repeat(n, lambda s: halve(halve(s)), x)).explain(X, 3)
    body = [task.name for task in report.tasks if task.section == 1]
    assert body[:2] == ["kernel halve"] * 2
    assert [name.split(",")[0] for name in body[2:]] == ["control (swap"]


@pytest.mark.parametrize("function", [growing, nested, filtered_on_each_trip])
def test_a_warm_call_stays_in_compiled_code(function, monkeypatch):
    executable = tl.jit(lambda *arguments: function(*arguments)[0])
    for _ in range(4):  # The cells take turns.
        expected = executable(X, Y, 3)
    monkeypatch.setattr(tl.engine.runtime.frames.Frame, "finish", None)
    assert_same(executable(X, Y, 3), expected)


def test_a_branch_that_is_not_taken_checks_nothing():
    fourth = tl.jit(lambda x, ok: tl.cond(ok, lambda: x[3], lambda: x.sum()))
    assert fourth(f32([1, 2]), False) == 3
    assert fourth(f32([1, 2, 3, 4]), True) == 4
    with pytest.raises(InputError, match="index 3 is out of range for an axis of size 2"):
        fourth(f32([1, 2]), True)


def test_a_constant_condition_traces_one_branch():
    assert_same(tl.jit(lambda x: tl.cond(x.ndim == 1, np.negative, lambda x: 1 / 0, x))(X), -X)


def test_a_negative_count_makes_no_trip():
    assert_same(tl.jit(fibonacci)(X, Y, -5), (X, Y))


def test_ctrl_c_stops_an_endless_loop_and_the_executable_works_afterwards(ctrl_c):
    executable = tl.jit(lambda x, n: tl.repeat(n, halve, x))
    assert_same(executable(X, 1), X / 2)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        executable(X, 2**62)
        time.sleep(5)
    assert_same(executable(X, 2), X / 4)


def escaping(x):
    seen = []
    tl.cond(x[0] > 0, lambda: seen.append(x + 1), lambda: None)
    return seen[0] * 2


def dropping(x):
    def body(s):
        s += 1
        return s * 2

    return tl.repeat(2, body, x)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: tl.cond(x > 0, np.sin, np.cos, x), InputError, "one element as the condition"),
        (lambda x: tl.cond(x[0] > 0, lambda: x, lambda: (x, x)), TraceError, "the other .array, a"),
        (lambda x: tl.cond(x[0] > 0, np.sum, np.abs, x), UnsupportedError, "one dtype and rank"),
        (lambda x: tl.repeat(2, lambda s: s > 0, x), UnsupportedError, r"bool\[\?\] after a trip"),
        (lambda x: tl.repeat(2, lambda a, b: a, x, x), TraceError, "expected the body to return"),
        (lambda x: tl.repeat(x[0], np.sin, x), InputError, "expected an integer"),
        (lambda x: tl.while_loop(True, np.sin, x), TypeError, "not callable"),
        (escaping, TraceError, "changes a variable or a container"),
        (dropping, TraceError, "updates an array of its state and then drops it"),
    ],
)
def test_misuse_is_named(function, error, message):
    with pytest.raises(error, match=message):
        tl.jit(function, strict=True)(X.copy())


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    check_random_program(seed, ["cuda"] if seed % 8 == 0 else ["cpu"])
