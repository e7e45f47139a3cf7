"""Memory that grows while a call runs. Its ops keep their order, and so need no other link."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..ir import Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int


@dataclass(frozen=True)
class OpenHeap(Op):
    """Gives the handle of an empty heap."""

    deterministic = False

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return TensorType(np.dtype(np.int64), ())


@dataclass(frozen=True)
class CloseHeap(Op):
    deterministic = False

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return []


@dataclass(frozen=True)
class HeapAccess(Op):
    """The first operands are a handle, a position and, if it `is_checked`, a count of positions.

    A checked position is an index of Python's: it may count from the end, or be an `IndexError`.
    """

    #: The bytes from one position to the next.
    unit: Int
    is_checked: bool

    deterministic = False


@dataclass(frozen=True)
class Store(HeapAccess):
    """Writes the last operand at the position."""

    #: Whether the heap is known to have the room, so that it stays where it is.
    is_reserved: bool = False

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return []


@dataclass(frozen=True)
class Load(HeapAccess):
    type: TensorType

    @property
    def has_effects(self) -> bool:
        return self.is_checked

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return self.type
