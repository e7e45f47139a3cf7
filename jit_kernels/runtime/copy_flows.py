"""Sizes every copy flow of a bind in one call."""

from __future__ import annotations

from ...base.abi import COPY_FLOW, FLOW_TENSOR, WINDOW_ALIGNMENT, Flow
from ..compiler.aliases import Pointer, Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import row, words

# The alignment of tensors in a transfer, which suits both kernels and the copy engines.
SPILL_ALIGNMENT = 64
# From this size on a tensor gets its own transfer, long enough for compute to run beside it.
SHARED_LIMIT = 64 << 10
_TENSOR = FLOW_TENSOR.itemsize
# The parts of a batch, in order.
_SHARED, _WINDOWS, _ALONE = range(3)


@njit
def size_copy_flows(flows: int, count: int, tensors: int, registers_at: int) -> None:
    """Decides how each tensor is uploaded, and its offset among its segment's uploads."""
    registers = words(registers_at)
    for index in range(count):
        registers[row(COPY_FLOW, flows, index).batch + 1] = 0
    for part in range(_ALONE + 1):
        first = tensors
        for index in range(count):
            flow = row(COPY_FLOW, flows, index)
            if part == _SHARED:
                _classify(flow, first, registers)
            _place(flow, first, registers, part)
            if part == _SHARED:
                registers[flow.batch] = registers[flow.batch + 1]
            first += flow.count * _TENSOR


@njit
def _classify(flow: Record, tensors: int, registers: Pointer) -> None:
    """Decides whether each tensor of a flow is inlined, and gives those their window offsets."""
    used = 0
    for index in range(flow.count):
        tensor = row(FLOW_TENSOR, tensors, index)
        size, offset = registers[tensor.size], 0
        if tensor.resident:
            kind = Flow.RESIDENT.value
        elif size == 0:
            kind = Flow.EMPTY.value
        elif _aligned(used, tensor.alignment) + size <= flow.budget:
            kind, offset = Flow.INLINED.value, _aligned(used, tensor.alignment)
            used = offset + size
        else:
            kind = Flow.SPILLED.value if size < SHARED_LIMIT else Flow.SPILLED_ALONE.value
        registers[tensor.result], registers[tensor.result + 1] = kind, offset
    registers[flow.window], registers[flow.window + 1] = 0, used


@njit
def _place(flow: Record, tensors: int, registers: Pointer, part: int) -> None:
    """Appends to the batch of uploads the flow's tensors that belong in `part`."""
    end, inlined = registers[flow.batch + 1], registers[flow.window + 1]
    has_window = inlined > 0 and part == (_WINDOWS if flow.by_value else _SHARED)
    if has_window:
        registers[flow.window] = _aligned(end, WINDOW_ALIGNMENT)
        end = registers[flow.window] + inlined
    spilled = Flow.SPILLED.value if part == _SHARED else Flow.SPILLED_ALONE.value
    for index in range(flow.count):
        tensor = row(FLOW_TENSOR, tensors, index)
        if registers[tensor.result] == Flow.INLINED and has_window:
            registers[tensor.result + 1] += registers[flow.window]
        elif registers[tensor.result] == spilled and part != _WINDOWS:
            registers[tensor.result + 1] = _aligned(end, SPILL_ALIGNMENT)
            end = registers[tensor.result + 1] + registers[tensor.size]
    registers[flow.batch + 1] = end


@njit
def _aligned(offset: int, alignment: int) -> int:
    return (offset + alignment - 1) & -alignment
