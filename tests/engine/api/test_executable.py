"""Calls: sizes, `out=`, updated arguments, errors, threads and reports."""

import ctypes
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, f32, floats, i64, run_python, softmax, task_names
from support.graphs import make_model, node
from thunkline.engine.runtime.instances import BIND_CAPACITY

X = floats(4, 6)


def raises(message):
    return pytest.raises(tl.ThunklineError, match=message)


def test_an_unseen_size_compiles_nothing(forbid_compiling):
    def pipeline(x, w, b):
        return np.concatenate([np.tanh(x @ w + b), x[:, ::2] * 2], axis=1)[1:].sum(0), x.T * b[:1]

    executable = tl.jit(pipeline, debug=True)
    sizes = [1, 0, 2, 15, 16, 17, 100]
    for _ in range(2):  # More sizes than the bind cache holds, so the second round binds again.
        for rows in sizes:
            for depth in sizes:
                for columns, biases in (1, 1), (5, 1), (1, 9), (50, 50):
                    arguments = floats(rows, depth), floats(depth, columns), floats(biases)
                    check(pipeline, *arguments, executable=executable, tolerance=1e-4)
                    forbid_compiling()
    assert len(sizes) ** 2 > BIND_CAPACITY


def test_numbers_are_run_time_values(forbid_compiling):
    step = tl.jit(lambda x, dt, n, flip: np.where(flip, -x, x)[:n] * dt)
    for dt, n, flip in (0.5, 2, False), (-3.0, 0, True), (1e-3, 9, True):
        assert_same(step(X, dt, n, flip), (-X if flip else X)[:n] * dt)
        forbid_compiling()


def test_each_dtype_and_rank_has_its_variant(forbid_compiling):
    double = tl.jit(lambda x: x + x)
    arrays = [X, X[0], X.astype(np.int32), X.astype(np.uint32), X.astype(np.float64), f32(2)]
    for _ in range(2):
        for x in arrays:
            assert_same(double(x), x + x)
        forbid_compiling()


def test_a_warm_call_enters_compiled_code_once():
    step = tl.jit(lambda x, dt: (softmax(x * dt), x + 1))
    step(X[0], 0.5)
    step(floats(40, 40).T, 0.5)  # Strided, so that the arena has room for staging.
    events = []
    for x in X, X[0], X[:2], X.T[:2, :3]:
        events.clear()
        sys.setprofile(
            lambda frame, event, arg: events.append((event, getattr(arg, "__name__", "")))
        )
        step(x, 0.25)
        sys.setprofile(None)
        calls = [name for event, name in events if event == "c_call"]
        assert calls == ["get", "pop", "enter", "append", "setprofile"]
        assert sum(event == "call" for event, _ in events) == 1


def test_a_run_releases_the_gil():
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))

    @tl.kernel(inplace="answer")
    def ask(answer):
        answer[0] = holds_gil()

    answer = i64([7])
    ask(answer)
    assert answer[0] == 0


def test_ctrl_c_stops_a_long_call_between_tasks():
    script = """
        import ctypes, signal, sys, numpy as np, thunkline as tl
        if sys.platform == "win32":
            nap, pause, interrupt = ctypes.cdll.kernel32.Sleep, 2, ctypes.cdll.ucrtbase["raise"]
        else:
            nap, pause, interrupt = ctypes.CDLL(None).usleep, 2000, ctypes.CDLL(None)["raise"]
        nap.argtypes = interrupt.argtypes = [ctypes.c_int]
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @tl.kernel(inplace="count")
        def tick(count, when):
            count[0] += 1
            nap(pause)
            if count[0] == when:
                interrupt(2)

        def ticks(count, when):
            for _ in range(400):
                tick(count, when)

        run, count = tl.jit(ticks), np.zeros(1, int)
        try:
            run(count, 5)
        except KeyboardInterrupt:
            print(count[0] < 400)
        count[0] = 0
        run(count, -1)
        print(count[0])
    """
    assert run_python(script).split() == ["True", "400"]


def test_calls_leak_no_references():
    def update(x, y):
        x += 1
        return {"x": x, "sum": (y * 2,)}

    executable, x, y = tl.jit(update), X.copy(), X.copy()
    flat = tl.jit(lambda x: (x + 1, -x))
    out = flat(x)
    executable(x, y)
    watched = x, y, out, out[0], x.dtype
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        executable(x, y)
        flat(x, out=out)
        flat(x)
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == before
    result = weakref.ref(executable(x, y)["sum"][0])
    assert result() is None


def test_out_mirrors_the_result_and_is_returned():
    executable = tl.jit(lambda x: {"a": x + 1, "b": [x.sum(), None]})
    out = {"b": [f32(0), None], "a": np.empty_like(X)}
    assert executable(X, out=out) is out
    assert_same((out["a"], out["b"][0]), (X + 1, X.sum()))


def test_out_may_be_strided_or_overlap_an_input():
    reverse, canvas = tl.jit(lambda x: x[::-1] * 2), np.zeros((6, 8), np.float32)
    reverse(X, out=canvas.T[::2])
    assert_same((canvas.T[::2], canvas.T[1::2]), (X[::-1] * 2, np.zeros_like(X)))
    line = np.arange(10.0)
    reverse(line[:8], out=line[2:])
    assert line.tolist() == [0, 1, 14, 12, 10, 8, 6, 4, 2, 0]


def test_interleaved_outputs_do_not_overlap():
    both = np.empty(12, np.float32)
    tl.jit(lambda x: (x, -x))(X[0], out=(both[::2], both[1::2]))
    assert_same(both, np.stack([X[0], -X[0]], 1).ravel())


def read_only(array):
    array.flags.writeable = False
    return array


SPARE = np.zeros((5, 6), np.float32)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (SPARE[:4], r"expected \(float32\[4,6\], float32\[4,6\]\), got float32\[4,6\]"),
        ((SPARE[:4],), "got a tuple of length 1"),
        ((SPARE[:4], X[:3].copy()), r"output\[1\].*expected float32\[4,6\], got float32\[3,6\]"),
        ((SPARE[:4], np.zeros((4, 6))), r"got float64\[4,6\]"),
        ((SPARE[:4], X.tolist()), "got a list"),
        ((SPARE[:4], read_only(X.copy())), "read-only"),
        ((SPARE[:4], SPARE[1:]), "overlaps"),
        (
            (SPARE[:4], np.lib.stride_tricks.as_strided(X.copy(), (4, 6), (4, 4))),
            "overlap each other",
        ),
    ],
)
def test_a_bad_out_is_refused_before_anything_is_written(out, message):
    executable = tl.jit(lambda x: (x + 1, x - 1))
    for _ in range(2):
        with raises(message):
            executable(X, out=out)
        assert not SPARE.any()
        assert_same(executable(X), (X + 1, X - 1))


def accumulate(total, x):
    total += x
    return total


def test_an_updated_argument_is_returned_itself():
    executable, canvas = tl.jit(accumulate), np.zeros((6, 4), np.float32)
    for total in np.zeros_like(X), canvas.T:
        assert executable(total, X) is total
        assert executable(total, X, out=total) is total
        other = executable(total, X, out=np.empty_like(X))
        assert_same((total, other), (X * 3, X * 3))


def test_an_updated_argument_must_be_writable_and_apart():
    executable, x = tl.jit(accumulate, strict=True), X.copy()
    for total in read_only(X.copy()), X.astype(">f4"):
        with raises('input "total" is written: expected a writable array'):
            executable(total, X)
    with raises('input "total" is written, but overlaps input "x"'):
        executable(x[1:], x[:-1])
    with raises("overlaps output"):
        executable(x, X, out=x[::-1])
    assert_same(x, X)


def test_inputs_may_be_of_any_byte_order_or_subclass(tmp_path):
    mapped = np.memmap(tmp_path / "x.bin", np.float32, "w+", shape=X.shape)
    mapped[:] = X
    negate = tl.jit(lambda x: -x)
    for x in X.astype(">f4"), np.asfortranarray(X), mapped:
        assert_same(negate(x), -X)
    assert negate(X, out=mapped) is mapped
    assert_same(np.asarray(mapped), -X)


def test_a_null_address_is_valid_only_for_no_bytes():
    def at_null(count):
        array = np.zeros(count, np.float32)[:]
        ctypes.c_void_p.from_address(id(array) + object.__basicsize__).value = None
        return array

    negate = tl.jit(lambda x: -x)
    assert negate(at_null(0)).shape == (0,)
    with raises('input "x": expected memory, got a null address'):
        negate(at_null(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (X, X.T),
            r"add at test_executable.py:\d+: sizes 4 and 6 do not broadcast: input 0 is float32",
        ),
        ((X,), "missing a required argument: 'y'"),
        ((X, object()), "object has no native form"),
        ((X, np.array(["a"])), "ndarray has no native form"),
        ((X, np.ma.array(X)), "MaskedArray has no native form"),
        ((X, tl.like(X)), "got the descriptor"),
    ],
)
def test_bad_arguments_are_named_and_the_executable_goes_on(arguments, message):
    add = tl.jit(lambda x, y: x + y, strict=True)
    for _ in range(2):
        with raises(message):
            add(*arguments)
        assert_same(add(X, X), X + X)
        assert_same(add(X, 1), X + 1)


@pytest.fixture
def model():
    inputs = {"x": (np.float32, ["n", 6]), "out": (np.int64, [])}
    return tl.load(make_model([node("Neg", "x", "b"), node("Neg", "out", "a")], inputs, "b a"))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X}, r"expected inputs \['x', 'out'\], got \['x'\]"),
        ({"x": X, "out": 1, "y": X}, r"got \['x', 'out', 'y'\]"),
        (
            {"x": X.astype(float), "out": 1},
            r'input "x": expected float32\[n,6\], got float64\[4,6\]',
        ),
        ({"x": X[0], "out": 1}, r"got float32\[6\]"),
        ({"x": X, "out": 1.5}, r"expected int64\[\], got 1.5"),
        ({"x": [[1], [2, 3]], "out": 1}, 'input "x"'),
        ([X, 1], "expected a dict"),
    ],
)
def test_bad_feeds_are_named_and_the_model_goes_on(model, feeds, message):
    for _ in range(2):
        with raises(message):
            model.run(feeds)
        assert_same(model.run({"out": 3, "x": X.tolist()}), {"b": -X, "a": i64(-3)})


def test_run_takes_out_by_name(model):
    out = {"a": i64(0), "b": np.empty_like(X)}
    assert_same(model.run({"x": X, "out": 3}, out=out), {"b": -X, "a": i64(-3)})
    assert_same(out, {"a": i64(-3), "b": -X})
    with raises(r"expected a dict of \['b', 'a'\]"):
        model.run({"x": X, "out": 3}, out={"a": i64(0)})


def test_a_function_has_named_inputs_and_outputs_too():
    executable = tl.jit(lambda x, scale: {"y": x * scale, "parts": (x[0], x[1])})
    expected = {"y": X * 2, "parts[0]": X[0], "parts[1]": X[1]}
    assert_same(executable.run({"scale": 2.0, "x": X}), expected)
    out = {name: np.zeros_like(array) for name, array in expected.items()}
    executable.run({"scale": 2.0, "x": X}, out=out)
    assert_same(out, expected)
    assert [f"{port.name} {port}" for port in executable.inputs] == [
        "x float32[?,?]",
        "scale float64[]",
    ]
    assert [port.name for port in executable.outputs] == list(expected)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "float16", "float64", "complex128", "clongdouble"]
)
def test_copy_takes_every_dtype_and_layout(dtype):
    x = (floats(5, 4, 3) * 3).astype(dtype)
    for view in x, x.T, x[::-1, :, 1], x[:0], x[1, 1, 1, ...]:
        copied = tl.copy(view)
        assert_same(copied, view)
        assert not np.shares_memory(copied, x)


def test_a_large_copy_is_split_over_the_workers():
    copy, x = tl.jit(tl.copy, threads=3), floats(700, 500)
    for view in x, x.T:
        assert_same(copy(view), view)
    assert copy.explain(x).tasks[0].blocks > 3
    assert {"thunkline-1", "thunkline-2"} <= {thread.name for thread in threading.enumerate()}


def test_empty_copies_are_skipped():
    assert task_names(tl.copy, X[:0]) == []


def test_an_error_on_a_worker_reaches_the_caller():
    take, table, indices = tl.jit(lambda x, i: x[i], threads=2), floats(9, 64), np.zeros(9000, int)
    indices[-1] = 9
    for _ in range(20):
        with raises("index 9 is out of range"):
            take(table, indices)
    assert_same(take(table, indices - 1), table[indices - 1])


def test_explain_shows_tasks_fusions_and_the_arena_without_running():
    weights = tl.constant(floats(6, 100))

    def layer(x):
        return np.tanh(x @ weights).sum(1)

    report = tl.jit(layer).explain(tl.desc((10**9, 6), np.float32))
    assert report.arena_bytes == 400 * 10**9
    assert report.outputs == {"output": "float32[1000000000]"}
    assert "tasks: 2   fusions: 1   arena: 400,000,000,000 bytes" in str(report)
    assert "tanh + reduce_add" in str(report)


def test_elementwise_results_reuse_a_dying_buffer():
    report = tl.jit(lambda x: np.exp(-(x + 1) * 2).sum(1), optimize=False).explain(floats(2, 512))
    assert report.arena_bytes == 4096


def test_debug_poisons_what_a_kernel_leaves_unwritten():
    lazy = tl.kernel(lambda x, out: None, outputs=tl.like)
    assert np.isnan(tl.jit(lambda x: lazy(x) + lazy(x), debug=True)(X)).all()
    assert np.isnan(tl.jit(lazy, debug=True)(X, out=X.copy())).all()


def test_memory_that_cannot_be_had_is_an_error():
    for function in lambda n: tl.ops.ones(n), lambda n: tl.copy(tl.ops.ones(n)).sum():
        executable = tl.jit(function)
        with raises("allocate|cannot give"):
            executable(2**46)
        assert executable(3).sum() == 3
    limited = tl.jit(lambda x: tl.copy(x).sum(1), memory_limit=1000)
    assert limited(np.ones((1, 100))) == 100
    with raises("needs 1,600 bytes of working memory on cpu; memory_limit is 1,000"):
        limited(np.ones((1, 200)))


def test_trim_keeps_the_plans_and_close_ends_it(forbid_compiling):
    with tl.jit(lambda x: -x) as executable:
        executable(X)
        forbid_compiling()
        executable.trim()
        assert_same(executable(X), -X)
    with raises("closed"):
        executable(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, r"expected some of .*got \['thread'\]"),
        ({"threads": 0}, "threads=: expected an integer from 1"),
        ({"device": "gpu"}, "got 'gpu'"),
        ({"device": "cuda:99"}, "expected an ordinal below"),
        ({"static": ["z"]}, r"static= expected some of \['x'\]"),
    ],
)
def test_bad_options_are_named(options, message):
    with raises(message):
        tl.jit(lambda x: x, **options)
