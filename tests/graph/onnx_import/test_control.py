"""If, Loop and Scan beside ONNX Runtime; custom operators; and models inside traces."""

import numpy as np
import pytest
from onnx import helper

import thunkline as tl
from support import assert_same, f32, floats, i64
from support.graphs import make_graph, make_model, node, peer_session
from thunkline.errors import InputError, TraceError, UnsupportedError

X, YES = floats(3), np.array(True)
TRIP = {"i": i64(0), "go": YES}


def agree(model, *calls, **options):
    ours, peer = tl.load(model, **options), peer_session(model)
    for feeds in calls:
        assert_same(list(ours.run(feeds).values()), peer.run(None, feeds))


@pytest.fixture(params=[{}, {"optimize": False}, {"device": "cuda"}], ids=str)
def settings(request):
    return {"debug": True, **request.param}


def test_if_on_computed_data_with_sizes_that_differ(settings):
    branches = {
        "then_branch": make_graph([node("Concat", "x x", "a", axis=0)], {}, "a"),
        "else_branch": make_graph([node("Mul", "x top", "b")], {}, "b"),
    }
    nodes = [
        node("ReduceMax", "x", "top"),
        node("Greater", "top zero", "positive"),
        node("If", "positive", "y", **branches),
    ]
    model = make_model(nodes, {"x": X}, "y", {"zero": f32(0)})
    agree(model, {"x": abs(X)}, {"x": -abs(X)}, {"x": floats(7)}, **settings)


def doubling(inputs, **given):
    """Doubles `x` while its sum is below 100, and collects each value and trip."""
    nodes = [
        node("Add", "s s", "next"),
        node("ReduceSum", "next", "sum", keepdims=0),
        node("Less", "sum limit", "more") if "start" in given else node("Identity", "go", "more"),
        node("Neg", "next", "row"),
        node("Identity", "i", "number"),
    ]
    body = make_graph(nodes, TRIP | {"s": X}, "more next row number")
    loop = node("Loop", inputs, "last rows numbers", body=body)
    return make_model([loop], {"x": X, **given}, "last rows numbers", {"limit": f32(100)})


def test_loop_with_a_count(settings):
    calls = ({"x": floats(size), "n": i64(n)} for size, n in [(3, 4), (5, 1), (2, 11)])
    agree(doubling("n _ x", n=i64(0)), *calls, **settings)


def test_loop_with_a_condition_grows_its_scan_outputs(settings):
    calls = ({"x": f32([size, 0]), "start": YES} for size in (1, 1e-4, 70))
    agree(doubling("_ start x", start=YES), *calls, **settings)


def test_loop_with_both_and_with_no_trip():
    model = doubling("n start x", n=i64(0), start=YES)
    agree(model, *({"x": f32([1, 1]), "n": i64(n), "start": YES} for n in (2, 2**63 - 1)))
    for count, start in (0, True), (5, False):
        assert_same(tl.load(model)(X, count, start), (X, np.empty((0, 3), "f4"), i64([])))


def test_nested_loops_with_captures_and_a_growing_state(settings):
    inner_nodes = [node("Add", "t x", "u"), node("Identity", "go2", "more2")]
    inner = make_graph(inner_nodes, {"j": i64(0), "go2": YES, "t": X}, "more2 u")
    nodes = [
        node("Loop", "i _ x", "multiple", body=inner),
        node("Unsqueeze", "i zero", "stop"),
        node("Slice", "multiple zero stop", "head"),
        node("Concat", "s head", "next", axis=0),
        node("Identity", "go", "more"),
    ]
    loop = node("Loop", "n _ x", "y", body=make_graph(nodes, TRIP | {"s": X}, "more next"))
    model = make_model([loop], {"x": X, "n": i64(0)}, "y", {"zero": i64([0])})
    agree(model, {"x": X, "n": i64(5)}, {"x": floats(2), "n": i64(2)}, **settings)


def test_bodies_read_constants_that_are_computed_outside(settings):
    """They lie between operands that vary, and one is a branch's result."""
    branches = {
        "then_branch": make_graph([node("MatMul", "s w", "a")], {}, "a"),
        "else_branch": make_graph([node("Identity", "w", "b")], {}, "b"),
    }
    nodes = [
        node("Less", "i two", "is_early"),
        node("If", "is_early", "product", **branches),
        node("Mul", "product gain", "scaled"),
        node("Sub", "scaled two_floats", "shifted"),
        node("Add", "shifted x", "next"),
        node("Identity", "go", "more"),
    ]
    x = floats(40, 40)
    outer = [
        node("Transpose", "stored", "w"),
        node("Add", "one one", "two"),
        node("Cast", "two", "two_floats", to=1),
        node("Loop", "n _ x", "y", body=make_graph(nodes, TRIP | {"s": x}, "more next")),
    ]
    constants = {"stored": np.triu(np.ones_like(x)) / 32, "one": i64(1)}
    feeds = {"x": np.rint(x), "gain": f32(0.5), "n": i64(2)}
    model = make_model(outer, feeds, "y", constants)
    agree(model, *(feeds | {"n": i64(trips)} for trips in (0, 2, 3)), **settings)


def test_a_scan_output_that_changes_its_shape_is_an_error():
    nodes = [node("Concat", "s x", "next", axis=0), node("Identity", "go", "more")]
    body = make_graph(nodes, TRIP | {"s": X}, "more next next")
    model = make_model([node("Loop", "n _ x", "y z", body=body)], {"x": X, "n": i64(0)}, "y z")
    with pytest.raises(InputError, match="scan output of the same shape on each trip"):
        tl.load(model)(X, 2)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scan_input_axes": [1, -1], "scan_output_axes": [1]},
        {"scan_input_directions": [1, 0], "scan_output_directions": [1]},
    ],
    ids=str,
)
def test_scan(attributes, settings):
    nodes = [node("Mul", "a b", "p"), node("Add", "s p", "next"), node("Neg", "next", "row")]
    body = make_graph(nodes, {"s": X, "a": X, "b": X}, "next row")
    scan = node("Scan", "first u v", "last rows", body=body, num_scan_inputs=2, **attributes)
    shapes = [(3, n) if "scan_input_axes" in attributes else (n, 3) for n in (4, 1)]
    calls = [{"first": X, "u": floats(*shape), "v": floats(*shape, seed=1)} for shape in shapes]
    agree(make_model([scan], calls[0], "last rows"), *calls, **settings)


def batched_scan(lengths, **attributes):
    nodes = [node("Mul", "a b", "p"), node("Add", "s p", "next"), node("Neg", "next", "row")]
    body = make_graph(nodes, {"s": X, "a": X, "b": X}, "next row")
    scan = node(
        "Scan",
        f"{'n' if lengths else '_'} first u v",
        "last rows",
        body=body,
        num_scan_inputs=2,
        **attributes,
    )
    feeds = {"first": floats(2, 3), "u": floats(2, 4, 3), "v": floats(2, 4, 3, seed=1)}
    feeds |= {"n": i64(lengths)} if lengths else {}
    inputs = {name: (x.dtype, [None] * x.ndim) for name, x in feeds.items()}
    return make_model([scan], inputs, "last rows", opset=8), feeds


@pytest.mark.parametrize("directions", [{}, {"directions": [1, 0]}], ids=str)
@pytest.mark.parametrize("lengths", [None, [4, 2]], ids=str)
def test_the_batched_scan_of_opset_8(lengths, directions, options):
    model, feeds = batched_scan(lengths, **directions)
    agree(model, feeds, {name: x[-1:] for name, x in feeds.items()}, **options)


def test_a_batched_scan_checks_its_lengths():
    model, feeds = batched_scan([4, 2])
    for length in 0, 5:
        with pytest.raises(InputError, match=f"sequence_lens from 1 to 4, got {length}"):
            tl.load(model).run(feeds | {"n": i64([1, length])})


@tl.kernel(outputs=lambda x, bias, taps, gain, mode: tl.like(x), optional="bias")
def filtered(x, bias, taps, gain=1.0, mode="plain", out=None):
    for i in range(x.size):
        total = 0.0 if bias is None else bias[i]
        for k in range(min(i + 1, taps.size)):
            total += x[i - k] * taps[k]
        out[i] = gain * (abs(total) if mode == "absolute" else total)


def custom(*nodes):
    return make_model(list(nodes), {"x": X}, "y")


def own(operator, inputs, outputs, **attributes):
    return node(operator, inputs, outputs, domain="dsp", **attributes)


def test_a_custom_operator_gets_its_attributes(options):
    model = custom(
        own("Filter", "x", "a", taps=[1.0, -1.0]),
        own("Filter", "a x", "b", taps=[2, 0, 1], gain=0.5, mode="absolute"),
        node("Neg", "b", "y"),
    )
    first = np.convolve(X, [1, -1])[:3]
    expected = -0.5 * abs(np.convolve(first, [2, 0, 1])[:3] + X)
    assert_same(tl.load(model, ops={"dsp::Filter": filtered}, **options)(X), f32(expected))


def test_a_custom_operator_may_be_a_host_task_or_update_its_input():
    @tl.kernel(inplace="x")
    def clear_first(x):
        x[0] = 0

    repeated = tl.host_task(np.repeat, outputs=lambda a, repeats: tl.desc(None, a.dtype))
    model = custom(
        own("Clear", "x", "a"), node("Add", "a x", "b"), own("Repeat", "b", "y", repeats=2)
    )
    given = X.copy()
    result = tl.load(model, ops={"dsp::Clear": clear_first, "dsp::Repeat": repeated})(given)
    assert_same((result, given), (np.repeat(X * f32([1, 2, 2]), 2), X))


def test_custom_operators_that_do_not_fit_are_named():
    model = custom(own("Filter", "x", "y", taps=[1.0], order=2))
    with pytest.raises(UnsupportedError, match=r"dsp::Filter \(1x\)"):
        tl.load(model, ops={"other::Filter": filtered})
    with pytest.raises(TraceError, match=r"got keywords \['order'\]"):
        tl.load(model, ops={"dsp::Filter": filtered})(X)
    with pytest.raises(InputError, match="ops=: expected a dict"):
        tl.load(model, ops=[filtered])


def test_a_model_inside_a_trace_fuses_with_what_surrounds_it():
    nodes = [node("Mul", "x scale", "y"), node("Relu", "y", "z")]
    model = tl.load(make_model(nodes, {"x": (np.float32, [3]), "scale": f32(0)}, "y z"))

    @tl.jit
    def pipeline(x, scale):
        return model.run({"x": x + 1, "scale": scale})["z"] - 1

    assert_same(pipeline(X, 2.0), np.maximum((X + 1) * 2, 0) - 1)
    assert len(pipeline.explain(X, 2.0).tasks) == 1
    looped = tl.jit(lambda x: tl.repeat(2, lambda s: model(s, scale=3)[0], x))
    assert_same(looped(X), X * 9)
    for bad in floats(4), X.astype(float):
        with pytest.raises(InputError, match=r'input "x": expected float32\[3\]'):
            pipeline(bad, 2.0)


def test_branches_of_different_ranks_need_a_condition_that_is_known_before_the_run():
    branches = {
        "then_branch": make_graph([node("ReduceSum", "x", "a", keepdims=0)], {}, "a"),
        "else_branch": make_graph([node("Neg", "x", "b")], {}, "b"),
    }
    choice = helper.make_node("If", ["c"], ["y"], **branches)
    agree(make_model([choice], {"x": X, "c": YES}, "y"), {"x": X, "c": YES})
    computed = [node("ReduceMax", "x", "m"), node("IsNaN", "m", "c"), choice]
    with pytest.raises(UnsupportedError, match="expected one dtype and rank"):
        tl.load(custom(*computed))(X)
