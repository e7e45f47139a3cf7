"""Models that Thunkline refuses go to the real ONNX Runtime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import thunkline as tl
from support import assert_same, f32, run_python
from support.graphs import make_model, node
from thunkline import ort

X = f32([[2, 0], [1, 4]])


@pytest.fixture
def refused(tmp_path):
    model = make_model([node("Inverse", "x", "y", domain="com.microsoft")], {"x": X}, "y")
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    model.producer_name = "a test"
    onnx.save(model, tmp_path / "refused.onnx")
    return tmp_path / "refused.onnx"


def test_a_whole_session_works_after_one_warning(refused):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("n", 2)
    with pytest.warns(ort.DelegationWarning, match="com.microsoft::Inverse") as caught:
        session = ort.InferenceSession(refused, options)
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_inputs() == [ort.NodeArg("x", "tensor(float)", [2, 2])]
    assert session.get_modelmeta().producer_name == "a test"
    session.set_providers(session.get_providers())
    inverse, value = np.linalg.inv(X), ort.OrtValue.ortvalue_from_numpy(X)
    assert_same(session.run(None, {"x": X}), [inverse])
    assert_same(session.run_with_ort_values(["y"], {"x": value})[0].numpy(), inverse)
    binding, out = session.io_binding(), np.zeros_like(X)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(out))
    session.run_with_iobinding(binding), binding.synchronize_outputs()
    assert_same(out, inverse)
    with pytest.warns(ort.DelegationWarning):
        assert_same(pickle.loads(pickle.dumps(session)).run(["y"], {"x": X}), [inverse])
    for kind in tl.ThunklineError, ort.capi.onnxruntime_pybind11_state.InvalidArgument:
        with pytest.raises(kind, match="Unexpected input data type"):
            session.run(None, {"x": X.astype(int)})
    with pytest.raises(ValueError, match="are missing"):
        session.run(None, {})


def test_onnx_runtimes_own_format_runs_after_install(path, tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "m.ort"), 3
    onnxruntime.InferenceSession(path, settings)
    script = """
        import warnings, numpy as np, thunkline.ort
        thunkline.ort.install()
        import onnxruntime
        for source in "m.ort", open("m.ort", "rb").read():
            with warnings.catch_warnings(record=True, action="always") as caught:
                session = onnxruntime.InferenceSession(source)
                feeds = {"x": np.ones((1, 3), "f"), "k": np.array([-7])}
                print(*session.run(["j"], feeds), len(caught), ".ort" in str(caught[0].message))
    """
    assert run_python(script, cwd=tmp_path).splitlines() == ["[7] 1 True"] * 2


def turkish(path, action):
    settings = {"locale": "tr_TR", "is_case_sensitive": 1, "case_change_action": action}
    model = make_model([node("StringNormalizer", "x", "y", **settings)], {"x": (object, None)}, "y")
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    onnx.save(model, path)
    return ort.InferenceSession(path)


def test_a_refusal_in_a_run_hands_over_the_model_that_was_loaded(tmp_path):
    feeds = {"x": np.array(["I"], object)}
    replaced, session = turkish(tmp_path / "m.onnx", "LOWER"), turkish(tmp_path / "m.onnx", "NONE")
    with pytest.warns(ort.DelegationWarning, match="locale"):
        assert session.run(None, feeds)[0].tolist() == ["I"]
    with pytest.raises(tl.errors.UnsupportedError, match="locale"):
        replaced.run(None, feeds)


def test_without_onnx_runtime_the_refusal_stands(refused, monkeypatch):
    monkeypatch.setattr("thunkline.ort.installation.real_extension", lambda: None)
    with pytest.raises(tl.errors.UnsupportedError, match="Inverse"):
        ort.InferenceSession(refused)
