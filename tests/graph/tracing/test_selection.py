"""Sorting, and results whose sizes depend on the data."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, f32, floats, i64
from support.devices import to_device
from support.graphs import make_model, node, peer_session
from thunkline.errors import InputError, UnsupportedError

GRID = np.float32(np.round(floats(5, 6) * 1.5))
ODD = f32([2, np.nan, -np.inf, 2, np.nan, 0, np.inf, -1])


def assigned(x):
    x[x > 0] = x[x > 0] * 10
    x[x[:, 0] < 0] += 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].sum() * x[x < 0],
        lambda x: x[x[:, 0] > 0, 1:] @ x[:, 1:].T,
        lambda x: (np.nonzero(x), np.argwhere(x > 1), np.flatnonzero(x.T)),
        lambda x: (np.compress(x[0] > 0, x, axis=1), x.compress(x[1] < 0)),
        lambda x: (np.sort(x, 0), np.argsort(x, kind="stable"), np.sort(x > 0, axis=None)),
        lambda x: np.unique(x, return_index=True, return_inverse=True, return_counts=True),
        lambda x: np.unique((x[:, :2] > 0).astype(np.int8), axis=0, return_counts=True),
        lambda x: tl.ops.arange((x > 0).sum()) + x[: (x < 0).sum()].shape[0],
        assigned,
    ],
)
def test_traced_code_agrees_with_numpy(function, options, forbid_compiling):
    executable = check(function, GRID, **options)
    forbid_compiling()
    for other in np.zeros((4, 3), "f4"), floats(200, 7), -abs(GRID):
        check(function, other, executable=executable, tolerance=1e-4)


def test_nan_sorts_last_and_is_one_value():
    check(lambda x: (np.sort(x), np.argsort(x, stable=True), np.unique(x)), ODD)
    assert_same(tl.ops.top_k(ODD, 4), (ODD[[1, 4, 6, 0]], i64([1, 4, 6, 0])))


def test_empty_arrays():
    check(lambda x: (x[x > 0], np.unique(x), np.sort(x), np.nonzero(x)), floats(0, 3))


def boxes_and_scores(count, seed=0):
    corners = np.random.default_rng(seed).uniform(0, 9, (2, count, 4)).astype("f4")
    return corners, np.round(floats(2, 3, count, seed=seed), 1)


LIMITS = i64([4]), f32([0.2]), f32([-0.3])
CASES = [
    ("NonZero", [GRID], 1, {}),
    ("NonZero", [GRID[0] > 0], 1, {}),
    ("Compress", [GRID, GRID[0, :4] > 0], 1, {"axis": -1}),
    ("Compress", [GRID, GRID[0] != 0], 1, {}),
    ("Unique", [GRID], 4, {}),
    ("Unique", [GRID], 4, {"sorted": 0}),
    ("Unique", [np.int64(GRID[:2] > 0)], 4, {"axis": 1, "sorted": 0}),
    ("TopK", [GRID, i64([3])], 2, {}),
    ("TopK", [np.int32(GRID), i64([5])], 2, {"axis": 0, "largest": 0}),
    ("NonMaxSuppression", [*boxes_and_scores(40), *LIMITS], 1, {}),
    (
        "NonMaxSuppression",
        [*boxes_and_scores(40), i64([99]), f32([0.4])],
        1,
        {"center_point_box": 1},
    ),
    ("NonMaxSuppression", [*boxes_and_scores(5)], 1, {}),
]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("operator", "operands", "count", "attributes"), CASES)
def test_operators_agree_with_onnx_runtime(operator, operands, count, attributes, device):
    feeds = {f"x{number}": operand for number, operand in enumerate(operands)}
    outputs = " ".join(f"y{number}" for number in range(count))
    model = make_model([node(operator, " ".join(feeds), outputs, **attributes)], feeds, outputs)
    results = tl.load(model, debug=True, device=device).run(feeds)
    assert_same(list(results.values()), peer_session(model).run(None, feeds))


def computed_k():
    nodes = [
        node("Greater", "x zero", "positive"),
        node("Cast", "positive", "ones", to=7),
        node("ReduceSum", "ones", "count"),
        node("Add", "count extra", "k"),
        node("TopK", "x k", "top positions"),
        node("Concat", "k one", "shape", axis=0),
        node("Reshape", "top shape", "y"),
    ]
    inputs = {"x": GRID[0], "extra": (np.int64, [1])}
    return make_model(nodes, inputs, "y", {"zero": f32(0), "one": i64([1])})


def test_top_k_and_reshape_by_computed_numbers(options, forbid_compiling):
    model = tl.load(computed_k(), **options)
    assert_same(model(f32([3, -1, 4]), [0]), f32([[4], [3]]))
    forbid_compiling()
    assert_same(model(f32([-3, -1, -4, 1]), [1]), f32([[1], [-1]]))
    assert_same(model(f32([-3]), [0]), np.empty((0, 1), "f4"))
    with pytest.raises(InputError, match="expected k from 0 to 2, got 3"):
        model(f32([1, 2]), [1])


def test_a_warm_call_with_a_new_count_stays_in_compiled_code(monkeypatch):
    positives = tl.jit(lambda x: x[x > 0] * 2)
    positives(np.ones(1000, "f4"))
    monkeypatch.setattr(tl.engine.runtime.frames.Frame, "finish", None)
    for shift in np.linspace(-3, 3, 50):
        x = floats(1000) + f32(shift)
        assert_same(positives(x), x[x > 0] * 2)


def test_a_longer_out_gets_the_result_in_its_leading_part():
    select, x = tl.jit(lambda x: (x[x > 0], np.stack([x, -x])[:, x > 0])), f32([1, -2, 3])
    out = np.full(4, 7, "f4"), np.full((2, 5), 7, "f4")
    vector, matrix = select(x, out=out)
    assert_same((vector, matrix), (f32([1, 3]), f32([[1, 3], [-1, -3]])))
    assert vector.base is out[0]
    assert_same(out, (f32([1, 3, 7, 7]), f32([[1, 3, 7, 7, 7], [-1, -3, 7, 7, 7]])))
    exact = np.empty(2, "f4"), np.empty((2, 2), "f4")
    assert select(x, out=exact) is exact


def test_a_too_small_out_is_an_error_and_stays_as_it_was():
    select, out = tl.jit(lambda x: x[x > 0]), np.zeros(1, "f4")
    with pytest.raises(
        InputError, match=r"too small: expected room for float32\[2\], got float32.1"
    ):
        select(f32([1, -2, 3]), out=out)
    assert out == 0
    with pytest.raises(InputError, match=r"expected float32\[\?\], got int64\[4\]"):
        select(f32([1, -2, 3]), out=np.zeros(4, int))
    assert_same(select(f32([1, -2]), out=out), f32([1]))


def test_a_device_result_has_its_real_size_after_one_wait(simulator):
    select, x = tl.jit(lambda x: x[x > 0] * 2), to_device(GRID)
    select(x).copy_to_host()
    simulator.calls.clear()
    result = select(x)
    assert simulator.calls["cuStreamSynchronize"] == 1
    assert_same(result.copy_to_host(), GRID[GRID > 0] * 2)


def test_a_rank_cannot_depend_on_data():
    squeezed = tl.jit(lambda x: np.squeeze(np.argwhere(x)), strict=True)
    assert_same(squeezed(f32([1, 0, 1])), i64([0, 2]))
    with pytest.raises(UnsupportedError, match="name the axes to squeeze"):
        squeezed(f32([0, 1]))
    with pytest.raises(UnsupportedError, match="an axis depends on computed data"):
        tl.jit(lambda x: x.sum(axis=x.argmin() % 2), strict=True)(GRID)
