"""The threads behind the worker pool: started when a task first wants them, and joined at exit."""

from __future__ import annotations

import atexit
import ctypes
import threading

from ...base import system
from ...base.abi import MOST_THREADS, POOL, THREAD
from ..native import forks, routines
from ..native.allocation import allocate
from ..native.ffi import native, python_api
from ..native.interrupts import uninterrupted

WORK = routines.built_in("runtime.thread_pool", "work")
STOP = routines.built_in("runtime.thread_pool", "stop")

_new_lock = python_api("PyThread_allocate_lock", ctypes.c_void_p)
_take_lock = python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


class ThreadPool:
    def __init__(self) -> None:
        self._memory = allocate(POOL.itemsize + MOST_THREADS * THREAD.itemsize)
        self.address = self._memory.ctypes.data
        self._head = self._memory[: POOL.itemsize].view(POOL)[0]
        self._rows = self._memory[POOL.itemsize :].view(THREAD)
        self._lock = forks.new_lock()
        self._forget()
        atexit.register(self._stop)
        system.at_fork(after_in_child=self._forget)

    def grow(self, threads: int) -> int:
        """Starts workers until `threads` can share a task. Returns how many can."""
        work = native(WORK, 2)
        self._wake_to_stop = native(STOP, 1)
        # A worker that has started but is not counted would get a twin.
        with self._lock, uninterrupted():
            for number in range(len(self._threads) + 1, threads):
                self._rows[number]["semaphore"] = semaphore = _new_lock()
                _take_lock(semaphore, 1)
                thread = threading.Thread(
                    None, work, f"thunkline-{number}", (self.address, number), daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:  # Python is exiting, or the system allows no more threads.
                    return number
                self._threads.append(thread)
                self._head["workers"] = number
        return threads

    def _forget(self) -> None:
        """Empties the pool. A forked child has neither its parent's threads nor their job."""
        self._memory.fill(0)
        self._threads: list[threading.Thread] = []

    def _stop(self) -> None:
        if self._threads:
            self._wake_to_stop(self.address)
        for thread in self._threads:
            thread.join()
