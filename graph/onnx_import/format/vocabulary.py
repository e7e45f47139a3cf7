"""The strings in a model. A graph holds each as its *code*, which is its position among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ....descriptors import Port
from .source import SourceGraph, SourceNode
from .types import STRING

#: What ai.onnx.ml's encoders give for a key that they lack, unless they have a default.
UNUSED = "_Unused"

_MAKERS = "StringConcat", "StringNormalizer", "StringSplit", "com.microsoft::Tokenizer"


def makes_strings(node: SourceNode) -> bool:
    """Whether the node may give strings that neither the model nor the call has."""
    is_spelling = node.operator == "Cast" and np.array_equal(node.attributes.get("to", 0), STRING)
    return is_spelling or node.operator in _MAKERS


def vocabulary_of(graph: SourceGraph, inputs: Sequence[Port]) -> tuple[str, ...]:
    """Returns the model's strings, sorted. They are empty only if no tensor can hold strings."""
    strings = [text for item in _candidates(graph) for text in _strings_in(item)]
    has_any = strings or any(port.has_strings for port in inputs)
    has_any = has_any or any(map(makes_strings, graph.all_nodes()))
    return tuple(sorted({*strings, UNUSED})) if has_any else ()


def _candidates(graph: SourceGraph) -> Iterator[object]:
    yield from graph.constants.values()
    for node in graph.all_nodes():
        for name, value in node.attributes.items():
            # Other attributes, such as `mode`, use strings as options.
            if "string" in name or isinstance(value, np.ndarray):
                yield value
            yield from getattr(value, "constants", {}).values()


def _strings_in(item: object) -> list[str]:
    if isinstance(item, np.ndarray):
        return list(item.flat) if item.dtype == object else []
    return [text for text in (item if isinstance(item, list) else [item]) if isinstance(text, str)]
