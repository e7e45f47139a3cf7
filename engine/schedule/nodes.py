"""The nodes of the execute graph. Each is the only source of what it stands for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, TypeVar

from ...errors import InternalError
from ..tasks.buffers import Buffer
from ..tasks.commands import Launch
from ..tasks.flows import CopyFlow
from ..tasks.steps import Step, Upload

_Node = TypeVar("_Node", bound="ExecuteNode")


class Touch(Enum):
    """What a node changes. Only launches are left for a run; the rest is Bind's."""

    NEITHER = auto()
    MEMORY = auto()
    LAUNCH = auto()
    BOTH = auto()


@dataclass(eq=False)
class ExecuteNode:
    """A node of the execute graph, with data edges (`inputs`) and control edges (`controls`).

    `index` is the position, among the lowered steps, of the one that the node is or serves.
    """

    touch: ClassVar[Touch] = Touch.NEITHER
    index: int
    inputs: list[ExecuteNode] = field(default_factory=list)
    controls: list[ExecuteNode] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return type(self).__name__

    def source(self, expected: type[_Node]) -> _Node:
        """Returns the node's only input, which must be of the `expected` class."""
        if len(self.inputs) != 1 or not isinstance(found := self.inputs[0], expected):
            came = ", ".join(node.kind for node in self.inputs) or "nothing"
            raise InternalError(f"{self.kind}: expected {expected.__name__} before it, got {came}")
        return found

    def wait_for(self, nodes: Iterable[ExecuteNode]) -> None:
        """Adds the control edges that no edge already stands for."""
        known = {self, *self.inputs}
        self.controls = list(dict.fromkeys(n for n in (*self.controls, *nodes) if n not in known))

    def producers(self) -> list[ExecuteNode]:
        """Returns the node's inputs, seen through views."""
        return [n.inputs[0] if isinstance(n, BuildRefTensor) else n for n in self.inputs]

    def launches_before(self) -> list[ExecuteNode]:
        """Returns the launches that must finish first, looking through all other nodes."""
        found, seen, stack = [], set(), [*self.inputs, *self.controls]
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            if node.touch is Touch.LAUNCH:
                found.append(node)
            else:
                stack += [*node.inputs, *node.controls]
        return found


@dataclass(eq=False, kw_only=True)
class LaunchStep(ExecuteNode):
    touch = Touch.LAUNCH
    step: Step


class BuildRefTensor(ExecuteNode):
    """A view of an upload."""


@dataclass(eq=False, kw_only=True)
class FreeMemory(ExecuteNode):
    """Ends the lifetime of an upload's memory, once all that it waits for is done."""

    touch = Touch.MEMORY
    buffer: Buffer


@dataclass(eq=False, kw_only=True)
class MixedCopy(ExecuteNode):
    """A copy that both allocates and submits, and so cannot be scheduled until it is split."""

    touch = Touch.BOTH
    uploads: tuple[Upload, ...]


class CopyH2D(MixedCopy):
    """An upload that always copies."""


class MakeSureTensorAtDevice(MixedCopy):
    """An upload that aliases its source if that is already on the GPU."""


class CopyFlowLaunch(MixedCopy):
    """The uploads that feed the launches of one op, and nothing else."""


@dataclass(eq=False, kw_only=True)
class Calc(ExecuteNode):
    """Bind's sizing rows, which say how each tensor travels."""

    flow: CopyFlow


class Alloc(ExecuteNode):
    """Room in a segment's batch for what a `Calc` has sized."""

    touch = Touch.MEMORY

    @property
    def flow(self) -> CopyFlow:
        return self.source(Calc).flow


@dataclass(eq=False, kw_only=True)
class Publish(ExecuteNode):
    """Points the slots of a flow's tensors at their room, before any byte moves."""

    #: The launches whose arguments carry the inlined bytes.
    carriers: tuple[Launch, ...] = ()

    @property
    def flow(self) -> CopyFlow:
        return self.source(Alloc).flow


class LaunchCopy(ExecuteNode):
    """The commands that move the bytes."""

    touch = Touch.LAUNCH

    @property
    def flow(self) -> CopyFlow:
        return self.source(Publish).flow


class CalcCopyFlowAllocSizes(Calc): ...


class AllocCopyFlowHbm(Alloc): ...


class PrepareCopyFlowResult(Publish): ...


class LaunchCopyFlowH2D(LaunchCopy): ...


class CalcDeviceCopySizes(Calc): ...


class AllocMemHbm(Alloc): ...


class ShareH2DCopyResult(Publish): ...


class LaunchH2DCopy(LaunchCopy): ...
