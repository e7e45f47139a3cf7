"""CUDA graphs. Each method named as in `DriverFunction` is that function of the driver."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...jit_kernels.layouts import nvidia
from .objects import DriverFailure, put, read, require
from .streams import Mark, Stream, Work

if TYPE_CHECKING:
    from .driver import SimulatedDriver


@dataclass(eq=False)
class Node:
    kind: str
    after: list[Node]
    #: In order. Only a child graph has several.
    work: list[Work]


@dataclass(eq=False)
class Graph:
    nodes: dict[int, Node] = field(default_factory=dict)


@dataclass(eq=False)
class Executable:
    work: dict[Node, list[Work]]
    #: A launch waits for the one before it.
    last: Mark = field(default_factory=lambda: Mark(passed=True))


class Graphs:
    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver, self._handles, self._streams = driver, driver.handles, driver.streams

    def cuStreamBeginCapture(self, stream: int, mode: int) -> None:
        queue = self._driver.stream(stream)
        can = stream not in (0, nvidia.CU_STREAM_LEGACY) and queue.captured is None
        require(can, "it cannot be captured", nvidia.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        queue.captured = []

    def cuStreamEndCapture(self, stream: int, result: int) -> None:
        queue, graph = self._driver.stream(stream), Graph()
        if queue.captured is None:
            raise DriverFailure(nvidia.CUDA_ERROR_ILLEGAL_STATE, "it is not being captured")
        for work in queue.captured:
            node = Node(work.kind, [*graph.nodes.values()][-1:], [work])
            graph.nodes[self._handles.add(node)] = node
        queue.captured = None
        put(result, self._handles.add(graph))

    def cuGraphCreate(self, result: int, flags: int) -> None:
        put(result, self._handles.add(Graph()))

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
        nodes = self._handles.get(graph, Graph).nodes.values()
        put(result, self._handles.add(Executable({node: node.work for node in nodes})))

    def cuGraphExecKernelNodeSetParams(self, executable: int, node: int, parameters: int) -> None:
        self._set(executable, node, "kernel", self._kernel(parameters))

    def cuGraphExecMemcpyNodeSetParams(
        self, executable: int, node: int, parameters: int, context: int
    ) -> None:
        self._set(executable, node, "copy", self._copy(parameters, context))

    def cuGraphExecChildGraphNodeSetParams(self, executable: int, node: int, child: int) -> None:
        self._set(executable, node, "child", self._child(child))

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        """Each chain of nodes gets a stream of its own."""
        graph, origin = self._handles.get(executable, Executable), self._driver.stream(stream)
        self._streams.wait(origin, graph.last)
        start, marks, tails = self._streams.record(origin), dict[Node, Mark](), dict[Node, Stream]()
        for node, work in graph.work.items():
            chain = next((tails.pop(n) for n in node.after if n in tails), Stream(origin.device))
            for mark in [marks[earlier] for earlier in node.after] or [start]:
                self._streams.wait(chain, mark)
            for item in work:
                self._streams.add(chain, item)
            marks[node], tails[node] = self._streams.record(chain), chain
        for node in tails:
            self._streams.wait(origin, marks[node])
        graph.last = self._streams.record(origin)

    def cuGraphDestroy(self, graph: int) -> None:
        for node in self._handles.get(graph, Graph).nodes:
            self._handles.destroy(node, Node)
        self._handles.destroy(graph, Graph)

    def cuGraphExecDestroy(self, executable: int) -> None:
        self._handles.destroy(executable, Executable)

    def _add(
        self, result: int, graph: int, after_at: int, count: int, kind: str, work: list[Work]
    ) -> None:
        nodes, after = self._handles.get(graph, Graph).nodes, read(after_at, "i8", count).tolist()
        require(len(nodes.keys() & after) == count, "a dependency is repeated or of another graph")
        node = Node(kind, [nodes[handle] for handle in after], work)
        nodes[handle := self._handles.add(node)] = node
        put(result, handle)

    def _set(self, executable: int, handle: int, kind: str, work: list[Work]) -> None:
        graph, node = self._handles.get(executable, Executable), self._handles.get(handle, Node)
        require(node in graph.work and node.kind == kind, f"the graph has no such {kind} node")
        if _kinds(work) != _kinds(node.work):
            raise DriverFailure(nvidia.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, "its topology changes")
        graph.work[node] = list(map(_updated, node.work, work))

    def _kernel(self, parameters: int) -> list[Work]:
        [node] = read(parameters, nvidia.CUDA_KERNEL_NODE_PARAMS).tolist()
        function, *sizes, shared, pointers = node[:9]
        return [self._driver.kernel(function, tuple(sizes[:3]), tuple(sizes[3:]), shared, pointers)]

    def _copy(self, parameters: int, context: int) -> list[Work]:
        [copy] = read(parameters, nvidia.CUDA_MEMCPY3D)
        types = {copy["srcMemoryType"], copy["dstMemoryType"]}
        is_plain = types == {nvidia.CU_MEMORYTYPE_UNIFIED} and copy["Height"] == copy["Depth"] == 1
        require(context and is_plain and copy["WidthInBytes"], "expected some bytes in a row")
        return [
            self._driver.copy(*(int(copy[n]) for n in ("dstDevice", "srcDevice", "WidthInBytes")))
        ]

    def _child(self, graph: int) -> list[Work]:
        return [w for node in self._handles.get(graph, Graph).nodes.values() for w in node.work]


def _updated(old: Work, new: Work) -> Work:
    """The driver refuses to move a copy's end to other memory, but silently keeps old clusters."""

    def fail() -> None:
        raise DriverFailure(nvidia.CUDA_ERROR_LAUNCH_FAILED, "a kernel has another's clusters")

    require(old.fixed == new.fixed or new.kind != "copy", "an end of a copy is on another device")
    return new if old.fixed == new.fixed else Work(new.kind, fail)


def _kinds(work: Iterable[Work]) -> list[str]:
    return [item.kind for item in work]
