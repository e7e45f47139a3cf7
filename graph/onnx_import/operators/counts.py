"""Small tensors that decide shapes, where the number of their elements seems to depend on data.

`offsets[i : i + 1]` has one element, unless `i` is out of range. If a task computes `i`, only the
run can tell. A graph must know how many bounds or sizes it is given, so it takes the count that
such a tensor has as a rule, and checks that in each run.
"""

from __future__ import annotations

import operator

from ....errors import InputError, UnsupportedError
from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...contents import known_contents
from ...ir import Graph, Value
from ...symbolic import Int

_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
# How many ops to follow back from a bound or a shape. Exporters write a handful.
_MOST_DEPTH = 8


def note_usual_length(graph: Graph, length: Int, start: Value, stop: Value, step: Int) -> None:
    """Records a slice's usual `length`, if its bounds lie a constant distance apart."""
    if isinstance(length, sym.Sym) and sym.is_data_dependent(length) and isinstance(step, int):
        leaves: dict[Value, Int] = {}
        first, last = (_expression(graph, x, leaves, _MOST_DEPTH) for x in (start, stop))
        if isinstance(distance := last - first, int):
            graph.shapes.usual_sizes[length] = max(-(-distance // step), 0)


def counted(graph: Graph, x: Value, role: str, count: int | None = None) -> Value:
    """Returns `x` with sizes that do not depend on data, and checks them in each run.

    `count` is the number of elements that the operator needs, if that is fixed.
    """
    if not sym.is_data_dependent(*x.shape):
        return x
    if count is None and isinstance(x.op, ops.Concat):  # In [n, 4], the 4 should stay known.
        return graph.add(x.op, *(counted(graph, part, role) for part in x.operands))
    shape = [_usual(graph, size) for size in x.shape] if count is None else [count]
    expected, message = sym.product(shape), f"{role}: expected {{}} of them, got {{}}"
    message += "; their count cannot depend on data" if count is None else ""
    error = UnsupportedError if count is None else InputError
    graph.require(sym.equal(x.size, expected), message, expected, x.size, error=error)
    return build.reshape(graph, x, shape)


def usually_single(graph: Graph, x: Value) -> list[int]:
    """Returns the axes whose size depends on data, but is usually 1."""
    return [axis for axis, size in enumerate(x.shape) if graph.shapes.usual_sizes.get(size) == 1]


def _usual(graph: Graph, size: Int) -> Int:
    """Returns the usual value of a data-dependent size: 1, the most common, where nothing tells."""
    if not sym.is_data_dependent(size):
        return size
    if isinstance(size, sym.Broadcast):
        return max(graph.shapes.guard(_usual(graph, part)) for part in size.sizes)
    return graph.shapes.usual_sizes.get(size, 1)


def _expression(graph: Graph, x: Value, leaves: dict[Value, Int], depth: int) -> Int:
    """Returns a scalar integer as a polynomial, with a symbol in `leaves` for each opaque part."""
    known = known_contents(graph, x)
    if known is not None and known.size == 1 and x.dtype.kind in "iu":
        return known.item()
    function = _ARITHMETIC.get(x.op.function) if isinstance(x.op, ops.Elementwise) else None
    if depth and (function or isinstance(x.op, ops.Reshape | ops.Cast)):
        operands = [_expression(graph, operand, leaves, depth - 1) for operand in x.operands]
        return function(*operands) if function else operands[0]
    return leaves.setdefault(x, sym.Symbol(0, sym.SIZE_LIMIT))
