"""The planner's heuristic, which Bind runs: offsets for buffers with known lifetimes.

The arena fills from the bottom. Its *skyline* is a list of level runs over time. A run that lies
below both neighbours takes the best buffer that fits it, or if none does, rises to the lower one.
"""

from __future__ import annotations

from ...base.abi import BUFFER, PLANNER_JOB
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import row, words
from ..layouts.planner import RUN, WAITING

_RUN = RUN.itemsize
_WALL = 2**63 - 1
# A pass that misses the peak of live bytes is made again, with the buffers above it placed sooner.
# Among many buffers one pass comes close, so passes also end once they have placed so many.
_MOST_PASSES, _MOST_PLACEMENTS, _BOOST = 16, 8192, 1.3
# The bonus to a buffer's priority for each end of a run that it meets, leaving no gap.
_FIT_BONUS = 0.5
# A run compares at most this many buffers, which keeps a pass linear.
_MOST_CANDIDATES = 128


@njit
def pack_offsets(job: Record) -> int:
    """Gives an offset to each buffer of a `PLANNER_JOB` that has a size. Returns the arena's size.

    Offsets are sums of sizes, and so share their alignment.
    """
    runs, waiting = job.scratch, job.scratch + (job.horizon + 1) * _RUN
    sizes, best = words(job.sizes), _WALL
    for time in range(job.horizon + 1):
        row(RUN, runs, time).height = 0
    time = 0
    for index in range(job.count):
        if sizes[index]:
            life = row(BUFFER, job.buffers, index)
            row(RUN, runs, life.start).height += sizes[index]
            row(RUN, runs, life.end).height -= sizes[index]
            # The longest goes first, and of those the largest.
            share = sizes[index] / (sizes[index] + 2.0**20)
            row(WAITING, waiting, index).priority = life.end - life.start + share / 2
            while time <= life.start:
                row(RUN, runs, time).first, time = index, time + 1
    for rest in range(time, job.horizon + 1):
        row(RUN, runs, rest).first = job.count
    live = peak = 0
    for time in range(job.horizon):
        live += row(RUN, runs, time).height
        peak = live if live > peak else peak

    passes = 0
    while best > peak > 0 and passes < _MOST_PASSES and passes * job.count < _MOST_PLACEMENTS:
        total, passes = _fill(job, runs, waiting), passes + 1
        for index in range(job.count):
            if sizes[index]:
                buffer = row(WAITING, waiting, index)
                if total < best:
                    words(job.offsets)[index] = buffer.offset
                if buffer.offset + sizes[index] > peak:
                    buffer.priority *= _BOOST
        best = total if total < best else best
    return best if peak else 0


def run_job(job_at: int) -> int:
    return pack_offsets(row(PLANNER_JOB, job_at, 0))


@njit
def _fill(job: Record, runs: int, waiting: int) -> int:
    """Places all buffers once, and returns the arena's size. A run is the row of its start time."""
    sizes, left, total = words(job.sizes), 0, 0
    for index in range(job.count + 1):
        is_waiting = index == job.count or sizes[index] != 0
        row(WAITING, waiting, index).next = index if is_waiting else index + 1
        left += is_waiting
    start, floor, wall = 0, row(RUN, runs, 0), row(RUN, runs, job.horizon)
    floor.height, floor.before, floor.end, wall.height = 0, job.horizon, job.horizon, _WALL
    while left > 1:
        run = row(RUN, runs, start)
        before, after = row(RUN, runs, run.before), row(RUN, runs, run.end)
        if before.height == run.height:
            start = run.before
            before.end, after.before = run.end, start
        elif before.height < run.height:
            start = run.before
        elif after.height <= run.height:
            start = run.end
        else:
            chosen = _best_within(job, waiting, run, start, after.first)
            if chosen < 0:
                run.height = before.height if before.height < after.height else after.height
                continue
            life, buffer = row(BUFFER, job.buffers, chosen), row(WAITING, waiting, chosen)
            buffer.offset, buffer.next, left = run.height, chosen + 1, left - 1
            top = run.height + sizes[chosen]
            _split(runs, start, life.end)
            _split(runs, start, life.start)
            row(RUN, runs, life.start).height = top
            total = top if top > total else total
    return total


@njit
def _split(runs: int, start: int, time: int) -> None:
    run = row(RUN, runs, start)
    if start < time < run.end:
        rest = row(RUN, runs, time)
        rest.height, rest.before, rest.end = run.height, start, run.end
        row(RUN, runs, run.end).before = time
        run.end = time


@njit
def _best_within(job: Record, waiting: int, run: Record, start: int, stop: int) -> int:
    """Returns the best waiting buffer that fits within `run`, or -1.

    The buffers that start in the run are those before `stop`.
    """
    chosen, highest, seen = -1, 0.0, 0
    index = _next_waiting(waiting, run.first)
    while index < stop and seen < _MOST_CANDIDATES:
        life = row(BUFFER, job.buffers, index)
        if life.end <= run.end:
            fit = 1 + _FIT_BONUS * ((life.start == start) + (life.end == run.end))
            score, seen = row(WAITING, waiting, index).priority * fit, seen + 1
            if score > highest:
                chosen, highest = index, score
        index = _next_waiting(waiting, index + 1)
    return chosen


@njit
def _next_waiting(waiting: int, index: int) -> int:
    """Returns the first unplaced buffer from `index` on, with path halving as in union-find."""
    while row(WAITING, waiting, index).next != index:
        link = row(WAITING, waiting, index)
        link.next = row(WAITING, waiting, link.next).next
        index = link.next
    return index
