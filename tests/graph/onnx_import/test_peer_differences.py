"""Edge cases beside ONNX Runtime: where we follow it, and those of docs/differences.md."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import quantize_dynamic

import thunkline as tl
from support import assert_same, f32, floats, i64
from support.contrib import levels
from support.graphs import (
    Fixed,
    assert_like_peer,
    make_model,
    node,
    one_node,
    peer_session,
    run_node,
)


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_the_nearest_pixel_by_a_rounded_scale_is_the_peers(coordinates, rounding):
    x = np.arange(300, dtype=np.float32).reshape(1, 1, 300)
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    model, feeds = one_node("Resize", x, None, f32([1, 1, 1]), **attributes)
    resize = tl.load(model)
    for scale in 0.2, 0.1, 1 / 3, 0.4, 0.8, 1.1:
        assert_like_peer(model, feeds | {"x2": f32([1, 1, scale])}, resize)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.uint8, {"mode": "linear"}),
        (np.int8, {"mode": "linear"}),
        (np.int32, {"mode": "linear", "antialias": 1}),
        (np.uint8, {"mode": "cubic", "antialias": 1}),
    ],
)
def test_resized_integers_round_as_the_peers(dtype, attributes):
    x = np.array([[[[0, 3, -10, 100]]]]).astype(dtype)
    assert_like_peer(*one_node("Resize", x, None, Fixed([1, 1, 1, 2], np.float32), **attributes))


def test_cubic_bytes_saturate_after_each_axis():
    """The peer's weights are in fixed point, so a pixel may be one off."""
    sizes, attributes = Fixed([1, 1, 19, 23]), {"mode": "cubic", "antialias": 1}
    model, feeds = one_node("Resize", levels(1, 1, 9, 9), None, None, sizes, **attributes)
    [expected] = peer_session(model).run(None, feeds)
    assert abs(tl.load(model)(**feeds).astype(int) - expected).max() <= 1


def test_a_flat_image_of_integers_stays_flat():
    x = np.full((1, 1, 7, 11), 255, np.uint8)
    result = run_node("Resize", x, None, None, Fixed([1, 1, 23, 31]), mode="linear")
    assert_same(result, np.full((1, 1, 23, 31), 255, np.uint8))


@pytest.mark.parametrize("given", [np.asarray, Fixed])
def test_a_large_odd_exponent_keeps_the_sign(given):
    exponents = i64([2**24 + 1, 2**53 + 1, 2**53, 3])
    assert_same(run_node("Pow", f32([-1, -1, -1, -2]), given(exponents)), f32([-1, -1, 1, -8]))
    assert_same(run_node("Pow", f32([-1]), given(np.float64([2**24 + 1]))), f32([-1]))
    assert_same(run_node("Pow", np.int32([0]), given(i64([2**32]))), np.int32([0]))


@pytest.mark.parametrize("given", [np.asarray, Fixed])
def test_squeezing_an_empty_list_of_axes_drops_all_of_size_one(given):
    assert_like_peer(*one_node("Squeeze", f32([[[1], [2]]]), given(i64([]))))


def assert_differs(model, feeds, *, ours, peers):
    assert_same(tl.load(model, debug=True)(**feeds), f32(ours))
    assert_same(peer_session(model).run(None, feeds), [f32(peers)])


def test_antialiasing_keeps_negative_bytes():
    x, attributes = np.full((1, 1, 2, 4), -5, np.int8), {"mode": "linear", "antialias": 1}
    model, feeds = one_node("Resize", x, None, None, Fixed([1, 1, 1, 2]), **attributes)
    assert tl.load(model)(x).tolist() == [[[[-5, -5]]]]
    assert peer_session(model).run(None, feeds)[0].tolist() == [[[[0, 0]]]]


def test_a_slice_backwards_to_the_largest_integer_is_empty():
    """As specified, its end is clamped to the last element."""
    ends = map(Fixed, ([-1], [2**63 - 1], [0], [-1]))
    assert_differs(*one_node("Slice", f32([0, 1, 2]), *ends), ours=[], peers=[2, 1, 0])


def test_ceil_mode_adds_no_window_to_a_valid_pool():
    """The specified size is ceil((5 - 2 + 1) / 2)."""
    attributes = {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
    pool = one_node("MaxPool", f32([[[0, 1, 2, 3, 4]]]), **attributes)
    assert_differs(*pool, ours=[[[1, 3]]], peers=[[[1, 3, 4]]])


def test_a_negative_index_is_hot_only_since_opset_11():
    operands = i64([-1]), Fixed(3), f32([0, 1])
    assert_differs(*one_node("OneHot", *operands, opset=9), ours=[[0, 0, 0]], peers=[[0, 0, 1]])
    assert_like_peer(*one_node("OneHot", *operands, opset=11))


@pytest.mark.parametrize(
    ("operator", "operands", "ours", "peers"),
    [
        ("ReduceSum", [i64([2**60 + 1, 2])], i64([2**60 + 3]), i64([2**60])),
        ("ReduceSum", [np.int32([2**31 - 1, 1])], np.int32([-(2**31)]), np.int32([2**31 - 1])),
        ("Pow", [i64([3]), i64([39])], i64([3**39]), i64([3.0**39])),
        ("ReduceMean", [f32([])], f32([np.nan]), f32([0])),
    ],
)
def test_arithmetic_at_its_limits_is_numpys(operator, operands, ours, peers):
    model, feeds = one_node(operator, *operands)
    assert_same(tl.load(model)(**feeds), ours)
    assert_same(peer_session(model).run(None, feeds), [peers])


def test_a_transposed_convolution_with_same_padding_has_the_size_times_the_step():
    operands = f32([[[1, 2]]]), Fixed([[[1]]], np.float32)
    layer = one_node("ConvTranspose", *operands, strides=[2], auto_pad="SAME_UPPER")
    assert_differs(*layer, ours=[[[1, 0, 2, 0]]], peers=[[[1, 0, 2]]])


def test_products_of_bytes_do_not_saturate():
    """With AVX2, ONNX Runtime adds each two products in 16 bits, and gives 32 * 32,767 here."""
    x, weights = np.full((4, 64), 255, np.uint8), np.full((64, 32), 127, np.int8)
    assert_same(
        run_node("MatMulInteger", x, Fixed(weights)), np.full((4, 32), 64 * 255 * 127, "i4")
    )


def test_what_the_peers_quantiser_writes_by_default_is_exact(tmp_path):
    x, paths = 1 + floats(4, 64) / 50, (tmp_path / "float.onnx", tmp_path / "int8.onnx")
    model = make_model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": 1 + floats(64, 32) / 50})
    onnx.save(onnx.shape_inference.infer_shapes(model), paths[0])
    quantize_dynamic(*paths)
    [expected] = ReferenceEvaluator(str(paths[1])).run(None, {"x": x})
    assert_same(tl.load(paths[1])(x), expected, 1e-6)
