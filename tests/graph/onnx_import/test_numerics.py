"""Storage types, and results that a plain formula would get wrong."""

import math

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

import thunkline as tl
from support import assert_same, f32, floats, i64
from support.graphs import Fixed, make_model, node, run_node

EVERY_BFLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)


def test_every_bfloat16_widens_exactly():
    wide = run_node("Cast", EVERY_BFLOAT16, to=onnx.TensorProto.FLOAT)
    assert wide.tobytes() == EVERY_BFLOAT16.astype(np.float32).tobytes()


def test_floats_round_to_the_nearest_even_bfloat16():
    upper = EVERY_BFLOAT16.view(np.uint16).astype(np.uint32) << 16
    x = (upper[:, None] + np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    with np.errstate(all="ignore"):
        expected = x.astype(bfloat16).astype(np.float32)
    narrow = run_node("Cast", x, to=onnx.TensorProto.BFLOAT16)
    np.testing.assert_array_equal(narrow.astype(np.float32), expected)


def test_a_constant_takes_another_dtype_bit_for_bit():
    some = EVERY_BFLOAT16[16000:16300].reshape(10, 30)
    for bits in some, some.T:
        result = run_node("BitCast", Fixed(bits), to=onnx.TensorProto.INT16, opset=26)
        assert_same(result, bits.view(np.int16))


def test_a_double_is_rounded_to_bfloat16_once():
    above_a_tie = np.array([1 + 2**-8 + 2**-40])
    assert run_node("Cast", above_a_tie, to=onnx.TensorProto.BFLOAT16) == 1 + 2**-7


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_storage_types_are_computed_in_float32(dtype, options):
    x, w = floats(3, 2, 9).astype(dtype), floats(4, 2, 3).astype(dtype)
    nodes = [node("Conv", "x w", "c"), node("Transpose", "c", "t"), node("Softmax", "t", "y")]
    wide = make_model(nodes, {"x": f32(x)}, "y", {"w": f32(w)})
    result = tl.load(make_model(nodes, {"x": x}, "y", {"w": w}), **options)(x)
    assert result.dtype == dtype
    assert_same(f32(result), f32(tl.load(wide, **options)(f32(x)).astype(dtype)))


def test_a_cast_in_the_model_always_rounds(options):
    nodes = [node("Cast", "x", "half", to=onnx.TensorProto.FLOAT16), node("Sub", "half one", "y")]
    model = make_model(nodes, {"x": f32([])}, "y", {"one": np.float16(1)})
    assert_same(tl.load(model, **options)(f32([1.0001, 1e6])), np.float16([0, np.inf]), 1e-9)


def test_gelu_is_accurate_in_its_tail():
    x = np.linspace(-6, 6, 2001, dtype=np.float32)
    exact = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    np.testing.assert_allclose(run_node("Gelu", x), exact, rtol=1e-4)
    np.testing.assert_allclose(run_node("Gelu", x), exact, rtol=3e-7, atol=3e-7)
    assert_same(
        run_node("Gelu", f32([-1e30, -40, 40, np.inf, np.nan])), f32([0, 0, 40, np.inf, np.nan])
    )


def test_log_softmax_keeps_a_probability_near_one():
    result = run_node("LogSoftmax", f32([[0, -30, -np.inf], [5, 5, -np.inf]]))
    expected = [[-math.exp(-30), -30, -np.inf], [-math.log(2), -math.log(2), -np.inf]]
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_the_ends_of_a_real_signals_spectrum_are_exactly_real():
    """A model that takes their phase would otherwise get the sign of a rounding error."""
    x = floats(3, 20, 1)
    spectrum, expected = run_node("DFT", x, onesided=1), np.fft.rfft(x[..., 0])
    assert_same(spectrum, np.stack([expected.real, expected.imag], axis=-1))
    assert not spectrum[:, [0, -1], 1].any()


def test_the_mean_of_scattered_integers_rounds_down_and_never_overflows():
    top = np.iinfo(np.int64).max
    data, new = i64([top, -1, 4]), i64([top, top - 3, -2])
    result = run_node("ScatterElements", data, i64([0, 0, 1]), new, reduction="mean", opset=29)
    assert_same(result, i64([top - 1, -2, 4]))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iji,Aj", [(3, 2, 3), (4, 2)]),
        ("ij,kl,jk->li", [(2, 3), (4, 5), (3, 4)]),
        ("bi,bj,->jb", [(2, 3), (2, 4), ()]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ij,jk", [(2, 0), (0, 4)]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes):
    first, *others = (np.asarray(floats(*shape)) for shape in shapes)
    result = run_node("Einsum", first, *map(Fixed, others), equation=equation)
    assert_same(result, np.einsum(equation, first, *others), 1e-5)
