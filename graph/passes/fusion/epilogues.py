"""Fuses a pointwise loop into the matmul or convolution whose result it reads."""

from __future__ import annotations

from dataclasses import replace

from ....base.device_names import CPU
from ... import ops
from ...builders.rewriting import rewrite
from ...ir import Graph, Node, Value
from ...ops.fused import TakesEpilogue
from ...ops.quantized import QuantizedProduct


def fuse_epilogues(graph: Graph) -> bool:
    uses = graph.use_counts()

    def fuse(graph: Graph, node: Node) -> Value | None:
        op, result = node.op, node.output
        if not isinstance(op, ops.Fused) or not op.formula.is_pointwise:
            return None
        for position, value in enumerate(node.inputs):
            source = value.op
            if not isinstance(source, TakesEpilogue) or source.epilogue or uses[value] != 1:
                continue
            # Other kernels of the CPU write their sums where the result will be.
            converts = node.device != CPU or isinstance(source, QuantizedProduct)
            if (value.dtype == result.dtype or converts) and _covers(value, result):
                others = (other for other in node.inputs if other is not value)
                whole = replace(source, epilogue=op, position=position)
                assert value.node is not None
                with graph.at(value.node.location):
                    return graph.add(whole, *value.operands, *others)
        return None

    return rewrite(graph, fuse)


def _covers(value: Value, result: Value) -> bool:
    """Whether the kernel that makes `value` can write it where `result` will be."""
    # A matmul's symbolic count of columns may turn out to be 1 and broadcast, which strides cover.
    if isinstance(value.op, ops.MatMul) and not isinstance(value.shape[-1], int):
        return value.shape[:-1] == result.shape[:-1]
    return value.shape == result.shape
