"""A model's inputs from the tensors that a call passes for them, and its outputs as such tensors.

`Port.parts` names those tensors, and `engine/models/encoding.py` makes and reads them.
"""

from __future__ import annotations

from collections.abc import Iterator

from ....base.dtypes import STRING_CODE
from ....descriptors import TABLE_HEAD, Port
from ....errors import UnsupportedError
from ...builders import build
from ...contents import integers
from ...ir import Graph, Value
from .containers import (
    Item,
    Map,
    Maps,
    OptionalItem,
    as_optional,
    flag_of,
    noun_of,
    unwrapped,
    zeros,
)
from .sequences import PackedSequence, TensorSequence


def input_from_parts(graph: Graph, port: Port, parts: Iterator[Value]) -> Item:
    match port.containers:
        case ["optional", *_]:
            [present] = integers(graph, next(parts), "an optional's flag")
            return OptionalItem(present, input_from_parts(graph, port.element, parts))
        case ["map"]:
            keys, values = next(parts), next(parts)
            return Map(keys, build.reshape(graph, values, keys.shape))
        case ["seq"]:
            elements, table = next(parts), next(parts)
            bits = graph.shapes.guard(integers(graph, next(parts), "a sequence's ranks")[0])
            ranks = [rank for rank in range(bits.bit_length()) if bits >> rank & 1]
            count, patterns = table.shape[0], frozenset((None,) * rank for rank in ranks)
            # A loop over an empty sequence still needs some rank for its body.
            width = TABLE_HEAD + max(ranks, default=len(port.shape or [None]))
            table = build.reshape(graph, table, (count, width))
            return PackedSequence(elements, elements.size, table, count, patterns)
    return next(parts)


def output_parts(graph: Graph, port: Port, item: Item) -> list[Value]:
    if port.containers[:1] == ("optional",):
        optional = as_optional(item)
        if optional.item is None:
            parts = [zeros(graph, (0,), bool) for _ in port.element.parts(is_input=False)]
        else:
            parts = output_parts(graph, port.element, optional.item)
        return [flag_of(graph, optional), *parts]
    # An optional that declares no type might be empty.
    item = item if port.dtype is None else unwrapped(graph, item)
    match port.containers, item:
        case (), Value() if item.dtype != STRING_CODE or not port.is_numeric:
            return [item]
        case (["map"], Map(keys, values)) | (["seq", "map"], Maps(keys, values)):
            return [keys, values]
        case ["seq"], TensorSequence():
            packed = item.packed(graph)
            elements = build.narrow(graph, packed.elements, 0, 0, packed.used)
            return [elements, build.narrow(graph, packed.table, 0, 0, packed.count)]
    expected = port.type if port.containers else "a tensor"
    raise UnsupportedError(
        f'output "{port.name}": expected {expected}, got {noun_of(item)}; '
        "declare its type in the model"
    )
