"""Walks an ONNX graph and hands each node to the converter of its operator."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ....descriptors import is_narrow_float
from ....errors import ModelError, OutOfMemoryError, UnsupportedError
from ...builders import build
from ...builders.terms import Term
from ...contents import integers
from ...ir import Graph, Value, constant
from ...symbolic import Int
from ..format.limits import MOST_CONVERTED, MOST_RANK, bounded_expansion, require_at_most
from ..format.protobuf import dtype_of
from ..format.reader import SourceGraph, SourceNode

_REQUIRED: Any = object()


class Tensors(Value):
    """An ONNX sequence. It has a name in a scope, but never becomes part of a graph."""

    def __init__(self, items: Sequence[Value]) -> None:
        super().__init__(np.dtype(object), (len(items),))
        self.items = tuple(items)


@dataclass(frozen=True)
class OperatorCall:
    """One node, as its converter sees it."""

    graph: Graph
    node: SourceNode
    opset: int
    scope: ChainMap[str, Value]
    operators: Mapping[str, Converter]
    #: The 16-bit float that the model has its inputs in, if they have been widened.
    stored: np.dtype | None = None

    @property
    def inputs(self) -> list[Value]:
        return [self[position] for position in range(len(self.node.inputs))]

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"{self.node.location}: expected input {position}, but it is absent")
        return value

    def optional(self, position: int) -> Value | None:
        names = self.node.inputs
        value = self.scope[names[position]] if position < len(names) and names[position] else None
        if isinstance(value, Tensors):
            raise self.unsupported(f"a sequence as input {position}")
        return value

    def sequence(self, position: int) -> list[Value]:
        if not isinstance(value := self.scope[self.node.inputs[position]], Tensors):
            raise ModelError(f"{self.node.location}: expected a sequence as input {position}")
        return list(value.items)

    def term(self, position: int) -> Term:
        return Term(self.graph, self[position])

    def optional_term(self, position: int) -> Term | None:
        return None if self.optional(position) is None else self.term(position)

    def with_inputs(self, *values: Value | None) -> OperatorCall:
        """The node as it would be with other inputs."""
        # No name in a model has a null character.
        names = tuple(f"\0{position}" if value else "" for position, value in enumerate(values))
        scope = self.scope.new_child({n: v for n, v in zip(names, values, strict=True) if v})
        return replace(self, node=replace(self.node, inputs=names), scope=scope)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if (found := self.node.attributes.get(name, default)) is _REQUIRED:
            raise ModelError(f"{self.node.location}: expected attribute {name}, but it is absent")
        return found

    def dtype(self, name: str, default: Any = _REQUIRED) -> np.dtype:
        """An attribute that names a type, or with 0 leaves it open."""
        code = self.attribute(name, _REQUIRED if default is _REQUIRED else 0)
        return (
            dtype_of(code, self.node.location)
            if code or default is _REQUIRED
            else np.dtype(default)
        )

    def size(self, position: int, role: str) -> Int:
        """An input that is one integer."""
        [only] = integers(self.graph, self[position], role)
        return only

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
        return UnsupportedError(f"{self.node.location}: no kernel for {what}")


#: An output that the node does not name may be None.
Results = Value | Term | Sequence[Value | Term | None]
Converter = Callable[[OperatorCall], Results]
_C = TypeVar("_C", bound=Converter)

OPERATORS: dict[str, Converter] = {}


def converts(*operators: str, as_stored: bool = False) -> Callable[[_C], _C]:
    """Registers a converter.

    It gets float16 and bfloat16 inputs as float32, and if its first float input was one of those,
    its float32 results are stored as that. One that only moves elements, or that has rules of its
    own for the results' types, asks for the inputs `as_stored`.
    """

    def register(converter: _C) -> _C:
        OPERATORS.update(dict.fromkeys(operators, converter if as_stored else _widening(converter)))
        return converter

    return register


def _widening(converter: Converter) -> Converter:
    @functools.wraps(converter)
    def convert(call: OperatorCall) -> Results:
        graph, inputs = call.graph, list(map(call.optional, range(len(call.node.inputs))))
        floats = [
            v.dtype for v in inputs if v and (v.dtype.kind == "f" or is_narrow_float(v.dtype))
        ]
        # The nodes of a subgraph widen for themselves.
        has_subgraph = any(isinstance(item, SourceGraph) for item in call.node.attributes.values())
        if has_subgraph or not any(map(is_narrow_float, floats)):
            return converter(call)
        wide = call.with_inputs(*(v and Term(graph, v).widened().value for v in inputs))
        stored = floats[0] if is_narrow_float(floats[0]) else np.dtype(np.float32)
        wide = replace(wide, stored=stored if is_narrow_float(stored) else None)
        return [
            Term(graph, value).stored(stored) if value and value.dtype == np.float32 else value
            for value in _listed(converter(wide))
        ]

    return convert


def _listed(results: Results) -> list[Value | None]:
    items = [results] if isinstance(results, Value | Term) else results
    return [item.value if isinstance(item, Term) else item for item in items]


def only_result(call: OperatorCall, operator: str) -> Term:
    """What another operator's converter makes of the node's inputs and attributes."""
    [result] = _listed(OPERATORS[operator](call))
    assert result is not None
    return Term(call.graph, result)


@contextlib.contextmanager
def blaming(location: str, parts: str) -> Iterator[None]:
    """For code that takes counts, ranks and the types of fields to be as ONNX specifies them."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{location}: {parts} are invalid: {error}") from error
    except MemoryError as error:
        raise OutOfMemoryError(f"{location}: {error}") from error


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
        operands = _look_up(scope, [name for name in node.inputs if name], node.location)
        with (
            blaming(node.location, "its inputs or attributes"),
            bounded_expansion(graph, len(node.inputs) + len(node.outputs)),
            graph.at(node.location, operands),
        ):
            results = operators[node.operator](OperatorCall(graph, node, opset, scope, operators))
        values = _listed(results)
        rank = max((value.rank for value in values if value), default=0)
        require_at_most(node.location, rank, MOST_RANK, "axes")
        require_at_most(node.location, graph.added, MOST_CONVERTED, "primitive nodes")
        if any(node.outputs[len(values) :]):
            raise UnsupportedError(
                f"{node.location}: no kernel for more than {len(values)} outputs"
            )
        scope.update({n: v for n, v in zip(node.outputs, values, strict=False) if n and v})
    outputs = _look_up(scope, source.outputs, "the graph's outputs")
    for name, value in zip(source.outputs, outputs, strict=True):
        if isinstance(value, Tensors):
            raise UnsupportedError(f'output "{name}": expected a tensor, got a sequence')
    return outputs


def _look_up(scope: ChainMap[str, Value], names: Sequence[str], location: str) -> list[Value]:
    try:
        return [scope[name] for name in names]
    except KeyError as error:
        raise ModelError(
            f"{location}: no input, initializer or earlier node is named {error}"
        ) from None
