"""The tables that the planner's heuristic and its search work in."""

from enum import IntEnum

import numpy as np

from ...base.abi import WORD, columns

#: A level part of the skyline, from its row's time to `end`, after the run that starts at `before`.
#: `first` is the first buffer that starts at the row's time or later.
RUN = columns("height", "before", "end", "first")
#: A buffer in the heuristic. `next` is its own index until it is placed, and then a later one.
WAITING = np.dtype([("priority", np.float64), ("offset", np.int64), ("next", np.int64)], align=True)


def scratch_words(count: int, horizon: int) -> int:
    """Returns the words of scratch that the heuristic needs for `count` buffers up to `horizon`."""
    return ((horizon + 1) * RUN.itemsize + (count + 1) * WAITING.itemsize) // WORD


class State(IntEnum):
    FREE = 0
    #: The search has refused it the lowest offset, so it must rest on a buffer still to be placed.
    RAISED = 1
    PLACED = 2


class SearchOutcome(IntEnum):
    GAVE_UP = 0
    FITS = 1
    IMPOSSIBLE = 2


#: A buffer in the search. `base` is the top of those placed below it, and `lowest` the least offset
#: that it can still have. Only decisions from `reach_start` to `reach_end` bear on that.
ITEM = columns(
    *("number", "start", "end", "size", "priority"),
    *("state", "base", "lowest", "reach_start", "reach_end"),
)
#: One time step, and the unplaced buffers that live then: their bytes, their least offset, how many
#: can have that and which is best, and whether one of them lives at the step before too.
MOMENT = np.dtype(
    [*columns("load", "level", "options", "best", "is_joined").descr, ("weight", np.float64)],
    align=True,
)
#: Buffer `item` was placed, or once that has failed for reasons in the times from `blame_start` to
#: `blame_end`, raised. Its group of buffers lived from `start` to `end`.
DECISION = columns("item", "trail", "start", "end", "blame_start", "blame_end")
#: The columns of `SEARCH` that hold its working state. They start at 0.
SEARCH_STATE = "start", "end", "group_size", "trail_size", "depth", "blame_start", "blame_end"
#: One attempt to fit `count` items in `capacity`. `trail` and `decisions` have `room` rows each.
SEARCH = columns(
    *("items", "count", "moments", "horizon", "capacity", "strategy", "most_failures", "deadline"),
    *("order", "group", "trail", "decisions", "room"),
    *SEARCH_STATE,
)
STRATEGIES = 3
