"""What a kind of device gives the compiler, and the choice among its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...errors import UnsupportedError
from ...graph.ir import Node
from ...graph.symbolic import Int
from ..devices import registry
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.state import StateLayout
from ..tasks.steps import Step, Task
from .kernels import KernelEntry, KernelTable, dtypes_of


class Target(ABC):
    """The compiler's view of a kind of device. Each back end has one: `TARGET` in `target.py`."""

    kernels: KernelTable

    @abstractmethod
    def copy(
        self, source: BufferSlice, target: BufferSlice, axes: Sequence[StridedAxis], only_if: Int
    ) -> Step:
        """Returns a step that copies along `axes`, with the source's and the target's strides."""

    @abstractmethod
    def clean(self, device: str, ranges: Sequence[Word], size: Int) -> Step:
        """Returns a step that zeroes `ranges`: address and size pairs that sum to `size`."""

    @abstractmethod
    def encode(self, step: Step, state: StateLayout) -> Task:
        """Converts a scheduled step of this device to a task of the replay loop."""


def target_of(device: str) -> Target:
    return registry.module_of(device, "target").TARGET


def find_kernel(node: Node, name: str) -> KernelEntry | None:
    return target_of(name).kernels.find(node)


def select_kernel(node: Node, name: str) -> KernelEntry:
    if entry := find_kernel(node, name):
        return entry
    others = (
        f"{kind} ({entry})"
        for kind in registry.kinds()
        for entry in target_of(kind).kernels.of(node.op)
    )
    raise UnsupportedError(
        f"{node.location}: no {name} kernel of {node.op.name} takes {', '.join(dtypes_of(node))}; "
        f"there are kernels for {'; '.join(others) or 'no device'}"
    )
