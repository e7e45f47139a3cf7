"""LSTM, GRU and RNN beside ONNX Runtime."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, task_names
from support.graphs import Fixed, assert_like_peer, one_node, run_node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# Neither fills its last vector or panel.
FEATURES, UNITS = 7, 37


def operands(cell, directions=1, steps=5, batch=3, weight=Fixed):
    width = GATES[cell] * UNITS
    shapes = (width, FEATURES), (width, UNITS), (2 * width,), (3 * UNITS,)
    *weights, peepholes = (weight(floats(directions, *shape) / 4) for shape in shapes)
    lengths = np.int32(steps - np.arange(batch) % steps)
    hidden, memory = floats(2, directions, batch, UNITS)
    rest = [memory, peepholes] if cell == "LSTM" else []
    return [floats(steps, batch, FEATURES), *weights, lengths, hidden, *rest]


def layer(cell, given, **attributes):
    return one_node(cell, *given, outputs=2 + (cell == "LSTM"), hidden_size=UNITS, **attributes)


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "clip": 0.8}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {"activations": ["Softsign", "Elu"], "activation_alpha": [0.5]}),
    ],
)
def test_one_variant_serves_every_length_and_batch(cell, attributes, forbid_compiling):
    model, _ = layer(cell, operands(cell, 2), direction="bidirectional", **attributes)
    executable = tl.load(model, debug=True)
    for steps, batch in (5, 3), (1, 1), (40, 11), (3, 22):
        _, feeds = layer(cell, operands(cell, 2, steps, batch))
        assert_like_peer(model, feeds, executable, tolerance=1e-4)
        forbid_compiling()


def test_weights_may_be_inputs():
    assert_like_peer(*layer("GRU", operands("GRU", weight=np.asarray), direction="reverse"))


def test_a_layer_is_one_product_and_one_loop():
    x, *rest = operands("LSTM")
    model, feeds = layer("LSTM", [x, *rest[:3], None, *rest[4:]])
    assert task_names(tl.load(model), *feeds.values()) == ["MatMul + add", "LSTM"]


def test_no_steps_leave_the_state_as_it_was():
    x, *weights, _, hidden = operands("GRU")
    steps, last = run_node("GRU", x[:0], *weights, None, hidden, outputs=2)
    assert steps.shape == (0, 1, 3, UNITS)
    assert_same(last, hidden)


@pytest.mark.parametrize(
    ("position", "bad", "message"),
    [
        (4, np.int32([1, 6, 1]), "expected sequence lengths from 0 to 5, got 6"),
        (4, np.int32([1, 1]), "the sequence lengths do not fit"),
        (5, floats(1, 2, UNITS), "the initial states do not fit 1 directions, a batch of 3"),
        (2, floats(1, UNITS, UNITS), "the recurrent weights do not fit"),
    ],
)
def test_an_operand_that_does_not_fit_is_named(position, bad, message):
    given = operands("GRU")
    given[position] = bad
    with pytest.raises(tl.ThunklineError, match=message):
        run_node("GRU", *given)
