"""The front end of an executable for a Python function."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import tree
from ...descriptors import Guess, Port
from ...errors import InputError, PythonTaskWarning, TraceError
from ...graph.conversion import boundary
from ...graph.conversion.context import Lessons, Subject, names_in
from ...graph.conversion.trace import is_repeatable, trace
from ...graph.symbolic import INT_MAX, INT_MIN
from ...graph.tracing.active import Restart, SurpriseError
from ...graph.tracing.captures import Captures
from ...graph.tracing.recorder import recorder
from ...libraries import package_of
from ...pickles import PublicCall
from ...tree import Branch, Changed, Static, Tree
from ..store import weights
from ..variants import Variant
from . import checking, numba_ops
from .frontends import Arguments, as_array, in_order
from .graph_digests import content_of

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
# Well above the variants that are kept. Lessons that are forgotten are only learned again.
_MOST_STRUCTURES = 1024


class FunctionFrontend:
    initializers: tuple[Port, ...] = ()

    def __init__(
        self, function: Callable[..., Any], static: Iterable[str | int], strict: bool
    ) -> None:
        if not callable(function):
            raise InputError(f"jit: expected a function, got {type(function).__name__}")
        self._subject = Subject(
            function, strict, numba_ops.as_op, numba_ops.draws, Captures(weights.keep)
        )
        self._subject.attributes = names_in(function)
        self._lessons: dict[Tree, Lessons] = {}
        self._is_repeatable, self._warned = True, set[object]()
        self.name = getattr(function, "__name__", type(function).__name__)
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            self._signature = _ANY_ARGUMENTS
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._by_position = set(self._positional)
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known: dict[Any, str] = dict(enumerate(self._positional)) | {name: name for name in names}
        if unknown := [item for item in static if item not in known]:
            raise InputError(f"{self.name}: static= expected some of {names}, got {unknown}")
        self._static = {known[item] for item in static}
        self.inputs = tuple(Port(name, None, None) for name in names if name not in self._static)
        self.outputs: tuple[Port, ...] = ()

    def arguments(self, args: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
        """The structure is of the positional arguments, the named ones, and outer variables."""
        if self._static:
            args = [self._marked(self._name(i), item) for i, item in enumerate(args)]
            named = {name: self._marked(name, item) for name, item in named.items()}
        # These tests go by type, not by argument, so that a call with hundreds stays fast.
        dtypes = {item.dtype for item in args if type(item) is np.ndarray}
        ready = {np.ndarray, float, bool} if all(map(_is_plain, dtypes)) else set()
        others = [item for item in args if type(item) not in ready]
        if not named and all(map(_is_word, others)) and not self._variables(None):
            return Arguments(None, tuple(args))
        flattener = boundary.Arguments(self._subject.attributes)
        flattener.met.append(None)
        given = flattener.tree(tuple(args)), flattener.tree(dict(named))
        members = self._variables(_key(given))
        flattener.is_lenient, values = True, [member.get() for member in members]
        outer = flattener.tree(list(values))
        structure, leaves = Branch(tuple, (0, 1, 2), (*given, outer)), flattener.leaves
        for position, leaf in enumerate(leaves):
            if not (_is_plain(leaf.dtype) if type(leaf) is np.ndarray else _is_word(leaf)):
                try:
                    leaves[position] = self._as_leaf(leaf)
                except InputError as error:
                    name = self._leaf_names(structure)[position]
                    raise InputError(f'input "{name}": {error}') from error.__cause__
        if not members and _key(given) is None:
            return Arguments(None, tuple(leaves))

        def finish(changed: Changed) -> Any:
            result = changed.applied(flattener.met)
            for member, before, now in zip(members, values, flattener.met[start], strict=True):
                if now is not before:
                    member.set(now)
            return result

        start = 1 + sum(1 for part in given for _ in tree.nodes(part))
        return Arguments(structure, tuple(leaves), finish)

    def variant(self, structure: Any, leaves: Sequence[Any]) -> Variant:
        structure = structure or _flat_structure(len(leaves))
        args, named, outer = structure.children
        self._bind(args.children, dict.fromkeys(named.keys))
        if len(self._lessons) > _MOST_STRUCTURES:
            self._lessons.clear()
        lessons = self._lessons.setdefault(_key((args, named)), Lessons())
        if lessons.promote_changed() or len(lessons.variables) != len(outer.children):
            raise Restart
        names = self._leaf_names(structure)
        try:
            graph, result, recorded = trace(self._subject, lessons, structure, leaves, names)
        except TraceError:
            if lessons.demote():
                raise Restart from None
            raise
        for line, message in recorded.fallbacks.items():
            if line not in self._warned:
                warnings.warn_explicit(message, PythonTaskWarning, *line)
                self._warned.add(line)
        self._is_repeatable &= is_repeatable(graph)
        outputs = _output_names(_visible(result))
        count = len(names) - len(list(tree.paths(outer, "")))
        self.inputs = _ports(names[:count], [source.value for source in graph.inputs])
        self.outputs = _ports(outputs, graph.outputs)
        outputs += [f"stored {number}" for number in range(len(graph.outputs) - len(outputs))]
        return Variant(
            lambda: graph, lambda: content_of(graph, outputs), result, outputs, recorded.watches
        )

    def guesses(self) -> tuple[Guess, ...]:
        return ()

    def learn(self, surprise: SurpriseError) -> bool:
        facts = self._subject.facts
        is_news = any(facts.get(key) != fact for key, fact in surprise.facts.items())
        facts.update(surprise.facts)
        return is_news and self._is_repeatable

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return recorder().adapt(self._subject.function)(*args, **named)

    def run(self, call: Any, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        if feeds.keys() == self._by_position:
            args, named = [feeds[name] for name in self._positional], {}
        else:
            bound = self._bind((), feeds)
            args, named = list(bound.args), bound.kwargs
        if out is not None:
            structure = _visible(call._bind(args, named).loaded.result)
            out = tree.unflatten(structure, iter(in_order(out, _output_names(structure))))
        result = call(*args, out=out, stream=stream, **named)
        if type(result) is np.ndarray:
            return {"output": result}
        leaves: list[Any] = []
        return dict(zip(_output_names(tree.flatten(result, leaves)), leaves, strict=True))

    def check(self, call: Any, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        call._bind(args, named)
        given = {self._name(position): item for position, item in enumerate(args)} | dict(named)
        variables = [member for lessons in self._lessons.values() for member in lessons.variables]
        generators = list(self._subject.generators.values())
        functions = self._subject.function, call
        checking.check(self.name, functions, given, len(args), self._static, variables, generators)

    def close(self) -> None:
        self._subject.captures, self._lessons = Captures(weights.keep), {}

    def public_call(self) -> PublicCall:
        return PublicCall("jit", (self._subject.function,), {"static": sorted(self._static)})

    def _variables(self, key: Tree) -> list[Any]:
        return list(lessons.variables) if (lessons := self._lessons.get(key)) else []

    def _as_leaf(self, item: Any) -> Any:
        if isinstance(item, int | float):
            return int(item) if isinstance(item, int) else float(item)
        if (package := package_of(type(item).__module__)) in ("pandas", "xarray"):
            if package not in self._warned:
                warnings.warn(
                    f"{self.name} takes a {type(item).__name__} as a plain array: its labels are "
                    f"dropped, and so are the rules by which {package} aligns them and skips NaN",
                    stacklevel=6,
                )
            self._warned.add(package)
        return as_array(item)

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **named)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise InputError(f"{self.name}({names}): {error}") from None

    def _name(self, position: int) -> str:
        return (
            self._positional[position]
            if position < len(self._positional)
            else f"argument {position}"
        )

    def _marked(self, name: str, item: Any) -> Any:
        if name not in self._static:
            return item
        try:
            hash(item)
        except TypeError:
            raise InputError(
                f'static input "{name}": expected a hashable value, got {type(item).__name__}'
            ) from None
        return Static(item)

    def _leaf_names(self, structure: Any) -> list[str]:
        args, named, outer = structure.children
        names = _child_paths(args, map(self._name, args.keys)) + _child_paths(named, named.keys)
        return names + _child_paths(outer, (f"outer variable {key}" for key in outer.keys))


def _key(given: tuple[Any, Any]) -> Any:
    """Of the positional and the named arguments. None for arrays and numbers by position."""
    args, named = given
    return given if named.keys or any(child is not None for child in args.children) else None


def _visible(result: Any) -> Tree:
    """The structure of what the function returns."""
    is_changed = isinstance(result, Branch) and result.kind is Changed
    return result.children[0].value.children[0] if is_changed else result


def _output_names(result: Tree) -> list[str]:
    if isinstance(result, Branch) and result.kind is dict:
        return _child_paths(result, map(str, result.keys))
    return list(tree.paths(result, "output"))


def _child_paths(branch: Any, names: Iterable[str]) -> list[str]:
    pairs = zip(branch.children, names, strict=True)
    return [path for child, name in pairs for path in tree.paths(child, name)]


def _flat_structure(count: int) -> Tree:
    args = Branch(tuple, tuple(range(count)), (None,) * count)
    return Branch(tuple, (0, 1, 2), (args, Branch(dict, (), ()), Branch(list, (), ())))


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.isnative


def _is_word(item: Any) -> bool:
    return type(item) in (float, bool) or (type(item) is int and INT_MIN <= item <= INT_MAX)


def _ports(names: Sequence[str], values: Sequence[Any]) -> tuple[Port, ...]:
    return tuple(
        Port(
            name,
            value.dtype,
            tuple(size if isinstance(size, int) else None for size in value.shape),
        )
        for name, value in zip(names, values, strict=False)
    )
