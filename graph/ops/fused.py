"""Ops that run as one loop nest."""

from __future__ import annotations

from dataclasses import dataclass

from ..formulas import Formula
from ..ir import Op, Value
from ..shapes import Require, TensorType
from .movement import Scatter, Update

_MOST_NAMED = 48


@dataclass(frozen=True)
class Fused(Op):
    """A loop nest that computes `formula`. `parts` names the ops that it stands for."""

    formula: Formula
    parts: tuple[str, ...]
    types: tuple[TensorType, ...]

    @property
    def name(self) -> str:
        more = len(self.parts) - _MOST_NAMED
        return " + ".join(self.parts[:_MOST_NAMED]) + f" + {more} more" * (more > 0)

    def infer(self, require: Require, *inputs: Value) -> tuple[TensorType, ...]:
        return self.types


@dataclass(frozen=True)
class Assign(Op):
    """An in-place update or scatter of the first operand, with values that a fusion computes."""

    change: Update | Scatter
    fusion: Fused

    @property
    def name(self) -> str:
        return self.fusion.name + " + Update" * isinstance(self.change, Update)

    @property
    def has_effects(self) -> bool:
        return self.change.has_effects

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return inputs[0].type


@dataclass(frozen=True, kw_only=True)
class TakesEpilogue(Op):
    """An op whose kernel applies an elementwise `epilogue` to its result while that is in cache.

    The epilogue's operand number `position` is that result. Its others follow the op's own.
    """

    epilogue: Fused | None = None
    position: int = 0

    @property
    def own_name(self) -> str:
        return type(self).__name__

    @property
    def name(self) -> str:
        return f"{self.own_name} + {self.epilogue.name}" if self.epilogue else self.own_name

    def own_type(self, require: Require, *inputs: Value) -> TensorType:
        raise NotImplementedError

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return self.epilogue.types[0] if self.epilogue else self.own_type(require, *inputs)
