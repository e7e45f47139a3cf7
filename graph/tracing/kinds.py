"""What one stand-in must be, to stand for either of two that meet after a branch or a trip."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..builders import build
from ..ir import Value, constant
from ..symbolic import is_data_dependent
from .promotion import HugeInteger, result_dtype
from .recorder import graph
from .storage import Storage
from .tensor import Tensor

_INT64 = np.dtype(np.int64)


class Kind(NamedTuple):
    dtype: np.dtype
    is_scalar: bool
    is_number: bool
    ambiguous: np.dtype | None = None

    @staticmethod
    def of(tensor: Tensor) -> Kind:
        return Kind(tensor.dtype, tensor.is_scalar, tensor.is_number, tensor.ambiguous)

    def tensor(self, value: Value) -> Tensor:
        made = Tensor(Storage(value), is_scalar=self.is_scalar, is_number=self.is_number)
        made.ambiguous = self.ambiguous
        return made


class Taken(NamedTuple):
    """A stand-in with the contents that it had at the end of a body."""

    tensor: Tensor
    value: Value

    @staticmethod
    def of(tensor: Tensor) -> Taken:
        return Taken(tensor, tensor.value)

    def blank(self) -> Tensor:
        """Takes its place on a path where there is nothing."""
        shape = [0 if is_data_dependent(size) else size for size in self.value.shape]
        zeros = build.expand(graph(), constant(0, self.value.dtype), shape)
        return Kind.of(self.tensor).tensor(zeros)


def declared_kind(a: Tensor, b: Tensor) -> Kind | None:
    """For `tl.cond` and its kin: a Python number gives way to the other."""
    if a.dtype != b.dtype and not (a.is_number or b.is_number):
        return None
    dtype = a.dtype if a.dtype == b.dtype else result_dtype([a, b])
    return Kind(dtype, a.is_scalar and b.is_scalar, a.is_number and b.is_number)


def common_kind(a: Taken, b: Taken) -> Kind | None:
    """For Python's statements: one that holds the values of both, if there is one."""
    x, y = a.tensor, b.tensor
    if a.value.rank != b.value.rank or isinstance(x, HugeInteger) or isinstance(y, HugeInteger):
        return None
    if Kind.of(x) == Kind.of(y):
        return Kind.of(x)
    if x.dtype != y.dtype and a.value.rank:
        return None
    dtype, marks = result_dtype([x, y]), {x.ambiguous, y.ambiguous} - {None}
    kind = Kind(dtype, x.is_scalar and y.is_scalar, x.is_number and y.is_number)
    if dtype.kind not in "iu":
        return kind
    marks |= {t.dtype for t in (x, y) if not t.is_number and t.dtype.kind in "iu"}
    if len(marks) > 1:
        return None
    if marks <= {_INT64}:
        return kind
    [narrow] = marks
    fits = all(holds_exactly(t.value, narrow) for t in (a, b) if t.tensor.is_number)
    if fits or narrow == np.uint64:
        return Kind(np.dtype(narrow), kind.is_scalar, False, narrow)
    return Kind(_INT64, True, True, narrow)


def holds_exactly(value: Value, dtype: Any) -> bool:
    if value.data is None:
        return bool(np.can_cast(value.dtype, dtype)) or dtype == np.float64
    with np.errstate(all="ignore"):
        return bool(np.array_equal(value.data.astype(dtype), value.data, equal_nan=True))
