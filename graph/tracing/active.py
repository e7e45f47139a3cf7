"""Whether a trace is in progress, and how one asks its caller to begin again.

Every call of an executable needs this much of the tracer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...errors import InputError

if TYPE_CHECKING:
    from .recorder import Recorder


class Restart(BaseException):
    """Something was learned that changes how the call's arguments are taken apart."""


class SurpriseError(InputError):
    """A run met what its trace could not know. `facts` would let another trace provide for it."""

    facts: dict[Hashable, Any]


ACTIVE: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


#: Those of all threads. Each call of an executable asks, and an empty list answers fastest.
RECORDERS: list[Recorder | None] = []


@contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    token = ACTIVE.set(recorder)
    RECORDERS.append(recorder)
    try:
        yield
    finally:
        RECORDERS.remove(recorder)
        ACTIVE.reset(token)


def is_tracing() -> bool:
    return ACTIVE.get() is not None
