"""Rewrites a matrix-vector product as a sum, where the matrix can then fuse."""

from __future__ import annotations

from ....base.device_names import CPU
from ... import ops
from ...builders import build
from ...builders.rewriting import behind_views, rewrite
from ...ir import Graph, Node, Value


def sum_products(graph: Graph) -> bool:
    uses = graph.use_counts()

    def is_only_for(node: Node, x: Value) -> bool:
        """Whether `x` is an elementwise result that nothing else reads."""
        while isinstance(x.op, ops.Reshape) and uses[x] == 1:
            [x] = x.operands
        readers = sum(behind_views(operand) is x for operand in node.inputs)
        return isinstance(x.op, ops.Elementwise | ops.Cast) and uses[x] == readers

    def as_sum(graph: Graph, node: Node) -> Value | None:
        if node.op != ops.MatMul() or node.device != CPU or node.output.rank != 2:
            return None
        (a, b), (rows, columns) = node.inputs, node.output.shape
        if columns == 1 and is_only_for(node, a):
            terms = build.apply(graph, "multiply", a, build.reshape(graph, b, (1, a.shape[1])))
            return build.reduce(graph, "add", terms, [1])
        if rows == 1 and is_only_for(node, b):
            terms = build.apply(graph, "multiply", build.reshape(graph, a, (b.shape[0], 1)), b)
            return build.reduce(graph, "add", terms, [0])
        return None

    return rewrite(graph, as_sum)
