"""What stays narrow in graphs of QuantizeLinear and DequantizeLinear, and what must not change."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats
from support.contrib import levels
from support.graphs import assert_like_peer, make_model, node


def names_of(executable, feeds):
    return [task.name for task in executable.explain(**feeds).tasks if "poison" not in task.name]


def run(nodes, feeds, constants, opset=21):
    """Beside the same nodes without the rewriter, which compute as ONNX specifies."""
    model = make_model(nodes, feeds, "y", constants, opset)
    executable = tl.load(model, debug=True)
    return executable, executable(**feeds), tl.load(model, optimize=False)(**feeds)


def pair(source, result, grid):
    return [
        node("QuantizeLinear", f"{source} {grid}_scale {grid}_zero", f"{result}_levels"),
        node("DequantizeLinear", f"{result}_levels {grid}_scale {grid}_zero", result),
    ]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_residual_block_stays_in_bytes(dtype):
    constants, low = {}, np.iinfo(dtype).min
    for grid, scale, zero in ("a", 0.031, 120), ("b", 0.047, 0), ("c", 0.059, 131):
        constants |= {f"{grid}_scale": np.float32(scale), f"{grid}_zero": dtype(low + zero)}
    scales = np.linspace(0.001, 0.002, 64, dtype=np.float32)
    constants |= {"w": levels(64, 64, 3, 3, dtype=np.int8), "w_scale": scales / 2}
    constants |= {
        "bias": np.arange(64, dtype=np.int32) * 99,
        "step": np.float32(0.031) * (scales / 2),
    }
    nodes = [
        *pair("x", "first", "a"),
        node("MaxPool", "first", "pooled", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        *pair("pooled", "image", "a"),
        node("DequantizeLinear", "w w_scale", "filters", axis=0),
        node("DequantizeLinear", "bias step", "shift", axis=0),
        node("Conv", "image filters shift", "sums", pads=[1] * 4),
        node("Relu", "sums", "positive"),
        *pair("positive", "branch", "b"),
        node("Add", "branch image", "total"),
        node("QuantizeLinear", "total c_scale c_zero", "y"),
    ]
    feeds = {"x": floats(2, 64, 15, 15)}
    executable, ours, plain = run(nodes, feeds, constants)
    steps = np.abs(ours.astype(int) - plain)
    assert steps.max() <= 1 and steps.mean() < 1e-3 and len(np.unique(ours)) > 50
    names = names_of(executable, feeds)
    assert sum(name.startswith("Convolution by int8") for name in names) == 1
    assert sum("divide" in name for name in names) == 1
    assert executable.memory(**feeds)["cpu"] < feeds["x"].nbytes


def test_numpys_own_rounding_keeps_its_division():
    def requantize(q):
        steps = q.astype(np.float32) * np.float32(0.3) / np.float32(0.6)
        return np.minimum(np.maximum(np.rint(steps) + 0, 0), 255).astype(np.uint8)

    check(requantize, np.arange(256, dtype=np.uint8))


@pytest.mark.parametrize(
    ("scale_shape", "attributes", "expected"),
    [
        ((), {}, "MatMul by 8-bit blocks of 128"),
        ((64,), {"axis": 1}, "MatMul by 8-bit blocks of 128"),
        ((8, 64), {"axis": 0, "block_size": 16}, "MatMul by 8-bit blocks of 16"),
        ((3, 64), {"axis": 0, "block_size": 48}, "MatMul by 8-bit blocks of 16"),
        ((128,), {"axis": 0}, "MatMul"),
        ((128, 2), {"axis": 1, "block_size": 32}, "MatMul"),
        ((16, 64), {"axis": 0, "block_size": 8}, "MatMul"),
    ],
)
def test_floats_times_dequantised_weights(scale_shape, attributes, expected):
    constants = {"w": levels(128, 64, dtype=np.int8), "scale": floats(*scale_shape) / 99}
    constants["zero"] = levels(*scale_shape, dtype=np.int8, seed=2)
    nodes = [
        node("DequantizeLinear", "w scale zero", "b", **attributes),
        node("MatMul", "x b", "y"),
    ]
    feeds = {"x": floats(5, 128)}
    executable, ours, plain = run(nodes, feeds, constants)
    assert_same(ours, plain, 1e-4)
    assert names_of(executable, feeds) == [expected]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_is_dequantised_after_it_is_gathered(axis):
    table = levels(3000, 200)
    constants = {"w": table, "scale": floats(table.shape[axis]), "zero": levels(table.shape[axis])}
    nodes = [node("DequantizeLinear", "w scale zero", "b", axis=axis), node("Gather", "b x", "y")]
    feeds = {"x": np.array([[5, -1], [2999, 0]])}
    executable, ours, plain = run(nodes, feeds, constants)
    assert_same(ours, plain)
    footprint = executable.memory(**feeds)
    assert footprint.weights["cpu"] + footprint["cpu"] < 1.1 * table.nbytes


def test_float16_weights_take_two_bytes_each():
    weights, feeds = floats(512, 640, dtype=np.float16), {"x": floats(3, 640, dtype=np.float16)}
    model = make_model([node("Gemm", "x w", "y", transB=1)], feeds, "y", {"w": weights})
    assert_like_peer(model, feeds, executable := tl.load(model, debug=True), 0.05)
    assert executable.memory(**feeds).weights["cpu"] < 1.1 * weights.nbytes


def test_sums_that_could_pass_an_int32_stay_in_floats():
    depth = 70_000
    constants = {"w": np.full((depth, 2), 127, np.int8), "one": np.float32(1)}
    nodes = [
        node("DequantizeLinear", "x one", "a"),
        node("DequantizeLinear", "w one", "b"),
        node("MatMul", "a b", "y"),
    ]
    _, ours, _ = run(nodes, {"x": np.full((1, depth), 255, np.uint8)}, constants)
    assert_same(ours, np.full((1, 2), depth * 127 * 255, np.float32), 1e-3)
