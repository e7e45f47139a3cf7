"""The strings in a model. A graph holds each as its *code*, which is its position among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....descriptors import Port

if TYPE_CHECKING:
    from .reader import SourceGraph

#: What ai.onnx.ml's encoders give for a key that they lack, unless they have a default.
UNUSED = "_Unused"


def vocabulary_of(graph: SourceGraph, inputs: Sequence[Port]) -> tuple[str, ...]:
    """It is empty only if no tensor of the model can hold strings."""
    strings = [text for item in _candidates(graph) for text in _strings_in(item)]
    has_any = strings or any(port.has_strings for port in inputs)
    return tuple(sorted({*strings, UNUSED})) if has_any else ()


def _candidates(graph: SourceGraph) -> Iterator[Any]:
    yield from graph.constants.values()
    for node in graph.all_nodes():
        for name, value in node.attributes.items():
            # Other attributes, such as `mode`, use strings as options.
            if "string" in name or isinstance(value, np.ndarray):
                yield value
            yield from getattr(value, "constants", {}).values()


def _strings_in(item: Any) -> list[str]:
    if isinstance(item, np.ndarray):
        return list(item.flat) if item.dtype == object else []
    return [text for text in (item if isinstance(item, list) else [item]) if isinstance(text, str)]
