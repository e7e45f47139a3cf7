"""Times a region beside its own code in Python, where an estimate cannot tell which is faster."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

# Times are in nanoseconds. A region that has taken less than this in all is not raced.
_NOTICEABLE = 1_000_000
# What even an empty run may take inside the native call.
_ENTERING_TIME = 5_000
# An estimate of Python's time decides the race if it is this many times the region's.
_CLEAR_LEAD = 4
_LEAST_CALLS, _LEAST_PAIRS, _MOST_PAIRS = 3, 3, 15


@dataclass
class Race:
    """Decides by timing whether a region is faster than its own code in Python.

    The region runs alone until it has taken noticeable time. Then the two take turns. Python gets
    no turn if the time goes into the native call itself, since it may then be slower by any factor.
    What can cost more than it saves is fetching inputs and making results.
    """

    #: Python's time as the trace suggests it, and what else the region costs its caller.
    estimate: float
    handicap: float
    #: For each of the region's calls, its time and the part of that inside the native call.
    calls: list[tuple[float, float]] = field(default_factory=list)
    total: float = 0
    #: The time inside the native call: for the call in progress, and its median.
    inside: float = 0
    usual_inside: float = 0
    #: The time of the region's last call, if Python is to make the next.
    to_beat: float | None = None
    lost_turns: int = 0
    ratios: list[float] = field(default_factory=list)

    def after_region(self, time: float) -> bool | None:
        """Records a call of the region. Returns whether it has won, or None while that is open."""
        if self.to_beat:  # Python could not take its turn.
            self.lost_turns += 1
            return True if self.lost_turns > _MOST_PAIRS else None
        time += self.handicap
        self.calls.append((time, self.inside))
        self.total += time
        if self.total < _NOTICEABLE or len(self.calls) < _LEAST_CALLS:
            return None
        totals, insides = map(sorted, zip(*self.calls, strict=True))
        self.usual_inside = inside = statistics.median_low(insides)
        if insides[-2] > _NOTICEABLE:  # The longest may have loaded code, or been interrupted.
            return True
        total = statistics.median_low(totals)
        is_native = inside > 2 * (total - inside + _ENTERING_TIME)
        if not self.ratios and (is_native or self.estimate > _CLEAR_LEAD * total):
            return True if len(self.calls) > _MOST_PAIRS else None
        self.to_beat = time
        return None

    def after_python(self, time: float) -> bool | None:
        """Records a call in Python. Returns whether the region has won, or None while that is open.

        The fewer pairs of calls there are, the wider the gap must be.
        """
        self.ratios.append((self.to_beat or time) / max(time, 1))
        self.to_beat, pairs, ratio = None, len(self.ratios), statistics.median_high(self.ratios)
        if pairs >= _MOST_PAIRS:
            return ratio < 1
        if ratio < 1 / (1 + 4 / pairs) and (pairs > 1 or time > _NOTICEABLE):  # Its first is cold.
            return True
        return False if pairs >= _LEAST_PAIRS and ratio > 1 + 1 / pairs else None
