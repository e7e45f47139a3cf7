"""Runtime support for whole loops: sharing their trips among threads, and Ctrl-C."""

from __future__ import annotations

from ...base.abi import POLL_NANOSECONDS
from ..compiler.clock import nanoseconds
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    field,
    move_bytes,
    row,
)
from ..layouts.sequential import SHARED_TRIPS, WHOLE_LOOP
from . import cpython
from .thread_pool import sched_yield

_HEAD = SHARED_TRIPS.itemsize
# An interrupt counts as a failure ahead of every trip, and has the first of a loop's failure codes.
_BEFORE_ALL, _INTERRUPTED = -1, 1


def poll(block: int, begin: int, end: int) -> int:
    """Returns whether the loop must stop: a signal's handler has raised, or an earlier trip has."""
    head, now = row(WHOLE_LOOP, block, 0), nanoseconds()
    if head.job and _is_overtaken(head.job, head.first):
        return 1
    head.polled = head.polled or now
    if now - head.polled < POLL_NANOSECONDS:
        return 0
    state = cpython.take_gil()
    has_raised = cpython.check_signals() != 0
    if has_raised:
        cpython.fetch_error(field(head, "kind"), field(head, "error"), field(head, "traceback"))
        head.first = _BEFORE_ALL
    cpython.return_gil(state)
    head.polled = nanoseconds()
    return int(has_raised)


@njit
def _is_overtaken(job_at: int, first: int) -> bool:
    """Returns whether a chunk before the one that starts at `first` has failed."""
    job = row(SHARED_TRIPS, job_at, 0)
    return atomic_load(field(job, "has_failed")) != 0 and atomic_load(field(job, "failed")) < first


@njit
def _note_failure(job_at: int, first: int) -> None:
    """Records that the chunk at `first` has failed, unless an earlier one has.

    In a race either may stay, since the record only lets later chunks stop early.
    """
    job = row(SHARED_TRIPS, job_at, 0)
    if not _is_overtaken(job_at, first):
        atomic_store(field(job, "failed"), first)
        atomic_store(field(job, "has_failed"), 1)


@njit
def _conclude(job_at: int) -> int:
    """Resets the job for its next run, and returns the status of its earliest failure, or 0."""
    job, cause, earliest = row(SHARED_TRIPS, job_at, 0), 0, 0
    for thread in range(job.blocks):
        head = row(WHOLE_LOOP, job.copies + thread * job.pitch, 0)
        if head.cause and (not cause or head.first < earliest):
            cause, earliest = head.cause, head.first
            head.thread = head.job = head.first = head.cause = 0
            move_bytes(job_at + _HEAD, job.copies + thread * job.pitch, job.size)
    job.claimed = job.finished = job.has_failed = 0
    return cause


def share(block: int, begin: int, end: int) -> int:
    """Runs a whole loop's trips on several threads.

    Each block claims chunks of trips in order, and runs them on its own copy of the arguments.
    """
    job = row(SHARED_TRIPS, block, 0)
    if end - begin == job.blocks:
        return call(job.kernel, block + _HEAD, 0, job.trips)
    own = job.copies + begin * job.pitch
    move_bytes(own, block + _HEAD, job.size)
    head = row(WHOLE_LOOP, own, 0)
    head.thread, head.job = begin, block
    atomic_add(field(job, "running"), 1)
    while not head.cause:
        head.first = atomic_add(field(job, "claimed"), job.chunk)
        if head.first >= job.trips or _is_overtaken(block, head.first):
            break
        head.cause = call(job.kernel, own, head.first, min(head.first + job.chunk, job.trips))
    if head.cause:
        _note_failure(block, head.first)
    atomic_add(field(job, "running"), -1)
    # Only the caller's thread sees Ctrl-C, so it stays until the others' trips have ended.
    head.job = 0
    while atomic_load(field(job, "running")):
        if head.first != _BEFORE_ALL and call(head.poll, own, 0, 0):
            head.cause = _INTERRUPTED
            _note_failure(block, _BEFORE_ALL)
        sched_yield()
    return _conclude(block) if atomic_add(field(job, "finished"), 1) == job.blocks - 1 else 0
