"""Prepares matmuls for a GPU, where each launch costs and 16-bit floats are fast."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ...base.device_names import CPU
from .. import ops
from ..builders import build
from ..builders.rewriting import behind_views, in_dtype, pairs_of, rewrite
from ..ir import Graph, Node, Value, constant


def join_products(graph: Graph) -> bool:
    """Merges the matmuls of one operand by several constant matrices, with their biases."""
    uses, results = graph.use_counts(), set(graph.results)
    readers = {value: node for node in graph.nodes for value in node.inputs}
    layers: defaultdict[object, dict[Value, tuple[np.ndarray, ...]]] = defaultdict(dict)
    products: dict[Value, Node] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.MatMul) or node.device == CPU:
            continue
        (x, weights), value = node.inputs, node.output
        if weights.data is None or weights.rank != 2:
            continue
        arrays: tuple[np.ndarray, ...] = (weights.data,)
        reader = readers.get(value)
        if reader and uses[value] == len(reader.outputs) == 1 and reader.device == node.device:
            for _, bias in pairs_of(reader.output, "add"):
                if bias.data is not None and bias.shape == weights.shape[1:]:
                    value, arrays = reader.output, (weights.data, bias.data)
        if value not in results:
            layers[x, node.device, node.op.stored, len(arrays)][value] = arrays
            products[value] = node
    groups = {value: group for group in layers.values() if len(group) > 1 for value in group}
    joined: dict[Value, Value] = {}

    def join(graph: Graph, node: Node) -> Value | None:
        if (group := groups.get(node.output)) is None:
            return None
        if node.output not in joined:
            product, start = products[node.output], 0
            weights, *bias = (
                constant(np.concatenate(x, -1)) for x in zip(*group.values(), strict=True)
            )
            with graph.at(product.location):
                whole = graph.add(product.op, product.inputs[0], weights)
            whole = build.apply(graph, "add", whole, *bias) if bias else whole
            for value, (matrix, *_) in group.items():
                columns = {whole.rank - 1: (start, 1, matrix.shape[1])}
                joined[value] = graph.add(build.region(whole.shape, columns), whole)
                start += matrix.shape[1]
        return joined[node.output]

    return rewrite(graph, join)


def narrow_products(graph: Graph) -> bool:
    """Gives a GPU's matmul its operands in the 16-bit dtype that the program stores them in.

    A computed one is then rounded for all its readers, so that only the rounded form is stored.
    """
    narrowed: dict[Value, np.dtype] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul) and node.device != CPU and node.op.stored is not None:
            narrowed |= dict.fromkeys(map(behind_views, node.inputs), node.op.stored)

    def narrow(graph: Graph, node: Node) -> Value | None:
        op, dtype = node.op, narrowed.get(node.output)
        result = None
        if isinstance(op, ops.MatMul) and node.device != CPU and op.stored is not None:
            result = graph.add(op, *(in_dtype(graph, x, op.stored) for x in node.inputs))
        is_widened = isinstance(op, ops.Cast) and node.inputs[0].dtype == dtype
        if dtype is None or is_widened or node.device in (CPU, None):
            return result
        if isinstance(op, ops.Attention):
            op = replace(op, stored=dtype)
        rounded = build.cast(graph, result or graph.add(op, *node.inputs), dtype)
        return build.cast(graph, rounded, node.output.dtype)

    return rewrite(graph, narrow)
