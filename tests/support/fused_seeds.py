"""Small valid models of the fused operators, which ONNX has no cases of, for `mutations.py`."""

import numpy as np
from onnx import helper

from support import f32, floats
from support.contrib import contrib_node, levels, weights
from support.graphs import make_model, node
from support.optimizing import native_block_size

BLOCKED = "com.microsoft.nchwc"


def seeds():
    """Pairs of a model and its feeds."""
    return [*_transformer_layers(), *_products(), *_image_layers(), *_blocked_layers()]


def _transformer_layers():
    x, bias, mask = floats(2, 3, 4), floats(4), np.ones((2, 3), np.int32)
    projection, past = (floats(4, 12), floats(12)), floats(2, 2, 2, 1, 2)
    for name in "Gelu", "QuickGelu":
        yield contrib_node(name, x)
    for name in "BiasGelu", "FastGelu", "BiasSplitGelu":
        yield contrib_node(name, x, bias)
    yield contrib_node("BiasAdd", x, bias, x)
    yield contrib_node("BiasSoftmax", x, x[0], axis=2, is_inner_broadcast=0)

    def attention(*others, **attributes):
        return contrib_node("Attention", x, *projection, *others, num_heads=2, **attributes)

    yield attention(mask, None, floats(1, 2, 3, 3), qkv_hidden_sizes=[4, 4, 4], scale=0.5)
    yield attention(np.int32([3, 2, 0, 1]), mask_filter_value=-9.0)
    yield attention(np.ones((2, 1, 5, 5), np.int32), past, unidirectional=1, outputs=2)
    yield attention(do_rotary=1, rotary_embedding_dim=2)
    yield contrib_node("MultiHeadAttention", floats(2, 3, 2, 3, 2), num_heads=2)
    lengths = np.array(3), np.array(3)
    yield contrib_node(
        "RelativePositionBias", floats(8, 2), *lengths, max_distance=9, is_bidirectional=1
    )
    quantized = levels(2, 3, 4), weights(4, 12), floats(12), f32(0.1), f32([0.1] * 12), mask
    yield contrib_node("QAttention", *quantized, levels(), weights(12), num_heads=2)

    shapes = (5, 4), (3, 4), (2, 4), (4,), (4,)
    tables = (floats(*shape) for shape in shapes)
    yield contrib_node(
        "EmbedLayerNormalization", mask, mask, *tables, mask, mask, epsilon=0.1, outputs=3
    )
    tables, grids = (levels(*shape) for shape in shapes), [f32(0.1)] * 5 + [levels()] * 5
    yield contrib_node("QEmbedLayerNormalization", mask, mask, *tables, mask, *grids, outputs=2)


def _products():
    a, b, bias = floats(2, 3), floats(3, 4), floats(4)
    flags = {"transA": 1, "transB": 0, "transBatchA": 1, "transBatchB": 0}
    yield contrib_node("FusedMatMul", floats(3, 2, 5), floats(2, 3, 4), alpha=0.5, **flags)
    yield contrib_node("FusedGemm", a, b, bias, transB=0, activation="Elu", activation_alpha=0.5)
    yield contrib_node("GemmFastGelu", a, b, bias)


def _image_layers():
    image, filters, bias = floats(1, 4, 4, 4), floats(4, 4, 1, 1), floats(4)
    motion = {"strides": [1, 1], "pads": [0] * 4, "dilations": [1, 1]}
    clip = {"activation": "Clip", "activation_params": [0.0, 6.0], "group": 1}
    for name in "FusedConv", "NhwcFusedConv":
        yield contrib_node(name, image, filters, bias, image, **motion, **clip)
    yield contrib_node("NhwcConv", image, floats(4, 1, 1, 4), bias, **motion)
    yield contrib_node("NhwcMaxPool", levels(1, 4, 4, 4), kernel_shape=[2, 2], **motion)
    norm = {"groups": 2, "activation": 1, "channels_last": 1}
    yield contrib_node("GroupNorm", image, bias, bias, **norm)
    yield contrib_node("SkipGroupNorm", image, bias, bias, floats(1, 4), bias, outputs=2, **norm)


def _blocked_layers():
    block = native_block_size()
    shapes = {"dense": (block, block, 1, 1), "depthwise": (block, 1, 3, 3), "bias": (block,)}
    constants = {name: floats(*shape) for name, shape in shapes.items()}
    layers = [
        ("Conv", "a dense bias a", {"activation": "Relu", "group": 1, "strides": [1, 1]}),
        ("Conv", "a depthwise", {"group": block, "pads": [1] * 4}),
        ("MaxPool", "a", {"kernel_shape": [2, 2]}),
        ("GlobalAveragePool", "a", {}),
        ("Upsample", "a", {"scales": [1, 1, 2, 2], "mode": "linear"}),
    ]
    for operator, inputs, attributes in layers:
        nodes = [
            node("ReorderInput", "x", "a", domain=BLOCKED, channels_last=0),
            node(operator, inputs, "b", domain=BLOCKED, **attributes),
            node("Add", "b b", "c"),
            node("ReorderOutput", "c", "y", domain=BLOCKED, channels=block - 4, channels_last=1),
        ]
        feeds = {"x": floats(1, block - 4, 3, 3)}
        model = make_model(nodes, feeds, "y", constants)
        model.opset_import.append(helper.make_opsetid(BLOCKED, 1))
        helper.set_model_props(model, {"thunkline.block_size": str(block)})
        yield model, feeds
