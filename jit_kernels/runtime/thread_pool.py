"""The worker pool: one job at a time, whose blocks the caller and the workers claim atomically.

Each thread starts on a share of its own, so that neighbouring blocks stay on one core, and then
takes from the others. A claim succeeds only while the job has unfinished blocks, and the caller
waits for exactly those. So a thread that holds a claim may read the job, and one that is late or
descheduled without a claim holds nobody up.
"""

from __future__ import annotations

import time
from typing import Any

from numba import types

from ...abi import EVENT, LANE, POOL
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    atomic_store,
    c_function,
    call,
    field,
    pause,
    row,
    stack_bytes,
    words,
)

# Long enough to bridge the small tasks between two large ones: sleeping and waking takes about
# as long. Short enough that a process between calls is idle.
_SPIN_NANOSECONDS = 100_000
# About a microsecond of pauses. After each such round a waiter lets others have its core.
_SPINS_PER_YIELD = 64

_LANES, _EVENT = POOL.itemsize, EVENT.itemsize
_MONOTONIC = time.CLOCK_MONOTONIC
_clock_gettime = c_function("clock_gettime", 2, types.int32)
_sched_yield = c_function("sched_yield", 0, types.int32)
# Python's own locks are portable semaphores that need no GIL.
_acquire_lock = c_function("PyThread_acquire_lock", 2, types.int32)
_release_lock = c_function("PyThread_release_lock", 1, types.int32)


@njit
def nanoseconds() -> int:
    timespec = stack_bytes(16)
    _clock_gettime(_MONOTONIC, timespec)
    return words(timespec)[0] * 1_000_000_000 + words(timespec)[1]


@njit
def log_event(frame: Any, lane: int, number: int, blocks: int, start: int, end: int) -> None:
    event = row(EVENT, frame.log, 0)
    event.lane, event.number, event.blocks, event.start, event.end = (
        lane,
        number,
        blocks,
        start,
        end,
    )
    frame.log += _EVENT


@njit
def _drain(pool_at: int, own: int, lanes: int) -> None:
    pool, mine = row(POOL, pool_at, 0), row(LANE, pool_at + _LANES, own)
    for turn in range(lanes):
        lane = row(LANE, pool_at + _LANES, (own + turn) % lanes)
        finished = 0
        while atomic_load(field(lane, "unclaimed")) > 0:
            unclaimed = atomic_add(field(lane, "unclaimed"), -1)
            if unclaimed > 0:
                if pool.timed and not (finished or mine.blocks):
                    mine.started = nanoseconds()
                block = lane.end - unclaimed
                status = call(pool.function, pool.arguments, block, block + 1)
                if status:
                    atomic_store(field(pool, "failure"), status)
                finished += 1
        if finished:
            if pool.timed:
                mine.ended, mine.blocks = nanoseconds(), mine.blocks + finished
            atomic_add(field(pool, "unfinished"), -finished)


@njit
def _announce(pool_at: int, lanes: int) -> None:
    atomic_add(field(row(POOL, pool_at, 0), "epoch"), 1)
    for index in range(1, lanes):
        lane = row(LANE, pool_at + _LANES, index)
        if atomic_load(field(lane, "asleep")) and atomic_exchange(field(lane, "asleep"), 0):
            _release_lock(lane.alarm)


@njit
def run_in_parallel(pool_at: int, task: Any, lanes: int, frame: Any) -> int:
    """Runs a task on up to `lanes` threads, or on this one alone while the pool is taken.

    If the frame has a log, each thread that took part gets an event there.
    """
    pool = row(POOL, pool_at, 0)
    if lanes == 1 or atomic_exchange(field(pool, "owned"), 1):
        start = nanoseconds()
        status = call(task.function, task.arguments, 0, task.blocks)
        if frame.log:
            log_event(frame, 0, task.number, task.blocks, start, nanoseconds())
        return status
    pool.function, pool.arguments, pool.timed = task.function, task.arguments, frame.log
    pool.unfinished, pool.failure = task.blocks, 0
    for index in range(lanes):
        lane = row(LANE, pool_at + _LANES, index)
        lane.end = task.blocks * (index + 1) // lanes
        atomic_store(field(lane, "unclaimed"), lane.end - task.blocks * index // lanes)
    atomic_store(field(pool, "lanes"), lanes)
    _announce(pool_at, lanes)

    _drain(pool_at, 0, lanes)
    spins = 0
    while atomic_load(field(pool, "unfinished")):
        pause()
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:
            _sched_yield()
    # A worker that is late for a wider job may have helped with this one.
    for index in range(pool.workers + 1 if frame.log else 0):
        lane = row(LANE, pool_at + _LANES, index)
        if lane.blocks:
            log_event(frame, index, task.number, lane.blocks, lane.started, lane.ended)
            lane.blocks = 0
    status = pool.failure
    atomic_store(field(pool, "owned"), 0)
    return status


def work(pool_at: int, own: int) -> int:
    """The life of the worker of lane `own`."""
    pool, lane = row(POOL, pool_at, 0), row(LANE, pool_at + _LANES, own)
    seen, spins = 0, 0
    deadline = nanoseconds() + _SPIN_NANOSECONDS
    while not atomic_load(field(pool, "stopping")):
        epoch = atomic_load(field(pool, "epoch"))
        if epoch != seen:
            seen, lanes = epoch, atomic_load(field(pool, "lanes"))
            if own < lanes:
                _drain(pool_at, own, lanes)
                deadline = nanoseconds() + _SPIN_NANOSECONDS
                continue
        pause()
        spins += 1
        if spins % _SPINS_PER_YIELD:
            continue
        if nanoseconds() < deadline:
            _sched_yield()
            continue
        # Whoever clears the flag decides: a caller rings the alarm, and this thread stays awake.
        atomic_exchange(field(lane, "asleep"), 1)
        idle = atomic_load(field(pool, "epoch")) == seen and not atomic_load(
            field(pool, "stopping")
        )
        if idle or not atomic_exchange(field(lane, "asleep"), 0):
            _acquire_lock(lane.alarm, 1)
    return 0


def stop(pool_at: int) -> int:
    """Tells the workers to return. Callers then run their tasks alone."""
    pool = row(POOL, pool_at, 0)
    atomic_store(field(pool, "stopping"), 1)
    _announce(pool_at, pool.workers + 1)
    return 0
