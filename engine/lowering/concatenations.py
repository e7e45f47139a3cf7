"""Lets the producers of a concatenation's parts write straight into its result."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from ...base.device_names import CPU
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders import build
from ...graph.ir import Node, Value
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer, BufferSlice
from .liveness import BufferLiveness
from .writer import StepWriter

# A concatenation's whole result is alive from when its first part is written. So a part goes
# straight there only if it is made at most this many nodes before, for each part.
_NEAR = 4


class _Slices:
    """The slices of a `Concat` node's result, and of the region that each part takes in it."""

    def __init__(self, node: Node, op: ops.Concat) -> None:
        self.result = BufferSlice.new(node.output.type, node.device or CPU)
        self.regions: list[BufferSlice] = []
        start: Int = 0
        for value in node.inputs:
            region = build.region(value.shape, {op.axis: (start, 1, value.shape[op.axis])})
            self.regions.append(self.result.with_layout(region.layout(self.result.layout)))
            start = sym.running_total(start, value.shape[op.axis])
        self.region_of = dict(zip(node.inputs, self.regions, strict=True))


class Concatenations:
    """Lowers concatenations. With `embeds`, parts are written in place where they can be."""

    def __init__(self, writer: StepWriter, liveness: BufferLiveness, embeds: bool) -> None:
        self._writer, self._liveness, self._embeds = writer, liveness, embeds
        self._slices: dict[Node, _Slices] = {}
        self._parts: defaultdict[Buffer, list[Buffer]] = defaultdict(list)

    def region_for(self, value: Value, device: str) -> BufferSlice | None:
        """Returns the region to write `value` to, if only a concatenation reads it."""
        reader = self._liveness.only_reader(value)
        if reader is None or self._liveness.is_result(value):
            return None
        if not isinstance(reader.op, ops.Concat) or (reader.device or CPU) != device:
            return None
        is_near = self._is_near(self._liveness.position, reader)
        if sym.is_data_dependent(*reader.output.shape) or not is_near:
            return None
        self._writer.check_size(reader.output.shape)
        return self._slices_of(reader, reader.op).region_of[value]

    def lower(self, node: Node, op: ops.Concat, parts: Sequence[BufferSlice]) -> BufferSlice:
        slices, uses = self._slices_of(node, op), Counter(part.buffer for part in parts)
        regions_are_dense = sym.product(node.output.shape[: op.axis]) == 1
        for part, region in zip(parts, slices.regions, strict=True):
            if part == region:
                continue
            if regions_are_dense and uses[part.buffer] == 1 and self._may_embed(part, region, node):
                self._embed(part.buffer, region)
            else:
                self._writer.copy(part, "Concat", region)
        return slices.result

    def _slices_of(self, node: Node, op: ops.Concat) -> _Slices:
        if node not in self._slices:
            self._slices[node] = _Slices(node, op)
        return self._slices[node]

    def _may_embed(self, part: BufferSlice, region: BufferSlice, node: Node) -> bool:
        buffer, whole = part.buffer, region.buffer
        return (
            part.is_movable
            and self._liveness.is_dying(buffer)
            and buffer.memory_space is None
            and whole.memory_space is None
            and buffer is not whole
            and self._is_near(self._liveness.birth_of(buffer), node)
        )

    def _embed(self, buffer: Buffer, region: BufferSlice) -> None:
        """Moves a buffer that has been written, with those that are parts of it, into a region."""
        for inner in (buffer, *self._parts.pop(buffer, ())):
            inner.whole, inner.offset = region.buffer, inner.offset + region.offset
            self._parts[region.buffer].append(inner)

    def _is_near(self, position: float, concatenation: Node) -> bool:
        distance = self._liveness.position_of(concatenation) - position
        return self._embeds and distance <= _NEAR * len(concatenation.inputs)
