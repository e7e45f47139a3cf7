"""Constant folding, and folding of arithmetic on sizes into the shape program."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .. import ops
from ..builders import build
from ..builders.rewriting import node_pass, rewrite
from ..contents import known_contents
from ..ir import Graph, Node, Value, constant
from ..ops.control import Control
from ..ops.sliding import Convolution
from ..shapes import is_static
from ..symbolic import Sym

#: Runs one node on its constant operands.
ConstantEvaluator = Callable[[Graph, Node], np.ndarray]

# A result that outgrows its operands by more bytes than this is cheaper to make than to keep.
_MOST_GROWTH = 1 << 20
# An `Iota` up to this length becomes a constant, so that indices made from it fold too.
_MOST_POSITIONS = 4096
# Folded results together have at most this many times the elements of the original constants, plus
# this many. Whatever would pass that budget is computed at run time.
_MOST_COPIES, _SPARE_ELEMENTS = 16, 1 << 26


@node_pass
def fold_shapes(graph: Graph, node: Node) -> Value | None:
    """Moves arithmetic on sizes into the shape program."""
    source = node.inputs[0].op if isinstance(node.op, ops.Cast) else node.op
    if isinstance(source, ops.Scalars) or not node.op.deterministic:
        return None
    contents = known_contents(graph, node.output)
    if contents is None:
        return None
    if not any(isinstance(number, Sym) for number in contents.flat):
        return constant(contents, node.output.dtype)
    numbers = build.scalars(graph, list(contents.flat), contents.shape)
    return build.cast(graph, numbers, node.output.dtype)


def fold_constants(graph: Graph, evaluate: ConstantEvaluator, widens: bool = True) -> bool:
    """Replaces nodes whose operands are all constants by their results.

    Without `widens`, casts of 8- and 16-bit matrices stay, for the quantisation passes to find.
    """
    packed = _packed_operands(graph)
    if graph.foldable is None:
        given = (value.data.size for value in graph.use_counts() if value.data is not None)
        graph.foldable = _MOST_COPIES * sum(given) + _SPARE_ELEMENTS

    def fold(graph: Graph, node: Node) -> Value | None:
        op, shape = node.op, node.output.shape
        arrays = [value.data for value in node.inputs if value.data is not None]
        if isinstance(op, ops.Iota) and isinstance(op.count, int) and op.count <= _MOST_POSITIONS:
            return constant(np.arange(op.count, dtype=np.int64))
        if not arrays or len(arrays) < len(node.inputs) or not op.deterministic:
            return None
        if isinstance(op, ops.DeviceCopy):
            return node.inputs[0]
        view = op.region if isinstance(op, ops.Update) else op
        if not is_static(shape) or (isinstance(view, ops.View) and not view.is_static):
            return None
        count = math.prod(map(graph.shapes.example, shape))
        size, given = count * node.output.dtype.itemsize, sum(array.nbytes for array in arrays)
        if isinstance(op, ops.Cast) and size > given:
            if not widens and len(shape) > 1 and arrays[0].itemsize <= 2 and count > 1:
                return None
            given = size if node.output in packed else given
        if size > given + _MOST_GROWTH:
            return None
        if graph.foldable is None or count > graph.foldable:
            return None
        graph.foldable -= count
        return constant(op.of_array(*arrays) if isinstance(op, ops.View) else evaluate(graph, node))

    return rewrite(graph, fold)


def fold_into_bodies(graph: Graph) -> bool:
    """Moves constant operands into the bodies of branches and loops, for their passes to see."""
    changed = False
    for node in graph.nodes:
        if not isinstance(op := node.op, Control):
            continue
        taken = {n for n in op.captured(node) if node.inputs[n].data is not None}
        if not taken:
            continue
        for body in op.bodies:
            inputs = dict(enumerate(body.inputs, len(node.inputs) - len(body.inputs)))
            body.substitute({inputs[n].value: node.inputs[n] for n in taken})
            body.inputs = [source for n, source in inputs.items() if n not in taken]
        kept = [n for n in range(len(node.inputs)) if n not in taken]
        hosted = frozenset(new for new, old in enumerate(kept) if old in op.hosted)
        node.op, node.inputs = replace(op, hosted=hosted), tuple(node.inputs[n] for n in kept)
        changed = True
    return changed


def _packed_operands(graph: Graph) -> set[Value]:
    """Returns the weights that a kernel packs on each run unless constant, and their sources."""
    found = set[Value]()
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.MatMul | Convolution | ops.Recurrence | Control) or (
            not found.isdisjoint(node.outputs) and not isinstance(node.op, ops.Gather)
        ):
            found.update(node.inputs)
    return found
