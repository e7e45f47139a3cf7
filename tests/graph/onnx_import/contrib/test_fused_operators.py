"""ONNX Runtime's fused activations, products and convolutions, beside it.

Those that it has only on other devices are held to the standard operators that they stand for.
"""

import numpy as np
import pytest

from support import assert_same, floats, softmax
from support.contrib import check_contrib, levels, run_contrib
from support.graphs import Fixed, one_node, peer_session
from thunkline.errors import InputError, UnsupportedError

X, BIAS = floats(2, 3, 20), floats(20)
IMAGE, FILTERS, SHIFTS = floats(2, 4, 6, 5), floats(6, 4, 3, 3), floats(6)
RESIDUAL, CONVOLVED = floats(2, 6, 4, 3), (IMAGE, Fixed(FILTERS), Fixed(SHIFTS))


def case(operator, *operands, **attributes):
    name = " ".join([operator, *(f"{key}={value}" for key, value in attributes.items())])
    return pytest.param(operator, operands, attributes, id=name)


def by_peer(operator, *operands, **attributes):
    model, feeds = one_node(operator, *map(np.ascontiguousarray, operands), opset=21, **attributes)
    return peer_session(model).run(None, feeds)[0]


def last(image):
    return np.ascontiguousarray(np.moveaxis(image, 1, -1))


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        case("Gelu", X),
        case("BiasGelu", X, BIAS),
        case("FastGelu", X, BIAS),
        case("QuickGelu", X),
        case("QuickGelu", X, alpha=1.0),
        case("FusedMatMul", floats(2, 4, 3), floats(5, 4), transA=1, transB=1, alpha=0.3),
        case("FusedMatMul", floats(4, 2, 6, 3), floats(3, 2, 6, 5), transBatchA=1, transBatchB=1),
        case("FusedMatMul", floats(3, 2, 4), floats(2, 3, 5), transBatchA=1, transA=1),
        case("TransposeMatMul", floats(4), floats(5, 4), transA=1, transB=1),
        case("FusedGemm", X[0], floats(6, 20), SHIFTS, transB=1, alpha=0.5, activation="Softsign"),
        case("FusedGemm", X[0], floats(20, 6), activation="ThresholdedRelu", activation_alpha=2.0),
        case(
            "FusedGemm",
            X[0],
            floats(20, 6),
            activation="Selu",
            activation_alpha=2.0,
            activation_gamma=3.0,
        ),
        case(
            "FusedGemm",
            X[0],
            floats(20, 6),
            SHIFTS,
            beta=2.0,
            activation="HardSigmoid",
            activation_alpha=0.1,
            activation_beta=0.3,
        ),
        case("FusedConv", *CONVOLVED, RESIDUAL, activation="Clip", activation_params=[-1.0, 2.0]),
        case(
            "FusedConv", *CONVOLVED, activation="LeakyRelu", activation_params=[0.3], strides=[2, 1]
        ),
        case(
            "FusedConv", IMAGE[:, :, 0], FILTERS[:, :2, 0], activation="Tanh", group=2, pads=[1, 0]
        ),
        case("NhwcMaxPool", levels(2, 7, 6, 3), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    ],
)
def test_an_operator_agrees_with_the_peer(operator, operands, attributes):
    check_contrib(operator, *operands, **attributes)


def test_convolutions_with_channels_last():
    expected = last(by_peer("Conv", IMAGE, FILTERS, SHIFTS))
    assert_same(run_contrib("NhwcConv", last(IMAGE), last(FILTERS), SHIFTS), expected, 1e-5)
    operands = last(IMAGE), FILTERS, SHIFTS, last(RESIDUAL)
    result = run_contrib("NhwcFusedConv", *operands, activation="Relu")
    assert_same(result, np.maximum(expected + last(RESIDUAL), 0), 1e-5)


def test_the_feed_forward_layers_of_diffusion_models():
    left, right = np.split(X + BIAS, 2, axis=-1)
    assert_same(run_contrib("BiasSplitGelu", X, BIAS), left * by_peer("Gelu", right), 1e-5)
    assert_same(run_contrib("BiasAdd", X, BIAS, X[::-1]), X + BIAS + X[::-1])
    expected = by_peer("Gelu", X @ floats(20, 6) + SHIFTS, approximate="tanh")
    assert_same(run_contrib("GemmFastGelu", X, floats(20, 6), SHIFTS), expected, 1e-5)


def test_group_norms():
    gain, shift, bias, skip = *floats(3, 4), floats(2, 4)
    result = run_contrib("GroupNorm", IMAGE, gain, shift, groups=2, activation=0, channels_last=0)
    assert_same(result, by_peer("GroupNormalization", IMAGE, gain, shift, num_groups=2), 1e-5)
    total = IMAGE + (skip + bias)[..., None, None]
    normal = by_peer("GroupNormalization", total, gain, shift, num_groups=2)
    operands = last(IMAGE), gain, shift, skip, bias
    results = run_contrib("SkipGroupNorm", *operands, groups=2, activation=1, outputs=2)
    assert_same(results, (last(normal / (1 + np.exp(-normal))), last(total)), 1e-5)


@pytest.mark.parametrize(("is_inner", "shape"), [(1, (2, 1, 20)), (0, (3, 20))])
def test_a_biased_softmax(is_inner, shape):
    bias = floats(*shape)
    result = run_contrib("BiasSoftmax", X, bias, axis=2, is_inner_broadcast=is_inner)
    assert_same(result, softmax(X + bias))
    with pytest.raises(InputError, match="is_inner_broadcast"):
        run_contrib("BiasSoftmax", X, bias, axis=2, is_inner_broadcast=1 - is_inner)


def test_an_unknown_activation_is_refused():
    with pytest.raises(UnsupportedError, match="activation='Loop'"):
        run_contrib("FusedConv", *CONVOLVED, activation="Loop")


def test_a_residual_must_not_broadcast():
    with pytest.raises(InputError, match="input 3 to have the result's shape"):
        run_contrib("FusedConv", *CONVOLVED, RESIDUAL[:1], activation="Relu")
