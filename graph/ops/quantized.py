"""Matrix products and convolutions with quantised weights, and lookups of bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ..ir import Op, Value
from ..shapes import Require, TensorType
from .fused import TakesEpilogue
from .views import Windows


class WeightFormat(NamedTuple):
    """How the weights of one column lie in 32-bit words. `passes/quantized/formats.py` has them."""

    #: "int8", "depthwise", "blocks", "float16" or "bfloat16"
    name: str
    bits: int
    #: The weights that share a scale and a zero point, if the words hold those.
    block: int = 0
    #: Whether the products of two neighbours with any bytes add up to an int16.
    pairs_fit: bool = False

    def __str__(self) -> str:
        if self.block:
            return f"{self.bits}-bit blocks of {self.block}"
        return "depthwise int8" if self.name == "depthwise" else self.name


@dataclass(frozen=True)
class QuantizedProduct(TakesEpilogue):
    """Multiplies rows, or an image's `windows`, by weights packed as int32 [columns, count].

    With integer weights the rows are uint8 and the sums int32, with no zero points. Otherwise the
    rows are float32 or the result of `RoundBlocks`, and the sums float32. A depthwise column reads
    only its own channel. Only a pass makes this op, from nodes whose sizes are already checked.
    """

    #: The kernel holds the offset of each pixel of a window in a table.
    MOST_TAPS: ClassVar[int] = 1024
    #: The kernel reads whole vectors, so a depthwise image has a multiple of this many channels.
    CHANNEL_STEP: ClassVar[int] = 16

    format: WeightFormat
    windows: Windows | None = None
    groups: int = 1

    @property
    def own_name(self) -> str:
        return f"{'Convolution' if self.windows else 'MatMul'} by {self.format}"

    @property
    def sum_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.format.name in ("int8", "depthwise") else np.float32)

    def own_type(self, require: Require, *inputs: Value) -> TensorType:
        x, words = inputs
        rows = x.shape[:-1]
        if self.windows:
            rows = (rows[0], *self.windows.positions(rows[1:]))
        return TensorType(self.sum_dtype, (*rows, words.shape[0]))


@dataclass(frozen=True)
class RoundBlocks(Op):
    """Rounds each `block` of a row of float32 to int8, in steps of 1/127 of its largest magnitude.

    The step, as float32, and the negated sum of the bytes, as int32, follow each block.
    """

    block: int

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        length = x.shape[-1] // self.block * (self.block + 8)
        return TensorType(np.dtype(np.int8), (*x.shape[:-1], length))


@dataclass(frozen=True)
class LookUp(Op):
    """Replaces each byte by its entry in a table of 256 bytes. An int8 counts as its bits."""

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        x, table = inputs
        return TensorType(table.dtype, x.shape)
