"""Tiny models whose right state is plain to see, for tests of forks and interrupts."""

import numpy as np

from support import i64
from support.graphs import make_model, node

#: The input "new" of the two models with a state.
NEW = np.arange(120, dtype=np.float32).reshape(40, 3)


def appending():
    """Appends "new" to one tensor and its negative to another, and adds its rows to a third."""
    nodes = [
        node("Neg", "new", "negative"),
        node("Concat", "past_a new", "present_a", axis=0),
        node("Concat", "past_b negative", "present_b", axis=0),
        node("ReduceSum", "new first", "sum", keepdims=0),
        node("Add", "past_sum sum", "present_sum"),
        node("ReduceSum", "present_a", "total", keepdims=0),
    ]
    rows = np.float32, ["past", 3]
    inputs = {"past_a": rows, "past_b": rows, "past_sum": (np.float32, [3])}
    outputs = "total present_a present_b present_sum"
    return make_model(nodes, inputs | {"new": (np.float32, ["n", 3])}, outputs, {"first": i64([0])})


def overwriting():
    """Adds "new" into the first rows of two tensors, where they lie."""
    nodes = [node("ScatterND", f"past_{x} rows new", f"present_{x}", reduction="add") for x in "ab"]
    inputs = dict.fromkeys(["past_a", "past_b"], (np.float32, [50, 3]))
    inputs["new"] = np.float32, NEW.shape
    return make_model(nodes, inputs, "present_a present_b", {"rows": np.arange(40)[:, None]})


def product(*weights):
    """Multiplies a matrix by each of `weights` in turn."""
    nodes = [node("MatMul", f"x{n} w{n}", f"x{n + 1}") for n in range(len(weights))]
    constants = {f"w{n}": w for n, w in enumerate(weights)}
    inputs = {"x0": (np.float32, ["n", len(weights[0])])}
    return make_model(nodes, inputs, f"x{len(weights)}", constants)
