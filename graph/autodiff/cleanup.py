"""Tidies a trace that has taken derivatives, once it has ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from ..ir import Graph, Node, Value
from ..ops.control import Control
from ..ops.derivatives import Mark
from ..tracing.hazards import may_fail
from .bodies import bodies_of, inputs_of, operands_of, reached, results_of, state_count, within
from .rules import selects_by_mask


def tidy(graph: Graph) -> None:
    """Removes the marks and the dead code of a trace that has taken derivatives.

    If a gradient needs no value of a forward loop, only that loop's checks are left.
    """
    _remove_marks(graph)
    _prune(graph, _live_values(graph))
    # These caches have taken all that lies behind a mark as unknown.
    for memo in graph.contents.values():
        for value in [value for value in memo if value.node]:
            del memo[value]


def _remove_marks(body: Graph) -> None:
    unmarked: dict[Value, Value] = {}
    for node in body.nodes:
        if isinstance(op := node.op, Mark):
            values = (unmarked.get(x, x) for x in node.inputs[op.sources :])
            unmarked |= zip(node.outputs, values, strict=True)
        for inner in bodies_of(node):
            _remove_marks(inner)
    body.nodes[:] = [node for node in body.nodes if not isinstance(node.op, Mark)]
    body.substitute(unmarked)


def _must_run(node: Node) -> bool:
    return node.op.has_effects or (may_fail(node) and not selects_by_mask(node))


def _live_values(graph: Graph) -> set[Value]:
    """Returns the values that a result or side effect needs, without self-feeding state."""
    roots, needs = graph.results, defaultdict[Value, list[Value]](list)
    for node in within(graph.nodes):
        if not isinstance(op := node.op, Control):
            roots += node.inputs * _must_run(node)
            needs.update({value: list(node.inputs) for value in node.outputs})
            continue
        operands, count = operands_of(node), state_count(node)
        roots += node.inputs[: len(node.inputs) - len(operands)]
        roots += (value for value in node.outputs if not op.sizes.isdisjoint(value.shape))
        for body in op.bodies:
            inputs, results = inputs_of(body), results_of(node, body)
            roots += body.outputs[: len(body.outputs) - len(results)]
            state = inputs[:count], node.outputs[:count]
            for pairs in (inputs, operands), (node.outputs, results), state, state[::-1]:
                for value, source in zip(*pairs, strict=True):
                    needs[value].append(source)
    return reached(roots, needs)


def _prune(body: Graph, live: Container[Value]) -> None:
    for node in body.nodes:
        if not isinstance(op := node.op, Control):
            continue
        first = len(node.inputs) - len(operands_of(node))
        sides = enumerate(zip(*map(inputs_of, op.bodies), strict=True))
        inputs = [n for n, values in sides if any(value in live for value in values)]
        results = [n for n, value in enumerate(node.outputs) if value in live]
        for inner in op.bodies:
            _prune(inner, live)
            given, inner.inputs = results_of(node, inner), [inner.inputs[n] for n in inputs]
            inner.outputs[len(inner.outputs) - len(given) :] = [given[n] for n in results]
        kept = [*range(first), *(first + n for n in inputs)]
        hosted = frozenset(new for new, old in enumerate(kept) if old in op.hosted)
        node.op = replace(op, types=tuple(op.types[n] for n in results), hosted=hosted)
        node.inputs = tuple(node.inputs[n] for n in kept)
        node.outputs = tuple(node.outputs[n] for n in results)
    body.nodes[:] = [
        node
        for node in body.nodes
        if isinstance(node.op, Control) or _must_run(node) or any(x in live for x in node.outputs)
    ]
