"""Lets the producers of a concatenation's parts write straight into its result."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ...graph.builders import build
from ...graph.ir import CPU, Node, Value
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer, BufferSlice


class Concatenation:
    """The places of a `Concat` node's result and of its parts, made when first asked for."""

    def __init__(self, node: Any) -> None:
        self.result, axis = BufferSlice.new(node.output.type, node.device or CPU), node.op.axis
        self.regions: list[BufferSlice] = []
        start: Int = 0
        for value in node.inputs:
            region = build.region(value.shape, {axis: (start, 1, value.shape[axis])})
            self.regions.append(self.result.with_layout(region.layout(self.result.layout)))
            start += value.shape[axis]
        self.region_of: dict[Value, BufferSlice] = dict(zip(node.inputs, self.regions, strict=True))


class Concatenations:
    def __init__(self) -> None:
        self._made: dict[Node, Concatenation] = {}
        self._parts: defaultdict[Buffer, list[Buffer]] = defaultdict(list)

    def of(self, node: Node) -> Concatenation:
        if node not in self._made:
            self._made[node] = Concatenation(node)
        return self._made[node]

    def embed(self, buffer: Buffer, region: BufferSlice) -> None:
        """Moves a buffer, with those that are parts of it, into a dense region of another."""
        for inner in (buffer, *self._parts.pop(buffer, ())):
            inner.whole, inner.offset = region.buffer, inner.offset + region.offset
            self._parts[region.buffer].append(inner)
