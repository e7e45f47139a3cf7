"""Arrays without their data: what ports declare, and what rules of kernels take and give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import InputError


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
    """An input or output. A size that may vary is a name or None; an unknown shape is None."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b for a, b in pairs if isinstance(a, int))

    def __str__(self) -> str:
        return str(self.dtype) if self.shape is None else describe(self.dtype, self.shape)


class Unknown:
    """Stands for a data-dependent number in a message or a report."""

    def __format__(self, specification: str) -> str:
        return format("?", specification.partition(",")[0].partition(".")[0])

    def __repr__(self) -> str:
        return "?"


def describe(dtype: Any, shape: Sequence[Any]) -> str:
    return f"{dtype}[{','.join('?' if size is None else str(size) for size in shape)}]"


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether `dtype` only stores floats, which are computed in float32."""
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


def is_storable(dtype: np.dtype) -> bool:
    """Dates and records can be moved and given to kernels, though not computed with."""
    is_record = bool(dtype.names) and not dtype.hasobject
    return dtype.kind in "biufcmM" or is_record or is_narrow_float(dtype)


# A subclass may define these and still compute as a plain array does.
_HARMLESS = {"__new__", "__init__", "__array_finalize__", "__reduce__", "__setstate__"} | {
    *("__doc__", "__module__", "__repr__", "__str__", "__array_priority__")
}


def acts_as_array(array: np.ndarray) -> bool:
    """Whether its class leaves the arithmetic and the indexing of `ndarray` as they are."""
    own = (base for base in type(array).__mro__ if base not in (np.ndarray, np.memmap, object))
    return not any(hasattr(np.ndarray, n) and n not in _HARMLESS for b in own for n in vars(b))


def needs_value(name: str) -> InputError:
    return InputError(f'input "{name}" decides a size or a branch: expected its value')
