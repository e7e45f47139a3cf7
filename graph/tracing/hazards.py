"""Analyses a traced graph: how a run may fail, and how much of Python's time it saves."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import ops
from ..builders.control import settled
from ..contents import number_contents
from ..ir import Graph, Node, Value
from ..ops.control import Assert, Control, Loop
from ..ops.heaps import HeapAccess
from ..ops.linalg import SparseProduct
from ..ops.ufuncs import UfuncCall
from ..ops.user import Drawn, Group, NumbaCall, PythonCall, UserCall
from ..symbolic import is_data_dependent

# What Python takes, in nanoseconds: for an operation on scalars, for one on arrays besides its
# loop, and for each element that it passes through memory and a fused loop would not.
_SCALAR_TIME, _ARRAY_TIME, _ELEMENT_TIME = 50, 700, 0.4

_READERS = (
    ops.Cast,
    ops.Elementwise,
    ops.Gather,
    ops.Iota,
    ops.MatMul,
    ops.Reduce,
    ops.Scalars,
    ops.View,
)


class Savings(NamedTuple):
    """An estimate of what a graph saves over running its code in Python."""

    #: The nanoseconds that Python would spend. A loop that may end early counts as one trip.
    time: float
    #: Whether the graph has a user's kernel or names a device.
    has_kernel: bool
    has_loop: bool
    #: Whether some operation is on arrays, and not just on their elements.
    is_on_arrays: bool


def nodes_in(graph: Graph) -> Iterator[Node]:
    """Yields the nodes of a graph, and those in the bodies of its branches and loops."""
    for node in graph.nodes:
        yield node
        for body in node.op.bodies if isinstance(node.op, Control) else ():
            yield from nodes_in(body)


def may_fail(node: Node) -> bool:
    """Whether a node checks its data, and so may fail in the middle of a run."""
    if isinstance(op := node.op, Control):
        return any(body.shapes.checks or any(map(may_fail, body.nodes)) for body in op.bodies)
    if isinstance(op, HeapAccess):
        return op.is_checked
    return isinstance(op, Assert | ops.Gather | ops.Scatter | SparseProduct) or (
        isinstance(op, UfuncCall) and bool(op.failure)
    )


def keep_failing_nodes(graph: Graph) -> None:
    """Protects from removal the nodes that nothing reads, but whose errors Python would raise."""
    needed = set(graph.results)
    for node in reversed(graph.nodes):
        for body in node.op.bodies if isinstance(node.op, Control) else ():
            keep_failing_nodes(body)
        if not node.op.has_effects and needed.isdisjoint(node.outputs):
            if not may_fail(node):
                continue
            if isinstance(node.op, SparseProduct):  # Only a damaged matrix fails.
                continue
            node.op = replace(node.op, is_kept=True)  # type: ignore[type-var]
        needed.update(node.inputs)


def is_repeatable(graph: Graph, draws: Callable[[Any], bool]) -> bool:
    """Whether a run has no effect but on its arrays, so that Python can take over if it fails."""
    return all(is_pure(x.op, draws) for x in nodes_in(graph) if isinstance(x.op, UserCall))


def is_pure(op: UserCall, draws: Callable[[Any], bool]) -> bool:
    """Whether an op calls a Numba function that draws no random numbers."""

    def has_generator(arguments: Any) -> bool:
        return any(
            type(item) is Drawn or (type(item) is Group and has_generator(item.items))
            for item in arguments
        )

    return (
        isinstance(op, NumbaCall)
        and not has_generator(op.arguments)
        and not any(draws(body.function) for body in op.cpu)
    )


def calls_python(graph: Graph) -> bool:
    return any(isinstance(node.op, PythonCall) for node in nodes_in(graph))


def inputs_to_save(graph: Graph) -> tuple[int, ...]:
    """Returns the positions of the inputs that a run may have written before a check fails."""
    failing = set(filter(may_fail, graph.nodes))
    has_late_checks = any(map(is_data_dependent, graph.shapes.checks))
    if not (failing or has_late_checks):
        return ()
    if len(graph.updates) == 1 and not has_late_checks:
        [(position, final)] = graph.updates.items()
        if final.node and failing <= _ancestors(final.node):
            # A scatter checks all its indices before it writes.
            last = _without_views(final)
            target = _without_views(last.operands[0]) if isinstance(last.op, ops.Scatter) else None
            is_only_writer = all(node is final.node or _only_reads(node) for node in graph.nodes)
            if target is graph.inputs[position].value or (
                is_only_writer and not may_fail(final.node)
            ):
                return ()
    return tuple(graph.updates)


def _only_reads(node: Node) -> bool:
    """Whether a node cannot overwrite an operand, unless its result is an input's last version."""
    if isinstance(op := node.op, UfuncCall):
        return not op.overwrites and len(node.inputs) == op.loops[0].ufunc.nin
    return isinstance(op, _READERS)


def _without_views(value: Value) -> Value:
    while True:
        if isinstance(value.op, ops.Update) and value.op.region.shape == value.shape:
            value = value.operands[1]
        elif isinstance(value.op, ops.View) and value.size == value.operands[0].size:
            value = value.operands[0]
        else:
            return value


def _ancestors(last: Node) -> set[Node]:
    found, pending = {last}, [last]
    while pending:
        sources = {value.node for value in pending.pop().inputs if value.node} - found
        found |= sources
        pending += sources
    return found


def _touched(node: Node) -> Sequence[Value]:
    """Returns the values that a node moves. An assignment moves only what it assigns."""
    return node.inputs[1:] if isinstance(node.op, ops.Update) else (*node.inputs, *node.outputs)


def savings_of(graph: Graph) -> Savings:
    nodes, placing = list(nodes_in(graph)), UserCall | ops.OnDevice | ops.DeviceCopy
    return Savings(
        _time_in_python(graph),
        any(isinstance(node.op, placing) for node in nodes),
        any(isinstance(node.op, Loop) for node in nodes),
        any(_elements(graph, node) is not None for node in nodes),
    )


def _elements(graph: Graph, node: Node) -> int | None:
    """Returns how many elements a node moves through memory, or None if it computes on no array."""
    if isinstance(node.op, ops.View | ops.Scalars | Control | Assert):
        return None
    sizes = [value.size for value in _touched(node) if value.size != 1]
    return max(map(graph.shapes.example, sizes), default=None)


def _time_in_python(graph: Graph) -> float:
    """Estimates the nanoseconds that Python would take for a graph.

    The nodes of one Python operation share a location object, by which operations are counted.
    """
    sizes = sorted(n for node in graph.nodes if (n := _elements(graph, node)) is not None)
    operations = len({id(node.location) for node in graph.nodes})
    time = operations * _SCALAR_TIME + len(sizes) * _ARRAY_TIME + sum(sizes[:-1]) * _ELEMENT_TIME
    for node in graph.nodes:
        if isinstance(op := node.op, Control):
            time += statistics.mean(map(_time_in_python, op.bodies)) * _trips(graph, node)
    return time


def _trips(graph: Graph, node: Node) -> int:
    """Returns a loop's count of trips in this call, or 1 if unknown or for a branch."""
    if not (isinstance(node.op, Loop) and settled(body := node.op.bodies[0], body.outputs[0])):
        return 1
    count = number_contents(graph, node.inputs[0])
    return 1 if count is None else max(graph.shapes.example(count.item()), 1)
