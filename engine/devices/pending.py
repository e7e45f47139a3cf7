"""Work that a call has left running on an accelerator, and all that must outlive it."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...errors import ThunklineError
from .interface import Accelerator, Handle

# Beyond this a call waits for the oldest, so that a loop cannot hold memory without bound.
MOST_PENDING = 16


class _Work(NamedTuple):
    device: Accelerator
    event: Handle
    held: object
    on_done: Callable[[], None]
    process: int


class PendingWork:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._queue: deque[_Work] = deque()
        self._spare_events: defaultdict[Accelerator, list[Handle]] = defaultdict(list)
        self._lock = threading.RLock()
        weakref.finalize(self, _wait_for, self._queue)

    def order(
        self, device: Accelerator, earlier: Iterable[int | None], later: Iterable[int | None]
    ) -> None:
        """Makes the streams `later` wait for what is now on the streams `earlier`."""
        for first in set(earlier):
            for second in set(later):
                if first and second and first != second:
                    with self._lock:
                        event = self._event(device)
                        device.record(event.value, first)
                        device.wait(second, event.value)
                        self._spare_events[device].append(event)

    def add(
        self, device: Accelerator, stream: int, held: object, on_done: Callable[[], None]
    ) -> int:
        """Holds `held` until the work now on `stream` is done. Returns the event that marks it."""
        with self._lock:
            event = self._event(device)
            device.record(event.value, stream)
            self._queue.append(_Work(device, event, held, on_done, os.getpid()))
            return event.value

    def retire(self, *, leaving: int = MOST_PENDING) -> None:
        """Lets go of the work that is done, and waits until at most `leaving` calls are not.

        Raises what that work reports.
        """
        with self._lock:
            while self._queue:
                work, must_wait = self._queue[0], len(self._queue) > leaving
                try:
                    if not work.device.has_passed(work.event.value, block=must_wait):
                        return
                except ThunklineError:
                    self._queue.popleft()
                    raise
                self._queue.popleft()
                self._spare_events[work.device].append(work.event)
                work.on_done()

    def _event(self, device: Accelerator) -> Handle:
        spare = self._spare_events[device]
        return spare.pop() if spare else device.new_event()


def _wait_for(queue: Iterable[_Work]) -> None:
    for work in queue:
        if work.process == os.getpid():  # A forked child leaves its parent's work alone.
            with contextlib.suppress(ThunklineError):
                work.device.has_passed(work.event.value, block=True)
