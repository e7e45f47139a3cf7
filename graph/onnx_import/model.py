"""A loaded model, which makes a graph for each combination of ranks and branches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ir import CPU, Graph, Value
from .format.limits import MOST_RANK, require_at_most
from .format.reader import Port, read_model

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
    def __init__(
        self,
        source: Any,
        custom: Mapping[str, Converter],
        name: str | None,
        external_data: Mapping[str, Any],
    ) -> None:
        """`custom` has converters by "domain::OpType", which go before the built-in ones."""
        converters = {**OPERATORS, **custom}
        with blaming("load", "the model's fields"):
            model = read_model(source, converters, name, external_data)
            self._operators = with_functions(model.graph, converters, model.name)
            require_modern(model.graph, model.opset, model.name)
        self.source = model
        self.name, self.inputs, self.outputs = model.name, model.inputs, model.outputs

    def graph(self, arguments: Sequence[Any]) -> Graph:
        """`arguments` are arrays or descriptors, whose dtypes and fixed sizes match the inputs."""
        graph = Graph()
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
    graph.add_input(
        port.name, np.dtype(port.dtype), shape, example, getattr(argument, "device", CPU)
    )
