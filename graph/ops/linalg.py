"""Matrix products, and factorisations."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from ...base.dtypes import is_narrow_float
from .. import symbolic as sym
from ..ir import Op, Value
from ..shapes import Require, TensorType, broadcast_shapes
from ..symbolic import Int, Shape
from .elementwise import require_one_dtype
from .fused import TakesEpilogue


@dataclass(frozen=True)
class MatMul(TakesEpilogue):
    """The matrix product over the last two axes. The other axes broadcast."""

    #: If not 0, the rows may be rounded to int8 in blocks of this many elements.
    rounds_in: int = 0
    #: The 16-bit dtype that the operands were widened from, if they were.
    stored: np.dtype | None = field(default=None, compare=False)

    @staticmethod
    def sum_dtype(operands: np.dtype) -> np.dtype:
        """Returns the dtype of the product.

        That of 16-bit operands, which only GPUs take, is float32.
        """
        return np.dtype(np.float32) if operands.itemsize == 2 else operands

    def own_type(self, require: Require, *inputs: Value) -> TensorType:
        a, b = inputs
        dtype = require_one_dtype(require, inputs)
        require(int(a.rank >= 2 and b.rank >= 2), "expected matrices")
        require(sym.equal(a.shape[-1], b.shape[-2]), "inner sizes differ")
        batch = broadcast_shapes(require, a.shape[:-2], b.shape[:-2])
        return TensorType(self.sum_dtype(dtype), (*batch, a.shape[-2], b.shape[-1]))


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(queries @ keys * scale + mask) @ values`, without ever holding all the scores.

    The operands are queries, keys (already transposed), values, a scale of one element, and a
    mask. Only a pass makes this op, from nodes whose sizes are already checked. On the CPU, the
    keys and values of float32 queries may both be in 16 bits.
    """

    shape: Shape
    #: What the result is rounded to, if not the operands' dtype.
    stored: np.dtype | None = None
    #: Whether a query whose softmax is NaN, as when all keys are hidden, gives zeros. CPU only.
    zeroes_nan: bool = False
    #: Whether a mask below `HIDING` stands in for the score, even for one that is NaN. CPU only.
    mask_replaces: bool = False

    #: A bias so low that no score changes it, and that gives its key a weight of exactly 0.
    HIDING: ClassVar[float] = -(2.0**100)

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        queries, keys, values, *others = inputs
        is_narrow = is_narrow_float(require_one_dtype(require, [keys, values]))
        dtype = require_one_dtype(require, [queries, *others, *(() if is_narrow else [keys])])
        return TensorType(dtype if self.stored is None else self.stored, self.shape)


@dataclass(frozen=True)
class SparseProduct(Op):
    """A sparse matrix times a dense one.

    The operands are the stored elements; the row pointers of "csr", the column pointers of "csc" or
    the rows of "coo"; the other indices; and the dense matrix.
    """

    layout: str
    rows: Int

    # The kernel checks the indices, so the op is never run early.
    deterministic = False

    @property
    def name(self) -> str:
        return f"{self.layout} product"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        data, major, minor, x = inputs
        lines = {"csr": self.rows + 1, "csc": x.shape[0] + 1, "coo": data.size}[self.layout]
        fits = sym.every(sym.equal(major.size, lines), sym.equal(minor.size, data.size))
        require(fits, "the arrays of the sparse matrix do not fit its shape")
        require_one_dtype(require, (major, minor))
        return TensorType(require_one_dtype(require, (data, x)), (self.rows, x.shape[1]))


@dataclass(frozen=True)
class LapackCall(Op):
    """Calls a routine of SciPy's LAPACK.

    Its results are the new values of the operands `written`.
    """

    routine: str
    written: tuple[int, ...]

    deterministic = False

    @property
    def name(self) -> str:
        return f"LAPACK {self.routine}"

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return [inputs[position].type for position in self.written]
