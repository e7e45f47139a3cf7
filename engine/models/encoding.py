"""Strings, lists, dicts and None as the tensors that a model's graph takes and gives.

`Port.parts` names those tensors, and `graph/onnx_import/values/ports.py` is the graph's side.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.dtypes import STRING_CODE
from ...descriptors import TABLE_HEAD, Descriptor, Port
from ...errors import InputError
from ...graph.string_codes import StringCodes
from .frontend import as_model_input

# A sequence's ranks travel as the bits of one integer.
_MOST_RANK = 32

_Parts = Iterator[np.ndarray]
_Decoder = Callable[[_Parts, StringCodes], Any]


class Codec:
    """The encoder of one model's inputs and the decoder of its outputs. Any thread may use it."""

    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._inputs, self._decoders = inputs, [_DECODERS[port.containers] for port in outputs]
        vocabulary = max((port.vocabulary for port in (*inputs, *outputs)), key=len)
        self._strings = StringCodes(vocabulary)

    def encode(self, items: Sequence[Any]) -> list[Any]:
        pairs = zip(self._inputs, items, strict=True)
        return [part for port, item in pairs for part in self._encoded(port, item)]

    def decode(self, result: Any) -> Any:
        """Returns the model's outputs from the graph's tensors: one value, or a tuple."""
        parts, items = iter(result if type(result) is tuple else (result,)), []
        for decoder in self._decoders:
            items.append(decoder(parts, self._strings))
        return items[0] if len(items) == 1 else tuple(items)

    def _encoded(self, port: Port, item: object) -> list[Any]:
        match port.containers:
            case ["optional", *_]:
                element = _placeholder(port.element) if item is None else item
                return [np.array(item is not None), *self._encoded(port.element, element)]
            case ["seq"] if isinstance(item, list | tuple):
                # As in ONNX Runtime, the declared shape binds none of them.
                element = replace(port.element, shape=None)
                tensors = [self._on_host(element, x) for x in item]
                return _packed(port, tensors)
            case ["map"] if isinstance(item, Mapping):
                keys = self._on_host(Port(port.name, port.key, (None,)), list(item))
                values = self._on_host(Port(port.name, port.dtype, (None,)), [*item.values()])
                order = np.argsort(keys.view(np.int64))
                return [keys[order], values[order]]
            case []:
                return [self._tensor(port, item)]
        raise InputError(f'input "{port.name}": expected {port}, got {type(item).__name__}')

    def _on_host(self, port: Port, item: object) -> np.ndarray:
        if not isinstance(array := self._tensor(port, item), np.ndarray):
            raise InputError(f'input "{port.name}": expected arrays in the memory of the host')
        return array

    def _tensor(self, port: Port, item: object) -> Any:
        if port.dtype != object:
            return as_model_input(port, item)
        if isinstance(item, Descriptor):
            return type(item)(item.shape, STRING_CODE)
        strings = as_strings(port, item)
        flat = strings.ravel().tolist()
        if not set(map(type, flat)) <= {str}:
            flat = [_as_text(port, element) for element in flat]
        return self._strings.encode(flat).reshape(strings.shape).view(STRING_CODE)


def as_strings(port: Port, item: object) -> np.ndarray:
    """Returns a string input as an array of the port's shape. Its elements are not checked."""
    try:
        array = np.asarray(item, None if hasattr(item, "__array__") else object)
    except (TypeError, ValueError) as error:
        raise InputError(f'input "{port.name}": expected {port}, but: {error}') from error
    if array.dtype.kind not in "OSTU" or (port.shape and not port.fits(array.shape)):
        came = Port(port.name, array.dtype, array.shape)
        raise InputError(f'input "{port.name}": expected {port}, got {came}')
    return array


def _as_text(port: Port, element: Any) -> str:
    # A column of a data frame marks gaps with NaN or None, which ONNX Runtime spells out.
    if isinstance(element, str | numbers.Number | None):
        return str(element)
    try:
        return str(element, "utf-8")
    except (TypeError, ValueError):
        raise InputError(f'input "{port.name}": expected strings, got {element!r:.60}') from None


def _placeholder(port: Port) -> object:
    """Returns a value to pass as the element of an empty optional."""
    if port.containers:
        return []
    declared = (None,) if port.shape is None else port.shape
    shape = [size if isinstance(size, int) else 0 for size in declared]
    return np.broadcast_to(np.zeros((), str if port.dtype == object else port.dtype), shape)


def _packed(port: Port, tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns a sequence of tensors as its elements, its table of shapes and its bits of ranks."""
    ranks = {x.ndim for x in tensors}
    if (most := max(ranks, default=0)) > _MOST_RANK:
        raise InputError(f'input "{port.name}": expected at most {_MOST_RANK} axes, got {most}')
    table, offset = np.zeros((len(tensors), TABLE_HEAD + most), np.int64), 0
    for row, x in zip(table, tensors, strict=True):
        row[: TABLE_HEAD + x.ndim] = offset, x.ndim, *x.shape
        offset += x.size
    nothing = np.empty(0, port.parts(is_input=True)[0].dtype)
    elements = np.concatenate([nothing, *(x.ravel() for x in tensors)])
    return [elements, table, np.array(sum(1 << rank for rank in ranks), np.int64)]


def _tensor(parts: _Parts, strings: StringCodes) -> np.ndarray:
    x = next(parts)
    return strings.decode(x["string"]) if x.dtype.names else x


def _sequence(parts: _Parts, strings: StringCodes) -> list[np.ndarray]:
    elements, table = _tensor(parts, strings), next(parts)
    shapes = ((offset, sizes[:rank]) for offset, rank, *sizes in table.tolist())
    return [elements[start : start + math.prod(shape)].reshape(shape) for start, shape in shapes]


def _map(parts: _Parts, strings: StringCodes) -> dict[Any, Any]:
    keys, values = _tensor(parts, strings), _tensor(parts, strings)
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def _maps(parts: _Parts, strings: StringCodes) -> list[dict[Any, float]]:
    keys, values = _tensor(parts, strings).tolist(), next(parts)
    # Each `zip` takes one row. A list for each would cause full garbage collections.
    flat = iter(values.ravel().tolist())
    return [dict(zip(keys, flat)) for _ in range(len(values))]  # noqa: B905


def _optional(decoder: _Decoder, count: int, parts: _Parts, strings: StringCodes) -> Any:
    """Decodes an optional. Its element has `count` parts, which an empty one has too."""
    is_present, *element = itertools.islice(parts, 1 + count)
    return decoder(iter(element), strings) if is_present else None


# The decoder for each nesting of containers. Each takes its own parts from those of all outputs.
_DECODERS: dict[tuple[str, ...], _Decoder] = {
    (): _tensor,
    ("seq",): _sequence,
    ("map",): _map,
    ("seq", "map"): _maps,
    ("optional",): functools.partial(_optional, _tensor, 1),
    ("optional", "seq"): functools.partial(_optional, _sequence, 2),
}
