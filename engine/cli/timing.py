"""What `thunkline bench` measures."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

# The two take turns, so that a change in the machine's load meets both.
_ROUNDS = 5
# ONNX Runtime's threads spin for about 50 ms after a call.
_QUIET_SECONDS = 0.1

_Timed = Callable[[], object]


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def times_of(call: _Timed, seconds: float) -> list[float]:
    """Returns the seconds of each call that starts within `seconds`. There is at least one."""
    deadline, times = time.perf_counter() + seconds, []
    while True:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if start + times[-1] >= deadline:
            return times


def times_in_turns(calls: Sequence[_Timed], seconds: float) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(min(_QUIET_SECONDS, seconds))
            call()
            own += times_of(call, seconds / _ROUNDS)
    return times


def summary(times: Sequence[float]) -> str:
    return (
        f"median      {duration(statistics.median(times))} over {len(times):,} calls\n"
        f"fastest     {duration(min(times))}\n"
        f"99% within  {duration(float(np.quantile(times, 0.99)))}"
    )
