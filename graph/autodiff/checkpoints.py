"""Gradient checkpointing: a loop saves its state at intervals and recomputes the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...base.abi import Opcode
from .. import symbolic as sym
from ..builders import build, control
from ..builders.control import TRUE
from ..ir import Node, Value
from ..ops.control import Loop
from ..ops.heaps import HeapAccess
from ..ops.sequential import Draw, Sample
from ..ops.user import UserCall
from ..symbolic import Int
from ..tracing.recorder import graph, recorder
from .bodies import NodeCopier, aside, index_as, inputs_of, operands_of, state_count, within
from .tapes import Tapes

# The budget without `memory_limit`. Beyond it, a second forward pass costs less than the memory is
# worth.
_USUAL_BYTES = 256 << 20


class Budget(NamedTuple):
    """The bytes that the tapes of one loop may take."""

    size: Int
    is_limit: bool

    @staticmethod
    def whole() -> Budget:
        """Returns a call's budget: half of any `memory_limit`, since it needs other memory too."""
        limit = recorder().memory_limit
        return Budget(_USUAL_BYTES, False) if limit is None else Budget(limit // 2, True)

    def shared(self, count: int) -> Budget:
        return self._replace(size=self.size // max(count, 1)) if self.is_limit else self

    def less(self, spent: Int) -> Budget:
        return self._replace(size=self.size - spent) if self.is_limit else self


def is_repeatable(nodes: Sequence[Node]) -> bool:
    """Whether `nodes` give the same results if run again, and have no side effects."""
    return all(
        recorder().is_pure(op)
        if isinstance(op, UserCall)
        else not isinstance(op, HeapAccess | Sample | Draw)
        for op in (node.op for node in within(nodes))
    )


def count_checkpoints(node: Node, trips: Int, tapes: Tapes, budget: Budget) -> Int | None:
    """Returns how many checkpoints a branch or loop of at most `trips` should save.

    None means that it keeps its whole tapes.
    """
    if isinstance(node.op, Loop) and node.op.sizes:
        return None
    state = sum(x.size * x.dtype.itemsize for x in node.outputs[: state_count(node)])
    # No stack has a known size. An inner loop that runs again is counted, and so gets arrays.
    has_stacks = tapes.has_stacks and budget.is_limit
    taped = tapes.array_bytes + has_stacks * trips * state
    # The checkpoints and the tapes of one segment together are least where they are equal.
    ratio = sym.apply(Opcode.TO_FLOAT, taped // sym.maximum(state, 1))
    count = sym.apply(Opcode.TO_INT, sym.apply(Opcode.FLOAT_SQRT, ratio))
    if budget.is_limit:
        count = sym.minimum(count, budget.size // sym.maximum(2 * state, 1))
    count = sym.clamp(sym.minimum(sym.maximum(count, 2), trips), 1, sym.SIZE_LIMIT)
    if sym.is_data_dependent(trips, taped, state, budget.size):
        is_first = budget.is_limit and not sym.is_data_dependent(budget.size)
        return (count if isinstance(node.op, Loop) else trips) if is_first else None

    def holds(condition: Int) -> int:
        reason = f"{node.location}: the memory that its gradient needs decides on checkpointing"
        return graph().shapes.guard(condition, reason)

    if not (has_stacks or holds(sym.less(budget.size, taped))):
        return None
    if holds(sym.at_most(2 * trips * state, budget.size)):
        return trips
    needed = count * state + sym.ceil_divide(trips, count) * (taped // sym.maximum(trips, 1))
    return count if holds(sym.less(4 * needed, 3 * taped)) else None


def split(node: Node, trips: Int, length: Int, home: list[Node]) -> Int:
    """Splits a loop of `trips` into segments of `length` trips. Returns their number."""
    op, count, operands = node.op, state_count(node), operands_of(node)
    assert isinstance(op, Loop) and op.index is not None
    [body], index = op.bodies, op.index
    outer, inner = (graph().shapes.new_index(sym.SIZE_LIMIT) for _ in range(2))

    def trip(state: Sequence[Value]) -> tuple[Value, list[Value]]:
        values = dict(zip(inputs_of(body), [*state, *given[count:]], strict=True))
        return TRUE, NodeCopier(values, index_as(index, outer * length, inner)).inline(body)[1:]

    with graph().region() as segment:
        given = [segment.add_input("", x.dtype, x.shape) for x in inputs_of(body)]
        most = build.scalars(graph(), [sym.minimum(length, trips - outer * length)])
        segment.outputs = [TRUE, *control.loop(graph(), most, TRUE, given[:count], trip, inner)]
    with aside() as region:
        segments = build.scalars(graph(), [sym.ceil_divide(trips, length)])
    node.op, node.inputs = replace(op, bodies=(segment,), index=outer), (segments, TRUE, *operands)
    at = home.index(node)
    home[at:at] = region.nodes
    return sym.ceil_divide(trips, length)
