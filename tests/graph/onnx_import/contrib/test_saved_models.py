"""Whole models that ONNX Runtime has optimised and saved, with their channels in blocks too."""

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import f32, floats, models, task_names
from support.graphs import assert_like_peer, make_model, node, peer_session
from support.optimizing import native_block_size, operators_in, saved_as_bert, saved_by_session
from thunkline import ort

BLOCKED = "com.microsoft.nchwc"
NATIVE = native_block_size()


def in_blocks(model, folder, *expected):
    path = saved_by_session(model, folder / "model.onnx")
    if f"{BLOCKED}::Conv" not in operators_in(path):
        pytest.skip("ONNX Runtime has no blocked kernels for this CPU")
    assert operators_in(path) >= {f"{BLOCKED}::{name}" for name in expected}
    return path


def network(channels):
    """A stem, a residual block with a gate, and a head that resizes."""
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", "x stem shift", "a", **same),
        node("Relu", "a", "b"),
        node("Conv", "b depthwise", "c", group=channels, **same),
        node("Sigmoid", "c", "d"),
        node("Conv", "d pointwise shift", "e"),
        node("Add", "e b", "f"),
        node("GlobalAveragePool", "f", "g"),
        node("Conv", "g pointwise", "h"),
        node("Mul", "f h", "i"),
        node("BatchNormalization", "i shift shift shift spread", "normal"),
        node("Conv", "normal widening", "j"),
        node("MaxPool", "j", "k", kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", "j", "l", kernel_shape=[3, 3], strides=[2, 2], **same),
        node("Concat", "k l", "m", axis=1),
        node("Conv", "m grouped", "n", group=2),
        node("Resize", "n _ twice", "o", mode="linear"),
        node(
            "Resize",
            "o _ twice",
            "p",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        node("Transpose", "p", "y", perm=[0, 2, 3, 1]),
    ]
    shapes = {
        "stem": (channels, 3, 3, 3),
        "shift": (channels,),
        "depthwise": (channels, 1, 3, 3),
        "pointwise": (channels, channels, 1, 1),
        "widening": (32, channels, 1, 1),
        "grouped": (32, 32, 1, 1),
    }
    constants = {name: floats(*shape) / 4 for name, shape in shapes.items()}
    constants["spread"] = 1 + constants["shift"] ** 2
    inputs = {"x": (np.float32, ["n", 3, "h", "w"])}
    return make_model(nodes, inputs, "y", constants | {"twice": f32([1, 1, 2, 2])}, opset=13)


@pytest.mark.parametrize("channels", [32, 20])
def test_blocked_layers_take_no_more_tasks_than_the_plain_ones(tmp_path, channels):
    plain, x = network(channels), floats(2, 3, 6, 8)
    path = in_blocks(plain, tmp_path, "MaxPool", "AveragePool", "Upsample", "ReorderOutput")
    assert_like_peer(plain, {"x": x}, tl.load(path, block_size=NATIVE, debug=True), tolerance=1e-4)
    assert len(task_names(tl.load(path, block_size=NATIVE), x)) <= len(
        task_names(tl.load(plain), x)
    )


def test_any_operator_sees_blocked_elements_in_the_peers_order(tmp_path):
    """Also those that only fill up a block, and an image that no blocked operator has made."""
    model = onnx.load(in_blocks(network(20), tmp_path))
    first, second = [n for n in model.graph.node if n.domain == BLOCKED and n.op_type == "Conv"][:2]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(3), "three"))
    position = list(model.graph.node).index(second)
    second.input[0] = "sums"
    model.graph.node.insert(position, node("CumSum", f"{first.output[0]} three", "sums"))
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(second.output[0]))
    executable = tl.load(model, block_size=NATIVE, debug=True)
    assert_like_peer(model, {"x": floats(2, 3, 6, 8) / 4}, executable, tolerance=1e-3)


@pytest.mark.parametrize("channels", [32, 20])
def test_a_model_that_tl_ort_saves_states_its_block_size(tmp_path, channels):
    in_blocks(plain := network(channels), tmp_path)
    settings = ort.SessionOptions(optimized_model_filepath=str(path := tmp_path / "saved.onnx"))
    ort.InferenceSession(plain.SerializeToString(), settings)
    stated = ort.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert stated == {"thunkline.block_size": str(NATIVE)}
    assert_like_peer(path, {"x": floats(2, 3, 6, 8)}, tl.load(path, debug=True), tolerance=1e-4)


def test_a_portable_model_needs_no_block_size(tmp_path):
    path = saved_by_session(plain := network(32), tmp_path / "portable.onnx", "EXTENDED")
    assert_like_peer(plain, {"x": floats(2, 3, 6, 8)}, tl.load(path, debug=True), tolerance=1e-4)


def test_the_text_classifier_in_blocks_has_the_tasks_of_its_export(tmp_path):
    plain, x = models.ocr("classifier"), models.image(2, 3, 48, 192)
    blocked = tl.load(in_blocks(plain, tmp_path, "ReorderInput"))
    models.assert_agrees(blocked.run({"x": x}), peer_session(plain).run(None, {"x": x}))
    assert task_names(blocked, x) == task_names(tl.load(plain), x)


def test_minilm_after_the_transformer_optimiser_has_the_layers_of_its_export(tmp_path):
    path, feeds = saved_as_bert(models.minilm(), tmp_path / "model.onnx"), models.minilm_feeds(2, 9)
    assert "com.microsoft::Attention" in operators_in(path)
    fused, plain = tl.load(path), tl.load(models.minilm())
    models.assert_agrees(fused.run(feeds), peer_session(path).run(None, feeds))

    def layers(executable):
        names = task_names(executable, *feeds.values())
        return sorted(names[names.index("Attention") :])

    assert layers(fused) == layers(plain)
