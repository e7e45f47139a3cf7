"""Locks across a fork, whose child has only the thread that forked.

A fork waits for work that a child could neither finish nor undo: compiling, and the package's lazy
imports. It waits for no call. Every other lock comes from `new_lock`, and is free in the child.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from types import FrameType
from typing import Any

from ...base import system
from ...base.libraries import package_of

# An import may itself be waiting for the thread that forks.
_MOST_WAIT_SECONDS = 30
# Until Python 3.12, all objects of a class share one lock for a cached property.
_CACHING = functools.cached_property.__get__.__code__

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()
#: The locks of other libraries that native calls hold, each with its thread.
BORROWED_LOCKS: dict[Any, int] = {}


def new_lock() -> threading.RLock:
    """Returns a reentrant lock that no lost thread holds in the child of a fork.

    Such a thread stops anywhere, as at an interrupt. So what the lock guards must be whole, or
    marked as damaged, after each step.
    """
    _locks.add(lock := threading.RLock())
    return lock


def is_held(lock: Any) -> bool:
    """Whether this thread holds a reentrant lock."""
    return lock._is_owned()


#: Held while a variant is built, and across a fork.
COMPILE_LOCK = new_lock()


def _compiler_locks() -> list[Any]:
    """Returns the locks of Numba and llvmlite, which the program may also use by itself."""
    numba = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    llvm = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    return [owner._lock for owner in (numba, llvm and llvm._lock) if owner]


def _is_initializing(frame: FrameType | None) -> bool:
    """Whether a stack is inside an import or a cached property that the package has started."""
    has_lock = False
    while frame:
        if has_lock and package_of(frame.f_globals.get("__name__")) == package_of(__name__):
            return True
        code, frame = frame.f_code, frame.f_back
        has_lock = has_lock or code is _CACHING or code.co_filename.startswith("<frozen importlib")
    return False


def _take_locks() -> None:
    deadline, own = time.monotonic() + _MOST_WAIT_SECONDS, threading.get_ident()
    while True:
        _take([COMPILE_LOCK])
        _take(_compiler_locks())
        others = (frame for thread, frame in sys._current_frames().items() if thread != own)
        if not any(map(_is_initializing, others)) or time.monotonic() > deadline:
            return
        _release_locks()
        time.sleep(0.001)


def _take(locks: list[Any]) -> None:
    for lock in locks:
        if not is_held(lock):
            vars(_forking).setdefault("taken", []).append(lock)
            lock.acquire()


def _release_locks() -> None:
    for lock in getattr(_forking, "taken", ()):
        if is_held(lock):
            lock.release()
    _forking.taken = []


def _free_locks() -> None:
    _release_locks()
    for lock in _locks:
        if not is_held(lock):
            lock._at_fork_reinit()
    for lock, thread in list(BORROWED_LOCKS.items()):
        if thread != threading.get_ident():
            lock._at_fork_reinit()
            del BORROWED_LOCKS[lock]


# Python drops an exception in a hook, such as Ctrl-C's, and goes on. The second run then finishes.
for _ in range(2):
    system.at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_free_locks)
