"""Copy flows, and the numbers that Bind gives them when it decides how each tensor travels."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...base.abi import WINDOW_ALIGNMENT, Allocation, Flow
from ...base.device_names import arena_of
from ...graph import symbolic as sym
from ...graph.symbolic import SIZE_LIMIT, Int, Symbol
from .buffers import Buffer
from .steps import Upload


def _bytes() -> Symbol:
    return Symbol(0, SIZE_LIMIT)


@dataclass(eq=False)
class FlowTensor:
    upload: Upload
    #: How the tensor travels, as a value of `Flow`.
    kind: Symbol = field(default_factory=lambda: Symbol(0, max(Flow)))
    #: The tensor's offset in its upload batch.
    offset: Symbol = field(default_factory=_bytes)

    def travels(self, kind: Flow) -> Int:
        return sym.equal(self.kind, kind.value)


@dataclass(eq=False)
class CopyFlow:
    """Uploads to one GPU, of which `budget` bytes may be inlined.

    If `by_value`, those lie together in a *window* of the batch, which no transfer moves: the
    launches that read them take it from pinned memory as arguments.
    """

    tensors: list[FlowTensor]
    budget: int = 0
    by_value: bool = False
    window_offset: Symbol = field(default_factory=_bytes)
    window_bytes: Symbol = field(default_factory=_bytes)

    @property
    def device(self) -> str:
        return self.tensors[0].upload.device

    @property
    def most_window_bytes(self) -> int:
        sizes = (sym.bounds(tensor.upload.target.size)[1] for tensor in self.moving)
        return int(
            min(sum(-(-size // WINDOW_ALIGNMENT) * WINDOW_ALIGNMENT for size in sizes), self.budget)
        )

    @property
    def moving(self) -> list[FlowTensor]:
        return [tensor for tensor in self.tensors if not tensor.upload.resident]


class UploadBatch:
    """A segment's uploads in pinned memory. Those of one transfer keep their layout on the GPU."""

    def __init__(self, device: str) -> None:
        self.flows: list[CopyFlow] = []
        self.shared_bytes, self.total_bytes = _bytes(), _bytes()
        self.pinned = Buffer(self.total_bytes, Allocation.PINNED.value)
        self.arrived = Buffer(self.total_bytes, arena_of(device), device)
