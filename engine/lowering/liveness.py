"""Liveness analysis: which slice holds each value, and which node last needs each buffer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from ...graph.ir import Graph, Node, Value
from ..tasks.buffers import Buffer, BufferSlice


class BufferLiveness:
    """Tracks values' slices and buffers' last uses while a graph is lowered.

    Times are positions in the graph's list of nodes. The graph's results never die.
    """

    def __init__(self, graph: Graph) -> None:
        #: The position of the node being lowered.
        self.position = 0
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self._last_use: dict[Value, float] = {}
        for position, node in enumerate(graph.nodes):
            for value in node.inputs:
                self._readers[value].append(node)
                self._last_use[value] = position
        self._last_use |= dict.fromkeys(graph.results, math.inf)
        self._slices: dict[Value, BufferSlice] = {}
        self._births: dict[Buffer, int] = {}
        self._needed_until: defaultdict[Buffer, float] = defaultdict(float)
        self._holders: defaultdict[Buffer, list[Value]] = defaultdict(list)
        #: The buffers that must be kept even once their values are dead.
        self._pinned: set[Buffer] = set()
        #: The values that have been assigned since the present section began.
        self.recent: list[Value] = []

    def assign(self, value: Value, slice_: BufferSlice) -> None:
        buffer = slice_.buffer
        self._slices[value] = slice_
        self._births.setdefault(buffer, self.position)
        self._needed_until[buffer] = max(self._needed_until[buffer], self._last_use.get(value, 0))
        self._holders[buffer].append(value)
        self.recent.append(value)

    def slice_of(self, value: Value) -> BufferSlice:
        if value not in self._slices:
            assert value.data is not None
            self._slices[value] = BufferSlice.of_array(value.data)
        return self._slices[value]

    def pin(self, buffers: Iterable[Buffer]) -> None:
        """Keeps `buffers` from ever being overwritten."""
        for buffer in buffers:
            self._needed_until[buffer] = math.inf
            self._pinned.add(buffer)

    def inherit(self, copy: Buffer, original: Buffer) -> None:
        """Gives `copy` the lifetime of `original`, which it replaces from now on."""
        self._needed_until[copy] = self._needed_until[original]
        self._pinned.add(copy)

    def free(self, buffer: Buffer, copy: Callable[[BufferSlice], BufferSlice]) -> bool:
        """Tries to end the life of `buffer` by copying its live parts. Returns whether it dies."""
        if self.is_dying(buffer) or buffer in self._pinned:
            return self.is_dying(buffer)
        later = {x: self._slices[x] for x in self._holders[buffer] if self.is_read_later(x)}
        self._holders[buffer] = list(later)
        if any(x.size == buffer.size or x.is_broadcast for x in later.values()):
            return False
        for value, part in later.items():
            if part.buffer is buffer:
                self.assign(value, copy(part))
        self._needed_until[buffer] = self.position
        return True

    def is_dying(self, buffer: Buffer) -> bool:
        """Whether no node after the present one needs `buffer`."""
        return self._needed_until[buffer] <= self.position

    def is_read(self, value: Value) -> bool:
        return value in self._last_use

    def is_read_later(self, value: Value) -> bool:
        return self._last_use.get(value, 0) > self.position

    def is_result(self, value: Value) -> bool:
        return self._last_use.get(value) == math.inf

    def only_reader(self, value: Value) -> Node | None:
        readers = self._readers[value]
        return readers[0] if len(readers) == 1 else None

    def position_of(self, node: Node) -> int:
        return self._positions.get(node, 0)

    def birth_of(self, buffer: Buffer) -> float:
        """Returns the position of the node that made `buffer`."""
        return self._births.get(buffer, -math.inf)
