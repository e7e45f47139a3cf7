"""Gives a backward trip the values of its forward trip.

What is cheap is computed again. An array that trips change in parts is *undone*: the tape holds
what each write has replaced, and the backward trips put that back. All else is on a tape as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import ops
from ..builders import build
from ..builders.fusions import is_fresh
from ..builders.rewriting import behind_views, numbers_in
from ..contents import ReadHost
from ..ir import Graph, Node, Value
from ..ops.control import Cond, Loop
from ..ops.derivatives import Mark
from ..ops.selection import NonZero
from ..ops.ufuncs import UfuncCall
from ..shapes import TensorType
from ..symbolic import Int, Sym
from ..tracing.recorder import graph
from .bodies import (
    inputs_of,
    operands_of,
    results_of,
    state_count,
    symbols_of,
)
from .cotangents import inverted, is_part
from .rules import selects_by_mask
from .tapes import Site, Tapes

_Cheap = ops.Elementwise | ops.Cast | ops.View | ops.Bitcast | ops.Concat | ops.Gather | ops.Copy
_Relaid = ops.Reshape | ops.Transpose | ops.Bitcast
# A longer chain of cheap ops is cut by a tape.
_DEEPEST = 64


def earlier(value: Value) -> Value | None:
    """Returns the array of which `value` is a partly changed version, or None."""
    if (node := value.node) is None:
        return None
    op, position = node.op, node.outputs.index(value)
    if isinstance(op, ops.Update):
        return node.inputs[0] if is_part(op.region, value.shape) else None
    if isinstance(op, ops.Scatter | _Relaid):
        return node.inputs[0]
    if not isinstance(op, Loop | Cond) or op.sizes.intersection(value.shape) or not value.rank:
        return None
    if (origin := position if isinstance(op, Loop) else op.origins.get(position)) is None:
        return None
    firsts = (earliest(results_of(node, body)[position]) for body in op.bodies)
    is_kept = all(x is body.inputs[origin].value for x, body in zip(firsts, op.bodies, strict=True))
    operand = operands_of(node)[origin]
    return operand if is_kept and operand.type == value.type else None


def earliest(value: Value) -> Value:
    return _versions(value)[-1]


def _versions(last: Value) -> list[Value]:
    found = [last]
    while before := earlier(found[-1]):
        found.append(before)
    return found


class ForwardMemory:
    """Gives a backward pass the forward values outside any branch or loop, with no tape."""

    bodies: tuple[Graph, ...] = ()
    #: By the index of each enclosing loop: the most trips that it makes, if that is known.
    trips: Mapping[Sym, Int | None] = {}

    def recall(self, value: Value) -> Value:
        return value

    def is_undone(self, value: Value) -> bool:
        return False

    def undo(self, node: Node) -> None:
        """Takes back an update or a scatter, if its array is being undone."""

    def arrive(self, version: Value, array: Value) -> None:
        """Records that `array` holds `version` of an array that is being undone."""


class BodyMemory(ForwardMemory):
    """Gives a backward body the values of its forward body: recomputed, undone or taped."""

    def __init__(
        self,
        tapes: Tapes,
        outer: ForwardMemory,
        node: Node,
        body: Graph,
        trips: Int | Value,
        may_undo: bool,
    ) -> None:
        self._tapes, self._outer = tapes, outer
        self._region = Graph(graph().shapes, nodes=graph().nodes)
        self.bodies, self.trips = (*outer.bodies, body), dict(outer.trips)
        if isinstance(op := node.op, Loop) and op.index is not None:
            self.trips[op.index] = tapes.most(trips, outer.trips)
        self._known: dict[Value, Value] = {}
        #: Where each value and each symbol is first known.
        self._positions: dict[Any, int] = dict.fromkeys(inputs_of(body), 0)
        self._positions |= dict.fromkeys(symbols_of(node) if isinstance(op, Loop) else (), 0)
        for position, inner in enumerate(body.nodes, 1):
            self._positions |= dict.fromkeys((*inner.outputs, *symbols_of(inner)), position)
        #: For each version of an array that could be undone, the node's result that it ends as.
        pairs = zip(node.outputs, results_of(node, body), strict=True)
        self._ends = {
            x: end for end, last in pairs if may_undo and earlier(end) for x in _versions(last)
        }
        self._undone: set[Value] = set()
        captured = list(zip(inputs_of(body), operands_of(node), strict=True))[state_count(node) :]
        self._captured = {inner: x for inner, x in captured if inner not in self._ends}

    def recall(self, value: Value, depth: int = 0) -> Value:
        if value not in self._positions:
            return value
        if value not in self._known:
            with graph().region(self._region):
                self._known[value] = self._found(value, depth)
        return self._known[value]

    def is_undone(self, value: Value) -> bool:
        return self._ends.get(value) in self._undone

    def undo(self, node: Node) -> None:
        op = node.op
        if not (isinstance(op, ops.Update | ops.Scatter) and self.is_undone(node.output)):
            return
        whole, *indices = node.inputs[:-1]
        read = op.region if isinstance(op, ops.Update) else ops.Gather(op.axis)
        write = op if isinstance(op, ops.Update) else ops.Scatter(op.axis)
        compute = functools.partial(graph().add, read, whole, *indices)
        type_: Any = read.infer(graph().require, whole, *indices)
        old = self._taped(node, type_, self._positions[node.output] - 1, compute)
        operands = map(self.recall, (node.output, *indices))
        self.arrive(whole, graph().add(write, *operands, old))

    def arrive(self, version: Value, array: Value) -> None:
        self._undone.add(self._ends[version])
        self._known[version] = array
        if isinstance(version.op, _Relaid):
            [source] = version.operands
            self.arrive(source, inverted(version.op, source, array))

    def define_symbols(self, region: Graph) -> None:
        """Starts the backward body by reading from tapes the forward symbols that it uses."""
        used, rest = numbers_in(region), list(region.nodes)
        region.nodes.clear()
        for symbol, position in self._positions.items():
            if symbol in used:
                type_ = TensorType(np.dtype(float if symbol.is_float else np.int64), ())
                compute = functools.partial(build.scalars, graph(), [symbol])
                graph().add_node(ReadHost((symbol,)), self._taped(symbol, type_, position, compute))
        region.nodes += rest

    def _found(self, value: Value, depth: int) -> Value:
        if value in self._captured:
            return self._outer.recall(self._captured[value])
        if value in self._ends:
            self._tapes.undone.add(self._ends[value])
        elif value.node and depth < _DEEPEST and self._is_recomputed(value):
            operands = [self.recall(x, depth + 1) for x in value.operands]
            again = graph().add_node(value.node.op, *operands)
            return again.outputs[value.node.outputs.index(value)]
        return self._taped(value, value.type, self._positions[value], lambda: value)

    def _is_recomputed(self, value: Value) -> bool:
        if not _is_cheap(value):
            return False
        op, source = value.op, behind_views(value)
        # A mask that both trips apply themselves can become a predicate, with nothing to search.
        if isinstance(source.op, NonZero) or (value.node and selects_by_mask(value.node)):
            return True
        is_read = isinstance(op, ops.Gather) or (
            isinstance(op, ops.Slice) and is_part(op, value.operands[0].shape)
        )
        if not (is_read or value.dtype == bool):
            return True
        # A read or a mask is smaller than its source, so tape it, unless the source needs no tape.
        if is_read and value.size != 1:
            sources = (value.operands[0], behind_views(value.operands[0]))
            if any(x in self._ends and not self.is_undone(x) for x in sources):
                return True
        return not any(self._lacking(value))

    def _lacking(self, value: Value) -> Iterator[Value]:
        """The values that would have to be taped to compute `value` again."""
        pending, seen = [value], set[Value]()
        while pending:
            x = pending.pop()
            if x in seen or x not in self._positions or x in self._known or x in self._captured:
                continue
            seen.add(x)
            if _is_cheap(x) and x not in self._ends:
                pending += x.operands
            else:
                yield x

    def _taped(
        self, key: Hashable, type_: TensorType, position: int, compute: Callable[[], Value]
    ) -> Value:
        return self._tapes.read(key, Site(self.bodies, self.trips, position), type_, compute)


def _is_cheap(value: Value) -> bool:
    match op := value.op:
        case UfuncCall():
            return op.deterministic and len(op.types) == 1
        case Mark():
            return len(set(value.operands)) == 1
        case ops.Update():
            return is_fresh(value.operands[0])
    return isinstance(op, _Cheap | ops.Scalars | ops.Iota | NonZero)
