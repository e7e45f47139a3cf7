"""The operands, rules and declared outputs that calls of kernels and host tasks share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...base.members import Holder
from ...descriptors import AtMost, Descriptor, like
from ...errors import KernelError, ThunklineError
from .. import symbolic as sym
from ..builders import build
from ..builders.formats import StorageFormat
from ..contents import integers, reported_sizes
from ..ir import Value
from ..ops.user import Collect, Drawn, Fixed, Group, Returned, UserCall
from ..shapes import TensorType
from ..symbolic import SIZE_LIMIT, Int, Shape
from ..tracing.operands import as_size, as_target, as_tensor
from ..tracing.recorder import graph, recorder, refusal
from ..tracing.tensor import Tensor
from .generators import TracedGenerator


def as_operand(item: object, is_updated: bool = False, is_rich: bool = True) -> Any:
    """Returns an argument of a kernel or host task in traced form. A list becomes an array.

    `is_rich` says that the callee also takes tuples, generators, functions and dtypes. Otherwise a
    tuple becomes an array too.
    """
    if item is None or isinstance(item, str):
        return item
    if is_rich and isinstance(item, tuple):
        parts = [as_operand(part, is_updated) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    if is_rich and isinstance(item, TracedGenerator):
        return item
    if is_rich and (callable(item) or isinstance(item, np.dtype)) and not isinstance(item, Holder):
        return Fixed(item)
    if isinstance(item, tuple) and len({as_tensor(part).dtype for part in item}) > 1:
        raise refusal("a tuple for a GPU or a C function becomes an array; expected one dtype")
    return as_target(item) if is_updated else as_tensor(item)


def tensors_in(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, tuple):
            yield from tensors_in(item)


def apply_rule(
    role: str, rule: Callable[..., Any], items: Sequence[Any], named: Mapping[str, Any] = {}
) -> Any:
    """Calls a user's rule, such as `outputs=`, with a descriptor in place of each array."""

    def seen(item: object) -> Any:
        # A scalar is passed as it is, since an integer may decide a size.
        if isinstance(item, tuple):
            parts = map(seen, item)
            return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
        if isinstance(item, Fixed):
            return item.value
        return like(item) if isinstance(item, Tensor) and item.ndim else item

    try:
        rule = recorder().adapt(rule)
        return rule(*map(seen, items), **{name: seen(item) for name, item in named.items()})
    except ThunklineError:
        raise
    except Exception as error:
        raise KernelError(f"{graph().location}: the {role}= rule raised {error!r}") from error


def ruled_size(item: object, role: str) -> Int:
    """Returns a size that a rule gave, with checks that it is neither negative nor too large."""
    if isinstance(item, int):
        graph().require(int(item <= SIZE_LIMIT), f"the {role}= rule gave a size that overflows")
    size = as_size(item, f"a size from {role}=")
    fits = sym.every(sym.is_exact(size), sym.at_most(size, SIZE_LIMIT))
    graph().require(fits, f"the {role}= rule gave a size that overflows")
    graph().require(sym.at_most(0, size), "expected a size of at least 0, got {}", size)
    return size


def descriptors_of(declared: Any, role: str) -> list[Descriptor]:
    """Returns what a rule gave as a list of descriptors, or refuses it."""
    items = list(declared) if isinstance(declared, tuple | list) else [declared]
    for item in items:
        if not isinstance(item, Descriptor):
            raise refusal(f"{graph().location}: {role}= must give tl.like or tl.desc, got {item!r}")
    return items


class Operands:
    """The arrays and numbers of one call, each listed once."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._positions: dict[object, int] = {}
        self._updated: dict[int, tuple[Tensor, StorageFormat | None]] = {}
        #: Whether an operand is a random generator.
        self.draws = False

    @property
    def updated(self) -> tuple[int, ...]:
        return tuple(self._updated)

    def add(self, item: object, storage: StorageFormat | None = None, updated: bool = False) -> Any:
        """Adds the arrays in an argument, and returns its entry for `UserCall.arguments`."""
        if isinstance(item, tuple):
            parts = (self.add(x, None, updated and not getattr(x, "is_scalar", True)) for x in item)
            return Group(type(item), tuple(parts))
        if isinstance(item, TracedGenerator):
            self.draws = True
            return Drawn(self.add(item.handle), item.kind)
        if not isinstance(item, Tensor):
            return item
        if (id(item), storage) not in self._positions:
            self._positions[id(item), storage] = len(self.values)
            self.values.append(storage.store(graph(), item.value) if storage else item.value)
        position = self._positions[id(item), storage]
        if updated:
            item.check_writable()
            self._updated[position] = item, storage
        return position

    def call(self, op: UserCall) -> CallResults:
        """Adds the op's node, and writes the operands that it updates."""
        results = graph().add_node(op, *self.values).outputs
        count = len(results) - len(self._updated)
        for (tensor, storage), new in zip(self._updated.values(), results[count:], strict=True):
            tensor.write(storage.load(graph(), new, tensor.value.shape) if storage else new)
        return CallResults(op, results[:count])


class CallResults:
    """The outputs of the node of a kernel or host task, sorted by their roles."""

    def __init__(self, op: UserCall, values: Sequence[Value]) -> None:
        self._op = op
        self.filled, self._stored = values[: op.filled], values[op.filled : len(op.outputs)]
        self.sizes = values[len(op.outputs)] if op.reports else None
        self._summary = values[-1] if op.allocated else None

    def returned(self) -> list[Value]:
        """Returns the values that the function returned, with the arrays that it allocated."""
        stored, allocated = iter(self._stored), iter(self._collected() if self._summary else ())
        return [next(allocated if item.is_allocated else stored) for item in self._op.returns]

    def _collected(self) -> Sequence[Value]:
        assert self._summary is not None
        sizes = iter(reported_sizes(graph(), self.sizes) if self.sizes else ())
        types = tuple(
            TensorType(item.dtype, tuple(next(sizes) for _ in range(item.rank)))
            for item in self._op.returns
            if item.is_allocated
        )
        return graph().add_node(Collect(types), self._summary).outputs


def allocated_sizes(returns: Iterable[Returned]) -> int:
    return sum(item.rank for item in returns if item.is_allocated)


class Outputs:
    """The arrays that a rule has declared. The callee gets each at its bound, in its format."""

    def __init__(
        self,
        declared: Sequence[Descriptor],
        formats: Sequence[StorageFormat | None],
        role: str = "outputs",
    ) -> None:
        self._declared, self._formats = declared, formats
        sizes = [size for item in declared for size in item.shape]
        if any(size is None for size in sizes):
            raise refusal(f"{graph().location}: a size that is not known needs a bound: tl.at_most")
        self._bounded = list(dict.fromkeys(size for size in sizes if isinstance(size, AtMost)))
        self._shapes = [
            tuple(ruled_size(s.bound if isinstance(s, AtMost) else s, role) for s in item.shape)
            for item in declared
        ]
        self.types = tuple(
            TensorType(item.dtype, storage.stored_shape(graph(), shape) if storage else shape)
            for item, shape, storage in zip(declared, self._shapes, formats, strict=True)
        )

    @property
    def reports(self) -> int:
        """The number of `tl.at_most` sizes, which the callee must report."""
        return len(self._bounded)

    def values(self, results: CallResults) -> list[Value]:
        """Returns the leading part of each array, as the callee reported it."""
        numbers = integers(graph(), results.sizes, "the sizes") if results.sizes else []
        reported = dict(zip(self._bounded, numbers, strict=True))
        values = []
        for item, bound, storage, value in zip(
            self._declared, self._shapes, self._formats, results.filled, strict=False
        ):
            shape = self._real_shape(item, bound, storage, reported)
            whole = storage.load(graph(), value, bound) if storage else value
            ranges = {axis: (0, 1, size) for axis, size in enumerate(shape)}
            values.append(
                whole if shape == bound else graph().add(build.region(bound, ranges), whole)
            )
        return values

    @staticmethod
    def _real_shape(
        item: Descriptor, bound: Shape, storage: StorageFormat | None, reported: dict[AtMost, Int]
    ) -> Shape:
        """Returns an output's shape with the reported sizes, and checks them against their bounds.

        A kernel counts as it sees the array, so it reports a blocked axis in blocks.
        """

        def stored(shape: Shape) -> Shape:
            return storage.stored_shape(graph(), shape) if storage else shape

        limits = stored(bound)
        real = list(limits)
        for axis, size in enumerate(item.shape):
            if isinstance(size, AtMost):
                number = reported[size]
                moved = stored((*bound[:axis], number, *bound[axis + 1 :]))
                [position] = (i for i, limit in enumerate(limits) if moved[i] != limit)
                inside = sym.every(sym.at_most(0, number), sym.at_most(number, limits[position]))
                message = "it reported a size of {}, outside its bound of {}"
                graph().require(inside, message, number, limits[position], error=KernelError)
                real[position] = sym.clamp(number, 0, SIZE_LIMIT)
        if real == list(limits):
            return bound
        return storage.logical_shape(tuple(real), bound) if storage else tuple(real)
