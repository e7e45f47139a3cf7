"""The passes over the execute graph, which fuse uploads and then split them.

A copy node both allocates and submits. Split, only its launch is left for the run, where a CUDA
graph can record it and a copy stream can overlap it with compute.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from ..tasks.steps import Launch
from .execute_graph import ExecuteGraph, ExecuteNode, Touch

_FLOW = "CalcCopyFlowAllocSizes", "AllocCopyFlowHbm", "PrepareCopyFlowResult", "LaunchCopyFlowH2D"
_SINGLE = "CalcDeviceCopySizes", "AllocMemHbm", "ShareH2DCopyResult", "LaunchH2DCopy"

#: A pass makes new nodes and changes none, so an error leaves the graph as it was.
Rewrite = Callable[[list[ExecuteNode]], list[ExecuteNode] | None]


def run_pass(graph: ExecuteGraph, name: str) -> bool:
    """Returns whether the pass changed anything."""
    start = time.perf_counter()
    nodes = PASSES[name](graph.nodes)
    graph.timings[name] = time.perf_counter() - start
    if nodes is not None:
        graph.nodes = nodes
    return nodes is not None


def _fuse_copy_flows(nodes: list[ExecuteNode]) -> list[ExecuteNode] | None:
    """The uploads that feed one launch, and nothing else, become one `CopyFlowLaunch`."""
    consumers: defaultdict[ExecuteNode, set[ExecuteNode]] = defaultdict(set)
    for node in nodes:
        for source in (*node.producers(), *node.controls) if node.step else ():
            consumers[source].add(node)
    flows: defaultdict[ExecuteNode, list[ExecuteNode]] = defaultdict(list)
    for node in nodes:
        if node.kind in ("CopyH2D", "MakeSureTensorAtDevice") and len(consumers[node]) == 1:
            [consumer] = consumers[node]
            if isinstance(consumer.step, Launch):
                flows[consumer].append(node)
    if not flows:
        return None

    new: dict[ExecuteNode, ExecuteNode] = {}
    last = {members[-1]: (launch, members) for launch, members in flows.items()}
    fused = {member for members in flows.values() for member in members}
    # A view of a member may stand before the last member, and waits for it here.
    result, waiting = [], []
    for node in nodes:
        if node in last:
            launch, members = last[node]
            flow = ExecuteNode("CopyFlowLaunch", launch.index)
            flow.inputs = [source for member in members for source in member.inputs]
            flow.controls = [source for member in members for source in member.controls]
            flow.uploads = tuple(upload for member in members for upload in member.uploads)
            new |= dict.fromkeys(members, _copied(flow, new))
            result.append(new[node])
        elif node not in fused:
            waiting.append(node)
        ready = [n for n in waiting if all(source in new for source in n.inputs)]
        for other in ready:
            waiting.remove(other)
            new[other] = _copied(other, new)
            result.append(new[other])
    return result


def _copied(node: ExecuteNode, new: dict[ExecuteNode, ExecuteNode]) -> ExecuteNode:
    copy = replace(node, inputs=list(dict.fromkeys(new[n] for n in node.inputs)), controls=[])
    copy.wait_for(new[n] for n in node.controls)
    return copy


def _split_mixed_launch_memory(nodes: list[ExecuteNode]) -> list[ExecuteNode] | None:
    if not any(node.touch is Touch.BOTH for node in nodes):
        return None
    # For each old node: who gives its address, and who its bytes.
    address: dict[ExecuteNode, ExecuteNode] = {}
    done: dict[ExecuteNode, ExecuteNode] = {}
    result = []
    for node in nodes:
        first = replace(node, inputs=[address[n] for n in node.inputs], controls=[])
        first.wait_for(done[n] for n in node.controls)
        # An address is published before any byte moves. So all that reads the bytes, or frees
        # them, waits for the copy too; a view only passes the address on.
        if node.kind != "BuildRefTensor":
            first.wait_for(done[n] for n in node.producers() if n.touch is Touch.BOTH)
        result.append(first)
        address[node] = done[node] = first
        if node.touch is Touch.BOTH:
            first.kind, *kinds = _FLOW if node.kind == "CopyFlowLaunch" else _SINGLE
            for kind in kinds:
                result.append(ExecuteNode(kind, node.index, [result[-1]], uploads=node.uploads))
            address[node], done[node] = result[-2:]
    return result


PASSES: dict[str, Rewrite] = {
    "FuseCopyFlows": _fuse_copy_flows,
    "SplitMixedLaunchMemory": _split_mixed_launch_memory,
}
