"""The threads behind the worker pool: started when a task first wants them, and joined at exit."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading

from ...abi import LANE, MOST_THREADS, POOL
from ..native import routines
from ..native.allocation import allocate
from ..native.ffi import native, python_api

WORK = routines.built_in("runtime.thread_pool", "work")
STOP = routines.built_in("runtime.thread_pool", "stop")

_new_lock = python_api("PyThread_allocate_lock", ctypes.c_void_p)
_take_lock = python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


class Pool:
    def __init__(self) -> None:
        self._memory = allocate(POOL.itemsize + MOST_THREADS * LANE.itemsize)
        self.address = self._memory.ctypes.data
        self._head = self._memory[: POOL.itemsize].view(POOL)[0]
        self._lanes = self._memory[POOL.itemsize :].view(LANE)
        self._forget()
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def grow(self, threads: int) -> int:
        """Starts workers until `threads` can share a task. Returns how many can."""
        work = native(WORK, 2)
        self._wake_to_stop = native(STOP, 1)
        with self._lock:
            for lane in range(len(self._threads) + 1, threads):
                self._lanes[lane]["alarm"] = alarm = _new_lock()
                _take_lock(alarm, 1)
                thread = threading.Thread(
                    None, work, f"thunkline-{lane}", (self.address, lane), daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:  # Python is exiting, or the system allows no more threads.
                    return lane
                self._threads.append(thread)
                self._head["workers"] = lane
        return threads

    def _forget(self) -> None:
        """A child of a fork has none of its parent's threads, nor the job they were on."""
        self._memory.fill(0)
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def _stop(self) -> None:
        if self._threads:
            self._wake_to_stop(self.address)
        for thread in self._threads:
            thread.join()
