"""Cuts of a model: other outputs than it declares, and initializers that a call overrides."""

import pickle

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, floats, run_python
from support.graphs import make_model, node, peer_session
from thunkline.errors import InputError, UnsupportedError

X, WEIGHTS, BIAS = floats(3, 300), floats(300, 400), floats(400)


def layer(last="Tanh", ir_version=9):
    nodes = [
        node("MatMul", "x w", "product"),
        node("Add", "product bias", "sum"),
        node(last, "sum", "y"),
    ]
    inputs = {"x": X, "w": WEIGHTS, "bias": (np.float32, [400])}
    model = make_model(nodes, inputs, "y", {"w": WEIGHTS, "bias": BIAS})
    model.ir_version = ir_version
    return model


def test_any_tensor_can_be_an_output():
    model = tl.load(layer(), outputs=["sum", "x", "bias"])
    assert [port.name for port in model.outputs] == ["sum", "x", "bias"]
    for executable in model, pickle.loads(pickle.dumps(model)):
        assert_same(
            executable.run({"x": X}), {"sum": X @ WEIGHTS + BIAS, "x": X, "bias": BIAS}, 1e-4
        )
    assert_same(tl.load(layer())(X), np.tanh(X @ WEIGHTS + BIAS), 1e-4)


def test_what_the_outputs_do_not_need_may_lack_a_kernel():
    with pytest.raises(UnsupportedError, match="Unheard"):
        tl.load(layer("Unheard"))
    assert_same(tl.load(layer("Unheard"), outputs=["product"])(X), X @ WEIGHTS, 1e-4)


def test_what_a_branch_reads_is_needed():
    branch = onnx.helper.make_graph([node("Neg", "twice", "z")], "branch", [], [])
    branch.output.append(onnx.helper.make_empty_tensor_value_info("z"))
    nodes = [
        node("Add", "x x", "twice"),
        node("If", "flag", "chosen", then_branch=branch, else_branch=branch),
        node("Abs", "chosen", "y"),
    ]
    model = make_model(nodes, {"x": X, "flag": np.array(True)}, "y")
    assert_same(tl.load(model, outputs=["chosen"])(X, True), -2 * X)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["prodcut"], r"no tensor named 'prodcut'; the nearest are \['product'\]"),
        ("y", "expected a list"),
        ([], "expected a list"),
        (["y", "y"], "different names"),
    ],
)
def test_bad_outputs(outputs, message):
    with pytest.raises(InputError, match=message):
        tl.load(layer(), outputs=outputs)


def test_a_call_overrides_initializers_by_name():
    peer = peer_session(layer())
    for model in tl.load(layer()), tl.load(layer()), pickle.loads(pickle.dumps(tl.load(layer()))):
        assert [port.name for port in model.inputs] == ["x"]
        assert [f"{port.name}: {port}" for port in model.initializers][1] == "bias: float32[400]"
        for given in {}, {"bias": -BIAS}, {"bias": BIAS / 2, "w": WEIGHTS / 9}, {}:
            [expected] = peer.run(None, {"x": X} | given)
            assert_same(model.run({"x": X} | given), {"y": expected}, 1e-4)
            assert_same(model(X, **given), expected, 1e-4)
    assert_same(tl.jit(lambda x, b: model(x, bias=b))(X, 0 * BIAS), np.tanh(X @ WEIGHTS), 1e-4)
    with pytest.raises(InputError, match=r'input "bias": expected float32\[400\]'):
        model(X, bias=BIAS[:5])


def test_other_calls_keep_their_packed_weights():
    model = tl.load(layer())
    model(X, w=WEIGHTS)
    tasks = [model.explain(floats(500, 300), **given).tasks for given in ({"w": WEIGHTS}, {})]
    assert [any(task.name == "Pack" for task in each) for each in tasks] == [True, False]


def test_a_model_with_strings_is_drawn_after_any_pass():
    words = np.array(["a", "b"], object)
    model = tl.load(make_model([node("Identity", "x", "y")], {"x": words}, "y"), outputs=["x"])
    assert model.dot(words, after="import").startswith("digraph")


def test_check_is_for_functions_and_stateful_for_models():
    with pytest.raises(UnsupportedError, match="thunkline bench --compare"):
        tl.load(layer()).check(X)
    with pytest.raises(UnsupportedError, match="is a function"):
        tl.jit(lambda x: x).stateful()


def test_closing_closes_the_overriding_calls_too():
    with tl.load(layer()) as model:
        model(X, bias=BIAS)
    with pytest.raises(tl.ThunklineError, match="closed"):
        model(X, bias=BIAS)


def test_an_old_format_lists_every_initializer_and_means_nothing_by_it():
    model = tl.load(layer(ir_version=3))
    assert (
        not model.initializers
        and not peer_session(layer(ir_version=3)).get_overridable_initializers()
    )
    with pytest.raises(InputError, match="expected inputs"):
        model(X, bias=BIAS)


def test_a_warm_start_of_a_cut_parses_nothing(tmp_path):
    onnx.save(layer(), tmp_path / "layer.onnx")
    script = """
        import sys, numpy as np, thunkline as tl
        model = tl.load("layer.onnx", outputs=["sum"])
        y = model(np.zeros((1, 300), "f"), bias=np.ones(400, "f"))
        print(y.sum(), "google.protobuf" in sys.modules)
    """
    printed = [run_python(script, cwd=tmp_path, THUNKLINE_VERIFY="").split() for _ in range(2)]
    assert printed[1] == [printed[0][0], "False"] == ["400.0", "False"]
