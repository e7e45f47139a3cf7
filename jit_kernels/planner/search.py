"""An exact search for a layout within a capacity.

Any layout can be let sink until each buffer rests on another or on the floor, so the search builds
only those, from the bottom. It takes a time at which nothing nearby can lie lower, and either
places one of the buffers that can lie there, or raises it. Three things keep that small:

- At each time, the buffers that cannot lie below some offset must fit above it.
- Groups of buffers that no longer overlap are searched apart, the tightest first.
- A failure undoes decisions up to the last one that touched the times it depends on.

Times that often fail gain weight, which the caller carries from one attempt to the next.
"""

from __future__ import annotations

from ..compiler.aliases import Record
from ..compiler.clock import nanoseconds
from ..compiler.compiling import njit
from ..compiler.intrinsics import move_bytes, row, words
from ..layouts.planner import DECISION, ITEM, MOMENT, SEARCH, SearchOutcome, State

_ITEM = ITEM.itemsize
_WALL = 2**62
_NONE = -1


def search(job_at: int) -> int:
    """Searches for a layout, and returns a `SearchOutcome`. If all fit, each is at its `lowest`."""
    job, failures = row(SEARCH, job_at, 0), 0
    job.start, job.end, job.trail_size, job.depth = 0, job.horizon, 0, 0
    while failures <= job.most_failures and job.trail_size + job.count < job.room:
        if nanoseconds() > job.deadline:
            break
        _gather_group(job)
        if not job.group_size:
            if job.end - job.start == job.horizon:
                return SearchOutcome.FITS.value
            job.start, job.end = 0, job.horizon
            continue
        holds = _all_fit(job)
        if holds:
            stranded = _count_options(job)
            if stranded == _NONE:
                _place(job, _tightest_time(job))
            else:
                holds = _raise(job, stranded)
        while not holds:
            failures, refused = failures + 1, _back_up(job)
            if refused == _NONE:
                return SearchOutcome.IMPOSSIBLE.value
            holds = _raise(job, refused)
    return SearchOutcome.GAVE_UP.value


@njit
def _is_in_group(job: Record, item: Record) -> bool:
    return item.state != State.PLACED and job.start <= item.start and item.end <= job.end


@njit
def _gather_group(job: Record) -> None:
    """Lists the group's items from the highest down. `order` keeps that, so re-sorting is quick."""
    order, group, size = words(job.order), words(job.group), 0
    for position in range(job.count):
        item = row(ITEM, job.items, order[position])
        if _is_in_group(job, item):
            slot, size = size, size + 1
            while slot and row(ITEM, job.items, group[slot - 1]).lowest < item.lowest:
                group[slot], slot = group[slot - 1], slot - 1
            group[slot] = item.number
    job.group_size, size = size, 0
    for position in range(job.count):
        if _is_in_group(job, row(ITEM, job.items, order[position])):
            order[position], size = group[size], size + 1


@njit
def _member(job: Record, position: int) -> Record:
    return row(ITEM, job.items, words(job.group)[position])


@njit
def _all_fit(job: Record) -> bool:
    """Returns whether the group can fit at every time step.

    If not, it blames the times at fault.
    """
    for time in range(job.start, job.end):
        moment = row(MOMENT, job.moments, time)
        moment.load = moment.options = moment.is_joined = 0
    for position in range(job.group_size):
        item = _member(job, position)
        size, lowest, first = item.size, item.lowest, item.start
        for time in range(first, item.end):
            moment = row(MOMENT, job.moments, time)
            moment.load, moment.level = moment.load + size, lowest
            moment.is_joined |= time > first
            if moment.load + lowest > job.capacity:
                moment.weight += 1
                job.blame_start, job.blame_end = time, time + 1
                for higher in range(position + 1):
                    other = _member(job, higher)
                    if other.start <= time < other.end:
                        _blame(job, other.reach_start, other.reach_end)
                return False
    return True


@njit
def _blame(job: Record, start: int, end: int) -> None:
    job.blame_start = start if start < job.blame_start else job.blame_start
    job.blame_end = end if end > job.blame_end else job.blame_end


@njit
def _count_options(job: Record) -> int:
    """Finds what can lie lowest at each time. Returns a raised item with nothing below, if any."""
    for position in range(job.group_size):
        item = _member(job, position)
        lowest, is_bottom, touches = item.lowest, True, False
        for time in range(item.start, item.end):
            level = row(MOMENT, job.moments, time).level
            is_bottom &= level == lowest
            touches |= level == lowest
        if is_bottom and item.state == State.RAISED:
            return item.number
        for time in range(item.start, item.end if touches else 0):
            moment = row(MOMENT, job.moments, time)
            if moment.level != lowest or moment.options < 0:
                continue
            if not is_bottom:  # Something lower must be settled first.
                moment.options = -1
                continue
            if not moment.options or item.priority > row(ITEM, job.items, moment.best).priority:
                moment.best = item.number
            moment.options += 1
    return _NONE


@njit
def _tightest_time(job: Record) -> int:
    """Returns the time step to branch on. No one measure suits all problems, so strategies vary."""
    chosen, least = _NONE, 0.0
    for time in range(job.start, job.end):
        moment = row(MOMENT, job.moments, time)
        if moment.options > 0:
            slack = (job.capacity - moment.load - moment.level) / job.capacity
            ways = moment.options + (slack > 0)
            freedom = ways * (1 + 50 * slack) if job.strategy == 1 else ways + 8 * slack
            freedom /= 1 + moment.weight
            if job.strategy == 0:
                freedom += 1024.0 * moment.level
            if chosen == _NONE or freedom < least:
                chosen, least = time, freedom
    return chosen


@njit
def _remember(job: Record, item: Record) -> None:
    move_bytes(job.trail + job.trail_size * _ITEM, job.items + item.number * _ITEM, _ITEM)
    job.trail_size += 1


@njit
def _place(job: Record, time: int) -> None:
    """Places the best item at `time`, and narrows the search to the group that it belongs to."""
    start, end = time, time + 1
    while row(MOMENT, job.moments, start).is_joined:
        start -= 1
    while end < job.end and row(MOMENT, job.moments, end).is_joined:
        end += 1
    item = row(ITEM, job.items, row(MOMENT, job.moments, time).best)
    decision = row(DECISION, job.decisions, job.depth)
    decision.item, decision.trail, decision.blame_end = item.number, job.trail_size, 0
    decision.start, decision.end = job.start, job.end = start, end
    job.depth += 1
    _remember(job, item)
    item.state, top = State.PLACED.value, item.lowest + item.size
    for position in range(job.group_size):
        other = _member(job, position)
        if _is_waiting_beside(other, item) and other.base < top:
            _remember(job, other)
            other.base = top
            if other.lowest <= top:
                other.state, other.lowest = State.FREE.value, top
                other.reach_start, other.reach_end = other.start, other.end


@njit
def _is_waiting_beside(other: Record, item: Record) -> bool:
    is_beside = other.start < item.end and item.start < other.end
    return is_beside and other.state != State.PLACED and other.number != item.number


@njit
def _raise(job: Record, number: int) -> bool:
    """Raises an item to the lowest top of a neighbour. Returns False if it would fit below them."""
    item, lowest, top = row(ITEM, job.items, number), _WALL, _WALL
    job.blame_start, job.blame_end = item.start, item.end
    for index in range(job.count):
        other = row(ITEM, job.items, index)
        if _is_waiting_beside(other, item):
            lowest = other.lowest if other.lowest < lowest else lowest
            top = other.lowest + other.size if other.lowest + other.size < top else top
            _blame(job, other.reach_start, other.reach_end)
    if item.base + item.size <= lowest:
        return False
    _remember(job, item)
    item.state, item.lowest = State.RAISED.value, top
    item.reach_start, item.reach_end = job.blame_start, job.blame_end
    return True


@njit
def _back_up(job: Record) -> int:
    """Undoes the last placement that is to blame, and all after it. Returns its item."""
    while job.depth:
        decision = row(DECISION, job.decisions, job.depth - 1)
        while job.trail_size > decision.trail:
            job.trail_size -= 1
            saved = job.trail + job.trail_size * _ITEM
            move_bytes(job.items + row(ITEM, saved, 0).number * _ITEM, saved, _ITEM)
        item = row(ITEM, job.items, decision.item)
        if item.start < job.blame_end and job.blame_start < item.end:
            if not decision.blame_end:
                _blame(job, item.start, item.end)
                decision.blame_start, decision.blame_end = job.blame_start, job.blame_end
                job.start, job.end = decision.start, decision.end
                return item.number
            _blame(job, decision.blame_start, decision.blame_end)
        job.depth -= 1
    return _NONE
