"""The front end of an executable for a loaded model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ...base import tree
from ...base.block_sizes import choose_block_size, unknown_block_size
from ...base.dtypes import is_low_bit_integer
from ...base.members import Holder
from ...base.messages import describe
from ...base.selection import Selection
from ...base.tree import Static, Tree
from ...descriptors import Guess, Port, parts_of
from ...errors import InputError
from ...graph.random_streams import RandomStreams
from ...graph.state_table import Usage
from ...pickles import PublicCall
from ..api.frontends import Arguments, as_array, in_order, is_masked
from ..native.interrupts import uninterrupted
from ..store import objects
from ..store.models import ModelFiles
from ..variants import Variant
from .state_pairs import find_pairs, first_shape, sizes_from_feeds

if TYPE_CHECKING:
    from ...graph.ir import Graph
    from .parsed import ParsedModel

# The guess for a size that may vary. It is not 1, for which a model may squeeze or branch.
_GUESSED_SIZE = 64


class WithState:
    """The signature of stateful calls. All that keep the same inputs as state share their plans."""

    def __init__(self, pairs: dict[str, str], on_host: bool) -> None:
        self.pairs = pairs
        #: A GPU gets the state anew for each call, so room in its buffers would only add to that.
        self.may_append = on_host
        #: The `CallSignature.structure` of these calls.
        self.tree = Static(self)
        #: How the model uses each tensor of the state, once that is known.
        self.usage: list[Usage] | None = None


class ModelFrontend:
    """The front end of an ONNX model. It parses the model only if the cache lacks something."""

    def __init__(
        self,
        source: object,
        kernels: Mapping[str, Callable[..., Any]],
        name: str | None,
        external_data: Mapping[str, Any],
        selection: Selection,
        block_size: object,
    ) -> None:
        files = ModelFiles(source, name, external_data, selection)
        self._stored = stored = files.look_up() if kernels == {} else None
        if stored is None:
            with uninterrupted():
                from .parsed import ParsedModel

            self._parsed = ParsedModel(files, kernels)
            self._parsed.store(files)
        self.header = header = stored.header if stored else self._parsed.header
        self._content, self._kernels = files.content, dict(kernels)
        files.close()
        self.name, self.inputs, self.outputs = files.name, header.inputs, header.outputs
        self.initializers = header.initializers
        self.block_size = choose_block_size(self.name, header.block_sizes, block_size)
        self._input_names = [port.name for port in header.inputs]
        self._output_names = [port.name for port in header.outputs]
        self._expected = set(self._input_names)
        #: What the graph takes. The caller has encoded the inputs that are not numeric.
        self._input_parts = parts_of(header.inputs, is_input=True)
        ports = *self.inputs, *self.outputs
        self.makes_strings = header.makes_strings
        self.is_numeric = all(port.is_numeric for port in ports) and not self.makes_strings
        self._streams = RandomStreams()
        self._with_state: dict[object, WithState] = {}

    def require_block_size(self) -> None:
        if self.header.block_sizes and not self.block_size:
            raise unknown_block_size(self.name)

    def arguments(self, args: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
        if args and type(args[0]) is Arguments:  # A stateful model has prepared them.
            return args[0]
        parts = self._input_parts
        items = args if len(args) == len(parts) and not named else self.by_position(args, named)
        return Arguments(None, tuple(map(as_model_input, parts, items)))

    def by_position(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = self._input_names
        given = [*names[: len(args)], *named]
        if len(args) > len(names) or sorted(given) != sorted(names):
            came = f"{len(args)} arguments" if len(args) > len(names) else given
            hint = "; give a dict of inputs to `run`" * bool(args and isinstance(args[0], dict))
            raise InputError(f"{self.name}: expected inputs {names}, got {came}{hint}")
        return [*args, *(named[name] for name in names[len(args) :])]

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant:
        if isinstance(structure, Static):
            return self._stateful_variant(structure.value, leaves)
        names = [port.name for port in parts_of(self.outputs, is_input=False)]
        result = tree.flatten(0 if len(names) == 1 else (0,) * len(names), [])
        content = functools.partial(self._content_for, leaves)
        return Variant(
            lambda: self._model.graph(leaves), content, result, names, streams=self._streams
        )

    def selected(self, selection: Selection) -> ModelFrontend:
        """Returns another cut of the same model. The two share large weights through the cache."""
        if stored := self._stored:
            source, tensors = stored.skeleton, stored.tensors
        else:
            source, tensors = itemgetter("model", "external_data")(self._parsed.load_arguments())
        return ModelFrontend(source, self._kernels, self.name, tensors, selection, self.block_size)

    def with_state(self, given: object, on_host: bool) -> WithState:
        pairs = find_pairs(given, self.inputs, self.outputs)
        return self._with_state.setdefault(tuple(pairs.items()), WithState(pairs, on_host))

    def first_shapes(
        self, structure: WithState, feeds: Sequence[np.ndarray], given: Mapping[str, np.ndarray]
    ) -> dict[str, tuple[int, ...]]:
        """Returns the initial shape of each tensor of a state that is not `given`."""
        ports = [port for port in self.inputs if port.name in structure.pairs]
        others = (port for port in self.inputs if port.name not in structure.pairs)
        known = list(zip(others, feeds, strict=True))

        def guess(port: Port) -> Guess:
            sizes = given[port.name].shape if port.name in given else sizes_from_feeds(port, known)
            return Guess(tuple(size or 0 for size in sizes), np.dtype(port.dtype))

        guesses = list(map(guess, ports))
        shapes = {}
        for row, port in enumerate(ports):
            if port.name not in given:
                is_fixed = all(isinstance(size, int) for size in port.shape or ())
                usage = Usage([]) if is_fixed else self._usage(structure, [*feeds, *guesses])[row]
                shapes[port.name] = first_shape(port, known, usage)
        return shapes

    def guesses(self) -> tuple[Guess, ...]:
        guesses = []
        for port in self._input_parts:
            if port.shape is None:
                raise InputError(
                    f'input "{port.name}" declares no rank: expected an example of it; '
                    "pass compile() an array or a tl.desc for each input"
                )
            shape = tuple(size if isinstance(size, int) else _GUESSED_SIZE for size in port.shape)
            guesses.append(Guess(shape, np.dtype(port.dtype)))
        return tuple(guesses)

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return self._model.inline(self.arguments(args, named).leaves)

    def close(self) -> None:
        vars(self).pop("_parsed", None)
        self._stored = None

    def public_call(self) -> PublicCall:
        stated = {"block_size": self.block_size} if self.block_size else {}
        return PublicCall(
            "load", (), self._parsed.load_arguments() | {"ops": self._kernels} | stated
        )

    def run(
        self, call: Callable[..., Any], feeds: Mapping[str, Any], out: Any, stream: Any
    ) -> dict[str, Any]:
        """Passes `feeds` to `call` by position, and returns its outputs by name."""
        if feeds.keys() != self._expected:
            raise InputError(f"{self.name}: expected inputs {self._input_names}, got {list(feeds)}")
        inputs, names = map(feeds.__getitem__, self._input_names), self._output_names
        if out is not None:
            targets = in_order(out, names)
            call(*inputs, out=targets if len(names) > 1 else targets[0], stream=stream)
            return dict(zip(names, targets, strict=True))
        result = call(*inputs, stream=stream)
        return dict(zip(names, result, strict=False)) if len(names) > 1 else {names[0]: result}

    @property
    def _model(self) -> ParsedModel:
        """The parsed model, ready to make graphs."""
        self.require_block_size()
        self._parsed.use_streams(self._streams)
        if self.block_size:
            self._parsed.use_block_size(self.block_size)
        return self._parsed

    @functools.cached_property
    def _parsed(self) -> ParsedModel:
        from .parsed import ParsedModel

        stored = self._stored
        assert stored is not None
        return ParsedModel(ModelFiles(stored.skeleton, self.name, stored.tensors, Selection()), {})

    def _stateful_variant(self, structure: WithState, leaves: Sequence[Any]) -> Variant:
        names: list[str] = []

        def make_graph() -> Graph:
            from ...graph.onnx_import.state import stateful_graph

            pairs, may_append = structure.pairs, structure.may_append
            graph, names[:] = stateful_graph(self._model, pairs, leaves, may_append)
            return graph

        content = functools.partial(self._content_for, leaves, structure.pairs)
        return Variant(make_graph, content, None, names, is_variadic=True, streams=self._streams)

    def _usage(self, structure: WithState, arguments: Sequence[Any]) -> list[Usage]:
        """Returns how the model uses each tensor of its state. It is cached for a warm start."""
        if structure.usage is None:
            content = self._content_for(arguments, structure.pairs)
            usage = content and objects.read(f"usage {content}")
            if not usage:
                from ...graph.onnx_import.state import find_usage

                usage = find_usage(self._model, structure.pairs, arguments)
                if content:
                    objects.write(f"usage {content}", usage)
            structure.usage = list(usage)
        return structure.usage

    def _content_for(
        self, leaves: Sequence[Any], pairs: Mapping[str, str] | None = None
    ) -> str | None:
        """Returns a variant's cache key, or None. It has no dtypes, which the model fixes."""
        ranks = [leaf.ndim for leaf in leaves]
        content = self._content and f"{self._content} {ranks} {pairs} {self.block_size}"
        if content and self.header.needs_onnx:
            from importlib.metadata import version

            content += version("onnx")
        return content


def as_model_input(port: Port, item: Any) -> Any:
    """Returns `item` as an array, and raises `InputError` unless it fits `port`."""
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
    """Returns a Python number or list as an array of the port's dtype, if its values fit that."""
    try:
        with np.errstate(all="ignore"):
            exact, array = np.array(item), np.array(item, port.dtype)
        values = array.astype(np.int8) if is_low_bit_integer(array.dtype) else array
        if exact.dtype.kind in "biuf" and (
            values.dtype.kind not in "biu" or np.array_equal(exact, values)
        ):
            return array
    except (OverflowError, TypeError, ValueError):
        pass
    raise InputError(f"expected {port}, got {item!r:.60}")
