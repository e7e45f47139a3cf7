"""Sessions of `thunkline.ort`, beside those of the real `onnxruntime`."""

import contextlib
import gc
import json
import pickle
import queue
import threading
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.transformers import profile_result_processor

import thunkline as tl
from support import assert_same, floats, i64, run_python
from support.graphs import make_graph, make_model, node
from thunkline import ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = floats(2, 3)
FEEDS, RESULTS = {"x": X, "k": i64([-4, 5])}, [np.maximum(-X, 0), i64([4, 5])]


@pytest.mark.parametrize("source", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_session_answers_as_the_real_one(path, source):
    def answers(module):
        session = module.InferenceSession(source(path), providers=[CPU])
        feeds, metadata = {"x": X.tolist(), "k": np.array([-4, 5])}, session.get_modelmeta()
        ports = session.get_inputs() + session.get_outputs()
        facts = (
            [(port.name, port.type, port.shape) for port in ports],
            [getattr(metadata, name) for name in ort.ModelMetadata.__annotations__],
            session.get_providers(),
        )
        return facts, [session.run(names, feeds) for names in (None, [], ["j"], ["j", "y"])]

    (facts, results), (real_facts, real_results) = answers(ort), answers(onnxruntime)
    assert facts == real_facts
    assert_same(results, real_results)


@pytest.mark.parametrize(
    "name",
    ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"],
)
def test_the_enums_have_the_real_numbers(name):
    ours, real = (getattr(module, name).__members__ for module in (ort, onnxruntime))
    assert {key: int(value) for key, value in real.items()}.items() <= ours.items()


def test_threads_and_the_optimisation_level_take_effect(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 3, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    executable = ort.InferenceSession(path, options).executable
    assert executable._threads == 3
    assert len(executable.explain(X, [1]).tasks) == 3


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("choice", "device"),
    [
        ({"providers": [CUDA]}, "cuda:0"),
        ({"providers": [(CUDA, {"device_id": 1}), CPU]}, "cuda:1"),
        ({"providers": [CUDA, CPU], "provider_options": [{"device_id": "1"}, {}]}, "cuda:1"),
        ({"providers": [CPU, CUDA]}, "cpu"),
    ],
)
def test_the_first_provider_places_the_model(path, choice, device):
    session = ort.InferenceSession(path, **choice)
    assert sorted(session.get_providers()) == sorted(ort.get_available_providers()) == [CPU, CUDA]
    assert device in session.executable.explain(X, [1]).arenas
    assert_same(session.run(["y"], {"x": X, "k": [1]}), [np.maximum(-X, 0)])


def test_a_provider_that_is_not_there_is_passed_over_with_a_warning(path):
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider is not available"):
        session = ort.InferenceSession(path, providers=["TensorrtExecutionProvider"])
    assert session.get_providers() == [CPU]


@pytest.mark.filterwarnings("ignore:.*provider '")
@pytest.mark.parametrize(
    "choice", [(CUDA, None), ([CPU], {"device_id": 0}), ([CPU], [{}, {}]), ([3], None)], ids=str
)
def test_malformed_providers_leave_a_new_session_on_the_cpu(engine, path, choice):
    with pytest.warns(match="runs on the CPU") if engine is ort else contextlib.nullcontext():
        session = engine.InferenceSession(path, None, *choice)
    assert session.get_providers() == [CPU]
    with pytest.raises((ValueError, RuntimeError)):
        session.set_providers(*choice)


def test_a_feed_of_none_is_left_out(engine, path):
    assert_same(engine.InferenceSession(path).run(None, FEEDS | {"mask": None}), RESULTS)


def test_options_and_descriptions_can_be_keys(engine, path):
    session, options = engine.InferenceSession(path), (engine.SessionOptions, engine.RunOptions)
    keys = *session.get_inputs(), session.get_modelmeta(), *(kind() for kind in 2 * options)
    assert len(set(keys)) == 7


def test_bad_calls_are_refused(path):
    with pytest.raises(tl.ThunklineError, match="expected a list of names"):
        ort.InferenceSession(path).set_providers(CPU)
    with pytest.raises(tl.ThunklineError, match="cannot be read"):
        ort.InferenceSession(path.with_name("absent.onnx"))
    with pytest.raises(tl.ThunklineError, match=r"outputs among \['y', 'j'\], got 'z'"):
        ort.InferenceSession(path).run(["z"], {"x": X, "k": [1]})


def test_asking_for_providers_starts_no_driver():
    script = """
        from thunkline import ort
        from thunkline.engine.cuda import driver
        print(ort.get_device(), len(ort.get_available_providers()), driver._driver.cache_info()[3])
    """
    assert run_python(script, NUMBA_ENABLE_CUDASIM=1) == "GPU 2 0"


def test_a_session_imports_nothing_that_its_run_does_not_need(path):
    script = f"""
        import sys, thunkline
        before = set(sys.modules)
        import thunkline.ort as ort
        print(*set(sys.modules) - before)
        ort.install()
        ort.InferenceSession({str(path)!r}).get_outputs()
        print(*sys.modules)
    """
    run_python(script, THUNKLINE_VERIFY="")
    imported, at_last = map(str.split, run_python(script, THUNKLINE_VERIFY="").splitlines())
    assert all(name.startswith("thunkline.ort") for name in imported)
    assert {"onnx", "numba", "concurrent.futures", "importlib.metadata"} & {*at_last} == set()


def test_the_attributes_that_packages_read(engine, path):
    session, copy = map(engine.InferenceSession, (path, path.read_bytes()))
    assert (session._model_path, session._model_bytes) == (str(path), None)
    assert (copy._model_path, copy._model_bytes) == (None, path.read_bytes())
    assert [port.name for port in session._inputs_meta + session._outputs_meta] == list("xkyj")
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})
    assert session._model_meta.version == 3
    assert isinstance(session._sess_options, engine.SessionOptions)


def test_outputs_come_in_the_order_asked_for(engine, path):
    y, j = RESULTS
    assert_same(engine.InferenceSession(path).run(("j", "y", "j"), FEEDS), [j, y, j])


def test_only_the_outputs_that_are_asked_for_are_computed():
    nodes = [node("Neg", "x", "y"), node("Gather", "x k", "g")]
    session = ort.InferenceSession(make_model(nodes, FEEDS, "y g").SerializeToString())
    assert_same(session.run(["y"], FEEDS), [-X])
    with pytest.raises(tl.ThunklineError, match="out of range"):
        session.run(["g"], FEEDS)


def with_default(ir_version=9):
    inputs = {"x": X, "w": (np.float32, [3])}
    model = make_model([node("Add", "x w", "y")], inputs, "y", {"w": X[0]}, opset=8)
    model.ir_version = ir_version
    return model.SerializeToString()


def test_an_initializer_that_is_an_input_can_be_overridden(engine):
    session = engine.InferenceSession(with_default())
    [port] = session.get_overridable_initializers()
    assert (port.name, port.type, port.shape) == ("w", "tensor(float)", [3])
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert_same(session.run(None, {"x": X, "w": X[1]}), [X + X[1]])
    assert_same(session.run(None, {"x": X}), [X + X[0]])
    binding, y = session.io_binding(), np.empty_like(X)
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("w", engine.OrtValue.ortvalue_from_numpy(X[1]))
    binding.bind_ortvalue_output("y", engine.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert_same(y, X + X[1])
    assert engine.InferenceSession(with_default(3)).get_overridable_initializers() == []


def test_options_give_initializers_and_data_files(engine, tmp_path):
    w, b = floats(3, 100), floats(100)
    nodes = [node("MatMul", "x w", "t"), node("Add", "t b", "y")]
    model, path = make_model(nodes, {"x": X}, "y", {"w": w, "b": b}), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data")
    added, given, files = (engine.SessionOptions() for _ in range(3))
    other_w, other_b = (engine.OrtValue.ortvalue_from_numpy(2 * array) for array in (w, b))
    added.add_initializer("b", other_b)
    given.add_external_initializers(["w"], [other_w])
    data = (tmp_path / "data").read_bytes()
    files.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)])
    for source, options, expected in (
        (path, added, X @ w + 2 * b),
        (path.read_bytes(), given, 2 * X @ w + b),
        (path.read_bytes(), files, X @ w + b),
    ):
        assert_same(engine.InferenceSession(source, options).run(None, {"x": X}), [expected])


def test_a_size_that_the_options_fix_is_shown(engine, path):
    options = engine.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    assert engine.InferenceSession(path, options).get_inputs()[0].shape == [2, 3]


def test_a_session_takes_the_real_options_and_keeps_them_as_they_were(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = ort.InferenceSession(path, options)
    options.intra_op_num_threads = 1
    assert session.executable._threads == session.get_session_options().intra_op_num_threads == 3


def described(engine, nodes, inputs, outputs):
    model = make_model(nodes, inputs, outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    session = engine.InferenceSession(model.SerializeToString())
    return [(port.type, port.shape) for port in session.get_outputs()]


def test_outputs_that_are_not_declared_are_inferred(engine):
    nodes = [
        node("Transpose", "x", "t"),
        node("Shape", "x", "s"),
        node("NonZero", "x", "z"),
        node("Cast", "u", "c", to=onnx.TensorProto.FLOAT16),
    ]
    inputs = {"x": (np.float32, ["n", 3]), "u": (np.int32, None)}
    assert described(engine, nodes, inputs, "t s z c") == [
        ("tensor(float)", [3, "n"]),
        ("tensor(int64)", [2]),
        ("tensor(int64)", [2, None]),
        ("tensor(float16)", []),
    ]


def test_outputs_of_operators_that_onnx_does_not_know_are_inferred(engine):
    nodes = [node("SkipLayerNormalization", "x x g", "y", domain="com.microsoft")]
    inputs = {"x": (np.float32, ["n", "m", 4]), "g": (np.float32, [4])}
    assert described(engine, nodes, inputs, "y") == [("tensor(float)", ["n", "m", 4])]


def test_a_shape_that_holds_only_for_some_inputs_is_not_claimed(engine):
    nodes = [node("SkipLayerNormalization", "x x g", "t", domain="com.microsoft")]
    inputs = {"x": (np.float32, ["n", "m", 4]), "g": (np.float32, [4])}
    nodes.append(node("Squeeze", "t", "y"))
    assert described(engine, nodes, inputs, "y") == [("tensor(float)", [])]


def test_a_warm_start_infers_nothing(empty_cache, tmp_path):
    onnx.save(make_model([node("Neg", "x", "y")], {"x": X}, "y"), tmp_path / "m.onnx")
    script = """
        import sys, thunkline.ort as ort
        print(ort.InferenceSession("m.onnx").get_outputs()[0].shape, "onnx" in sys.modules)
    """
    printed = [run_python(script, cwd=tmp_path, THUNKLINE_VERIFY="") for _ in range(2)]
    assert printed == ["['n', 'n'] True", "['n', 'n'] False"]


def test_run_async_calls_back_from_another_thread(engine, path):
    options, calls = engine.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = engine.InferenceSession(path, options)

    def outcome(feeds):
        session.run_async(None, feeds, lambda *x: calls.put((threading.get_ident(), *x)), "mine")
        thread, results, user_data, error = calls.get(timeout=60)
        assert (thread != threading.get_ident(), user_data) == (True, "mine")
        return results, error

    assert_same(outcome(FEEDS), (RESULTS, ""))
    results, error = outcome(FEEDS | {"x": X[0]})
    assert (results, "x" in error) == ([], True)
    with pytest.raises(ValueError, match="missing"):
        outcome({"x": X})


def profiled(engine, path):
    options = engine.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_name("profile"))
    return engine.InferenceSession(path, options)


def test_a_profile_has_each_run_and_its_nodes(engine, path):
    before, session = time.time_ns(), profiled(engine, path)
    assert before <= session.get_profiling_start_time_ns() <= time.time_ns()
    for _ in range(2):
        assert_same(session.run(None, FEEDS), RESULTS)
    file = session.end_profiling()
    assert [str(found) for found in path.parent.glob("profile_*.json")] == [file]
    events = profile_result_processor.load_profile_json(file)
    runs = [event for event in events if event["name"] == "model_run"]
    nodes = [event for event in events if event["cat"] == "Node"]
    assert (len(runs), len(nodes) >= 4) == (2, True)
    for event in nodes:
        assert any(0 <= event["ts"] - run["ts"] <= run["dur"] for run in runs)
    table = "\n".join(profile_result_processor.parse_node_results(events, kernel_time_only=True))
    assert all(event["name"].removesuffix("_kernel_time") in table for event in nodes)
    assert_same(session.run(None, FEEDS), RESULTS)
    assert session.end_profiling() == engine.InferenceSession(path).end_profiling() == ""


def test_a_profile_that_nobody_ends_is_written_when_its_session_goes(engine, path):
    profiled(engine, path).run(["y"], FEEDS)
    gc.collect()
    [file] = path.parent.glob("profile_*.json")
    assert "model_run" in [event["name"] for event in json.loads(file.read_text())]


def test_a_session_pickles_under_its_public_names(path):
    session = profiled(ort, path)
    session.run(["j"], FEEDS)
    pickled = pickle.dumps(session)
    assert b"thunkline.ort." not in pickled
    assert_same(pickle.loads(pickled).run(None, FEEDS), RESULTS)


def test_what_the_first_release_pickled_opens(path):
    class Released:
        def __init__(self, kind, **state):
            self.__reduce_ex__ = lambda protocol: (object.__new__, (kind,), state)

    options = Released(ort.SessionOptions, intra_op_num_threads=1, _entries={"a": "b"})
    state = {"_source": path, "_providers": {CPU: {}}, "executable": tl.load(path)}
    stored = Released(ort.InferenceSession, _options=options, **state), Released(ort.RunOptions)
    session, run_options = pickle.loads(pickle.dumps(stored))
    run_options.add_run_config_entry("c", "d")
    assert_same(session.run(["j"], FEEDS, run_options), RESULTS[1:])
    assert session.get_session_options().get_session_config_entry("a") == "b"
    assert (session.get_providers(), session.get_inputs()[0].shape) == ([CPU], ["n", 3])


@pytest.mark.parametrize("engine", [onnxruntime, ort], ids=["theirs", "ours"])
def test_an_initializer_is_replaced_in_a_subgraph_and_as_a_constant(engine):
    x, zeros = floats(40, 30), np.zeros((40, 30), np.float32)
    branch = make_graph([node("Sum", "x c w", "b")], {}, "b", {"w": x})
    nodes = [
        node("Constant", "", "c", value=onnx.numpy_helper.from_array(x)),
        node("If", "flag", "y", then_branch=branch, else_branch=branch),
    ]
    source = make_model(
        nodes, feeds := {"flag": np.array(True), "x": zeros}, "y"
    ).SerializeToString()
    options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(zeros)
    options.add_initializer("w", value), options.add_initializer("c", value)
    assert_same(engine.InferenceSession(source, options).run(None, feeds), [zeros])
    options.add_external_initializers(["misspelt"], [value])
    with pytest.raises(engine.capi.onnxruntime_pybind11_state.Fail, match="misspelt"):
        engine.InferenceSession(source, options)
