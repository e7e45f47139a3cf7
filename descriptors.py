"""Arrays without their data: what ports declare, and what rules of kernels take and give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .base.dtypes import STRING_CODE, STRINGS
from .base.messages import describe
from .errors import InputError

#: A sequence's table has a row for each tensor: the offset of its elements, its rank, and after
#: these two its sizes, padded with zeros.
TABLE_HEAD = 2
# Where NumPy's name for a type, less its underscores, is not ONNX's.
_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
}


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

    def __reduce__(self) -> tuple[Any, ...]:
        return desc, (self.shape, self.dtype)

    def __repr__(self) -> str:
        return describe(self.dtype, [s if isinstance(s, int) else None for s in self.shape])


class Guess(Descriptor):
    """Stands for a model's input of which only the rank is known. Its sizes need not fit."""


@dataclass(frozen=True, eq=False)
class AtMost:
    bound: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return at_most, (self.bound,)


@dataclass(frozen=True)
class Tiling:
    """What a tiling rule gives, unless it gives just `blocks`. Each may be a run-time number.

    `key` selects one of the kernel's bodies. `data` are scalars for it. `clean` says whether the
    arrays in `zeroed=` are cleared. `threads` is the size of a CUDA block.
    """

    blocks: Any
    key: Any = 0
    data: Sequence[Any] = ()
    clean: Any = True
    threads: Any = 128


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


def at_most(bound: Any) -> AtMost:
    """A size for `desc` that the kernel reports. Outputs that share the object share the size."""
    return AtMost(bound)


@dataclass(frozen=True)
class Port:
    """An input or output. A size that may vary is a name or None; an unknown shape is None.

    In a container, `dtype` and `shape` are those of the tensors. Strings have the dtype `object`.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    #: "optional", "seq" or "map" for each container around the tensors, from the outside in.
    containers: tuple[str, ...] = field(default=(), repr=False)
    #: The dtype of a map's keys.
    key: np.dtype | None = field(default=None, repr=False)
    #: The model's own strings in the order of their codes, if any can pass through this port.
    vocabulary: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @property
    def type(self) -> str | None:
        """As ONNX Runtime spells it, such as "seq(tensor(float))". None if it is not declared."""
        if self.dtype is None:
            return None
        text = f"tensor({_onnx_name(self.dtype)})"
        for container in reversed(self.containers):
            key = f"{_onnx_name(np.dtype(self.key))}," if container == "map" else ""
            text = f"{container}({key}{text})"
        return text

    @property
    def has_strings(self) -> bool:
        return STRINGS in (self.dtype, self.key)

    @property
    def is_numeric(self) -> bool:
        """Whether it is certain to be one tensor of numbers, which needs no encoding."""
        return not (self.containers or self.vocabulary or self.has_strings)

    @property
    def element(self) -> Port:
        """What its outermost container holds."""
        return replace(self, containers=self.containers[1:])

    def parts(self, is_input: bool) -> list[Port]:
        """The tensors of numbers and codes that stand for it in a graph."""
        if self.is_numeric:
            return [self]

        def part(suffix: str, dtype: np.dtype | None, shape: Any) -> Port:
            return Port(self.name + suffix, STRING_CODE if dtype == STRINGS else dtype, shape)

        match self.containers:
            case ["optional", *_]:
                return [part(".present", np.dtype(bool), ()), *self.element.parts(is_input)]
            case [*_, "map"]:
                return [part(".keys", self.key, (None,)), part(".values", self.dtype, (None,))]
            case ["seq"]:
                # An input has a bit for each rank that occurs, so that each set has a variant.
                ranks = [part(".ranks", np.dtype(np.int64), ())] if is_input else []
                table = part(".table", np.dtype(np.int64), (None, None))
                return [part(".elements", self.dtype, (None,)), table, *ranks]
        return [part("", self.dtype, self.shape)]

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b for a, b in pairs if isinstance(a, int))

    def __str__(self) -> str:
        if self.containers:
            return str(self.type)
        name = "string" if self.dtype in (object, STRING_CODE) else str(self.dtype)
        return name if self.shape is None else describe(name, self.shape)


def parts_of(ports: Sequence[Port], is_input: bool) -> list[Port]:
    return [part for port in ports for part in port.parts(is_input)]


def _onnx_name(dtype: np.dtype) -> str:
    return _ONNX_NAMES.get(dtype.name, dtype.name.replace("_", ""))
