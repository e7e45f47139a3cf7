"""Floats of at most 8 bits and integers of fewer: in files, in casts, and at a call's edge."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import thunkline as tl
from support import assert_same, f32, i64, run_python, task_names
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
    TYPES,
    UINT4,
    assert_identical,
    code,
    peer_results,
    some,
)
from thunkline.errors import InputError, ModelError, ThunklineError

EVERY_BYTE = np.arange(256, dtype=np.uint8)
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def cast(x, dtype, **attributes):
    return run_node("Cast", x, to=code(dtype), opset=OPSET, **attributes)


def peer_cast(x, dtype, **attributes):
    """As float32, which ONNX Runtime can give to Python."""
    nodes = [node("Cast", "x", "n", to=code(dtype), **attributes), node("Cast", "n", "y", to=1)]
    return peer_results(make_model(nodes, {"x": x}, "y", opset=OPSET), {"x": x})[0]


def hard_floats(dtype):
    """Every float16, so each tie of each type, with its neighbours in `dtype`; and the extremes."""
    info, x = np.finfo(dtype), EVERY_HALF.astype(dtype)
    ends = np.array([info.max, info.smallest_normal, info.smallest_subnormal, 2**16, 1e9], dtype)
    return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf), ends, -ends])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_byte_widens_as_in_ml_dtypes(dtype):
    x = EVERY_BYTE.view(dtype)
    for operand in x, Fixed(some(dtype, 2000)):
        given = operand.array if isinstance(operand, Fixed) else x
        assert_identical(cast(operand, np.float32), f32(given))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_as_in_ml_dtypes_and_onnx_runtime(dtype):
    x, largest = hard_floats(np.float32), float(ml_dtypes.finfo(dtype).max)
    for saturate, bounded in (0, x), (1, x.clip(-largest, largest)):
        result = cast(x, dtype, saturate=saturate)
        assert result.dtype == dtype
        assert_same(result.view(np.uint8), bounded.astype(dtype).view(np.uint8))
        if dtype in FLOAT8:
            # Without saturation, ONNX Runtime departs from ONNX's table just past the largest.
            kept = slice(None) if saturate else (abs(x) <= largest) | (abs(x) >= 2 * largest)
            assert_identical(f32(result)[kept], peer_cast(x[kept], dtype, saturate=saturate))


@pytest.mark.parametrize("dtype", [E4M3, FLOATS[-1]], ids=str)
def test_a_double_is_rounded_once(dtype):
    x = hard_floats(np.float64)
    assert_identical(cast(x, dtype, saturate=0), x.astype(dtype))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_powers_of_two_round_as_in_onnx_runtime(round_mode, saturate):
    quarters = np.arange(1 << 11, dtype=np.int64) << 21
    x = (quarters[:, None] + [-1, 0, 1]).astype(np.uint32).view(np.float32).ravel()
    attributes = {"round_mode": round_mode, "saturate": saturate}
    assert_identical(f32(cast(x, E8M0, **attributes)), peer_cast(x, E8M0, **attributes))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_around_and_floats_round_to_even(dtype):
    whole = np.arange(-300, 300, dtype=np.int32)
    assert_identical(f32(cast(whole, dtype)), peer_cast(whole, dtype))
    info, x = ml_dtypes.iinfo(dtype), f32(EVERY_HALF)
    is_inside = (info.min <= np.rint(x)) & (np.rint(x) <= info.max)
    result = cast(x, dtype)
    assert_identical(result, np.where(is_inside, np.rint(x), 0).astype(np.int8).astype(dtype))
    # ONNX Runtime takes a tie away from zero.
    is_plain = is_inside & (abs(x) % 1 != 0.5)
    assert_same(f32(result)[is_plain], peer_cast(x[is_plain], dtype))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (E5M2, E4M3),
        (INT4, UINT4),
        (INT4, E4M3),
        (INT4, np.int64),
        (E4M3, bool),
        (bool, UINT4),
        (np.int8, E5M2),
        (E8M0, ml_dtypes.bfloat16),
    ],
)
def test_other_pairs_of_types_go_by_their_values(source, target):
    x = EVERY_BYTE % 2 == 0 if source is bool else EVERY_BYTE.view(source)
    exact = x.astype(np.int8 if source == INT4 else np.float32)
    result = run_node("CastLike", x, np.zeros(1, target), saturate=0, opset=OPSET)
    assert_identical(result, exact.astype(target))


def test_a_conversion_is_one_loop():
    nodes = [
        node("Cast", "x", "n", to=code(INT4)),
        node("Cast", "n", "w", to=1),
        node("Exp", "w", "y"),
    ]
    x = f32([1, -2, 3])
    model = tl.load(make_model(nodes, {"x": x}, "y", opset=OPSET))
    assert_same(model(x), np.exp(x))
    assert len(task_names(model, x)) == 1


def test_bits_are_kept_only_between_types_of_one_width():
    x, float4 = np.arange(-8, 8).astype(INT4), np.dtype(ml_dtypes.float4_e2m1fn)
    result = run_node("BitCast", Fixed(x), to=code(float4), opset=26)
    assert result.dtype == float4 and result.tobytes() == x.tobytes()
    with pytest.raises(InputError, match="uint8 has another width"):
        run_node("BitCast", x, to=TensorProto.UINT8, opset=26)


@pytest.mark.parametrize("dtype", [E5M2, FLOAT8[1]], ids=str)
def test_nans_and_infinities_are_found(dtype):
    x = EVERY_BYTE.view(dtype)
    assert_same(run_node("IsNaN", x), np.isnan(f32(x)))
    assert_same(run_node("IsInf", x, detect_positive=0), np.isneginf(f32(x)))


def test_dropout_scales_8_bit_floats():
    x = np.full(200, 3, E4M3)
    y, kept = run_node("Dropout", x, np.array(0.5, E5M2), np.array(True), outputs=2, opset=22)
    assert 50 < kept.sum() < 150
    assert_identical(y, (kept * 6).astype(E4M3))


def constant_model(tensor):
    model = make_model([node("Identity", "w", "y")], {}, "y", opset=OPSET)
    model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_tensors_load_from_each_form_and_survive_pickling(dtype):
    for shape in (), (0,), (7,), (3, 1667):
        x = some(dtype, *shape)
        raw, external = numpy_helper.from_array(x, "w"), numpy_helper.from_array(x, "w")
        onnx.external_data_helper.set_external_data(external, "data", offset=3)
        external.ClearField("raw_data")
        typed = helper.make_tensor("w", code(dtype), shape, x.ravel())
        files = {"data": b"\xff" * 3 + raw.raw_data + b"\xff"}
        for tensor, expected in (raw, x), (external, x), (typed, numpy_helper.to_array(typed)):
            model = tl.load(constant_model(tensor), external_data=files)
            assert_identical(model(), expected)
        assert_identical(pickle.loads(pickle.dumps(model))(), expected)


@pytest.mark.parametrize(
    ("dtype", "fields", "problem"),
    [
        (INT4, {"raw_data": bytes(5)}, "5 bytes, not 3"),
        (INT4, {"int32_data": [1, 2]}, "2 bytes, not 3"),
        (E4M3, {"int32_data": [1, 2, 3, 4, 256]}, "outside -128 to 255"),
        (FLOATS[-1], {"int32_data": [1, 2, 3, 4, 64]}, "outside 0 to 63"),
        (INT4, {"data_location": 1, "external_data": [{"key": "location", "value": "f"}]}, "hold"),
    ],
)
def test_damaged_tensors_are_refused(dtype, fields, problem):
    tensor = TensorProto(name="w", data_type=code(dtype), dims=[5], **fields)
    with pytest.raises(ModelError, match=f'tensor "w": expected data for {dtype}.*{problem}'):
        tl.load(constant_model(tensor), external_data={"f": bytes(2)})


def moving_model(dtype):
    body = helper.make_graph(
        [node("Transpose", "s", "next"), node("Identity", "s", "row")],
        "body",
        [helper.make_empty_tensor_value_info(name) for name in ("i", "on", "s")],
        [helper.make_empty_tensor_value_info(name) for name in ("on", "next", "row")],
    )
    nodes = [
        node("Transpose", "w", "t"),
        node("ConstantOfShape", "shape", "c", value=numpy_helper.from_array(some(dtype, 1))),
        node("Concat", "x t c", "joined", axis=0),
        node("Gather", "joined rows", "taken"),
        node("Pad", "taken pads", "padded"),
        node("Loop", "trips true padded", "last all", body=body),
        node("Flatten", "all", "y"),
    ]
    constants = {"shape": i64([2, 3]), "pads": i64([0, 1, 0, 0]), "trips": i64(3), "true": True}
    feeds = {"x": some(dtype, 3, 4).T, "rows": i64([7, 0, -3, 2])}
    return make_model(nodes, feeds, "y", constants | {"w": some(dtype, 3, 2)}, OPSET), feeds


@pytest.mark.parametrize("dtype", [INT4, E5M2], ids=str)
def test_elements_move(dtype, options):
    model, feeds = moving_model(dtype)
    weights, fill = some(dtype, 3, 2).T, np.broadcast_to(some(dtype, 1), (2, 3))
    padded = np.pad(
        f32(np.concatenate([feeds["x"], weights, fill]))[feeds["rows"]], [(0, 0), (1, 0)]
    )
    expected = np.stack([padded, padded.T, padded]).reshape(3, 16).astype(dtype)
    executable = tl.load(model, **options)
    executable.compile()
    assert_identical(executable(**feeds), expected)


def test_a_gpu_moves_and_converts_them():
    nodes = [
        node("Gather", "x rows", "taken"),
        node("Cast", "taken", "y", to=code(E4M3)),
        node("Cast", "taken", "z", to=code(INT4)),
    ]
    feeds = {"x": EVERY_BYTE.view(E5M2), "rows": np.arange(256)[::-3]}
    model = make_model(nodes, feeds, "y z", opset=OPSET)
    results = tl.load(model, device="cuda", strict=True)(**feeds)
    assert_identical(results[0], ReferenceEvaluator(model).run(None, feeds)[0])
    assert_identical(results[1], tl.load(model)(**feeds)[1])


def test_a_warm_call_tells_the_types_apart():
    x = some(INT4, 5)
    model = tl.load(one_node("Identity", x, opset=OPSET)[0])
    assert_identical(model(x), x)
    assert_identical(model(x, out=np.zeros(5, INT4)), x)
    with pytest.raises(InputError, match=r"expected int4\[n\], got uint4\[5\]"):
        model(x.view(UINT4))
    with pytest.raises(InputError, match=r"expected int4\[5\], got uint4\[5\]"):
        model(x, out=np.zeros(5, UINT4))
    assert_identical(model([-8, 7]), np.array([-8, 7], INT4))
    for misfit in [8], [1.5]:
        with pytest.raises(InputError, match="expected int4"):
            model(misfit)


@pytest.mark.parametrize("dtype", [INT4, E5M2], ids=str)
@pytest.mark.parametrize(
    ("operator", "count"),
    [("Add", 2), ("Less", 2), ("Relu", 1), ("MatMul", 2), ("ReduceSum", 1), ("MatMulInteger", 2)],
)
def test_arithmetic_is_refused(operator, count, dtype):
    for operand in some(dtype, 2, 2), Fixed(some(dtype, 2, 2)):
        with pytest.raises(ThunklineError, match=f"{operator} .*kernel.* {dtype}"):
            run_node(operator, *[operand] * count, opset=OPSET)


def test_pooling_is_refused():
    with pytest.raises(InputError, match="no kernel for float8_e4m3fn"):
        run_node("MaxPool", some(E4M3, 1, 1, 4), kernel_shape=[2])


def test_a_function_moves_them_and_passes_them_to_a_model():
    moved = tl.jit(lambda x: np.concatenate([x.T[::-1], x.T]))
    for dtype in INT4, UINT4, E5M2:
        x = some(dtype, 3, 4)
        assert_identical(moved(x), np.concatenate([x.T[::-1], x.T]))
    x = EVERY_BYTE.view(INT4)
    widen = tl.load(one_node("Cast", x, to=1, opset=OPSET)[0])
    assert_same(tl.jit(lambda y: widen(y) + widen(x))(x), 2 * f32(x))


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_numpy_computes_with_them_as_it_does_untraced():
    x = np.array([7, 6, -8], INT4)
    functions = (lambda x: x * 2.5), (lambda x: x.conj()), (lambda x: x.astype(np.float32))
    for function in *functions, (lambda x: x + x), (lambda x: np.asarray(x[0] + x[1])):
        assert_identical(tl.jit(function)(x), function(x))


def test_a_dump_holds_their_bytes(tmp_path):
    x = some(E5M2, 5)
    tl.load(one_node("Concat", x, x, axis=0)[0], dump=tmp_path, check_finite=True)(x, x)
    [path] = tmp_path.glob("*.output0.npy")
    assert_identical(np.load(path).view(E5M2), np.tile(x, 2))


def test_a_gathered_table_stays_a_byte_wide_and_comes_back_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("THUNKLINE_VERIFY")  # Verifying passes by the cache.
    table, rows = some(INT4, 4096, 256), i64([4095, 0, 17])
    nodes = [node("Gather", "table rows", "t"), node("DequantizeLinear", "t scale", "y")]
    model = make_model(nodes, {"rows": rows}, "y", {"table": table, "scale": f32(0.5)}, OPSET)
    onnx.save(model, path := tmp_path / "table.onnx")
    assert table.size <= tl.load(path).memory(rows).weights["cpu"] < 1.1 * table.size
    script = f"""
        import sys, numpy as np, thunkline as tl
        print(tl.load({str(path)!r})(np.array({rows.tolist()})).tolist())
        print("thunkline.graph.onnx_import" in sys.modules)
    """
    assert_same(tl.load(path)(rows), f32(table[rows]) / 2)
    assert run_python(script).splitlines() == [str((f32(table[rows]) / 2).tolist()), "False"]
