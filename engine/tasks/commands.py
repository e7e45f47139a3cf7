"""The steps that a GPU runs, and the segment that submits them together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...graph import symbolic as sym
from ...graph.symbolic import Int, Shape
from ..native.loader import Code
from .blocks import Word
from .buffers import BufferSlice
from .flows import CopyFlow, UploadBatch
from .steps import Step


@dataclass(frozen=True)
class ByValue:
    """A scalar on the host as a parameter of a CUDA kernel."""

    source: BufferSlice


@dataclass(frozen=True)
class Inlined:
    """A copy flow's window in a launch: its bytes on the host, and where slots point."""

    flow: CopyFlow
    source: BufferSlice
    target: BufferSlice


@dataclass(eq=False, kw_only=True)
class Launch(Step):
    """A launch of a kernel on a GPU."""

    function: Code
    arguments: Sequence[Word | ByValue]
    grid: Shape
    block: Shape
    shared_bytes: Int = 0
    #: Whether the kernel is the engine's own, and so can take tensors in its arguments.
    is_built_in: bool = False
    inlined: tuple[Inlined, ...] = ()

    @property
    def active(self) -> Int:
        return sym.every(*(sym.less(0, size) for size in self.grid))


@dataclass(eq=False, kw_only=True)
class Transfer(Step):
    """A copy of dense bytes between a GPU and pinned memory or another GPU."""

    source: BufferSlice
    target: BufferSlice
    #: The steps that the transfer is made for, each with the bytes that it moves for that one.
    serves: Sequence[tuple[Step, Int]] = ()

    @property
    def active(self) -> Int:
        return sym.less(0, self.target.size)


@dataclass(eq=False, kw_only=True)
class RecordEvent(Step):
    """Marks a point of a stream."""


@dataclass(eq=False, kw_only=True)
class WaitEvent(Step):
    event: RecordEvent


@dataclass(eq=False, kw_only=True)
class Segment(Step):
    """Work on one GPU that needs nothing of the host once it is submitted: one CUDA graph."""

    commands: list[Step]
    batch: UploadBatch
