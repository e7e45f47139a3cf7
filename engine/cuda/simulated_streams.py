"""The simulated driver's streams, events and captured graphs."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field


class DriverFailure(Exception):  # noqa: N818
    def __init__(self, status: int, problem: str = "") -> None:
        super().__init__(problem)
        self.status = status


@dataclass(eq=False)
class Mark:
    """A point of a stream. One recorded during a capture exists only in that graph."""

    passed: bool = False
    capture: Capture | None = None
    time: float = 0.0


@dataclass(frozen=True)
class Work:
    """One of: something to do, a mark to pass, or a mark to wait for."""

    kind: str
    run: Callable[[], None] | None = None
    passes: Mark | None = None
    awaits: Mark | None = None


@dataclass(eq=False)
class Queue:
    device: int
    work: deque[Work] = field(default_factory=deque)
    capture: Capture | None = None

    def add(self, work: Work) -> None:
        (self.capture.branches[self] if self.capture else self.work).append(work)


@dataclass(eq=False)
class Capture:
    """A graph, as the work of each stream that took part. The first is the one that began it."""

    branches: dict[Queue, list[Work]]

    @property
    def topology(self) -> list[list[str]]:
        return [[work.kind for work in branch] for branch in self.branches.values()]

    def is_joined(self) -> bool:
        """Whether the first branch waits, through any others, for all the work of each."""
        origin, *_ = self.branches
        marks = {
            w.passes: (q, i)
            for q, branch in self.branches.items()
            for i, w in enumerate(branch)
            if w.passes
        }
        reached, stack = dict.fromkeys(self.branches, 0), [(origin, len(self.branches[origin]))]
        while stack:
            queue, end = stack.pop()
            stack += [
                marks[w.awaits] for w in self.branches[queue][reached[queue] : end] if w.awaits
            ]
            reached[queue] = max(reached[queue], end)
        return not any(w.run for q, branch in self.branches.items() for w in branch[reached[q] :])


class Streams:
    """Runs nothing until something waits, and then interleaves all streams in a seeded order."""

    def __init__(self) -> None:
        self.queues: list[Queue] = []
        self.random = random.Random(0)
        #: The device of the work that is running.
        self.device = 0

    def add(self, queue: Queue, work: Work) -> None:
        queue.add(work)
        if queue.work and queue not in self.queues:
            self.queues.append(queue)

    def launch(self, graph: Capture, origin: Queue) -> None:
        marks = {w.passes: Mark() for branch in graph.branches.values() for w in branch if w.passes}
        for number, branch in enumerate(graph.branches.values()):
            queue = Queue(origin.device) if number else origin
            for w in branch:
                self.add(
                    queue,
                    Work(w.kind, w.run, w.passes and marks[w.passes], w.awaits and marks[w.awaits]),
                )

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not (ready := self._ready()):
                raise DriverFailure(702, "the host waits for work that can never run")
            self._step(self.random.choice(ready))

    def run_all_that_can(self) -> None:
        self.run_until(lambda: not self._ready())

    def _ready(self) -> list[Queue]:
        self.queues = [queue for queue in self.queues if queue.work]
        return [q for q in self.queues if q.work[0].awaits is None or q.work[0].awaits.passed]

    def _step(self, queue: Queue) -> None:
        work, self.device = queue.work.popleft(), queue.device
        if work.passes:
            work.passes.passed, work.passes.time = True, time.monotonic()
        if work.run:
            work.run()
