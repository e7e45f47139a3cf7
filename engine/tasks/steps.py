"""Steps: the work that lowering and scheduling produce. A GPU's are in `commands.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...base.abi import Kind, Stream
from ...base.device_names import CPU
from ...graph import symbolic as sym
from ...graph.shapes import Evaluator
from ...graph.symbolic import Int
from ..native.routines import Routine
from ..plan.failures import Failure
from .blocks import Word
from .buffers import Buffer, BufferSlice


@dataclass(eq=False, kw_only=True)
class Step:
    """A piece of work, with the slices that it reads and writes. Those decide its order."""

    name: str = ""
    reads: Sequence[BufferSlice] = ()
    writes: Sequence[BufferSlice] = ()
    #: Buffers that may be the same memory as one that the step writes.
    aliases: Sequence[Buffer] = ()
    location: str = ""
    device: str = CPU
    stream: Stream = Stream.COMPUTE
    #: Set on a copy: why it is made.
    reason: str = ""
    #: "clean", "control" or "host", unless the step is a kernel or a copy.
    category: str = ""
    #: The node whose kernel emitted the step, if any. Scheduling clears it.
    node: object = None

    @property
    def active(self) -> Int:
        """The condition under which the step has anything to do."""
        return 1

    def title(self, evaluate: Evaluator) -> str:
        """Returns the step's name as reports show it."""
        return self.name


@dataclass(eq=False, kw_only=True)
class Task(Step):
    """One call of a CPU kernel over `blocks` blocks: a row of the replay loop."""

    #: Compiled code, or a Python function, which gets a copy of the block.
    routine: Routine | Callable[[list[int]], None]
    arguments: Sequence[Word]
    blocks: Int
    #: An estimate in CPU cycles, which decides whether the workers help.
    work: Int
    kind: Kind = Kind.KERNEL
    #: Something of this process whose address is among the arguments, such as foreign code.
    owner: object = None
    #: The step on a GPU that this task submits, if it does.
    origin: Step | None = None
    #: Runs the task again on its block after a transient failure. Takes and returns a status.
    retry: Callable[[int, np.ndarray], int] | None = None
    failure: Failure | None = None

    @property
    def active(self) -> Int:
        return sym.less(0, self.blocks)


@dataclass(eq=False, kw_only=True)
class Upload(Step):
    """A tensor that a GPU needs, staged in pinned memory. Bind decides how it travels.

    Without `always`, a source that is already on the GPU needs no copy. `resident` says that it is.
    """

    source: BufferSlice
    target: BufferSlice
    always: bool
    resident: bool = False


@dataclass(eq=False, kw_only=True)
class Synchronize(Step):
    """Makes `waiter`, the host or a GPU, wait for all the segments of `device` so far."""

    waiter: str
    only_if: Int = 1

    @property
    def active(self) -> Int:
        return self.only_if

    def title(self, evaluate: Evaluator) -> str:
        return f"{self.waiter} waits for {self.device}"
