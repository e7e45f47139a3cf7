"""Turns boolean indexing into `where`, if the selection is only reduced or assigned back.

Then nothing is searched or gathered, and no size depends on the data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders import build, complex_numbers
from ...builders.rewriting import numbers_in, remove_dead_nodes, rewrite
from ...builders.terms import Term
from ...contents import ReadHost
from ...ir import Graph, Node, Value
from ...ops.selection import NonZero
from ...ops.ufuncs import UfuncCall
from .costs import is_computed, is_real

# A predicate computes every element, which pays for up to this many cycles per vector.
_MOST_CYCLES, _COMPLEX_CYCLES = 64, 16


def predicate_masks(graph: Graph) -> bool:
    readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for value in graph.results:
        readers[value].append(None)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    searches = [node for node in graph.nodes if isinstance(node.op, NonZero)]
    masks = {x: search for search in searches for x in _selecting_nodes(graph, search, readers)}
    if not masks:
        return False
    whole: dict[Value, Value] = {}
    rewrite(graph, lambda _, x: _predicated(graph, x, masks[x], whole) if x in masks else None)
    remove_dead_nodes(graph)
    _count_without_searching(graph, set(masks.values()))
    return True


def _selecting_nodes(
    graph: Graph, search: Node, readers: Mapping[Value, list[Node | None]]
) -> set[Node]:
    """Returns the nodes that depend on a `NonZero`, up to reductions and scatters.

    The set is empty unless all of them can take a predicate instead.
    """
    [narrowing, *others] = readers[search.outputs[0]] or [None]
    if others or narrowing is None or not isinstance(narrowing.op, ops.Slice):
        return set()
    positions, size = narrowing.output, search.inputs[0].size
    found, selected, pending, cycles = set[Node](), set[Value](), [positions], 0
    while pending:
        for node in readers[pending.pop()]:
            if node is None or len(node.outputs) != 1 or node.op.has_effects:
                return set()
            if node not in found and not isinstance(node.op, ops.Reduce | ops.Scatter):
                selected.add(node.output)
                pending.append(node.output)
            found.add(node)
    sizes = []
    for node in found:
        op, operands = node.op, node.inputs
        if isinstance(op, ops.Gather | ops.Scatter):
            if operands[0].rank != 1 or operands[1] is not positions or operands[0] in selected:
                return set()
            sizes.append(operands[0].size)
            operands = operands[2:]
        elif (cost := _cycles(node)) is None:
            return set()
        else:
            cycles += cost
        is_plain = all(x in selected or x.shape in ((), (1,)) for x in operands)
        is_number = is_real(node.output) or node.output.dtype.name in ("complex64", "complex128")
        if not (is_plain and is_number) or _is_narrow_mean(node):
            return set()
    fits = sym.every(*(sym.equal(size, other) for other in sizes))
    is_known = not sym.is_data_dependent(fits) and graph.shapes.example(fits)
    return found if cycles <= _MOST_CYCLES and is_known and graph.shapes.guard(fits) else set()


def _cycles(node: Node) -> int | None:
    """Returns the cycles per vector of `node`, or None if it cannot run outside its mask."""
    if isinstance(op := node.op, UfuncCall):
        ufunc = op.loops[0].ufunc
        return _COMPLEX_CYCLES if complex_numbers.has_rule(ufunc, node.inputs) else None
    if not (is_computed(node) and isinstance(op, ops.Elementwise | ops.Cast | ops.Reduce)):
        return None
    return ops.FUNCTIONS[op.function].cost if isinstance(op, ops.Elementwise) else 0


def _is_narrow_mean(node: Node) -> bool:
    return isinstance(node.op, ops.Reduce) and node.op.mean and node.output.dtype.itemsize < 4


def _unflattened(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, ops.Reshape) else x


def _predicated(graph: Graph, node: Node, search: Node, whole: dict[Value, Value]) -> Value | None:
    """Rewrites one node of a selection to work on all elements, under the mask.

    `whole` maps each selected value to its counterpart over all elements.
    """
    op, mask = node.op, _unflattened(*search.inputs)
    operands = [whole.get(x) or build.reshape(graph, x, ()) for x in _elementwise_operands(node)]
    if isinstance(op, ops.Reduce):
        blank = build.neutral(op.function, node.output.dtype)
        total = build.reduce(
            graph, op.function, build.apply(graph, "where", mask, *operands, blank), None
        )
        if op.mean:
            total = build.apply(
                graph, "divide", total, build.cast(graph, _count(graph, mask), total.dtype)
            )
        return build.reshape(graph, total, node.output.shape)
    if isinstance(op, UfuncCall):
        whole[node.output] = complex_numbers.in_parts(graph, op.loops[0].ufunc, operands)
        return None
    if not isinstance(op, ops.Gather | ops.Scatter):
        whole[node.output] = graph.add(op, *operands)
        return None
    data = _shaped_like(graph, node.inputs[0], mask)
    if isinstance(op, ops.Gather):
        whole[node.output] = data
        return None
    new = build.apply(graph, op.function, data, *operands) if op.function else operands[0]
    mask, new = (build.expand(graph, x, data.shape) if x.rank else x for x in (mask, new))
    return build.reshape(graph, _chosen(graph, mask, new, data), node.output.shape)


def _shaped_like(graph: Graph, flat: Value, mask: Value) -> Value:
    """Returns `flat` in the shape of `mask`: the unflattened array, if that has those sizes."""
    source = _unflattened(flat)
    fits = source.rank == mask.rank and sym.every(*map(sym.equal, source.shape, mask.shape))
    if not sym.is_data_dependent(fits) and graph.shapes.guard(fits):
        return source
    return build.reshape(graph, flat, mask.shape)


def _chosen(graph: Graph, mask: Value, new: Value, old: Value) -> Value:
    if old.dtype.kind != "c":
        return build.apply(graph, "where", mask, new, old)
    flags = Term(graph, mask).reshape(*mask.shape, 1)
    sides = (complex_numbers.Complex.of(graph, x) for x in (new, old))
    return complex_numbers.Complex(*map(flags.choose, *sides)).joined().value


def _elementwise_operands(node: Node) -> tuple[Value, ...]:
    return node.inputs[2:] if isinstance(node.op, ops.Gather | ops.Scatter) else node.inputs


def _count(graph: Graph, mask: Value) -> Value:
    return build.reduce(graph, "add", build.cast(graph, mask, np.int64), None)


def _count_without_searching(graph: Graph, searches: set[Node]) -> None:
    """Replaces each `NonZero`'s count by a sum of its mask, or drops it if it is unused.

    The check that a maximum has elements is one such use.
    """
    reads = [x for x in graph.nodes if isinstance(x.op, ReadHost) and x.inputs[0].node in searches]
    used = numbers_in(graph, reads)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node in reads:
            search = node.inputs[0].node
            assert isinstance(node.op, ReadHost) and search
            if used.isdisjoint(node.op.symbols):
                continue
            graph.location, graph.device = node.location, search.device
            node.inputs = (build.reshape(graph, _count(graph, _unflattened(*search.inputs)), (1,)),)
        graph.nodes.append(node)
    graph.device = None
