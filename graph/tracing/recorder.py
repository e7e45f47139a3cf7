"""The state of the trace in progress."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from ...errors import TraceError
from ...libraries import is_own, is_standard, package_of
from ..ir import Graph, Node, Value
from .active import ACTIVE, recording
from .captures import Captures
from .snapshot import Snapshot


class TraceAgain(BaseException):
    """Something was learned that the branch or loop which took `snapshot` should have known."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot


class UncertainError(TraceError):
    """Which arrays share memory is not known. It may be, once the loops are unrolled."""


class NotNativeError(TraceError):
    """The traced form of a function does not take these arguments."""


@dataclass(eq=False)
class Scope:
    """The whole function, a branch or a loop's body. What is made in one ends with it."""

    snapshot: Snapshot | None = None
    nodes: list[Node] = field(default_factory=list)
    #: The storages of outer scopes that it has written, with what they held before and after.
    overwritten: dict[Any, Value] = field(default_factory=dict)
    written: dict[Any, Value] = field(default_factory=dict)


class Recorder:
    """`conversion` extends it with what needs the function's source."""

    def __init__(self, captures: Captures, graph: Graph, strict: bool = False) -> None:
        self.graph, self.strict = graph, strict
        self.scopes = [Scope(nodes=graph.nodes)]
        #: By identity: the objects that outlive the call, and the stand-ins for real ones.
        self.outer: dict[int, Any] = {}
        self.promoted: dict[int, tuple[Any, Any]] = {}
        #: Where a snapshot starts: the arguments, and the variables of the functions that run.
        self.roots: list[Any] = []
        #: Whether the code that runs is converted, and so lets a real array become a traced one.
        self.is_converted = False
        #: Whether a loop is in the graph only by choice, so that Python could still run it.
        self.is_optional = False
        #: Whether the innermost branch or loop is one of `control.py`, whose bodies promise to have
        #: no effects in Python.
        self.is_declared = False
        #: The storages whose contents are no longer known, in order.
        self.losses: list[Any] = []
        #: Whether the code makes the message of an error that only a run may raise.
        self.is_quoting = False
        #: Counts the changes to how older arrays are held, which a loop must know from its start.
        self.revision = 0
        #: Counts the operations on integers that may be Python's or may be narrower.
        self.doubts = 0
        #: The message for each line that calls a Python task which it did not ask for.
        self.fallbacks: dict[tuple[str, int], str] = {}
        self.depth = 0
        self._captures = captures
        self._seen: Counter[Hashable] = Counter()

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's function, as the trace should call it."""
        return function

    def fact(self, key: Hashable) -> Any:
        """What a `SurpriseError` of an earlier run has taught, or None."""
        return None

    def capture(self, array: np.ndarray) -> np.ndarray:
        return self._captures.copy(array, self._seen)

    def snapshot(self, *roots: Any) -> Snapshot:
        return Snapshot([*self.roots, *roots], self.outer.keys() | self.promoted.keys())

    @property
    def is_in_region(self) -> bool:
        return len(self.scopes) > 1

    def home_of(self, item: Any) -> int:
        """The position of the scope in which a Python object was made."""
        inner = enumerate(self.scopes[1:])
        older = (i for i, scope in inner if scope.snapshot and item in scope.snapshot)
        return next(older, len(self.scopes) - 1)

    def is_older(self, item: Any) -> bool:
        """Whether a Python object was there before the innermost branch or loop began."""
        is_outer = id(item) in self.outer
        return self.is_in_region and (is_outer or self.home_of(item) < len(self.scopes) - 1)

    @contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextmanager
    def scope(self, scope: Scope) -> Iterator[Scope]:
        """Outer arrays get their contents back afterwards, since the code may not have run."""
        scope.nodes = self.graph.nodes
        for storage, value in scope.written.items():
            storage.value = value
        self.scopes.append(scope)
        try:
            with self.setting(depth=0):
                yield scope
        finally:
            self.scopes.pop()
            for storage, value in scope.overwritten.items():
                scope.written[storage], storage.value = storage.value, value

    @contextmanager
    def within_node(self) -> Iterator[None]:
        """Records code that stands for a node of a model, to which its errors are attributed."""
        with self.setting(depth=self.depth + 1), recording(self):
            yield

    @contextmanager
    def call(self, name: str, operands: Sequence[Value] = ()) -> Iterator[None]:
        """Attributes what follows to the user's line. Nested calls keep the outer location."""
        location = self.graph.location if self.depth else f"{name} at {users_line()}"
        self.depth += 1
        try:
            with self.graph.at(location, operands if self.depth == 1 else ()):
                yield
        finally:
            self.depth -= 1


def recorder() -> Recorder:
    if (found := ACTIVE.get()) is None:
        raise escaped()
    return found


def escaped() -> TraceError:
    return refusal(
        "a traced array was used outside its trace, branch or loop; return it or pass it instead"
    )


def graph() -> Graph:
    return recorder().graph


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back:
        module = frame.f_globals.get("__name__")
        if not (is_own(module) or is_standard(module) or package_of(module) in ("numpy", "numba")):
            break
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = users_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def refusal(message: str) -> TraceError:
    return TraceError(f"{users_line()}: {message}")


def require_native(condition: object, what: str) -> None:
    if not condition:
        raise NotNativeError(f"{graph().location}: it has no native form {what}")
