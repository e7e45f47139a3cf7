"""The execute graph, its passes, and the sizing of copy flows."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats
from support.devices import to_device
from thunkline.engine.schedule import copy_flows
from thunkline.engine.schedule.execute_graph import ExecuteGraph
from thunkline.engine.schedule.nodes import Calc, FreeMemory, LaunchCopy, LaunchStep, Touch
from thunkline.errors import InternalError

X = floats(4, 4)
FLOW = ["CalcCopyFlowAllocSizes", "AllocCopyFlowHbm", "PrepareCopyFlowResult", "LaunchCopyFlowH2D"]
SINGLE = ["CalcDeviceCopySizes", "AllocMemHbm", "ShareH2DCopyResult", "LaunchH2DCopy"]


def mixed_uses(a, b, c):
    """Two uploads feed one launch, one through a view. Two more have several readers."""
    made = tl.on_device(-c, "cpu")
    return a.T * b, c.sum(0), c.sum(1), made.max(0), made.max(1)


@pytest.fixture(scope="module")
def report():
    return tl.jit(mixed_uses, device="cuda").explain(X, X, X)


def kinds(graph):
    return [node.kind for node in graph.nodes]


def test_uploads_of_one_launch_fuse_and_the_rest_keep_their_kind(report):
    mixed = report._schedule.orders[0].mixed
    copies = {node.kind: len(node.uploads) for node in mixed.nodes if node.touch is Touch.BOTH}
    assert copies == {"CopyFlowLaunch": 2, "MakeSureTensorAtDevice": 1, "CopyH2D": 1}
    assert "CopyFlowLaunch" in report.execute_graph(split=False)
    assert "CopyFlowLaunch" not in report.execute_graph()


def test_the_split_makes_chains_of_four_that_serve_the_same_step(report):
    nodes = report._schedule.orders[0].split.nodes
    chains = [nodes[i : i + 4] for i, node in enumerate(nodes) if node.kind.startswith("Calc")]
    assert sorted([node.kind for node in chain] for chain in chains) == [FLOW, SINGLE, SINGLE]
    for chain in chains:
        assert [node.inputs for node in chain[1:]] == [[node] for node in chain[:3]]
        assert len({node.index for node in chain}) == 1
    [flow] = [chain for chain in chains if chain[0].kind == FLOW[0]]
    [served] = [
        node for node in nodes if isinstance(node, LaunchStep) and node.step.name == "multiply"
    ]
    assert flow[-1].index == served.index


def test_readers_and_frees_take_the_address_early_but_wait_for_the_launch(report):
    nodes = report._schedule.orders[0].split.nodes
    launches = {node.inputs[0]: node for node in nodes if node.kind in (FLOW[-1], SINGLE[-1])}
    assert "BuildRefTensor" in kinds(report._schedule.orders[0].split)
    for node in nodes:
        assert len({*node.inputs, *node.controls}) == len(node.inputs) + len(node.controls)
        if isinstance(node, LaunchStep | FreeMemory):
            assert all(launches[p] in node.controls for p in node.producers() if p in launches)
        if isinstance(node, FreeMemory):
            buffers = {tensor.upload.target.buffer for tensor in node.inputs[0].flow.tensors}
            readers = (c.step for c in node.controls if isinstance(c, LaunchStep))
            assert any(slice_.buffer in buffers for step in readers for slice_ in step.reads)


def plan_after(monkeypatch, damage):
    """The offsets and sizes of a plan whose split graph has been changed."""
    split = copy_flows.PASSES["SplitMixedLaunchMemory"]

    def damaged(nodes):
        return damage(split(nodes) or nodes, nodes)

    with monkeypatch.context() as patch:
        patch.setitem(copy_flows.PASSES, "SplitMixedLaunchMemory", damaged)
        instance = tl.jit(mixed_uses, device="cuda")._bind([floats(200, 200)] * 3, {})
    [order] = instance.loaded.blueprint.schedule.orders
    return [step.name for step in order.flat_steps()], list(order.lifetimes.values())


def outcome(monkeypatch, damage):
    try:
        return plan_after(monkeypatch, damage)
    except InternalError:
        return "caught"


def test_without_the_split_there_is_no_plan(monkeypatch):
    with pytest.raises(InternalError, match="split"):
        plan_after(monkeypatch, lambda split, mixed: mixed)


@pytest.mark.parametrize("kind", [*FLOW, *SINGLE, "FreeMemory"])
def test_removing_a_node_changes_the_plan_or_is_caught(monkeypatch, kind):
    def without(nodes, mixed):
        doomed = [node for node in nodes if node.kind == kind]
        for node in nodes:
            node.inputs = [x for n in node.inputs for x in (n.inputs if n in doomed else [n])]
            node.controls = [n for n in node.controls if n not in doomed]
        return [node for node in nodes if node not in doomed]

    assert outcome(monkeypatch, without) != plan_after(monkeypatch, lambda nodes, mixed: nodes)


@pytest.mark.parametrize(
    ("waiter", "awaited"), [(LaunchStep, LaunchCopy), (FreeMemory, LaunchStep)]
)
def test_removing_control_edges_changes_the_plan_or_is_caught(monkeypatch, waiter, awaited):
    def without(nodes, mixed):
        for node in nodes:
            if isinstance(node, waiter):
                node.controls = [n for n in node.controls if not isinstance(n, awaited)]
        return nodes

    assert outcome(monkeypatch, without) != plan_after(monkeypatch, lambda nodes, mixed: nodes)


def test_binds_sizing_rows_are_those_of_the_calc_nodes(monkeypatch):
    def no_budget(nodes):
        nodes = split(nodes)
        for node in nodes:
            if isinstance(node, Calc):
                node.flow.budget = 0
        return nodes

    split = copy_flows.PASSES["SplitMixedLaunchMemory"]
    assert flows(tl.jit(np.negative, device="cuda"), X) == [(64, "inlined")]
    monkeypatch.setitem(copy_flows.PASSES, "SplitMixedLaunchMemory", no_budget)
    assert flows(tl.jit(np.negative, device="cuda"), X) == [(64, "spilled")]


def test_the_pass_reports_a_change_is_timed_and_leaves_no_half_rewrite(report, monkeypatch):
    graph = ExecuteGraph(report._schedule.orders[0].mixed.nodes)
    before = graph.dump()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(copy_flows, "LaunchH2DCopy", None)
        copy_flows.run_pass(graph, "SplitMixedLaunchMemory")
    assert graph.dump() == before
    assert [copy_flows.run_pass(graph, "SplitMixedLaunchMemory") for _ in range(2)] == [True, False]
    [split] = (x for x in report.passes if x.name == "SplitMixedLaunchMemory")
    assert (split.runs, split.changes, split.seconds > 0) == (1, 1, True)


def flows(executable, *arguments):
    return [(copy.bytes, copy.flow) for copy in executable.explain(*arguments).copies if copy.flow]


def test_inlining_goes_in_order_and_a_miss_spends_nothing(forbid_compiling):
    def add(a, b, c, d):
        return a + b + c + d

    executable = tl.jit(add, device="cuda")
    one, wide, none = floats(1, 1), floats(1, 31), floats(0, 1)
    cases = [
        ((one, wide, one, floats(28, 1)), ["inlined", "spilled", "inlined", "inlined"]),
        ((wide, one, none, one), ["inlined", "spilled", "empty", "spilled"]),
    ]
    for arguments, expected in cases:
        check(add, *arguments, executable=executable)
        assert flows(executable, *arguments) == [
            (x.nbytes, flow) for x, flow in zip(arguments, expected, strict=True)
        ]
        forbid_compiling()


def test_a_resident_tensor_is_aliased_and_eight_byte_values_stay_aligned():
    executable = tl.jit(lambda small, x, wide: small + x + wide)
    arguments = np.ones(1, np.int8), to_device(X), np.ones(1)
    assert sorted(flows(executable, *arguments)) == [
        (1, "inlined"),
        (8, "inlined"),
        (64, "resident"),
    ]
    np.testing.assert_allclose(executable(*arguments).copy_to_host(), X + 2, 1e-6)


@pytest.mark.simulator
def test_small_tensors_share_a_transfer_and_large_ones_overlap_compute(simulator):
    def two_steps(a, b, large):
        return (a + b).sum(0), large.max(0)

    executable = tl.jit(two_steps, device="cuda")
    for columns, transfers in (9, 1), (9000, 2):
        simulator.calls.clear()
        check(two_steps, X, floats(400, 1, 4), floats(2, columns), executable=executable)
        assert simulator.calls["H2D"] == transfers


@pytest.mark.simulator
@pytest.mark.parametrize(
    "function",
    [
        lambda x, host: x * host[::-1].T,
        lambda x, host: (x + host).sum(1),
        lambda x, host: x @ host,
        lambda x, host: np.take(host, x.argmax(0), 0),
    ],
)
def test_inlined_bytes_reach_a_built_in_kernel_with_no_transfer(simulator, function):
    executable, x = tl.jit(function), to_device(X)
    hosts = [floats(4, 4, seed=seed) for seed in (1, 2)]
    results = [executable(x, host) for host in hosts]
    assert_same([r.copy_to_host() for r in results], [function(X, host) for host in hosts], 1e-5)
    assert simulator.calls["H2D"] == 0


@pytest.mark.simulator
def test_inlined_bytes_that_a_kernel_writes_are_transferred(simulator):
    def assigned(x, host):
        host[1] = x[0]
        return x + 1

    host = X.copy()
    tl.jit(assigned)(to_device(X), host)
    assert_same(host, X[[0, 0, 2, 3]])
