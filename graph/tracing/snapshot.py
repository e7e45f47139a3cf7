"""The variables, containers and arrays of a trace, as they are when a branch or a loop begins.

Its body is traced once and runs any number of times, so whatever the body changes must be found.
The user's own objects are never among them, since a trace has only stand-ins for those.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...base.arrays import owner_of
from ...base.members import MISSING, Holder, Member, contents, restore
from ..symbolic import Int

_ATOMS = {int, float, bool, complex, str, bytes, type(None)}


class Snapshot:
    """The state of all that `roots` reach, except through the objects whose ids are `skipped`."""

    def __init__(self, roots: Iterable[Any], skipped: Container[int]) -> None:
        #: How many references to each object there are, by identity.
        self.references: Counter[int] = Counter()
        self.objects: dict[int, Any] = {}
        self._members: dict[int, dict[Any, Any]] = {}
        self._elements: dict[int, np.ndarray] = {}
        self._skipped = skipped
        #: Whether Python could as well decide the branch, or unroll the loop.
        self.is_avoidable = False
        #: How often the body runs in the call being traced, as far as that is known.
        self.trips: Int | None = 1
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        """Records more objects, as though they had been there from the start."""
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) in _ATOMS or id(item) in self._skipped:
                continue
            self.references[id(item)] += 1
            if id(item) not in self.objects:
                self.objects[id(item)] = item
                pending += self._record(item)

    def __contains__(self, item: object) -> bool:
        return id(item) in self.objects

    def before(self, member: Member) -> Any:
        """Returns the value that a member had when the snapshot was taken."""
        return self._members[id(member.holder)].get(member.key, MISSING)

    def changes(self) -> dict[Member, Any] | None:
        """Returns the new value of each changed member, or None if a container's size changed."""
        changed: dict[Member, Any] = {}
        for holder, before, now in self._differing():
            if isinstance(holder, set) or list(now) != list(before):
                return None
            changed |= {Member(holder, k): v for k, v in now.items() if v is not before[k]}
        return changed

    def restore_members(self) -> None:
        for holder, before, _ in self._differing():
            restore(holder, before)

    def restore_arrays(self) -> list[np.ndarray]:
        """Gives the real arrays their elements back, and returns those that had changed."""
        changed = []
        for key, before in self._elements.items():
            if (array := self.objects[key]).tobytes() != before.tobytes():
                array[...] = before
                changed.append(array)
        return changed

    def _record(self, item: Any) -> Iterable[Any]:
        """Records the state of one object, and returns the objects that it refers to."""
        if issubclass(type(item), np.ndarray):
            if (owner := owner_of(item)) is not item:
                return [owner]
            if item.flags.writeable:
                self._elements[id(item)] = item.copy()
            return ()
        if (members := contents(item)) is not None:
            self._members[id(item)] = members
            return members.values()
        if type(item) is FunctionType:
            return *(item.__closure__ or ()), item.__defaults__
        if type(item) is functools.partial:
            return item.func, item.args, item.keywords
        if type(item) in (MethodType, BuiltinMethodType):
            return [item.__self__]
        if issubclass(type(item), Holder):
            return item.held()
        return item if issubclass(type(item), tuple) else ()

    def _differing(self) -> Iterator[tuple[Any, dict[Any, Any], dict[Any, Any]]]:
        for key, before in self._members.items():
            holder = self.objects[key]
            now = contents(holder) or {}
            if list(now) != list(before) or any(now[k] is not v for k, v in before.items()):
                yield holder, before, now
