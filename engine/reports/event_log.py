"""The log that replay writes during a profiled call."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...base import abi
from ...base.abi import MOST_THREADS
from ...graph.shapes import Evaluator
from ..assembly.blueprint import Blueprint
from ..native.ffi import now
from ..runtime.frames import Frame
from ..tasks.commands import Segment
from ..tasks.steps import Step

_EVENTS = 4 * MOST_THREADS


class Span(NamedTuple):
    """Work that Python has timed, in nanoseconds of replay's clock."""

    step: Step
    evaluate: Evaluator
    start: int
    end: int


class EventLog:
    """The `Log` of a profiled call, which collects replay's events and times Python's tasks."""

    def __init__(self) -> None:
        #: Arrays of `abi.EVENT`, and spans, in order.
        self.entries: list[np.ndarray | Span] = []
        self._events = np.empty(_EVENTS, abi.EVENT)

    @property
    def room(self) -> tuple[int, int]:
        start = self._events.ctypes.data
        return start, start + self._events.nbytes

    def take(self, end: int) -> None:
        count = (end - self.room[0]) // abi.EVENT.itemsize
        self.entries.append(self._events[:count].copy())

    def make_room(self, count: int) -> None:
        if count > len(self._events):
            self._events = np.empty(count, abi.EVENT)

    def run(self, frame: Frame, section: int, number: int, block: np.ndarray) -> None:
        blueprint: Blueprint = frame.instance.loaded.blueprint
        task = blueprint.sections[section].tasks[number]
        evaluate = blueprint.evaluator(frame.instance, section)
        if isinstance(segment := task.origin, Segment):
            state = frame.devices[segment.device]
            times = state.run_timed(len(segment.commands), task.location, block)
            for command, (start, end) in zip(segment.commands, times, strict=True):
                if evaluate(command.active):
                    self.entries.append(Span(command, evaluate, start, end))
            return
        assert callable(task.routine)
        start = now()
        task.routine(block.tolist())
        self.entries.append(Span(task, evaluate, start, now()))
