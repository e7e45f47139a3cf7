"""Takes large arguments in Fortran order as transposes, so that loops follow their memory."""

from __future__ import annotations

import numpy as np

from ...base.abi import LEAST_FORTRAN_BYTES, MemoryOrder
from .. import ops
from .. import symbolic as sym
from ..ir import Graph, Node, Value


def transpose_inputs(graph: Graph) -> bool:
    read = {read.argument for read in graph.shapes.reads}
    views = []
    for position, source in enumerate(graph.inputs):
        value, array = source.value, source.example
        is_pinned = source.strides or position in graph.updates or position in read
        if value.rank < 2 or is_pinned or not isinstance(array, np.ndarray):
            continue
        source.order = MemoryOrder.C
        if array.flags.fnc and array.flags.aligned and array.nbytes >= LEAST_FORTRAN_BYTES:
            source.order, source.example = MemoryOrder.FORTRAN, array.T
            source.value = Value(value.dtype, value.shape[::-1])
            value.node = Node(_reversal(value), (source.value,), f'input "{source.name}"')
            value.node.outputs = (value,)
            views.append(value.node)
    graph.nodes[:0] = views
    return bool(views)


def transpose_outputs(graph: Graph) -> bool:
    """Returns results in Fortran order where NumPy does, if that saves a copy."""
    for index, condition in graph.fortran_conditions.items():
        value, orders = graph.outputs[index], {n: graph.inputs[n].order for n in condition}
        holds = all((orders[n] is MemoryOrder.FORTRAN) == condition[n] for n in condition)
        is_free = index not in graph.aliases and not sym.is_data_dependent(*value.shape)
        if holds and is_free and value.op == _reversal(value):
            [graph.outputs[index]] = value.operands
            graph.fortran_outputs.add(index)
    return bool(graph.fortran_outputs)


def _reversal(value: Value) -> ops.Transpose:
    return ops.Transpose(tuple(reversed(range(value.rank))))
