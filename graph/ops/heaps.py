"""Ops on heaps: memory that grows while a call runs. Only program order links these ops."""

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
    """A read or write of a heap, at a position.

    The first operands are a handle, the position and, if it `is_checked`, a count of positions. A
    checked position is a Python index: it may count from the end, or raise `IndexError`.
    """

    #: The bytes from one position to the next.
    unit: Int
    is_checked: bool

    deterministic = False


@dataclass(frozen=True)
class Store(HeapAccess):
    """Writes its last operand to a heap, at the position."""

    #: Whether the heap is known to have the room, so that it stays where it is.
    is_reserved: bool = False

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return []


@dataclass(frozen=True)
class Load(HeapAccess):
    """Reads a tensor of `type` from a heap, at the position."""

    type: TensorType

    @property
    def has_effects(self) -> bool:
        return self.is_checked

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return self.type
