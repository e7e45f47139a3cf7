"""Calls NumPy's inner loops for the functions that they compute faster than a fused loop."""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.introspect import opt_func_info

from ...base.device_names import CPU
from .. import ops
from ..builders.rewriting import node_pass
from ..ir import Graph, Node, Value
from ..ops.elementwise import LIBRARY_CALL
from ..ops.ufuncs import InnerLoop, UfuncCall

# With AVX-512, NumPy computes these from lookup tables held in registers.
_FASTER_IF_DISPATCHED = {"power", "log2", "log10", "exp2"}


@node_pass
def borrow_loops(graph: Graph, node: Node) -> Value | None:
    op, result = node.op, node.output
    if not isinstance(op, ops.Elementwise) or node.device != CPU or result.size == 1:
        return None
    if result.dtype not in (np.float32, np.float64) or not _is_faster(op.function, result.dtype):
        return None
    dtypes = (result.dtype,) * (len(node.inputs) + 1)
    loop = InnerLoop.find(getattr(np, op.function), dtypes)
    assert loop is not None
    return graph.add(UfuncCall((loop,), (result.type,), (0,) * len(dtypes)), *node.inputs)


@functools.cache
def _is_faster(function: str, dtype: np.dtype) -> bool:
    if function not in _FASTER_IF_DISPATCHED:
        return ops.FUNCTIONS[function].cost == LIBRARY_CALL
    loops = opt_func_info(f"^{function}$", dtype.name).get(function, {}).values()
    return any(not loop["current"].startswith("baseline") for loop in loops)
