"""Simulated streams and events."""

from __future__ import annotations

import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ...jit_kernels.layouts.nvidia import CUDA_ERROR_LAUNCH_TIMEOUT
from .objects import DriverFailure


@dataclass(eq=False)
class StreamPoint:
    """A point in a stream's work, which events and other streams can wait for."""

    passed: bool = False
    time: float = 0.0


@dataclass(eq=False)
class Event:
    device: int
    mark: StreamPoint = field(default_factory=lambda: StreamPoint(passed=True))


@dataclass(frozen=True)
class Work:
    """An item of a stream: a function to run, a point to pass, or a point to wait for."""

    kind: str
    run: Callable[[], None] | None = None
    passes: StreamPoint | None = None
    awaits: StreamPoint | None = None
    #: What an update of a graph cannot change: where a copy's ends lie, or a kernel's clusters.
    fixed: object = None


@dataclass(eq=False)
class SimulatedStream:
    device: int
    work: deque[Work] = field(default_factory=deque)
    #: Collects the work in place of `work` while the stream is being captured.
    captured: list[Work] | None = None
    id: int = field(default_factory=itertools.count(1).__next__)


class Streams:
    """The scheduler of all streams, which interleaves their work in a seeded random order.

    Nothing runs until something waits.
    """

    def __init__(self) -> None:
        self.queues: list[SimulatedStream] = []
        self.random = random.Random(0)
        #: The device of the work that is running.
        self.device = 0

    def add(self, stream: SimulatedStream, work: Work) -> None:
        (stream.work if stream.captured is None else stream.captured).append(work)
        if stream.work and stream not in self.queues:
            self.queues.append(stream)

    def record(self, stream: SimulatedStream) -> StreamPoint:
        self.add(stream, Work("record", passes=(mark := StreamPoint())))
        return mark

    def wait(self, stream: SimulatedStream, mark: StreamPoint) -> None:
        self.add(stream, Work("wait", awaits=mark))

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not (ready := self._ready()):
                raise DriverFailure(
                    CUDA_ERROR_LAUNCH_TIMEOUT, "the host waits for work that can never run"
                )
            self._step(self.random.choice(ready))

    def run_all_that_can(self) -> None:
        self.run_until(lambda: not self._ready())

    def _ready(self) -> list[SimulatedStream]:
        self.queues = [queue for queue in self.queues if queue.work]
        return [q for q in self.queues if q.work[0].awaits is None or q.work[0].awaits.passed]

    def _step(self, queue: SimulatedStream) -> None:
        work, self.device = queue.work.popleft(), queue.device
        if work.passes:
            work.passes.passed, work.passes.time = True, time.monotonic()
        if work.run:
            work.run()
