"""QuantizeLinear, DequantizeLinear and QLinearMatMul, for each type and each granularity."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import thunkline as tl
from support import assert_same, f32, floats
from support.graphs import Fixed, make_model, node, one_node, run_node
from support.low_bits import (
    E4M3,
    E5M2,
    E8M0,
    FLOAT8,
    FLOATS,
    INT4,
    INTEGERS,
    OPSET,
    UINT4,
    assert_identical,
    code,
    peer_results,
    some,
)
from thunkline.base.selection import Selection
from thunkline.engine.models.parsed import ParsedModel
from thunkline.engine.store.models import ModelFiles
from thunkline.errors import InputError

# The shape of the parameters of a tensor of shape [3, 10, 4], and the attributes.
GRANULARITIES = {
    "tensor": ((), {}),
    "axis": ((10,), {"axis": -2}),
    "blocks": ((3, 10, 2), {"axis": 2, "block_size": 2}),
    "short block": ((3, 3, 4), {"axis": 1, "block_size": 4}),
    "one long block": ((1, 10, 4), {"axis": 0, "block_size": 1 << 40}),
}
CASES = [
    *((dtype, name) for dtype in (INT4, E4M3) for name in GRANULARITIES),
    *((dtype, "short block") for dtype in (np.dtype(np.int8), *INTEGERS[1:], *FLOATS[1:])),
]


def spread(parameter, axis=1, block_size=0):
    if not block_size:
        return f32(parameter)[:, None] if parameter.ndim else f32(parameter)
    return f32(parameter).take(np.arange((3, 10, 4)[axis]) // block_size, axis)


@pytest.mark.parametrize(("dtype", "granularity"), CASES, ids=str)
def test_tensors_are_quantised_and_restored(dtype, granularity):
    shape, attributes = GRANULARITIES[granularity]
    is_float = dtype in FLOATS
    info = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(dtype)
    scale = f32(2.0 ** np.rint(floats(*shape, 1)[..., 0]) / float(info.max))
    zero, x = np.zeros(shape, dtype) if is_float else some(dtype, *shape), floats(3, 10, 4)
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", **attributes),
        node("DequantizeLinear", "q scale zero", "y", **attributes),
    ]
    constants = {"scale": scale, "zero": zero}
    model = make_model(nodes, {"x": x}, "q y", constants, OPSET)
    q, y = tl.load(model, debug=True)(x)

    scales, zeros = spread(scale, **attributes), spread(zero, **attributes)
    steps = x / scales if is_float else np.rint(x / scales) + zeros
    assert_identical(q, steps.clip(float(info.min), float(info.max)).astype(dtype))
    assert_identical(y, (f32(q) - zeros) * scales)
    for operands in map(Fixed, (q, scale, zero)), (q, scale, zero):
        assert_identical(run_node("DequantizeLinear", *operands, opset=OPSET, **attributes), y)
    if dtype not in FLOATS[len(FLOAT8) :] and granularity != "one long block":
        [theirs] = peer_results(make_model(nodes, {"x": x}, "y", constants, OPSET), {"x": x})
        assert_identical(y, theirs)


@pytest.mark.parametrize(("dtype", "held"), [(INT4, np.int8), (UINT4, np.uint8)])
def test_weights_are_bytes_and_their_parameters_are_not_expanded(dtype, held):
    operands = map(Fixed, (some(dtype, 10, 6), floats(3, 6), some(dtype, 3, 6)))
    model, _ = one_node("DequantizeLinear", *operands, axis=0, block_size=4, opset=OPSET)
    graph = ParsedModel(ModelFiles(model, None, {}, Selection()), {}).graph([])
    constants = [(x.dtype, x.shape) for x in graph.use_counts() if x.data is not None]
    assert constants == [(held, (3, 4, 6)), (held, (3, 1, 6)), (np.float32, (3, 1, 6))]


def test_one_variant_takes_any_number_of_blocks(forbid_compiling):
    def operands(size):
        return some(UINT4, 2, size), floats(2, -(-size // 4))

    model = tl.load(one_node("DequantizeLinear", *operands(6), block_size=4, opset=OPSET)[0])
    for size in 6, 8, 3, 0, 21:
        x, scale = operands(size)
        assert_same(model(x, scale), f32(x) * scale.repeat(4, 1)[:, :size])
        forbid_compiling()
    with pytest.raises(InputError, match=r"expected a scale of shape \[2,6\], for blocks of 4"):
        model(x, floats(2, 5))


@pytest.mark.parametrize("saturate", [0, 1])
def test_8_bit_floats_saturate_unless_told_not_to(saturate):
    x, attributes = f32([-0.0, 1e6, -np.inf, np.nan, 3.3]), {"saturate": saturate, "opset": OPSET}
    for dtype in E4M3, E5M2:
        model, feeds = one_node("QuantizeLinear", x, f32(2), output_dtype=code(dtype), **attributes)
        assert_identical(tl.load(model)(**feeds), ReferenceEvaluator(model).run(None, feeds)[0])


def test_a_float_has_a_zero_point_like_an_integer():
    x, zero = f32([-2, 0, 5]), np.array(1.5, E4M3)
    q = run_node("QuantizeLinear", x, f32(2), zero, opset=OPSET)
    assert_identical(q, f32([0.5, 1.5, 4]).astype(E4M3))
    assert_identical(run_node("DequantizeLinear", q, f32(2), zero, opset=OPSET), x)


def test_scales_may_be_powers_of_two():
    x, scale, dtype = floats(2, 8), f32([[0.25, 1], [0.5, 2]]).astype(E8M0), FLOATS[4]
    scales, blocks = f32(scale).repeat(4, 1), {"block_size": 4, "opset": OPSET}
    q = run_node("QuantizeLinear", x, scale, output_dtype=code(dtype), **blocks)
    assert_identical(q, (x / scales).astype(dtype))
    y = run_node("DequantizeLinear", q, Fixed(scale), output_dtype=code(np.float16), **blocks)
    assert_identical(y, np.float16(f32(q) * scales))
    with pytest.raises(InputError, match="expected an output_dtype wider than float8_e8m0fnu"):
        run_node("DequantizeLinear", q, scale, **blocks)


@pytest.mark.parametrize(
    ("scale", "zero", "attributes", "problem"),
    [
        ((4, 2), None, {"block_size": -3}, "expected a positive block_size, got -3"),
        ((4, 2), None, {"block_size": 2}, r"scale of shape \[4,3\], for blocks of 2 along axis 1"),
        ((1, 2), None, {"block_size": 3}, r"expected a scale of shape \[4,2\]"),
        ((), None, {"block_size": 3}, r"expected a scale of shape \[4,2\]"),
        ((4, 2), (4, 1), {"block_size": 3}, r"expected a zero point of shape \[4,2\]"),
        ((4, 2), None, {"block_size": 3, "axis": 2}, "axis 2 is out of range"),
        ((4, 2), None, {}, "or else a block_size"),
        ((4,), None, {}, "one for each index of the axis"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(scale, zero, attributes, problem):
    parameters = Fixed(np.ones(scale, np.float32)), zero and Fixed(np.zeros(zero, INT4))
    for operator, x in ("QuantizeLinear", floats(4, 6)), ("DequantizeLinear", some(INT4, 4, 6)):
        with pytest.raises(InputError, match=problem):
            run_node(operator, x, *parameters, opset=OPSET, **attributes)


def test_types_that_do_not_fit_are_refused():
    x, one, zero = floats(3), f32(1), np.zeros((), UINT4)
    with pytest.raises(InputError, match="expected a zero point of int4"):
        run_node("DequantizeLinear", some(INT4, 3), one, zero, opset=OPSET)
    with pytest.raises(InputError, match="expected a zero point of int4"):
        run_node("QuantizeLinear", x, one, zero, output_dtype=code(INT4), opset=OPSET)
    with pytest.raises(InputError, match="cannot quantise to float8_e8m0fnu"):
        run_node("QuantizeLinear", x, one, output_dtype=code(E8M0), opset=OPSET)


@pytest.mark.parametrize(
    "dtypes", [(E4M3, E5M2, E4M3), (np.uint8, FLOAT8[1], np.int8), (np.int8, np.int8, FLOAT8[3])]
)
def test_a_quantised_product_takes_and_gives_8_bit_floats(dtypes):
    """The numbers are small multiples of powers of two, so that each sum is exact."""
    first, second, last = dtypes
    a = np.rint(abs(floats(2, 5, 7)) * 8).astype(first)
    b = (np.rint(floats(7, 3) * 8) / 4).astype(second)
    zeros = [np.array(number, dtype) for number, dtype in zip((2, 0, 1), dtypes, strict=True)]
    columns = f32([0.5, 2, 64])
    operands = a, f32(0.25), zeros[0], Fixed(b), columns, zeros[1], f32(0.5), zeros[2]
    steps = (f32(a) - 2) * 0.25 @ (f32(b) * columns) / 0.5
    info = np.iinfo(last) if last is np.int8 else ml_dtypes.finfo(last)
    level = (np.rint(steps) if last is np.int8 else steps) + 1
    expected = level.clip(float(info.min), float(info.max)).astype(last)
    assert_identical(run_node("QLinearMatMul", *operands, opset=21), expected)
