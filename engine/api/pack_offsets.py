"""`tl.pack_offsets`: the memory planner, for buffers of the user's own."""

from __future__ import annotations

import itertools
import math
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from ...base import abi
from ...base.abi import record
from ...errors import InputError
from ...jit_kernels.layouts import planner as tables
from ...jit_kernels.layouts.planner import SearchOutcome
from ..native import routines
from ..native.ffi import native, now
from ..tasks.blocks import as_array

_SKYLINE, _SEARCH = (
    routines.built_in("planner.skyline", "run_job"),
    routines.built_in("planner.search", "search"),
)
_MOST_BYTES = 2**61
# How often the shortest attempt may backtrack.
_FAILURES = 100
# The search weights each time by its failures there. This share carries over to the next attempt.
_MEMORY = 0.7
_ATTEMPTS_PER_ROUND = 48
_MOST_TRAIL = 1 << 21


def pack_offsets(
    sizes: ArrayLike,
    starts: ArrayLike,
    ends: ArrayLike,
    *,
    alignment: int = 1,
    time_limit: float = 0.0,
) -> np.ndarray:
    """Places buffers in one block of memory, so that those alive at one time share no byte.

    Parameters
    ----------
    sizes : array_like of int
        The bytes of each buffer.
    starts, ends : array_like of int
        Each buffer lives from its start to just before its end.
    alignment : int, default 1
        A power of two, of which each offset is a multiple.
    time_limit : float, default 0
        With 0 the result is quick and always the same. Otherwise a search goes on for up to that
        many seconds, or until no smaller block is possible.

    Returns
    -------
    numpy.ndarray of int64
        The offset of each buffer.

    Raises
    ------
    InputError
        If the lengths differ, a size is negative, or a buffer ends before it starts.

    Examples
    --------
    >>> sizes = np.array([64, 32, 64])
    >>> offsets = tl.pack_offsets(sizes, starts=[0, 1, 2], ends=[2, 3, 4])
    >>> int((offsets + sizes).max())
    96
    """
    sizes, starts, ends = _checked(sizes, starts, ends, alignment, time_limit)
    offsets = np.zeros(len(sizes), np.int64)
    [live] = np.nonzero((sizes > 0) & (starts < ends))
    if not live.size:
        return offsets
    live = live[np.argsort(starts[live], kind="stable")]
    sizes, (starts, ends) = (sizes[live] + alignment - 1) & -alignment, _moments(starts, ends, live)
    placed = _skyline(sizes, starts, ends)
    if time_limit:
        unit = np.gcd.reduce(sizes)
        placed = _Search(sizes // unit, starts, ends, time_limit).improve(placed // unit) * unit
    offsets[live] = placed
    return offsets


def _checked(
    sizes: ArrayLike, starts: ArrayLike, ends: ArrayLike, alignment: int, seconds: object
) -> list[np.ndarray]:
    def refusal(problem: str) -> InputError:
        return InputError(f"pack_offsets: expected {problem}")

    try:
        given = list(map(np.asarray, (sizes, starts, ends)))
    except (OverflowError, ValueError) as error:
        raise refusal(f"three lists of integers, but: {error}") from error
    are_integers = all(column.dtype.kind in "iu" or not column.size for column in given)
    if not are_integers or any(c.ndim != 1 or len(c) != len(given[0]) for c in given):
        came = ", ".join(f"{column.dtype}{list(column.shape)}" for column in given)
        raise refusal(f"three lists of 64-bit integers of one length, got {came}")
    if any(column.dtype == np.uint64 and (column >= 2**63).any() for column in given):
        raise refusal("numbers that fit int64, but one overflows")
    sizes, starts, ends = columns = [column.astype(np.int64, copy=False) for column in given]
    if not (isinstance(alignment, int | np.integer) and 0 < alignment <= _MOST_BYTES) or (
        alignment & (alignment - 1)
    ):
        raise refusal(f"a power of two as the alignment, got {alignment!r}")
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
        raise refusal(f"a finite time_limit of at least 0, got {seconds!r}")
    if (bad := np.flatnonzero(sizes < 0)).size:
        raise refusal(f"sizes of at least 0, but buffer {bad[0]} has {sizes[bad[0]]}")
    if (bad := np.flatnonzero(ends < starts)).size:
        lifetime = f"[{starts[bad[0]]}, {ends[bad[0]]})"
        raise refusal(f"no end before its start, but buffer {bad[0]} lives {lifetime}")
    if (total := sizes.sum(dtype=float) + float(alignment) * len(sizes)) > _MOST_BYTES:
        raise refusal(f"at most 2**61 bytes in all, but {total:.3g} could overflow")
    return columns


def _moments(starts: np.ndarray, ends: np.ndarray, chosen: np.ndarray) -> list[np.ndarray]:
    """Returns the chosen starts and ends on a shorter time axis with the same overlaps.

    It keeps only the last start before each end, since that is when the most buffers are alive.
    """
    starts, ends = starts[chosen], ends[chosen]
    fullest = np.unique(starts[np.searchsorted(starts, ends) - 1])
    return [np.searchsorted(fullest, times) for times in (starts, ends)]


def _skyline(sizes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    count, horizon = len(sizes), int(ends.max())
    buffers, offsets = np.zeros(count, abi.BUFFER), np.zeros_like(sizes)
    buffers["start"], buffers["end"] = starts, ends
    scratch = np.empty(tables.scratch_words(count, horizon), np.int64)
    arrays = {"buffers": buffers, "sizes": sizes, "offsets": offsets, "scratch": scratch}
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    job = as_array(record(abi.PLANNER_JOB, count=count, horizon=horizon, **addresses))
    native(_SKYLINE, 1)(job.ctypes.data)
    return offsets


class _Search:
    """A backtracking search with restarts, since a wrong first decision is rarely undone."""

    def __init__(self, sizes: np.ndarray, starts: np.ndarray, ends: np.ndarray, seconds: float):
        self._seconds, count = seconds, len(sizes)
        self._items = items = np.zeros(count, tables.ITEM)
        items["number"], items["size"] = np.arange(count), sizes
        items["start"] = items["reach_start"] = starts
        items["end"] = items["reach_end"] = ends
        self._moments = np.zeros(ends.max(), tables.MOMENT)
        self._random = np.random.default_rng(0)

    def improve(self, offsets: np.ndarray) -> np.ndarray:
        items = self._items
        changes = np.zeros(len(self._moments) + 1, np.int64)
        np.add.at(changes, items["start"], items["size"])
        np.subtract.at(changes, items["end"], items["size"])
        least, best = changes.cumsum().max(), (offsets + items["size"]).max()
        if least == best:
            return offsets
        search = native(_SEARCH, 1)  # The time that it takes to compile is not counted.
        deadline = min(now() + int(self._seconds * 1e9), 2**62)
        room = min(len(items) * (len(items) + 64), _MOST_TRAIL)
        order, group = np.arange(len(items)), np.empty(len(items), np.int64)
        trail, decisions = np.empty(room, tables.ITEM), np.empty(room, tables.DECISION)
        for number in itertools.count():
            if least >= best or now() > deadline:
                break
            # Aim at the bound half of the time, and otherwise between that and the best so far.
            turn, gap = number // 4, best - least
            capacity = (least, least + gap // 2, least, best - max(gap // 8, 1))[number % 4]
            trial = items.copy()
            trial["priority"] = self._priorities(turn // tables.STRATEGIES)
            job = record(
                tables.SEARCH,
                items=trial.ctypes.data,
                count=len(trial),
                moments=self._moments.ctypes.data,
                horizon=len(self._moments),
                capacity=capacity,
                strategy=turn % tables.STRATEGIES,
                most_failures=_FAILURES * _luby(number // _ATTEMPTS_PER_ROUND + 1),
                deadline=deadline,
                order=order.ctypes.data,
                group=group.ctypes.data,
                trail=trail.ctypes.data,
                decisions=decisions.ctypes.data,
                room=room,
                **dict.fromkeys(tables.SEARCH_STATE, 0),
            )
            block = as_array(job)
            outcome = search(block.ctypes.data)
            self._moments["weight"] *= _MEMORY
            if outcome == SearchOutcome.FITS:
                offsets = trial["lowest"]
                best = (offsets + items["size"]).max()
            elif outcome == SearchOutcome.IMPOSSIBLE:
                least = capacity + 1
        return offsets

    def _priorities(self, turn: int) -> np.ndarray:
        """Ranks the buffers by length, area or size; after one turn of each, with noise."""
        lengths, sizes = self._items["end"] - self._items["start"], self._items["size"] * 1.0
        keys = (lengths + sizes / sizes.max() / 2, lengths * sizes, sizes)
        noise = self._random.lognormal(0, 0.3 * (turn >= len(keys)), len(sizes))
        return np.argsort(np.argsort(keys[turn % len(keys)] * noise))


def _luby(position: int) -> int:
    """Returns a term of the Luby sequence 1, 1, 2, 1, 1, 2, 4...: the length of an attempt."""
    while (position + 1) & position:
        position -= (1 << position.bit_length() - 1) - 1
    return (position + 1) // 2
