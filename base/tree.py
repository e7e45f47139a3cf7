"""Nested tuples, lists, dicts and dataclasses, taken apart into leaves and a hashable structure."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from .members import Holder, Member, Record, contents, has_attributes


class Static:
    """A value that is part of the structure, so that a variant is compiled for it."""

    def __init__(self, value: Any) -> None:
        self.value, self._identity = value, _identity(value)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        # One whose value has since been changed can no longer stand for what it was.
        return (
            isinstance(other, Static)
            and self._identity == other._identity
            and (self.value is other.value or _identity(self.value) == _identity(other.value))
        )


class _Itself:
    """A value that is hashed and compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value


def _identity(value: object) -> Hashable:
    """Returns a key that is equal only for values that trace alike.

    1, 1.0 and True are equal, and so are 0.0 and -0.0, but they trace differently.
    """
    kind: Any = type(value)
    if value is None or kind in (str, int, bool):
        return kind, value
    if issubclass(kind, Holder):
        return _Itself(value)
    if isinstance(value, tuple):
        return kind, *map(_identity, value)
    if isinstance(value, frozenset):
        return kind, frozenset(map(_identity, value))
    if isinstance(value, Number):
        return kind, repr(value)
    if not isinstance(value, Hashable):
        return _Itself(value)
    if kind.__eq__ is not object.__eq__ and has_attributes(value):
        return kind, _identity(tuple((contents(value) or {}).items()))
    return kind, value


class TreeBranch(NamedTuple):
    """A container in a structure: its type, and a child for each key."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple[Tree, ...]


class Reference(NamedTuple):
    """A second occurrence of an object in a structure. Nodes are numbered as they are met."""

    number: int


#: None is a leaf.
Tree: TypeAlias = "TreeBranch | Static | Reference | None"


class Flattener:
    """Takes an object apart into a `Tree` and its leaves.

    Subclasses choose what is structure, and which objects are recognised when they recur.
    """

    def __init__(self, leaves: list[Any] | None = None) -> None:
        self.leaves = [] if leaves is None else leaves
        #: The object of each node but references, and by identity the numbers of some.
        self.met: list[Any] = []
        self.numbers: dict[int, int] = {}

    def tree(self, item: Any) -> Tree:
        if (number := self.numbers.get(id(item))) is not None:
            return Reference(number)
        self.met.append(item)
        if isinstance(item, tuple):
            children = tuple([self.tree(child) for child in item])
            return TreeBranch(type(item), tuple(range(len(item))), children)
        if item is None or type(item) is str:
            return Static(item)
        if type(item) is Static:
            return item
        if (members := self.members(item)) is None:
            return self.leaf(item)
        children = tuple([self.tree(child) for child in members.values()])
        return TreeBranch(dict if isinstance(item, dict) else type(item), tuple(members), children)

    def members(self, item: Any) -> dict[Any, Any] | None:
        """Returns the members of a mutable structure by key, or None if `item` is a leaf."""
        is_structure = isinstance(item, list | dict | Record) or (
            has_attributes(item) and dataclasses.is_dataclass(item)
        )
        return contents(item) if is_structure else None

    def leaf(self, item: Any) -> Tree:
        if isinstance(item, str):
            return Static(item)
        self.leaves.append(item)
        return None

    def recognise_last(self) -> None:
        """Makes later occurrences of the object met last into references to it."""
        self.numbers[id(self.met[-1])] = len(self.met) - 1


def flatten(item: object, leaves: list[Any]) -> Tree:
    """Returns the structure of `item`, and appends its leaves to `leaves`."""
    return Flattener(leaves).tree(item)


def unflatten(tree: Tree, leaves: Iterator[Any], met: list[Any] | None = None) -> Any:
    """Returns the object that `tree` and `leaves` describe.

    The object of each node is appended to `met`, in the order of `Flattener.met`.
    """
    met = [] if met is None else met
    if type(tree) is Reference:
        return met[tree.number]
    number = len(met)
    met.append(None)
    if not isinstance(tree, TreeBranch):
        made = tree.value if isinstance(tree, Static) else next(leaves)
    elif issubclass(tree.kind, tuple):
        children = [unflatten(child, leaves, met) for child in tree.children]
        made = tree.kind(*children) if hasattr(tree.kind, "_fields") else tree.kind(children)
    else:
        made = met[number] = tree.kind.__new__(tree.kind)
        for key, child in zip(tree.keys, tree.children, strict=True):
            value = unflatten(child, leaves, met)
            made.append(value) if isinstance(made, list) else Member(made, key).set(value)
    met[number] = made
    return made


def paths(tree: Tree, root: str) -> Iterator[str]:
    """Yields a name for each leaf, written as the expression that reaches it from `root`."""
    if tree is None:
        yield root
    elif isinstance(tree, TreeBranch):
        is_indexed = issubclass(tree.kind, tuple | list | dict)
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from paths(child, f"{root}[{key!r}]" if is_indexed else f"{root}.{key}")


def leaves_like(tree: Tree, item: object) -> list[Any] | None:
    """Returns the leaves of `item` in the order of `tree`, or None if it has another structure."""
    if not isinstance(tree, TreeBranch):
        return [item] if tree is None else []
    if not isinstance(item, tuple | list if issubclass(tree.kind, tuple | list) else tree.kind):
        return None
    members = dict(enumerate(item)) if isinstance(item, tuple) else contents(item) or {}
    if members.keys() != set(tree.keys):
        return None
    leaves = []
    for key, child in zip(tree.keys, tree.children, strict=True):
        if (found := leaves_like(child, members[key])) is None:
            return None
        leaves += found
    return leaves
