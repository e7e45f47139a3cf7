"""The state of one graph while it is lowered, which the kernels and the control ops work on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Self

from ...graph.ir import Graph, Value
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.program import LoweredProgram
from .aliasing import Aliasing
from .concatenations import Concatenations
from .context import LoweringContext
from .liveness import BufferLiveness
from .sections import Sections
from .transfers import Transfers
from .writer import StepWriter


class LoweringScope(ABC):
    """The lowering state of one graph: a variant's own, a branch or a loop's body."""

    _WRITER = StepWriter

    def __init__(self, graph: Graph, context: LoweringContext, program: LoweredProgram) -> None:
        self.graph, self.context, self.program = graph, context, program
        self.writer, self.liveness = self._WRITER(graph, program), BufferLiveness(graph)
        self.transfers = Transfers(self.writer, self.liveness, context.constants)
        self.aliasing = Aliasing(self.writer, self.liveness, self.transfers)
        self.sections = Sections(program, self.liveness, self.transfers)
        self.concatenations = Concatenations(self.writer, self.liveness, context.embeds)

    @abstractmethod
    def lower_nodes(self, inputs: Sequence[BufferSlice]) -> None: ...

    def nested(
        self,
        body: Graph,
        inputs: Sequence[BufferSlice],
        borrowed: Iterable[Buffer],
        updates: Iterable[tuple[BufferSlice, Value]],
    ) -> Self:
        """Lowers a branch or a loop's body, which must leave the `borrowed` buffers as they are."""
        inner = self._for_body(body)
        inner.liveness.pin(borrowed)
        inner.aliasing.expect(updates)
        inner.lower_nodes(inputs)
        body.location = self.graph.location
        return inner

    def finish(self) -> None:
        self.sections.distribute(self.graph.shapes.checks.values())

    def _for_body(self, body: Graph) -> Self:
        return type(self)(body, self.context, self.program)
