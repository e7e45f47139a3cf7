"""Copies nodes under new symbols, and gives a branch or a loop more results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ...base.abi import Opcode
from .. import symbolic as sym
from ..builders import control
from ..contents import ReadHost
from ..ir import Graph, Input, Node, Value
from ..ops.control import Control, Loop
from ..ops.user import Fixed
from ..shapes import Shapes, TensorType
from ..symbolic import DataDependent, Int, Number, Sym
from ..tracing.recorder import graph

_T = TypeVar("_T")
_COMMUTATIVE = Opcode.MINIMUM, Opcode.MAXIMUM, Opcode.EQUAL


def bodies_of(node: Node) -> tuple[Graph, ...]:
    return node.op.bodies if isinstance(node.op, Control) else ()


def within(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by those of its bodies."""
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from within(body.nodes)


def reached(starts: Iterable[_T], edges: Mapping[_T, list[_T]]) -> set[_T]:
    """Returns `starts` and all that `edges` lead to from them."""
    pending = list(found := set(starts))
    while pending:
        new = set(edges[pending.pop()]) - found
        found |= new
        pending += new
    return found


def inputs_of(body: Graph) -> list[Value]:
    return [given.value for given in body.inputs]


def operands_of(node: Node) -> tuple[Value, ...]:
    """The operands of a branch or a loop that become the inputs of its bodies."""
    return node.inputs[2 if isinstance(node.op, Loop) else 1 :]


def results_of(node: Node, body: Graph) -> list[Value]:
    """The outputs of a body that become the results of its branch or loop."""
    return body.outputs[isinstance(node.op, Loop) :]


def state_count(node: Node) -> int:
    return len(node.outputs) if isinstance(node.op, Loop) else 0


def symbols_of(node: Node) -> list[DataDependent]:
    """The symbols that have their values once the node has run."""
    if isinstance(node.op, Control):
        return sorted(node.op.sizes, key=lambda symbol: symbol.serial)
    return list(node.op.symbols) if isinstance(node.op, ReadHost) else []


@contextlib.contextmanager
def aside() -> Iterator[Graph]:
    """Collects new nodes for the caller to place. Their checks go to the present body."""
    with graph().region(Graph(graph().shapes)) as region:
        yield region


@contextlib.contextmanager
def rebuilding(body: Graph) -> Iterator[list[Node]]:
    """Empties `body` and yields its nodes. Nodes added in the `with` block go into it."""
    nodes, body.nodes = body.nodes, []
    with graph().region(body):
        yield nodes


def extend(
    node: Node,
    results: Sequence[Sequence[Value]],
    types: Sequence[TensorType] = (),
    firsts: Sequence[Value] = (),
    inputs: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """Adds each body's `results` to those of a branch or a loop, and returns the node's new ones.

    A loop carries them from `firsts` on, as its body's `inputs`. Outer values that a body has come
    to read are captured.
    """
    op, count = node.op, state_count(node)
    assert isinstance(op, Control)
    added = tuple(Value(x.dtype, x.shape, node) for x in types)
    for body, values in zip(op.bodies, results, strict=True):
        body.outputs += values
        body.inputs[count:count] = [Input("", x, None) for x in inputs]
    at = len(node.inputs) - len(operands_of(node)) + count
    node.inputs = (*node.inputs[:at], *firsts, *node.inputs[at:], *control.close(op.bodies))
    hosted = frozenset(n + len(firsts) * (n >= at) for n in op.hosted)
    node.op = dataclasses.replace(op, types=(*op.types, *types), hosted=hosted)
    node.outputs += added
    return added


def index_as(index: DataDependent, first: Int, rest: Int) -> dict[Sym, Number]:
    """Returns the renaming of `index` to `first + rest`, which must lie in the index's range."""
    return {index: sym.apply(Opcode.ADD, first, rest, within=sym.bounds(index))}


class NodeCopier:
    """Copies nodes, with other `values` and `numbers` in place of some.

    Each symbol that a copied node defines becomes a new one.
    """

    def __init__(
        self, values: Mapping[Value, Value] = {}, numbers: Mapping[Sym, Number] = {}
    ) -> None:
        self._values, self._numbers = dict(values), dict(numbers)

    def inline(self, body: Graph) -> list[Value]:
        """Adds the nodes and the checks of a body to the graph, and returns its outputs."""
        graph().nodes += map(self.node, body.nodes)
        for check in map(self._item, body.shapes.checks.values()):
            graph().shapes.checks.setdefault(check.condition, check)
        return list(map(self.value, body.outputs))

    def value(self, value: Value) -> Value:
        return self._values.get(value, value)

    def node(self, node: Node) -> Node:
        op, inputs = node.op, tuple(map(self.value, node.inputs))
        if isinstance(op, Loop):
            self._renew([op.index] * (op.index is not None) + symbols_of(node))
        if isinstance(op, Control):
            op = dataclasses.replace(op, bodies=tuple(map(self._body, op.bodies)))
        if not isinstance(op, Loop):
            self._renew(symbols_of(node))
        copy = Node(self._item(op), inputs, node.location)
        copy.outputs = tuple(Value(x.dtype, self._item(x.shape), copy) for x in node.outputs)
        self._values |= zip(node.outputs, copy.outputs, strict=True)
        return copy

    def number(self, number: Number) -> Any:
        known: dict[Sym, Any] = self._numbers
        for part in sym.in_dependency_order(number, known):
            operands: list[Any] = [known[x] if isinstance(x, Sym) else x for x in part.operands]
            if operands == list(part.operands):
                known[part] = part
            elif isinstance(part, sym.Polynomial):
                terms = ([scale, *(known[x] for x in xs)] for xs, scale in part.terms.items())
                known[part] = functools.reduce(operator.add, map(sym.product, terms))
            elif isinstance(part, sym.Application):
                if part.opcode in _COMMUTATIVE:
                    operands.sort(key=lambda x: getattr(x, "serial", -1))
                known[part] = sym.apply(part.opcode, *operands, within=sym.bounds(part))
            else:
                known[part] = functools.reduce(sym.broadcast, operands)
        return known[number] if isinstance(number, Sym) else number

    def _renew(self, symbols: Iterable[Any]) -> None:
        self._numbers |= {symbol: graph().shapes.new_like(symbol) for symbol in symbols}

    def _body(self, body: Graph) -> Graph:
        with graph().region(Graph(Shapes(graph().shapes), location=body.location)) as copy:
            for value in inputs_of(body):
                self._values[value] = copy.add_input("", value.dtype, self._item(value.shape))
            copy.outputs = self.inline(body)
        return copy

    def _item(self, item: Any) -> Any:
        """Returns an op, a check or a part of one with its symbols renamed."""
        if isinstance(item, Sym):
            return self.number(item)
        if type(item) in (tuple, frozenset):
            parts = list(map(self._item, item))
            return (
                item if all(a is b for a, b in zip(parts, item, strict=True)) else type(item)(parts)
            )
        if not dataclasses.is_dataclass(item) or isinstance(item, Graph | Fixed | type):
            return item
        fields = ((x.name, getattr(item, x.name)) for x in dataclasses.fields(item))
        changed = {name: new for name, old in fields if (new := self._item(old)) is not old}
        return dataclasses.replace(item, **changed) if changed else item
