"""The executable of a model from PyTorch, which is called as its module is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree

from ...errors import InputError, UnsupportedError
from ...graph.tracing.active import RECORDERS, is_tracing
from ...pickles import PublicCall, TorchCall
from ..api.executable import Executable
from ..models.executable import CutFactory, ModelExecutable
from ..models.frontend import ModelFrontend
from ..native.ffi import array_at
from ..variants import Options

if TYPE_CHECKING:
    from ..reports.profile import Profile

_MOST_CHECKED_SHAPES = 1024


class TorchModel(ModelExecutable):
    """A model from PyTorch, which takes and returns the same structures as its module.

    Tensors as arguments give tensors as results, and arrays give arrays.
    """

    def __init__(
        self, frontend: ModelFrontend, options: Options, new_cut: CutFactory, call: TorchCall
    ) -> None:
        super().__init__(frontend, options, new_cut)
        self._torch_call = call
        self._arguments, self._argument_tree = pytree.tree_flatten(call.arguments)
        self._results, self._result_tree = pytree.tree_flatten(call.result)
        self._is_flat = call.arguments == (tuple(self._arguments), {})
        self.objection = functools.lru_cache(_MOST_CHECKED_SHAPES)(
            functools.partial(_objection, call.guards)
        )

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        if RECORDERS and is_tracing():
            raise UnsupportedError(
                f"{self._frontend.name} is a PyTorch module, so Python makes its call"
            )
        leaves = self._leaves(inputs, named)
        if out is not None:
            Executable.__call__(self, *self._arrays(leaves), out=self._targets(out), stream=stream)
            return out
        return self._result(Executable.__call__(self, *self._arrays(leaves), stream=stream), leaves)

    def _run_by_name(self, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        names = [port.name for port in self.inputs]
        if feeds.keys() != set(names):
            raise InputError(f"{self._frontend.name}: expected inputs {names}, got {list(feeds)}")
        given = map(feeds.get, names)
        leaves = [next(given) if isinstance(x, type) else x for x in self._arguments]
        arrays = dict(zip(names, self._arrays(leaves), strict=True))
        results = self._frontend.run(super().__call__, arrays, out, stream)
        is_torch = out is None and _has_tensors(leaves)
        return {name: as_tensor(x) for name, x in results.items()} if is_torch else results

    def _profile(
        self, inputs: Sequence[Any], named: Mapping[str, Any], out: Any, stream: Any
    ) -> Profile:
        leaves, targets = self._leaves(inputs, named), None if out is None else self._targets(out)
        report = super()._profile(self._arrays(leaves), {}, targets, stream)
        report.result = self._result(report.result, leaves) if out is None else out
        return report

    def _as_tensors(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return (self._arrays(self._leaves(args, named)) if args or named else ()), {}

    def _public_call(self) -> PublicCall:
        call = super()._public_call()
        return call._replace(kwargs={**call.kwargs, "example": self._torch_call})

    def _leaves(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if self._is_flat and not named and len(args) == len(self._arguments):
            return args
        try:
            return self._argument_tree.flatten_up_to((tuple(args), dict(named)))
        except ValueError as error:
            count, names = len(self._torch_call.arguments[0]), [*self._torch_call.arguments[1]]
            raise InputError(
                f"{self._frontend.name}: expected arguments like its example's, which has {count} "
                f"by position and {names} by name: {error}"
            ) from None

    def _arrays(self, leaves: Sequence[Any]) -> list[Any]:
        """Returns the graph's inputs, and checks what the export has fixed of the arguments."""
        arrays, sizes = [], []
        for kind, leaf in zip(self._arguments, leaves, strict=True):
            if isinstance(kind, type):
                arrays.append(as_array(leaf))
            elif not (type(leaf) is type(kind) and leaf == kind):
                raise InputError(
                    f"{self._frontend.name}: expected {kind!r} as in its example, got {leaf!r:.60}"
                )
            sizes.append(np.shape(arrays[-1]) if kind is torch.Tensor else leaf)
        if objection := self.objection(*sizes):
            raise InputError(
                f"{self._frontend.name}: expected sizes that its export allows: {objection}"
            )
        return arrays

    def _targets(self, out: Any) -> Any:
        targets = tuple(as_array(x) for x in pytree.tree_leaves(out) if hasattr(x, "shape"))
        return targets[0] if len(targets) == 1 else targets

    def _result(self, result: Any, arguments: Sequence[Any]) -> Any:
        arrays = iter(result if type(result) is tuple else (result,))
        wrap = as_tensor if _has_tensors(arguments) else lambda x: x

        def leaf(kind: Any) -> Any:
            if kind is torch.Tensor:
                return wrap(next(arrays))
            return np.asarray(next(arrays)).item() if isinstance(kind, type) else kind

        return self._result_tree.unflatten(list(map(leaf, self._results)))


def _has_tensors(arguments: Sequence[object]) -> bool:
    return any(isinstance(x, torch.Tensor) for x in arguments) or not arguments


def _objection(guards: Callable[..., None] | None, *sizes: object) -> str | None:
    """Returns the export's guard that the arguments break, or None. A tuple is a tensor's shape."""
    try:
        if guards:
            guards(*(torch.empty(x, device="meta") if type(x) is tuple else x for x in sizes))
    except (AssertionError, IndexError) as error:
        return str(error).removeprefix("Guard failed: ")
    return None


def as_array(item: Any) -> Any:
    """Returns NumPy's view of a tensor on the host, and anything else as the engine takes it."""
    if not isinstance(item, torch.Tensor):
        return item
    if item.layout is not torch.strided or item.is_quantized:
        raise InputError(f"expected a dense tensor, got one of {item.dtype} and {item.layout}")
    if not item.is_cpu:
        return item.detach()
    # `Tensor.numpy` would forbid its memory to be resized ever after.
    item, dtype = item.resolve_conj().resolve_neg(), _dtype_of(item.dtype)
    strides = None if item.is_contiguous() else tuple(n * dtype.itemsize for n in item.stride())
    return array_at(item.data_ptr(), item.shape, dtype, strides, owner=item)


@functools.cache
def _dtype_of(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def as_tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
