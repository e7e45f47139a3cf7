"""Models in blocks of either size, on any CPU. The size is known, or they are refused."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, floats, i64
from support.graphs import make_model, node, peer_session
from support.optimizing import native_block_size
from thunkline import ort, pickles
from thunkline.engine.cli.command import main
from thunkline.errors import InputError, ModelError

BLOCKED = "com.microsoft.nchwc"
REMEDY = "ORT_ENABLE_EXTENDED.*block_size=.*--block-size.*THUNKLINE_BLOCK_SIZE"
EITHER = pytest.mark.parametrize("block", [8, 16])


def layer(block, channels=32, filters=32, declares=True):
    """A convolution as ONNX Runtime saves it in blocks, an image, and NumPy's result."""
    weights, x = floats(filters, channels), floats(1, channels, 2, 3)
    padded = np.pad(weights, [(0, -size % block) for size in weights.shape])
    split = padded.reshape(-1, block, padded.shape[1] // block, block)
    stored = split.transpose(0, 2, 3, 1).reshape(*padded.shape, 1, 1)
    nodes = [
        node("ReorderInput", "x", "a", domain=BLOCKED),
        node("Conv", "a w", "b", domain=BLOCKED),
        node("Relu", "b", "c"),
        node("ReorderOutput", "c", "y", domain=BLOCKED, channels=filters),
        node("Neg", "x", "plain"),
    ]
    model = make_model(nodes, {"x": (x.dtype, x.shape) if declares else x}, "y", {"w": stored})
    model.opset_import.add(domain=BLOCKED, version=1)
    return model, x, np.maximum(np.einsum("fc,nchw->nfhw", weights, x), 0)


def test_these_layers_are_as_onnx_runtime_reads_them():
    model, x, expected = layer(native_block_size(), 20, 20)
    assert_same(peer_session(model).run(None, {"x": x}), [expected], 1e-5)


@EITHER
@pytest.mark.parametrize(("channels", "filters"), [(20, 32), (32, 20), (8, 16), (16, 1)])
def test_channels_that_were_rounded_up_prove_the_size(block, channels, filters, monkeypatch):
    model, x, expected = layer(block, channels, filters)
    monkeypatch.setenv("THUNKLINE_BLOCK_SIZE", str(other := 24 - block))
    assert_same(tl.load(model)(x), expected, 1e-5)
    with pytest.raises(InputError, match=f"has blocks of {block}, got {other}"):
        tl.load(model, block_size=other)


@EITHER
def test_an_image_with_its_five_axes_proves_the_size(block):
    model, x, expected = layer(block)
    model.graph.node.append(node("Reshape", "c five", "split"))
    five = i64([1, 32 // block, 2, 3, block])
    model.graph.initializer.append(onnx.numpy_helper.from_array(five, "five"))
    assert_same(tl.load(model)(x), expected, 1e-5)


@pytest.mark.parametrize("sizes", [(8, 32, 32), (16, 32, 32), (16, 12, 28), (16, 20, 32, False)])
def test_an_unknown_size_is_refused(sizes):
    for _ in "cold", "warm":
        with pytest.raises(ModelError, match=REMEDY):
            tl.load(model := layer(*sizes)[0].SerializeToString())
    with pytest.warns(ort.DelegationWarning, match=REMEDY):
        ort.InferenceSession(model)


def test_a_cut_without_blocks_needs_no_size():
    model, x, _ = layer(8)
    assert_same(tl.load(model, outputs=["plain"])(x), -x)


def test_the_cache_keeps_the_sizes_apart():
    model, x, expected = layer(16)
    assert not np.allclose(tl.load(model, block_size=8)(x), expected, atol=1)
    assert_same(tl.load(model, block_size=16)(x), expected, 1e-5)


@EITHER
def test_the_size_travels_in_a_pickle(block):
    model, x, expected = layer(block)
    sent = pickle.dumps(tl.load(model, block_size=block))
    assert_same(pickle.loads(sent)(x), expected, 1e-5)


@EITHER
def test_a_session_takes_the_size_and_keeps_it_for_some_outputs(block):
    model, x, expected = layer(block)
    model.graph.output.add(name="plain")
    (settings := ort.SessionOptions()).add_session_config_entry("thunkline.block_size", str(block))
    session = ort.InferenceSession(model.SerializeToString(), settings)
    for each in session, pickle.loads(pickle.dumps(session)):
        assert_same(each.run(["y"], {"x": x}), [expected], 1e-5)


def test_blocks_of_another_cpu_are_not_optimised_again(tmp_path):
    model, *_ = layer(24 - native_block_size(), 20, 20)
    settings = ort.SessionOptions(optimized_model_filepath=str(tmp_path / "again.onnx"))
    with pytest.raises(ModelError, match="cannot be saved: it has blocks of"):
        ort.InferenceSession(model.SerializeToString(), settings)


@EITHER
def test_the_command_takes_the_size(block, tmp_path, monkeypatch):
    model, x, expected = layer(block)
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx"), np.save("x.npy", x)
    assert main(["run", "m.onnx"]) == 1
    assert main(f"run m.onnx -i x.npy -o y.npz --block-size {block}".split()) == 0
    assert_same(np.load("y.npz")["y"], expected, 1e-5)


def test_sizes_that_no_cpu_has():
    for size in 4, 8.5, True, "wide":
        with pytest.raises(InputError, match="expected 8 or 16"):
            tl.load(layer(8)[0], block_size=size)
    with pytest.raises(ModelError, match="do not fit blocks of 8 or 16"):
        tl.load(layer(4, 20, 20)[0])


def test_an_image_that_does_not_fit_the_size_is_an_error():
    nodes = [node("ReorderOutput", "x", "y", domain=BLOCKED, channels=20)]
    model = make_model(nodes, {"x": (x := floats(1, 20, 2, 2))}, "y")
    with pytest.raises(InputError, match="another block size"):
        tl.load(model, block_size=8)(x)


def test_a_stored_pickle_without_a_size_opens_and_runs_once_that_is_known(monkeypatch):
    """The file has pickles of `layer(16, 20, 20)` and `layer(16)`, from before `block_size=`."""
    monkeypatch.setattr(pickles, "PYTHON", "3.11")  # They hold no bytecode.
    stored = Path(__file__).parents[3] / "pickles/format2_blocks.pickle"
    proven, unknown = pickle.loads(stored.read_bytes())
    _, x, expected = layer(16, 20, 20)
    assert_same(pickle.loads(proven)(x), expected, 1e-5)
    _, x, expected = layer(16)
    opened = pickle.loads(unknown)
    with pytest.raises(ModelError, match=REMEDY):
        opened(x)
    again = pickle.dumps(opened)
    monkeypatch.setenv("THUNKLINE_BLOCK_SIZE", "16")
    for each in unknown, again:
        assert_same(pickle.loads(each)(x), expected, 1e-5)
