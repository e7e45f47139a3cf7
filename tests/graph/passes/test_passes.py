"""Each pass, on graphs where it must fire and graphs where it must not."""

import math

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, softmax, task_names
from thunkline.graph import ops, passes
from thunkline.graph.ir import Graph
from thunkline.graph.passes.verifier import verify

X, WEIGHTS, BIAS = floats(6, 20), floats(20, 50), floats(50)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def shared_by_two(x):
    common = np.exp(x)
    return common + 1, common * 2


def product_used_twice(x):
    product = x @ WEIGHTS
    return product, product + 1


FUSIONS = {
    "dead nodes": (lambda x: [np.exp(x), -x][1], ["negative"]),
    "common nodes": (lambda x: np.exp(x + 1) * np.exp(x + 1), ["add + exp + multiply"]),
    "signed zeros are not common": (
        lambda x: 1 / (x * 0.0) - 1 / (x * -0.0),
        ["multiply + divide + multiply + divide + subtract"],
    ),
    "sizes": (lambda x: (-x).reshape(x.shape[0] * 2, x.shape[1] // 2), ["negative"]),
    "neutral factors": (lambda x: -(x * 1) / 1, ["negative"]),
    "adding zero is kept": (lambda x: x + 0, ["add"]),
    "squares": (lambda x: x**2, ["multiply"]),
    "views cancel": (lambda x: (-x).T.T.reshape(-1).reshape(x.shape) + x, ["negative + add"]),
    "transposes sink": (
        lambda x: (np.exp((-x).T) * 2).sum(0),
        ["negative + exp + multiply + reduce_add"],
    ),
    "a shared value is made once": (shared_by_two, ["exp + add + multiply"]),
    "a broadcast value is made once": (
        lambda x: np.exp(x[:, :1, None]) * x[:, :, None].T.T[:, None, :, 0],
        ["exp", "multiply"],
    ),
    "around a reduction": (lambda x: np.sqrt((x * x).sum(1)), ["multiply + reduce_add + sqrt"]),
    "back over the row": (lambda x: x - x.max(0), ["reduce_maximum + subtract"]),
    "other axes": (lambda x: x.sum(0).max(), ["reduce_add", "reduce_maximum", "join parts"]),
    "layer norm": (lambda x: layer_norm(x + 1) * 2, ["add + LayerNorm + multiply"]),
    "layer norm by var": (
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5),
        ["LayerNorm"],
    ),
    "softmax": (softmax, ["Softmax"]),
    "no softmax across axes": (
        lambda x: (e := np.exp(x - x.max(0))) / e.sum(1, keepdims=True),
        ["reduce_maximum", "subtract + exp + reduce_add + divide"],
    ),
    "epilogue": (lambda x: np.maximum(x @ WEIGHTS + BIAS, 0), ["MatMul + add + maximum"]),
    "epilogue of a vector": (lambda x: np.tanh(x[0] @ WEIGHTS + BIAS), ["MatMul + add + tanh"]),
    "a transposed matrix times a vector": (lambda x: x.T @ x[:, 0], ["MatMul"]),
    "no epilogue on a shared product": (product_used_twice, ["MatMul", "add"]),
    "no epilogue of another dtype": (lambda x: x @ WEIGHTS > 0, ["MatMul", "less"]),
    "attention": (lambda x: softmax(x @ x.T / 4 + BIAS[:6]) @ x, ["Attention"]),
    "no attention down the columns": (
        lambda x: softmax(x @ x.T, 0) @ x,
        ["MatMul", "Softmax", "MatMul"],
    ),
    "a copy stays": (
        lambda x: -x.copy().copy(),
        ["copy (memcpy_async)", "copy (memcpy_async)", "negative"],
    ),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_rewrites_give_these_tasks_and_numpys_result(name):
    function, expected = FUSIONS[name]
    assert task_names(check(function, X, tolerance=1e-5), X) == expected


@pytest.mark.parametrize(("root", "is_gelu"), [(math.sqrt(2), True), (1.4142, False)])
def test_gelu_is_found_only_with_its_own_constants(root, is_gelu):
    executable = tl.jit(lambda x: 0.5 * x * (1 + tl.ops.erf(x / root)))
    assert_same(executable(X), np.float32(0.5 * X * (1 + np.vectorize(math.erf)(X / root))))
    assert (task_names(executable, X) == ["gelu"]) == is_gelu


def test_constants_are_folded_by_the_kernels_that_a_run_would_use():
    left, right = tl.constant(X), tl.constant(WEIGHTS)

    def function(x):
        return x + tl.ops.softmax(tl.ops.matmul(left, right).T[::2]).sum()

    folded, plain = tl.jit(function), tl.jit(function, optimize=False)
    assert task_names(folded, X) == ["add"]
    assert "MatMul" in task_names(plain, X)
    np.testing.assert_array_equal(folded(X), plain(X))


def test_a_constant_that_would_grow_large_is_made_at_run_time():
    line = np.arange(1000.0)
    assert task_names(lambda: tl.ops.outer(line, line)) == ["multiply"]


def test_without_optimize_each_op_is_a_task():
    assert task_names(lambda x: np.exp(x * 1) + 2, X, optimize=False) == ["multiply", "exp", "add"]


def test_a_long_chain_is_split_into_kernels_of_bounded_size():
    def chain(x):
        for _ in [None] * 1200:  # A list is always unrolled.
            x = -x
        return x

    assert len(task_names(check(chain, X), X)) == 3


def two_node_graph():
    graph = Graph()
    x = graph.add_input("x", np.dtype(np.float32), (graph.shapes.new_size(3),))
    graph.outputs = [graph.add(ops.Elementwise("exp"), graph.add(ops.Elementwise("negative"), x))]
    return graph


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is made"),
        (lambda graph: graph.nodes.pop(), "never made"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "does not own"),
        (lambda graph: setattr(graph.outputs[0], "shape", (4,)), r"float32[4]"),
        (
            lambda graph: setattr(graph.nodes[0], "op", ops.Elementwise("invert")),
            "none for float32",
        ),
    ],
)
def test_the_verifier_finds(damage, fault):
    graph = two_node_graph()
    assert verify(graph) is None
    damage(graph)
    assert fault in verify(graph)


def test_a_faulty_pass_is_named(monkeypatch):
    def find_gelu(graph):
        graph.nodes.reverse()
        return False

    monkeypatch.setattr(passes, "find_gelu", find_gelu)
    with pytest.raises(tl.ThunklineError, match="after pass find_gelu"):
        tl.jit(lambda x: np.exp(-x))(X)
