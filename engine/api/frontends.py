"""What differs between a traced function and a loaded model: their arguments and graphs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ...errors import InputError
from ...graph.builders.terms import is_narrow_float
from ...graph.onnx_import import Model
from ...graph.onnx_import.format.reader import Port
from ...graph.onnx_import.format.writer import as_load_arguments
from ...graph.shapes import describe
from ...graph.symbolic import INT_MAX, INT_MIN
from ...graph.tracing import tree
from ...graph.tracing.descriptors import Descriptor
from ...graph.tracing.models import call_model, custom_operators
from ...graph.tracing.recorder import Captures
from ...graph.tracing.tensor import NUMBER_DTYPES, Tensor
from ...graph.tracing.trace import trace
from ...graph.tracing.tree import Branch, Static, Tree
from ...pickles import PublicCall
from ..compiler import Variant
from ..devices.registry import device_argument


class Frontend(Protocol):
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def arguments(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Tree, tuple[Any, ...]]:
        """A call's structure, as `CallSignature` has it, and its leaves for compiled code."""

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant: ...

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """The call, as part of the trace in progress."""

    def run(self, call: Any, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        """Makes a call by position out of one by name, and names its results."""

    def close(self) -> None:
        """Lets go of the weights."""

    def public_call(self) -> PublicCall:
        """That which makes such an executable, but for its options."""


def _holds_numbers(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or is_narrow_float(dtype)


def _as_array(item: Any) -> Any:
    """A plain array in native byte order, or one on a GPU. Descriptors and traced ones pass."""
    if isinstance(item, Descriptor | Tensor):
        return item
    if found := device_argument(item):
        return found
    if hasattr(item, "__dlpack__") and not isinstance(item, np.ndarray):
        try:
            item = np.from_dlpack(item)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"expected an array of numbers, but: {error}") from error
    if isinstance(item, np.ma.MaskedArray):
        raise InputError("expected an array, got a masked array; fill it first")
    is_array = isinstance(item, np.generic) or hasattr(item, "__array__")
    if not is_array or not _holds_numbers((array := np.asarray(item)).dtype):
        came = f"an array of {array.dtype}" if is_array else type(item).__name__
        raise InputError(f"expected an array of numbers or a number, got {came}")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
        array.flags.writeable = False  # An update would reach only this copy.
    return array


class FunctionFrontend:
    def __init__(self, function: Callable[..., Any], static: Iterable[str | int]) -> None:
        if not callable(function):
            raise InputError(f"jit: expected a function, got {type(function).__name__}")
        self._function, self._captures = function, Captures()
        self.name = getattr(function, "__name__", type(function).__name__)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known: dict[Any, str] = dict(enumerate(self._positional)) | {name: name for name in names}
        if unknown := [item for item in static if item not in known]:
            raise InputError(f"{self.name}: static= expected some of {names}, got {unknown}")
        self._static = {known[item] for item in static}
        self.inputs = tuple(Port(name, None, None) for name in names if name not in self._static)
        self.outputs: tuple[Port, ...] = ()

    def arguments(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Tree, tuple[Any, ...]]:
        if self._static:
            args = [self._marked(self._name(i), item) for i, item in enumerate(args)]
            named = {name: self._marked(name, item) for name, item in named.items()}
        leaves, structure = list(args), None
        # These tests go by type, not by argument, so that a call with hundreds stays fast.
        if named or any(issubclass(kind, tree.STRUCTURAL) for kind in set(map(type, args))):
            leaves = []
            structure = tree.flatten((tuple(args), dict(named)), leaves)
        dtypes = {leaf.dtype for leaf in leaves if type(leaf) is np.ndarray}
        ready = {np.ndarray, float, bool} if all(map(_is_plain, dtypes)) else set()
        for position in [i for i, kind in enumerate(map(type, leaves)) if kind not in ready]:
            try:
                leaves[position] = _as_leaf(leaves[position])
            except InputError as error:
                name = self._leaf_names(structure or _flat_structure(len(leaves)))[position]
                raise InputError(f'input "{name}": {error}') from error.__cause__
        return structure, tuple(leaves)

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant:
        structure = structure or _flat_structure(len(leaves))
        args, named = tree.unflatten(structure, iter(leaves))
        self._bind(args, named)
        names = self._leaf_names(structure)
        graph, result = trace(self._function, structure, leaves, names, self._captures)
        outputs = _output_names(result)
        self.inputs = _ports(names, [source.value for source in graph.inputs])
        self.outputs = _ports(outputs, graph.outputs)
        return Variant(graph, result, outputs)

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return self._function(*args, **named)

    def run(self, call: Any, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        bound = self._bind((), feeds)
        if out is not None:
            plan = call._bind(bound.args, bound.kwargs).plan
            names = [parameter.name for parameter in plan.schedule.outputs]
            out = tree.unflatten(plan.result, iter(_in_order(out, names)))
        leaves: list[Any] = []
        result = tree.flatten(call(*bound.args, out=out, stream=stream, **bound.kwargs), leaves)
        return dict(zip(_output_names(result), leaves, strict=True))

    def close(self) -> None:
        self._captures = Captures()

    def public_call(self) -> PublicCall:
        return PublicCall("jit", (self._function,), {"static": sorted(self._static)})

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **named)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise InputError(f"{self.name}({names}): {error}") from None

    def _name(self, position: int) -> str:
        return (
            self._positional[position]
            if position < len(self._positional)
            else f"argument {position}"
        )

    def _marked(self, name: str, item: Any) -> Any:
        if name not in self._static or isinstance(item, Tensor):
            return item
        try:
            hash(item)
        except TypeError:
            raise InputError(
                f'static input "{name}": expected a hashable value, got {type(item).__name__}'
            ) from None
        return Static(item)

    def _leaf_names(self, structure: Any) -> list[str]:
        args, named = structure.children
        return _child_paths(args, map(self._name, args.keys)) + _child_paths(named, named.keys)


def _output_names(result: Tree) -> list[str]:
    if isinstance(result, Branch) and result.kind is dict:
        return _child_paths(result, map(str, result.keys))
    return list(tree.paths(result, "output"))


def _in_order(out: Any, names: Sequence[str]) -> tuple[Any, ...]:
    if not isinstance(out, Mapping) or out.keys() != set(names):
        came = list(out) if isinstance(out, Mapping) else type(out).__name__
        raise InputError(f"out=: expected a dict of {list(names)}, got {came}")
    return tuple([out[name] for name in names])


def _child_paths(branch: Any, names: Iterable[str]) -> list[str]:
    pairs = zip(branch.children, names, strict=True)
    return [path for child, name in pairs for path in tree.paths(child, name)]


def _flat_structure(count: int) -> Tree:
    return Branch(
        tuple, (0, 1), (Branch(tuple, tuple(range(count)), (None,) * count), Branch(dict, (), ()))
    )


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.isnative


def _as_leaf(item: Any) -> Any:
    if isinstance(item, np.generic) or not isinstance(item, int | float):
        return _as_array(np.complex128(item) if isinstance(item, complex) else item)
    if isinstance(item, int) and not INT_MIN <= item <= INT_MAX:
        raise InputError(f"expected an integer that fits int64, got {item}")
    return (
        item if type(item) in NUMBER_DTYPES else int(item) if isinstance(item, int) else float(item)
    )


def _ports(names: Sequence[str], values: Sequence[Any]) -> tuple[Port, ...]:
    return tuple(
        Port(
            name,
            value.dtype,
            tuple(size if isinstance(size, int) else None for size in value.shape),
        )
        for name, value in zip(names, values, strict=True)
    )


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

    def arguments(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Tree, tuple[Any, ...]]:
        names = self._input_names
        given = [*names[: len(args)], *named]
        if len(args) > len(names) or sorted(given) != sorted(names):
            came = f"{len(args)} arguments" if len(args) > len(names) else given
            raise InputError(f"{self.name}: expected inputs {names}, got {came}")
        items = [*args, *(named[name] for name in names[len(args) :])]
        return None, tuple(map(as_model_input, self.inputs, items))

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant:
        names = self._output_names
        result = tree.flatten(0 if len(names) == 1 else (0,) * len(names), [])
        return Variant(self._model.graph(leaves), result, names)

    def inline(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return call_model(self._model, self.arguments(args, named)[1])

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
            targets = _in_order(out, names)
            call(*inputs, out=targets if len(names) > 1 else targets[0], stream=stream)
            return dict(zip(names, targets, strict=True))
        result = call(*inputs, stream=stream)
        return dict(zip(names, result, strict=False)) if len(names) > 1 else {names[0]: result}


def as_model_input(port: Port, item: Any) -> Any:
    is_plain = isinstance(item, int | float | list | tuple) and not isinstance(item, np.generic)
    try:
        array = _with_dtype(port, item) if is_plain else _as_array(item)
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
