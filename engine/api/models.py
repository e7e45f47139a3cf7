"""The front end of an executable for a loaded model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InputError, UnsupportedError
from ...graph.calls.models import call_model, custom_operators
from ...graph.onnx_import import Model
from ...graph.onnx_import.format.reader import Port
from ...graph.onnx_import.format.writer import as_load_arguments
from ...graph.shapes import describe
from ...graph.tracing import tree
from ...graph.tracing.recorder import SurpriseError
from ...graph.tracing.tensor import Tensor
from ...graph.tracing.tree import Tree
from ...pickles import PublicCall
from ..compiler import Variant
from .frontends import Arguments, as_array, in_order


class ModelFrontend:
    def __init__(
        self, source: Any, kernels: Any, name: str | None, external_data: Mapping[str, Any]
    ) -> None:
        self._model = model = Model(source, custom_operators(kernels), name, external_data)
        self._kernels = dict(kernels)
        self.name, self.inputs, self.outputs = model.name, model.inputs, model.outputs
        self._input_names = [port.name for port in model.inputs]
        self._output_names = [port.name for port in model.outputs]
        self._expected = set(self._input_names)

    def arguments(self, args: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
        names = self._input_names
        given = [*names[: len(args)], *named]
        if len(args) > len(names) or sorted(given) != sorted(names):
            came = f"{len(args)} arguments" if len(args) > len(names) else given
            raise InputError(f"{self.name}: expected inputs {names}, got {came}")
        items = [*args, *(named[name] for name in names[len(args) :])]
        return Arguments(None, tuple(map(as_model_input, self.inputs, items)))

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant:
        names = self._output_names
        result = tree.flatten(0 if len(names) == 1 else (0,) * len(names), [])
        return Variant(self._model.graph(leaves), result, names)

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return call_model(self._model, self.arguments(args, named).leaves)

    def learn(self, surprise: SurpriseError) -> bool:
        return False

    def check(self, call: Any, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        raise UnsupportedError(
            f"check: {self.name} is a model; `thunkline bench --compare` holds it to ONNX Runtime"
        )

    def close(self) -> None:
        vars(self).pop("_model", None)

    def public_call(self) -> PublicCall:
        return PublicCall(
            "load", (), as_load_arguments(self._model.source) | {"ops": self._kernels}
        )

    def run(self, call: Any, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        if feeds.keys() != self._expected:
            raise InputError(f"{self.name}: expected inputs {self._input_names}, got {list(feeds)}")
        inputs, names = map(feeds.__getitem__, self._input_names), self._output_names
        if out is not None:
            targets = in_order(out, names)
            call(*inputs, out=targets if len(names) > 1 else targets[0], stream=stream)
            return dict(zip(names, targets, strict=True))
        result = call(*inputs, stream=stream)
        return dict(zip(names, result, strict=False)) if len(names) > 1 else {names[0]: result}


def as_model_input(port: Port, item: Any) -> Any:
    is_plain = isinstance(item, int | float | list | tuple) and not isinstance(item, np.generic)
    try:
        is_ours = isinstance(item, np.ndarray) and not isinstance(item, np.ma.MaskedArray)
        plain = np.asarray(item) if is_ours else item  # A model has ONNX's rules, for a matrix too.
        array = _with_dtype(port, item) if is_plain else as_array(plain)
    except InputError as error:
        raise InputError(f'input "{port.name}": {error}') from error.__cause__
    if isinstance(array, Tensor):
        return array
    # Some exporters write an empty shape for one that they do not know.
    if array.dtype != port.dtype or (port.shape and not port.fits(array.shape)):
        raise InputError(
            f'input "{port.name}": expected {port}, got {describe(array.dtype, array.shape)}'
        )
    return array


def _with_dtype(port: Port, item: Any) -> np.ndarray:
    """Numbers and lists have no dtype of their own, so they take the model's if they fit it."""
    try:
        with np.errstate(all="ignore"):
            exact, array = np.array(item), np.array(item, port.dtype)
        if exact.dtype.kind in "biuf" and (
            array.dtype.kind not in "biu" or np.array_equal(exact, array)
        ):
            return array
    except (OverflowError, TypeError, ValueError):
        pass
    raise InputError(f"expected {port}, got {item!r:.60}")
