"""Small ONNX models, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import thunkline as tl
from support import assert_same


def node(operator, inputs, outputs, **attributes):
    """Names are separated by spaces, and "_" is an absent input."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(operator, names, outputs.split(), **attributes)


def make_graph(nodes, inputs, outputs, constants=None):
    """`inputs` maps names to example arrays, whose sizes stay free, or to (dtype, shape)."""

    def port(name, example):
        dtype, shape = (
            example if isinstance(example, tuple) else (example.dtype, ["n"] * example.ndim)
        )
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    return helper.make_graph(
        nodes,
        "graph",
        [port(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )


def make_model(nodes, inputs, outputs, constants=None, opset=20):
    graph = make_graph(nodes, inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def peer_session(model, threads=1):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


class Fixed:
    """An operand that is an initializer and not an input."""

    def __init__(self, values, dtype=None):
        self.array = np.asarray(values, dtype)


def one_node(operator, *operands, outputs=1, opset=20, **attributes):
    """A model and its feeds. An operand is an array, `Fixed` or None."""
    named = {f"x{i}": operand for i, operand in enumerate(operands)}
    feeds = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    constants = {name: x.array for name, x in named.items() if isinstance(x, Fixed)}
    inputs = " ".join("_" if x is None else name for name, x in named.items())
    results = " ".join(f"y{i}" for i in range(outputs))
    nodes = [node(operator, inputs, results, **attributes)]
    return make_model(nodes, feeds, results, constants, opset), feeds


def run_node(operator, *operands, **attributes):
    model, feeds = one_node(operator, *operands, **attributes)
    return tl.load(model, debug=True)(**feeds)


def assert_like_peer(model, feeds, executable=None, tolerance=1e-5):
    ours = (executable or tl.load(model, debug=True)).run(feeds)
    assert_same(list(ours.values()), peer_session(model).run(None, feeds), tolerance)
