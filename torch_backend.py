"""The back end that `torch.compile(module, backend="thunkline")` finds through an entry point.

AOTAutograd hands over graphs that change nothing and whose weights are arguments. So each call
reads the weights as they are then. Graphs that autograd needs stay with PyTorch.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import _disable_current_modes

from .engine.api.executable import Executable
from .engine.loading import load
from .engine.native.ffi import array_at
from .engine.pytorch.attention import DECOMPOSITIONS
from .engine.pytorch.executable import as_array, as_tensor
from .engine.pytorch.export import converted
from .engine.variants import Options
from .errors import PythonTaskWarning, ThunklineError, UnsupportedError


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None
) -> Any:
    """Compiles a graph for `torch.compile(module, backend="thunkline")`.

    PyTorch calls this function. A graph that needs gradients stays with PyTorch. So does one that
    Thunkline cannot run, after a `PythonTaskWarning`; with the option `strict` that is an error.

    Parameters
    ----------
    graph : torch.fx.GraphModule
        The graph that Dynamo has captured.
    examples : sequence
        The arguments of its first call.
    options : dict, optional
        The options of `tl.load`, from `torch.compile(options=)`. `threads` defaults to PyTorch's.

    Returns
    -------
    callable
        The function that PyTorch calls in place of the graph.

    Raises
    ------
    InputError
        If an option is not valid.

    Examples
    --------
    >>> fast = torch.compile(torch.nn.Linear(4, 2), backend="thunkline")  # doctest: +SKIP
    >>> with torch.no_grad():  # doctest: +SKIP
    ...     y = fast(torch.ones(1, 4))
    """
    settings = {"threads": torch.get_num_threads(), **(options or {})}
    Options.parse(settings)
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        inference_compiler=lambda graph, _: _CompiledGraph(graph, settings),
        decompositions=DECOMPOSITIONS,
    )
    return compiler(graph, examples)


class _CompiledGraph:
    """A graph without gradients. It is exported in its first call, outside of Dynamo's tracing."""

    #: Tells AOTAutograd to pass the arguments as one list.
    _boxed_call = True

    def __init__(self, graph: torch.fx.GraphModule, options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._work, self._views = _split(graph)
        self._is_native = self._work is not None
        values = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self._free = tuple(map(_free_sizes, values))
        #: An export may take fewer sizes than Dynamo's guards do, so there may be several.
        self._models: list[Any] = []
        #: For each argument of a fixed shape, where it lay in the first call, and a view of that.
        self._first: list[tuple[int, Any]] = []

    def __call__(self, arguments: list[Any]) -> Any:
        if not self._is_native:
            return self._graph(*arguments)
        try:
            return self._views(*arguments, *self._results(arguments))
        except ThunklineError as error:
            refusal = error
        results = self._graph(*arguments)  # If the arguments are at fault, this says so.
        if self._options.get("strict"):
            raise refusal
        self._is_native = False
        warnings.warn(f"PyTorch runs this graph, since {refusal}", PythonTaskWarning, stacklevel=2)
        return results

    def _results(self, arguments: list[Any]) -> Any:
        model = self._model_for(arguments)
        # A view owns no memory, and is used only while a tensor of its shape lies there.
        arrays = [
            view if address and x.data_ptr() == address else as_array(x)
            for x, (address, view) in zip(arguments, self._first, strict=True)
        ]
        results = Executable.__call__(model, *arrays)
        return map(as_tensor, results if type(results) is tuple else (results,))

    def _model_for(self, arguments: list[Any]) -> Any:
        if self._models and not any(self._free):
            return self._models[0]
        sizes = [tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in arguments]
        for model in self._models:
            if not model.objection(*sizes):
                return model
        _require_portable(self._work, arguments)
        # AOTAutograd watches a first call through a dispatch mode, which would break the export.
        with _disable_current_modes(), torch.inference_mode(False):
            proto, call = converted(self._work, tuple(arguments), self._free)
        pairs = zip(arguments, self._free, strict=True)
        self._first = [(0, None) if free else _address_and_view(x) for x, free in pairs]
        self._models.append(load(proto, example=call, name="torch.compile", **self._options))
        return self._models[-1]


def _free_sizes(value: object) -> Any:
    """Returns an argument's entry in the `dynamic_shapes` of `torch.export`."""
    if not isinstance(value, torch.Tensor):
        return torch.export.Dim.AUTO if isinstance(value, torch.SymInt) else None
    return {
        i: torch.export.Dim.AUTO for i, n in enumerate(value.shape) if type(n) is not int
    } or None


def _address_and_view(tensor: torch.Tensor) -> tuple[int, np.ndarray | None]:
    array = as_array(tensor)
    if not array.size or array.ctypes.data != tensor.data_ptr():
        return 0, None
    return array.ctypes.data, array_at(array.ctypes.data, array.shape, array.dtype, array.strides)


def _require_portable(graph: torch.fx.GraphModule, arguments: Sequence[Any]) -> None:
    """Raises `UnsupportedError` for a graph that ONNX would compute differently from PyTorch."""
    values = [*arguments, *(node.meta.get("val") for node in graph.graph.nodes)]
    for x in values:
        if isinstance(x, torch.Tensor) and (
            not x.is_cpu or x.layout != torch.strided or x.is_complex()
        ):
            raise UnsupportedError(f"it has a tensor of {x.dtype} and {x.layout} on {x.device}")
    for node in graph.graph.nodes:
        name = str(node.target)
        if name.startswith("aten.as_strided"):
            raise UnsupportedError(f"{name} depends on PyTorch's strides")
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_seeded and "flash_attention_for_cpu" not in name:  # That has no dropout.
            raise UnsupportedError(f"{name} draws from PyTorch's generator")


def _split(graph: torch.fx.GraphModule) -> tuple[Any, Any]:
    """Returns a graph that computes dense tensors, and one that makes the results from those.

    The second has the views, so results share memory and have strides as they do in PyTorch. It
    takes the arguments and then the dense tensors. The first is None if there are only views.
    """
    work, views = torch.fx.Graph(), torch.fx.Graph()
    computed: dict[Any, Any] = {}
    outputs = graph.graph.output_node().args[0]
    work.graph_copy(graph.graph, computed)
    made = {x: views.placeholder(x.name) for x in graph.graph.find_nodes(op="placeholder")}
    dense, first = [], views.output(None)

    def result(node: Any) -> Any:
        if node in made:
            return made[node]
        value = node.meta.get("val")
        if _is_view(node) or not isinstance(value, torch.Tensor):
            arguments = {x: result(x) for x in node.all_input_nodes}
            with views.inserting_before(first):
                return made.setdefault(node, views.node_copy(node, arguments.__getitem__))
        hints = [getattr(getattr(x, "node", None), "hint", x) or 0 for x in value.stride()]
        order = sorted(range(value.ndim), key=lambda axis: -hints[axis])
        with views.inserting_before(first):
            made[node] = views.placeholder(node.name)
            dense.append(computed[node])
            if order != sorted(order):
                dense[-1] = work.call_function(torch.permute, (dense[-1], order))
                back = np.argsort(order).tolist()
                made[node] = views.call_function(torch.permute, (made[node], back))
        return made[node]

    first.args = (torch.fx.map_arg(outputs, result),)
    work.output(tuple(dense))
    return torch.fx.GraphModule(graph, work) if dense else None, torch.fx.GraphModule(
        graph, views
    ).forward


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return node.op == "get_attr" or getattr(node.target, "is_view", False)
