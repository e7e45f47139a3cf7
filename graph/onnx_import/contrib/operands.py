"""The operands of the quantised operators: bytes, each with a scale and a zero point."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...contents import known_contents
from ...ir import constant
from ..operators.conversion import OperatorCall
from ..operators.quantization import saturated


@dataclass(frozen=True)
class QuantizationGrid:
    """A scale and a zero point, by which a quantised level means `(level - zero) * scale`."""

    scale: Term
    zero: Term

    def is_same(self, other: QuantizationGrid) -> bool:
        """Whether both grids are constant, and equal."""
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        known = [[known_contents(x.graph, x.value) for x in pair] for pair in pairs]
        return all(a is not None and b is not None and a.item() == b.item() for a, b in known)

    def centred(self, levels: Term) -> Term:
        return levels.cast(np.int32) - self.zero.cast(np.int32)

    def dequantize(self, levels: Term) -> Term:
        return self.centred(levels).cast(np.float32) * self.scale

    def quantize(self, x: Term) -> Term:
        return self.level(x.then(ops.Elementwise("divide", quantizes=True), self.scale))

    def level(self, steps: Term) -> Term:
        """Returns the level that is nearest to `steps` from the zero point."""
        return saturated(steps, self.zero)

    def nearest(self, level: Term) -> Term:
        """Rounds a fractional level that already includes the zero point, which affects ties."""
        return saturated(level, self.zero.like(0))


def byte_input(call: OperatorCall, position: int) -> Term:
    x = call.term(position)
    message = f"expected int8 or uint8 as input {position}, got {x.dtype}"
    call.graph.require(int(x.dtype in (np.int8, np.uint8)), message)
    return x


def scalar_input(call: OperatorCall, position: int, dtype: np.dtype | type) -> Term:
    x = call.term(position)
    message = f"expected {np.dtype(dtype)} as input {position}, got {x.dtype}"
    call.graph.require(int(x.dtype == dtype), message)
    message = f"expected one element as input {position}, got {{}}"
    call.graph.require(sym.equal(x.value.size, 1), message, x.value.size)
    return x.reshape()


def grid_at(call: OperatorCall, position: int, dtype: np.dtype) -> QuantizationGrid:
    """Returns the grid of the scalar scale at `position`, and the optional zero point after it."""
    scale = scalar_input(call, position, np.float32)
    if call.optional(position + 1) is None:
        return QuantizationGrid(scale, Term.number(call.graph, 0, dtype))
    return QuantizationGrid(scale, scalar_input(call, position + 1, dtype))


def quantized_input(call: OperatorCall, position: int) -> tuple[Term, QuantizationGrid]:
    levels = byte_input(call, position)
    return levels, grid_at(call, position + 1, levels.dtype)


def channels_first(call: OperatorCall, image: Term) -> Term:
    call.graph.require(int(image.rank > 2), "expected an image of at least 3 axes")
    return image.move_axis(-1, 1) if call.attribute("channels_last", 0) else image


def channels_restored(call: OperatorCall, image: Term) -> Term:
    return image.move_axis(1, -1) if call.attribute("channels_last", 0) else image


def require_block_size(call: OperatorCall, block: int) -> None:
    message = "expected a block_size that is a power of 2 and at least 16, got {}"
    call.graph.require(int(block >= 16 and block.bit_count() == 1), message, block)


def unpacked(x: Term, bits: int) -> Term:
    """Unpacks numbers of `bits` along the last axis to a byte each, lowest bits first."""
    if bits == 8:
        return x
    shifts, mask = np.arange(0, 8, bits, dtype=np.uint8), (1 << bits) - 1
    shape = *x.shape[:-1], x.shape[-1] * len(shifts)
    if (data := x.value.data) is None:
        fields = x.reshape(*x.shape, 1) >> constant(shifts)
        return fields.apply("bitwise_and", mask).reshape(*shape)
    # Constant folding leaves results that outgrow their operands.
    return x.like(constant(np.stack([data >> n & mask for n in shifts], -1).reshape(shape)))
