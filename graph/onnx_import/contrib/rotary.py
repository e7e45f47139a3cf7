"""ONNX Runtime's rotary embedding, which looks its angles up by position."""

from __future__ import annotations

from ... import symbolic as sym
from ...builders.attention import rotate, split_heads
from ...builders.terms import Term
from ..operators.checks import rows_at, shaped_input
from ..operators.conversion import OperatorCall, converts


@converts("com.microsoft::RotaryEmbedding", as_stored=True)
def _rotary_embedding(call: OperatorCall) -> Term:
    graph, x, positions = call.graph, call.term(0), call.term(1)
    if (scale := call.attribute("scale", 1.0)) != 1:
        raise call.unsupported(f"scale={scale}; expected 1")
    graph.require(int(x.rank in (3, 4)), "expected 3 or 4 axes, got {}", x.rank)
    batch, length, half = x.shape[0], x.shape[-2], call[2].shape[-1]
    turning = call.attribute("rotary_embedding_dim", 0)
    if x.rank == 3:
        heads = call.attribute("num_heads", 0)
        x = split_heads(x, heads if heads or turning else x.shape[2] // (2 * half))
    turning = turning or x.shape[3]
    graph.require(sym.equal(2 * half, turning), "expected {} angles, got {}", turning // 2, half)
    if positions.rank < 2:  # The position is that of the first token.
        first = shaped_input(call, 1, *[1] * positions.rank)
        positions = Term.positions(graph, length, 1, 2) + first
    else:
        positions = shaped_input(call, 1, batch, length)
    turned = rotate(
        x.widened(),
        *angles_at(call, 2, positions),
        heads_axis=2 if call[0].rank == 3 else 1,
        is_interleaved=bool(call.attribute("interleaved", 0)),
    )
    return turned.stored(x.dtype).reshape(*call[0].shape)


def angles_at(call: OperatorCall, table_position: int, positions: Term) -> tuple[Term, Term]:
    """Returns the cosines and sines at `positions`, from input `table_position` and the next."""
    cosines = call.term(table_position)
    call.graph.require(int(cosines.rank == 2), f"expected a matrix as input {table_position}")
    sines = shaped_input(call, table_position + 1, *cosines.shape)
    return rows_at(cosines, positions).widened(), rows_at(sines, positions).widened()
