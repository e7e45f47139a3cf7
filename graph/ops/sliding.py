"""Ops that slide a window over an image, which is stored as [N, *space, C]."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from .. import symbolic as sym
from ..ir import Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int, Shape
from .elementwise import require_one_dtype
from .fused import TakesEpilogue
from .views import Windows, require_sizes


@dataclass(frozen=True)
class Motion:
    """The strides, dilations and padding `widths` of a sliding window, for each spatial axis."""

    steps: tuple[int, ...]
    dilations: tuple[int, ...]
    widths: tuple[tuple[Int, Int], ...]

    def padded(self, space: Shape) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(space, self.widths, strict=True))

    def windows(self, sizes: Shape) -> Windows:
        return Windows(sizes, self.steps, self.dilations)

    def positions(self, require: Require, image: Shape, sizes: Shape) -> Shape:
        """Returns the batch size, and the number of windows along each spatial axis."""
        for width in (width for pair in self.widths for width in pair):
            require(sym.at_most(0, width), "expected padding of at least 0, got {}", width)
        for size in sizes:
            require(sym.less(0, size), "expected a window of at least 1, got {}", size)
        space, windows = self.padded(image[1:-1]), self.windows(sizes)
        windows.check(require, (image[0], *space, image[-1]))
        return (image[0], *windows.positions(space))


@dataclass(frozen=True)
class Convolution(TakesEpilogue):
    """Convolves an image with weights [F, *window, C / groups], and adds a bias [F].

    With `has_residual` a fourth operand, of the result's shape, is added. The sum is then held
    within `limits`. Both happen in registers, before any epilogue.
    """

    #: With fewer channels or filters, Winograd's transforms cost what its products save.
    LEAST_TRANSFORMED: ClassVar[int] = 32

    motion: Motion
    groups: int
    has_residual: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)
    #: Whether Winograd's method, which rounds differently, may be used at sizes where it pays.
    may_transform: bool = False

    @property
    def own_name(self) -> str:
        steps = {
            "residual": self.has_residual,
            "clamp": self.limits != (-math.inf, math.inf),
        }
        return " + ".join(["Convolution", *filter(steps.get, steps)])

    def own_type(self, require: Require, *inputs: Value) -> TensorType:
        image, weights, bias = inputs[:3]
        filters, channels = weights.shape[0], weights.shape[-1] * self.groups
        message = "expected {} channels, got {}"
        require(sym.equal(image.shape[-1], channels), message, channels, image.shape[-1])
        message = "{} groups do not divide the filters"
        require(sym.equal(filters % self.groups, 0), message, self.groups)
        require(sym.equal(bias.size, filters), "expected {} biases, got {}", filters, bias.size)
        positions = self.motion.positions(require, image.shape, weights.shape[1:-1])
        return TensorType(require_one_dtype(require, inputs), (*positions, filters))


@dataclass(frozen=True)
class Pooling(TakesEpilogue):
    """Reduces each window of each channel by "add" or "maximum". Padding takes no part."""

    #: The kernel has a loop for each axis of space.
    MOST_AXES: ClassVar[int] = 3

    function: str
    sizes: tuple[int, ...]
    motion: Motion

    @property
    def own_name(self) -> str:
        return f"pool_{self.function}"

    def own_type(self, require: Require, *inputs: Value) -> TensorType:
        [image] = inputs
        positions = self.motion.positions(require, image.shape, self.sizes)
        return TensorType(image.dtype, (*positions, image.shape[-1]))


@dataclass(frozen=True)
class Interleave(Op):
    """Moves channels into space: the second half of a transposed convolution.

    The operand's channels are [groups, *steps, rest]. Each pixel becomes a box of `steps`, and the
    result is `space` pixels of those from `starts`.
    """

    groups: int
    steps: tuple[int, ...]
    starts: Shape
    space: Shape

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        require_sizes(require, self.space)
        channels = x.shape[-1] // math.prod(self.steps)
        return TensorType(x.dtype, (x.shape[0], *self.space, channels))
