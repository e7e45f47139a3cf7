"""Nested tuples, lists and dicts, taken apart into leaves and a hashable structure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


@dataclass(frozen=True, eq=False)
class Static:
    """A value that is part of the structure, so that a variant is compiled for it."""

    value: Any

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and _identity(self.value) == _identity(other.value)


def _identity(value: Any) -> Any:
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they trace differently.
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    return type(value), repr(value) if isinstance(value, float) else value


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]
    children: tuple[Tree, ...]


#: None is a leaf.
Tree: TypeAlias = "Branch | Static | None"


#: The types that are structure, and not leaves.
STRUCTURAL = tuple, list, dict, str, type(None), Static


def flatten(item: Any, leaves: list[Any]) -> Tree:
    """The structure of `item`. Its leaves are appended to `leaves`."""
    if isinstance(item, tuple | list):
        children = tuple([flatten(child, leaves) for child in item])
        return Branch(type(item), tuple(range(len(item))), children)
    if isinstance(item, dict):
        return Branch(dict, tuple(item), tuple([flatten(v, leaves) for v in item.values()]))
    if item is None or isinstance(item, str):
        return Static(item)
    if isinstance(item, Static):
        return item
    leaves.append(item)
    return None


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if isinstance(tree, Static):
        return tree.value
    children = [unflatten(child, leaves) for child in tree.children]
    if tree.kind is dict:
        return dict(zip(tree.keys, children, strict=True))
    return tree.kind(*children) if hasattr(tree.kind, "_fields") else tree.kind(children)


def paths(tree: Tree, root: str) -> Iterator[str]:
    """A name for each leaf, written as the expression that reaches it."""
    if tree is None:
        yield root
    elif isinstance(tree, Branch):
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from paths(child, f"{root}[{key!r}]")


def leaves_like(tree: Tree, item: Any) -> list[Any] | None:
    """The leaves of `item` in the order of `tree`, or None if it has another structure."""
    if not isinstance(tree, Branch):
        return [item] if tree is None else []
    if not isinstance(item, dict if tree.kind is dict else tuple | list):
        return None
    if set(item if isinstance(item, dict) else range(len(item))) != set(tree.keys):
        return None
    leaves = []
    for key, child in zip(tree.keys, tree.children, strict=True):
        if (found := leaves_like(child, item[key])) is None:
            return None
        leaves += found
    return leaves
