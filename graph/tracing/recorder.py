"""The state of the trace in progress."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ...base.arrays import Keep, dense_copy, is_constant
from ...base.libraries import is_own, is_standard, package_of
from ...errors import InputError, TraceError
from ..ir import Graph, Node, Value
from ..ops.derivatives import Mark, Pullback
from ..ops.user import UserCall
from ..symbolic import Int
from .active import ACTIVE, recording
from .snapshot import Snapshot

_T = TypeVar("_T")


class TraceAgain(BaseException):
    """Restarts the tracing of the branch or loop that took `snapshot`, after `action` has run.

    It is raised when a body finds something that had to be done ahead of it, such as a promotion.
    """

    def __init__(self, snapshot: Snapshot, action: Callable[[], None] = lambda: None) -> None:
        self.snapshot, self.action = snapshot, action


class GraphBreakError(TraceError):
    """The code does something that only Python can do, whatever the values are.

    Unless it `is_quiet`, the user is warned. If it `is_allowed`, even `strict=True` accepts it.
    """

    is_quiet, is_allowed = True, False


class NeedsPythonError(InputError):
    """A run has met a value that its native code does not provide for, though Python may."""


class RaisedError(InputError):
    """A run has reached one of the program's own `raise` statements."""


class NotNativeError(TraceError):
    """The traced form of a function does not take these arguments."""


@dataclass(eq=False)
class TraceScope:
    """The whole function, a side of a branch or a loop's body. Values made in it end with it."""

    snapshot: Snapshot | None = None
    nodes: list[Node] = field(default_factory=list)
    #: The storages of outer scopes that were written here, with their values before and after.
    overwritten: dict[Any, Value] = field(default_factory=dict)
    written: dict[Any, Value] = field(default_factory=dict)


class Recorder:
    """The graph that a trace is building, and what it knows of the arrays and lists in it.

    `conversion.context.PythonRecorder` adds what needs the function's source.
    """

    #: Whether hooks see what the code does, so that a real array can become a traced one.
    is_converted = False

    def __init__(self, keep: Keep, graph: Graph) -> None:
        self.graph, self._keep = graph, keep
        self.scopes = [TraceScope(nodes=graph.nodes)]
        #: By id: the real objects from outside, and each promoted object with its stand-in.
        self.outer: dict[int, object] = {}
        self.promoted: dict[int, tuple[Any, Any]] = {}
        #: The traced lists, and the functions that undo their promotions, for `tentatively`.
        self.lists: list[Any] = []
        self.undoing: list[Callable[[], object]] = []
        #: Where a snapshot starts: the variables of the functions that run, and the write log.
        self.roots: list[object] = []
        #: Whether a loop is in the graph only by choice, so that it could still be unrolled.
        self.is_optional = False
        #: The storages whose contents are no longer known, in order.
        self.losses: list[Any] = []
        #: Counts the changes to how older arrays are held, which a loop must know from its start.
        self.revision = 0
        #: Whether the graph has a check of `speculate`, or a `raise`.
        self.relies_on_python = False
        #: By the user's line: a scalar of several types that was taken to have the widest there.
        self.assumptions: dict[str, str] = {}
        #: Counts the writes to traced arrays.
        self.writes = 0
        self.depth = 0
        #: Whether a derivative will be taken of what is being traced.
        self.is_differentiating = False
        #: A function to run on the graph once the trace has ended.
        self.tidy: Callable[[Graph], None] = lambda graph: None
        #: The option `memory_limit`, which a gradient's tapes must keep to.
        self.memory_limit: int | None = None
        #: The number of the region's statement that is being traced.
        self.statement: int | None = None
        #: Whether the user's code has run to its end, so that no line of it is being traced.
        self.has_ended = False
        self._copies: dict[int, np.ndarray] = {}

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a user's function wrapped so that a call of it is traced."""
        return function

    def unrolled(self, items: Iterable[_T]) -> Iterator[_T]:
        """Iterates over the items of a loop whose every trip adds nodes of its own to the graph."""
        return iter(items)

    def spend(self, effort: int) -> None:
        """Counts work that adds no node, for a trace that may give up."""

    def new_heap(self) -> Value:
        """Returns the handle of new memory that can grow, and lasts until the run ends."""
        raise NotImplementedError

    def is_pure(self, op: UserCall) -> bool:
        """Whether a call of a user's code has no effect but on its arrays."""
        raise NotImplementedError

    def differentiated_as(
        self, sources: Sequence[Value], results: Sequence[Value], rule: str | Pullback | None = None
    ) -> Sequence[Value]:
        """Returns `results`, marked so that `rule` gives their derivative in `sources`.

        See `Mark`.
        """
        if not self.is_differentiating:
            return results
        return self.graph.add_node(Mark(len(sources), rule), *sources, *results).outputs

    def prefer_python(self, condition: Int) -> None:
        """Leaves a library's call to Python if a condition on sizes says that this is faster."""

    def repeated(self, items: Sequence[Any], count: Int) -> Any:
        """Returns `items * count` as a traced list, or None if it cannot be one."""
        return None

    def listed(self, vector: object) -> Any:
        """Returns `vector.tolist()` as a traced list, or None if it cannot be one."""
        return None

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Undoes what the body has done to lists if it raises."""
        steps = len(self.undoing)
        try:
            yield
        except BaseException:
            while len(self.undoing) > steps:
                self.undoing.pop()()
            raise

    def capture(self, array: np.ndarray) -> np.ndarray:
        """Returns the present elements of a real array, as the data of a constant."""
        if is_constant(array) and array.flags.c_contiguous:
            return array
        data, earlier = dense_copy(array), self._copies.get(id(array))
        is_alike = earlier is not None and (earlier.dtype, earlier.shape) == (
            data.dtype,
            data.shape,
        )
        if not (is_alike and self._copies[id(array)].tobytes() == data.tobytes()):
            self._copies[id(array)] = self._keep(data)
        return self._copies[id(array)]

    def snapshot(self, *roots: object) -> Snapshot:
        """Records the objects that the running code can reach, and those that `roots` can."""
        sizes = (each.size for each in self.lists if each.is_visible)
        return Snapshot([*self.roots, *sizes, *roots], self.outer.keys() | self.promoted.keys())

    @property
    def is_in_body(self) -> bool:
        return len(self.scopes) > 1

    def home_of(self, item: object) -> int:
        """Returns the position in `scopes` of the scope in which a Python object was made."""
        inner = enumerate(self.scopes[1:])
        older = (i for i, scope in inner if scope.snapshot and item in scope.snapshot)
        return next(older, len(self.scopes) - 1)

    def is_older(self, item: object) -> bool:
        """Whether a Python object was there before the innermost branch or loop began."""
        return self.home_of(item) < len(self.scopes) - 1

    @contextmanager
    def setting(self, **values: object) -> Iterator[None]:
        """Sets attributes of the recorder for the length of a `with` block."""
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextmanager
    def scope(self, scope: TraceScope) -> Iterator[TraceScope]:
        """Records into `scope`.

        Afterwards outer arrays get their contents back, as it may not run.
        """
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
        """Attributes the nodes and errors of a block to the operation `name` at the user's line.

        A nested call keeps the outer location.
        """
        location = self.graph.location if self.depth else f"{name} at {users_line()}"
        self.depth += 1
        try:
            with self.graph.at(location, operands if self.depth == 1 else ()):
                yield
        except InputError as error:
            # With the scalar's other type Python may not fail, so the error is not the program's.
            assumption = self.assumptions.get(users_line())
            if assumption is None or isinstance(error, NeedsPythonError | RaisedError):
                raise
            raise refusal(f"{assumption}, and {name} needs it to have one type") from error
        finally:
            self.depth -= 1


def active_recorder() -> Recorder | None:
    """Returns the recorder of the trace in progress on this thread, if there is one."""
    return found if isinstance(found := ACTIVE.get(), Recorder) else None


def recorder() -> Recorder:
    if (found := active_recorder()) is None:
        raise escaped()
    return found


def escaped() -> TraceError:
    """Returns the error for a stand-in that is used after its trace, branch or loop has ended."""
    return refusal(
        "a traced array was used outside its trace, branch or loop; return it or pass it instead"
    )


def graph() -> Graph:
    return recorder().graph


def users_line() -> str:
    """Returns "file:line" of the innermost frame that runs the user's code."""
    if (active := active_recorder()) and active.has_ended:
        return "the end of the native code"
    frame = sys._getframe(1)
    while frame.f_back:
        module = frame.f_globals.get("__name__")
        if not (is_own(module) or is_standard(module) or package_of(module) in ("numpy", "numba")):
            break
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def refusal(message: str) -> TraceError:
    """Returns an error, at the user's line, for code that cannot be traced in this form.

    Unlike after a `graph_break`, an enclosing loop may still succeed by unrolling.
    """
    return TraceError(f"{users_line()}: {message}")


def graph_break(message: str, *, is_quiet: bool = True, is_allowed: bool = False) -> TraceError:
    """Returns a `GraphBreakError` at the user's line."""
    error = GraphBreakError(f"{users_line()}: {message}")
    error.is_quiet, error.is_allowed = is_quiet, is_allowed
    return error


def require_native(condition: object, what: str) -> None:
    """Raises `NotNativeError` unless `condition` holds. `what` ends "has no native form ..."."""
    if not condition:
        raise NotNativeError(f"{graph().location}: it has no native form {what}")
