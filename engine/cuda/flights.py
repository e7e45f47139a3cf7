"""Work that a call has left running on a GPU, and all that must outlive it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ...abi import DriverFunction
from ...errors import ThunklineError
from .driver import NOT_READY, Gpu, Handle

# Beyond this a call waits for the oldest, so that a loop cannot hold memory without bound.
MOST_FLIGHTS = 16


@dataclass(frozen=True)
class _Flight:
    gpu: Gpu
    event: Handle
    held: Any
    landed: Callable[[], None] | None


class Flights:
    def __init__(self) -> None:
        self._flights: deque[_Flight] = deque()
        self._spare: defaultdict[Gpu, list[Handle]] = defaultdict(list)
        self._lock = threading.RLock()
        weakref.finalize(self, _wait_for, self._flights)

    def order(self, gpu: Gpu, earlier: Iterable[int | None], later: Iterable[int | None]) -> None:
        """Makes the streams `later` wait for what is now on the streams `earlier`."""
        for first in set(earlier):
            for second in set(later):
                if first and second and first != second:
                    with self._lock, gpu.current():
                        event = self._event(gpu)
                        gpu.driver.call(DriverFunction.cuEventRecord, event.value, first)
                        gpu.driver.call(DriverFunction.cuStreamWaitEvent, second, event.value, 0)
                        self._spare[gpu].append(event)

    def add(
        self, gpu: Gpu, stream: int, held: Any, landed: Callable[[], None] | None = None
    ) -> int:
        """Holds `held` until the work now on `stream` is done. Returns the event that marks it."""
        with self._lock:
            event = self._event(gpu)
            gpu.call(DriverFunction.cuEventRecord, event.value, stream)
            self._flights.append(_Flight(gpu, event, held, landed))
            return event.value

    def land(self, *, leaving: int = MOST_FLIGHTS) -> None:
        """Lets go of the work that is done, waiting if more is left. Raises what it reports."""
        with self._lock:
            while self._flights:
                flight = self._flights[0]
                must = len(self._flights) > leaving
                function = (
                    DriverFunction.cuEventSynchronize if must else DriverFunction.cuEventQuery
                )
                status = flight.gpu.driver.attempt(function, flight.event.value)
                if status == NOT_READY:
                    return
                self._flights.popleft()
                if status:
                    raise flight.gpu.driver.error(f"waiting for {flight.gpu.name}", status)
                self._spare[flight.gpu].append(flight.event)
                if flight.landed:
                    flight.landed()

    def _event(self, gpu: Gpu) -> Handle:
        return self._spare[gpu].pop() if self._spare[gpu] else gpu.new_event()


def _wait_for(flights: Iterable[_Flight]) -> None:
    for flight in flights:
        with contextlib.suppress(ThunklineError):
            flight.gpu.release(DriverFunction.cuEventSynchronize, flight.event.value)
