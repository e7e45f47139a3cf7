"""The masks and biases of ONNX Runtime's attention operators."""

from __future__ import annotations

import numpy as np

from ... import symbolic as sym
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ...symbolic import Int, Shape
from ..operators.checks import ranked_input, shaped_input
from ..operators.conversion import OperatorCall


def score_bias(
    call: OperatorCall, shape: Shape, dtype: np.dtype, *, mask: int, bias: int | None
) -> Term | None:
    """Returns what is added to attention scores of `shape`, for the node's mask and bias.

    `mask` and `bias` are positions of optional inputs. A masked key gets a finite bias, so a query
    always has a result.
    """
    graph, (batch, _, length, total) = call.graph, shape
    zero, result = Term.number(graph, 0, dtype), None
    if call.optional(mask):
        is_shown = _unpadded(call, mask, batch, length, total)
        result = is_shown.choose(zero, call.attribute("mask_filter_value", -10000.0))
    if call.attribute("unidirectional", 0):
        here = Term.positions(graph, length, 0, 2) + (total - length)
        result = (Term.positions(graph, total) <= here).choose(result or zero, np.finfo(dtype).min)
    if bias is not None and (given := given_bias(call, bias, shape, dtype)):
        result = given + result if result else given
    return result


def given_bias(call: OperatorCall, position: int, shape: Shape, dtype: np.dtype) -> Term | None:
    """Returns the optional input to add to scores of `shape`.

    Only its batch and heads broadcast.
    """
    if not call.optional(position):
        return None
    bias = shaped_input(call, position, *ranked_input(call, position, 4).shape[:2], *shape[2:])
    require_broadcast_to(call.graph.require, bias.shape, shape)
    return bias.cast(dtype)


def _unpadded(call: OperatorCall, position: int, batch: Int, length: Int, total: Int) -> Term:
    """Returns which keys the mask leaves visible, as [batch, 1, 1 or queries, keys]."""
    mask = call.term(position)
    if mask.rank == 2:
        # One column hides all keys alike, which is to hide none.
        is_column = sym.equal(mask.shape[1], 1)
        fits = sym.every(sym.equal(mask.shape[0], batch), sym.equal(mask.shape[1], total))
        message = f"expected the shape [{{}},{{}}] as input {position}"
        call.graph.require(sym.either(fits, is_column), message, batch, total)
        return mask.expand(batch, total).reshape(batch, 1, 1, total) + is_column > 0
    if mask.rank == 3:
        return (
            shaped_input(call, position, batch, length, total).reshape(batch, 1, length, total) > 0
        )
    if mask.rank == 4:  # The mask is for the longest sequence; this call uses a part.
        most = mask.shape[3]
        call.graph.require(sym.at_most(total, most), "the mask is for only {} tokens", most)
        call.graph.require(sym.at_most(length, total), "expected a key for each query")
        rows = shaped_input(call, position, batch, 1, most, most).narrow(2, total - length, length)
        return rows.narrow(3, 0, total) > 0
    return _between_ends(mask, batch, total)


def _between_ends(ends: Term, batch: Int, total: Int) -> Term:
    """Returns which keys are visible, for a mask that lists where each sequence ends.

    The starts may follow the ends. Or offsets may, which only matter to kernels that skip the
    padding.
    """
    graph, size = ends.graph, ends.value.size
    sizes = (sym.equal(size, n) for n in (batch, 2 * batch, 3 * batch + 2))
    message = "expected a mask of 2 to 4 axes, or the lengths of {} sequences"
    graph.require(sym.every(int(ends.rank == 1), sym.either(*sizes)), message, batch)

    def column(first: Int) -> Term:
        return ends.narrow(0, first, batch).cast(np.int64).reshape(batch, 1, 1, 1)

    keys = Term.positions(graph, total)
    if size == batch:
        return keys < column(0)
    has_starts = sym.equal(size, 2 * batch)
    return (keys < column(0)) & (keys >= column(has_starts * batch) * has_starts)
