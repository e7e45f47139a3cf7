"""What the rules of users' kernels take and give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ..shapes import describe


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
