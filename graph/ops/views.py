"""Ops that only change how a buffer is indexed."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...base.dtypes import is_low_bit
from .. import symbolic as sym
from ..ir import Node, Op, Value
from ..layout import Layout
from ..shapes import Require, TensorType, is_static, require_broadcast_to
from ..symbolic import Shape


@dataclass(frozen=True)
class View(Op):
    def layout(self, source: Layout) -> Layout | None:
        """Returns the result's layout in the buffer of `source`, or None if that takes a copy.

        A dense source never does.
        """
        raise NotImplementedError

    def check(self, require: Require, source: Shape) -> None:
        """Records what must hold of the source's shape."""

    @property
    def is_static(self) -> bool:
        return all(is_static(getattr(self, field.name)) for field in fields(self))

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [source] = inputs
        self.check(require, source.shape)
        layout = self.layout(Layout.dense(source.shape))
        assert layout is not None
        return TensorType(source.dtype, layout.shape)

    def of_array(self, array: np.ndarray) -> np.ndarray:
        """Applies this static view to `array`, copying only if its strides allow nothing else."""
        if is_low_bit(array.dtype):  # The array interface cannot name them all.
            return self.of_array(array.view(np.uint8)).view(array.dtype)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        layout: Any = self.layout(Layout(array.shape, strides))
        if layout is None:
            return self.of_array(array.copy())
        if 0 in layout.shape:
            return np.empty(layout.shape, array.dtype)
        first = as_strided(array, (2,), (layout.offset * array.itemsize,))[1:]
        steps = [stride * array.itemsize for stride in layout.strides]
        return as_strided(first, layout.shape, steps, writeable=False)

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray | None:
        if not self.is_static:
            return None
        [source] = contents
        positions = self.of_array(np.arange(source.size).reshape(source.shape))
        return source.ravel()[positions.ravel()].reshape(positions.shape)


def require_sizes(require: Require, shape: Shape) -> None:
    for size in shape:
        require(sym.at_most(0, size), "expected a size of at least 0, got {}", size)


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def check(self, require: Require, source: Shape) -> None:
        require_sizes(require, self.shape)
        count = sym.product(source)
        message = "cannot reshape {} elements to [" + ",".join(["{}"] * len(self.shape)) + "]"
        require(sym.equal(count, sym.product(self.shape)), message, count, *self.shape)

    def layout(self, source: Layout) -> Layout | None:
        return source.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    @property
    def inverse(self) -> Transpose:
        return Transpose(tuple(self.order.index(axis) for axis in range(len(self.order))))

    def permute(self, items: Shape) -> Shape:
        return tuple(items[axis] for axis in self.order)

    def check(self, require: Require, source: Shape) -> None:
        is_permutation = sorted(self.order) == list(range(len(source)))
        require(
            int(is_permutation), f"{list(self.order)} is not a permutation of {len(source)} axes"
        )

    def layout(self, source: Layout) -> Layout:
        return Layout(self.permute(source.shape), self.permute(source.strides), source.offset)


@dataclass(frozen=True)
class Slice(View):
    """A view of `shape[i]` elements from `starts[i]` by `steps[i]`.

    Its maker keeps it in bounds.
    """

    starts: Shape
    steps: Shape
    shape: Shape

    def layout(self, source: Layout) -> Layout:
        offset = source.offset
        strides = []
        for start, step, stride in zip(self.starts, self.steps, source.strides, strict=True):
            offset += start * stride
            strides.append(step * stride)
        return Layout(self.shape, tuple(strides), offset)


@dataclass(frozen=True)
class Expand(View):
    shape: Shape

    def check(self, require: Require, source: Shape) -> None:
        require_sizes(require, self.shape)
        require_broadcast_to(require, source, self.shape)

    def layout(self, source: Layout) -> Layout:
        return source.broadcast_to(self.shape)


@dataclass(frozen=True)
class Windows(View):
    """Sliding windows over the middle axes: [N, *space, C] becomes [N, *positions, *sizes, C]."""

    sizes: Shape
    steps: tuple[int, ...]
    dilations: tuple[int, ...]

    def check(self, require: Require, source: Shape) -> None:
        for length, span in zip(source[1:-1], self.spans, strict=True):
            message = "a window spanning {} does not fit in a padded size of {}"
            require(sym.at_most(span, length), message, span, length)

    def layout(self, source: Layout) -> Layout:
        batch, *space, channels = source.shape
        outer, *strides, inner = source.strides
        moves = zip(strides * 2, self.steps + self.dilations, strict=True)
        return Layout(
            (batch, *self.positions(tuple(space)), *self.sizes, channels),
            (outer, *(stride * move for stride, move in moves), inner),
            source.offset,
        )

    def positions(self, space: Shape) -> Shape:
        return tuple(
            sym.maximum((length - span) // step + 1, 0)
            for length, span, step in zip(space, self.spans, self.steps, strict=True)
        )

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * d + 1 for size, d in zip(self.sizes, self.dilations, strict=True))
