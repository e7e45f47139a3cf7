"""Strings, sequences, maps and optionals, as a session's inputs and outputs."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from sklearn.linear_model import LogisticRegression

from support import assert_same, f32
from support.classical import converted, dataset
from support.graphs import node
from thunkline import ort

FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n"])
STRINGS = helper.make_tensor_type_proto(TensorProto.STRING, ["m"])
SEQUENCE, OPTIONAL = (
    helper.make_sequence_type_proto(FLOATS),
    helper.make_optional_type_proto(FLOATS),
)
MAP = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(1, []))
X = f32([1, -2])


def model_of(nodes, inputs, outputs):
    """Its outputs declare no types."""
    ports = [helper.make_value_info(*item) for item in inputs.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs.split()))
    versions = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph(nodes, "graph", ports, results)
    return helper.make_model(graph, opset_imports=versions, ir_version=9).SerializeToString()


def described(ports):
    return [(port.type, port.shape) for port in ports]


@pytest.mark.parametrize("labels", [np.array([3, 7]), np.array(["no", "yes"])], ids=["int", "str"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_classifier_gives_its_labels_and_a_dict_for_each_row(labels, is_declared):
    x, y = dataset(20)
    model = converted(LogisticRegression().fit(x, labels[y]), x, zipmap=True)
    for output in [] if is_declared else model.graph.output:
        output.ClearField("type")
    ours, real = (
        engine.InferenceSession(model.SerializeToString()) for engine in (ort, onnxruntime)
    )
    assert described(ours.get_outputs()) == described(real.get_outputs())
    assert ours.get_modelmeta().producer_name == "skl2onnx"
    for names in None, ["output_label"], ["output_probability"]:
        assert_same(ours.run(names, {"X": x}), real.run(names, {"X": x}), 1e-5)

    def kinds(engine, session):
        label, rows = session.run_with_ort_values(
            None, {"X": engine.OrtValue.ortvalue_from_numpy(x)}
        )
        return label.element_type(), label.data_type(), rows.data_type(), rows.is_tensor_sequence()

    assert kinds(ort, ours) == kinds(onnxruntime, real)


def test_each_kind_of_value_goes_in_and_comes_out(engine):
    nodes = [
        node("SequenceInsert", "q x", "r"),
        node("Identity", "s", "t"),
        node("DictVectorizer", "m", "v", domain="ai.onnx.ml", int64_vocabulary=[4, 5]),
    ]
    inputs = {"q": SEQUENCE, "x": FLOATS, "s": STRINGS, "m": MAP}
    session = engine.InferenceSession(model_of(nodes, inputs, "r t v"))
    sequence, strings = ("seq(tensor(float))", []), ("tensor(string)", ["m"])
    numbers, mapping = ("tensor(float)", ["n"]), ("map(int64,tensor(float))", [])
    assert described(session.get_inputs()) == [sequence, numbers, strings, mapping]
    assert described(session.get_outputs())[:2] == [sequence, strings]
    results = session.run(None, {"q": [X[:1]], "x": X, "s": ["a", "é"], "m": {5: 2.0}})
    assert_same(results, [[X[:1], X], np.array(["a", "é"], object), f32([[0, 2]])])


OPTIONALS = model_of(
    [node("OptionalHasElement", "o", "b"), node("Identity", "o", "p"), node("Neg", "x", "y")],
    {"o": OPTIONAL, "x": FLOATS},
    "b p y",
)


def test_an_optional_input_may_be_left_out(engine):
    session = engine.InferenceSession(OPTIONALS)
    ports = session.get_inputs()[0], session.get_outputs()[1]
    assert described(ports) == [("optional(tensor(float))", ["n"])] * 2
    for feeds in {"x": X}, {"x": X, "o": None}:
        assert_same(session.run(None, feeds), [False, None, -X])
    assert_same(session.run(None, {"x": X, "o": X}), [True, X, -X])
    values = session.run_with_ort_values(None, {"x": engine.OrtValue.ortvalue_from_numpy(X)})
    assert [value.has_value() for value in values] == [True, False, True]
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {"o": X})


SEQUENCES = model_of(
    [node("SequenceConstruct", "x x", "q"), node("Neg", "x", "y")], {"x": FLOATS}, "q y"
)


def test_a_sequence_is_bound_beside_a_tensor(engine, tmp_path):
    options = engine.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = engine.InferenceSession(SEQUENCES, options)
    binding, y = session.io_binding(), np.zeros_like(X)
    binding.bind_cpu_input("x", X)
    binding.bind_output("q")
    binding.bind_ortvalue_output("y", engine.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert_same([binding.copy_outputs_to_cpu(), y], [[[X, X], -X], -X])
    sequence = binding.get_outputs()[0]
    assert (sequence.is_tensor_sequence(), sequence.data_type()) == (True, "seq(tensor(float))")


@pytest.mark.simulator
def test_a_model_with_a_sequence_takes_a_value_on_a_gpu():
    session = ort.InferenceSession(SEQUENCES, providers=["CUDAExecutionProvider"])
    x, binding = ort.OrtValue.ortvalue_from_numpy(X, "cuda"), session.io_binding()
    assert_same(session.run(None, {"x": x}), [[X, X], -X])
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("q"), binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[1].device_name() == "cuda"
    assert_same(binding.copy_outputs_to_cpu(), [[X, X], -X])
