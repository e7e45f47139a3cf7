"""`cond`, `while_loop` and `repeat` during a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ...base.tree import Tree, flatten, paths, unflatten
from ...errors import InputError
from ..builders import build, control
from ..builders.control import TRUE
from ..ir import Value
from .branches import Pair, Side, join
from .kinds import declared_kind
from .loops import TracedLoop
from .operands import as_target, as_tensor, current, promote_written
from .promotion import cast
from .recorder import TraceAgain, graph, recorder, refusal
from .snapshot import Snapshot
from .tensor import Tensor

_Function = Callable[..., Any]
_T = TypeVar("_T")


def cond(pred: Any, if_true: _Function, if_false: _Function, *operands: Any) -> Any:
    """Returns `if_true(*operands) if pred else if_false(*operands)`, as a branch of the graph.

    Under `tl.jit` both functions are compiled, and a call runs one. Elsewhere this is plain Python.

    Parameters
    ----------
    pred : bool or array of one element
        The condition, which may depend on data.
    if_true, if_false : callable
        Their results have the same structure, dtypes and ranks. Their sizes may differ.
    *operands
        The arguments of both functions.

    Returns
    -------
    object
        The result of the function that has run.

    Raises
    ------
    TraceError
        Under `strict=True`, if the results differ in structure, or a function changes a variable
        or a container outside itself.

    Examples
    --------
    >>> f = tl.jit(lambda x: tl.cond(x.sum() > 0, np.max, np.min, x))
    >>> f(np.array([1.0, -3.0]))
    np.float64(-3.0)
    """
    functions = _adapted("cond", if_true, if_false)
    condition = as_condition("cond", pred)
    if (known := control.settled(graph(), condition)) is not None:
        return functions[not known](*operands)

    def attempt(snapshot: Snapshot) -> Any:
        sides, structures, items = [Side(snapshot), Side(snapshot)], [], []
        for side, function in zip(sides, functions, strict=True):
            items.append(leaves := list[Any]())
            with side.entered():
                structures.append(flatten(function(*operands), leaves))
                promote_written()
            _require_unchanged("cond", snapshot)
        if structures[0] != structures[1]:
            first, second = map(_outline, structures)
            raise refusal(f"cond: one branch returns {first}, but the other {second}")
        chosen = [i for i, (a, b) in enumerate(zip(*items, strict=True)) if a is not b]
        taken = [(sides[0].take(items[0][i]), sides[1].take(items[1][i])) for i in chosen]
        pairs = [Pair(a, b, declared_kind(a.tensor, b.tensor)) for a, b in taken]
        results = dict(zip(chosen, join("cond", condition, sides, pairs, False), strict=True))
        return unflatten(structures[0], (results.get(*pair) for pair in enumerate(items[0])))

    return until_settled(attempt, if_true, if_false, operands)


def while_loop(cond: _Function, body: _Function, *state: Any) -> Any:
    """Runs `while cond(*state): state = body(*state)` as a loop of the graph.

    Under `tl.jit` the body is compiled once, and never unrolled. Elsewhere this is plain Python.

    Parameters
    ----------
    cond : callable
        Takes the state, and returns whether to make another trip.
    body : callable
        Takes the state, and returns the next: a single value as it is, and several as a tuple.
    *state
        The initial state. Its dtypes and ranks stay the same in each trip; its sizes may change.

    Returns
    -------
    object
        The last state: a single value as it is, and several as a tuple.

    Raises
    ------
    TraceError
        Under `strict=True`, if `body` returns another structure than it gets, or changes a
        variable or a container outside itself.

    Examples
    --------
    >>> halve = tl.jit(lambda x: tl.while_loop(lambda v: v.max() > 1, lambda v: v / 2, x))
    >>> halve(np.array([2.0, 8.0]))
    array([0.25, 1.  ])
    """
    test = _adapted("while_loop", cond, body)[0]
    return _loop("while_loop", None, as_condition("while_loop", test(*state)), cond, body, state)


def repeat(count: Any, body: _Function, *state: Any) -> Any:
    """Runs `for _ in range(count): state = body(*state)` as a loop of the graph.

    Under `tl.jit` the body is compiled once, and never unrolled. Elsewhere this is plain Python.

    Parameters
    ----------
    count : int
        The number of trips, which may depend on data.
    body : callable
        Takes the state, and returns the next: a single value as it is, and several as a tuple.
    *state
        The initial state. Its dtypes and ranks stay the same in each trip; its sizes may change.

    Returns
    -------
    object
        The last state: a single value as it is, and several as a tuple.

    Raises
    ------
    TraceError
        Under `strict=True`, if `body` returns another structure than it gets, or changes a
        variable or a container outside itself.

    Examples
    --------
    >>> double = tl.jit(lambda x, n: tl.repeat(n, lambda v: 2 * v, x))
    >>> double(np.array([1.0, 2.0]), 3)
    array([ 8., 16.])
    """
    _adapted("repeat", body)
    trips = as_tensor(count).value
    with recorder().call("repeat", [trips]):
        graph().require(int(trips.rank == 0 and trips.dtype.kind in "biu"), "expected an integer")
        trips = build.cast(graph(), trips, np.int64) if trips.dtype.kind == "b" else trips
        trips = build.as_indices(graph(), trips)
    return _loop("repeat", trips, TRUE, None, body, state)


def as_condition(name: str, item: Any) -> Value:
    value = as_tensor(item).value
    with recorder().call(name, [value]):
        return control.as_condition(graph(), cast(value, bool))


def until_settled(attempt: Callable[[Snapshot], _T], *roots: Any) -> _T:
    """Returns `attempt(snapshot)`, which traces a branch or a loop.

    It starts again whenever the body turns an older real array or list into a traced one.
    """
    while True:
        snapshot = recorder().snapshot(*roots)
        try:
            return attempt(snapshot)
        except TraceAgain as again:
            if again.snapshot is not snapshot:
                raise
            snapshot.restore_members()
            again.action()


def _loop(
    name: str,
    most: Value | None,
    start: Value,
    test: _Function | None,
    body: _Function,
    state: Sequence[Any],
) -> Any:
    """Records a loop of at most `most` trips that runs if `start`, and returns its state."""
    items: list[Any] = []
    structure, is_bare, adapt = flatten(state, items), len(state) == 1, recorder().adapt
    leaves = list(map(as_target, items))

    def trip(given: list[Tensor], index: object) -> tuple[Value, list[Tensor]]:
        result = current(adapt(body)(*unflatten(structure, iter(given))))
        result = (result,) if is_bare else () if result is None else result
        items: list[Any] = []
        came = flatten(tuple(result) if isinstance(result, list | tuple) else result, items)
        if came != structure:
            expected = _outline(structure)
            raise refusal(f"{name}: expected the body to return {expected}, got {_outline(came)}")
        goes_on = as_condition(name, adapt(test)(*result)) if test else TRUE
        _require_unchanged(name, recorder().scopes[-1].snapshot)
        return goes_on, list(map(as_target, items))

    def attempt(snapshot: Snapshot) -> list[Tensor]:
        return TracedLoop(name, leaves, trip, snapshot, []).add(most, start)

    last = unflatten(structure, iter(until_settled(attempt, test, body)))
    return last[0] if is_bare else last


def _require_unchanged(name: str, snapshot: Snapshot | None) -> None:
    if snapshot and snapshot.changes() != {}:
        snapshot.restore_members()
        raise refusal(f"{name}: a function changes a variable or a container outside itself")


def _adapted(name: str, *functions: Any) -> list[_Function]:
    for function in functions:
        if not callable(function):
            raise InputError(f"{name}: expected a function, got {type(function).__name__}")
    return list(map(recorder().adapt, functions))


def _outline(structure: Tree) -> str:
    """Returns a structure as text for a message, with "array" for each leaf."""
    return str(unflatten(structure, ("array" for _ in paths(structure, "")))).replace("'", "")
