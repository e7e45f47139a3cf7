"""Finds one kind of stand-in for two values that meet after a branch or a trip of a loop."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..builders import build
from ..ir import Value, constant
from ..symbolic import is_data_dependent
from .promotion import HugeInteger, result_dtype
from .recorder import graph
from .storage import Storage
from .tensor import Tensor


class TensorKind(NamedTuple):
    """A stand-in's dtype, and whether it is an array, a NumPy scalar or a Python number."""

    dtype: np.dtype
    is_scalar: bool
    is_number: bool

    @staticmethod
    def of(tensor: Tensor) -> TensorKind:
        return TensorKind(tensor.dtype, tensor.is_scalar, tensor.is_number)

    def tensor(self, value: Value) -> Tensor:
        return Tensor(Storage(value), is_scalar=self.is_scalar, is_number=self.is_number)


class Taken(NamedTuple):
    """A stand-in with the contents that it had at the end of a body."""

    tensor: Tensor
    value: Value

    @staticmethod
    def of(tensor: Tensor) -> Taken:
        return Taken(tensor, tensor.value)

    def blank(self) -> Tensor:
        """Returns zeros of the same kind, to fill in on a path where the variable has no value."""
        shape = [0 if is_data_dependent(size) else size for size in self.value.shape]
        zeros = build.expand(graph(), constant(0, self.value.dtype), shape)
        return TensorKind.of(self.tensor).tensor(zeros)


def declared_kind(a: Tensor, b: Tensor) -> TensorKind | None:
    """Returns the kind of a result of `tl.cond` or a `tl` loop, or None if the dtypes conflict.

    A Python number takes the dtype of the other value.
    """
    if a.dtype != b.dtype and not (a.is_number or b.is_number):
        return None
    dtype = a.dtype if a.dtype == b.dtype else result_dtype([a, b])
    return TensorKind(dtype, a.is_scalar and b.is_scalar, a.is_number and b.is_number)


def common_kind(a: Taken, b: Taken) -> TensorKind | None:
    """Returns the kind of two values if they have one type, dtype and rank, or else None.

    Python's own statements promote nothing, unlike `tl.cond`.
    """
    x, y = a.tensor, b.tensor
    if a.value.rank != b.value.rank or isinstance(x, HugeInteger) or isinstance(y, HugeInteger):
        return None
    return TensorKind.of(x) if TensorKind.of(x) == TensorKind.of(y) else None


def holds_exactly(value: Value, dtype: np.dtype) -> bool:
    """Whether `dtype` can hold a value without rounding: a constant's number, or else any."""
    if value.data is None:
        is_rounded = value.dtype == np.int64 and dtype.kind in "fc"
        return bool(np.can_cast(value.dtype, dtype)) and not is_rounded
    if value.dtype.kind == "c" and dtype.kind != "c":
        return False
    with np.errstate(all="ignore"):
        number, stored = value.data.item(), value.data.astype(dtype).item()
    return stored == number or number != number
