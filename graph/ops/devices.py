"""Ops about where a value lives. Devices are named "cpu" and "cuda:N"."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..ir import Node, Op, Value
from ..shapes import Require, TensorType


@dataclass(frozen=True)
class _Placing(Op):
    device: str

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return inputs[0].type

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray:
        return contents[0]


@dataclass(frozen=True)
class OnDevice(_Placing):
    """Asks that its operand be computed on `device`. Placement removes it."""


@dataclass(frozen=True)
class DeviceCopy(_Placing):
    """Copies its operand to `device`. Before placement, `source` asks where that is computed."""

    source: str | None = None

    @property
    def name(self) -> str:
        return "device_copy"
