"""Traces a function into a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import ThunklineError, TraceError
from ..ir import CPU, Graph
from . import algebra as _algebra  # noqa: F401  (Importing it registers the traced functions.)
from . import selection as _selection  # noqa: F401
from .recorder import Captures, Recorder
from .tensor import NUMBER_DTYPES, Storage, Tensor, as_tensor
from .tree import Tree, flatten, unflatten


def trace(
    function: Callable[..., Any],
    structure: Tree,
    leaves: Sequence[Any],
    names: Sequence[str],
    captures: Captures,
) -> tuple[Graph, Tree]:
    """Runs `function` on stand-ins for the leaves of its positional and keyword arguments.

    Returns the graph and the structure of the result.
    """
    recorder = Recorder(captures, Graph())
    graph = recorder.graph
    with recorder.active():
        inputs = [_stand_in(graph, name, leaf) for name, leaf in zip(names, leaves, strict=True)]
        args, kwargs = unflatten(structure, iter(inputs))
        try:
            returned = function(*args, **kwargs)
        except ThunklineError:
            raise
        except Exception as error:
            raise _failure(function, error) from error
        results: list[Any] = []
        result = flatten(returned, results)
        graph.outputs = [as_tensor(item).value for item in results]
        if lost := next((tensor.storage.lost for tensor in inputs if tensor.storage.lost), ""):
            raise TraceError(lost)
    graph.updates = {
        position: tensor.storage.value
        for position, tensor in enumerate(inputs)
        if tensor.storage.value is not graph.inputs[position].value
    }
    updated = {id(inputs[position]): position for position in graph.updates}
    graph.aliases = {i: updated[id(item)] for i, item in enumerate(results) if id(item) in updated}
    return graph, result


def _stand_in(graph: Graph, name: str, leaf: Any) -> Tensor:
    if type(leaf) in NUMBER_DTYPES:
        return Tensor.of(graph.add_input(name, NUMBER_DTYPES[type(leaf)], (), leaf), is_number=True)
    shape = tuple(map(graph.shapes.new_size, leaf.shape))
    example = leaf if isinstance(leaf, np.ndarray) else None
    dtype, device = np.dtype(leaf.dtype.name), getattr(leaf, "device", CPU)
    return Tensor(Storage(graph.add_input(name, dtype, shape, example, device)))


def _failure(function: Callable[..., Any], error: Exception) -> ThunklineError:
    # NumPy wraps what `__float__` raises.
    if isinstance(error.__cause__, ThunklineError):
        return error.__cause__
    name = getattr(function, "__name__", "the function")
    if type(error).__module__.startswith("numba"):
        return TraceError(f"{name} calls a Numba function on traced arrays; wrap it in tl.kernel")
    return TraceError(f"tracing {name} raised {type(error).__name__}: {error}")
