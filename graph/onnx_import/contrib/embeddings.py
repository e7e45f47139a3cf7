"""BERT's first layer: the layer norm of a sum of embeddings."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ..operators.checks import rows_at, shaped_input
from ..operators.conversion import OperatorCall, converts
from .operands import grid_at

# The inputs that hold parameters. The quantised operator has a scale and a zero point for each.
_WORDS, _POSITIONS, _SEGMENTS, _GAIN, _SHIFT = range(2, 7)
_FIRST_SCALE, _FIRST_ZERO = 8, 13

#: Makes floats of some elements of the parameter at a position.
_Decoder = Callable[[Term, int], Term]


@converts("com.microsoft::EmbedLayerNormalization", as_stored=True)
def _embed(call: OperatorCall) -> list[Term]:
    def decode(x: Term, position: int) -> Term:
        return x.widened()

    total, dtype = _total(call, decode, call.optional_term(8)), call[_WORDS].dtype
    return [_normalized(call, decode, total).stored(dtype), _lengths(call), total.stored(dtype)]


@converts("com.microsoft::QEmbedLayerNormalization", as_stored=True)
def _embed_quantized(call: OperatorCall) -> list[Term]:
    def decode(levels: Term, position: int) -> Term:
        scale, zero = (call[first + position - _WORDS] for first in (_FIRST_SCALE, _FIRST_ZERO))
        return grid_at(call.with_inputs(scale, zero), 0, levels.dtype).dequantize(levels)

    return [_normalized(call, decode, _total(call, decode, None)), _lengths(call)]


def _total(call: OperatorCall, decode: _Decoder, positions: Term | None) -> Term:
    graph, words = call.graph, call.term(0)
    graph.require(int(words.rank == call[_WORDS].rank == 2), "expected matrices as inputs 0 and 2")
    length, width = words.shape[1], call[_WORDS].shape[1]

    def table(position: int) -> Term:
        return shaped_input(call, position, call[position].shape[0], width)

    if positions:
        require_broadcast_to(graph.require, positions.shape, words.shape)
        places = rows_at(table(_POSITIONS), positions)
    else:
        most = call[_POSITIONS].shape[0]
        graph.require(sym.at_most(length, most), "expected at most {} tokens, got {}", most, length)
        places = table(_POSITIONS).narrow(0, 0, length)
    total = decode(rows_at(table(_WORDS), words), _WORDS) + decode(places, _POSITIONS)
    if call.optional(1):
        segments = rows_at(table(_SEGMENTS), shaped_input(call, 1, *words.shape))
        total = total + decode(segments, _SEGMENTS)
    return total.reshape(*words.shape, width)


def _normalized(call: OperatorCall, decode: _Decoder, total: Term) -> Term:
    gain, shift = (decode(shaped_input(call, at, total.shape[2]), at) for at in (_GAIN, _SHIFT))
    return total.then(ops.LayerNorm((2,), call.attribute("epsilon", 1e-12))) * gain + shift


def _lengths(call: OperatorCall) -> Term:
    """Returns each sequence's count of unmasked tokens: 0 without a mask, as in ONNX Runtime."""
    if not call.optional(7):
        return Term.number(call.graph, 0, np.int32).expand(call[0].shape[0])
    is_shown = shaped_input(call, 7, *call[0].shape).apply("equal", 1)
    return is_shown.cast(np.int32).reduce("add", [1], keep=False)
