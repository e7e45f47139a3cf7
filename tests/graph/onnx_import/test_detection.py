"""RoiAlign, DeformConv and Det, beside ONNX Runtime."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64
from support.graphs import Fixed, assert_like_peer, one_node, run_node
from thunkline.errors import InputError

IMAGES = floats(2, 5, 9, 12)
# Inside, tiny, across each edge, outside, empty and inside out.
BOXES = f32(
    [[2, 2, 20, 15], [3, 3, 3.4, 4], [-6, -5, 30, 25], [40, 0, 50, 9], [5, 5, 5, 5], [9, 9, 2, 2]]
)
NUMBERS = i64([0, 1, 1, 0, 1, 0])


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"sampling_ratio": 2},
        {"mode": "max"},
        {"coordinate_transformation_mode": "output_half_pixel"},
        {"opset": 10, "mode": "max", "sampling_ratio": 3},
    ],
    ids=str,
)
def test_regions_are_aligned_as_by_the_peer(attributes):
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    model, feeds = one_node("RoiAlign", IMAGES, BOXES, NUMBERS, **sizes, **attributes)
    align = tl.load(model, debug=True)
    assert_like_peer(model, feeds, align)
    assert align(IMAGES, BOXES[:0], NUMBERS[:0]).shape == (0, 5, 2, 3)


def test_many_regions_take_the_memory_of_one():
    image, boxes = floats(1, 64, 16, 16), np.tile(f32([1, 1, 14, 14]), (500, 1))
    attributes = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    model, feeds = one_node("RoiAlign", image, boxes, np.zeros(500, np.int64), **attributes)
    align = tl.load(model)
    assert_like_peer(model, feeds, align)
    assert align.explain(**feeds).arena_bytes < 3 * align(**feeds).nbytes


@pytest.mark.parametrize("number", [-1, 2])
def test_a_region_of_no_image_is_an_error(number):
    with pytest.raises(tl.ThunklineError, match="out of range"):
        run_node("RoiAlign", IMAGES, BOXES[:1], i64([number]))


def test_a_deformed_convolution_agrees_with_the_peer():
    x, weights, bias = floats(2, 6, 7, 8), Fixed(floats(4, 3, 3, 2)), Fixed(floats(4))
    offsets, mask = floats(2, 3 * 6 * 2, 4, 7) * 3, floats(2, 3 * 6, 4, 7)
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    operands = x, weights, offsets, bias, mask
    assert_like_peer(*one_node("DeformConv", *operands, group=2, offset_group=3, **attributes))


def test_without_offsets_it_is_a_convolution_at_any_rank():
    x, weights = floats(2, 4, 9), Fixed(floats(3, 4, 2))
    result = run_node("DeformConv", x, weights, np.zeros((2, 2, 8), np.float32))
    assert_same(result, run_node("Conv", x, weights), 1e-5)
    with pytest.raises(InputError, match=r"the shape \[2,2,8\] as input 2"):
        run_node("DeformConv", x, weights, np.zeros((2, 4, 4), np.float32))


@pytest.mark.parametrize("shape", [(3, 3), (2, 4, 20, 20), (0, 2, 2)])
def test_determinants(shape):
    x = floats(*shape)
    assert_same(run_node("Det", x), np.linalg.det(x))


def test_a_determinant_needs_a_square():
    with pytest.raises(InputError, match="square"):
        run_node("Det", floats(2, 3))
