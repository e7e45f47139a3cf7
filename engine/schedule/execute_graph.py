"""The execute graph: steps and the memory they need, with data edges and control edges."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...base.device_names import CPU
from ...errors import InternalError
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.commands import Launch
from ..tasks.steps import Step, Upload
from .nodes import (
    Alloc,
    BuildRefTensor,
    Calc,
    CopyH2D,
    ExecuteNode,
    FreeMemory,
    LaunchCopy,
    LaunchStep,
    MakeSureTensorAtDevice,
    MixedCopy,
    Publish,
    Touch,
)

_Node = TypeVar("_Node", bound=ExecuteNode)


@dataclass
class ExecuteGraph:
    nodes: list[ExecuteNode]

    def of_type(self, kind: type[_Node]) -> list[_Node]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def require_split(self) -> None:
        """Raises unless the graph can be scheduled: each copy is split, and its memory freed."""
        seen: set[ExecuteNode] = set()
        for node in self.nodes:
            if node.touch is Touch.BOTH:
                raise InternalError(f"{node.kind} both allocates and submits; expected it split")
            if not seen.issuperset([*node.inputs, *node.controls]):
                raise InternalError(f"{node.kind} has an edge from no earlier node")
            seen.add(node)
        flows = {node.flow for node in self.of_type(Calc)}
        stages = {
            "allocated": {node.flow for node in self.of_type(Alloc)},
            "published": {node.flow for node in self.of_type(Publish)},
            "launched": {node.flow for node in self.of_type(LaunchCopy)},
            "freed": {node.source(Publish).flow for node in self.of_type(FreeMemory)},
        }
        for stage, reached in stages.items():
            if any(flow.moving for flow in flows - reached):
                raise InternalError(f"an upload is sized, but never {stage}")

    def dump(self) -> str:
        numbers = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node, number in numbers.items():
            line = f"{number} = {node.kind}({', '.join(numbers[n] for n in node.inputs)})"
            if node.controls:
                line += f" after {', '.join(numbers[n] for n in node.controls)}"
            if isinstance(node, LaunchStep):
                line += f"  {node.step.name} on {node.step.device}"
            lines.append(line)
        return "\n".join(lines)


def build(steps: Sequence[Step], inputs: Collection[Buffer]) -> ExecuteGraph:
    """Builds the execute graph from what each step reads and writes.

    `inputs` are the caller's buffers.
    """
    builder = _Builder({buffer for buffer in inputs if buffer.device != CPU})
    for index, step in enumerate(steps):
        builder.add(index, step)
    for buffer, node in builder.uploaded.items():
        builder.nodes.append(free := FreeMemory(node.index, [node], buffer=buffer))
        free.wait_for(builder.users[buffer])
    return ExecuteGraph(builder.nodes)


class _Builder:
    def __init__(self, resident: set[Buffer]) -> None:
        self.nodes: list[ExecuteNode] = []
        self.uploaded: dict[Buffer, ExecuteNode] = {}
        self.users: defaultdict[Buffer, list[ExecuteNode]] = defaultdict(list)
        self._resident = resident
        self._writers: dict[Buffer, ExecuteNode] = {}
        self._readers: defaultdict[Buffer, list[ExecuteNode]] = defaultdict(list)
        self._sure: dict[Buffer, ExecuteNode] = {}

    def add(self, index: int, step: Step) -> None:
        node: ExecuteNode = LaunchStep(index, step=step)
        if isinstance(step, Upload):
            node = (CopyH2D if step.always else MakeSureTensorAtDevice)(index, uploads=(step,))
            self.uploaded[step.target.buffer] = node
        sources = (self._source(index, step, slice_) for slice_ in step.reads)
        node.inputs = list(dict.fromkeys(filter(None, sources)))
        read, written = ([x.buffer.root for x in slices] for slices in (step.reads, step.writes))
        users = ([self._writers.get(b), *self._readers[b]] for b in (*written, *step.aliases))
        node.wait_for(filter(None, itertools.chain.from_iterable(users)))
        for buffer in read:
            # The caller's buffer may have been staged since it was found resident.
            if buffer in self._sure and buffer in self._writers:
                node.wait_for([self._writers[buffer]])
            self._readers[buffer].append(node)
        for buffer in written:
            self._writers[buffer], self._readers[buffer] = node, []
        for buffer in read + written:
            self.users[buffer].append(node)
        self.nodes.append(node)

    def _source(self, index: int, step: Step, slice_: BufferSlice) -> ExecuteNode | None:
        buffer = slice_.buffer.root
        if buffer in self._resident and isinstance(step, Launch) and buffer not in self._sure:
            whole = BufferSlice.of_bytes(buffer, buffer.size)
            upload = Upload(
                source=whole, target=whole, always=False, resident=True, device=buffer.device
            )
            upload.location, upload.reason = step.location, "an input"
            self._sure[buffer] = MakeSureTensorAtDevice(index, uploads=(upload,))
            self.nodes.append(self._sure[buffer])
        source = self._sure.get(buffer) or self._writers.get(buffer)
        if not isinstance(source, MixedCopy) or slice_.fills_buffer:
            return source
        self.nodes.append(BuildRefTensor(index, [source]))
        return self.nodes[-1]
