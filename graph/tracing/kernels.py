"""Calls of users' kernels during a trace, and the descriptors that their shape rules use."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError, KernelError, ThunklineError
from .. import ops
from ..ops.views import require_sizes
from ..shapes import TensorType, describe
from ..symbolic import Int, Shape
from .recorder import graph, recorder, refusal
from .tensor import Storage, Tensor, as_shape, as_tensor


@dataclass(frozen=True, eq=False)
class Descriptor:
    """The shape and dtype of an array, without its data."""

    shape: tuple[Any, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        count = 1
        for size in self.shape:
            count = count * size
        return count

    def __repr__(self) -> str:
        return describe(self.dtype, [None if isinstance(s, Tensor) else s for s in self.shape])


def desc(shape: Any, dtype: Any) -> Descriptor:
    """A descriptor of `shape`, a size or a sequence of sizes, and `dtype`."""
    try:
        return Descriptor(
            tuple(shape) if isinstance(shape, tuple | list) else (shape,), np.dtype(dtype)
        )
    except TypeError:
        raise InputError(f"desc: expected a NumPy dtype, got {dtype!r}") from None


def like(x: Any, dtype: Any = None) -> Descriptor:
    """A descriptor with the shape of `x`, an array or descriptor, and its dtype unless given."""
    x = x if hasattr(x, "dtype") else np.asarray(x)
    return desc(tuple(x.shape), x.dtype if dtype is None else dtype)


class KernelSpec:
    """A user's function, with what it declares of its outputs and of the arguments it updates."""

    def __init__(
        self,
        function: Any,
        outputs: Callable[..., Any] | None,
        inplace: Sequence[str | int],
        launch: Callable[..., Any] | None,
    ) -> None:
        source = getattr(function, "py_func", function)
        if not inspect.isfunction(source):
            raise InputError(
                f"kernel: expected a Python or @njit function, or a @cuda.jit one, got {function!r}"
            )
        self.function, self._rule = function, outputs
        self.name = f"kernel {source.__name__}"
        self.launch, self.is_cuda = launch, ".cuda." in type(function).__module__
        if launch is not None and not (self.is_cuda and callable(launch)):
            raise InputError(
                f"{self.name}: launch= takes a rule, and only for a @cuda.jit function"
            )
        self.parameters = inspect.signature(source).parameters
        names = list(self.parameters)
        if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in self.parameters.values()):
            raise InputError(
                f"{self.name}: expected plain parameters, got {inspect.signature(source)}"
            )
        if outputs is not None and not callable(outputs):
            raise InputError(f"{self.name}: expected a function for outputs=, got {outputs!r}")
        known: dict[Any, str] = dict(enumerate(names)) | {name: name for name in names}
        if unknown := [item for item in inplace if item not in known]:
            raise InputError(f"{self.name}: inplace= expected some of {names}, got {unknown}")
        self._inplace = {known[item] for item in inplace}

    def record(self, *args: Any, **kwargs: Any) -> Any:
        items = [self._operand(item) for item in self._in_order(args, kwargs)]
        tensors = {id(item): item for item in items if isinstance(item, Tensor)}
        positions = {key: position for position, key in enumerate(tensors)}
        values = [tensor.value for tensor in tensors.values()]
        with recorder().call(self.name, values):
            declared = self._apply("outputs", self._rule, items) if self._rule else ()
            types = self._types(declared)
            self._check_count(len(items), len(types))
            updated = self._updated(items)
            fields = (
                self.function,
                tuple(positions[id(item)] if isinstance(item, Tensor) else item for item in items),
                types,
                tuple(positions[id(tensor)] for tensor in updated),
            )
            call = (
                ops.CudaKernelCall(*fields, *self._configuration(items))
                if self.is_cuda
                else ops.KernelCall(*fields)
            )
            results = graph().add_node(call, *values).outputs
            for tensor, version in zip(updated, results[len(types) :], strict=True):
                tensor.write(version)
        outputs = tuple(Tensor(Storage(value)) for value in results[: len(types)])
        return outputs[0] if isinstance(declared, Descriptor) else outputs or None

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments by position, with the defaults of those that are left out."""
        items, named = list(args), dict(kwargs)
        for name, parameter in list(self.parameters.items())[len(args) :]:
            if name in named:
                items.append(named.pop(name))
            elif parameter.default is not parameter.empty and (named or self._rule is None):
                items.append(parameter.default)
            else:
                break
        if named:
            raise refusal(
                f"{self.name}: expected {list(self.parameters)}, got keywords {list(named)}"
            )
        return items

    def _check_count(self, given: int, outputs: int) -> None:
        if given + outputs != len(self.parameters):
            raise refusal(
                f"{self.name} takes {len(self.parameters)} parameters {list(self.parameters)}, "
                f"but got {given} arguments and {outputs} declared outputs"
            )

    @staticmethod
    def _operand(item: Any) -> Any:
        return item if item is None or isinstance(item, str) else as_tensor(item)

    def _configuration(self, items: list[Any]) -> tuple[Shape, Shape, Int]:
        launch = self.launch and self._apply("launch", self.launch, items)
        if not isinstance(launch, tuple | list) or len(launch) not in (2, 3):
            raise refusal(
                f"{self.name}: expected kernel[grid, block](...), or a launch= rule that gives "
                f"(grid, block[, shared_bytes]), got {launch!r}"
            )
        grid, block, (shared, *_) = map(as_shape, (*launch, 0)[:3])
        graph().require(int(max(len(grid), len(block)) <= 3), "a grid or block has at most 3 sizes")
        require_sizes(graph().require, (*grid, *block, shared))
        return (*grid, 1, 1, 1)[:3], (*block, 1, 1, 1)[:3], shared

    def _apply(self, role: str, rule: Callable[..., Any], items: list[Any]) -> Any:
        # A scalar is passed as it is, since an integer may decide a size.
        seen = [like(item) if isinstance(item, Tensor) and item.ndim else item for item in items]
        try:
            return rule(*seen)
        except ThunklineError:
            raise
        except Exception as error:
            raise KernelError(f"{graph().place}: the {role}= rule raised {error!r}") from error

    def _types(self, declared: Any) -> tuple[TensorType, ...]:
        types = []
        for item in declared if isinstance(declared, tuple | list) else [declared]:
            if not isinstance(item, Descriptor):
                raise refusal(f"{self.name}: outputs= must give tl.like or tl.desc, got {item!r}")
            shape = as_shape(item.shape)
            require_sizes(graph().require, shape)
            types.append(TensorType(item.dtype, shape))
        return tuple(types)

    def _updated(self, items: list[Any]) -> list[Tensor]:
        pairs = zip(self.parameters, items, strict=False)
        chosen = {id(i): i for name, i in pairs if name in self._inplace and isinstance(i, Tensor)}
        for tensor in chosen.values():
            tensor.check_writable()
        return list(chosen.values())
