"""Traces `if`, conditional expressions, comparisons and the boolean operators."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, NoReturn

import numpy as np

from ...base.libraries import is_own
from ...base.members import MISSING, Member
from ...base.tree import unflatten
from ...errors import InputError, TraceError, also
from ..builders import build, control
from ..contents import number_contents
from ..ir import Value
from ..lists.tables import Table, TableRow
from ..lists.traced_list import TracedList
from ..numpy_api.methods import as_flag
from ..symbolic import is_data_dependent
from ..tracing.branches import Pair, Side, join
from ..tracing.control import until_settled
from ..tracing.kinds import Taken, common_kind
from ..tracing.mixed import Mixed, common_form
from ..tracing.operands import as_tensor, current, holds_traced, promote_written
from ..tracing.overlaps import known_truth
from ..tracing.promotion import require_true
from ..tracing.recorder import RaisedError, graph, graph_break, refusal, users_line
from ..tracing.snapshot import Snapshot
from ..tracing.tensor import Tensor
from .access import use
from .containers import OuterList, opened
from .context import context
from .guards import is_same
from .objects import ObjectStandIn, is_one, special
from .ranges import Range
from .variables import MaybeValue, Parts, cells_of, is_scalar, read, settled

# Tracing both sides of a branch costs about as much as this many calls.
_BRANCH_EFFORT = 10
_TESTS = "is_", "is_not", "is_in", "not_in"
_Thunk = Callable[[], Any]
#: Builds a merged value from the results of the branch's node.
_Recipe = Callable[[Sequence[Tensor]], Any]

EFFECTS = "adds to or removes from a dict, set or object that was there before it"


def truth(value: Any) -> Any:
    """Traces `bool(value)`. Returns a real bool if the trace knows it, and otherwise a stand-in."""
    if (
        type(value := settled(value)) is MaybeValue
        and value.otherwise is None
        and not value.problem
    ):
        return choose(value.flag, lambda: truth(value.value), lambda: False)
    value = use(value)
    if (
        isinstance(value, ObjectStandIn)
        and (flag := special(value, "__bool__")) is not NotImplemented
    ):
        value = flag
    if type(value) is OuterList:
        value = value.length()
    if type(value) in (Table, TableRow):
        value = as_tensor(value.length)
    if type(value) is TracedList:
        value = value.size.cell_contents
    if isinstance(value, Range):
        value = as_tensor(value.count)
    value = value.value if type(value) is Mixed else value
    if not isinstance(value, Tensor):
        return bool(value)
    known = control.settled(graph(), flag := as_flag(value))
    return Tensor.of(flag, is_number=True) if known is None else known


def can_guard(flag: Value) -> bool:
    """Whether sizes and number arguments alone decide a boolean, so that a guard can fix it."""
    contents = number_contents(graph(), flag)
    return contents is not None and not is_data_dependent(contents.item())


def if_statement(condition: object, if_true: _Thunk, if_false: _Thunk, dead: _Thunk) -> None:
    """Traces an `if`. The closure of `dead` has the variables that nothing reads afterwards."""
    choose(condition, if_true, if_false, dead)


def choose(
    condition: object,
    if_true: _Thunk,
    if_false: _Thunk,
    dead: _Thunk | None = None,
    prefers_true: bool = False,
) -> Any:
    """Traces `if_true() if condition else if_false()`.

    Both sides go into the graph. If they cannot, and sizes and numbers decide the condition, it
    becomes a guard. The closure of `dead` has the variables that need no merging. Where the sides
    give a variable types that do not merge, `prefers_true` keeps that of the true side.
    """
    flag = truth(condition)
    if isinstance(flag, bool):
        return (if_true if flag else if_false)()
    context().spend(_BRANCH_EFFORT)
    branch = _Branch(flag.value, (if_true, if_false), cells_of(dead), prefers_true)
    try:
        with context().tentatively():
            return until_settled(branch.trace)
    except _RaisesError as raising:
        error, reason = raising.__cause__, ""
        assert isinstance(error, InputError)
        if not branch.is_known:
            _require_not(flag if raising.side == 0 else not_(flag), error)
            return (if_false if raising.side == 0 else if_true)()
    except Exception as error:
        if not branch.is_known:
            raise
        reason = f"{users_line()}: a branch is decided ahead, since {error}"
    return (if_true if known_truth(flag.value, reason) else if_false)()


def _require_not(flag: Tensor, error: InputError) -> None:
    """Adds a check that fails with `error` if `flag` is true, in place of a side that raises."""
    trace, is_raised = context(), isinstance(error, RaisedError)
    if trace.is_optional and not is_raised:
        raise error
    trace.relies_on_python |= is_raised
    with trace.call("raise"):
        passes = build.apply(graph(), "logical_not", flag.value)
        require_true(passes, str(error), type(error))


def raised(kind: _Thunk, text: str) -> NoReturn:
    """Traces a `raise` statement, whose source is `text`.

    The user's exception is not made here, since Python will run the statement again.
    """
    if not context().checks_raises:
        raise graph_break("only Python can raise the exception", is_allowed=True)
    try:
        found = kind()
    except TraceError:
        found = None
    is_class = isinstance(found, type) and issubclass(found, Exception)
    raise (also(RaisedError, found) if is_class else RaisedError)(text)


@contextlib.contextmanager
def undone_on_error(snapshot: Snapshot) -> Iterator[None]:
    """Restores the variables and arrays of a snapshot if the body raises."""
    trace = context()
    losses = len(trace.losses)
    try:
        yield
    except Exception:
        snapshot.restore_members()
        snapshot.restore_arrays()
        while len(trace.losses) > losses:
            trace.losses.pop().lost = ""
        raise


class _RaisesError(Exception):
    """One side of a branch always raises. The `__cause__` is its error."""

    def __init__(self, side: int) -> None:
        self.side = side


class _MismatchError(Exception):
    """The two sides of a branch give values that no one stand-in can represent."""


class _Branch:
    """Traces both sides of a branch, and merges their results and the variables that they set."""

    def __init__(
        self, flag: Value, functions: Sequence[_Thunk], dead: set[int], prefers_true: bool
    ) -> None:
        self._flag, self._functions, self._dead = flag, functions, dead
        self._prefers_true, self.is_known = prefers_true, can_guard(flag)

    def trace(self, snapshot: Snapshot) -> Any:
        snapshot.is_avoidable = self.is_known and not context().is_in_while
        self._snapshot, self._sides = snapshot, [Side(snapshot), Side(snapshot)]
        self._pairs: list[Pair] = []
        self._recipes: dict[tuple[int, int], tuple[_Recipe, Any, Any]] = {}
        self._containers: set[int] = set()
        with undone_on_error(snapshot):
            (first, changes), (second, others) = self._run(0), self._run(1)
            self._dropped = _dropped(snapshot, (first, second), changes, others)
            result, recipes = self._merged(first, second, True), {}
            for member in changes | others:
                if id(member.holder) in self._dead:
                    recipes[member] = _constant(MISSING)
                    continue
                a, b = (side.get(member, snapshot.before(member)) for side in (changes, others))
                recipes[member] = self._merged(a, b, type(member.holder) is CellType)
            tensors = join("if", self._flag, self._sides, self._pairs, shares=True)
        for member, recipe in recipes.items():
            member.set(recipe(tensors))
        return result(tensors)

    def _run(self, number: int) -> tuple[Any, dict[Member, Any]]:
        """Traces one side, and returns its result and the members that it has changed."""
        trace, function = context(), self._functions[number]
        site = function.__code__
        if site in trace.open_branches and not is_own(function.__globals__.get("__name__")):
            raise refusal("a function calls itself under a run-time condition; write it as a loop")
        trace.open_branches.append(site)
        try:
            with self._sides[number].entered():
                result = function()
                promote_written()
        except InputError as error:
            raise _RaisesError(number) from error
        finally:
            trace.open_branches.pop()
        if (changes := self._snapshot.changes()) is None:
            raise refusal(f"a branch that depends on a run-time value {EFFECTS}")
        self._snapshot.restore_members()
        return result, changes

    def _merged(self, a: object, b: object, is_variable: bool) -> _Recipe:
        """Returns the recipe that merges the values `a` and `b` of the two sides.

        If they do not merge, a variable is left without a type, which is an error only if it is
        read. An item or attribute cannot be, since code without hooks may read it.
        """
        try:
            return self._with_flag(a, b, is_variable)
        except _MismatchError as mismatch:
            problem = f"one side of a branch gives {mismatch}; give both one type and rank"
            if self.is_known or not is_variable:
                raise refusal(problem) from None
            lacking = MaybeValue(False, problem=f"{users_line()}: {problem}")
            return self._with_flag(a, lacking, True) if self._prefers_true else _constant(lacking)

    def _with_flag(self, a: object, b: object, is_variable: bool) -> _Recipe:
        """Merges two values, of which either may be unbound or None on some paths."""
        if a is b or is_same(current(settled(a)), current(settled(b))):
            return _constant(a)
        takes_none = is_variable and not self.is_known
        first, second = MaybeValue.of(a, takes_none), MaybeValue.of(b, takes_none)
        lacking = [side for side in (first, second) if side.flag is not True]
        if not lacking:
            return self._structure(first.value, second.value)
        if not is_variable:
            raise _MismatchError("a value, and the other none")
        otherwise = None if all(side.otherwise is None for side in lacking) else MISSING
        problem = max(side.problem for side in lacking)
        if first.flag is False and second.flag is False:
            return _constant(MaybeValue(False, None, otherwise, problem).simplest())
        flag = self._leaf(first.flag, second.flag)
        values = (MISSING if side.flag is False else side.value for side in (first, second))
        value = self._structure(*values)
        return lambda tensors: MaybeValue(
            flag(tensors), value(tensors), otherwise, problem
        ).simplest()

    def _is_private(self, item: object) -> bool:
        return item not in self._snapshot or id(item) in self._dropped

    def _structure(self, a: object, b: object) -> _Recipe:
        """Merges two values of one structure, leaf by leaf. One of them may be `MISSING`."""
        if (id(a), id(b)) in self._recipes:
            return self._recipes[id(a), id(b)][0]
        parts = [Parts(self._is_private) for _ in (a, b)]
        trees = [part.tree(x) for part, x in zip(parts, (a, b), strict=True) if x is not MISSING]
        containers = {id(item) for part in parts for item in part.containers}
        met = (item for part in parts for item in map(current, part.met))
        lists = (item.cells if type(item) is Table else item for item in met)
        is_inner = any(type(item) is TracedList and not item.is_visible for item in lists)
        if trees[0] != trees[-1] or containers & self._containers or is_inner:
            raise _MismatchError(f"{a!r:.60}, and the other {b!r:.60}")
        count = max(len(part.leaves) for part in parts)
        columns = (part.leaves or [MISSING] * count for part in parts)
        leaves, made = list(map(self._leaf, *columns)), list[Any]()

        def recipe(tensors: Sequence[Tensor]) -> Any:
            if not made:
                made.append(unflatten(trees[0], (leaf(tensors) for leaf in leaves)))
            return made[0]

        self._containers |= containers
        self._recipes[id(a), id(b)] = recipe, a, b
        return recipe

    def _leaf(self, a: object, b: object) -> _Recipe:
        """Merges two numbers or arrays into one result of the branch."""
        if is_same(a, b):
            return _constant(a)
        if (mixed := self._mixed(a, b)) is not None:
            return mixed
        first, second = self._sides
        if a is MISSING or b is MISSING:
            there = second.take(b) if a is MISSING else first.take(a)
            x, y = (first.blank(there), there) if a is MISSING else (there, second.blank(there))
        else:
            x, y = first.take(a), second.take(b)
        if (kind := common_kind(x, y)) is None:
            raise _MismatchError(f"{_text(x)}, and the other {_text(y)}")
        # The sizes of the result would be known only once the branch has run.
        if self.is_known and x.value.shape != y.value.shape:
            raise _MismatchError("one shape, and the other another")
        self._pairs.append(Pair(x, y, kind))
        return operator.itemgetter(len(self._pairs) - 1)

    def _mixed(self, a: object, b: object) -> _Recipe | None:
        """Merges scalars of different types into a `Mixed`, or returns None.

        Where sizes and numbers decide the branch it makes no new one, since a guard is simpler.
        """
        given = [item for item in (a, b) if item is not MISSING]
        has_mixed = any(type(item) is Mixed for item in given)
        is_possible = all(map(is_scalar, given)) and (has_mixed or not self.is_known)
        if (form := common_form(given[0], given[-1]) if is_possible else None) is None:
            if has_mixed:
                raise _MismatchError(f"{a!r}, and the other {b!r}")
            return None
        columns = []
        for side, item in zip(self._sides, (a, b), strict=True):
            with side.entered():
                columns.append([MISSING] * 2 if item is MISSING else form.parts(item))
        value, tag = map(self._leaf, *columns)
        return lambda tensors: Mixed(form.types, value(tensors), tag(tensors))


def _dropped(snapshot: Snapshot, results: object, *sides: dict[Member, Any]) -> set[int]:
    """Returns the ids of the containers that a side replaces, unchanged, in their only holder."""
    after = Snapshot([results, *(value for side in sides for value in side.values())], ())
    touched = {id(member.holder) for side in sides for member in side}
    olds = (snapshot.before(member) for side in sides for member in side)
    lone = (old for old in olds if snapshot.references[id(old)] == 1 and old not in after)
    return set(map(id, lone)) - touched


def _text(taken: Taken) -> str:
    tensor = taken.tensor
    return f"a Python {tensor.plain_type.__name__}" if tensor.is_number else repr(tensor)


def _constant(value: object) -> _Recipe:
    return lambda tensors: value


def not_(value: object) -> Any:
    flag = truth(value)
    if isinstance(flag, bool):
        return not flag
    return Tensor.of(build.apply(graph(), "logical_not", flag.value), is_number=True)


def and_(first: _Thunk, *rest: _Thunk) -> Any:
    value = first()
    return choose(value, lambda: and_(*rest), lambda: value) if rest else value


def or_(first: _Thunk, *rest: _Thunk) -> Any:
    value = first()
    return choose(value, lambda: value, lambda: or_(*rest)) if rest else value


def all_of(first: _Thunk, *rest: _Thunk) -> Any:
    """Traces `a and b` where only the truth of the result is used."""
    return choose(first(), lambda: all_of(*rest), lambda: False) if rest else truth(first())


def any_of(first: _Thunk, *rest: _Thunk) -> Any:
    """Traces `a or b` where only the truth of the result is used."""
    return choose(first(), lambda: True, lambda: any_of(*rest)) if rest else truth(first())


def compare(name: str, a: object, b: object) -> Any:
    """Traces the comparison that `operator` calls `name`, such as `a < b` for "lt".

    Tuples and lists are compared at the first items that differ.
    """
    function = getattr(operator, name)
    if type(a) not in (tuple, list, dict) and type(b) not in (tuple, list, dict):
        return function(a, b)
    a, b = opened(a), opened(b)  # Python must not meet a list that has been promoted.
    if not (type(a) is type(b) is not dict and a and b and holds_traced((a, b))):
        return function(a, b)
    if name in ("eq", "ne") and type(a) is list and len(a) != len(b):
        return name == "ne"

    def at_first() -> Any:
        return name == "ne" if name in ("eq", "ne") else compare(name, a[0], b[0])

    is_equal = a[0] is b[0] or compare("eq", a[0], b[0])
    return choose(is_equal, lambda: compare(name, a[1:], b[1:]), at_first)


def chain(left: Any, name: str, operand: _Thunk, *rest: Any) -> Any:
    """Traces `a < b <= c`, given `a` and then the name and the operand of each comparison."""
    right = operand()
    result = globals()[name](left, right) if name in _TESTS else compare(name, left, right)
    return and_(lambda: result, lambda: chain(right, *rest)) if rest else result


def is_(a: Any, b: Any) -> Any:
    """Traces `a is b`. For two arrays from outside, the answer becomes a guard."""
    a, b = settled(a), settled(b)
    for x, y in (a, b), (b, a):
        if type(x) is MaybeValue and y is None and x.otherwise is None and not x.problem:
            return not_(x.flag)
    a, b = read(a), read(b)
    if a is not b and a is not None and b is not None:
        if TableRow in (type(a), type(b)):
            raise refusal("`is` cannot tell the rows of a list of lists apart")
        a, b = (x.assumed() if type(x) is Mixed else x for x in (a, b))
    if a is b or not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        return is_one(a, b)
    x, y = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(y, bool) or (isinstance(y, Tensor) and y.plain_type is bool):
        return x == y if x.plain_type is bool else False
    if np.bool is x.plain_type is (y.plain_type if isinstance(y, Tensor) else type(y)):
        return (x == y).item()
    if not isinstance(y, Tensor) or x.is_scalar or y.is_scalar:
        return False
    if y.storage is not x.storage and y.storage in x.storage.aliases():
        raise refusal("`is` cannot tell which array a branch or loop has chosen; keep a flag")
    trace = context()
    if id(x) not in trace.sources or id(y) not in trace.sources:
        return False
    first, second = (trace.sources[id(tensor)][1].code for tensor in (x, y))
    examples = [graph().inputs[t.storage.argument[0]].example for t in (x, y) if t.storage.argument]
    is_same_array = examples[0] is examples[1] is not None
    trace.guards.check(f"({first} is {second}) == {is_same_array}")
    return is_same_array


def is_not(a: object, b: object) -> Any:
    return not_(is_(a, b))


def is_in(item: Any, container: Any) -> Any:
    """Traces `item in container`."""
    if isinstance(container, ObjectStandIn):
        return truth(container.__contains__(item))  # type: ignore[operator]
    if type(container) is OuterList:
        container = container.indexed() if container.is_array else list(container)
    container = container.copy() if type(container) is TableRow else container
    if type(container) is TracedList:
        return container.matches(item).any().item()
    if is_scalar(container):
        raise TypeError("`in` expected a container, got a number")
    if isinstance(container, Tensor) or (isinstance(container, np.ndarray) and holds_traced(item)):
        return np.equal(container, item).any().item()
    if isinstance(container, Range | range) and (holds_traced(item) or holds_traced(container)):
        return Range.of(container).contains(item)
    is_listed = isinstance(container, list | tuple | set | frozenset | dict)
    if not is_listed or not (isinstance(item, Tensor | Mixed) or holds_traced(tuple(container))):
        return item in container
    found: Any = False
    for member in container:
        found = found | truth(member is item or current(member) == item)
    return found


def not_in(item: object, container: object) -> Any:
    return not_(is_in(item, container))
