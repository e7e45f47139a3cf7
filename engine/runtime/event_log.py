"""The log that replay writes during a profiled call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ... import abi
from ...abi import MOST_THREADS
from ...graph.shapes import Evaluator
from ..devices.interface import DeviceState
from ..native.ffi import now
from ..tasks.steps import Segment, Step, Task
from .instances import SectionState

_EVENTS = 4 * MOST_THREADS


class Span(NamedTuple):
    """Work that Python has timed, in nanoseconds of replay's clock."""

    step: Step
    evaluate: Evaluator
    start: int
    end: int


class Log:
    def __init__(self) -> None:
        #: Arrays of `abi.EVENT`, and spans, in order.
        self.entries: list[np.ndarray | Span] = []
        self._events = np.empty(_EVENTS, abi.EVENT)

    @property
    def room(self) -> tuple[int, int]:
        start = self._events.ctypes.data
        return start, start + self._events.nbytes

    def take(self, end: int) -> None:
        """Empties the room, which is filled up to the address `end`."""
        count = (end - self.room[0]) // abi.EVENT.itemsize
        self.entries.append(self._events[:count].copy())

    def make_room(self, count: int) -> None:
        if count > len(self._events):
            self._events = np.empty(count, abi.EVENT)

    def run(
        self,
        task: Task,
        block: np.ndarray,
        evaluator: Callable[[SectionState], Evaluator],
        state: SectionState,
        devices: Mapping[str, DeviceState],
    ) -> None:
        """Runs and times a task that replay has handed back."""
        if isinstance(segment := task.origin, Segment):
            evaluate, times = evaluator(state), devices[segment.device].run_timed(task, block)
            for command, (start, end) in zip(segment.commands, times, strict=True):
                if evaluate(command.active):
                    self.entries.append(Span(command, evaluate, start, end))
            return
        assert callable(task.routine)
        start = now()
        task.routine(block.tolist())
        self.entries.append(Span(task, evaluator(state), start, now()))
