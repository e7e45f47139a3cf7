"""The execute graph: steps and the memory they need, with data edges and control edges."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ...graph.ir import CPU
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.steps import Launch, Step, Upload


class Touch(Enum):
    """What a node changes. Only launches are left for a run; the rest is Bind's."""

    NEITHER = auto()
    MEMORY = auto()
    LAUNCH = auto()
    BOTH = auto()


TOUCHES = {
    **dict.fromkeys(["Launch", "LaunchCopyFlowH2D", "LaunchH2DCopy"], Touch.LAUNCH),
    **dict.fromkeys(["CopyH2D", "MakeSureTensorAtDevice", "CopyFlowLaunch"], Touch.BOTH),
    **dict.fromkeys(["AllocCopyFlowHbm", "AllocMemHbm", "FreeMemory"], Touch.MEMORY),
    **dict.fromkeys(["CalcCopyFlowAllocSizes", "CalcDeviceCopySizes"], Touch.NEITHER),
    **dict.fromkeys(
        ["PrepareCopyFlowResult", "ShareH2DCopyResult", "BuildRefTensor"], Touch.NEITHER
    ),
}


@dataclass(eq=False)
class ExecuteNode:
    """`index` is the position, among the lowered steps, of the one that the node is or serves."""

    kind: str
    index: int
    inputs: list[ExecuteNode] = field(default_factory=list)
    controls: list[ExecuteNode] = field(default_factory=list)
    step: Step | None = None
    uploads: tuple[Upload, ...] = ()

    @property
    def touch(self) -> Touch:
        return TOUCHES[self.kind]

    def wait_for(self, nodes: Iterable[ExecuteNode]) -> None:
        """Adds the control edges that no edge already stands for."""
        known = {self, *self.inputs}
        self.controls = list(dict.fromkeys(n for n in (*self.controls, *nodes) if n not in known))

    def producers(self) -> list[ExecuteNode]:
        """Its inputs, seen through views."""
        return [n.inputs[0] if n.kind == "BuildRefTensor" else n for n in self.inputs]

    def launches_before(self) -> list[ExecuteNode]:
        """The launches that must finish first, seen through the nodes that are none."""
        found, seen, stack = [], set(), [*self.inputs, *self.controls]
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            if node.touch in (Touch.LAUNCH, Touch.BOTH):
                found.append(node)
            else:
                stack += [*node.inputs, *node.controls]
        return found


@dataclass
class ExecuteGraph:
    nodes: list[ExecuteNode]
    #: How long each pass took, in seconds.
    timings: dict[str, float] = field(default_factory=dict)

    def dump(self) -> str:
        numbers = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node, number in numbers.items():
            line = f"{number} = {node.kind}({', '.join(numbers[n] for n in node.inputs)})"
            if node.controls:
                line += f" after {', '.join(numbers[n] for n in node.controls)}"
            lines.append(f"{line}  {node.step.name} on {node.step.device}" if node.step else line)
        return "\n".join(lines)


def build(steps: Sequence[Step], inputs: Collection[Buffer]) -> ExecuteGraph:
    """Derives the edges from what each step reads and writes. `inputs` are the caller's buffers."""
    builder = _Builder({buffer for buffer in inputs if buffer.device != CPU})
    for index, step in enumerate(steps):
        builder.add(index, step)
    for buffer, node in builder.uploaded.items():
        builder.nodes.append(free := ExecuteNode("FreeMemory", node.index, [node]))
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
        node = ExecuteNode("Launch", index, step=step)
        if isinstance(step, Upload):
            node = ExecuteNode(
                "CopyH2D" if step.always else "MakeSureTensorAtDevice", index, uploads=(step,)
            )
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
            self._sure[buffer] = ExecuteNode("MakeSureTensorAtDevice", index, uploads=(upload,))
            self.nodes.append(self._sure[buffer])
        source = self._sure.get(buffer) or self._writers.get(buffer)
        if source is None or not source.uploads or slice_.fills_buffer:
            return source
        self.nodes.append(ExecuteNode("BuildRefTensor", index, [source]))
        return self.nodes[-1]
