"""`grad`, `jvp`, `vjp` and `jacobian` of a function that is called in a trace."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar

from ...base.members import Member
from .. import ops
from .. import symbolic as sym
from ..builders import build, control
from ..builders.control import TRUE
from ..builders.terms import Term
from ..conversion.calling import call
from ..conversion.context import Hook
from ..conversion.guards import Origin, Source
from ..conversion.importing import stand_in_for
from ..conversion.variables import read
from ..ir import Value
from ..numpy_api.dispatch import new_array, new_result
from ..ops.derivatives import Mark
from ..symbolic import Int
from ..tracing.recorder import graph, recorder, users_line
from .activity import recording
from .bodies import NodeCopier, within
from .checkpoints import is_repeatable
from .forward import push_forward
from .reverse import Seeds, pull_back
from .rules import reshaped, zeros
from .structures import Structure, private, type_error

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Derivative:
    """A function's `grad`, `value_and_grad` or `jacobian`, which only a trace can call."""

    name: str
    function: Any
    argnums: int | tuple[int, ...]
    has_aux: bool
    #: Whether the function comes from outside the trace, and so has yet to get its stand-in.
    is_outer: bool = False

    @property
    def innermost(self) -> Any:
        """The user's own function."""
        return self.function.innermost if isinstance(self.function, Derivative) else self.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, is_bare = self.function, isinstance(self.argnums, int)
        if self.is_outer and not inspect.isfunction(function):
            source = Source("", "self", Origin.OUTER, Member((function,), 0))
            function = stand_in_for(function, source)
        if kwargs and isinstance(inner := self.innermost, FunctionType):
            bound = inspect.signature(inner).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        positions = [self.argnums] if isinstance(self.argnums, int) else self.argnums
        if not all(-len(args) <= position < len(args) for position in positions):
            raise type_error(
                f"{self.name}: argnums={self.argnums}, but it got {len(args)} arguments by "
                "position; argnums counts those from 0"
            )
        positions = [position % len(args) for position in positions]
        traced = _RecordedCall(self.name, function, args, kwargs, positions, self.has_aux)
        if self.name == "jacobian":
            found = traced.jacobian(is_bare)
        else:
            gradients = traced.gradients()
            found = gradients[0] if is_bare else gradients
        if self.name == "value_and_grad":
            return (traced.result, *traced.aux) if self.has_aux else traced.result, found
        return (found, *traced.aux) if self.has_aux else found


def jvp(function: Any, primals: object, tangents: object, has_aux: bool) -> tuple[Any, ...]:
    primals, tangents = _as_tuple(primals, "primals"), _as_tuple(tangents, "tangents")
    if len(primals) != len(tangents):
        raise type_error(
            f"jvp: expected {len(primals)} tangents, one for each primal, got {len(tangents)}"
        )
    traced = _RecordedCall("jvp", function, primals, {}, None, has_aux)
    pairs = enumerate(zip(traced.arguments, tangents, strict=True))
    seeds = [
        x for n, (argument, given) in pairs for x in argument.matching(given, f"tangents[{n}]")
    ]
    found = _filled(push_forward(traced.function, seeds), traced.results.values)
    return traced.result, traced.results.of_derivatives(found), *traced.aux


def vjp(function: Any, primals: Sequence[object], has_aux: bool) -> tuple[Any, ...]:
    traced = _RecordedCall("vjp", function, primals, {}, None, has_aux)
    return traced.result, Hook(traced.pull_back), *traced.aux


def stop_gradient(item: object) -> Any:
    structure = Structure(item, "stop_gradient's argument")
    return structure.holding(recorder().differentiated_as((), [x])[0] for x in structure.values)


def _as_tuple(item: object, name: str) -> tuple[object, ...]:
    if not isinstance(item := private(item), tuple | list):
        raise type_error(
            f"jvp: expected a tuple or a list as {name}, with an item for each argument; "
            "write a single one as (x,)"
        )
    return tuple(item)


def _filled(found: Seeds, likes: Sequence[Value]) -> list[Value]:
    return [x or zeros(like) for x, like in zip(found, likes, strict=True)]


def _conjugated(values: Iterable[Value]) -> list[Value]:
    """Conjugates complex values: users' cotangents are the conjugates of ours, as in JAX."""
    return [new_array(x).conj().value if x.dtype.kind == "c" else x for x in values]


class _RecordedCall:
    """A recorded call on copies of its arguments, of which those at `positions` are variables."""

    def __init__(
        self,
        name: str,
        function: Any,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        positions: Sequence[int] | None,
        has_aux: bool,
    ) -> None:
        self._name, self._location = name, f"{name} at {users_line()}"
        chosen = range(len(args)) if positions is None else positions
        if len(set(chosen)) < len(chosen):
            raise type_error(f"{name}: argnums names an argument twice; list each once")
        with graph().at(self._location):
            self.arguments = [Structure(args[n], f"{name}: argument {n}") for n in chosen]
            for argument in () if positions is None else self.arguments:
                argument.require_floats()
            with recording() as self.function:
                variables = (
                    x.holding(map(self.function.variable, x.values)) for x in self.arguments
                )
                given = dict(zip(chosen, variables, strict=True))
                operands = [given[n] if n in given else private(x) for n, x in enumerate(args)]
                callee = Hook(function) if isinstance(function, Derivative) else function
                returned = read(call(callee, *operands, **private(dict(kwargs))))
                if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
                    raise type_error(
                        f"{name}: with has_aux=True, the function must return a pair (value, aux)"
                    )
                self.result, *self.aux = map(read, returned) if has_aux else [returned]
                self.results = Structure(self.result, "the function's result")
                self.function.results = self.results.values

    def gradients(self) -> tuple[Any, ...]:
        is_real = [not x.rank and x.dtype.kind != "c" for x in self.results.values]
        if not self.results.is_bare or is_real != [True]:
            raise type_error(
                f"{self._name}: expected the function to return one real float, got "
                f"{self.result!r:.80}; sum it, or use jacobian or vjp"
            )
        return self.pull_back(1.0)

    def pull_back(self, cotangent: object) -> tuple[Any, ...]:
        with graph().at(self._location):
            seeds = _conjugated(self.results.matching(cotangent, "the cotangent"))
            found = _filled(pull_back(self.function, seeds), self.function.variables)
            return tuple(x.of_derivatives(own) for x, own in self._by_argument(_conjugated(found)))

    def _by_argument(self, items: Iterable[_T]) -> Iterator[tuple[Structure, Iterable[_T]]]:
        """Pairs each argument with its share of `items`, which has one for each variable."""
        rest = iter(items)
        return ((x, itertools.islice(rest, len(x.values))) for x in self.arguments)

    def jacobian(self, is_bare: bool) -> Any:
        """Builds the Jacobian by forward mode per column or reverse mode per row: the fewer."""
        function, results = self.function, self.results.require_floats().values
        if any(x.dtype.kind == "c" for x in (*function.variables, *results)):
            raise type_error("jacobian: expected real arguments and results; use jvp or vjp")
        with graph().at(self._location):
            if self._is_tall():
                columns = [
                    _stacked(x, results, n, self._column) for n, x in enumerate(function.variables)
                ]
                rows = [
                    [_turned(column[n], y.rank) for column in columns]
                    for n, y in enumerate(results)
                ]
            else:
                rows = [
                    _stacked(y, function.variables, n, self._row) for n, y in enumerate(results)
                ]

        def by_argument(row: Sequence[Value]) -> Any:
            found = tuple(x.of_items(own) for x, own in self._by_argument(map(new_result, row)))
            return found[0] if is_bare else found

        return self.results.of_items(map(by_argument, rows))

    def _is_tall(self) -> bool:
        """Whether forward mode suits the Jacobian. It reruns the function, and takes no `vjp=`."""
        function = self.function
        has_users_rule = any(
            isinstance(x.op, Mark) and callable(x.op.rule) for x in within(function.nodes)
        )
        if has_users_rule or not is_repeatable(function.nodes):
            return False
        columns, rows = (
            sum(x.size for x in side) for side in (function.variables, function.results)
        )
        if sym.is_data_dependent(rows, columns) or rows == 1:
            return False
        reason = f"{self._location}: its shape decides between forward and reverse mode"
        return bool(graph().shapes.guard(sym.at_most(columns, rows), reason))

    def _row(self, position: int, unit: Value) -> Seeds:
        return pull_back(self.function, [None] * position + [unit])

    def _column(self, position: int, unit: Value) -> Seeds:
        function = self.function
        with recording() as again:
            copier = NodeCopier({(x := function.variables[position]): again.variable(x)})
            graph().nodes += map(copier.node, function.nodes)
            again.results = list(map(copier.value, function.results))
        return push_forward(again, [unit])


def _stacked(
    source: Value, targets: Sequence[Value], position: int, linear: Callable[[int, Value], Seeds]
) -> list[Value]:
    """Stacks the results of `linear` at each unit vector like `source`, on leading axes."""
    index = graph().shapes.new_index(sym.SIZE_LIMIT)

    def trip(blocks: Sequence[Value]) -> tuple[Value, list[Value]]:
        flags = Term.positions(graph(), source.size).apply("equal", index)
        unit = reshaped(flags.cast(source.dtype).value, source.shape)
        found = _filled(linear(position, unit), targets)
        return TRUE, [_with_row(block, index, x) for block, x in zip(blocks, found, strict=True)]

    blanks = [zeros(Value(x.dtype, (source.size, *x.shape))) for x in targets]
    blocks = control.loop(graph(), build.scalars(graph(), [source.size]), TRUE, blanks, trip, index)
    return [reshaped(x, (*source.shape, *x.shape[1:])) for x in blocks]


def _with_row(block: Value, index: Int, row: Value) -> Value:
    region = build.region(block.shape, {0: (index, 1, 1)})
    return graph().add(ops.Update(region), block, reshaped(row, region.shape))


def _turned(block: Value, rank: int) -> Value:
    """Moves the last `rank` axes of `block` to the front."""
    split = block.rank - rank
    return build.transpose(graph(), block, [*range(split, block.rank), *range(split)])
