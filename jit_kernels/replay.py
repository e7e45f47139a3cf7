"""The replay loop."""

from __future__ import annotations

from typing import Any

from ..abi import FRAME, INSTANCE, POOL, RUNTIME, TASK, Status
from .memory import call, row
from .pool import nanoseconds, run_in_parallel

# Below this many cycles, sharing a task costs more than it saves.
_PARALLEL_WORK = 16_000
# Reading the clock costs as much as a few small tasks, so it is read once per this many cycles.
_WORK_PER_CLOCK = 100_000
_POLL_NANOSECONDS = 50_000_000


def replay(frame_at: int) -> Any:
    """Runs the frame's tasks from its position on. Returns a `Status`, and needs no GIL."""
    frame = row(FRAME, frame_at, 0)
    instance = row(INSTANCE, frame.instance, 0)
    pool = row(RUNTIME, frame.runtime, 0).pool
    work, deadline = 0, 0
    for position in range(frame.position, instance.task_count):
        frame.position = position
        if work > _WORK_PER_CLOCK:
            work, now = 0, nanoseconds()
            if deadline == 0:
                deadline = now + _POLL_NANOSECONDS
            elif now > deadline:
                return Status.POLL.value
        task = row(TASK, instance.tasks, position)
        lanes = task.blocks if task.blocks < frame.threads else frame.threads
        if lanes == 1 or task.work < _PARALLEL_WORK:
            failure = call(task.function, task.arguments, 0, task.blocks)
        elif row(POOL, pool, 0).workers < lanes - 1:
            return Status.NEED_WORKERS.value
        else:
            failure = run_in_parallel(pool, task, lanes)
        if failure:
            frame.detail = failure
            return Status.TASK_FAILED.value
        work += task.work
    return Status.DONE.value
