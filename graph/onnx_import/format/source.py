"""A model as plain Python objects: what the reader makes, and what the converters get."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ....descriptors import Port

if TYPE_CHECKING:
    from onnx import FunctionProto, NodeProto


@dataclass(frozen=True)
class SourceNode:
    """A node of an ONNX model, with its attributes as Python objects."""

    #: The op type, after "domain::" unless that is the default domain.
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    location: str
    #: The function that the node calls, if that is one of the model's own.
    body: FunctionBody | None = None
    #: Set if the node has neither a converter nor a body.
    definition: Definition | None = None
    #: What the node's converter keeps from one variant to the next.
    memory: dict[Any, Any] = field(default_factory=dict)

    def reads(self) -> list[str]:
        """Returns the node's inputs, and the outer names that its subgraphs use."""
        names = list(self.inputs)
        for graph in self.attributes.values():
            if isinstance(graph, SourceGraph):
                own = {
                    *graph.inputs,
                    *graph.constants,
                    *(n for x in graph.nodes for n in x.outputs),
                }
                used = (*(name for node in graph.nodes for name in node.reads()), *graph.outputs)
                names += (name for name in used if name not in own)
        return list(filter(None, names))

    def subgraphs(self) -> list[SourceGraph]:
        """Returns the graphs among the node's attributes, and the body of its function."""
        parts = (*self.attributes.values(), self.body and self.body.graph)
        return [part for part in parts if isinstance(part, SourceGraph)]


@dataclass(frozen=True)
class SourceGraph:
    nodes: tuple[SourceNode, ...]
    constants: dict[str, np.ndarray]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def cut(self, inputs: Sequence[str], outputs: Sequence[str], spared: Iterable[str]) -> Self:
        """Returns the subgraph that `outputs` need, with the constants `spared` kept too.

        The names in `inputs` become inputs in place of constants.
        """
        needed, nodes = {*outputs, *spared}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads())
                nodes.append(node)
        needed.difference_update(inputs)
        constants = {name: data for name, data in self.constants.items() if name in needed}
        return type(self)(tuple(nodes[::-1]), constants, (*self.inputs, *inputs), tuple(outputs))

    def all_nodes(self) -> Iterator[SourceNode]:
        for node in self.nodes:
            yield node
            for part in node.subgraphs():
                yield from part.all_nodes()


@dataclass(frozen=True)
class FunctionBody:
    """An ONNX function as one call runs it, with that call's inputs, outputs and attributes."""

    graph: SourceGraph
    opset: int


@dataclass(frozen=True)
class Definition:
    """A node without a converter, with what it takes to ask ONNX for its function body."""

    proto: NodeProto
    #: The opset of the node's domain.
    version: int
    #: Reads a function as the body of a node at a location.
    read_body: Callable[[FunctionProto, NodeProto, str], FunctionBody]


@dataclass(frozen=True)
class SourceModel:
    name: str
    opset: int
    graph: SourceGraph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: The model's metadata, by the names that ONNX Runtime has for it.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: The initializers that are also inputs, and so only defaults.
    initializers: tuple[Port, ...] = ()
    #: The model's strings, in the order of their codes.
    vocabulary: tuple[str, ...] = ()
    #: A message for each unsupported type in the model. With any, it cannot run.
    refusals: tuple[str, ...] = ()
    #: For a model with its channels in blocks, the block sizes that its file allows.
    block_sizes: tuple[int, ...] = ()
