"""A loaded model, which makes a graph for each combination of ranks and branches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...base.device_names import CPU
from ...base.selection import Selection
from ...descriptors import Guess, Port, parts_of
from ..ir import Graph, Value
from ..random_streams import RandomStreams
from . import contrib, images, ml, text  # noqa: F401
from .format.blocks import blocked_nodes
from .format.limits import MOST_RANK, require_at_most
from .format.protobuf import Files
from .format.reader import read_model
from .format.vocabulary import makes_strings

# Importing them registers their operators.
from .operators import (  # noqa: F401
    arithmetic,
    attention,
    control,
    indexing,
    normalization,
    products,
    quantization,
    recurrent,
    sampling,
    selection,
    sequences,
    signals,
    softmax,
    strings,
    structure,
)
from .operators.conversion import OPERATORS, Converter, blaming, convert_graph
from .operators.functions import require_modern, with_functions
from .values.ports import input_from_parts, output_parts

_CONTAINER_MAKERS = frozenset(
    ("Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence", "ai.onnx.ml::ZipMap")
)


class Model:
    def __init__(self, files: Files, custom: Mapping[str, Converter], cut: Selection) -> None:
        """Reads and checks a model.

        `custom` has converters by "domain::OpType", which override the built-in ones.
        """
        converters = {**OPERATORS, **custom}
        with blaming("load", "the model's fields"):
            model = read_model(files, converters, cut)
            self._operators = with_functions(model.graph, converters, model.name, model.refusals)
            require_modern(model.graph, model.opset, model.name)
        self.source = model
        self.name, self.inputs, self.outputs = model.name, model.inputs, model.outputs
        self._vocabulary = {string: code for code, string in enumerate(model.vocabulary)}

    @property
    def needs_onnx(self) -> bool:
        """Whether some operator is computed by the body that the onnx package gives for it."""
        return any(node.definition for node in self.source.graph.all_nodes())

    @property
    def makes_containers(self) -> bool:
        """Whether some operator gives a sequence, an optional or maps, from tensors alone."""
        return any(node.operator in _CONTAINER_MAKERS for node in self.source.graph.all_nodes())

    @property
    def makes_strings(self) -> bool:
        return any(map(makes_strings, self.source.graph.all_nodes()))

    def use_streams(self, streams: RandomStreams) -> None:
        """Tells the random operators where their state is."""
        for node in self.source.graph.all_nodes():
            node.memory["streams"] = streams

    def use_block_size(self, size: int) -> None:
        """Tells the nodes that have channels in blocks how large those are."""
        for node in blocked_nodes(self.source.graph):
            node.memory["block size"] = size

    def graph(self, arguments: Sequence[Any]) -> Graph:
        """Returns the graph for `arguments`: arrays or descriptors for the inputs' parts."""
        graph = self.empty_graph(parts_of(self.inputs, is_input=True), arguments)
        graph.outputs = self.convert(graph, [source.value for source in graph.inputs])
        return graph

    @staticmethod
    def empty_graph(ports: Sequence[Port], arguments: Sequence[Any]) -> Graph:
        """Returns a graph with an input for each of `ports`, and no nodes yet."""
        graph = Graph()
        graph.shapes.is_guessed = any(isinstance(argument, Guess) for argument in arguments)
        for port, argument in zip(ports, arguments, strict=True):
            require_at_most(f'input "{port.name}"', argument.ndim, MOST_RANK, "axes")
            _add_input(graph, port, argument)
        return graph

    def convert(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Adds the model's nodes to `graph`, from its inputs' parts to its outputs' parts."""
        source, parts = self.source, iter(inputs)
        given = (input_from_parts(graph, port, parts) for port in self.inputs)
        scope = ChainMap(dict(zip(source.graph.inputs, given, strict=True)))
        results = convert_graph(
            graph, source.graph, scope, source.opset, self._operators, self._vocabulary
        )
        outputs = []
        for port, item in zip(self.outputs, results, strict=True):
            with graph.at(f'output "{port.name}"'):
                outputs += output_parts(graph, port, item)
        return outputs


def _add_input(graph: Graph, port: Port, argument: Any) -> None:
    # Exporters give one name to sizes that differ, so only numbers constrain.
    declared = port.shape or [None] * argument.ndim
    shape = tuple(
        size if isinstance(size, int) else graph.shapes.new_size(example)
        for size, example in zip(declared, argument.shape, strict=True)
    )
    example = argument if isinstance(argument, np.ndarray) else None
    if isinstance(argument, Guess):
        example = np.broadcast_to(np.zeros((), argument.dtype), argument.shape)
    graph.add_input(
        port.name, np.dtype(port.dtype), shape, example, getattr(argument, "device", CPU)
    )
