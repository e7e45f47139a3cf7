"""Walks an ONNX graph and hands each node to the converter of its operator."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ....base.dtypes import STRING_CODE, is_narrow_float
from ....errors import ModelError, OutOfMemoryError, UnsupportedError
from ...builders import build
from ...builders.terms import Term
from ...contents import integers, numbers
from ...ir import Graph, Value, constant
from ...symbolic import Int
from ..format.limits import MOST_CONVERTED, MOST_RANK, bounded_expansion, require_at_most
from ..format.protobuf import dtype_of
from ..format.source import SourceGraph, SourceNode
from ..format.vocabulary import makes_strings
from ..values.containers import Container, Item, Maps, unwrapped
from ..values.sequences import TensorSequence
from .counts import counted

_REQUIRED: Any = object()


@dataclass(frozen=True)
class OperatorCall:
    """One node, as its converter sees it."""

    graph: Graph
    node: SourceNode
    opset: int
    scope: ChainMap[str, Item]
    operators: Mapping[str, Converter]
    #: The code of each of the model's strings.
    vocabulary: Mapping[str, int]
    #: The 16-bit dtype that the inputs were widened from, if they were.
    stored: np.dtype | None = None

    @property
    def inputs(self) -> list[Value]:
        return [self[position] for position in range(len(self.node.inputs))]

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"{self.node.location}: expected input {position}, but it is absent")
        return value

    def optional(self, position: int) -> Value | None:
        """Returns a numeric input, or None if it is absent.

        It refuses strings and containers, so a converter meets those only if it asks.
        """
        if not self.has(position):
            return None
        if (value := self.tensor(position)).dtype == STRING_CODE:
            raise self.unsupported(f"strings as input {position}")
        return value

    def has(self, position: int) -> bool:
        return any(self.node.inputs[position : position + 1])

    def item(self, position: int) -> Item:
        """Returns an input of any type."""
        if not self.has(position):
            raise ModelError(f"{self.node.location}: expected input {position}, but it is absent")
        return self.scope[self.node.inputs[position]]

    def tensor(self, position: int) -> Value:
        """Returns an input that is a tensor of numbers or strings."""
        if isinstance(item := unwrapped(self.graph, self.item(position)), Container):
            raise self.unsupported(f"{item.noun} as input {position}")
        return item

    def sequence(self, position: int) -> TensorSequence:
        if isinstance(item := unwrapped(self.graph, self.item(position)), TensorSequence):
            return item
        if isinstance(item, Maps):
            raise self.unsupported(f"{item.noun} as input {position}")
        raise ModelError(f"{self.node.location}: expected a sequence as input {position}")

    def constant(self, data: np.ndarray) -> Value:
        """Returns a constant of numbers, or of strings that are in the model."""
        return _constant(data, self.vocabulary)

    def term(self, position: int) -> Term:
        return Term(self.graph, self[position])

    def optional_term(self, position: int) -> Term | None:
        return None if self.optional(position) is None else self.term(position)

    def with_inputs(self, *values: Value | None) -> OperatorCall:
        """Returns the same call with `values` as its inputs."""
        # No name in a model has a null character.
        names = tuple(f"\0{position}" if value else "" for position, value in enumerate(values))
        scope = self.scope.new_child({n: v for n, v in zip(names, values, strict=True) if v})
        return replace(self, node=replace(self.node, inputs=names), scope=scope)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if (found := self.node.attributes.get(name, default)) is _REQUIRED:
            raise ModelError(f"{self.node.location}: expected attribute {name}, but it is absent")
        if isinstance(default, float) and not isinstance(found, int | float):
            raise ModelError(f"{self.node.location}: expected a number as attribute {name}")
        return found

    def dtype(self, name: str, default: Any = _REQUIRED) -> np.dtype:
        """Returns the dtype that an attribute names, or `default` if it is absent or 0."""
        code = self.attribute(name, _REQUIRED if default is _REQUIRED else 0)
        return (
            dtype_of(code, self.node.location)
            if code or default is _REQUIRED
            else np.dtype(default)
        )

    def size(self, position: int, role: str) -> Int:
        """Returns an input that is one integer, as a number of the shape program."""
        [only] = integers(self.graph, counted(self.graph, self[position], role, 1), role)
        return only

    def numbers(self, position: int, role: str, count: int | None = None) -> list[Any]:
        """Returns the elements of an input that decides a shape. It must have `count`, if given."""
        return numbers(self.graph, counted(self.graph, self[position], role, count), role)

    def choice(self, name: str, *options: str) -> str:
        """Returns a string attribute that must be one of `options`. The first is the default."""
        if (found := self.attribute(name, options[0])) not in options:
            raise self.unsupported(f"{name}={found!r}; expected one of {', '.join(options)}")
        return found

    def sizes(
        self, name: str, position: int, default: Any = _REQUIRED, count: int | None = None
    ) -> list[Int]:
        """Returns integers that older opsets give as attribute `name`, and newer ones as an input.

        `count` is how many the operator needs, for an input whose own size depends on data.
        """
        if (value := self.optional(position)) is None:
            return self.attribute(name, default)
        return integers(self.graph, counted(self.graph, value, name, count), name)

    def axes(self, position: int) -> list[int] | None:
        axes = self.sizes("axes", position, None)
        return None if axes is None else list(map(self.graph.shapes.guard, axes))

    def axis(self, default: Any = _REQUIRED) -> int:
        """Returns the attribute `axis`, as an axis of the first input."""
        return self.graph.axis(self.attribute("axis", default), self[0].rank)

    def apply(self, function: str, *operands: Value | float) -> Value:
        return build.apply(self.graph, function, *operands)

    def subgraph(self, name: str, inputs: Sequence[Item] = ()) -> list[Item]:
        """Adds the nodes of the graph in attribute `name`, and returns its outputs."""
        source = self.attribute(name)
        scope = self.scope.new_child(dict(zip(source.inputs, inputs, strict=True)))
        return convert_graph(self.graph, source, scope, self.opset, self.operators, self.vocabulary)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.node.location}: no kernel for {what}")


#: An output that the node does not name may be None.
Results = Item | Term | Sequence[Item | Term | None]
Converter = Callable[[OperatorCall], Results]
_C = TypeVar("_C", bound=Converter)

OPERATORS: dict[str, Converter] = {}
_ON_STRINGS: dict[str, Converter] = {}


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


def converts_strings(*operators: str) -> Callable[[_C], _C]:
    """Registers a converter that stands in for the usual one where the node has strings."""

    def register(converter: _C) -> _C:
        _ON_STRINGS.update(dict.fromkeys(operators, converter))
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
            Term(graph, x).stored(stored) if isinstance(x, Value) and x.dtype == np.float32 else x
            for x in _listed(converter(wide))
        ]

    return convert


def _listed(results: Results) -> list[Item | None]:
    items = [results] if isinstance(results, Value | Container | Term) else results
    return [item.value if isinstance(item, Term) else item for item in items]


def all_results(call: OperatorCall, operator: str) -> list[Term]:
    """Returns the results of another operator's converter, on this node's inputs and attributes."""
    call = replace(call, node=replace(call.node, operator=operator))
    results = _listed(OPERATORS[operator](call))
    return [Term(call.graph, value) for value in results if isinstance(value, Value)]


def only_result(call: OperatorCall, operator: str) -> Term:
    [result] = all_results(call, operator)
    return result


@contextlib.contextmanager
def blaming(location: str, parts: str) -> Iterator[None]:
    """Turns Python's errors into a `ModelError` that says `parts` are invalid at `location`.

    It wraps code that takes counts, ranks and field types to be as ONNX specifies them.
    """
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{location}: {parts} are invalid: {error}") from error
    except MemoryError as error:
        raise OutOfMemoryError(f"{location}: {error}") from error


def convert_graph(
    graph: Graph,
    source: SourceGraph,
    outer: ChainMap[str, Item],
    opset: int,
    operators: Mapping[str, Converter],
    vocabulary: Mapping[str, int],
) -> list[Item]:
    """Adds the nodes of `source`, which may read the names in `outer`, and returns its outputs."""
    scope = outer.new_child(
        {name: _constant(x, vocabulary) for name, x in source.constants.items()}
    )
    for node in source.nodes:
        items = _look_up(scope, [name for name in node.inputs if name], node.location)
        # Errors describe the inputs by position, which would skip a container.
        operands = [item for item in items if isinstance(item, Value)]
        convert = operators[node.operator]
        has_strings = STRING_CODE in (x.dtype for x in operands) or makes_strings(node)
        if has_strings and convert is OPERATORS.get(node.operator):
            convert = _ON_STRINGS.get(node.operator, convert)
        with (
            blaming(node.location, "its inputs or attributes"),
            bounded_expansion(graph, len(node.inputs) + len(node.outputs)),
            graph.at(node.location, operands if len(operands) == len(items) else ()),
        ):
            values = _listed(
                convert(OperatorCall(graph, node, opset, scope, operators, vocabulary))
            )
        rank = max((value.rank for value in values if isinstance(value, Value)), default=0)
        require_at_most(node.location, rank, MOST_RANK, "axes")
        require_at_most(node.location, graph.added, MOST_CONVERTED, "operations in the whole model")
        if any(node.outputs[len(values) :]):
            raise UnsupportedError(
                f"{node.location}: no kernel for more than {len(values)} outputs"
            )
        scope.update({n: v for n, v in zip(node.outputs, values, strict=False) if n and v})
    return _look_up(scope, source.outputs, "the graph's outputs")


def _constant(data: np.ndarray, vocabulary: Mapping[str, int]) -> Value:
    if data.dtype != object:
        return constant(data)
    codes = np.array([vocabulary[text] for text in data.flat], np.int64)
    return constant(codes.reshape(data.shape).view(STRING_CODE))


def _look_up(scope: ChainMap[str, Item], names: Sequence[str], location: str) -> list[Item]:
    try:
        return [scope[name] for name in names]
    except KeyError as error:
        raise ModelError(
            f"{location}: no input, initializer or earlier node is named {error}"
        ) from None
