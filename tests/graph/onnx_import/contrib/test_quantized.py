"""ONNX Runtime's own quantised operators, beside ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import thunkline as tl
from support import f32, floats, i64, task_names
from support.contrib import check_contrib, contrib_node, grid, levels, run_contrib, weights
from support.graphs import Fixed, peer_session
from thunkline.jit_kernels.layouts.host import host

#: On other CPUs, ONNX Runtime's kernels take their float steps in other orders.
STEPS = 0 if host().architecture == "x86_64" else 1
BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def check_levels(operator, *operands, steps=STEPS, **attributes):
    model, feeds = contrib_node(operator, *operands, **attributes)
    ours, [theirs] = tl.load(model, debug=True)(**feeds), peer_session(model).run(None, feeds)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert len(np.unique(theirs)) > 8, "the case saturates"
    assert abs(ours.astype(int) - theirs).max() <= steps


def all_pairs(dtype):
    return np.mgrid[:256, :256].astype(dtype)


def scales(*shape):
    return Fixed(abs(floats(*shape)) / 500 + 0.001)


@BYTES
@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
def test_arithmetic_rounds_every_pair_of_levels_alike(operator, dtype):
    a, b = all_pairs(dtype)
    # Round scales put many results next to a tie, where the order of the steps shows.
    first, second, result = grid(0.03, 121, dtype), grid(0.07, 90, dtype), grid(0.1, 101, dtype)
    check_levels(operator, a, *first, b, *second, *result)


def test_a_sum_broadcasts_either_operand_and_needs_no_zero_point_for_its_result():
    column, b = Fixed(np.arange(256)[:, None], np.uint8), all_pairs(np.uint8)[1]
    first, second = (column, *grid(0.03, 121)), (b, *grid(0.07, 0))
    check_levels("QLinearAdd", *first, *second, f32(0.1))
    check_levels("QLinearAdd", *second, *first, f32(0.1))


@BYTES
def test_activations(dtype):
    x, source = np.arange(256).astype(dtype), grid(0.043, 130, dtype)
    check_levels("QLinearLeakyRelu", x, *source, *grid(0.031, 40, dtype), alpha=0.2)
    check_levels("QLinearSigmoid", x, *source, *grid(1 / 256, 0, dtype))


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.uint8, {"opset": 13, "axis": 1}),
        (np.uint8, {"opset": 11, "axis": 1}),
        (np.int8, {"opset": 11}),
    ],
)
def test_softmax(dtype, attributes):
    operands = levels(20, 3, 4, dtype=dtype), *grid(0.013, 9, dtype), *grid(0.0041, 0, dtype)
    check_levels("QLinearSoftmax", *operands, **attributes)


@BYTES
def test_joining_and_choosing_requantise(dtype):
    a, b = all_pairs(dtype)
    same, other = grid(0.031, 100, dtype), grid(0.047, 133, dtype)
    check_levels("QLinearConcat", *same, a, *same, b[:, :77], *other, axis=-1)
    check_levels("QLinearWhere", floats(256) > 0, a, *other, b, *same, *same)


@pytest.mark.parametrize(("dtype", "channels_last"), [(np.uint8, 0), (np.int8, 1)])
def test_a_global_pool(dtype, channels_last):
    operands = levels(9, 7, 7, 7, dtype=dtype), *grid(0.05, 120, dtype), *grid(0.007, 128, dtype)
    check_levels("QLinearGlobalAveragePool", *operands, channels_last=channels_last)


@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "channels_last": 1},
        {
            "kernel_shape": [3, 3],
            "strides": [2, 2],
            "pads": [1] * 4,
            "ceil_mode": 1,
            "count_include_pad": 1,
        },
    ],
)
def test_an_average_pool(attributes):
    operands = levels(2, 8, 8, 8), *grid(0.0513, 120), *grid(0.0371, 99)
    check_levels("QLinearAveragePool", *operands, **attributes)


def test_a_pool_over_the_whole_image_rounds_as_the_global_one():
    same = grid(0.0513, 121)
    check_levels(
        "QLinearAveragePool", Fixed(levels(9, 40, 2, 2)), *same, *same, kernel_shape=[2, 2]
    )


def test_a_convolution_with_channels_last():
    filters = Fixed(weights(6, 4, 3, 3)), scales(6), Fixed([0] * 6, np.int8)
    operands = levels(2, 8, 7, 4), *grid(0.05, 120), *filters, *grid(0.05, 128)
    bias = Fixed(np.arange(6) * 999, np.int32)
    check_levels("QLinearConv", *operands, bias, channels_last=1, pads=[1, 0, 1, 0])


def test_quantising_and_dequantising():
    zeros = Fixed(levels(6, dtype=np.int16) // 4)
    check_levels("QuantizeLinear", floats(50, 6), scales(6), zeros)
    check_contrib("DequantizeLinear", levels(6, 50, dtype=np.int16), scales(6), zeros, axis=0)


@BYTES
def test_gemm(dtype):
    a = levels(9, 32, dtype=dtype), *grid(0.05, 120, dtype)
    b = Fixed(weights(20, 32)), scales(20), Fixed([0] * 20, np.int8)
    bias = Fixed(levels(20, dtype=np.int16), np.int32)
    check_levels("QGemm", *a, *b, bias, *grid(0.05, 128, dtype), transB=1, alpha=0.7)
    check_contrib("QGemm", *a, weights(9, 5), *grid(0.01, 131, np.int8), transA=1)


@BYTES
def test_products_that_give_floats(dtype):
    b, zeros, bias = (
        Fixed(weights(32, 20, dtype=dtype)),
        Fixed(weights(20, dtype=dtype)),
        floats(20),
    )
    check_contrib("DynamicQuantizeMatMul", floats(2, 9, 32), b, scales(20), zeros, bias)
    a, (scale, zero) = levels(2, 9, 32), grid(0.05, 120)
    check_contrib("MatMulIntegerToFloat", a, b, scale, scales(20), zero, zeros, bias)


def test_products_without_their_optional_inputs():
    b = Fixed(weights(32, 20))
    check_contrib("DynamicQuantizeMatMul", floats(32), b, scales(1))
    check_contrib("MatMulIntegerToFloat", levels(9, 32), b, scales(20), scales(1))


def lstm_operands(directions, *optional, by_column=False):
    shape = (directions, 32) if by_column else (directions,)
    quantization = scales(*shape), Fixed(np.zeros(shape), np.int8)
    matrices = (Fixed(weights(directions, depth, 32, seed=depth)) for depth in (10, 8))
    return floats(6, 3, 10), *matrices, *optional, *[None] * (5 - len(optional)), *quantization * 2


def test_an_lstm_quantises_its_input_and_each_hidden_state():
    check_contrib("DynamicQuantizeLSTM", *lstm_operands(1), hidden_size=8, outputs=3)


def test_an_lstm_multiplies_by_its_bytes_inside_its_loop_and_before_it():
    operands = lstm_operands(2)
    model, feeds = contrib_node(
        "DynamicQuantizeLSTM", *operands, hidden_size=8, direction="bidirectional"
    )
    names = task_names(tl.load(model), *feeds.values())
    products = [name.split(" + ")[0] for name in names if "MatMul" in name]
    assert products == ["MatMul by int8"] * 4


def test_an_lstm_with_all_its_options():
    states = floats(2, 2, 3, 8)
    lengths = np.array([5, 0, 3], np.int32)
    check_contrib(
        "DynamicQuantizeLSTM",
        *lstm_operands(2, floats(2, 64), lengths, *states, floats(2, 24), by_column=True),
        outputs=3,
        hidden_size=8,
        direction="bidirectional",
        clip=1.5,
        activations=["Sigmoid", "Tanh", "Tanh", "HardSigmoid", "Relu", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    )


@pytest.mark.parametrize(
    ("bits", "has_zeros", "dtype"),
    [(2, True, np.float32), (4, True, np.float16), (4, False, np.float32), (8, True, np.float32)],
)
def test_a_lookup_in_packed_blocks(bits, has_zeros, dtype):
    """The last of three blocks is short, and an index out of range gives zeros."""
    zeros = Fixed(levels(10, -(-3 * bits // 8))) if has_zeros else None
    data, factors = Fixed(levels(10, 10 * bits)), Fixed(floats(10, 3, dtype=dtype))
    indices = i64([[1, -1, 10], [3, -11, 0]])
    check_contrib("GatherBlockQuantized", data, indices, factors, zeros, bits=bits, block_size=32)


@pytest.mark.parametrize(
    ("dtype", "gathered", "blocked", "has_zeros"),
    [("int4", 0, 2, False), ("uint4", 1, 1, True), ("int4", 2, 0, True)],
)
def test_a_lookup_in_blocks_of_nibbles(dtype, gathered, blocked, has_zeros):
    def nibbles(*shape):
        return Fixed(levels(*shape) % 16 - 8.0 * (dtype == "int4"), getattr(ml_dtypes, dtype))

    shape = [2 if axis == blocked else 20 for axis in range(3)]
    parameters = scales(*shape), nibbles(*shape) if has_zeros else None
    operands = nibbles(20, 20, 20), np.array([[1, -1], [17, 0]], np.int32), *parameters
    axes = {"gather_axis": gathered, "quantize_axis": blocked}
    check_contrib("GatherBlockQuantized", *operands, block_size=16, **axes)


@pytest.mark.parametrize(
    ("dtype", "block", "shape"), [("float8_e4m3fn", 0, (1, 1)), ("float4_e2m1fn", 16, (9, 2))]
)
def test_a_lookup_in_small_floats(dtype, block, shape):
    data = Fixed(floats(9, 32), getattr(ml_dtypes, dtype))
    check_contrib("GatherBlockQuantized", data, i64([8, -2]), scales(*shape), block_size=block)


def test_a_lookup_widens_only_the_rows_that_it_finds():
    data = Fixed(levels(4000, 32))
    model, feeds = contrib_node("GatherBlockQuantized", data, i64([7]), scales(4000, 1))
    report = tl.load(model).explain(**feeds)
    assert report.arena_bytes < 4096
    assert "uint8[4000,32] constant" in str(report)


X = levels(2, 4), *grid(0.1, 3)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("QLinearAdd", (floats(2), *X[1:], *X, *X[1:]), {}, "int8 or uint8 as input 0"),
        ("QLinearMul", (*X, *X, f32([1, 2])), {}, "one element as input 6, got 2"),
        ("QLinearSigmoid", (*X, *grid(0.1, 3, np.int8)), {}, "uint8 as input 4, got int8"),
        ("QLinearConcat", (*X[1:], *X[:2]), {"axis": 0}, "inputs in threes"),
        ("QLinearGlobalAveragePool", (*X, *X[1:]), {}, "at least 3 axes"),
        ("QGemm", (*X, levels(4, 3), f32([1, 2]), X[2]), {}, "vector of 3 as input 4"),
        ("QGemm", (*X, *X), {}, "inner sizes differ"),
        ("GatherBlockQuantized", (X[0], i64([0]), floats(2, 2)), {}, r"shape \[2,1\] as input 2"),
        ("GatherBlockQuantized", (X[0], i64([0]), floats(2, 1)), {"bits": 3}, "2, 4 or 8 bits"),
        ("GatherBlockQuantized", (X[0], i64([0]), floats(2, 1)), {"block_size": 24}, "power of 2"),
        ("DynamicQuantizeLSTM", lstm_operands(2), {}, r"shape \[1\] as input 8"),
        ("QLinearReduceMean", (*X, *X[1:]), {"axes": [0]}, "no kernel for these operators"),
    ],
)
def test_bad_nodes_are_refused(operator, operands, attributes, message):
    with pytest.raises(tl.ThunklineError, match=message):
        run_contrib(operator, *operands, **attributes)
