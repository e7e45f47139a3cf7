"""After `install`, in a new process: with the real package beside it, and without."""

import onnx
import onnxruntime
import pytest

from support import assert_same, floats, run_python
from support.graphs import make_model, node, peer_session
from thunkline import ort

INSTALL = "import thunkline.ort; thunkline.ort.install()"
# No import or listing finds ONNX Runtime, as if it were not installed.
HIDE = """
    import importlib.machinery

    finder = importlib.machinery.PathFinder
    find, listed = finder.find_spec, finder.find_distributions
    finder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
    finder.find_distributions = lambda *rest: (x for x in listed(*rest) if x.name != "onnxruntime")
"""


@pytest.mark.parametrize(
    "before", ["", HIDE, "\n    import onnxruntime"], ids=["installed", "absent", "imported"]
)
def test_the_inner_modules_are_ours(before):
    script = f"""{before}
    {INSTALL}; thunkline.ort.install()
    import importlib.metadata, importlib.util
    import onnxruntime.capi.onnxruntime_pybind11_state as state
    from onnxruntime.capi import _pybind_state
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    import onnxruntime

    assert onnxruntime is thunkline.ort and InferenceSession is onnxruntime.InferenceSession
    assert _pybind_state.SessionOptions is state.SessionOptions is onnxruntime.SessionOptions
    assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
    try:
        InferenceSession(b"not a model")
    except _pybind_state.InvalidProtobuf as error:
        print(isinstance(error, thunkline.ThunklineError))
    print(hasattr(onnxruntime, "datasets"), hasattr(state, "quantize_matmul_4bits"))
    """
    has_tools = str(before != HIDE)
    assert run_python(script).split() == ["True", has_tools, has_tools]


def test_a_class_that_was_imported_earlier_still_catches():
    script = f"""
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        {INSTALL}
        try:
            thunkline.ort.InferenceSession("absent.onnx")
        except NoSuchFile:
            print("caught")
    """
    assert run_python(script) == "caught"


X = floats(4, 32)


@pytest.fixture
def model(tmp_path):
    """An optimiser folds its Transpose."""
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x t", "p"), node("Relu", "p", "y")]
    model = make_model(nodes, {"x": (X.dtype, X.shape)}, "y", {"w": floats(16, 32)}, opset=21)
    model.ir_version = 10
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_without_the_real_package_a_model_is_saved_as_it_is(model):
    script = f"""{HIDE}
    import thunkline.ort as ort
    ort.InferenceSession("m.onnx", ort.SessionOptions(optimized_model_filepath="saved.onnx"))
    """
    run_python(script, cwd=model.parent)
    assert onnx.load(model.with_name("saved.onnx")) == onnx.load(model)


TOOLS = """
    {prepare}
    import numpy as np, onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.fusion_options import FusionOptions

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{{"x": np.linspace(-n, 3, 128, dtype="f").reshape(4, 32)}} for n in (1, 2)])

        def get_next(self):
            return next(self.feeds, None)

    assert quantization.__name__ == "onnxruntime.quantization"
    quantization.quant_pre_process("../m.onnx", "folded.onnx")
    quantization.quantize_dynamic("folded.onnx", "dynamic.onnx")
    quantization.quantize_static("folded.onnx", "static.onnx", Samples())
    (quantizer := MatMulNBitsQuantizer(onnx.load("folded.onnx"), block_size=16)).process()
    onnx.save(quantizer.model.model, "4-bit.onnx")
"""


@pytest.mark.slow
def test_the_real_tools_write_the_same_models(model):
    folders = model.with_name("ours"), model.with_name("real")
    for folder, prepare in zip(folders, (INSTALL, ""), strict=True):
        folder.mkdir()
        run_python(TOOLS.format(prepare=prepare), cwd=folder)
    for name in "folded", "dynamic", "static", "4-bit":
        paths = [folder / f"{name}.onnx" for folder in folders]
        ours, real = ([step.op_type for step in onnx.load(path).graph.node] for path in paths)
        assert ours == real and "Transpose" not in ours
        assert_same(*(peer_session(path).run(None, {"x": X}) for path in paths), 1e-5)


def test_a_session_saves_the_optimised_model_that_the_real_one_does(tmp_path):
    x, w = floats(1, 16, 4, 4), floats(16, 16, 1, 1)
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "y")]
    source = make_model(nodes, {"x": (x.dtype, x.shape)}, "y", {"w": w}).SerializeToString()
    saved = []
    for engine in onnxruntime, ort:
        options = engine.SessionOptions()
        options.optimized_model_filepath = path = str(tmp_path / f"{engine.__name__}.onnx")
        expected = engine.InferenceSession(source, options).run(None, {"x": x})
        saved.append([(step.domain, step.op_type) for step in onnx.load(path).graph.node])
    assert saved[0] == saved[1] and ("", "Relu") not in saved[1]
    assert_same(ort.InferenceSession(path).run(None, {"x": x}), expected, 1e-5)
