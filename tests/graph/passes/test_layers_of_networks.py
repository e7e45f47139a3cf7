"""Tiled chains, sunk reshapes, norms over space, narrow groups and attention's masks."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, i64
from support.graphs import assert_like_peer, make_model, node
from thunkline.graph.passes import tiling


def names(executable, *inputs):
    return [task.name for task in executable.explain(*inputs).tasks]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "_LEAST_BYTES", 1)
    monkeypatch.setattr(tiling, "_BAND_BYTES", 6000)
    monkeypatch.setattr(tiling, "_BYTE_COST", 10**6)


def random_chain(seed):
    random, nodes, constants = np.random.default_rng(seed), [], {}
    rank, channels = int(random.integers(1, 3)), 4
    for n in range(4):
        x, y, side = f"x{n}", f"x{n + 1}", int(random.choice([1, 1, 2, 3, 5]))
        motion = {
            "kernel_shape": [side] * rank,
            "strides": random.integers(1, 3, rank).tolist(),
            "pads": random.integers(0, side, 2 * rank).tolist(),
        }
        kind = random.choice(["dense", "depthwise", "MaxPool", "gated", "residual"])
        if kind == "MaxPool":
            nodes.append(node(kind, x, y, **motion))
            continue
        groups, filters = (channels, channels) if kind == "depthwise" else (1, 6)
        if kind == "residual":
            motion, side, filters = {}, 1, channels
        else:  # A window may then lie wholly in the padding.
            motion["pads"][-rank] += int(random.integers(0, 4))
        constants[f"w{n}"] = floats(filters, channels // groups, *[side] * rank) / side
        nodes.append(node("Conv", f"{x} w{n}", f"c{n}", group=groups, **motion))
        nodes.append(node("Sigmoid", f"c{n}", f"s{n}"))
        ends = {"gated": ("Mul", f"c{n} s{n}"), "residual": ("Add", f"c{n} {x}")}
        nodes.append(node(*ends.get(kind, ("Relu", f"c{n}")), y))
        channels = filters
    return make_model(nodes, {"x0": (np.float32, ["n", 4, "h", 61][: 2 + rank])}, "x4", constants)


@pytest.mark.parametrize("seed", range(8))
def test_a_chain_in_tiles_gives_the_same_at_any_size(small_tiles, seed):
    model = random_chain(seed)
    rest = [61] * (len(model.graph.input[0].type.tensor_type.shape.dim) - 3)
    executable = tl.load(model, threads=1 + seed % 3, debug=True)
    assert any("in tiles" in name for name in names(executable, floats(2, 4, 200, *rest)))
    for batch, height in (2, 200), (1, 67), (3, 131):
        assert_like_peer(model, {"x0": floats(batch, 4, height, *rest)}, executable, 1e-4)
    assert executable(floats(0, 4, 90, *rest)).shape[0] == 0


def test_the_operand_of_a_product_and_a_hidden_layer_take_no_arrays():
    def network(x, first, second):
        return np.tanh(np.sqrt(abs(x)) @ first) @ second + 1

    operands, fast = (floats(20_000, 32), floats(32, 64), floats(64, 8)), tl.jit(network, threads=1)
    assert fast.explain(*operands).arena_bytes < operands[0].nbytes / 2
    assert_same(fast(*operands), network(*operands), 1e-4)
    for rows, depth in (5, 32), (300, 700), (0, 3):
        operands = floats(rows, depth), floats(depth, 9) / depth, floats(9, 40)
        assert_same(fast(*operands), network(*operands), 1e-4)


def test_small_layers_and_probed_ones_are_not_tiled(small_tiles, monkeypatch):
    model, x = random_chain(0), floats(1, 4, 50, 61)
    assert not any("in tiles" in name for name in names(tl.load(model, check_finite=True), x))
    monkeypatch.undo()
    assert not any("in tiles" in name for name in names(tl.load(model), x))


@pytest.mark.vector_width
@pytest.mark.parametrize(("group", "groups", "step"), [(2, 5, 1), (4, 9, 2), (8, 3, 1)])
def test_narrow_groups_keep_to_themselves(group, groups, step):
    x, weights = floats(2, group * groups, 9, 11), floats(group * groups, group, 3, 3)
    x[0, group, 4, 4] = np.nan
    layer = node("Conv", "x w", "y", group=groups, pads=[1] * 4, strides=[step] * 2)
    model = make_model([layer], {"x": x}, "y", {"w": weights})
    assert_like_peer(model, {"x": x}, tolerance=1e-4)


@pytest.mark.parametrize("groups", [1, 4, 24])
def test_a_group_norm_between_convolutions_keeps_the_channels_last(groups):
    constants = {"w": floats(24, 3, 1, 1), "b": floats(24) + 300, "v": floats(5, 24, 1, 1)}
    constants |= {"split": i64([0, groups, -1]), "scale": floats(groups), "shift": floats(groups)}
    nodes = [
        node("Conv", "x w b", "c"),
        node("Reshape", "c split", "grouped"),
        node("InstanceNormalization", "grouped scale shift", "normal"),
        node("Shape", "c", "shape"),
        node("Reshape", "normal shape", "image"),
        node("Conv", "image v", "y"),
    ]
    model = make_model(nodes, {"x": floats(1, 3, 1, 1)}, "y", constants)
    executable = tl.load(model, debug=True)
    assert not any(
        "reshape" in name or "NHWC" in name for name in names(executable, floats(1, 3, 20, 20))
    )
    for shape in (1, 3, 20, 20), (2, 3, 5, 7):
        assert_like_peer(model, {"x": floats(*shape)}, executable, 2e-3)


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_with_joined_heads_biases_and_a_where_is_one_task(queries):
    def attend(q, k, v, near, far, hidden):
        batch, _, heads, _ = q.shape
        q, k, v = (x.transpose(0, 2, 1, 3).reshape(batch * heads, -1, 16) for x in (q, k, v))
        scores = (q @ k.transpose(0, 2, 1) + near) / 4 + far
        scores = np.where(hidden, np.finfo(np.float32).min, scores)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    fast = tl.jit(attend, strict=True)
    for batch in 1, 2:
        q, k, v = floats(batch, queries, 3, 16), floats(batch, 9, 3, 16), floats(batch, 9, 3, 16)
        hidden = np.arange(9) % (2 + np.arange(queries)[:, None]) == 0
        k[:, 0], hidden[1:2] = np.nan, True
        operands = q, k, v, floats(batch * 3, queries, 9), floats(9), hidden
        assert_same(fast(*operands), attend(*operands), 1e-5)
    assert not any("MatMul" in name for name in names(fast, *operands))
