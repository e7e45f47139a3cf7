"""The replay loop."""

from __future__ import annotations

from ...base.abi import (
    EVENT,
    FRAME,
    INSTANCE,
    KEY,
    KEYED,
    MOST_THREADS,
    OPENED,
    PARALLEL_WORK,
    PERSISTENT,
    PLAN,
    POLL_NANOSECONDS,
    POOL,
    RUNTIME,
    SECTION,
    SECTION_STATE,
    TASK,
    UNOPENED,
    Status,
)
from ..compiler.aliases import Record
from ..compiler.clock import nanoseconds
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, row, words
from .patching import REGISTERS, holds, patch
from .thread_pool import log_event, run_in_parallel

# Reading the clock costs as much as a few small tasks, so it is read once per so many cycles of
# work. Estimates of work can be far too low, so that stride grows only while tasks prove quick.
_LEAST_STRIDE, _MOST_STRIDE = 1 << 10, 1 << 18
_QUICK_NANOSECONDS = 1_000_000
_EVENT = EVENT.itemsize


def replay(frame_at: int) -> int:
    """Runs the frame's tasks from its position on. Returns a `Status`, and needs no GIL."""
    frame = row(FRAME, frame_at, 0)
    instance = row(INSTANCE, frame.instance, 0)
    pool, last = row(RUNTIME, frame.runtime, 0).pool, row(PLAN, instance.plan, 0).section_count - 1
    work, stride, began, read = 0, _LEAST_STRIDE, 0, 0
    while True:
        state = row(SECTION_STATE, instance.sections, frame.section)
        if frame.position == UNOPENED:
            status = _open(frame_at, instance, state, frame.section == last)
            if status != Status.DONE:
                return status
        for position in range(frame.position, state.task_count):
            frame.position = position
            if work >= stride:
                work, now = 0, nanoseconds()
                began = began or now
                if now - began > POLL_NANOSECONDS:
                    return Status.POLL.value
                is_quick, read = now - read < _QUICK_NANOSECONDS, now
                stride = min(4 * stride, _MOST_STRIDE) if is_quick else _LEAST_STRIDE
            task = row(TASK, state.tasks, position)
            if task.kind > frame.native:
                return Status.NEED_PYTHON.value
            threads = min(task.blocks, frame.threads) if task.work >= PARALLEL_WORK else 1
            if threads > 1 and row(POOL, pool, 0).workers < threads - 1:
                return Status.NEED_WORKERS.value
            if threads == 1 and not frame.log:
                failure = call(task.function, task.arguments, 0, task.blocks)
            elif frame.log and frame.log + MOST_THREADS * _EVENT > frame.log_end:
                return Status.LOG_FULL.value
            else:
                failure = run_in_parallel(pool, task, threads, frame)
            if failure:
                frame.detail = failure
                return Status.TASK_FAILED.value
            work += task.work
        if frame.section == last:
            return Status.DONE.value
        frame.section, frame.position = instance.successor, UNOPENED


@njit
def _open(frame_at: int, instance: Record, state: Record, is_last: bool) -> int:
    """Binds the frame's section if its variables have changed, and patches its table."""
    frame, section = row(FRAME, frame_at, 0), row(SECTION, state.section, 0)
    if state.generation != frame.generation or not holds(section, state.bind, instance.variables):
        status = call(row(RUNTIME, frame.runtime, 0).bind, frame_at)
        if status != Status.DONE:
            return status
    for index in range(section.persistent_count):
        buffer = row(PERSISTENT, section.persistent, index)
        needed = words(state.bind + REGISTERS)[buffer.size]
        if needed > words(instance.capacities)[buffer.allocation]:
            return Status.NEED_MEMORY.value
    if is_last and frame.lacks_result:
        return Status.NEED_RESULT.value
    if frame.log:
        if frame.log + (1 + section.key_count) * _EVENT > frame.log_end:
            return Status.LOG_FULL.value
        log_event(frame, OPENED, frame.section, 0, 0, 0)
        for index in range(section.key_count):
            variable = row(KEY, section.keys, index).variable
            log_event(frame, KEYED, variable, 0, words(instance.variables)[variable], 0)
    patch(state.table, state.patches, state.patch_count, instance.bases)
    frame.position, instance.successor = 0, frame.section + 1
    return Status.DONE.value
