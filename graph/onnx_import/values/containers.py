"""Values that are not tensors. One has a name in a model, but only its parts enter a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ....base.dtypes import STRING_CODE
from ...builders import build
from ...ir import Graph, Value, constant
from ...symbolic import Int, Shape


class Container:
    #: What error messages call this kind of value.
    noun: ClassVar[str]


Item: TypeAlias = Value | Container


@dataclass(frozen=True, eq=False)
class OptionalItem(Container):
    """An ONNX optional.

    Where it is empty, `item` is a placeholder, or None if it is always empty.
    """

    present: Int
    item: Item | None

    noun = "an optional"


@dataclass(frozen=True, eq=False)
class Map(Container):
    """An ONNX map, as a vector of keys and one of values. Integer keys ascend."""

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
    """Returns the element of an optional, checked to be present, and any other item as it is."""
    if not isinstance(item, OptionalItem):
        return item
    graph.require(item.present, "expected an element in the optional, but it is empty")
    assert item.item is not None
    return item.item


def as_optional(item: Item) -> OptionalItem:
    return item if isinstance(item, OptionalItem) else OptionalItem(1, item)


def flag_of(graph: Graph, optional: OptionalItem) -> Value:
    """Returns whether an optional has an element, as a boolean tensor."""
    return build.cast(graph, build.scalars(graph, [optional.present]), bool)


def zeros(graph: Graph, shape: Shape, dtype: DTypeLike) -> Value:
    return build.expand(graph, constant(np.zeros((), dtype)), shape)
