"""Models of ONNX Runtime's own operators."""

import numpy as np
from onnx import helper

import thunkline as tl
from support.graphs import Fixed, assert_like_peer, one_node

DOMAIN = "com.microsoft"


def with_domain(model):
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


def contrib_node(operator, *operands, **attributes):
    """A model and its feeds, as from `one_node`. Here `opset` is an attribute like any other."""
    opset = attributes.pop("opset", None)
    model, feeds = one_node(operator, *operands, domain=DOMAIN, **attributes)
    if opset:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return with_domain(model), feeds


def run_contrib(operator, *operands, **attributes):
    model, feeds = contrib_node(operator, *operands, **attributes)
    return tl.load(model, debug=True)(**feeds)


def check_contrib(operator, *operands, tolerance=1e-5, **attributes):
    assert_like_peer(*contrib_node(operator, *operands, **attributes), tolerance=tolerance)


def levels(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def weights(*shape, dtype=np.int8, seed=1):
    """Of 7 bits, so that ONNX Runtime's sums saturate on no CPU."""
    return levels(*shape, dtype=dtype, seed=seed) // 2


def grid(scale, zero, dtype=np.uint8):
    """A scale, and a zero point that is counted from the lowest level."""
    return Fixed(scale, np.float32), Fixed(np.add(zero, np.iinfo(dtype).min), dtype)
