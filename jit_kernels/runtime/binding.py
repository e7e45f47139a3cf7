"""Bind: from the variables to a section's sizes and offsets, through a small cache."""

from __future__ import annotations

from ...base.abi import (
    ALIGNMENT,
    BIND,
    BUFFER,
    FRAME,
    GPU_ALIGNMENT,
    INSTANCE,
    KEY,
    PLANNER_JOB,
    SECTION,
    SECTION_STATE,
    WORD,
    Allocation,
    Status,
)
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import row, words
from ..planner.skyline import pack_offsets
from .copy_flows import size_copy_flows
from .patching import REGISTERS, holds, resolve
from .shape_program import ALL_PASSED, run_program


def bind(frame_at: int) -> int:
    """Binds the frame's section to the present variables, and returns a `Status`."""
    frame = row(FRAME, frame_at, 0)
    instance = row(INSTANCE, frame.instance, 0)
    state = row(SECTION_STATE, instance.sections, frame.section)
    section = row(SECTION, state.section, 0)
    if not holds(section, state.bind, instance.variables):
        state.generation, entry = -1, 0
        while entry < state.bind_capacity:
            state.bind = state.binds + entry * state.bind_size
            if holds(section, state.bind, instance.variables):
                break
            entry += 1
        if entry == state.bind_capacity:
            frame.detail = _make(section, state, instance.variables)
            if frame.detail != ALL_PASSED:
                is_guard = words(section.guards)[frame.detail]
                return Status.NEED_VARIANT.value if is_guard else Status.CHECK_FAILED.value
    if state.generation != frame.generation:
        needed = words(state.bind + state.bind_size - section.arena_count * WORD)
        for arena in range(section.arena_count):
            if needed[arena] > words(frame.capacities)[words(section.arenas)[arena]]:
                return Status.NEED_MEMORY.value
        resolve(state, instance, frame)
    return Status.DONE.value


@njit
def _make(section: Record, state: Record, variables: int) -> int:
    """Binds in place of the oldest entry. Returns `ALL_PASSED` or the number of a failed check."""
    state.bind = state.binds + state.victim * state.bind_size
    head, registers_at = row(BIND, state.bind, 0), state.bind + REGISTERS
    job, registers, count = (
        row(PLANNER_JOB, state.planner, 0),
        words(registers_at),
        section.buffer_count,
    )
    head.valid = False
    for index in range(section.key_count):
        key = row(KEY, section.keys, index)
        registers[key.register] = words(variables)[key.variable]
    check = run_program(section.code, 0, section.flows_at, registers_at)
    if check != ALL_PASSED:
        return check
    size_copy_flows(section.flows, section.flow_count, section.flow_tensors, registers_at)
    run_program(section.code, section.flows_at, section.code_size, registers_at)

    sizes, job.offsets = words(job.sizes), registers_at + section.code_size * WORD
    for index in range(count):
        words(job.offsets)[index] = 0
    for arena in range(section.arena_count):
        allocation = words(section.arenas)[arena]
        alignment = GPU_ALIGNMENT if allocation >= Allocation.GPU_ARENAS else ALIGNMENT
        for index in range(count):
            buffer = row(BUFFER, section.buffers, index)
            is_here = registers[buffer.allocation] == allocation and buffer.start < buffer.end
            sizes[index] = (registers[buffer.size] + alignment - 1) & -alignment if is_here else 0
        words(job.offsets)[count + arena] = pack_offsets(job)
    for index in range(count if section.flow_count else 0):
        buffer = row(BUFFER, section.buffers, index)
        if buffer.within >= 0 and not registers[buffer.size]:
            words(job.offsets)[index] = words(job.offsets)[buffer.within]
    head.valid = True
    state.victim = (state.victim + 1) % state.bind_capacity
    return ALL_PASSED
