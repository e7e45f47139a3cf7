"""Bounds and sizes that are cut from a tensor at a position that the run computes."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, i64
from support.graphs import assert_like_peer, make_graph, make_model, node
from thunkline.errors import InputError, UnsupportedError

W, OFFSETS = floats(500, 4), i64([2, 1, 3, 4])
NUMBERS = {f"[{number}]": i64([number]) for number in (-1, 0, 1, 2, 4)} | {"1": i64(1)}
#: `s` is one of the offsets, and `pair` is two.
CUTS = [
    node("ArgMax", "ids", "i"),
    node("Add", "i [1]", "i+1"),
    node("Add", "i+1 [1]", "i+2"),
    node("Slice", "offsets i i+1", "s"),
    node("Slice", "offsets i i+2", "pair"),
    node("Add", "s [1]", "s+1"),
]
USES = {
    "a row": [node("Slice", "w s s+1", "y")],
    "a column": [node("Slice", "w s s+1 [1]", "y")],
    "backwards": [node("Slice", "w s+1 s [0] [-1]", "y")],
    "a box": [node("Add", "pair [2]", "ends"), node("Slice", "w pair ends", "y")],
    "a cut of a cut": [
        node("Add", "s [2]", "s+2"),
        node("Slice", "offsets s s+2", "sizes"),
        node("ConstantOfShape", "sizes", "y"),
    ],
    "a shape": [node("Concat", "s [-1] [4]", "shape", axis=0), node("Reshape", "w shape", "y")],
    "a squeezed index": [node("Squeeze", "s", "k"), node("Gather", "w k", "y")],
    "a range": [node("Squeeze", "s+1", "k"), node("Range", "1 k 1", "y")],
    "repeats": [node("Tile", "w pair", "y")],
    "pads": [node("Concat", "pair pair", "pads", axis=0), node("Pad", "w pads", "y")],
    "the top": [node("TopK", "w s", "y at")],
    "a depth": [node("OneHot", "offsets s pair", "y")],
}


def model_with(nodes):
    inputs = {"ids": floats(1), "offsets": OFFSETS, "w": (np.float32, [500, 4])}
    return make_model([*CUTS, *nodes], inputs, "y", NUMBERS)


def at(position):
    return {"ids": np.eye(9, dtype=np.float32)[position], "offsets": OFFSETS, "w": W}


@pytest.mark.parametrize("use", USES)
def test_a_cut_decides_a_shape(use, forbid_compiling):
    executable = tl.load(model := model_with(USES[use]), debug=True)
    for position in 0, 1:
        assert_like_peer(model, at(position), executable)
        forbid_compiling()


def test_a_cut_outside_its_tensor_is_an_error():
    row, column = (tl.load(model_with(USES[use])) for use in ("a row", "a column"))
    assert_same(row(**at(3)), W[4:5])
    with pytest.raises(UnsupportedError, match="starts: expected 1 of them, got 0"):
        row(**at(7))
    with pytest.raises(InputError, match="starts: expected 1 of them, got 0"):
        column(**at(7))


def test_an_embedding_bag_as_a_loop_over_its_offsets(options):
    nodes = [
        node("Reshape", "trip [1]", "i"),
        node("Add", "i [1]", "i+1"),
        node("Add", "i [2]", "i+2"),
        node("Slice", "offsets i i+1", "start"),
        node("Slice", "offsets i+1 i+2", "stop"),
        node("Slice", "ids start stop", "bag"),
        node("Gather", "w bag", "rows"),
        node("ReduceSum", "rows [0]", "sum", keepdims=0),
        node("Identity", "go", "more"),
    ]
    body = make_graph(nodes, {"trip": i64(0), "go": np.array(True)}, "more sum")
    feeds = {"n": i64(3), "ids": i64([7, 499, 3, 3, 0]), "offsets": i64([0, 2, 2, 5])}
    model = make_model([node("Loop", "n _", "y", body=body)], feeds, "y", NUMBERS | {"w": W})
    expected = np.stack([W[7] + W[499], 0 * W[0], 2 * W[3] + W[0]])
    assert_same(tl.load(model, **options)(**feeds), expected, 1e-6)
