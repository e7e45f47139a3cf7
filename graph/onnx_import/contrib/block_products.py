"""`MatMulNBits`: floats times weights of a few bits, whose blocks each have a scale."""

from __future__ import annotations

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...ir import constant
from ...shapes import require_broadcast_to
from ..operators.conversion import OperatorCall, converts
from ..operators.quantization import reshaped
from .operands import require_block_size, unpacked

# The `accuracy_level` that lets activations be rounded to int8.
_IN_BYTES = 4


@converts("com.microsoft::MatMulNBits")
def _product(call: OperatorCall) -> Term:
    graph, x = call.graph, call.term(0)
    depth, columns, block = (call.attribute(name) for name in ("K", "N", "block_size"))
    if (bits := call.attribute("bits", 4)) not in (2, 4, 8):
        raise call.unsupported(f"bits={bits}; expected 2, 4 or 8")
    if call.attribute("weight_prepacked", 0):
        raise call.unsupported("weights that are packed for a GPU")
    require_block_size(call, block)
    graph.require(int(x.rank > 0 and x.dtype == np.float32), "expected floats as input 0")

    count = -(-depth // block)
    levels = unpacked(_shaped(call, 1, np.uint8, columns, count, block * bits // 8), bits)
    scales, zeros = _shaped(call, 2, np.float32, columns, count), _zeros(call, columns, count, bits)
    if order := call.optional_term(4):
        levels = levels.reshape(columns, count * block).narrow(1, 0, depth)
        graph.require(sym.at_most(depth, order.value.size), "expected {} indices as input 4", depth)
        order = order.reshape(order.value.size).narrow(0, 0, depth)
        scales, zeros = scales.take(order, 1), zeros.take(order, 1)
    else:
        scales, zeros = (part.reshape(columns, count, 1) for part in (scales, zeros))
    if zeros.dtype == np.uint8:
        centred = (levels.cast(np.int32) - zeros.cast(np.int32)).cast(np.float32)
    else:
        centred = levels.cast(np.float32) - zeros
    weights = (centred * scales).reshape(columns, sym.product(levels.shape[1:])).narrow(1, 0, depth)

    rounds = call.attribute("accuracy_level", 0) == _IN_BYTES
    product = ops.MatMul(rounds_in=block if rounds else 0, stored=call.stored)
    rows = x.reshape(1, *x.shape) if x.rank == 1 else x
    result = rows.then(product, weights.transpose(1, 0)).reshape(*x.shape[:-1], columns)
    if bias := call.optional_term(5):
        require_broadcast_to(graph.require, bias.shape, (columns,))
        result += bias
    return result


def _shaped(call: OperatorCall, position: int, dtype: type, *shape: int) -> Term:
    x, size = call.term(position), sym.product(shape)
    message = f"expected {{}} elements of {np.dtype(dtype)} as input {position}"
    call.graph.require(
        sym.every(int(x.dtype == dtype), sym.equal(x.value.size, size)), message, size
    )
    return reshaped(x, *shape)


def _zeros(call: OperatorCall, columns: int, count: int, bits: int) -> Term:
    """Returns the zero point of each block: as bytes, unless the model has floats."""
    if (given := call.optional(3)) is None:
        return Term(
            call.graph, constant(np.broadcast_to(np.uint8(1 << bits - 1), (columns, count)))
        )
    if given.dtype != np.uint8:
        return _shaped(call, 3, np.float32, columns, count)
    packed = _shaped(call, 3, np.uint8, columns, -(-count * bits // 8))
    return unpacked(packed, bits).narrow(1, 0, count)
