"""Recognises layer norm, softmax and GELU where they are spelled out in small ops."""

from __future__ import annotations

import math

from .. import ops
from ..builders import build
from ..builders.rewriting import is_near, node_pass, operands_of, pairs_of, scalar_of
from ..ir import Graph, Node, Value


@node_pass
def find_layer_norm(graph: Graph, node: Node) -> Value | None:
    """Matches `d / sqrt(mean(d * d) + epsilon)`, where `d = x - mean(x)`."""
    for centred, deviation in _quotients(node.output):
        for x, mean in pairs_of(centred, "subtract"):
            op = mean.op
            if not (isinstance(op, ops.Reduce) and op.mean and mean.operands == (x,)):
                continue
            for padded in operands_of(deviation, "sqrt"):
                for variance, term in pairs_of(padded, "add"):
                    if (
                        (epsilon := scalar_of(term)) is not None
                        and variance.op == op
                        and operands_of(variance.operands[0], "multiply") == (centred, centred)
                        and x.shape == node.output.shape
                    ):
                        return graph.add(ops.LayerNorm(op.axes, epsilon), x)
    return None


@node_pass
def find_softmax(graph: Graph, node: Node) -> Value | None:
    """Matches `e / sum(e)`, where `e = exp(x - max(x))`."""
    for weights, total in _quotients(node.output):
        for shifted in operands_of(weights, "exp"):
            for x, peak in pairs_of(shifted, "subtract"):
                if (
                    isinstance(op := peak.op, ops.Reduce)
                    and (op.function, peak.operands) == ("maximum", (x,))
                    and (total.op, total.operands) == (ops.Reduce("add", op.axes), (weights,))
                    and x.shape == node.output.shape
                ):
                    return graph.add(ops.Softmax(op.axes), x)
    return None


@node_pass
def find_gelu(graph: Graph, node: Node) -> Value | None:
    """Matches `x * 0.5 * (1 + erf(x / sqrt(2)))`, with the factors in any order."""
    for product, third in pairs_of(node.output, "multiply"):
        for first, second in pairs_of(product, "multiply"):
            for x, half, gate in (
                (first, second, third),
                (first, third, second),
                (third, first, second),
            ):
                if _is_gelu_gate(gate, x) and is_near(half, 0.5) and x.shape == node.output.shape:
                    return build.apply(graph, "gelu", x)
    return None


def _quotients(value: Value) -> list[tuple[Value, Value]]:
    """Returns each `(a, b)` for which `value` is `a / b` or `a * (1 / b)`."""
    return pairs_of(value, "divide") + [
        (a, b)
        for a, reciprocal in pairs_of(value, "multiply")
        for one, b in pairs_of(reciprocal, "divide")
        if scalar_of(one) == 1
    ]


def _is_gelu_gate(gate: Value, x: Value) -> bool:
    return any(
        scalar_of(one) == 1 and source is x and is_near(factor, expected)
        for erf, one in pairs_of(gate, "add")
        for scaled in operands_of(erf, "erf")
        for function, expected in (("divide", math.sqrt(2)), ("multiply", math.sqrt(0.5)))
        for source, factor in pairs_of(scaled, function)
    )
