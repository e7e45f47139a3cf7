"""Sizes every copy flow of a bind in one call."""

from __future__ import annotations

from ...abi import FLOW_ENTRY, Flow
from ..compiler.compiling import njit
from ..compiler.intrinsics import row, words

# What kernels and the copy engines like best.
SPILL_ALIGNMENT = 64
# From here on a transfer takes long enough for compute to run beside it.
SHARED_LIMIT = 64 << 10


@njit
def size_copy_flows(entries: int, count: int, registers_at: int) -> None:
    """Decides how each tensor travels, and where in its batch.

    A batch is one segment's uploads: first those that share a transfer, then the large ones.
    """
    registers = words(registers_at)
    for index in range(count):
        batch = row(FLOW_ENTRY, entries, index).batch
        registers[batch] = registers[batch + 1] = 0

    budget = 0
    for index in range(count):
        entry = row(FLOW_ENTRY, entries, index)
        size, alignment = registers[entry.size], entry.alignment
        if entry.budget >= 0:
            budget = entry.budget
        spent = (size + alignment - 1) & -alignment
        if entry.resident:
            flow = Flow.RESIDENT.value
        elif size == 0:
            flow = Flow.EMPTY.value
        elif spent <= budget:
            flow, budget = Flow.INLINED.value, budget - spent
        else:
            flow = Flow.SPILLED.value if size < SHARED_LIMIT else Flow.SPILLED_ALONE.value
            alignment = SPILL_ALIGNMENT
        offset = 0
        if flow == Flow.INLINED or flow == Flow.SPILLED:
            offset = (registers[entry.batch] + alignment - 1) & -alignment
            registers[entry.batch] = registers[entry.batch + 1] = offset + size
        registers[entry.result], registers[entry.result + 1] = flow, offset

    for index in range(count):
        entry = row(FLOW_ENTRY, entries, index)
        if registers[entry.result] == Flow.SPILLED_ALONE:
            offset = (registers[entry.batch + 1] + SPILL_ALIGNMENT - 1) & -SPILL_ALIGNMENT
            registers[entry.result + 1] = offset
            registers[entry.batch + 1] = offset + registers[entry.size]
