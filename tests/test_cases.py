"""Faults that users have met in other runtimes. Each runs three times, on a poisoned arena.

Those that need device arrays or streams are in `cuda/test_calls.py`.
"""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64, run_python
from support.graphs import make_model, node

INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)
THRICE = range(3)


@pytest.fixture(params=["cpu", "cuda"])
def placed(request, options):
    return options | {"device": request.param}


def load(nodes, feeds, outputs, options, constants=None):
    return tl.load(make_model(nodes, feeds, outputs, constants), **options)


def gives(nodes, feeds, expected, options, constants=None):
    model = load(nodes, feeds, " ".join(expected), options, constants)
    for _ in THRICE:
        assert_same(model.run(feeds), expected)
    return model


@tl.kernel(outputs=tl.like)
def add_one(x, out):
    for i in range(x.size):
        out[i] = x[i] + 1


def test_a_returned_view_keeps_its_storage(placed):
    nodes = [
        node("Add", "x one", "t"),
        node("Reshape", "t shape", "view"),
        node("Mul", "t t", "square"),
        node("ReduceSum", "square", "total", keepdims=0),
    ]
    expected = {"view": f32([[2, 3], [4, 5]]), "total": f32(54)}
    gives(nodes, {"x": f32([1, 2, 3, 4])}, expected, placed, {"one": f32(1), "shape": i64([2, 2])})


def test_a_later_call_leaves_a_result_alone(placed):
    step = tl.jit(lambda x: x + 1, **placed)
    assert_same([step(f32([n])) for n in (1, 2, 3)], [f32([2]), f32([3]), f32([4])])


def test_an_input_or_constant_as_an_output_has_its_own_memory(placed):
    x = f32(5)
    model = load([], {"x": x}, "one x", placed, {"one": f32(1)})
    for _ in THRICE:
        results = model(x)
        assert_same(results, (f32(1), f32(5)))
        for result in results:
            result[...] = -1
    assert x == 5


def test_one_value_fills_several_outputs(placed):
    x = f32([1, 2])
    model = load([node("Neg", "x", "y"), node("Identity", "y", "z")], {"x": x}, "y z", placed)
    for _ in THRICE:
        out = np.zeros_like(x), np.zeros_like(x)
        assert model(x, out=out) is out
        assert_same(out, (f32([-1, -2]), f32([-1, -2])))
    assert not np.shares_memory(*model(x))


def test_no_hidden_run_touches_the_state(placed):
    step, state = tl.jit(lambda s: s + 1, **placed), f32([0])
    assert [step(state, out=state).item() for _ in THRICE] == [1, 2, 3]


@pytest.mark.parametrize("as_kernel", [False, True])
def test_out_over_an_input_reads_it_first(placed, as_kernel):
    def differences(x, out):
        out[0] = 0
        for i in range(1, x.size):
            out[i] = x[i] - x[i - 1]

    def built_in(x):
        return np.concatenate([f32([0]), x[1:] - x[:-1]])

    step = tl.jit(tl.kernel(differences, outputs=tl.like) if as_kernel else built_in, **placed)
    for _ in THRICE:
        x = f32([0, 1, 4, 9, 16])
        step(x, out=x)
        assert_same(x, f32([0, 1, 3, 5, 7]))


def test_an_empty_inner_axis_gives_zeros(placed):
    model = load([node("MatMul", "a b", "c")], {"a": floats(2, 1), "b": floats(1, 2)}, "c", placed)
    for depth in [1, 0] * 3:
        product = model(np.ones((2, depth), np.float32), np.ones((depth, 2), np.float32))
        assert_same(product, np.full((2, 2), depth, np.float32))


@pytest.mark.slow
def test_offsets_pass_two_to_the_31(placed):
    # Pages that are never touched cost nothing.
    table = np.frombuffer(mmap.mmap(-1, 32769 * 65536), np.uint8).reshape(32769, 65536)
    table[-1] = 7
    feeds, expected = {"table": table, "row": i64(32768)}, {"y": np.full(65536, 7, np.uint8)}
    gives([node("Gather", "table row", "y")], feeds, expected, placed)
    gives(
        [node("Gather", "table row", "y")], {"table": table}, expected, placed, {"row": i64(32768)}
    )


def test_strides_are_followed(placed):
    step, x = tl.jit(lambda x: x + 1, **placed), floats(5, 7)
    for view in [x.T, x[::-1, ::-2], np.broadcast_to(x[0], (3, 7))] * 3:
        assert_same(step(view), view + 1)


@pytest.mark.parametrize("function", [lambda x: x + 1, add_one], ids=["built in", "kernel"])
def test_inputs_may_be_read_only_or_misaligned(placed, function):
    step, x = tl.jit(function, **placed), floats(37)
    x.flags.writeable = False
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    for array in [x, x[1:], misaligned] * 3:
        assert_same(step(array), array + 1)


@pytest.mark.parametrize("length", [2, 33])
def test_nan_is_kept(placed, length):
    a = np.resize(f32([np.nan, 1]), length)
    b = np.resize(f32([1, np.nan]), length)
    nan = np.full(length, np.nan, np.float32)
    nodes = [
        node("Max", "a b", "most"),
        node("Min", "a b", "least"),
        node("Relu", "nan", "relu"),
        node("Clip", "nan low high", "clipped"),
        node("ReduceMax", "a", "peak", keepdims=0),
    ]
    expected = dict.fromkeys(["most", "least", "relu", "clipped"], nan) | {"peak": nan[0]}
    gives(nodes, {"a": a, "b": b, "nan": nan}, expected, placed, {"low": f32(0), "high": f32(1)})


@pytest.mark.parametrize("folded", [False, True])
def test_integer_division_follows_onnx(placed, folded):
    nodes = [
        node("Div", "a b", "div"),
        node("Mod", "a b", "mod"),
        node("Mod", "a b", "fmod", fmod=1),
    ]
    operands = {"a": i64([-5, 5]), "b": i64([2, -2])}
    expected = {"div": i64([-2, -2]), "mod": i64([1, -1]), "fmod": i64([-1, 1])}
    gives(nodes, {} if folded else operands, expected, placed, operands if folded else None)


def test_division_does_not_trap(placed):
    lowest = -(2**31)
    feeds = {"a": np.int32([1, lowest]), "b": np.int32([0, -1])}
    expected = {"div": np.int32([0, lowest]), "mod": np.int32([0, 0])}
    gives([node("Div", "a b", "div"), node("Mod", "a b", "mod")], feeds, expected, placed)


def test_negative_indices_count_from_the_end_and_bad_ones_are_errors(placed):
    feeds, expected = {"x": f32([[1, 2], [3, 4]]), "i": i64([[-1], [-2]])}, {"y": f32([[2], [3]])}
    model = gives([node("GatherElements", "x i", "y", axis=1)], feeds, expected, placed)
    with pytest.raises(tl.ThunklineError, match=r'GatherElements "y": index 2 .* size 2'):
        model(feeds["x"], i64([[2], [0]]))
    assert_same(model.run(feeds), expected)


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    ("end", "kept"), [(INT64_MAX, []), (INT64_MIN, [3, 2, 1, 0]), (0, [3, 2, 1])]
)
def test_slices_are_clamped(placed, end, kept, folded):
    ends = {"start": i64([-1]), "end": i64([end]), "axis": i64([0]), "step": i64([-1])}
    feeds = {"x": f32([0, 1, 2, 3])} | ({} if folded else ends)
    nodes = [node("Slice", "x start end axis step", "y")]
    gives(nodes, feeds, {"y": f32(kept)}, placed, ends if folded else None)


def test_the_faults_that_exported_models_have_met(placed):
    """A nearest pixel by a rounded scale, a large odd power, no axes to squeeze, an inverse DFT."""
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    nodes = [
        node("Resize", "ramp _ fifth", "resized", **floor),
        node("Pow", "base odd", "power"),
        node("Squeeze", "column none", "squeezed"),
        node("DFT", "spectrum", "signal", inverse=1),
    ]
    spectrum = floats(1, 8, 2)
    feeds = {"ramp": f32(range(30)), "base": f32([-1]), "column": f32([[[1], [2]]])}
    expected = {
        "resized": f32([0, 5, 10, 15, 20, 25]),
        "power": f32([-1]),
        "squeezed": f32([1, 2]),
        "signal": np.fft.ifft(spectrum.view(np.complex64), axis=1).view(np.float32),
    }
    constants = {"fifth": f32([0.2]), "odd": i64([16777217]), "none": i64([])}
    gives(nodes, feeds | {"spectrum": spectrum}, expected, placed, constants)


def test_external_data_loads_from_the_models_folder(placed, tmp_path, monkeypatch):
    x, weights = floats(2, 3), floats(3, 4)
    model = make_model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": weights})
    [tensor] = model.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, "w.bin", offset=3, length=weights.nbytes)
    tensor.ClearField("raw_data")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/w.bin").write_bytes(b"odd" + weights.tobytes())
    (tmp_path / "sub/m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(tmp_path)
    loaded = tl.load("sub/m.onnx", **placed)
    for _ in THRICE:
        assert_same(loaded(x), x @ weights)


def test_concurrent_calls_are_each_as_if_alone(options):
    weights = floats(64, 96)
    step = tl.jit(lambda x: np.tanh(x @ weights).sum(axis=1), threads=2, **options)

    def calls(rows):
        x = floats(rows, 64)
        results = [step(x) for _ in range(1000)]
        assert_same(results[0], np.tanh(x @ weights).sum(axis=1), 1e-4)
        return all(np.array_equal(result, results[0]) for result in results)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(calls, [1, 17, 130, 300]))


@pytest.mark.posix
def test_a_forked_child_runs_and_exits(options):
    script = f"""
        import os, sys, threading
        import numpy as np, thunkline as tl

        step = tl.jit(lambda x: x * 2 + 1, threads=2, **{options})
        x = np.arange(1 << 20, dtype=np.float32)
        right = lambda: all(np.array_equal(step(x), x * 2 + 1) for _ in range(3))
        print(right(), threading.active_count(), flush=True)
        if not (child := os.fork()):
            print(right(), threading.active_count(), flush=True)
            del step
            sys.exit()
        print(os.waitpid(child, 0)[1], right())
    """
    assert run_python(script).split() == ["True", "2", "True", "2", "0", "True"]


def test_editing_a_helper_in_another_file_changes_the_result(options, tmp_path):
    script = f"""
        import numpy as np, thunkline as tl, helpers

        @tl.kernel(outputs=tl.like)
        def outer(x, out):
            out[0] = helpers.inner(x[0])

        print(tl.jit(outer, **{options})(np.ones(1))[0])
    """
    for factor in 2, 3, 2:
        source = f"import numba\n@numba.njit\ndef inner(x):\n    return x * {factor}\n"
        (tmp_path / "helpers.py").write_text(source)
        assert float(run_python(script, cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1)) == factor


def test_kernels_of_one_name_keep_their_own_code(options):
    script = f"""
        import os, numba, numpy as np, thunkline as tl

        def make(body):
            names = {{"__name__": "same"}}
            exec(f"def helper(x): return {{body}}", names)
            names["helper"] = numba.njit(names["helper"])
            exec("def twin(x, out): out[0] = helper(x[0])", names)
            return tl.jit(tl.kernel(names["twin"], outputs=tl.like), **{options})

        if " " in os.environ["BODIES"]:
            tl.engine.native.loader._compile = None  # Both must come from the cache.
        print(*(make(body)(np.full(1, 5.0))[0] for body in os.environ["BODIES"].split()))
    """
    assert run_python(script, BODIES="x+1") == "6.0"
    assert run_python(script, BODIES="x*3") == "15.0"
    assert run_python(script, BODIES="x+1 x*3") == "6.0 15.0"
