"""Walks an ONNX graph and hands each node to the converter of its operator."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...errors import ModelError, UnsupportedError
from .. import build
from ..contents import integers
from ..ir import Graph, Value, constant
from ..symbolic import Int
from .reader import SourceGraph, SourceNode

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Call:
    """One node, as its converter sees it."""

    graph: Graph
    node: SourceNode
    opset: int
    scope: ChainMap[str, Value]
    operators: Mapping[str, Converter]

    @property
    def inputs(self) -> list[Value]:
        return [self[position] for position in range(len(self.node.inputs))]

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"{self.node.place}: expected input {position}, but it is absent")
        return value

    def optional(self, position: int) -> Value | None:
        names = self.node.inputs
        return self.scope[names[position]] if position < len(names) and names[position] else None

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if (found := self.node.attributes.get(name, default)) is _REQUIRED:
            raise ModelError(f"{self.node.place}: expected attribute {name}, but it is absent")
        return found

    def choice(self, name: str, *options: str) -> str:
        """A string attribute that must be one of `options`. The first is the default."""
        if (found := self.attribute(name, options[0])) not in options:
            raise self.unsupported(f"{name}={found!r}; expected one of {', '.join(options)}")
        return found

    def sizes(self, name: str, position: int, default: Any = _REQUIRED) -> list[Int]:
        """Integers that older opsets give as attribute `name`, and newer ones as an input."""
        value = self.optional(position)
        return self.attribute(name, default) if value is None else integers(self.graph, value, name)

    def axes(self, position: int) -> list[int] | None:
        axes = self.sizes("axes", position, None)
        return None if axes is None else list(map(self.graph.shapes.guard, axes))

    def axis(self, default: Any = _REQUIRED) -> int:
        """The attribute `axis`, as an axis of the first input."""
        return self.graph.axis(self.attribute("axis", default), self[0].rank)

    def apply(self, function: str, *operands: Value | float) -> Value:
        return build.apply(self.graph, function, *operands)

    def subgraph(self, name: str, inputs: Sequence[Value] = ()) -> list[Value]:
        """Adds the nodes of the graph in attribute `name`, and returns its outputs."""
        source = self.attribute(name)
        scope = self.scope.new_child(dict(zip(source.inputs, inputs, strict=True)))
        return convert_graph(self.graph, source, scope, self.opset, self.operators)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.node.place}: no kernel for {what}")


Converter = Callable[[Call], Value | Sequence[Value]]
_C = TypeVar("_C", bound=Converter)

OPERATORS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        OPERATORS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def convert_graph(
    graph: Graph,
    source: SourceGraph,
    outer: ChainMap[str, Value],
    opset: int,
    operators: Mapping[str, Converter],
) -> list[Value]:
    """Adds the nodes of `source`, which may read the names in `outer`, and returns its outputs."""
    scope = outer.new_child({name: constant(data) for name, data in source.constants.items()})
    for node in source.nodes:
        operands = _look_up(scope, [name for name in node.inputs if name], node.place)
        try:
            with graph.at(node.place, operands):
                results = operators[node.operator](Call(graph, node, opset, scope, operators))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Converters take counts, ranks and the types of attributes to be as specified.
            raise ModelError(
                f"{node.place}: its inputs or attributes are invalid: {error}"
            ) from error
        results = [results] if isinstance(results, Value) else results
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"{node.place}: no kernel for more than {len(results)} outputs")
        scope.update(zip(node.outputs, results, strict=False))
    return _look_up(scope, source.outputs, "the graph's outputs")


def _look_up(scope: ChainMap[str, Value], names: Sequence[str], place: str) -> list[Value]:
    try:
        return [scope[name] for name in names]
    except KeyError as error:
        raise ModelError(
            f"{place}: no input, initializer or earlier node is named {error}"
        ) from None
