"""Tensors of strings, which a graph holds as codes. Here they are moved and compared."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....base.dtypes import STRING_CODE
from ... import ops
from ...builders.terms import Term
from ...ir import Value
from .conversion import OperatorCall, all_results, converts_strings

_MOVING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice"),
    *("Split", "Gather", "GatherElements", "GatherND", "Compress"),
    "ai.onnx.ml::ArrayFeatureExtractor",
)
#: By operator, the inputs that hold the strings, where that is not just the first.
_STRING_INPUTS = {"Concat": slice(None), "Equal": slice(None), "Where": slice(1, None)}


def class_labels(call: OperatorCall, strings: Sequence[str], indices: Term) -> Term:
    """Returns the tensor `strings[indices]`.

    The strings must come from an attribute of the node.
    """
    table = Term(call.graph, call.constant(np.array(strings, object)))
    return from_codes(codes_of(table).take(indices, 0))


def codes_of(strings: Term) -> Term:
    """Returns the strings' codes as int64, which are equal where the strings are."""
    return strings.then(ops.Bitcast(np.dtype(np.int64)))


def from_codes(codes: Term) -> Term:
    return codes.then(ops.Bitcast(STRING_CODE))


@converts_strings("Equal", "Shape", "Size")
def _on_codes(call: OperatorCall) -> list[Term]:
    positions = range(len(call.node.inputs))
    holding = positions[_STRING_INPUTS.get(call.node.operator, slice(1))]

    def operand(position: int) -> Value | None:
        if position not in holding:
            return call.optional(position)
        x = Term(call.graph, call.tensor(position))
        call.graph.require(int(x.dtype == STRING_CODE), f"expected strings as input {position}")
        return codes_of(x).value

    return all_results(call.with_inputs(*map(operand, positions)), call.node.operator)


@converts_strings(*_MOVING, "Concat", "Where")
def _move(call: OperatorCall) -> list[Term]:
    return list(map(from_codes, _on_codes(call)))
