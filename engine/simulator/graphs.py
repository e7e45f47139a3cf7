"""Simulated CUDA graphs. Each method named in `DriverFunction` is that driver function."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...jit_kernels.layouts import nvidia
from .gpus import SimulatedGpus
from .objects import DriverFailure, put, read, require
from .streams import SimulatedStream, StreamPoint, Work


@dataclass(eq=False)
class GraphNode:
    kind: str
    after: list[GraphNode]
    #: The node's work, in order. Only a child graph has several items.
    work: list[Work]


@dataclass(eq=False)
class CudaGraph:
    nodes: dict[int, GraphNode] = field(default_factory=dict)


@dataclass(eq=False)
class GraphExec:
    work: dict[GraphNode, list[Work]]
    #: A launch waits for the one before it.
    last: StreamPoint = field(default_factory=lambda: StreamPoint(passed=True))


class Graphs:
    def __init__(self, gpus: SimulatedGpus) -> None:
        self._gpus, self._handles, self._streams = gpus, gpus.handles, gpus.streams

    def cuStreamBeginCapture(self, stream: int, mode: int) -> None:
        queue = self._gpus.stream(stream)
        can = stream not in (0, nvidia.CU_STREAM_LEGACY) and queue.captured is None
        require(can, "it cannot be captured", nvidia.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        queue.captured = []

    def cuStreamEndCapture(self, stream: int, result: int) -> None:
        queue, graph = self._gpus.stream(stream), CudaGraph()
        if queue.captured is None:
            raise DriverFailure(nvidia.CUDA_ERROR_ILLEGAL_STATE, "it is not being captured")
        for work in queue.captured:
            node = GraphNode(work.kind, [*graph.nodes.values()][-1:], [work])
            graph.nodes[self._handles.add(node)] = node
        queue.captured = None
        put(result, self._handles.add(graph))

    def cuGraphCreate(self, result: int, flags: int) -> None:
        put(result, self._handles.add(CudaGraph()))

    def cuGraphAddKernelNode(
        self, result: int, graph: int, after: int, count: int, parameters: int
    ) -> None:
        self._add(result, graph, after, count, "kernel", self._kernel(parameters))

    def cuGraphAddMemcpyNode(
        self, result: int, graph: int, after: int, count: int, parameters: int, context: int
    ) -> None:
        self._add(result, graph, after, count, "copy", self._copy(parameters, context))

    def cuGraphAddChildGraphNode(
        self, result: int, graph: int, after: int, count: int, child: int
    ) -> None:
        self._add(result, graph, after, count, "child", self._child(child))

    def cuGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> None:
        nodes = self._handles.get(graph, CudaGraph).nodes.values()
        put(result, self._handles.add(GraphExec({node: node.work for node in nodes})))

    def cuGraphExecKernelNodeSetParams(self, executable: int, node: int, parameters: int) -> None:
        self._set(executable, node, "kernel", self._kernel(parameters))

    def cuGraphExecMemcpyNodeSetParams(
        self, executable: int, node: int, parameters: int, context: int
    ) -> None:
        self._set(executable, node, "copy", self._copy(parameters, context))

    def cuGraphExecChildGraphNodeSetParams(self, executable: int, node: int, child: int) -> None:
        self._set(executable, node, "child", self._child(child))

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        """Enqueues a graph, with a stream of its own for each chain of nodes."""
        graph, origin = self._handles.get(executable, GraphExec), self._gpus.stream(stream)
        self._streams.wait(origin, graph.last)
        start, marks, tails = (
            self._streams.record(origin),
            dict[GraphNode, StreamPoint](),
            dict[GraphNode, SimulatedStream](),
        )
        for node, work in graph.work.items():
            chain = next(
                (tails.pop(n) for n in node.after if n in tails), SimulatedStream(origin.device)
            )
            for mark in [marks[earlier] for earlier in node.after] or [start]:
                self._streams.wait(chain, mark)
            for item in work:
                self._streams.add(chain, item)
            marks[node], tails[node] = self._streams.record(chain), chain
        for node in tails:
            self._streams.wait(origin, marks[node])
        graph.last = self._streams.record(origin)

    def cuGraphDestroy(self, graph: int) -> None:
        for node in self._handles.get(graph, CudaGraph).nodes:
            self._handles.destroy(node, GraphNode)
        self._handles.destroy(graph, CudaGraph)

    def cuGraphExecDestroy(self, executable: int) -> None:
        self._handles.destroy(executable, GraphExec)

    def _add(
        self, result: int, graph: int, after_at: int, count: int, kind: str, work: list[Work]
    ) -> None:
        nodes, after = (
            self._handles.get(graph, CudaGraph).nodes,
            read(after_at, "i8", count).tolist(),
        )
        require(len(nodes.keys() & after) == count, "a dependency is repeated or of another graph")
        node = GraphNode(kind, [nodes[handle] for handle in after], work)
        nodes[handle := self._handles.add(node)] = node
        put(result, handle)

    def _set(self, executable: int, handle: int, kind: str, work: list[Work]) -> None:
        graph, node = self._handles.get(executable, GraphExec), self._handles.get(handle, GraphNode)
        require(node in graph.work and node.kind == kind, f"the graph has no such {kind} node")
        if _kinds(work) != _kinds(node.work):
            raise DriverFailure(nvidia.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, "its topology changes")
        graph.work[node] = list(map(_updated, node.work, work))

    def _kernel(self, parameters: int) -> list[Work]:
        [node] = read(parameters, nvidia.CUDA_KERNEL_NODE_PARAMS).tolist()
        function, *sizes, shared, pointers = node[:9]
        return [self._gpus.kernel(function, tuple(sizes[:3]), tuple(sizes[3:]), shared, pointers)]

    def _copy(self, parameters: int, context: int) -> list[Work]:
        [copy] = read(parameters, nvidia.CUDA_MEMCPY3D)
        types = {copy["srcMemoryType"], copy["dstMemoryType"]}
        is_plain = types == {nvidia.CU_MEMORYTYPE_UNIFIED} and copy["Height"] == copy["Depth"] == 1
        require(context and is_plain and copy["WidthInBytes"], "expected some bytes in a row")
        return [
            self._gpus.copy(*(int(copy[n]) for n in ("dstDevice", "srcDevice", "WidthInBytes")))
        ]

    def _child(self, graph: int) -> list[Work]:
        return [w for node in self._handles.get(graph, CudaGraph).nodes.values() for w in node.work]


def _updated(old: Work, new: Work) -> Work:
    """Returns a node's work after an update, with the driver's restrictions.

    The driver refuses to move a copy's end to other memory, but silently keeps old clusters.
    """

    def fail() -> None:
        raise DriverFailure(nvidia.CUDA_ERROR_LAUNCH_FAILED, "a kernel has another's clusters")

    require(old.fixed == new.fixed or new.kind != "copy", "an end of a copy is on another device")
    return new if old.fixed == new.fixed else Work(new.kind, fail)


def _kinds(work: Iterable[Work]) -> list[str]:
    return [item.kind for item in work]
