"""Plans in the cache. Each call here is made twice: once compiled, and once from the cache."""

import contextlib
import os
import shutil

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, floats, run_python
from support.graphs import make_model, node
from thunkline.engine import compiler
from thunkline.engine.cli.command import main
from thunkline.engine.native import cache
from thunkline.errors import InputError

pytestmark = pytest.mark.usefixtures("empty_cache")

X, W = floats(3, 256), floats(256, 256, seed=1)
FACTOR = 2.0


@pytest.fixture
def compiled(monkeypatch):
    """Gets an item for each variant that is compiled. Verifying would pass by the cache."""
    monkeypatch.delenv("THUNKLINE_VERIFY")
    calls, original = [], compiler.compile_variant
    monkeypatch.setattr(compiler, "compile_variant", lambda *a: calls.append(0) or original(*a))
    return calls


@contextlib.contextmanager
def stored(compiled):
    before = len(compiled)
    yield
    assert len(compiled) == before > 0


def iterate(x):
    for _ in range(len(x)):
        x = x * 0.5 + np.cumsum(x, axis=1)[:, -1:] if x.sum() > 0 else -x
    return x


FUNCTIONS = {
    "packed weights": lambda x: np.tanh(x @ W),
    "views of one constant": lambda x: (x + (W * 2)[:3], x * W[::-1][:3], x - W.T[len(x)]),
    "NumPy's loops": lambda x: (np.linalg.inv(x @ x.T), np.hypot.accumulate(x), np.fft.rfft(x)),
    "NumPy's sorts": lambda x: (np.sort(x), np.argsort(x[0]), x.argmax(1)),
    "sizes from data": lambda x: {"positive": x[x > 0]},
    "loops and branches": iterate,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stored_plan_computes_the_same_at_any_size(compiled, name):
    function, other = FUNCTIONS[name], floats(3, 256, seed=2)
    tl.jit(function, strict=True)(X)
    with stored(compiled):
        assert_same(tl.jit(function, strict=True)(other), function(other), 1e-3)


def test_another_process_loads_plans_that_hold_addresses(compiled):
    script = """
        import sys
        import numpy as np, thunkline as tl
        w = np.arange(90000.0).reshape(300, 300) % 7
        f = lambda x: (np.sort(x @ w), np.linalg.det(x[:, :3]), np.hypot.accumulate(x))
        x = np.arange(900.0).reshape(3, 300) ** 2 % 11
        for ours, theirs in zip(tl.jit(f)(x), f(x), strict=True):
            np.testing.assert_allclose(ours, theirs)
        print("thunkline.engine.compiler" in sys.modules, "numba" in sys.modules)
    """
    assert [run_python(script), run_python(script)] == ["True True", "False False"]


def walk(x, positions):
    total = 0.0
    for i in range(len(positions)):
        total += x[0, positions[i]]
    return total


def must_be_small(x):
    if x.sum() > 1e3:
        raise OverflowError("{too} large")
    return x


FAILURES = {
    "a check": (lambda x, y: x + y, (X, X), (X, W), "sizes 3 and 256 .* float32\\[256,256\\]"),
    "a task": (np.take, (X, np.arange(2)), (X, np.array([0, 999])), "index 999 .* size 768"),
    "a whole loop": (walk, (X, np.arange(2)), (X, np.array([0, 999])), "999"),
    "a raise": (must_be_small, (X,), (X + 9,), "{too} large"),
    "LAPACK": (np.linalg.inv, (np.eye(20),), (np.ones((20, 20)),), "Singular"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_stored_plan_raises_the_same(compiled, name):
    function, good, bad, message = FAILURES[name]

    def error():
        (executable := tl.jit(lambda *args: function(*args)))(*good)
        with pytest.raises(Exception, match=message) as caught:
            executable(*bad)
        return caught.type, str(caught.value)

    first = error()
    with stored(compiled):
        assert error() == first


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_a_stored_plan_hands_a_call_to_python_as_a_new_one_does(compiled):
    def power(n):
        total = 1
        for _ in range(n):
            total *= 1000
        return total / 10

    for _ in range(2):
        executable = tl.jit(power)
        assert [executable(2), executable(9)] == [power(2), power(9)]
    assert len(compiled) == 1


def test_whatever_changes_the_graph_or_the_options_gets_another_plan(compiled, monkeypatch):
    weights = tl.constant(W)

    def function(x):
        return x @ weights * FACTOR

    def check(x=X, **options):
        before = len(compiled)
        assert_same(tl.jit(function, **options)(x), function(x), 1e-4)
        return len(compiled) - before

    assert [check(), check(), check(X[:2]), check(memory_limit=10**9, threads=5)] == [1, 0, 0, 0]
    assert [check(X[0]), check(X.astype("f8")), check(optimize=False)] == [1] * 3
    weights = tl.constant(np.where(W[-1, -1] == W, 100, W))
    assert check() == 1
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert check() == 1


def test_plans_of_one_graph_are_told_apart_by_their_guards(compiled):
    def double(x):
        return x * 2

    arrays = W, np.asfortranarray(W)
    for x in arrays:
        tl.jit(double)(x)
    assert len(compiled) == 2
    with stored(compiled):
        results = [tl.jit(double)(x) for x in arrays]
    assert_same(results, [W * 2] * 2)
    assert [result.flags.c_contiguous for result in results] == [True, False]


def test_a_plan_whose_steps_follow_the_threads_serves_only_as_many(compiled):
    def counts():
        return [len(compiled) for threads in (1, 4) if tl.jit(np.sort, threads=threads)(X[0]).any()]

    assert [counts(), counts()] == [[1, 2], [2, 2]]


def test_what_holds_the_users_own_code_is_not_stored(compiled):
    class OwnError(Exception):
        pass

    def raises(x):
        if x.sum() > 1e3:
            raise OwnError
        return x

    task = tl.host_task(lambda x: -x, outputs=tl.like)
    results = [(tl.jit(raises)(X), tl.jit(task)(X)) for _ in range(2)]
    assert len(compiled) == 4
    assert_same(*results)


def test_a_plan_with_random_operators_is_stored_and_starts_from_its_seed(compiled):
    noise = make_model([node("RandomUniformLike", "x", "y", seed=1.0)], {"x": X}, "y")
    draws = [[model(X), model(X)] for model in (tl.load(noise), tl.load(noise))]
    assert len(compiled) == 1
    assert_same(*draws)
    assert not np.array_equal(*draws[0])


def test_reports_work_after_a_stored_plan(compiled):
    function = FUNCTIONS["packed weights"]
    fresh = tl.jit(function)
    fresh(X)
    with stored(compiled):
        (again := tl.jit(function))(X)
        assert repr(again.memory(X)) == repr(fresh.memory(X))
    assert "MatMul" in again.profile(X).records[0].op
    assert again.explain(X).tasks == fresh.explain(X).tasks


def save(folder, weights, external):
    inputs = {"x": (np.float32, ["batch", 256])}
    model = make_model([node("MatMul", "x w", "y")], inputs, "y", {"w": weights})
    model.producer_name = "the tests"
    (folder / "w.bin").unlink(missing_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="w.bin")
    for path in folder.glob("[mw].*"):
        os.utime(path, (1e9, 1e9))
    return folder / "m.onnx"


@pytest.mark.parametrize("external", [False, True])
def test_a_changed_model_of_the_same_size_and_date_gets_its_own_plan(compiled, tmp_path, external):
    changed = W.copy()
    changed[100, 100] += 50
    for weights in W, changed, W:
        assert_same(tl.load(save(tmp_path, weights, external))(X), X @ weights, 1e-4)
    assert len(compiled) == 2


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.posix
def test_a_loaded_model_needs_neither_its_files_nor_the_cache(
    compiled, empty_cache, tmp_path, external
):
    tl.load(path := save(tmp_path, W, external))
    model = tl.load(path)
    for file in tmp_path.glob("[mw].*"):
        file.write_bytes(bytes(file.stat().st_size))
    shutil.rmtree(empty_cache)
    assert_same(model(X), X @ W, 1e-4)
    shutil.rmtree(empty_cache)
    assert_same(model(X[:1]), X[:1] @ W, 1e-4)


def test_any_entry_may_be_damaged_or_lost(compiled, tmp_path):
    script = f"""
        import numpy as np, thunkline as tl
        print(tl.load({str(save(tmp_path, W, False))!r})(np.ones((3, 256), "f4")).sum())
    """
    expected = run_python(script)
    # The model, its weight, the packed weight and the plan.
    paths = list(cache.entries())
    assert len(paths) >= 4
    for path in paths:
        entry = bytearray(path.read_bytes())
        entry[len(entry) // 2] ^= 0x40
        path.write_bytes(entry)
        assert run_python(script) == expected
        path.unlink()
        assert run_python(script) == expected


def test_after_the_command_a_session_parses_and_compiles_nothing(compiled, empty_cache, tmp_path):
    path = save(tmp_path, W, True)
    assert main(["compile", str(path)]) == 0
    entries = set(cache.entries())
    script = f"""
        import sys
        import numpy as np, thunkline.ort as ort
        session = ort.InferenceSession({str(path)!r})
        print(session.get_modelmeta().producer_name)
        print(session.run(None, {{"x": np.ones((7, 256), "f4")}})[0].sum())
        print(*sys.modules)
    """
    producer, total, modules = run_python(script).splitlines()
    assert (producer, float(total)) == ("the tests", pytest.approx(7 * W.sum(), abs=0.1))
    assert set(cache.entries()) == entries
    tops = {".".join(name.split(".")[:3]) for name in modules.split()}
    assert not tops & {"numba", "onnx", "google.protobuf", "numpy.ma"}
    inner = {name.removeprefix("thunkline.") for name in tops}
    of_graph = {name for name in inner if name.startswith("graph.")}
    assert of_graph == {"graph.random_streams", "graph.state_table", "graph.tracing"}
    assert not inner & {"engine.compiler", "engine.tasks", "engine.cuda", "engine.reports"}


@pytest.mark.linux
def test_nothing_is_written_to_the_temporary_folder(compiled, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    model = tl.load(save(tmp_path, W, False))
    model(X)
    maps = [line for line in open("/proc/self/maps") if str(cache.cache_folder()) in line]  # noqa: SIM115
    assert len(maps) == 2


def test_compile_takes_examples_or_declared_ranks_and_runs_nothing(compiled):
    def increment(x):
        x += 1

    x, executable = X.copy(), tl.jit(increment)
    executable.compile(x)
    executable.compile(tl.desc((5,), "f8"))
    assert_same(x, X)
    # No two equal sizes pass this model's check.
    nodes = [node("Concat", "a a", "c", axis=0), node("Add", "c b", "y")]
    inputs = {"a": (np.float32, ["n"]), "b": (np.float32, ["m"])}
    (model := tl.load(make_model(nodes, inputs, "y"))).compile()
    assert len(compiled) == 3
    executable(x), executable(np.ones(2))
    assert_same(model(X[0, :2], X[1, :4]), np.tile(X[0, :2], 2) + X[1, :4])
    assert len(compiled) == 3
    with pytest.raises(InputError, match="missing a required argument"):
        executable.compile()


def test_a_session_compiles_when_it_is_made_if_ranks_are_declared(compiled):
    model = make_model([node("Abs", "x", "y")], {"x": (np.float32, ["n"])}, "y")
    session = tl.ort.InferenceSession(model.SerializeToString())
    with stored(compiled):
        assert_same(session.run(None, {"x": X[0]}), [abs(X[0])])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    session = tl.ort.InferenceSession(model.SerializeToString())
    with pytest.raises(InputError, match='input "x" declares no rank'):
        session.executable.compile()
    assert_same(session.run(None, {"x": X}), [abs(X)])


@pytest.mark.linux
def test_what_compiling_a_large_model_needed_goes_back(compiled):
    script = """
        import re
        import numpy as np, thunkline as tl

        def resident(pattern):
            text = open("/proc/self/smaps").read()
            return sum(map(int, re.findall(pattern + r"\\n(?:.*\\n)*?Rss: *(\\d+)", text))) >> 10

        w, x = tl.constant(np.ones((4096, 4096), "f4")), np.ones((1, 4096), "f4")
        tl.jit(lambda x: x @ w[:, :8] + 1)(x)
        before = resident(r"rw-p .*")
        (executable := tl.jit(lambda x: x @ (w * 2) + 2)).compile(x)
        print(resident(r"rw-p .*") - before)
    """
    assert int(run_python(script)) < 16
