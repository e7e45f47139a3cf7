"""The quantised product in each format, where its tiles, panels, blocks and words end."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, task_names
from support.contrib import check_contrib, contrib_node, levels, run_contrib
from support.graphs import Fixed, assert_like_peer, one_node
from support.narrow_weights import check_blocks, check_bytes, check_halves, in_blocks, pack
from thunkline.errors import InputError, UnsupportedError
from thunkline.jit_kernels.layouts.host import host


@pytest.mark.vector_width
@pytest.mark.parametrize(("depth", "columns"), [(1, 500), (7, 64), (36, 190), (1700, 128)])
def test_products_of_bytes_are_exact(depth, columns):
    check_bytes([-128, -1, 0, 127], depth, columns)


@pytest.mark.parametrize("x", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("dtype", "weights", "zero"),
    [
        (np.uint8, [0, 255], 128),
        (np.uint8, [0, 255], np.arange(64) * 4),
        (np.int8, [-128, 127], -7),
    ],
)
def test_zero_points_of_either_sign(x, dtype, weights, zero):
    check_bytes(weights, 30, 64, (x, dtype), zero)


def test_numpys_own_product_of_widened_bytes():
    weights = levels(40, 9, dtype=np.int8)
    check(lambda x, w: (x.astype(np.int32) - 3) @ w.astype(np.int32), levels(2, 5, 40), weights)


CONVOLUTIONS = {
    "an image's three channels": (
        (2, 3, 17, 16),
        (64, 3, 7, 7),
        {"strides": [2, 2], "pads": [3] * 4},
    ),
    "pointwise": ((1, 8, 9, 9), (64, 8, 1, 1), {"strides": [2, 1]}),
    "dilated": ((1, 5, 12, 11), (64, 5, 3, 2), {"dilations": [2, 3], "pads": [0, 2, 1, 0]}),
    "groups": ((2, 12, 6, 6), (150, 4, 3, 3), {"group": 3, "pads": [1] * 4}),
    "depthwise": ((1, 40, 6, 6), (40, 1, 3, 3), {"group": 40, "pads": [1] * 4}),
    "wide depthwise": ((2, 88, 9, 7), (88, 1, 5, 3), {"group": 88, "strides": [2, 1]}),
    "two filters for each channel": ((1, 30, 6, 6), (60, 1, 3, 3), {"group": 30}),
    "one axis": ((2, 4, 300), (64, 4, 5), {}),
    "three axes": ((1, 4, 4, 5, 6), (64, 4, 2, 3, 1), {"pads": [1, 0, 0, 1, 1, 0]}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("zero", [128, 3])
def test_convolutions_of_bytes(name, zero):
    image, filters, attributes = CONVOLUTIONS[name]
    operands = levels(*image), Fixed(levels(*filters, seed=1)), np.array(9, np.uint8)
    model, feeds = one_node("ConvInteger", *operands, Fixed(zero, np.uint8), **attributes)
    assert_like_peer(model, feeds, executable := tl.load(model, threads=2, debug=True))
    is_quantized = " int8" in "".join(task.name for task in executable.explain(**feeds).tasks)
    assert is_quantized == ("two filters" not in name and (name, zero) != ("groups", 3))


@pytest.mark.parametrize(
    ("bits", "block", "rounds"),
    [(4, 32, True), (4, 32, False), (2, 16, True), (2, 64, False), (8, 128, True), (8, 16, False)],
)
def test_weights_in_blocks(bits, block, rounds):
    check_blocks(bits, block, rounds, columns=120)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_float32_weights_that_fit_16_bits(name):
    check_halves(name)


def test_one_weight_that_does_not_fit_keeps_all_wide():
    for misfit in 1 + 2**-20, (1 + 2**-10) * 2**20:
        weights = np.ones((300, 300), np.float32)
        weights[-1, -1] = misfit
        executable = tl.jit(lambda x, weights=weights: x @ weights)
        assert executable(np.eye(300, dtype=np.float32))[-1, -1] == misfit


SIZES = {"K": 96, "N": 64, "bits": 4, "block_size": 32}


# On Arm, ONNX Runtime rounds the rows to other levels than it does on x86, and than the engine.
ROUNDED = 0.15 if host().architecture == "aarch64" else 0.05


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("level", [0, 4])
def test_matmul_n_bits_beside_onnx_runtime(rows, level):
    (packed, scales, zeros), _ = in_blocks(4, 32, 96, 64)
    x, fixed = floats(2, rows, 96), [Fixed(packed), Fixed(scales.ravel())]
    for more in [], [Fixed(zeros.ravel())], [None, None, Fixed(floats(64))]:
        check_contrib(
            "MatMulNBits",
            x,
            *fixed,
            *more,
            accuracy_level=level,
            tolerance=ROUNDED if level else 1e-5,
            **SIZES,
        )


def test_matmul_n_bits_with_operands_that_stay_wide():
    (packed, scales, zeros), _ = in_blocks(4, 32, 96, 64)
    x, order = (
        floats(3, 96),
        np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32),
    )
    check_contrib("MatMulNBits", x, packed, scales, zeros, **SIZES)
    check_contrib("MatMulNBits", x, Fixed(packed), Fixed(scales), Fixed(floats(64, 3) + 8), **SIZES)
    check_contrib("MatMulNBits", x, Fixed(packed), Fixed(scales), None, Fixed(order), **SIZES)


def test_matmul_n_bits_reorders_zero_points_too():
    """ONNX Runtime 1.32 ignores them beside `g_idx`, against its specification."""
    (packed, scales, zeros), weights = in_blocks(4, 32, 96, 64)
    x, order = floats(3, 96), np.arange(96, dtype=np.int32) // 32
    operands = packed, scales[:, ::-1], pack(unpack(zeros)[:, 2::-1], 4), 2 - order
    assert_same(run_contrib("MatMulNBits", x, *map(Fixed, operands), **SIZES), x @ weights, 1e-4)


def unpack(fours):
    return np.stack([fours & 15, fours >> 4], -1).reshape(len(fours), -1)


def test_matmul_n_bits_in_float16():
    (packed, scales, zeros), _ = in_blocks(4, 32, 96, 64)
    operands = (
        floats(5, 96, dtype=np.float16),
        Fixed(packed),
        Fixed(scales, np.float16),
        Fixed(zeros),
    )
    model, feeds = contrib_node("MatMulNBits", *operands, **SIZES)
    assert_like_peer(model, feeds, executable := tl.load(model, debug=True), 1e-2)
    assert "4-bit" in "".join(task_names(executable, *feeds.values()))


def test_rounded_rows_keep_zeros_and_what_is_not_finite():
    operands, weights = in_blocks(4, 32, 96, 64)
    x = np.zeros((4, 96), np.float32)
    x[1, 5], x[2, 40], x[3, :32] = np.nan, np.inf, 1e-42
    result = run_contrib("MatMulNBits", x, *map(Fixed, operands), accuracy_level=4, **SIZES)
    assert np.isfinite(result).any(1).tolist() == [True, False, False, True]
    np.testing.assert_allclose(result[::3], x[::3] @ weights, atol=np.finfo("f4").tiny)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, UnsupportedError, "bits=3"),
        ({"block_size": 24}, InputError, "power of 2"),
        ({"N": 65}, InputError, "expected 3120 elements of uint8 as input 1"),
        ({"K": 90}, InputError, "inner sizes differ"),
    ],
)
def test_matmul_n_bits_with_bad_attributes(change, error, message):
    operands, _ = in_blocks(4, 32, 96, 64)
    with pytest.raises(error, match=message):
        run_contrib("MatMulNBits", floats(1, 96), *map(Fixed, operands), **SIZES | change)
