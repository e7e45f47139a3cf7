"""Puts off signal handlers, whose exceptions, such as Ctrl-C's, can land between any two lines."""

from __future__ import annotations

import contextlib
import gc
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers signal handlers and garbage collection to the end of the block.

    It guards Numba, LLVM, `threading` or a long import, which an exception could leave half-way. If
    a signal comes again, its handler runs at once. Numba makes so many objects that collecting them
    as it goes costs a tenth of its time.
    """
    numbers = range(1, signal.NSIG) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: found for number in numbers if callable(found := signal.getsignal(number))}
    # Without their frames, which would keep LLVM's objects alive past the block.
    pending: set[int] = set()
    collects, is_over = gc.isenabled(), False

    def defer(number: int, frame: FrameType | None) -> None:
        if is_over or number in pending:
            handlers[number](number, frame)
        else:
            pending.add(number)

    try:
        for number in handlers:
            signal.signal(number, defer)
        if collects:
            gc.disable()
        yield
        if collects:
            # An exception in the finalizer of one of LLVM's objects could leave its lock held.
            gc.collect(0)
    finally:
        is_over = True
        if collects:
            gc.enable()
        with contextlib.ExitStack() as afterwards:
            for number in pending:
                afterwards.callback(handlers[number], number, sys._getframe())
            for number, handler in handlers.items():
                if signal.getsignal(number) is defer:
                    signal.signal(number, handler)
