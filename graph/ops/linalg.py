"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from .. import symbolic as sym
from ..ir import Op, Value
from ..shapes import Require, TensorType, broadcast_shapes
from ..symbolic import Shape
from .elementwise import require_one_dtype
from .fused import Fused


@dataclass(frozen=True)
class MatMul(Op):
    """The product over the last two axes; the others broadcast.

    An `epilogue` is applied to each part of the product while that is in cache. Its operand number
    `position` is the product, and its others follow the two matrices.
    """

    epilogue: Fused | None = None
    position: int = 0

    @property
    def name(self) -> str:
        return "MatMul" if self.epilogue is None else f"MatMul + {self.epilogue.name}"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        if self.epilogue is not None:
            return self.epilogue.infer(require)
        a, b = inputs
        dtype = require_one_dtype(require, inputs)
        require(int(a.rank >= 2 and b.rank >= 2), "expected matrices")
        require(sym.equal(a.shape[-1], b.shape[-2]), "inner sizes differ")
        batch = broadcast_shapes(require, a.shape[:-2], b.shape[:-2])
        return TensorType(dtype, (*batch, a.shape[-2], b.shape[-1]))


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(queries @ keys * scale + mask) @ values`, without ever holding all the scores.

    The operands are queries, keys (already transposed), values, a scale of one element, and a
    mask. Only a pass makes this op, from nodes whose sizes are already checked.
    """

    shape: Shape

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return TensorType(require_one_dtype(require, inputs), self.shape)
