"""A loaded model, which makes a graph for each combination of ranks and branches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...descriptors import Guess, Port
from ...device_names import CPU
from ..ir import Graph, Value
from .format.limits import MOST_RANK, require_at_most
from .format.protobuf import Files
from .format.reader import read_model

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
    spatial,
    spatial_resize,
    structure,
    warping,
)
from .operators.conversion import OPERATORS, Converter, blaming, convert_graph
from .operators.functions import require_modern, with_functions


class Model:
    def __init__(self, files: Files, custom: Mapping[str, Converter]) -> None:
        """`custom` has converters by "domain::OpType", which go before the built-in ones."""
        converters = {**OPERATORS, **custom}
        with blaming("load", "the model's fields"):
            model = read_model(files, converters)
            self._operators = with_functions(model.graph, converters, model.name)
            require_modern(model.graph, model.opset, model.name)
        self.source = model
        self.name, self.inputs, self.outputs = model.name, model.inputs, model.outputs

    @property
    def needs_onnx(self) -> bool:
        """Whether some operator is computed by the body that the onnx package gives for it."""
        return any(node.definition for node in self.source.graph.all_nodes())

    def graph(self, arguments: Sequence[Any]) -> Graph:
        """`arguments` are arrays or descriptors, whose dtypes and fixed sizes match the inputs."""
        graph = Graph()
        graph.shapes.is_guessed = any(isinstance(argument, Guess) for argument in arguments)
        for port, argument in zip(self.inputs, arguments, strict=True):
            require_at_most(f'input "{port.name}"', argument.ndim, MOST_RANK, "axes")
            _add_input(graph, port, argument)
        graph.outputs = self.convert(graph, [source.value for source in graph.inputs])
        return graph

    def convert(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Adds the model's nodes to `graph`, and returns its outputs."""
        source = self.source
        scope = ChainMap(dict(zip(source.graph.inputs, inputs, strict=True)))
        return convert_graph(graph, source.graph, scope, source.opset, self._operators)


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
