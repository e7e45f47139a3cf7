"""The cost model of fusion: what it takes to recompute a value instead of storing it."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from ....base.device_names import CPU
from ....base.dtypes import is_narrow_float
from ... import ops
from ... import symbolic as sym
from ...builders.fusions import is_fresh
from ...builders.rewriting import behind_views
from ...ir import Graph, Node, Value
from ...ops.control import Cond, Loop
from ...ops.fused import TakesEpilogue
from ...ops.user import UserCall
from ...shapes import with_rank
from ...symbolic import Int

# In one loop, recomputing a value for each shifted read pays up to this many loads and cycles.
_MOST_REPEATED = 16
# Another loop finds nothing in the cache, so it may repeat only one stream and a few cycles.
_MOST_SHARED_CYCLES = 4
#: From this many rows, a reduction down columns gets its own loop, which reads rows in order.
LONG_COLUMN = 256
_SHORT_SIZES = range(2, 5)
# Below this, unrolling a short axis gains less than a variant for each of its sizes costs.
_LEAST_UNROLLED_ELEMENTS = 1024

Computed = ops.Elementwise | ops.Cast | ops.Reduce | ops.Composite | ops.Iota


class Estimate(NamedTuple):
    """The cost of one element of a value, counted from the nearest values that are stored."""

    cycles: float = 0
    loads: int = 0
    #: The loads from arrays that are as large as the value.
    streams: int = 0
    #: Whether those arrays are arguments or constants, which live to the end in any case.
    is_durable: bool = True
    #: Whether the value depends on a matmul's result, and so may become that matmul's epilogue.
    follows_product: bool = False
    #: The reduction that the value depends on, while its reduced axes are still 1.
    reduction: Node | None = None
    #: Whether the value's last axis is short, and would be a loop of its own.
    is_ragged: bool = False

    @property
    def is_light(self) -> bool:
        return self.is_durable and self.streams <= 1 and self.cycles <= _MOST_SHARED_CYCLES


def is_real(value: Value) -> bool:
    """Whether a fused loop supports the dtype of `value`: a real number of up to 8 bytes."""
    dtype = value.dtype
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or is_narrow_float(dtype)


def is_computed(node: Node) -> bool:
    return isinstance(node.op, Computed) and all(
        value.dtype.kind != "c" for value in (*node.inputs, node.output)
    )


class Costs:
    """Cost estimates for a graph's values, at the sizes of the call being compiled.

    Those sizes decide only what is fast, never what is correct.
    """

    def __init__(self, graph: Graph) -> None:
        self._shapes = graph.shapes
        self._readers = Counter(x for node in graph.nodes for x in set(node.inputs))
        self._readers.update(graph.results)
        self._estimates: dict[Value, Estimate] = {}
        #: The position of the first node that may overwrite each array.
        self._overwritten: dict[Value, int] = {}
        for position, node in enumerate(graph.nodes):
            if is_computed(node) or isinstance(node.op, ops.View | ops.Gather):
                self._estimates[node.output] = self._estimate(node)
            for value in _overwritten_by(node):
                self._overwritten.setdefault(behind_views(value), position)

    def __getitem__(self, value: Value) -> Estimate:
        return self._estimates.get(value, Estimate())

    def example(self, size: Int) -> int:
        return self._shapes.example(size)

    def can_wait(self, node: Node, position: int) -> bool:
        """Whether the operands of `node` stay unchanged until `position`, and so need no copy."""
        return all(
            self._overwritten.get(behind_views(x), position) >= position for x in node.inputs
        )

    def pays_to_repeat(self, node: Node, times: int, loops: int) -> bool:
        """Whether recomputing each element `times` times over `loops` loops beats storing it."""
        estimate = self[node.output]
        if loops > 1:
            return node.device == CPU and estimate.is_light and times <= 2 * loops
        return times == 1 or (estimate.cycles + estimate.loads) * times <= _MOST_REPEATED

    def short_size(self, value: Value, work: Int) -> int:
        """Returns the last axis's size if it is worth unrolling in `work` elements, or else 0."""
        if not value.rank or sym.is_data_dependent(last := value.shape[-1]):
            return 0
        is_worth = self.example(work) >= _LEAST_UNROLLED_ELEMENTS
        return size if is_worth and (size := self.example(last)) in _SHORT_SIZES else 0

    def fix_short_size(self, size: Int) -> int:
        """Guards the variant on a short `size` and returns its value. Returns 0 for any other."""
        is_short = not sym.is_data_dependent(size) and self.example(size) in _SHORT_SIZES
        return self._shapes.guard(size, "a short last axis is unrolled") if is_short else 0

    def _estimate(self, node: Node) -> Estimate:
        result, op = node.output, node.op
        parts = [self._as_operand(x, result) for x in dict.fromkeys(node.inputs)]
        reduction = next((x.reduction for x in parts if x.reduction), None)
        if isinstance(op, ops.Reduce):
            reduction = node
        elif reduction and self.example(result.size) != self.example(reduction.output.size):
            reduction = None
        return Estimate(
            _cycles(node) + sum(x.cycles for x in parts),
            sum(x.loads for x in parts),
            sum(x.streams for x in parts),
            all(x.is_durable for x in parts),
            any(x.follows_product for x in parts)
            and not isinstance(op, ops.Reduce | ops.Composite),
            reduction,
            self._is_ragged(node, any(x.is_ragged for x in parts)),
        )

    def _as_operand(self, value: Value, result: Value) -> Estimate:
        own, base = self[value], behind_views(value)
        is_stream = value.size != 1 and not _is_broadcast(value, result, result.rank)
        if value in self._estimates and is_stream and (self._readers[value] == 1 or own.is_light):
            return own
        return Estimate(
            loads=int(value.rank > 0),
            streams=int(is_stream),
            is_durable=base.node is None or not is_stream,
            follows_product=isinstance(value.op, TakesEpilogue) and self._readers[value] == 1,
            reduction=own.reduction,
        )

    def _is_ragged(self, node: Node, has_ragged_operand: bool) -> bool:
        result, inputs = node.output, node.inputs
        if not self.short_size(result, _LEAST_UNROLLED_ELEMENTS):
            return False
        if isinstance(node.op, ops.Reduce):
            return bool(self.short_size(result, inputs[0].size))
        if isinstance(node.op, ops.Composite):
            return False
        is_spread = isinstance(node.op, ops.Elementwise) and any(
            x.size != 1 and _is_broadcast(x, result, 2) for x in inputs
        )
        takes_rows = isinstance(node.op, ops.Gather) and node.op.axis < inputs[0].rank - 1
        is_split = is_spread or takes_rows
        return has_ragged_operand or (is_split and bool(self.short_size(result, result.size)))


def _cycles(node: Node) -> float:
    if isinstance(node.op, ops.Elementwise):
        return ops.FUNCTIONS[node.op.function].cost
    if isinstance(node.op, ops.Reduce | ops.Composite | ops.Gather):
        return math.inf
    return int(not isinstance(node.op, ops.View))


def _is_broadcast(value: Value, result: Value, last: int) -> bool:
    """Whether an elementwise op repeats `value` along one of the `last` axes of its `result`."""
    pairs = zip(with_rank(value.shape, result.rank)[-last:], result.shape[-last:], strict=False)
    return value.size != result.size and any(size == 1 and wanted != 1 for size, wanted in pairs)


def _overwritten_by(node: Node) -> tuple[Value, ...]:
    match op := node.op:
        case ops.Update() | ops.Scatter():
            return () if is_fresh(node.inputs[0]) else node.inputs[:1]
        case Loop():
            return node.inputs[2 : 2 + len(op.types)]
        case Cond():
            return tuple(node.inputs[1 + position] for position in op.origins.values())
    return node.inputs if isinstance(op, UserCall) else ()
