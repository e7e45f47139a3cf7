"""Convolution, pooling and resizing: ONNX's own cases, and layers beside ONNX Runtime."""

import functools
import importlib
import itertools

import numpy as np
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

import thunkline as tl
from support import assert_same, f32, floats, i64, run_python, task_names
from support.graphs import make_model, node, peer_session
from thunkline.jit_kernels.layouts.host import host

OPERATORS = "conv convtranspose maxpool averagepool lppool globalaveragepool globalmaxpool"


@functools.cache
def onnx_cases(operator):
    """Importing an operator's module adds its cases to a list."""
    importlib.import_module(f"{node_cases.__name__}.{operator}")
    cases = node_cases._NodeTestCases
    return [c for c in cases if [n.op_type.lower() for n in c.model.graph.node] == [operator]]


@pytest.mark.parametrize("operator", [*OPERATORS.split(), "maxunpool", "resize", "upsample"])
def test_onnx_cases(operator):
    assert onnx_cases(operator)
    for case in onnx_cases(operator):
        [(inputs, expected)] = case.data_sets
        results = tl.load(case.model, debug=True)(*inputs)
        for pair in zip(results if len(expected) > 1 else [results], expected, strict=True):
            np.testing.assert_allclose(*pair, case.rtol, 1e-5, err_msg=case.name, strict=True)


def model_of(nodes, x, opset=20, **constants):
    """From "x", of which only the channels are fixed, to "y"."""
    shape = ["n", x.shape[1], *"dhwv"[: x.ndim - 2]]
    return make_model(nodes, {"x": (x.dtype, shape)}, "y", constants, opset)


def agree(model, *images, **options):
    ours, peer = tl.load(model, **{"debug": True, "threads": 2} | options), peer_session(model)
    for x in images:
        [expected] = peer.run(None, {"x": x})
        assert_same(
            ours(x), expected, 2e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        )
    return ours


#: The shapes of the image and the weights, and the attributes.
CONVOLUTIONS = {
    "pointwise": ((2, 19, 5, 7), (70, 19, 1, 1), {}),
    "strided pointwise": ((1, 16, 9, 8), (48, 16, 1, 1), {"strides": [2, 3]}),
    "first layer": ((1, 3, 33, 47), (8, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "deep, in slabs": ((1, 130, 9, 11), (64, 130, 3, 3), {"pads": [1, 0, 2, 1]}),
    "dilated": ((2, 5, 13, 12), (30, 5, 3, 2), {"dilations": [3, 2], "auto_pad": "NOTSET"}),
    "same": ((1, 4, 10, 9), (5, 4, 4, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    "grouped": ((2, 12, 6, 7), (60, 4, 3, 3), {"group": 3, "pads": [1] * 4}),
    "multiplied depthwise": ((1, 3, 6, 7), (6, 1, 3, 3), {"group": 3}),
    "1-D": ((2, 7, 41), (20, 7, 5), {"strides": [3], "pads": [4, 1]}),
    "3-D": ((1, 3, 5, 6, 7), (17, 3, 2, 3, 3), {"pads": [1, 0, 1, 0, 1, 1]}),
    "depthwise": ((2, 40, 11, 37), (40, 1, 3, 3), {"group": 40, "pads": [1] * 4}),
    "depthwise 1-D": ((2, 19, 50), (19, 1, 13), {"group": 19, "pads": [9, 3], "dilations": [2]}),
    "depthwise 3-D": (
        (2, 5, 4, 9, 21),
        (5, 1, 3, 2, 3),
        {"group": 5, "pads": [1, 2, 3, 1, 0, 1], "strides": [2, 2, 2], "dilations": [1, 3, 1]},
    ),
    "winograd": ((2, 32, 13, 18), (48, 32, 3, 3), {"pads": [1, 0, 1, 2]}),
}
TRANSPOSED = {
    "doubling": ((2, 6, 4, 5), (6, 20, 2, 2), {"strides": [2, 2]}),
    "overlapping": (
        (1, 4, 5, 3),
        (4, 3, 3, 4),
        {"strides": [2, 3], "pads": [1, 3, 0, 2], "output_padding": [1, 2], "group": 2},
    ),
    "with gaps": ((1, 2, 6), (2, 3, 2), {"strides": [5], "dilations": [2]}),
    "same": ((1, 2, 3, 4, 3), (2, 2, 3, 3, 2), {"strides": [2, 1, 2], "auto_pad": "SAME_LOWER"}),
}


def layer(operator, image, weights, attributes):
    filters = weights[0] if operator == "Conv" else weights[1] * attributes.get("group", 1)
    x, nodes = floats(*image), [node(operator, "x w b", "y", **attributes)]
    return model_of(nodes, x, w=floats(*weights), b=floats(filters)), x


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(("Conv", *case), id=name) for name, case in CONVOLUTIONS.items()),
        *(pytest.param(("ConvTranspose", *case), id=name) for name, case in TRANSPOSED.items()),
    ],
)
def test_a_convolution_agrees_at_any_size_from_one_variant(case, options, forbid_compiling):
    model, x = layer(*case)
    ours = agree(model, x, **options)
    forbid_compiling()
    larger = floats(1, x.shape[1], *(size + 3 for size in x.shape[2:]))
    assert_same(ours(larger), peer_session(model).run(None, {"x": larger})[0], 1e-3)
    assert ours(x[:0]).shape == (0, *ours(x).shape[1:])


@pytest.mark.parametrize("name", ["grouped", "depthwise"])
def test_weights_may_be_inputs_of_any_size(name):
    image, weights, attributes = CONVOLUTIONS[name]
    feeds = {"x": floats(*image), "w": floats(*weights)}
    model = make_model([node("Conv", "x w", "y", **attributes)], feeds, "y")
    assert_same(tl.load(model, debug=True)(**feeds), peer_session(model).run(None, feeds)[0], 1e-4)


@pytest.mark.parametrize("name", ["grouped", "depthwise"])
def test_an_integer_convolution_is_exact(name):
    image, weights, attributes = CONVOLUTIONS[name]
    x, w = ((abs(floats(*shape)) * 99 % 256).astype(np.uint8) for shape in (image, weights))
    model = model_of(
        [node("ConvInteger", "x w zero", "y", **attributes)], x, w=w, zero=np.uint8(99)
    )
    assert any("Convolution" in task for task in task_names(agree(model, x), x))


def block(channels, dtype=np.float32):
    """A residual block with every kind of layer, and its constants."""
    nodes = [
        node("Conv", "x first", "a", pads=[1] * 4),
        node("BatchNormalization", "a scale shift shift scale", "b"),
        node("Relu", "b", "c"),
        node("Conv", "c depthwise shift", "d", pads=[1] * 4, group=channels),
        node("HardSwish", "d", "e"),
        node("Conv", "e square", "f", pads=[1] * 4),
        node("Add", "c f", "g"),
        node("Clip", "g low high", "h"),
        node("MaxPool", "h", "i", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("ConvTranspose", "i up", "j", strides=[2, 2]),
        node("BatchNormalization", "j scale shift shift scale", "k"),
        node("Relu", "k", "l"),
        node("Resize", "l _ twice", "m"),
        node("Concat", "m m", "n", axis=1),
        node("GlobalAveragePool", "n", "y"),
    ]
    constants = {
        "first": floats(channels, 2, 3, 3) / 4,
        "depthwise": floats(channels, 1, 3, 3) / 3,
        "square": floats(channels, channels, 3, 3) / channels,
        "up": floats(channels, channels, 2, 2) / 4,
        "scale": 1 + floats(channels) ** 2,
        "shift": floats(channels),
        "low": f32(-1),
        "high": f32(2),
    }
    constants = {name: data.astype(dtype) for name, data in constants.items()}
    return model_of(nodes, floats(1, 2, 1, 1, dtype=dtype), twice=f32([1, 1, 2, 2]), **constants)


@pytest.mark.parametrize("channels", [5, 32])
def test_a_block_agrees(channels, options):
    agree(block(channels), floats(2, 2, 17, 15), floats(1, 2, 3, 4), **options)


@pytest.mark.vector_width
def test_a_block_is_folded_and_stays_channels_last():
    names = task_names(tl.load(block(5)), floats(1, 2, 9, 9))
    assert [name for name in names if "Convolution" in name] == [
        "Convolution + clamp",
        "Convolution + multiply + add + maximum + minimum + multiply",
        "Convolution + residual + clamp",
        "Convolution + clamp",
    ]
    assert {name for name in names if "copy" in name} == {"copy (Interleave)"}


@pytest.mark.parametrize(
    ("between", "copies"),
    [
        ([node("Pad", "a pads one", "b")], {"a new array to update", "Update"}),
        ([node("InstanceNormalization", "a scales scales", "b")], set()),
        (
            [
                node("Reshape", "a flat", "s"),
                node("Neg", "s", "t"),
                node("Unsqueeze", "t two", "b"),
            ],
            set(),
        ),
        (
            [
                node("Reshape", "a split", "s"),
                node("Transpose", "s", "t", perm=[0, 2, 1, 3, 4]),
                node("Reshape", "t whole", "b"),
            ],
            {"a reshape that strides cannot express"},
        ),
        (
            [
                node("ReduceMean", "a space", "s", keepdims=0),
                node("Softmax", "s", "t"),
                node("Unsqueeze", "t space", "u"),
                node("Mul", "a u", "b"),
            ],
            set(),
        ),
    ],
    ids=["padding", "a norm", "flattening", "a channel shuffle", "a gate for each channel"],
)
def test_an_image_stays_channels_last_through(between, copies):
    x, first, last = floats(2, 6, 4, 5), node("Conv", "x w", "a"), node("Conv", "b v", "y", group=6)
    sizes = {"pads": [0, 0, 1, 2, 0, 0, 3, 1], "flat": [0, 6, -1], "two": [2], "space": [2, 3]}
    sizes |= {"split": [2, 2, 3, 4, 5], "whole": [2, 6, 4, 5]}
    constants = {name: i64(numbers) for name, numbers in sizes.items()}
    constants |= {"w": floats(6, 6, 1, 1), "v": floats(6, 1, 1, 3)}
    constants |= {"one": f32(1), "scales": floats(6)}
    model = make_model([first, *between, last], {"x": (x.dtype, x.shape)}, "y", constants)
    reasons = {copy.reason for copy in agree(model, x).explain(x).copies}
    assert reasons - {"poison", "an output needs memory of its own"} == copies


@pytest.mark.parametrize(
    ("pads", "fill", "is_folded"),
    [
        ([0, 0, 1, 2, 0, 0, 3, 0], 0, True),
        ([0, 0, -1, 2, 0, 0, 3, -2], 0, True),
        ([0, 0, 1, 2, 0, 0, 3, 0], 2, False),
        ([1, 0, 1, 2, 0, 0, 3, 0], 0, False),
    ],
)
@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("is_first", [True, False])
def test_zeros_around_an_image_become_the_convolutions_own(pads, fill, is_folded, groups, is_first):
    x = floats(2, 32, 17, 18)
    nodes = [
        node("Identity", "x", "a") if is_first else node("Conv", "x v", "a"),
        node("Pad", "a pads fill", "b"),
        node("Conv", "b w", "y", group=groups, pads=[1, 0, 0, 1]),
    ]
    weights = {"v": floats(32, 32, 1, 1), "w": floats(32, 32 // groups, 3, 3)}
    model = model_of(nodes, x, pads=i64(pads), fill=f32(fill), **weights)
    names = task_names(agree(model, x, floats(1, 32, 3, 4)), x)
    assert ("copy (Update)" not in names) == is_folded


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float16, 2e-2)])
def test_a_block_takes_other_floats(dtype, tolerance):
    x = floats(1, 2, 6, 5)
    actual = tl.load(block(5, dtype), debug=True)(x.astype(dtype))
    assert_same(actual, tl.load(block(5))(x).astype(dtype), tolerance)


def test_a_block_runs_on_a_gpu(options):
    x = floats(1, 2, 3, 2)
    model = agree(block(2), x, device="cuda", **options)
    assert all("copy" in task.name for task in model.explain(x).tasks if task.stream == "cpu")


@pytest.mark.parametrize(
    "after",
    [
        [node("Relu", "c", "r"), node("Add", "r c", "y")],
        [node("Relu", "c", "r"), node("Mul", "r channels", "y")],
        [node("Add", "c x", "r"), node("Mul", "r channels", "y")],
        [node("Sub", "channels c", "y")],
        [node("Mul", "c columns", "y")],
        [node("Mul", "c infinity", "y")],
        [node("Min", "c low", "r"), node("Max", "r high", "y")],
    ],
    ids=["shared", "past a clamp", "past a residual", "reversed", "by column", "inf", "crossed"],
)
def test_what_cannot_be_folded_is_not(after):
    x, nodes = floats(1, 4, 4, 4), [node("Conv", "x w", "c"), *after]
    numbers = {"infinity": f32(np.inf), "low": f32(-1), "high": f32(1)}
    arrays = {"w": floats(4, 4, 1, 1), "channels": floats(4, 1, 1), "columns": floats(4)}
    model = model_of(nodes, x, **numbers, **arrays)
    assert_same(tl.load(model)(x), ReferenceEvaluator(model).run(None, {"x": x})[0], 1e-5)


@pytest.mark.parametrize("name", ["winograd", "depthwise", "grouped"])
def test_a_nan_or_an_infinity_reaches_only_its_own_windows(name):
    model, x = layer("Conv", *CONVOLUTIONS[name])
    ours, spoilt = agree(model, x), x.copy()
    spoilt[0, 1, 0, 0], spoilt[1, 2, 5, 6] = np.nan, np.inf
    agree(model, spoilt, x)
    assert any("Winograd in" in task for task in task_names(ours, x)) == (name == "winograd")


@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        ((3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
        ((1, 5), {"strides": [2, 3], "pads": [0, 4, 0, 3]}),
        ((3, 2), {"dilations": [2, 3]}),
        ((3, 4), {"strides": [2, 4], "dilations": [3, 6], "group": 2}),
    ],
    ids=str,
)
def test_a_transposed_convolution_keeps_a_nan_in_its_window(window, attributes):
    model, x = layer("ConvTranspose", (2, 4, 6, 7), (4, 3, *window), attributes)
    spoilt = x.copy()
    spoilt[0, 1, 2, 3], spoilt[1, 2, 5, 0] = np.nan, np.inf
    agree(model, spoilt, x)


@pytest.mark.parametrize("outlier", [-9999, 1e6])
def test_an_outlier_costs_other_windows_no_accuracy(outlier, options):
    model, x = layer("Conv", (1, 32, 32, 32), (32, 32, 3, 3), {"pads": [1] * 4})
    ours, peer = tl.load(model, **options), peer_session(model)
    for row, column in itertools.product([0, 13, 14, 15, 16], repeat=2):
        spoilt, is_far = x.copy(), np.ones((32, 32), bool)
        spoilt[0, row, row, column] = outlier
        is_far[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = False
        [expected] = peer.run(None, {"x": spoilt})
        assert_same(ours(spoilt)[..., is_far], expected[..., is_far], 1e-4)


@pytest.mark.parametrize("background", [0, 1], ids=["outlier on zeros", "hole in a mask"])
def test_a_window_of_zeros_gives_exactly_zero(background, options):
    x = np.full((1, 32, 14, 15), background, np.float32)
    model = model_of([node("Conv", "x w", "y", pads=[1] * 4)], x, w=floats(32, 32, 3, 3))
    ours, peer = tl.load(model, **options), peer_session(model)
    for row, column in np.ndindex(14, 15):
        marked = x.copy()
        marked[..., max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 1 - background
        [expected] = peer.run(None, {"x": marked})
        assert (expected == 0).any()
        assert not ours(marked)[expected == 0].any()


@pytest.mark.vector_width
def test_an_ordinary_image_is_not_done_again_directly():
    """Only the rounding tells which kernel wrote the result."""
    model, x = layer("Conv", *CONVOLUTIONS["winograd"])
    x[..., :2] = x[..., 5, :] = 0
    ours, spoilt = tl.load(model), x.copy()
    spoilt[1, 0, 5, 9] = 1e6
    assert not np.array_equal(ours(x)[0], ours(spoilt)[0])


POOLS = [
    ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 2], "ceil_mode": 1}),
    ("MaxPool", {"kernel_shape": [2, 13], "dilations": [2, 1]}),
    ("AveragePool", {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    (
        "AveragePool",
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        | {"ceil_mode": 1, "count_include_pad": 1},
    ),
    ("LpPool", {"kernel_shape": [2, 3], "strides": [2, 2], "p": 3}),
    ("GlobalLpPool", {}),
]


@pytest.mark.parametrize(("operator", "attributes"), POOLS)
def test_a_pool_agrees(operator, attributes, options):
    x = floats(2, 19, 8, 30)
    model = model_of([node(operator, "x", "y", **attributes)], x)
    agree(model, x, floats(1, 19, 5, 13), **options)


def test_max_pool_keeps_a_nan_and_finds_it():
    x, nodes = f32([[[1, np.nan, 3, 3]]]), [node("MaxPool", "x", "y i", kernel_shape=[2])]
    maxima, indices = tl.load(make_model(nodes, {"x": x}, "y i"))(x)
    assert_same((maxima, indices), (f32([[[np.nan, np.nan, 3]]]), i64([[[1, 1, 2]]])))


@pytest.mark.parametrize(
    ("operator", "opset", "inputs", "attributes"),
    [
        ("Upsample", 9, "x up", {"mode": "linear"}),
        ("Resize", 10, "x down", {}),
        ("Resize", 11, "x none up", {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}),
        ("Resize", 13, "x _ _ sizes", {"mode": "linear"}),
        ("Resize", 19, "x _ down", {"mode": "cubic", "exclude_outside": 1}),
        ("Resize", 19, "x _ up", {"coordinate_transformation_mode": "half_pixel_symmetric"}),
    ],
)
def test_resizing_follows_its_opset(operator, opset, inputs, attributes, options):
    x, nodes = floats(1, 3, 10, 7), [node(operator, inputs, "y", **attributes)]
    scales = {"up": f32([1, 1, 2, 1.5]), "down": f32([1, 1, 0.7, 0.6]), "none": f32([])}
    model = model_of(nodes, x, opset, sizes=i64([1, 3, 7, 9]), **scales)
    agree(model, x, floats(1, 3, 7, 12), **options)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (node("Conv", "x w", "y", group=2), "expected 6 channels, got 3"),
        (node("Conv", "x w w", "y"), "expected 2 biases, got 24"),
        (node("Conv", "x w", "y", strides=[0, 1]), "expected strides of at least 1"),
        (node("Conv", "x w", "y", pads=[1, 1]), "expected 4 pads, got 2"),
        (node("MaxPool", "x", "y", kernel_shape=[1, 1], pads=[0, 0, 2**63 - 1, 0]), "overflows"),
        (
            node("Conv", "x w", "y", dilations=[9, 1]),
            "spanning 10 does not fit in a padded size of 4",
        ),
        (node("ConvTranspose", "x w", "y"), "expected 2 channels, got 3"),
        (node("MaxPool", "x", "y"), "expected attribute kernel_shape"),
        (node("Resize", "x", "y"), "expected either 4 scales or 4 sizes"),
        (node("Resize", "x _ scales", "y"), "expected positive scales, got -2"),
    ],
)
def test_a_bad_layer_is_refused(bad, message):
    x = floats(1, 3, 4, 4)
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(model_of([bad], x, w=floats(2, 3, 2, 2), scales=f32([1, 1, -2, 1])))(x)


@pytest.mark.skipif(host().architecture != "x86_64", reason="these CPUs are x86")
@pytest.mark.parametrize(
    ("cpu", "vector_bytes"), [pytest.param("haswell", 32, marks=pytest.mark.slow), ("nehalem", 16)]
)
def test_narrower_vectors_give_the_same(cpu, vector_bytes, tmp_path):
    if vector_bytes >= host().vector_bytes:
        pytest.skip(f"{cpu} has no narrower vectors than this CPU, on which the other tests run")
    nodes = [
        node("Conv", "x first", "a", pads=[1] * 4),
        node("Conv", "a square", "b"),
        node("Conv", "b last", "c"),
        node("Conv", "c depthwise", "y", pads=[1] * 4, group=21),
    ]
    shapes = {"first": (32, 2, 3, 3), "square": (32, 32, 3, 3), "last": (21, 32, 1, 1)}
    weights = {name: floats(*shape) / 8 for name, shape in shapes.items()}
    x = floats(1, 2, 15, 19)
    model = model_of(nodes, x, depthwise=floats(21, 1, 3, 3), **weights)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    script = (
        "import numpy as np, thunkline as tl; np.save('y', tl.load('m.onnx')(np.load('x.npy')))"
    )
    run_python(script, cwd=tmp_path, NUMBA_CPU_NAME=cpu)
    assert_same(np.load(tmp_path / "y.npy"), peer_session(model).run(None, {"x": x})[0], 1e-4)
