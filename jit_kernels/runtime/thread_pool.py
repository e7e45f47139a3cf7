"""The worker pool: one job at a time, whose blocks the caller and the workers claim atomically.

Each thread starts on a share of its own, so that neighbouring blocks stay on one core, and then
takes from the others. A claim succeeds only while the job has unfinished blocks, and the caller
waits for exactly those. So a thread that holds a claim may read the job, and one that is late or
descheduled without a claim holds nobody up.
"""

from __future__ import annotations

from numba import types

from ...base.abi import EVENT, POOL, THREAD
from ...base.system import YIELD
from ..compiler.aliases import Record
from ..compiler.clock import nanoseconds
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
)

# Long enough to bridge the small tasks between two large ones: sleeping and waking takes about
# as long. Short enough that a process between calls is idle.
_SPIN_NANOSECONDS = 100_000
# About a microsecond of pauses. After each such round a waiter lets others have its core.
_SPINS_PER_YIELD = 64

_THREADS, _EVENT = POOL.itemsize, EVENT.itemsize
sched_yield = c_function(YIELD, 0, types.int32)
# Python's own locks are portable semaphores that need no GIL.
_acquire_lock = c_function("PyThread_acquire_lock", 2, types.int32)
_release_lock = c_function("PyThread_release_lock", 1, types.int32)


@njit
def log_event(frame: Record, thread: int, number: int, blocks: int, start: int, end: int) -> None:
    event = row(EVENT, frame.log, 0)
    event.thread, event.number, event.blocks, event.start, event.end = (
        thread,
        number,
        blocks,
        start,
        end,
    )
    frame.log += _EVENT


@njit
def _drain(pool_at: int, own: int, threads: int) -> None:
    pool, mine = row(POOL, pool_at, 0), row(THREAD, pool_at + _THREADS, own)
    for turn in range(threads):
        thread = row(THREAD, pool_at + _THREADS, (own + turn) % threads)
        finished = 0
        while atomic_load(field(thread, "unclaimed")) > 0:
            unclaimed = atomic_add(field(thread, "unclaimed"), -1)
            if unclaimed > 0:
                if pool.timed and not (finished or mine.blocks):
                    mine.started = nanoseconds()
                block = thread.end - unclaimed
                status = call(pool.function, pool.arguments, block, block + 1)
                if status:
                    atomic_store(field(pool, "failure"), status)
                finished += 1
        if finished:
            if pool.timed:
                mine.ended, mine.blocks = nanoseconds(), mine.blocks + finished
            atomic_add(field(pool, "unfinished"), -finished)


@njit
def _announce(pool_at: int, threads: int) -> None:
    atomic_add(field(row(POOL, pool_at, 0), "epoch"), 1)
    for index in range(1, threads):
        thread = row(THREAD, pool_at + _THREADS, index)
        if atomic_load(field(thread, "asleep")) and atomic_exchange(field(thread, "asleep"), 0):
            _release_lock(thread.semaphore)


@njit
def run_in_parallel(pool_at: int, task: Record, threads: int, frame: Record) -> int:
    """Runs a task on up to `threads` threads, or on this one alone while the pool is taken.

    If the frame has a log, each thread that took part gets an event there.
    """
    pool = row(POOL, pool_at, 0)
    if threads == 1 or atomic_exchange(field(pool, "owned"), 1):
        start = nanoseconds()
        status = call(task.function, task.arguments, 0, task.blocks)
        if frame.log:
            log_event(frame, 0, task.number, task.blocks, start, nanoseconds())
        return status
    pool.function, pool.arguments, pool.timed = task.function, task.arguments, frame.log
    pool.unfinished, pool.failure = task.blocks, 0
    for index in range(threads):
        thread = row(THREAD, pool_at + _THREADS, index)
        thread.end = task.blocks * (index + 1) // threads
        atomic_store(field(thread, "unclaimed"), thread.end - task.blocks * index // threads)
    atomic_store(field(pool, "threads"), threads)
    _announce(pool_at, threads)

    _drain(pool_at, 0, threads)
    spins = 0
    while atomic_load(field(pool, "unfinished")):
        pause()
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:
            sched_yield()
    # A worker that is late for a wider job may have helped with this one.
    for index in range(pool.workers + 1 if frame.log else 0):
        thread = row(THREAD, pool_at + _THREADS, index)
        if thread.blocks:
            log_event(frame, index, task.number, thread.blocks, thread.started, thread.ended)
            thread.blocks = 0
    status = pool.failure
    atomic_store(field(pool, "owned"), 0)
    return status


def work(pool_at: int, own: int) -> int:
    """Runs the loop of worker number `own`: it takes jobs, spins a while, and then sleeps."""
    pool, thread = row(POOL, pool_at, 0), row(THREAD, pool_at + _THREADS, own)
    seen, spins = 0, 0
    deadline = nanoseconds() + _SPIN_NANOSECONDS
    while not atomic_load(field(pool, "stopping")):
        epoch = atomic_load(field(pool, "epoch"))
        if epoch != seen:
            seen, threads = epoch, atomic_load(field(pool, "threads"))
            if own < threads:
                _drain(pool_at, own, threads)
                deadline = nanoseconds() + _SPIN_NANOSECONDS
                continue
        pause()
        spins += 1
        if spins % _SPINS_PER_YIELD:
            continue
        if nanoseconds() < deadline:
            sched_yield()
            continue
        # Whoever clears the flag decides: a caller posts the semaphore, and this one stays awake.
        atomic_exchange(field(thread, "asleep"), 1)
        idle = atomic_load(field(pool, "epoch")) == seen and not atomic_load(
            field(pool, "stopping")
        )
        if idle or not atomic_exchange(field(thread, "asleep"), 0):
            _acquire_lock(thread.semaphore, 1)
    return 0


def stop(pool_at: int) -> int:
    """Tells the workers to return. Callers then run their tasks alone."""
    pool = row(POOL, pool_at, 0)
    atomic_store(field(pool, "stopping"), 1)
    _announce(pool_at, pool.workers + 1)
    return 0
