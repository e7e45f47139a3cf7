"""ONNX's operators beside ONNX Runtime, and models that must be refused."""

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64, task_names
from support.graphs import Fixed, assert_like_peer, make_graph, make_model, node, one_node, run_node

X, Y, T, IMAGE = floats(4, 6), floats(4, 6, seed=1), floats(2, 3, 4), floats(2, 4, 7, 6)
UNIT, INTS, BITS = np.tanh(X), np.int32(X * 9), np.uint32(abs(Y) * 5)


def case(operator, *operands, outputs=1, opset=20, **attributes):
    return pytest.param(operator, operands, outputs, opset, attributes, id=f"{operator}-{opset}")


CASES = [
    *(
        case(name, X)
        for name in [
            "Abs",
            "Neg",
            "Exp",
            "Tanh",
            "Erf",
            "Sigmoid",
            "Floor",
            "Ceil",
            "Round",
            "Sign",
            "Relu",
            "Identity",
        ]
    ),
    *(
        case(name, X)
        for name in [
            "Sin",
            "Cos",
            "Tan",
            "Sinh",
            "Cosh",
            "Atan",
            "Asinh",
            "Reciprocal",
            "Softplus",
            "Softsign",
        ]
    ),
    *(
        case(name, X)
        for name in [
            "LeakyRelu",
            "Elu",
            "Selu",
            "Gelu",
            "HardSigmoid",
            "HardSwish",
            "Mish",
            "Size",
            "Shape",
        ]
    ),
    *(case(name, UNIT) for name in ["Asin", "Acos", "Atanh"]),
    *(case(name, abs(X) + 1) for name in ["Sqrt", "Log", "Acosh", "ReduceLogSum"]),
    *(
        case(name, X, Y[0])
        for name in [
            "Add",
            "Sub",
            "Mul",
            "Div",
            "PRelu",
            "Less",
            "LessOrEqual",
            "Greater",
            "GreaterOrEqual",
        ]
    ),
    *(case(name, X, Y, X[0]) for name in ["Max", "Min", "Sum", "Mean"]),
    *(case(name, X > 0, Y > 0) for name in ["And", "Or", "Xor", "Equal"]),
    *(case(f"Bitwise{name}", INTS, INTS[::-1]) for name in ["And", "Or", "Xor"]),
    *(
        case(f"Reduce{name}", T, Fixed([0, -1]))
        for name in ["Sum", "Prod", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
    ),
    case("Not", X > 0),
    case("BitwiseNot", INTS),
    case("BitShift", BITS, BITS, direction="LEFT"),
    case("IsNaN", f32([np.nan, 1])),
    case("IsInf", f32([np.inf, -np.inf, 0]), detect_negative=0),
    case("Mod", X, Y, fmod=1),
    case("Pow", X, Fixed(2, np.int64)),
    case("Pow", abs(INTS), Fixed(0.5, np.float32)),
    case("Where", X > 0, X, Y[0]),
    case("Gelu", X, approximate="tanh"),
    case("Cast", X * 50, to=onnx.TensorProto.INT16),
    case("CastLike", INTS, X),
    case("Clip", X, None, f32(0.5)),
    case("Clip", X, min=-0.5, max=0.2, opset=9),
    case("ReduceMean", T, axes=[1], keepdims=0, opset=11),
    case("ReduceSum", T, noop_with_empty_axes=1),
    case("ReduceSum", T, i64([1])),
    case("ReduceMean", INTS, Fixed([1])),
    case("ArgMax", np.round(X), axis=1, select_last_index=1),
    case("ArgMin", X, keepdims=0),
    case("Dropout", X),
    case("Constant", value_floats=[1.0, 2.0]),
    case("ConstantOfShape", i64([2, 3])),
    case("Shape", T, start=-2),
    case("Range", i64(9), i64(-2), i64(-3)),
    case("Range", f32(0), f32(2), f32(0.25)),
    case("Reshape", T, i64([0, -1])),
    case("Reshape", T, Fixed([-1, 2, 2])),
    case("Flatten", T, axis=2),
    case("Squeeze", X[None, :1]),
    case("Unsqueeze", X, Fixed([-1, 0])),
    case("Unsqueeze", X, axes=[1], opset=11),
    case("Transpose", T),
    case("Transpose", T, perm=[1, 0, 2]),
    case("Expand", X[:, :1], i64([2, 1, 3])),
    case("Tile", X, i64([2, 3])),
    case("Concat", X, Y[:, :2], axis=-1),
    case("Trilu", T, i64(1), upper=0),
    case("Split", X, i64([1, 5]), axis=1, outputs=2),
    case("Split", floats(7), num_outputs=3, outputs=3),
    case("Slice", X, i64([1, -1]), i64([99, 0]), Fixed([0, 1]), i64([2, -2])),
    case("Slice", X, starts=[1], ends=[-1], axes=[1], opset=9),
    case("Slice", X, i64([-99]), i64([-99]), None, i64([-1])),
    case("Gather", T, np.int32([[2, -1]]), axis=1),
    case("GatherElements", T, i64([[[2, 0], [1, -1]]]), axis=1),
    case("Pad", X, i64([1, -2, 0, 3]), f32(7)),
    case("Pad", X, pads=[0, 2, 1, 0], mode="edge", opset=9),
    case("Pad", X, Fixed([2, 3]), None, Fixed([-1]), mode="reflect"),
    case("Pad", X, Fixed([1, 2, 3, 0]), mode="wrap"),
    case("MatMul", T, X),
    case("MatMul", INTS, INTS.T),
    case("MatMul", X[0], Fixed(Y.T)),
    case("Gemm", X, Fixed(Y), Y[:, 0], transB=1, alpha=0.5, beta=2.0),
    case("Gemm", X, Y, transA=1),
    case("Conv", T, Fixed(floats(5, 3, 2)), Fixed(floats(5)), pads=[1, 2], strides=[2]),
    case("Conv", IMAGE, floats(6, 4, 3, 2), dilations=[2, 1], pads=[1, 0, 1, 1]),
    case("Conv", IMAGE, Fixed(floats(6, 2, 2, 3)), group=2, auto_pad="SAME_LOWER", strides=[1, 2]),
    case("Conv", IMAGE, Fixed(floats(4, 1, 3, 3)), group=4, auto_pad="SAME_UPPER", strides=[2, 2]),
    case("Softmax", T, axis=1),
    case("Softmax", T, opset=11),
    case("LogSoftmax", T),
    case("LayerNormalization", T, T[0], T[1], axis=1, outputs=3),
    case("BatchNormalization", IMAGE, X[:, 0], X[:, 1], X[:, 2], abs(X[:, 3])),
    case("BatchNormalization", IMAGE, *floats(4, 4, 7, 6) ** 2, spatial=0, opset=7),
    case("BatchNormalization", X, *Y**2, training_mode=1, momentum=0.7, outputs=3),
    case("GroupNormalization", IMAGE, X[0, :2], X[1, :2], num_groups=2, opset=18),
    case("SimplifiedLayerNormalization", T, T[0, 0], axis=-1, epsilon=0.1),
    case("LRN", IMAGE, size=3, alpha=0.5, beta=0.6),
    case("Hardmax", T, opset=11),
    case("OneHot", i64([[0, -1], [7, 2]]), f32(3), f32([2, 5]), axis=1),
    case("DepthToSpace", IMAGE, blocksize=2, opset=9),
    case("CumSum", floats(3, 40, 19), Fixed(1), exclusive=1, reverse=1),
    case("CumSum", np.zeros((0, 3), np.float32), Fixed(0)),
    case("GatherND", T, i64([[[-1], [0]], [[2], [1]]]), batch_dims=1),
    case("ScatterND", floats(3, 40), i64([[1], [-2], [0]]), floats(3, 40, seed=1), reduction="add"),
    case("ScatterElements", X, i64([[1, 1, -1]]), Y[:1, :3], axis=1, reduction="max"),
    case("MatMulInteger", np.uint8(BITS), np.int8(INTS.T), Fixed(9, np.uint8), np.int8(INTS[:, 0])),
    case("QuantizeLinear", X * 1e12, f32([0.5, 1e10, 1e11, 2]), np.int8([0, 1, -9, 3]), axis=0),
    case("GridSample", IMAGE, floats(2, 5, 3, 2) * 2, mode="cubic", padding_mode="reflection"),
    case("GridSample", IMAGE, floats(2, 5, 3, 2), padding_mode="border", align_corners=1),
    case("STFT", floats(2, 40, 1), Fixed(3), floats(10)),
    case("ThresholdedRelu", X, alpha=0.3, opset=10),
    case("MeanVarianceNormalization", IMAGE, opset=9),
    case("GlobalAveragePool", IMAGE),
    case("GlobalMaxPool", IMAGE),
]


@pytest.mark.parametrize(("operator", "operands", "outputs", "opset", "attributes"), CASES)
def test_operators_agree_with_onnx_runtime(operator, operands, outputs, opset, attributes):
    assert_like_peer(*one_node(operator, *operands, outputs=outputs, opset=opset, **attributes))


def test_shape_arithmetic_launches_nothing(options):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "batch"),
        node("ReduceProd", "shape", "count"),
        node("Cast", "count", "real", to=onnx.TensorProto.FLOAT),
        node("Div", "real two", "half"),
        node("Cast", "half", "whole", to=onnx.TensorProto.INT64),
        node("Div", "whole batch", "rest"),
        node("Concat", "batch rest minus", "target", axis=0),
        node("Neg", "x", "negated"),
        node("Reshape", "negated target", "y"),
    ]
    constants = {"zero": i64([0]), "two": f32(2), "minus": i64([-1])}
    model = tl.load(make_model(nodes, {"x": T}, "y", constants), optimize=options["optimize"])
    assert task_names(model, T) == ["negative"]
    for x in T, floats(5, 1, 6):
        assert_same(model(x), -x.reshape(len(x), -1, 2))


def test_an_epilogue_takes_operands_of_any_dtype():
    nodes = [node("MatMul", "t x", "product"), node("Where", "mask product zero", "y")]
    feeds = {"t": T, "mask": Y[0] > 0}
    model = make_model(nodes, feeds, "y", {"x": X, "zero": f32(0)})
    assert_like_peer(model, feeds)
    assert task_names(tl.load(model), *feeds.values()) == ["MatMul + where"]


def branching_model():
    branches = {
        "then_branch": make_graph([node("Neg", "x", "a")], {}, "a"),
        "else_branch": make_graph([node("ReduceSum", "x", "b", keepdims=0)], {}, "b"),
    }
    nodes = [node("Less", "mode five", "low"), node("If", "low", "y", **branches)]
    return make_model(nodes, {"x": X, "mode": i64(0)}, "y", {"five": i64(5)})


def test_a_host_input_chooses_a_branch_and_each_compiles_once(forbid_compiling):
    model = tl.load(branching_model())
    for mode in 0, 9, 1, 7, 4:
        assert_same(model(X, mode), -X if mode < 5 else X.sum())
        if mode == 9:
            forbid_compiling()
    assert_same(model(X, i64(0), out=np.empty_like(X)), -X)
    assert_same(model(X, i64(9), out=f32(0)), X.sum())


def test_explain_asks_for_the_value_that_chooses_a_branch():
    model = tl.load(branching_model())
    for _ in range(2):
        with pytest.raises(tl.ThunklineError, match='input "mode" decides'):
            model.explain(tl.like(X), tl.desc((), np.int64))
        model(X, 0)


def test_only_positive_declared_sizes_constrain():
    inputs = {"a": (np.float32, ["n", 6]), "b": (np.float32, ["n", -1])}
    model = make_model([node("Concat", "a b", "y", axis=0)], inputs, "y")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 2, 3]))
    loaded = tl.load(model)
    assert_same(loaded(X, Y[:1]), np.concatenate([X, Y[:1]]))
    assert [(port.name, port.shape) for port in loaded.inputs] == [
        ("a", ("n", 6)),
        ("b", ("n", None)),
    ]
    with pytest.raises(
        tl.ThunklineError, match=r'input "a": expected float32\[n,6\], got float32\[4,5\]'
    ):
        loaded(X[:, :5].copy(), Y[:, :5].copy())


def test_nodes_may_come_before_those_that_they_read():
    inner = make_graph([node("Neg", "late", "last")], {}, "last")
    nodes = [
        node("If", "yes", "chosen", then_branch=inner, else_branch=inner),
        node("Add", "chosen late", "y"),
        node("Abs", "y", "last"),
        node("Exp", "later", "late"),
        node("Neg", "x", "later"),
    ]
    assert_same(tl.load(make_model(nodes, {"x": X}, "chosen", {"yes": True}))(X), -np.exp(-X))
    with pytest.raises(tl.ThunklineError, match="no input, initializer or earlier node is named"):
        tl.load(make_model([node("Neg", "a", "y"), node("Neg", "y", "a")], {}, "y"))()


def test_sequences_inside_a_graph_agree_with_onnx_runtime():
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SplitToSequence", "x four", "parts", axis=1),
        node("SequenceErase", "rows minus", "fewer"),
        node("SequenceAt", "rows minus", "row"),
        node("SequenceInsert", "fewer row zero", "moved"),
        node("ConcatFromSequence", "moved", "stacked", axis=-1, new_axis=1),
        node("SequenceLength", "parts", "count"),
        node("SequenceAt", "parts minus", "rest"),
        node("SequenceConstruct", "rest x", "both"),
        node("ConcatFromSequence", "both", "joined", axis=1),
    ]
    constants = {"four": i64(4), "minus": i64(-1), "zero": i64(0)}
    model = make_model(nodes, {"x": X}, "stacked count joined", constants)
    executable = tl.load(model, debug=True)
    for x in X, floats(4, 7), floats(2, 9):
        assert_like_peer(model, {"x": x}, executable)


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (node("Neg", "s", "y"), "no kernel for a sequence as input 0"),
        (node("SequenceInsert", "s x", "y"), 'output "y": expected a tensor, got a sequence'),
        (node("SequenceErase", "s", "y"), "out of range for a sequence of 0"),
        (node("SequenceLength", "x", "y"), "expected a sequence as input 0"),
    ],
)
def test_a_sequence_is_never_taken_for_a_tensor(reader, message):
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(make_model([node("SequenceEmpty", "", "s"), reader], {"x": X}, "y"))(X)


def test_an_input_declared_without_axes_may_have_some():
    model = make_model([node("Neg", "x", "y")], {"x": (np.float32, [])}, "y")
    assert_like_peer(model, {"x": X})


def test_an_old_opset_does_for_operators_that_have_not_changed():
    model, feeds = one_node("Not", X > 0, opset=1)
    assert_same(tl.load(model)(**feeds), X <= 0)
    with pytest.raises(tl.ThunklineError, match="Add: expected opset 7 or later, got 6"):
        tl.load(one_node("Add", X, Y, opset=6)[0])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_are_read(indices):
    model, parts = make_model([], {}, "w"), (f32([7, 8]), i64(indices))
    tensors = (onnx.numpy_helper.from_array(part, "w") for part in parts)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*tensors, [2, 3]))
    assert_same(tl.load(model)(), f32([[0, 7, 0], [0, 0, 8]]))


def test_a_model_loads_from_a_path_bytes_or_a_proto(tmp_path):
    model, path = make_model([node("Neg", "x", "y")], {"x": X}, "y"), tmp_path / "modèle 1.txt"
    path.write_bytes(model.SerializeToString())
    for source in path, str(path), path.read_bytes(), model:
        assert_same(tl.load(source)(X), -X)


def test_all_unsupported_operators_are_listed_at_once():
    inner = make_graph([node("ImageDecoder", "x", "d")], {}, "d")
    nodes = [
        node("ImageDecoder", "x", "a"),
        node("Frob", "a", "b", domain="acme"),
        node(
            "If",
            "b",
            "y",
            then_branch=inner,
            else_branch=make_graph([node("MaxRoiPool", "x", "s")], {}, "s"),
        ),
    ]
    listed = r"ImageDecoder \(2x\), MaxRoiPool \(1x\), acme::Frob \(1x\)"
    with pytest.raises(tl.ThunklineError, match=listed):
        tl.load(make_model(nodes, {"x": X}, "y"))


@pytest.mark.parametrize("contents", [b"", b"not a model", bytes(range(256)), None])
def test_a_file_that_is_no_model_is_named(tmp_path, contents):
    path = tmp_path / "broken.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(
        tl.ThunklineError, match=r"broken\.onnx: (expected an ONNX model|cannot be read)"
    ):
        tl.load(path)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (
            node("MatMul", "x x", "y", name="layer0/query"),
            r'MatMul "layer0/query": inner sizes differ: '
            r"input 0 is float32\[4,6\], "
            r"input 1 is float32\[4,6\]",
        ),
        (node("Add", "x ints", "y"), "dtypes differ"),
        (node("Add", "x nothing", "y"), "is named 'nothing'"),
        (node("Add", "x", "y"), "expected 2 operands"),
        (node("Concat", "x x", "y"), "expected attribute axis"),
        (node("Transpose", "x", "y", perm=[0, 0]), "not a permutation of 2 axes"),
        (node("Transpose", "x", "y", perm=1), "attributes are invalid"),
        (node("Exp", "ints", "y"), "kernels for floats; none for int32"),
        (node("Cast", "x", "y", to=99), "99"),
        (node("Pad", "x pads", "y", mode="spiral"), "mode='spiral'"),
        (node("Split", "x pads", "y"), "do not add up"),
        (node("Einsum", "x x", "y", equation="ij,jk"), "sizes 6 and 4 do not broadcast"),
        (node("Einsum", "x", "y", equation="ijk"), "do not fit the operands' ranks"),
        (node("Einsum", "x", "y", equation="ij->k"), "must be an operand's"),
        (node("Einsum", "x", "y", equation="i.j"), "expected a form such as"),
        (node("ScatterElements", "x ints x", "y"), "out of range for an axis of size 4"),
        (node("ScatterND", "x pads x", "y"), "the indices are too long"),
        (node("BitCast", "x", "y", to=onnx.TensorProto.INT8), "int8 has another width"),
    ],
)
def test_a_broken_node_is_named(broken, message):
    model = make_model([broken], {"x": X}, "y", {"ints": INTS, "pads": i64([0, 1, 0, 1])})
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(model)(X)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint16", "int64", "uint64", "float16", "bfloat16", "float64", "complex64"],
)
def test_tensors_stored_as_lists_of_numbers_are_read(dtype):
    values = (abs(X) * 3).astype(dtype)
    model = make_model([], {}, "w")
    code = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    model.graph.initializer.append(onnx.helper.make_tensor("w", code, values.shape, values.ravel()))
    assert_same(tl.load(model)(), values)


@pytest.mark.parametrize(
    ("location", "offset", "message"),
    [
        ("../outside.bin", 0, "expected a file in the model's folder"),
        ("link.bin", 0, "expected a file in the model's folder"),
        ("absent.bin", 0, "is missing"),
        ("w.bin", 1, "does not hold that much at offset 1"),
    ],
)
@pytest.mark.posix
def test_external_data_must_be_whole_and_in_the_models_folder(tmp_path, location, offset, message):
    model, folder = make_model([], {}, "w", {"w": X}), tmp_path / "model"
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset)
    folder.mkdir()
    for path in tmp_path / "outside.bin", folder / "w.bin":
        path.write_bytes(X.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(folder / "m.onnx")
    with pytest.raises(tl.ThunklineError, match="load the model by its path"):
        tl.load(model)


@pytest.mark.posix
def test_a_model_and_its_data_may_both_be_links_into_another_folder(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    model = make_model([], {}, "w", {"w": X})
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin")
    blobs.mkdir(), snapshot.mkdir()
    for name, contents in ("m.onnx", model.SerializeToString()), ("w.bin", X.tobytes()):
        (blob := blobs / name.encode().hex()).write_bytes(contents)
        (snapshot / name).symlink_to(blob)
    assert_same(tl.load(snapshot / "m.onnx")(), X)


def test_an_empty_constant_is_reshaped_to_sizes_that_the_call_gives():
    assert run_node("Reshape", Fixed(floats(2, 3, 0)), i64([5, 0]), allowzero=1).shape == (5, 0)
