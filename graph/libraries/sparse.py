"""The stand-in for one of SciPy's sparse matrices or arrays: three arrays and a shape."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...base.members import Holder
from ...errors import InputError, also
from .. import symbolic as sym
from ..numpy_api.creation import arange, full
from ..numpy_api.dispatch import Array, as_array, new_array
from ..ops.linalg import SparseProduct
from ..tracing.operands import as_size, as_tensor
from ..tracing.promotion import cast
from ..tracing.recorder import graph, graph_break, recorder, require_native
from .matrices import Matrix

#: By format, the attributes that `SparseProduct` takes after the elements.
INDICES = {"csr": ("indptr", "indices"), "csc": ("indptr", "indices"), "coo": ("row", "col")}
_NAMES = {f"{layout}_{kind}" for layout in INDICES for kind in ("array", "matrix")}
_MISMATCH = also(InputError, ValueError)


def is_sparse(item: Any) -> bool:
    kind = type(item)
    return (
        kind.__name__ in _NAMES and kind.__module__.startswith("scipy.sparse.") and item.ndim == 2
    )


@dataclass(eq=False, repr=False)
class Sparse(Holder):
    """The stand-in for a CSR, CSC or COO matrix. `INDICES` names its `major` and `minor` arrays."""

    plain_type: type
    data: Array
    major: Array
    minor: Array
    shape: tuple[Any, Any]

    #: The attributes that a trace can read. Any other is left to Python.
    attributes = "T", "data", "diagonal", "dot", "dtype", "format", "ndim", "shape", "transpose"
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]
    ndim = 2

    def held(self) -> Iterable[object]:
        return self.data, self.major, self.minor

    @property
    def format(self) -> str:
        return self.plain_type.__name__[:3]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> Sparse:  # noqa: N802
        if self.format == "coo":
            return replace(self, major=self.minor, minor=self.major, shape=self.shape[::-1])
        other = "_csr_container" if self.format == "csc" else "_csc_container"
        kind = getattr(self.plain_type.__new__(self.plain_type), other)  # type: ignore[call-overload]
        return replace(self, plain_type=kind, shape=self.shape[::-1])

    def transpose(self) -> Sparse:
        return self.T

    def diagonal(self) -> Array:
        lines = self.major
        if self.format != "coo":
            lines = np.searchsorted(self.major[1:], arange(self.data.size), "right")
        only = replace(self, data=np.where(lines == self.minor, self.data, 0))
        return (only @ full(self.shape[1], 1, self.dtype))[: np.minimum(*self.shape)].copy()

    def __matmul__(self, other: object) -> Array:
        if isinstance(other, Sparse | Matrix):
            raise graph_break("a product of a sparse matrix and another matrix has no native form")
        x = as_array(other)
        with recorder().call("a sparse product", [x.value]):
            require_native(x.ndim in (1, 2), "but for a vector or a matrix")
            dtype = np.result_type(self.dtype, x.dtype)
            is_native = dtype.char in "fdFD" or dtype == np.int64
            require_native(is_native and x.dtype != np.float16, f"for {dtype}")
            columns = as_size(self.shape[1], "a size")
            problem = "expected {} rows, got {}"
            graph().require(
                sym.equal(columns, rows := x.value.shape[0]),
                problem,
                columns,
                rows,
                error=_MISMATCH,
            )
            result = self._product(self.data, x if x.ndim == 2 else x[:, None], dtype)
            return new_array((result if x.ndim == 2 else result[:, 0]).value)

    def _product(self, data: Array, x: Array, dtype: np.dtype) -> Array:
        if dtype.kind == "c":
            real = np.finfo(dtype).dtype
            parts = x.astype(dtype).view(real)
            result = self._product(data.real, parts, real).view(dtype)
            if data.dtype.kind == "c":
                result = result + 1j * self._product(data.imag, parts, real).view(dtype)
            return result
        index = np.result_type(self.major.dtype, self.minor.dtype)
        operands = zip((data, self.major, self.minor, x), (dtype, index, index, dtype), strict=True)
        rows = sym.clamp(as_size(self.shape[0], "a size"), 0, sym.SIZE_LIMIT)
        values = (cast(as_tensor(part).value, wanted) for part, wanted in operands)
        return new_array(graph().add(SparseProduct(self.format, rows), *values))

    def __rmatmul__(self, other: object) -> Array:
        return (self.T @ as_array(other).T).T

    def dot(self, other: object) -> Any:
        return self * other if as_tensor(other).is_scalar else self @ other

    def __mul__(self, other: object) -> Any:
        if not isinstance(other, Sparse | Matrix) and (factor := as_tensor(other)).is_scalar:
            return replace(self, data=self.data * factor)
        self._require_matrix()
        return self @ other

    def __rmul__(self, other: object) -> Any:
        if as_tensor(other).is_scalar:
            return self * other
        self._require_matrix()
        return self.__rmatmul__(other)

    def __neg__(self) -> Sparse:
        return replace(self, data=-self.data)

    def __eq__(self, other: object) -> Any:
        raise graph_break("a comparison of a sparse matrix has no native form")

    def _require_matrix(self) -> None:
        if not self.plain_type.__name__.endswith("matrix"):
            raise graph_break("a sparse array times an array has no native form", is_quiet=False)
