"""The passes over the execute graph, which fuse uploads and then split them.

A copy node both allocates and submits. Split, only its launch is left for the run, where a CUDA
graph can record it and a copy stream can overlap it with compute.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...base.abi import INLINE_BYTES
from ...graph import symbolic as sym
from ..tasks.commands import Launch
from ..tasks.flows import CopyFlow, FlowTensor
from ..tasks.steps import Step
from .execute_graph import ExecuteGraph
from .nodes import (
    AllocCopyFlowHbm,
    AllocMemHbm,
    BuildRefTensor,
    CalcCopyFlowAllocSizes,
    CalcDeviceCopySizes,
    CopyFlowLaunch,
    ExecuteNode,
    LaunchCopyFlowH2D,
    LaunchH2DCopy,
    LaunchStep,
    MixedCopy,
    PrepareCopyFlowResult,
    ShareH2DCopyResult,
)

# The most windows of one launch, since the driver limits the size of its arguments.
_MOST_WINDOWS = 8

#: A pass makes new nodes and changes none, so an error leaves the graph as it was.
Rewrite = Callable[[list[ExecuteNode]], list[ExecuteNode] | None]


def run_pass(graph: ExecuteGraph, name: str) -> bool:
    """Runs the pass `name` of `PASSES`. Returns whether it changed anything."""
    if (nodes := PASSES[name](graph.nodes)) is not None:
        graph.nodes = nodes
    return nodes is not None


def _consumers(nodes: list[ExecuteNode]) -> defaultdict[ExecuteNode, dict[LaunchStep, None]]:
    consumers: defaultdict[ExecuteNode, dict[LaunchStep, None]] = defaultdict(dict)
    for node in nodes:
        if isinstance(node, LaunchStep):
            for source in (*node.producers(), *node.controls):
                consumers[source][node] = None
    return consumers


def _fuse_copy_flows(nodes: list[ExecuteNode]) -> list[ExecuteNode] | None:
    """Fuses the uploads that feed only the launches of one op into a `CopyFlowLaunch`."""
    consumers = _consumers(nodes)
    # Each flow's members, keyed by its op's first launch, which none of them can come after.
    flows: defaultdict[LaunchStep, list[MixedCopy]] = defaultdict(list)
    firsts: dict[object, LaunchStep] = {}
    for node in nodes:
        if isinstance(node, LaunchStep) and isinstance(node.step, Launch):
            firsts.setdefault(node.step.node or node, node)
    for node in nodes:
        if isinstance(node, MixedCopy) and not isinstance(node, CopyFlowLaunch):
            served = {firsts.get(user.step.node or user) for user in consumers[node]}
            if len(served) == 1 and (first := served.pop()) and node.index <= first.index:
                flows[first].append(node)
    if not flows:
        return None

    new: dict[ExecuteNode, ExecuteNode] = {}
    last = {members[-1]: (first, members) for first, members in flows.items()}
    fused = {member for members in flows.values() for member in members}
    # A view of a member may stand before the last member, and waits for it here.
    result, waiting = [], []
    for node in nodes:
        if isinstance(node, MixedCopy) and node in last:
            first, members = last[node]
            flow = CopyFlowLaunch(
                first.index,
                [source for member in members for source in member.inputs],
                [source for member in members for source in member.controls],
                uploads=tuple(upload for member in members for upload in member.uploads),
            )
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
    if not any(isinstance(node, MixedCopy) for node in nodes):
        return None
    # For each old node: who gives its address, and who its bytes.
    address: dict[ExecuteNode, ExecuteNode] = {}
    done: dict[ExecuteNode, ExecuteNode] = {}
    result: list[ExecuteNode] = []
    consumers, windows = _consumers(nodes), Counter[Step]()
    for node in nodes:
        chain = [replace(node, controls=[])]
        if isinstance(node, MixedCopy):
            carriers = _carriers(node, [user.step for user in consumers[node]], windows)
            windows.update(carriers)
            chain = _chain(node, carriers)
        first = chain[0]
        first.inputs = [address[n] for n in node.inputs]
        first.wait_for(done[n] for n in node.controls)
        # An address is published before any byte moves. So all that reads the bytes, or frees
        # them, waits for the copy too; a view only passes the address on.
        if not isinstance(node, BuildRefTensor):
            first.wait_for(done[n] for n in node.producers() if isinstance(n, MixedCopy))
        result += chain
        address[node], done[node] = chain[-2:] if isinstance(node, MixedCopy) else (first, first)
    return result


def _chain(copy: MixedCopy, carriers: tuple[Launch, ...]) -> list[ExecuteNode]:
    """Returns the four nodes that `copy` splits into: size, allocate, publish and launch."""
    index, is_fused = copy.index, isinstance(copy, CopyFlowLaunch)
    budget = INLINE_BYTES if is_fused or carriers else 0
    flow = CopyFlow([FlowTensor(upload) for upload in copy.uploads], budget, bool(carriers))
    chain: list[ExecuteNode]
    if is_fused:
        chain = [
            CalcCopyFlowAllocSizes(index, flow=flow),
            AllocCopyFlowHbm(index),
            PrepareCopyFlowResult(index, carriers=carriers),
            LaunchCopyFlowH2D(index),
        ]
    else:
        chain = [
            CalcDeviceCopySizes(index, flow=flow),
            AllocMemHbm(index),
            ShareH2DCopyResult(index, carriers=carriers),
            LaunchH2DCopy(index),
        ]
    for earlier, later in itertools.pairwise(chain):
        later.inputs = [earlier]
    return chain


def _carriers(copy: MixedCopy, users: Sequence[Step], windows: Counter[Step]) -> tuple[Launch, ...]:
    """Returns all `users` if each can take the copy's bytes as launch arguments, else none.

    `windows` counts those that each has already. What several ops read travels this way only if it
    is small at any size, as a number is.
    """
    moved = {upload.target.buffer for upload in copy.uploads if not upload.resident}
    is_small = all(sym.bounds(buffer.size)[1] <= INLINE_BYTES for buffer in moved)
    launches = tuple(
        step
        for step in users
        if isinstance(step, Launch)
        and step.is_built_in
        and windows[step] < _MOST_WINDOWS
        # Each block has its own copy of the arguments, so nothing may write them.
        and moved.isdisjoint(slice_.buffer.root for slice_ in step.writes)
    )
    is_worth = moved and (is_small or isinstance(copy, CopyFlowLaunch))
    return launches if is_worth and len(launches) == len(users) else ()


PASSES: dict[str, Rewrite] = {
    "FuseCopyFlows": _fuse_copy_flows,
    "SplitMixedLaunchMemory": _split_mixed_launch_memory,
}
