"""The state of the trace in progress."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import TraceError
from ..ir import Graph, Value
from ..weights import file_backed

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = (f"{_PACKAGE}.graph.", f"{_PACKAGE}.engine.", "numpy.", "contextlib.")


class Captures:
    """The copies of captured arrays. Later traces of one function get those of its first."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}
        # Each trace may make arrays of its own, whose copies only its plan needs.
        self._next_sweep = 0

    def copy(self, array: np.ndarray, seen: Counter[Hashable]) -> np.ndarray:
        """`seen` counts a trace's uses of each array: the function may change it between them."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        view = array.ctypes.data, array.shape, array.strides, array.dtype
        seen[view] += 1
        key = view, seen[view]
        if key not in self._copies or self._copies[key][0]() is not owner:
            if len(self._copies) >= self._next_sweep:
                self._copies = {
                    k: pair for k, pair in self._copies.items() if pair[0]() is not None
                }
                self._next_sweep = 2 * len(self._copies) + 16
            data = np.array(array, array.dtype.newbyteorder("="), order="C", subok=False)
            earlier = self._copies.get((view, seen[view] - 1))
            data = earlier[1] if earlier and _same_bytes(earlier[1], data) else file_backed(data)
            self._copies[key] = weakref.ref(owner), data
        return self._copies[key][1]


def _same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8))


@dataclass(eq=False)
class Scope:
    """The whole function, a branch or a loop's body. What is made in one ends with it."""

    #: The storages of outer scopes that it has written, with what they held before.
    overwritten: dict[Any, Value] = field(default_factory=dict)


class Recorder:
    def __init__(self, captures: Captures, graph: Graph) -> None:
        self.graph = graph
        self.scopes = [Scope()]
        self._captures = captures
        self._seen: Counter[Hashable] = Counter()
        self._depth = 0

    def capture(self, array: np.ndarray) -> np.ndarray:
        return self._captures.copy(array, self._seen)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        """Outer arrays get their contents back afterwards, since the code may not have run."""
        self.scopes.append(scope := Scope())
        depth, self._depth = self._depth, 0
        try:
            yield scope
        finally:
            self._depth = depth
            for storage, value in self.scopes.pop().overwritten.items():
                storage.value = value

    @contextmanager
    def within_node(self) -> Iterator[None]:
        """Records code that stands for a node of a model, to which its errors are attributed."""
        self._depth += 1
        try:
            with self.active():
                yield
        finally:
            self._depth -= 1

    @contextmanager
    def call(self, name: str, operands: Sequence[Value]) -> Iterator[None]:
        """Attributes what follows to the user's line. Nested calls keep the outer location."""
        location = self.graph.location if self._depth else f"{name} at {users_line()}"
        self._depth += 1
        try:
            with self.graph.at(location, operands if self._depth == 1 else ()):
                yield
        finally:
            self._depth -= 1


_active: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def is_tracing() -> bool:
    return _active.get() is not None


def recorder() -> Recorder:
    if (found := _active.get()) is None:
        raise escaped()
    return found


def escaped() -> TraceError:
    return refusal(
        "a traced array was used outside its trace, branch or loop; return it or pass it instead"
    )


def graph() -> Graph:
    return recorder().graph


def users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def refusal(message: str) -> TraceError:
    return TraceError(f"{users_line()}: {message}")
