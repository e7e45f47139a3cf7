"""One object for each of the recent families of calls, which compiled code compares by identity."""

from __future__ import annotations

import contextlib
from typing import Generic, TypeVar

_T = TypeVar("_T")
# Well above the variants that are kept. A family that is forgotten only compiles again.
_MOST = 1024


class Interned(Generic[_T]):
    def __init__(self) -> None:
        self._known: dict[_T, _T] = {}

    def intern(self, item: _T) -> _T:
        found = self._known.setdefault(item, item)
        if len(self._known) > _MOST:
            with contextlib.suppress(KeyError, RuntimeError):  # Another thread is doing the same.
                del self._known[next(iter(self._known))]
        return found
