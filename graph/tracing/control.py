"""`cond`, `while_loop` and `repeat` during a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ..builders import build, control
from ..builders.control import TRUE
from ..ir import Value, constant
from .recorder import graph, recorder, refusal, users_line
from .tensor import Storage, Tensor, as_tensor
from .tree import Tree, flatten, paths, unflatten
from .ufuncs import converted, result_dtype

_Function = Callable[..., Any]


def cond(pred: Any, if_true: _Function, if_false: _Function, *operands: Any) -> Any:
    """`if_true(*operands) if pred else if_false(*operands)`, inside the native call.

    The results of both have the same structure, dtypes and ranks. Their sizes may differ.
    """
    _require_functions("cond", if_true, if_false)
    condition = _condition("cond", pred)
    if (known := control.settled(graph(), condition)) is not None:
        return (if_true if known else if_false)(*operands)
    first, second = (_Branch(function, operands) for function in (if_true, if_false))
    if first.structure != second.structure:
        raise refusal(f"cond: one branch returns {first}, but the other {second}")

    pairs = list(zip(first.leaves, second.leaves, strict=True))
    chosen = [position for position, (a, b) in enumerate(pairs) if a is not b]
    written = list(first.written | second.written)
    for branch in first, second:
        branch.finish({i: _common_dtype(*pairs[i]) for i in chosen}, written)
    with recorder().call("cond", []):
        values = iter(control.branch(graph(), condition, first.body, second.body))
    leaves = first.leaves
    for position in chosen:
        leaves[position] = _tensor(next(values), *pairs[position])
    for storage in written:
        storage.replace(next(values))
    return unflatten(first.structure, iter(leaves))


def while_loop(cond: _Function, body: _Function, *state: Any) -> Any:
    """`while cond(*state): state = body(*state)`, inside the native call. Returns the state.

    A single state is passed and returned bare. Dtypes and ranks stay; sizes may change.
    """
    _require_functions("while_loop", cond, body)
    start = _condition("while_loop", cond(*state))
    return _Loop("while_loop", cond, body, state).add(None, start)


def repeat(count: Any, body: _Function, *state: Any) -> Any:
    """`for _ in range(count): state = body(*state)`, inside the native call. Returns the state.

    `count` may come at run time. The rest is as for `while_loop`.
    """
    _require_functions("repeat", body)
    trips = as_tensor(count).value
    with recorder().call("repeat", [trips]):
        graph().require(int(trips.rank == 0 and trips.dtype.kind in "biu"), "expected an integer")
        trips = build.cast(graph(), trips, np.int64) if trips.dtype.kind == "b" else trips
        trips = build.as_indices(graph(), trips)
    return _Loop("repeat", None, body, state).add(trips, TRUE)


def _require_functions(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise InputError(f"{name}: expected a function, got {type(function).__name__}")


def _condition(name: str, item: Any) -> Value:
    value = as_tensor(item).value
    with recorder().call(name, [value]):
        return control.as_condition(graph(), value)


def _tensor(value: Value, *models: Tensor) -> Tensor:
    """An array, a scalar or a number, as the least plain of `models` is."""
    is_number, is_scalar = all(m.is_number for m in models), all(m.is_scalar for m in models)
    return Tensor(Storage(value), is_scalar=is_scalar, is_number=is_number)


def _common_dtype(a: Tensor, b: Tensor) -> np.dtype | None:
    """A Python number gives way to the other. Other dtypes must agree as they are."""
    return result_dtype([a, b]) if a.dtype != b.dtype and (a.is_number or b.is_number) else None


def _outline(structure: Tree) -> str:
    return str(unflatten(structure, ("array" for _ in paths(structure, "")))).replace("'", "")


class _Branch:
    """One side of a `cond`, traced."""

    def __init__(self, function: _Function, operands: Sequence[Any]) -> None:
        items: list[Any] = []
        with graph().region() as self.body, recorder().scope() as scope:
            self.structure = flatten(function(*operands), items)
            self.leaves = list(map(as_tensor, items))
            self._values = [leaf.value for leaf in self.leaves]
            self.written = {storage: storage.value for storage in scope.overwritten}

    def finish(self, dtypes: dict[int, np.dtype | None], written: Sequence[Storage]) -> None:
        """Sets the outputs: the leaves at the positions in `dtypes`, then what `written` hold."""
        with graph().region(self.body):
            self.body.outputs = [
                self._values[i] if dtype is None else build.cast(graph(), self._values[i], dtype)
                for i, dtype in dtypes.items()
            ]
        self.body.outputs += [self.written.get(storage, storage.value) for storage in written]

    def __str__(self) -> str:
        return _outline(self.structure)


class _TraceAgain(Exception):  # noqa: N818
    """The loop must carry something else. Holds the numbers that need another type, by position."""


class _Loop:
    """Traces a body until it is known what the loop carries.

    A leaf of the state that the body returns at its own position stays the array that it was.
    The loop carries the other leaves, the outer arrays that the body writes, and if need be a
    count of trips.
    """

    def __init__(self, name: str, test: _Function | None, body: _Function, state: Any) -> None:
        self._name, self._test, self._body = name, test, body
        self._is_bare = len(state) == 1
        items: list[Any] = []
        self._structure = flatten(state, items)
        self._leaves = list(map(as_tensor, items))
        self._carried = list(range(len(items)))
        self._written: list[Storage] = []
        #: Of the carried arrays: which are updated in place, and to where each is handed on.
        self._updated: set[int] = set()
        self._handed: dict[int, int] = {}

    def add(self, most: Value | None, start: Value) -> Any:
        while True:
            state = [self._leaves[position].value for position in self._carried]
            state += [storage.value for storage in self._written]
            if self._updated:
                state.append(constant(0, np.int64))
            try:
                with recorder().call(self._name, []):
                    results = list(control.loop(graph(), most, start, state, self._trip))
                    return self._finish(results)
            except _TraceAgain as again:
                for position, (dtype, is_number) in again.args[0].items():
                    value = converted(self._leaves[position], dtype)
                    self._leaves[position] = Tensor.of(value, is_number=is_number)

    def _trip(self, values: Sequence[Value]) -> tuple[Value, list[Value]]:
        with recorder().scope() as scope:
            given, rest = list(self._leaves), iter(values)
            for position in self._carried:
                given[position] = _tensor(next(rest), given[position])
            for storage in self._written:
                storage.replace(next(rest))
            state = self._body(*unflatten(self._structure, iter(given)))
            state = (state,) if self._is_bare else () if state is None else state
            leaves = self._leaves_of(state)
            goes_on = _condition(self._name, self._test(*state)) if self._test else TRUE
            self._learn(given, values, leaves, list(scope.overwritten))
            results = [self._next(position, leaves[position]) for position in self._carried]
            results += [storage.value for storage in self._written]
            return goes_on, results + [build.apply(graph(), "add", trips, 1) for trips in rest]

    def _leaves_of(self, state: Any) -> list[Tensor]:
        items: list[Any] = []
        structure = flatten(tuple(state) if isinstance(state, list | tuple) else state, items)
        if structure != self._structure:
            raise refusal(
                f"{self._name}: expected the body to return {_outline(self._structure)}, "
                f"got {_outline(structure)}"
            )
        return list(map(as_tensor, items))

    def _learn(
        self,
        given: list[Tensor],
        values: Sequence[Value],
        leaves: list[Tensor],
        written: list[Storage],
    ) -> None:
        before = self._carried, self._written, self._updated
        starts = dict(zip(self._carried, values, strict=False))
        self._carried = [i for i in self._carried if leaves[i] is not given[i]]
        if any(leaves[i] is not given[i] for i in range(len(given)) if i not in starts):
            raise refusal(f"{self._name}: the body must do the same each time that it is traced")
        self._written = written
        self._updated = {
            i for i in self._carried if i in starts and given[i].value is not starts[i]
        }
        positions = {id(leaves[i]): i for i in self._carried}
        self._handed = {
            i: positions[id(given[i])] for i in self._carried if id(given[i]) in positions
        }
        wider = {
            i: (dtype, leaves[i].is_number)
            for i in self._carried
            if (dtype := _widened(given[i], leaves[i])) is not None
        }
        if wider or before != (self._carried, self._written, self._updated):
            raise _TraceAgain(wider)

    def _next(self, position: int, leaf: Tensor) -> Value:
        return converted(leaf, self._leaves[position].dtype) if leaf.is_number else leaf.value

    def _finish(self, results: list[Value]) -> Any:
        leaves, rest = list(self._leaves), iter(results)
        for position in self._carried:
            leaves[position] = _tensor(next(rest), leaves[position])
        for storage in self._written:
            storage.replace(next(rest))
        for position in self._carried:
            self._update_original(position, leaves, results[-1])
        state = unflatten(self._structure, iter(leaves))
        return state[0] if self._is_bare else state

    def _update_original(self, position: int, leaves: list[Tensor], trips: Value) -> None:
        """Gives the array that started at `position` what the trips wrote to it on its way."""
        original, path = self._leaves[position], [position]
        while path[-1] in self._handed and self._handed[path[-1]] not in path:
            path.append(self._handed[path[-1]])
        if original.storage in self._written:
            raise refusal(f"{self._name}: the body writes to an array that is also its state")
        if self._updated.isdisjoint(path):
            return
        original.check_writable()
        if self._handed.get(path[-1]) != position:
            original.storage.lost = (
                f"{users_line()}: the body of {self._name} updates an array of its state and then "
                "drops it; return that array, or start from a copy"
            )
            return
        turn = build.apply(graph(), "remainder", trips, len(path))
        contents = leaves[position].value
        for steps, later in enumerate(path[1:], 1):
            is_there = build.apply(graph(), "equal", turn, steps)
            contents = build.apply(graph(), "where", is_there, leaves[later].value, contents)
        original.write(contents)


def _widened(before: Tensor, after: Tensor) -> np.dtype | None:
    """The dtype that a Python number of the state must have from the start, if it changes."""
    if not before.is_number:
        return None
    dtype = result_dtype([before, after])
    return dtype if dtype != before.dtype or not after.is_number else None
