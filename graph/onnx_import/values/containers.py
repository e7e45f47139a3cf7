"""Values that are not tensors. One has a name in a model, but only its parts enter a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ....base.dtypes import STRING_CODE
from ...builders import build
from ...ir import Graph, Value, constant
from ...symbolic import Int, Shape


class Container:
    #: For messages.
    noun: ClassVar[str]


Item: TypeAlias = Value | Container


@dataclass(frozen=True, eq=False)
class OptionalItem(Container):
    """An optional. Where it is empty, `item` is a placeholder, or None if it always is."""

    present: Int
    item: Item | None

    noun = "an optional"


@dataclass(frozen=True, eq=False)
class Map(Container):
    """Two vectors. Integer keys ascend."""

    keys: Value
    values: Value

    noun = "a map"


@dataclass(frozen=True, eq=False)
class Maps(Container):
    """A sequence of maps that share a vector of keys. Each has a row of `values`."""

    keys: Value
    values: Value

    noun = "a sequence of maps"


def noun_of(item: Item) -> str:
    if isinstance(item, Container):
        return item.noun
    return "strings" if item.dtype == STRING_CODE else "a tensor"


def unwrapped(graph: Graph, item: Item) -> Item:
    """What an optional holds, and anything else as it is."""
    if not isinstance(item, OptionalItem):
        return item
    graph.require(item.present, "expected an element in the optional, but it is empty")
    assert item.item is not None
    return item.item


def as_optional(item: Item) -> OptionalItem:
    return item if isinstance(item, OptionalItem) else OptionalItem(1, item)


def flag_of(graph: Graph, optional: OptionalItem) -> Value:
    """Whether it has an element, as a tensor."""
    return build.cast(graph, build.scalars(graph, [optional.present]), bool)


def zeros(graph: Graph, shape: Shape, dtype: Any) -> Value:
    return build.expand(graph, constant(np.zeros((), dtype)), shape)
