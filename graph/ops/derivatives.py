"""The ops that only differentiation needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir import Op, Value
from ..shapes import Require, TensorType

#: A reverse-mode rule. From the cotangents of a call's results, the results and the operands, it
#: gives a cotangent for each operand, or None where that has no derivative.
Pullback = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Sequence[Value | None]]


@dataclass(frozen=True, eq=False)
class Mark(Op):
    """An identity on its last operands that says how they depend on the first `sources`.

    Without a `rule`, the one result has the derivative of the one source, or none if there is no
    source. No mark outlives its trace.
    """

    sources: int
    #: The name of a built-in rule, or a user's own.
    rule: str | Pullback | None = None

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return [value.type for value in inputs[self.sources :]]


@dataclass(frozen=True)
class Empty(Op):
    """An uninitialised tensor. Its maker must read only the elements that it has written."""

    type: TensorType

    deterministic = False

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return self.type
