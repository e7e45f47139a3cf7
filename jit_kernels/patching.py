"""Fills the argument table: all of it for a new bind or arena, and the caller's slots each run."""

from __future__ import annotations

from typing import Any

from ..abi import BIND, BUFFER, PATCH, PLAN, SLOT, TASK, WORD, Allocation
from .compiling import njit
from .memory import row, words

_REGISTERS = BIND.itemsize


@njit
def resolve(instance: Any, frame: Any) -> None:
    """Writes what holds for every run of the instance's bind, and lists what does not."""
    plan = row(PLAN, instance.plan, 0)
    registers = words(instance.bind + _REGISTERS)
    offsets = words(instance.bind + _REGISTERS + (plan.key_size + plan.code_size) * WORD)
    table, sources = words(instance.table), words(plan.words)
    for word in range(plan.word_count):
        table[word] = registers[sources[word]]

    instance.patch_count = 0
    for index in range(plan.slot_count):
        slot = row(SLOT, plan.slots, index)
        allocation = registers[row(BUFFER, plan.buffers, slot.buffer).allocation]
        if allocation == Allocation.TABLE:
            table[slot.word] += instance.table
        elif allocation == Allocation.STATE:
            table[slot.word] += instance.state
        elif allocation < Allocation.ARGUMENTS:
            table[slot.word] += words(frame.bases)[allocation] + offsets[slot.buffer]
        else:
            pending = row(PATCH, instance.patches, instance.patch_count)
            pending.word, pending.allocation = slot.word, allocation
            pending.offset = table[slot.word]
            instance.patch_count += 1

    instance.task_count = 0
    for number in range(plan.task_count):
        template = row(TASK, plan.tasks, number)
        if registers[template.blocks] > 0:
            task = row(TASK, instance.tasks, instance.task_count)
            task.function, task.number = template.function, number
            task.arguments = instance.table + template.arguments * WORD
            task.blocks, task.work = registers[template.blocks], registers[template.work]
            instance.task_count += 1
    instance.resolved_bind, instance.resolved_generation = instance.bind, frame.generation


@njit
def patch(table_at: int, patches: int, count: int, bases_at: int) -> None:
    table, bases = words(table_at), words(bases_at)
    for index in range(count):
        slot = row(PATCH, patches, index)
        table[slot.word] = bases[slot.allocation] + slot.offset
