"""The log that replay writes during a profiled call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ... import abi
from ...abi import MOST_THREADS, DriverFunction
from ...graph.shapes import Evaluator
from ..cuda.segments import GpuState
from ..native import routines
from ..native.ffi import native, now
from ..tasks.steps import Segment, Step, Task
from .instances import SectionState

_TIMED_SEGMENT = routines.built_in("cuda.submission", "timed_segment")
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
        gpus: Mapping[str, GpuState],
    ) -> None:
        """Runs and times a task that replay has handed back."""
        if isinstance(task.origin, Segment):
            self._run_segment(task, task.origin, block, evaluator(state), gpus[task.origin.device])
            return
        assert callable(task.routine)
        start = now()
        task.routine(block.tolist())
        self.entries.append(Span(task, evaluator(state), start, now()))

    def _run_segment(
        self, task: Task, segment: Segment, block: np.ndarray, evaluate: Evaluator, state: GpuState
    ) -> None:
        """Events in a CUDA graph cannot be timed, so the commands go to the streams themselves."""
        gpu, streams = state.gpu, state.record[0]
        issue = native(_TIMED_SEGMENT, 2)
        events = [gpu.new_event(timed=True) for _ in range(2 * len(segment.commands))]
        handles = np.array([event.value for event in events], np.int64)
        gpu.call(DriverFunction.cuStreamSynchronize, int(streams["stream"]))
        with gpu.current():
            origin, status = now(), issue(block.ctypes.data, handles.ctypes.data)
        for name in "capture", "upload", "download":
            gpu.call(DriverFunction.cuStreamSynchronize, int(streams[name]))
        if status:
            raise gpu.driver.error(task.location, status)
        times = [origin + gpu.nanoseconds_between(events[0], event) for event in events]
        for command, start, end in zip(segment.commands, times[::2], times[1::2], strict=True):
            if evaluate(command.active):
                self.entries.append(Span(command, evaluate, start, end))
