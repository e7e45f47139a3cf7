"""Bind: from a key to the sizes and offsets of a run, through a small cache."""

from __future__ import annotations

from typing import Any

from ..abi import ALIGNMENT, BIND, BUFFER, FRAME, INSTANCE, INSTRUCTION, PLAN, WORD, Status
from .compiling import njit
from .copy_flows import size_copy_flows
from .memory import move_bytes, row, words
from .packing import pack_offsets
from .shape_program import ALL_PASSED, run_program

REGISTERS = BIND.itemsize
_INSTRUCTION_BYTES = INSTRUCTION.itemsize


@njit
def _holds(bind_at: int, key_at: int, key_size: int) -> bool:
    if not row(BIND, bind_at, 0).valid:
        return False
    key, registers = words(key_at), words(bind_at + REGISTERS)
    position = 0
    while position < key_size and key[position] == registers[position]:
        position += 1
    return position == key_size


def bind(frame_at: int) -> Any:
    """Points the frame's instance at the bind for its key. Returns a `Status`."""
    frame = row(FRAME, frame_at, 0)
    instance = row(INSTANCE, frame.instance, 0)
    plan = row(PLAN, instance.plan, 0)
    if _holds(instance.bind, instance.key, plan.key_size):
        return Status.DONE.value
    for entry in range(instance.bind_capacity):
        candidate = instance.binds + entry * instance.bind_size
        if _holds(candidate, instance.key, plan.key_size):
            instance.bind = candidate
            return Status.DONE.value

    instance.bind = instance.binds + instance.victim * instance.bind_size
    if instance.resolved_bind == instance.bind:
        instance.resolved_bind = 0
    head, registers_at = row(BIND, instance.bind, 0), instance.bind + REGISTERS
    head.valid = False
    move_bytes(registers_at, instance.key, plan.key_size * WORD)
    check = run_program(plan.code, plan.flows_at, registers_at, plan.key_size)
    if check != ALL_PASSED:
        frame.detail = check
        return Status.NEED_VARIANT.value if words(plan.guards)[check] else Status.CHECK_FAILED.value
    size_copy_flows(plan.flows, plan.flow_count, registers_at)
    rest = plan.code + plan.flows_at * _INSTRUCTION_BYTES
    run_program(rest, plan.code_size - plan.flows_at, registers_at, plan.key_size + plan.flows_at)

    registers, sizes, count = words(registers_at), words(instance.scratch), plan.buffer_count
    offsets_at = registers_at + (plan.key_size + plan.code_size) * WORD
    spare = instance.scratch + count * WORD
    for index in range(count):
        words(offsets_at)[index] = 0
    for arena in range(plan.arena_count):
        for index in range(count):
            buffer = row(BUFFER, plan.buffers, index)
            is_here = registers[buffer.allocation] == words(plan.arenas)[arena]
            sizes[index] = (registers[buffer.size] + ALIGNMENT - 1) & -ALIGNMENT if is_here else 0
        total = pack_offsets(plan.buffers, instance.scratch, count, offsets_at, spare)
        words(offsets_at)[count + arena] = total
    head.valid = True
    instance.victim = (instance.victim + 1) % instance.bind_capacity
    return Status.DONE.value
