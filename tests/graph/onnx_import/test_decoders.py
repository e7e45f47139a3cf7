"""Decoders whose key-value cache grows on each call, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, decoding_attention, f32, floats, i64, softmax, task_names
from support.graphs import Fixed, assert_like_peer, make_model, node, one_node, run_node

HEADS, SHARED, DEPTH, WORDS, POSITIONS = 4, 2, 8, 50, 200
WIDTH = HEADS * DEPTH
ANGLES = np.arange(POSITIONS)[:, None] * 100.0 ** -np.linspace(0, 1, DEPTH // 2)
WEIGHTS = {
    "embedding": floats(WORDS, WIDTH),
    "gain": floats(WIDTH),
    **{name: floats(WIDTH, SHARED * DEPTH, seed=ord(name[1])) / 5 for name in ("wk", "wv")},
    "wq": floats(WIDTH, WIDTH) / 5,
    "head": floats(WIDTH, WORDS) / 5,
    "cos": f32(np.cos(ANGLES)),
    "sin": f32(np.sin(ANGLES)),
    **{str(number): i64(number) for number in range(4)},
    **{f"[{number}]": i64([number]) for number in (-1, 0, 1, 2, HEADS, DEPTH)},
    "split": i64([0, 0, -1, DEPTH]),
    "join": i64([0, 0, -1]),
    "hidden": f32(np.finfo(np.float32).min),
    "shown": f32(0),
}
BEFORE = [
    node("Gather", "embedding ids", "tokens"),
    node("RMSNormalization", "tokens gain", "x"),
    *(node("MatMul", f"x w{name}", f"{name}0") for name in "qkv"),
    *(node("Reshape", f"{name}0 split", f"{name}1") for name in "qkv"),
    *(node("Transpose", f"{name}1", f"{name}2", perm=[0, 2, 1, 3]) for name in "qkv"),
    node("CumSum", "mask 1", "counts"),
    node("Shape", "past_k", "past", start=2, end=3),
    node("Shape", "mask", "total", start=1),
    node("Slice", "counts past total [1]", "places"),
    *(node("RotaryEmbedding", f"{name}2 cos sin places", name) for name in "qk"),
    node("Cast", "mask", "real", to=onnx.TensorProto.BOOL),
    node("Concat", "[1] [2]", "axes", axis=0),
    node("Unsqueeze", "real axes", "padding"),
]
AFTER = [
    node("Transpose", "mixed", "by_token", perm=[0, 2, 1, 3]),
    node("Reshape", "by_token join", "y"),
    node("MatMul", "y head", "logits"),
]
WITH_THE_OPERATOR = [
    node("Shape", "ids", "length", start=1),
    node("Concat", "length [1]", "rows", axis=0),
    node("Expand", "padding rows", "seen"),
    node("Attention", "q k v2 seen past_k past_v", "mixed keys values", is_causal=1),
]
#: As PyTorch's exporters write it.
SPELLED_OUT = [
    node("Concat", "past_k k", "keys", axis=2),
    node("Concat", "past_v v2", "values", axis=2),
    node("Shape", "keys", "sizes"),
    node("Gather", "sizes 2", "stop"),
    node("Squeeze", "past", "start"),
    node("Range", "0 stop 1", "columns"),
    node("Range", "start stop 1", "row"),
    node("Unsqueeze", "row [1]", "rows"),
    node("LessOrEqual", "columns rows", "earlier"),
    node("And", "earlier padding", "seen"),
    node("Where", "seen shown hidden", "bias"),
    node("Gather", "sizes [0]", "batch"),
    node("Concat", f"batch [2] [2] total [{DEPTH}]", "repeated", axis=0),
    node("Concat", f"batch [{HEADS}] total [{DEPTH}]", "merged", axis=0),
    *(node("Unsqueeze", f"{name} [2]", f"{name}1") for name in ("keys", "values")),
    *(node("Expand", f"{name}1 repeated", f"{name}2") for name in ("keys", "values")),
    *(node("Reshape", f"{name}2 merged", f"{name}3") for name in ("keys", "values")),
    node("Transpose", "keys3", "keys4", perm=[0, 1, 3, 2]),
    node("MatMul", "q keys4", "scores"),
    node("Add", "scores bias", "biased"),
    node("Softmax", "biased", "weights"),
    node("MatMul", "weights values3", "mixed"),
]


@pytest.mark.vector_width
@pytest.mark.parametrize("attention", [WITH_THE_OPERATOR, SPELLED_OUT], ids=["whole", "in parts"])
def test_a_growing_cache_compiles_once(attention, forbid_compiling):
    cache = np.float32, ["batch", SHARED, "past", DEPTH]
    inputs = {"ids": i64([[]]), "mask": i64([[]]), "past_k": cache, "past_v": cache}
    model = make_model(BEFORE + attention + AFTER, inputs, "logits keys values", WEIGHTS, opset=23)
    executable, generator = tl.load(model, debug=True), np.random.default_rng(0)
    for batch in 1, 3:
        keys = values = np.zeros((batch, SHARED, 0, DEPTH), np.float32)
        for length in 5, 1, 1, 1, 130, 1, 2:
            ids = generator.integers(WORDS, size=(batch, length))
            mask = np.ones((batch, keys.shape[2] + length), np.int64)
            mask[1:, 2] = 0
            feeds = {"ids": ids, "mask": mask, "past_k": keys, "past_v": values}
            assert_like_peer(model, feeds, executable, tolerance=1e-4)
            forbid_compiling()
            _, keys, values = executable(**feeds)
    assert decoding_attention(DEPTH) in task_names(executable, *feeds.values())


def test_a_query_that_sees_no_key_gives_zeros(options):
    q, k, v = floats(1, 2, 3, 8), *floats(2, 1, 2, 300, 8)
    seen = np.arange(300) >= i64([[0], [200], [300]])
    model, feeds = one_node("Attention", q, k, v, seen, scale=0.5, opset=24)
    weights = softmax(np.where(seen[:2], q[:, :, :2] @ k.swapaxes(2, 3) / 2, -np.inf))
    expected = np.concatenate([weights @ v, np.zeros((1, 2, 1, 8), np.float32)], axis=2)
    assert_same(tl.load(model, **options)(**feeds), expected, 1e-5)


def test_a_write_beyond_a_fixed_cache_is_an_error():
    with pytest.raises(tl.ThunklineError, match="index 4 is out of range for an axis of size 4"):
        run_node("TensorScatter", floats(2, 4, 3), Fixed(floats(2, 2, 3)), i64([3, 0]), opset=24)
