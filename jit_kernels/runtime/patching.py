"""Fills the argument table: all of it for a new bind or arena, and the caller's slots each run."""

from __future__ import annotations

from ...base.abi import BIND, BUFFER, KEY, PATCH, SECTION, SLOT, TASK, WORD, Allocation
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import row, words

REGISTERS = BIND.itemsize


@njit
def holds(section: Record, bind_at: int, variables: int) -> bool:
    """Returns whether a bind was made for the present values of the variables."""
    if not row(BIND, bind_at, 0).valid:
        return False
    for index in range(section.key_count):
        key = row(KEY, section.keys, index)
        if words(bind_at + REGISTERS)[key.register] != words(variables)[key.variable]:
            return False
    return True


@njit
def resolve(state: Record, instance: Record, frame: Record) -> None:
    """Fills the argument table and task list for a bind, and lists the slots to patch each run."""
    section = row(SECTION, state.section, 0)
    registers = words(state.bind + REGISTERS)
    offsets = words(state.bind + REGISTERS + section.code_size * WORD)
    table, sources = words(state.table), words(section.words)
    for word in range(section.word_count):
        table[word] = registers[sources[word]]

    state.patch_count = 0
    for index in range(section.slot_count):
        slot = row(SLOT, section.slots, index)
        allocation = registers[row(BUFFER, section.buffers, slot.buffer).allocation]
        if allocation == Allocation.TABLE:
            table[slot.word] += state.table
        elif allocation == Allocation.STATE:
            table[slot.word] += state.state
        elif allocation < Allocation.ARENA:
            table[slot.word] += words(instance.bases)[allocation]
        elif allocation < Allocation.ARGUMENTS:
            table[slot.word] += words(frame.bases)[allocation] + offsets[slot.buffer]
        else:
            pending = row(PATCH, state.patches, state.patch_count)
            pending.word, pending.allocation = slot.word, allocation
            pending.offset = table[slot.word]
            state.patch_count += 1

    state.task_count = 0
    for number in range(section.task_count):
        template = row(TASK, section.tasks, number)
        if registers[template.blocks] > 0:
            task = row(TASK, state.tasks, state.task_count)
            task.kind, task.function, task.number = template.kind, template.function, number
            task.arguments = state.table + template.arguments * WORD
            task.blocks, task.work = registers[template.blocks], registers[template.work]
            state.task_count += 1
    state.generation = frame.generation


@njit
def patch(table_at: int, patches: int, count: int, bases_at: int) -> None:
    table, bases = words(table_at), words(bases_at)
    for index in range(count):
        slot = row(PATCH, patches, index)
        table[slot.word] = bases[slot.allocation] + slot.offset
