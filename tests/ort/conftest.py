import numpy as np
import onnxruntime
import pytest
from onnx import helper

from support.graphs import make_model, node
from thunkline import ort


@pytest.fixture(params=[ort, onnxruntime], ids=["ours", "real"])
def engine(request):
    """A test that takes it states what both do."""
    return request.param


@pytest.fixture
def path(tmp_path):
    """y = relu(-x), and j = abs(k)."""
    inputs = {"x": (np.float32, ["n", 3]), "k": (np.int64, [None])}
    nodes = [node("Neg", "x", "t"), node("Relu", "t", "y"), node("Abs", "k", "j")]
    model = make_model(nodes, inputs, "y j")
    for output, source in zip(model.graph.output, model.graph.input, strict=True):
        output.type.CopyFrom(source.type)
    model.producer_name, model.doc_string, model.model_version = "a test", "two outputs", 3
    helper.set_model_props(model, {"character": "a\nb"})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "m.onnx"
