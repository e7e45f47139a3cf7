"""Writes ops in terms of simpler ones: for a device that lacks their kernels, or to fuse."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...base.device_names import CPU
from .. import ops
from ..builders import build, complex_numbers, spatial
from ..builders.formats import NHWC
from ..builders.rewriting import node_pass, rewrite
from ..ir import Graph, Node, Value
from ..ops.sliding import Convolution, Pooling
from ..ops.ufuncs import UfuncCall
from .placement import Machine


def _is_expandable(node: Node) -> bool:
    if isinstance(node.op, UfuncCall):
        return complex_numbers.has_rule(node.op.loops[0].ufunc, node.inputs)
    return isinstance(node.op, Convolution | Pooling | ops.FindExtreme)


def with_expansions(machine: Machine) -> Machine:
    """Returns `machine`, with the ops that `expand_off_cpu` expands counted as having kernels."""

    def has_kernel(node: Node, device: str) -> bool:
        return _is_expandable(node) or machine.has_kernel(node, device)

    return replace(machine, has_kernel=has_kernel)


def split_complex(graph: Graph) -> bool:
    """Splits complex arithmetic on the CPU into real and imaginary parts, where those fuse."""
    calls = {x for x in graph.nodes if isinstance(x.op, UfuncCall) and _is_expandable(x)}
    read = {x.node for node in calls for x in node.inputs}

    def split(graph: Graph, node: Node) -> Value | None:
        if node not in calls:
            return None
        assert isinstance(node.op, UfuncCall)
        ufunc, is_chained = node.op.loops[0].ufunc, any(map(_is_in_parts, node.inputs))
        if not (
            is_chained or node in read or node.output.size == 1 or ufunc in (np.exp, np.absolute)
        ):
            return None
        return complex_numbers.in_parts(graph, ufunc, node.inputs)

    return rewrite(graph, split)


def _is_in_parts(value: Value) -> bool:
    return isinstance(value.op, ops.Bitcast) and isinstance(value.operands[0].op, ops.Concat)


@node_pass
def expand_off_cpu(graph: Graph, node: Node) -> Value | None:
    op = node.op
    if node.device == CPU or not _is_expandable(node):
        return None
    if isinstance(op, UfuncCall):
        return complex_numbers.in_parts(graph, op.loops[0].ufunc, node.inputs)
    if isinstance(op, ops.FindExtreme):
        return build.find_extreme_by_reductions(graph, op, *node.inputs)
    if isinstance(op, Pooling):
        return spatial.pool_by_reduction(graph, op, *node.inputs)
    assert isinstance(op, Convolution)
    image, weights = (spatial.loaded(graph, value) for value in node.inputs[:2])
    result = spatial.convolve_by_product(
        graph, image, weights, node.inputs[2], op.motion, op.groups
    )
    return NHWC.store(graph, result)
