"""Streams and events."""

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
class Mark:
    """A point of a stream."""

    passed: bool = False
    time: float = 0.0


@dataclass(eq=False)
class Event:
    device: int
    mark: Mark = field(default_factory=lambda: Mark(passed=True))


@dataclass(frozen=True)
class Work:
    """One of: something to do, a mark to pass, or a mark to wait for."""

    kind: str
    run: Callable[[], None] | None = None
    passes: Mark | None = None
    awaits: Mark | None = None
    #: What an update of a graph cannot change: where a copy's ends lie, or a kernel's clusters.
    fixed: object = None


@dataclass(eq=False)
class Stream:
    device: int
    work: deque[Work] = field(default_factory=deque)
    #: Takes its work during a capture.
    captured: list[Work] | None = None
    id: int = field(default_factory=itertools.count(1).__next__)


class Streams:
    """Runs nothing until something waits, and then interleaves all streams in a seeded order."""

    def __init__(self) -> None:
        self.queues: list[Stream] = []
        self.random = random.Random(0)
        #: The device of the work that is running.
        self.device = 0

    def add(self, stream: Stream, work: Work) -> None:
        (stream.work if stream.captured is None else stream.captured).append(work)
        if stream.work and stream not in self.queues:
            self.queues.append(stream)

    def record(self, stream: Stream) -> Mark:
        self.add(stream, Work("record", passes=(mark := Mark())))
        return mark

    def wait(self, stream: Stream, mark: Mark) -> None:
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

    def _ready(self) -> list[Stream]:
        self.queues = [queue for queue in self.queues if queue.work]
        return [q for q in self.queues if q.work[0].awaits is None or q.work[0].awaits.passed]

    def _step(self, queue: Stream) -> None:
        work, self.device = queue.work.popleft(), queue.device
        if work.passes:
            work.passes.passed, work.passes.time = True, time.monotonic()
        if work.run:
            work.run()
