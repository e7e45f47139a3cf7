"""The front end of an executable for a loaded model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import tree
from ...descriptors import Guess, Port, describe
from ...errors import InputError, UnsupportedError
from ...graph.tracing.active import SurpriseError
from ...members import Holder
from ...pickles import PublicCall
from ...tree import Tree
from ..store.models import ModelFiles
from ..variants import Variant
from .frontends import Arguments, as_array, in_order, is_masked

if TYPE_CHECKING:
    from .parsed_models import ParsedModel

# For a size that may vary. It is not 1, for which a model may squeeze or branch.
_GUESSED_SIZE = 64


class ModelFrontend:
    """It parses its model only if the cache lacks the model's header, or a plan."""

    def __init__(
        self, source: Any, kernels: Any, name: str | None, external_data: Mapping[str, Any]
    ) -> None:
        files = ModelFiles(source, name, external_data)
        self._stored = stored = files.look_up() if kernels == {} else None
        if stored is None:
            from .parsed_models import ParsedModel

            self._model = ParsedModel(files, kernels)
            self._model.store(files)
        self.header = header = stored.header if stored else self._model.header
        self._content, self._kernels = files.content, dict(kernels)
        files.close()
        self.name, self.inputs, self.outputs = files.name, header.inputs, header.outputs
        self._input_names = [port.name for port in header.inputs]
        self._output_names = [port.name for port in header.outputs]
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
        content = functools.partial(self._content_for, leaves)
        return Variant(lambda: self._model.graph(leaves), content, result, names)

    def guesses(self) -> tuple[Guess, ...]:
        guesses = []
        for port in self.inputs:
            if port.shape is None:
                raise InputError(f'input "{port.name}" declares no rank: expected an example of it')
            shape = tuple(size if isinstance(size, int) else _GUESSED_SIZE for size in port.shape)
            guesses.append(Guess(shape, np.dtype(port.dtype)))
        return tuple(guesses)

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return self._model.inline(self.arguments(args, named).leaves)

    def learn(self, surprise: SurpriseError) -> bool:
        return False

    def check(self, call: Any, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        raise UnsupportedError(
            f"check: {self.name} is a model; `thunkline bench --compare` holds it to ONNX Runtime"
        )

    def close(self) -> None:
        vars(self).pop("_model", None)
        self._stored = None

    def public_call(self) -> PublicCall:
        return PublicCall("load", (), self._model.load_arguments() | {"ops": self._kernels})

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

    @functools.cached_property
    def _model(self) -> ParsedModel:
        from .parsed_models import ParsedModel

        assert self._stored is not None
        return ParsedModel(ModelFiles(self._stored.skeleton, self.name, self._stored.tensors), {})

    def _content_for(self, leaves: Sequence[Any]) -> str | None:
        """The model has fixed the dtypes."""
        content = self._content and f"{self._content} {[leaf.ndim for leaf in leaves]}"
        if content and self.header.needs_onnx:
            from importlib.metadata import version

            content += version("onnx")
        return content


def as_model_input(port: Port, item: Any) -> Any:
    is_plain = isinstance(item, int | float | list | tuple) and not isinstance(item, np.generic)
    try:
        is_ours = isinstance(item, np.ndarray) and not is_masked(item)
        plain = np.asarray(item) if is_ours else item  # A model has ONNX's rules, for a matrix too.
        array = _with_dtype(port, item) if is_plain else as_array(plain)
    except InputError as error:
        raise InputError(f'input "{port.name}": {error}') from error.__cause__
    if isinstance(array, Holder):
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
