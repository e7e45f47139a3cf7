"""Objects to pickle, by public calls alone. As a program, it writes them to standard output.

tests/pickles/ has its output for each format. Python ran the file as its standard input, so that
the functions are stored by value.
"""

import ctypes.util
import pickle
import sys

import numba
import numpy as np
from numba import cuda
from onnx import TensorProto, helper, numpy_helper

import thunkline as tl
from thunkline import atomic_add, cond, repeat
from thunkline.ops import softmax, tanh

X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4) / 4
OFFSET, COUNTS = np.arange(4.0), tl.desc(2, np.int64)
W = np.cos(np.arange(400, dtype=np.float32)).reshape(4, 100)

#: A library, and a function in it that ignores its arguments and gives 0.
C_FUNCTION = (
    ("ucrtbase", "fegetround")
    if sys.platform == "win32"
    else (ctypes.util.find_library("c"), "sched_yield")
)


@numba.njit
def tripled(value):
    return value * 3


@tl.kernel(outputs=lambda x, shift, bias: tl.like(x), constants={"shift": 2}, optional="bias")
def affine(x, shift, bias, out):
    out[:] = tripled(x) + shift


@tl.kernel(outputs=lambda x: COUNTS, tiling=lambda x: tl.Tiling(x.shape[0]), zeroed="out")
def signs(x, out, block):
    for value in x[block]:
        atomic_add(out, int(value > 0), 1)


@tl.kernel(outputs=lambda x: tl.desc(tl.at_most(x.size), x.dtype), formats={"x": "panels"})
def first_two(x, out):
    out[:2] = x[0, 0, :2]
    return 2


@tl.kernel(outputs=tl.like)
@cuda.jit
def negate(x, out):
    out[cuda.grid(1)] = -x[cuda.grid(1)]


@tl.kernel(outputs=lambda x, gain: tl.like(x))
def scale(x, gain, out):
    out[:] = x * gain


flip = tl.host_task(lambda x: x[::-1], outputs=tl.like)


@tl.jit(static="sign", threads=1, memory_limit=10**6)
def function(x, sign):
    x = repeat(2, lambda state: tanh(state), x)
    return cond(x.sum() < 0, lambda: softmax(flip(affine(x))), lambda: x) * sign + OFFSET


def model():
    """With weights, a subgraph, a function of its own, one of ONNX's, and a custom operator."""
    node = helper.make_node

    def port(name, *shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape or None)

    def branch(operator):
        return helper.make_graph([node(operator, ["c"], ["b"])], operator, [], [port("b")])

    leaky = node("LeakyRelu", ["in"], ["out"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", 1))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    own = helper.make_function("own", "Leaky", ["in"], ["out"], [leaky], opsets, ["alpha"])
    nodes = [
        node("MatMul", ["x", "w"], ["p"], "product"),
        node("Leaky", ["p"], ["l"], domain="own", alpha=0.5),
        node("MeanVarianceNormalization", ["l"], ["c"], axes=[1]),
        node("If", ["flag"], ["i"], then_branch=branch("Neg"), else_branch=branch("Abs")),
        node("Scale", ["i"], ["y"], domain="own", gain=2.0),
    ]
    inputs = [port("x", "rows", 4), helper.make_tensor_value_info("flag", TensorProto.BOOL, ())]
    graph = helper.make_graph(nodes, "g", inputs, [port("y")], [numpy_helper.from_array(W, "w")])
    proto = helper.make_model(graph, opset_imports=opsets, functions=[own], ir_version=10)
    return tl.load(proto, ops={"own::Scale": scale}, optimize=False)


def objects():
    """By name: each object, with arguments to call it on."""
    return {
        "function": (function, X, -1),
        "op": (tl.jit(softmax), X),
        "kernel": (affine, X),
        "tiled kernel": (signs, X),
        "kernel with a format": (first_two, X),
        "configured kernel": (negate[1, 4], X[0]),
        "host task": (flip, X),
        "updating host task": (tl.host_task(np.ndarray.sort, inplace=0), X[0, ::-1].copy()),
        "C function": (tl.host_task(*C_FUNCTION), X),
        "model": (model(), X, np.array(True)),
    }


if __name__ == "__main__":
    pickle.dump(
        {name: pickle.dumps(case[0]) for name, case in objects().items()}, sys.stdout.buffer
    )
