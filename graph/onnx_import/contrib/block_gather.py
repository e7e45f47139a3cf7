"""ONNX Runtime's lookup in a table that is quantised in blocks. Only the rows found are widened."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....base.dtypes import is_low_bit, is_low_bit_float
from ... import symbolic as sym
from ...builders import build
from ...builders.low_bits import decoded
from ...builders.terms import Term
from ...shapes import require_broadcast_to
from ...symbolic import Int
from ..operators.checks import shaped_input
from ..operators.conversion import OperatorCall, converts
from .operands import require_block_size, unpacked


class _Format(NamedTuple):
    #: The axis that is cut into blocks, their length, and how many elements the axis has.
    axis: int
    block: Int
    size: Int
    #: How many elements each byte holds, along that axis.
    each: int = 1
    #: The zero point, unless the node has its own.
    zero: int = 0


@converts("com.microsoft::GatherBlockQuantized", as_stored=True)
def _gather_blocks(call: OperatorCall) -> Term:
    graph, data = call.graph, call.term(0)
    gathered = graph.axis(call.attribute("gather_axis", 0), data.rank)
    blocked, block, size, each, zero = _format(call, gathered)
    count, limit = sym.ceil_divide(size, block), data.shape[gathered]
    indices = Term(graph, build.as_indices(graph, call[1]))
    is_inside = (indices >= -limit) & (indices < limit)
    indices = is_inside.choose((indices < 0).choose(indices + limit, indices), 0)

    def by_element(table: Term, each: int) -> Term:
        """Returns the entry for each gathered element, from a table with one entry per block."""
        rows = indices // block if blocked == gathered else indices
        if is_low_bit_float(call[0].dtype):  # All rows may share one entry.
            rows = rows.apply("minimum", table.shape[gathered] - 1)
        found = _numbers(table.take(rows, gathered), each)
        if blocked == gathered:
            return found
        axis = blocked if blocked < gathered else blocked + indices.rank - 1
        return _repeated(found, axis, block, size)

    scales = by_element(_scales(call, blocked, count), 1).widened()
    levels = _numbers(data.take(indices, gathered), each).cast(scales.dtype)
    if call.optional(3):
        graph.require(int(call[3].dtype == data.dtype), "expected zero points of the data's dtype")
        shape = _with_size(data.shape, blocked, sym.ceil_divide(count, each))
        levels -= by_element(shaped_input(call, 3, *shape), each).cast(scales.dtype)
    elif zero:
        levels -= zero
    is_inside = is_inside.reshape(*indices.shape, *[1] * (data.rank - gathered - 1))
    return is_inside.choose(levels * scales, 0).stored(call[2].dtype)


def _format(call: OperatorCall, gathered: int) -> _Format:
    graph, data = call.graph, call[0]
    axis = graph.axis(call.attribute("quantize_axis", 1), data.rank)
    size, block, bits = (
        data.shape[axis],
        call.attribute("block_size", 128),
        call.attribute("bits", 4),
    )
    if is_low_bit_float(call[0].dtype):
        graph.require(int(not call.optional(3)), f"expected no zero points for {data.dtype}")
        if block == 0:
            return _Format(axis, sym.maximum(size, 1), size)
    require_block_size(call, block)
    if is_low_bit(data.dtype):
        return _Format(axis, block, size)
    graph.require(int(data.dtype == np.uint8), "expected uint8 or a low-bit type as input 0")
    graph.require(int(bits in (2, 4, 8)), "expected 2, 4 or 8 bits, got {}", bits)
    graph.require(int(gathered == 0), "expected gather_axis=0 for uint8, got {}", gathered)
    if bits < 8 and not 0 < axis == data.rank - 1:
        raise call.unsupported(f"{bits} bits in uint8 with quantize_axis={axis}")
    return _Format(axis, block, size * (8 // bits), each=8 // bits, zero=1 << (bits - 1))


def _scales(call: OperatorCall, axis: int, count: Int) -> Term:
    """Returns the input with the scales.

    Those for low-bit floats may broadcast on the other axes.
    """
    shape = _with_size(call[0].shape, axis, count)
    if is_low_bit_float(call[0].dtype) and call[2].rank == len(shape):
        require_broadcast_to(call.graph.require, call[2].shape, shape)
        shape = _with_size(call[2].shape, axis, count)
    return shaped_input(call, 2, *shape)


def _with_size(shape: sym.Shape, axis: int, *sizes: Int) -> sym.Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _numbers(x: Term, each: int) -> Term:
    """Returns the quantised numbers in `x`, unpacked from `each` to a byte."""
    return unpacked(decoded(x), 8 // each)


def _repeated(x: Term, axis: int, block: Int, size: Int) -> Term:
    """Repeats each entry of `axis` for all of its block. The last block may be short."""
    count = x.shape[axis]
    spaced = x.reshape(*_with_size(x.shape, axis, count, 1))
    blocks = spaced.expand(*_with_size(x.shape, axis, count, block))
    return blocks.reshape(*_with_size(x.shape, axis, count * block)).narrow(axis, 0, size)
