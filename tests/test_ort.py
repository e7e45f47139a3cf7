"""`thunkline.ort`, beside the real `onnxruntime`."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from PIL import Image, ImageDraw, ImageFont

import thunkline as tl
from support import assert_same, floats, models, run_python
from support.graphs import make_model, node
from thunkline import ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = floats(2, 3)


@pytest.fixture
def path(tmp_path):
    inputs = {"x": (np.float32, ["n", 3]), "k": (np.int64, [None])}
    nodes = [node("Neg", "x", "t"), node("Relu", "t", "y"), node("Abs", "k", "j")]
    model = make_model(nodes, inputs, "y j")
    for output, source in zip(model.graph.output, model.graph.input, strict=True):
        output.type.CopyFrom(source.type)
    model.producer_name, model.doc_string, model.model_version = "a test", "two outputs", 3
    helper.set_model_props(model, {"character": "a\nb"})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "m.onnx"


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


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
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


def test_bad_calls_are_refused(path):
    with pytest.raises(tl.ThunklineError, match="expected a list of names"):
        ort.InferenceSession(path, providers=CPU)
    with pytest.raises(tl.ThunklineError, match="cannot be read"):
        ort.InferenceSession(path.with_name("absent.onnx"))
    with pytest.raises(tl.ThunklineError, match=r"outputs among \['y', 'j'\], got 'z'"):
        ort.InferenceSession(path).run(["z"], {"x": X, "k": [1]})


READ_TEXT = """
    import json, sys
    sys.path.insert(0, {folder!r})
    {prepare}
    from rapidocr_onnxruntime import RapidOCR

    lines, _ = RapidOCR(det_limit_side_len=160)("text.png")
    print(json.dumps([sys.modules["onnxruntime"].__name__, [text for _, text, _ in lines]]))
"""


def test_rapidocr_reads_the_same_text(tmp_path):
    lines = ["One native call", "Version 3.14"]
    image, font = Image.new("RGB", (340, 160), "white"), ImageFont.load_default(36)
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((20, 25 + 60 * number), line, "black", font)
    image.save(tmp_path / "text.png")

    def read(prepare):
        script = READ_TEXT.format(folder=str(models.rapidocr()), prepare=prepare)
        return json.loads(run_python(script, cwd=tmp_path))

    _, expected = read("")
    assert read("import thunkline.ort; thunkline.ort.install()") == ["thunkline.ort", expected]
    assert "".join(expected).replace(" ", "") == "".join(lines).replace(" ", "")


def test_asking_for_providers_starts_no_driver():
    script = """
        from thunkline import ort
        from thunkline.engine.cuda import driver
        print(ort.get_device(), len(ort.get_available_providers()), driver._driver.cache_info()[3])
    """
    assert run_python(script, NUMBA_ENABLE_CUDASIM=1) == "GPU 2 0"
