"""Says whether a trace is in progress.

Every call of an executable asks, so this imports nothing else of the tracer.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: The recorder of this thread's trace, or None. `recorder.py` reads it with its type.
ACTIVE: ContextVar[object] = ContextVar("recorder", default=None)


#: The active recorders of all threads. Each call of an executable tests this list first, since an
#: empty list answers fastest.
RECORDERS: list[object] = []


@contextmanager
def recording(recorder: object) -> Iterator[None]:
    """Makes `recorder` the active one on this thread. None suspends tracing."""
    token = ACTIVE.set(recorder)
    RECORDERS.append(recorder)
    try:
        yield
    finally:
        RECORDERS.remove(recorder)
        ACTIVE.reset(token)


def is_tracing() -> bool:
    return ACTIVE.get() is not None
