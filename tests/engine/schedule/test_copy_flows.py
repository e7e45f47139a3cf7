"""The execute graph, its passes, and the sizing of copy flows."""

import numpy as np
import pytest

import thunkline as tl
from support import check, floats
from support.devices import to_device
from thunkline.engine.schedule import copy_flows
from thunkline.engine.schedule.execute_graph import ExecuteGraph, Touch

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
    [served] = [node for node in nodes if node.step and node.step.name == "multiply"]
    assert flow[-1].index == served.index


def test_readers_and_frees_take_the_address_early_but_wait_for_the_launch(report):
    nodes = report._schedule.orders[0].split.nodes
    launches = {node.inputs[0]: node for node in nodes if node.kind in (FLOW[-1], SINGLE[-1])}
    assert "BuildRefTensor" in kinds(report._schedule.orders[0].split)
    for node in nodes:
        assert len({*node.inputs, *node.controls}) == len(node.inputs) + len(node.controls)
        if node.step or node.kind == "FreeMemory":
            assert all(launches[p] in node.controls for p in node.producers() if p in launches)
        if node.kind == "FreeMemory":
            buffers = {upload.target.buffer for upload in node.inputs[0].uploads}
            assert any(
                slice_.buffer in buffers for c in node.controls if c.step for slice_ in c.step.reads
            )


def test_the_pass_reports_a_change_is_timed_and_leaves_no_half_rewrite(report, monkeypatch):
    graph = ExecuteGraph(report._schedule.orders[0].mixed.nodes)
    before = graph.dump()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="unpack"):
        patch.setattr(copy_flows, "_SINGLE", ())
        copy_flows.run_pass(graph, "SplitMixedLaunchMemory")
    assert graph.dump() == before
    assert [copy_flows.run_pass(graph, "SplitMixedLaunchMemory") for _ in range(2)] == [True, False]
    assert list(graph.timings) == ["SplitMixedLaunchMemory"]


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
