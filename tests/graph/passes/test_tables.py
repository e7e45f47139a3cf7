"""Functions of one byte, which become tables, and the concatenations between them."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, task_names
from support.contrib import levels
from support.graphs import assert_like_peer, make_model, node

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
GRIDS = {"a": (0.031, 120), "b": (0.0039, 0), "c": (0.017, 17)}


def quantize(source, grid, result):
    return node("QuantizeLinear", f"{source} {grid}_scale {grid}_zero", result)


def dequantize(source, grid, result):
    return node("DequantizeLinear", f"{source} {grid}_scale {grid}_zero", result)


def swish(source, result):
    """As ONNX Runtime's tools quantise it."""
    return [
        dequantize(source, "a", "wide"),
        node("Sigmoid", "wide", "gate"),
        quantize("gate", "b", "gate_levels"),
        dequantize("gate_levels", "b", "rounded"),
        node("Mul", "wide rounded", "product"),
        quantize("product", "c", result),
    ]


def checked(nodes, feeds, outputs="y", constants=(), **options):
    """The names of its tasks. It must give exactly what the nodes do without the rewriter."""
    dtype, constants = feeds["x"].dtype.type, dict(constants)
    for grid, (scale, zero) in GRIDS.items():
        constants[f"{grid}_scale"] = np.float32(scale)
        constants[f"{grid}_zero"] = dtype(np.iinfo(dtype).min + zero)
    model = make_model(nodes, feeds, outputs, constants)
    executable = tl.load(model, debug=True, **options)
    ours, plain = executable.run(feeds), tl.load(model, optimize=False).run(feeds)
    assert_same(list(ours.values()), list(plain.values()), 0)
    assert_like_peer(model, feeds, executable)
    return task_names(executable, *feeds.values())


@BYTES
@pytest.mark.parametrize("count", [0, 1, 63, 256, 2_000_077])
def test_an_activation_is_one_table(dtype, count):
    feeds = {"x": (np.arange(count) * 37).astype(dtype)}
    assert checked(swish("x", "y"), feeds, threads=2) == ["LookUp"] * (count > 0)


def test_bytes_that_others_read_are_not_overwritten():
    nodes = [node("Transpose", "x", "turned"), *swish("turned", "y")]
    nodes += [node("Concat", "turned y", "both", axis=0)]
    assert "LookUp" in checked(nodes, {"x": levels(70, 90)}, "y both")


def test_bytes_that_are_needed_start_the_next_table():
    nodes = [*swish("x", "y"), dequantize("y", "c", "again"), node("Tanh", "again", "bent")]
    nodes += [quantize("bent", "b", "z")]
    assert checked(nodes, {"x": levels(999)}, "y z") == ["LookUp"] * 2


@BYTES
@pytest.mark.parametrize("other", ["by_channel", "given", "second", "higher"])
def test_what_depends_on_more_than_the_byte_is_computed(dtype, other):
    nodes = [
        dequantize("x", "a", "wide"),
        dequantize("other", "c", "second"),
        node("Mul", f"wide {other}", "product"),
        quantize("product", "c", "between"),
        dequantize("between", "c", "rounded"),
        node("Mul", f"rounded {other}", "y"),
    ]
    feeds = {"x": levels(50, 7, dtype=dtype), "other": levels(50, 7, dtype=dtype, seed=1)}
    constants = {"by_channel": floats(7), "higher": np.full((1, 1, 1), 0.7, np.float32)}
    assert "LookUp" not in checked(nodes, feeds | {"given": floats(1)}, constants=constants)


@BYTES
@pytest.mark.parametrize(("outputs", "is_narrow"), [("y", True), ("y whole", False)])
def test_a_concatenation_that_is_only_quantised_is_made_of_bytes(dtype, outputs, is_narrow):
    nodes = [
        *swish("x", "active"),
        dequantize("active", "c", "first"),
        node("Concat", "first other wide", "whole", axis=1),
        quantize("whole", "a", "y"),
    ]
    names = checked(nodes, {"x": levels(9, 80, dtype=dtype), "other": floats(9, 5)}, outputs)
    assert names.count("LookUp") == (2 if is_narrow else 1)


@BYTES
def test_levels_that_are_dequantised_at_once_stay_floats(dtype):
    nodes = [quantize("real", "a", "q"), dequantize("q", "a", "y")]
    real = np.float32([*floats(99) * 3, -0.001, np.inf, -np.inf])
    [name] = checked(nodes, {"x": np.zeros(1, dtype), "real": real})
    assert "cast" not in name
