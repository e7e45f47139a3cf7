"""Adds the inputs of a traced graph, each with the code that fetches it in a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.device_names import CPU
from ..tracing.storage import Storage
from ..tracing.tensor import NUMBER_DTYPES
from .context import context
from .guards import Source


def new_input(source: Source, leaf: Any, convert: Callable[[Any], Any] | None) -> Storage:
    """Adds an input of the graph, like `leaf`, and returns its storage.

    Each call gets it from `source`, through `convert` if there is one.
    """
    trace = context()
    graph, root = trace.graph, trace.scopes[0]
    trace.guards.add_input(source, convert)
    if type(leaf) in NUMBER_DTYPES or isinstance(leaf, np.generic):
        dtype = np.dtype(np.asarray(leaf).dtype.name)
        return Storage(graph.add_input(source.label, dtype, (), leaf), scope=root)
    shape = tuple(map(graph.shapes.new_size, leaf.shape))
    example = leaf if isinstance(leaf, np.ndarray) else None
    dtype = leaf.dtype if leaf.dtype.names else np.dtype(leaf.dtype.name)
    value = graph.add_input(source.label, dtype, shape, example, getattr(leaf, "device", CPU))
    array: Any = getattr(leaf, "stand_in", example)
    is_dense = array is None or (array.flags.c_contiguous and array.flags.aligned)
    position = len(graph.inputs) - 1
    storage = Storage(value, scope=root, argument=(position, None if is_dense else array.strides))
    trace.inputs[position] = storage
    return storage
