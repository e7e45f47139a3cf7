"""Products of small integers, two at a time."""

from __future__ import annotations

import numpy as np

from ...device_names import CPU
from .. import ops
from ..builders.terms import Term
from ..ir import Graph, Node, Value
from .placement import Machine
from .rewriting import behind_views, operands_of, rewrite


def pair_small_integers(graph: Graph, machine: Machine) -> bool:
    """Halves the inner axis of each product that allows it, by putting two int16 in an int32."""
    return machine.multiplies_pairs and rewrite(graph, _pair)


def _pair(graph: Graph, node: Node) -> Value | None:
    if node.op != ops.MatMul() or node.device != CPU or node.output.dtype != np.int32:
        return None
    a, b = node.inputs
    depth = b.shape[-2]
    if not (isinstance(depth, int) and depth % 2 == 0 and _fits_int16(a) and _fits_int16(b)):
        return None

    def paired(x: Value, axis: int) -> Value:
        # An element's partner is half the axis away, so that both are read from dense runs.
        low, high = (Term(graph, x).narrow(axis, start, depth // 2) for start in (0, depth // 2))
        return (low.apply("bitwise_and", 0xFFFF) + high * 0x10000).value

    return graph.add(ops.MatMul(in_pairs=True), paired(a, -1), paired(b, -2))


def _fits_int16(value: Value) -> bool:
    """Small constants do, and bytes, and the difference of a byte and its zero point."""
    value = behind_views(value)
    if value.data is not None:
        return np.array_equal(value.data, value.data.astype(np.int16))
    return all(map(_is_byte, operands_of(value, "subtract") or [value]))


def _is_byte(value: Value) -> bool:
    value = behind_views(value)
    return isinstance(value.op, ops.Cast) and value.operands[0].dtype.itemsize == 1
